"""A symbol for each character of a string, as when a puzzle is filled in. The defaults suit a loop that thinks long."""

import logging
import math
from collections.abc import Iterable, Iterator
from operator import add, eq
from typing import Any

import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ... import UniversalTransformerForTokenClassification
from ...configuration_universal_transformer import check_count
from ...data.symbols import alphabet, check_row, spell_cells, symbol_ids, symbol_tokenizer, tokenize_symbols
from ...data.token_ids import MAX_ROW_TOKENS
from ...errors import UsageError, count
from .base import Lengths, Output, mean_steps, within_positions
from .labels import Labelling, names_of

_WIDTH, _HEAD_SIZE, _CAP, _UNTIED_LAYERS = 96, 16, 256, 16
# A cell that sees only its neighbours needs few weights, and many steps on a large grid.
_LOCAL_WIDTH, _LOCAL_CAP = 32, 1024
_MAX_TRIES, _MAX_NAMED = 10_000, 50
PERMUTED = {"permute_symbols": True}  # the `task_specific_params` of a model that was trained so

logger = logging.getLogger(__name__)


def grid_of(config: Any) -> list[int] | None:
    """From a config, or a saved one's keys."""
    fields = config if isinstance(config, dict) else vars(config)
    return fields.get("grid_shape") if fields.get("position_embedding") in ("grid", "neighbours") else None


def renamed(ids: torch.Tensor, tokens: torch.Tensor, order: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """With the symbol of label `order[i]` in place of that of label i. `tokens` has the id of each label."""
    table = torch.arange(vocab_size)
    table[tokens] = tokens[order]
    return table.to(ids.device)[ids]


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
        is_local = given.get("position_embedding") == "neighbours"
        width = given.get("hidden_size", _LOCAL_WIDTH if is_local else _WIDTH)
        config = {
            "hidden_size": width,
            "intermediate_size": (4 if is_local else 2) * width,
            "num_attention_heads": 4 if is_local or width % _HEAD_SIZE else width // _HEAD_SIZE,
            "norm_position": "post",
            "dropout": 0.0,
            "position_embedding": "grid" if "grid_shape" in given else "aligned",
            # With the input at every step and no signal of the step, no depth is new to the block.
            "input_injection": True,
            "step_embedding": "none",
            "loss_at_every_step": True,
            "num_encoder_steps": _UNTIED_LAYERS if untied else _LOCAL_CAP if is_local else _CAP,
        }
        rule = given.get("halting", "stable" if is_local or given.get("input_injection") == "answer" else "confidence")
        if rule in ("confidence", "stable") and not untied:
            config |= {"halting": rule, "halting_threshold": 0.9, "halting_whole_rows": True}
        return config

    @classmethod
    def new_tokenizer(cls, rows: Dataset) -> PreTrainedTokenizerBase:
        return symbol_tokenizer(rows)

    @classmethod
    def spell(cls, tokenizer: PreTrainedTokenizerBase, rows: Dataset, config: dict[str, Any]) -> None:
        spell_cells(tokenizer, rows, fills_grid=bool(grid_of(config)))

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

    def __init__(self, *args: Any, tries: int = 1, **options: Any) -> None:
        super().__init__(*args, **options)
        config, self.tries = self.model.config, tries
        self.permutes = getattr(config, "task_specific_params", None) == PERMUTED
        self.unhalted: list[int] = []  # the inputs' numbers, from 1
        check_count("tries", tries)
        if tries > _MAX_TRIES:
            raise UsageError(f"`tries` must be at most {_MAX_TRIES:,}, got {tries:,}.")
        if tries > 1 and not config.learns_to_halt:
            raise UsageError(f"`tries` runs the rows again that did not halt, but `halting` is {config.halting!r}.")
        if tries > 1 and not (self.permutes or config.state_init == "random"):
            raise UsageError("Each try would be the same. Train with `permute_symbols`, or a `state_init` of random.")

    def read(self, texts: list[Any]) -> list[dict[str, Any] | None]:
        limit, shape = within_positions(self.model.config, MAX_ROW_TOKENS), grid_of(self.model.config)
        rows = self.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        for text, ids in zip(texts, rows, strict=True):
            if text and shape and len(ids) != (cells := math.prod(shape)):
                size, grid = count(len(ids), "cell"), ",".join(map(str, shape))
                raise UsageError(f"The input {text[:20]!r} has {size}, but a grid of {grid} has {cells:,}.")
            if len(ids) > limit:
                raise UsageError(f"{text[:20]!r} has {len(ids):,} characters, past the limit of {limit:,}.")
        return [{"input_ids": ids} if ids else None for ids in rows]

    def run_in_batches(self, rows: dict[int, dict[str, Any]]) -> dict[int, Output]:
        """A row keeps the try that halts, or else its most confident one. Its steps are those of all its tries."""
        made = super().run_in_batches(rows)
        for attempt in range(1, self.tries):
            left = {number: row | {"try": attempt} for number, row in rows.items() if not made[number].halted}
            for number, new in super().run_in_batches(left).items():
                steps = map(add, made[number].steps["ponder_steps"], new.steps["ponder_steps"])
                best = max(made[number], new, key=lambda output: (output.halted, output.confidence))
                made[number] = best._replace(steps={"ponder_steps": list(steps)})
        return made

    @torch.no_grad()
    def run(self, batch: list[dict[str, Any]]) -> list[Output]:
        """A later try differs by its number alone, so a row's answer depends on no other row and no seed."""
        attempt, inputs, order = batch[0].get("try"), self.padded(batch), torch.arange(len(self.names))
        if attempt and self.permutes:
            order = torch.randperm(len(order), generator=torch.Generator().manual_seed(attempt))
            tokens = torch.tensor(symbol_ids(self.tokenizer, self.names))[:, 0]
            inputs["input_ids"] = renamed(inputs["input_ids"], tokens, order, self.model.config.vocab_size)
        if attempt and self.model.config.state_init == "random":
            inputs["initial_state"] = self._first_state(attempt, *inputs["input_ids"].shape)
        result, outputs = self.model(**inputs, **self.options), []
        for row, logits, steps in zip(batch, result.logits.float().cpu(), result.ponder_steps.tolist(), strict=True):
            length = len(row["input_ids"])
            logits = logits[:length, order]
            text = "".join(self.names[best] for best in logits.argmax(-1).tolist())
            outputs.append(self.output(text, (), logits, {"ponder_steps": steps[:length]}))
        return outputs

    def _first_state(self, attempt: int, batch: int, length: int) -> torch.Tensor:
        model = self.model
        positions = torch.arange(length, device=model.device) + attempt * MAX_ROW_TOKENS
        blank = torch.zeros(length, model.config.hidden_size, dtype=model.dtype, device=model.device)
        return model.model.encoder.recurrence.injection.start_at(positions, blank).expand(batch, -1, -1)

    def outputs(self, texts: Iterable[Any]) -> Iterator[Output]:
        for number, output in enumerate(super().outputs(texts), 1):
            self.unhalted += [number] * (output.halted is False)
            yield output

    def evaluate(self, rows: Dataset) -> dict[str, Any]:
        made, wanted = self.answers(rows), rows["solution"][:]
        texts = [output.text for output in made]
        self.notes["new labels"] += len(alphabet(rows, "solution") - set(self.names))
        self.unhalted.clear()  # The scores tell of them.
        right = [output.text == solution for output, solution in zip(made, wanted, strict=True) if output.halted]
        halting = {"halted": len(right) / len(made), "right_if_halted": sum(right) / len(right) if right else None}
        return {
            "exact_match": sum(map(eq, texts, wanted)) / len(wanted),
            "accuracy": sum(map(eq, "".join(texts), "".join(wanted))) / sum(map(len, wanted)),
            **(halting if self.model.config.learns_to_halt else {}),
            "mean_steps": mean_steps(made, "ponder_steps"),
        }

    def warn(self) -> None:
        super().warn()
        if number := len(self.unhalted):
            named = ", ".join(map(str, self.unhalted[:_MAX_NAMED])) + ", ..." * (number > _MAX_NAMED)
            which = (
                f"Input {named} never halted, so its answer is"
                if number == 1
                else (f"{number:,} inputs never halted: {named}. Their answers are")
            )
            logger.warning(f"{which} probably wrong.{' More `tries` may help.' * self.permutes}")
