"""A language model, which continues a text."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from datasets import Dataset
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ... import UniversalTransformerForCausalLM
from ...configuration_universal_transformer import CALL_SETTINGS
from ...data import causal_tokenizer, tokenize_texts
from ...errors import UsageError
from ..batches import by_length
from .base import Head, Lengths, Output, decode, no_bars, within_positions

_KEPT = ("split_special_tokens", "clean_up_tokenization_spaces", "model_input_names")
_NEW_TOKENS = 128  # if the model has no limit of its own


class Causal(Head):
    name, kind, columns, reader = "causal", UniversalTransformerForCausalLM, ("source",), "read_texts"
    scores = ("perplexity", "bits_per_character", "token_accuracy")
    unused, decodes_in_pieces = ("num_encoder_steps",), True
    pipeline, title, row = "text-generation", "causal language model", "text"

    @classmethod
    def adapt(cls, tokenizer: PreTrainedTokenizerBase, limit: int) -> PreTrainedTokenizerBase:
        tokenizer = causal_tokenizer(super().adapt(tokenizer, limit))
        # Of the plain class, since BERT's or T5's would put its end token back on loading.
        return PreTrainedTokenizerFast(
            tokenizer_object=tokenizer.backend_tokenizer,
            **tokenizer.special_tokens_map,
            **{name: getattr(tokenizer, name) for name in _KEPT},
            model_max_length=limit,
            truncation_side="left",
            padding_side="left",
        )

    @classmethod
    def encode(cls, rows: Dataset, tokenizer: Any, config: Any, lengths: Lengths) -> tuple[Dataset, int]:
        return tokenize_texts(rows, tokenizer, max_length=tokenizer.model_max_length), 0

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.refuse(self.unused)

    def read(self, texts: list[Any]) -> list[dict[str, Any] | None]:
        """A long prompt keeps its end. An empty one is the start token, from which the model writes a whole text."""
        rows: list[dict[str, Any] | None] = []
        for text, ids in zip(texts, self.tokenizer(texts, verbose=False).input_ids, strict=True):
            end = self.tokenizer.eos_token_id
            ids = (ids[:-1] if ids[-1:] == [end] else ids) or [end]  # a tokenizer may have ended the prompt
            self.notes["cut"] += len(ids) > self.tokenizer.model_max_length
            rows.append({"input_ids": ids[-self.tokenizer.model_max_length :], "text": text})
        return rows

    def run(self, batch: list[dict[str, Any]]) -> list[Output]:
        """The prompt and its continuation, as the stock pipeline gives them."""
        saved, inputs = self.model.generation_config, self.padded(batch, side="left")
        width = inputs["input_ids"].shape[1]
        most = saved.max_new_tokens or (saved.max_length or 0) - width
        most = within_positions(self.model.config, width + (most if most > 0 else _NEW_TOKENS)) - width
        limit = {} if "max_length" in self.options else {"max_new_tokens": max(most, 1)}
        made = self.model.generate(**inputs, **limit | self.options)
        outputs = []
        for row, new in zip(batch, made[:, width:].tolist(), strict=True):
            self.notes["unfinished"] += self.tokenizer.eos_token_id not in new
            # Decoded on its own, the continuation might lose its first space.
            before, after = (decode(self.tokenizer, ids) for ids in (row["input_ids"], row["input_ids"] + new))
            outputs.append(Output((row["text"] + after[len(before) :]) if row["text"] else after.lstrip(), {}))
        return outputs

    @torch.no_grad()
    def evaluate(self, rows: Dataset) -> dict[str, Any]:
        """Every token and each text's end is predicted once, from at most the context that the tokenizer allows."""
        if unused := self.options.keys() - set(CALL_SETTINGS):
            raise UsageError(f"`{min(unused)}` does not apply: a {self.title} is scored without generating.")
        with no_bars():
            encoded, _ = self.encode(rows, causal_tokenizer(self.tokenizer), self.model.config, {})
        lengths = [len(ids) for batch in encoded.iter(1000) for ids in batch["input_ids"]]
        loss = right = steps = 0.0
        for batch in tqdm(list(by_length(lengths, self.batch_size)), "Scoring", leave=False, disable=None):
            windows = [{"input_ids": ids} for ids in encoded[batch]["input_ids"]]
            self.notes["unknown"] += sum(self.tokenizer.unk_token_id in row["input_ids"][1:-1] for row in windows)
            inputs = self.padded(windows)
            output = self.model(**inputs, use_cache=False, **self.options)
            real = inputs["attention_mask"][:, 1:].bool()
            logits, wanted = output.logits[:, :-1][real].float(), inputs["input_ids"][:, 1:][real]
            loss += float(F.cross_entropy(logits, wanted, reduction="sum"))
            right += int((logits.argmax(-1) == wanted).sum())
            steps += int(output.ponder_steps[:, :-1][real].sum())
        tokens, characters = sum(lengths) - len(lengths), sum(len(text) + 1 for text in rows["source"])
        return {
            "perplexity": math.exp(min(loss / tokens, 700)),  # more would overflow
            "bits_per_character": loss / math.log(2) / characters,
            "token_accuracy": right / tokens,
            "mean_steps": steps / tokens,
        }
