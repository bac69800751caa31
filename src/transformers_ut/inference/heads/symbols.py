"""A symbol for each character of a string, as when a puzzle is filled in. The defaults suit a loop that thinks long."""

from operator import eq
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ... import UniversalTransformerForTokenClassification
from ...data.symbols import alphabet, check_row, symbol_ids, symbol_tokenizer, tokenize_symbols
from ...data.token_ids import MAX_ROW_TOKENS
from ...errors import UsageError
from .base import Lengths, Output, mean_steps, within_positions
from .labels import Labelling, names_of

_WIDTH, _HEAD_SIZE, _CAP, _UNTIED_LAYERS = 96, 16, 256, 16


def grid_of(config: Any) -> list[int] | None:
    return config.grid_shape if config.position_embedding == "grid" else None


class Symbols(Labelling):
    name, kind = "symbols", UniversalTransformerForTokenClassification
    columns, reader, lengths = ("source", "solution"), "read_symbols", ()
    scores = ("exact_match", "accuracy")
    unused = (*Labelling.unused, "tokenizer", "vocab_size")
    arguments = {"optim": "muon", "learning_rate": 4e-3, "warmup_steps": 0.02, "max_steps": 4000}
    pipeline, title, row = "token-classification", "model of symbols", "string"
    call = '"your string", ignore_labels=[]'

    @classmethod
    def defaults(cls, given: dict[str, Any], untied: bool) -> dict[str, Any]:
        width = given.get("hidden_size", _WIDTH)
        config = {
            "hidden_size": width,
            "intermediate_size": 2 * width,
            "num_attention_heads": 4 if width % _HEAD_SIZE else width // _HEAD_SIZE,
            "norm_position": "post",
            "dropout": 0.0,
            "position_embedding": "grid" if "grid_shape" in given else "aligned",
            # With the input at every step and no signal of the step, no depth is new to the block.
            "input_injection": True,
            "step_embedding": "none",
            "loss_at_every_step": True,
            "num_encoder_steps": _UNTIED_LAYERS if untied else _CAP,
        }
        if given.get("halting", "confidence") == "confidence" and not untied:
            config |= {"halting": "confidence", "halting_threshold": 0.9, "halting_whole_rows": True}
        return config

    @classmethod
    def new_tokenizer(cls, rows: Dataset) -> PreTrainedTokenizerBase:
        return symbol_tokenizer(rows)

    @classmethod
    def adapt(cls, tokenizer: PreTrainedTokenizerBase, limit: int) -> PreTrainedTokenizerBase:
        tokenizer.add_eos_token = False  # every token is a cell
        return super().adapt(tokenizer, limit)

    @classmethod
    def labels(cls, data: list[Dataset]) -> list[str]:
        return sorted(set().union(*(alphabet(rows, "solution") for rows in data)))

    @classmethod
    def configure(cls, data: list[Dataset], earlier: Any) -> dict[str, Any]:
        return {**super().configure(data, earlier), "finetuning_task": cls.name}  # which tells it from a tagger

    @classmethod
    def check(cls, rows: Dataset, grid_shape: list[int] | None = None) -> None:
        super().check(rows)
        for number, texts in enumerate(zip(rows["source"][:], rows["solution"][:], strict=True), 1):
            check_row(texts, grid_shape, f"Row {number:,}")

    @classmethod
    def encode(cls, rows: Dataset, tokenizer: Any, config: Any, lengths: Lengths) -> tuple[Dataset, int]:
        cls.check(rows, grid_of(config))
        return tokenize_symbols(rows, tokenizer, names_of(config)), 0

    def read(self, texts: list[Any]) -> list[dict[str, Any] | None]:
        limit = within_positions(self.model.config, MAX_ROW_TOKENS)
        for text in filter(None, texts):
            check_row([text], grid_of(self.model.config), "An input does not fit")
            if len(text) > limit:
                raise UsageError(f"{text[:20]!r} has {len(text):,} characters, past the limit of {limit:,}.")
        return [{"input_ids": ids} if ids else None for ids in symbol_ids(self.tokenizer, texts)]

    def run(self, batch: list[dict[str, Any]]) -> list[Output]:
        return [
            Output("".join(self.names[best] for best in logits[: len(row["input_ids"])].argmax(-1).tolist()), steps)
            for row, (logits, steps) in zip(batch, self.logits(batch), strict=True)
        ]

    def evaluate(self, rows: Dataset) -> dict[str, Any]:
        made, wanted = self.answers(rows), rows["solution"][:]
        texts = [output.text for output in made]
        self.notes["new labels"] += len(alphabet(rows, "solution") - set(self.names))
        return {
            "exact_match": sum(map(eq, texts, wanted)) / len(wanted),
            "accuracy": sum(map(eq, "".join(texts), "".join(wanted))) / sum(map(len, wanted)),
            "mean_steps": mean_steps(made, "ponder_steps"),
        }
