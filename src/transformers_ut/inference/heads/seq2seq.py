"""Text to text."""

import unicodedata
from functools import cached_property, partial
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase, pipeline

from ... import UniversalTransformerForSeq2SeqLM
from ...data import tokenize_pairs
from ...data.tokenization import end_texts
from ...integrations.compat import generation_arguments
from ..metrics import Bleu, Chrf, ExactMatch, TokenAccuracy, error_rates
from .base import Head, Lengths, Output, decode, mean_steps, within_positions

_STACKS = ("encoder_ponder_steps", "decoder_ponder_steps")


class Seq2Seq(Head):
    name, kind, columns, reader = "seq2seq", UniversalTransformerForSeq2SeqLM, ("source", "target"), "read_pairs"
    scores = ("exact_match", "token_accuracy", "bleu", "chrf", "cer", "wer")
    lengths = ("max_source_length", "max_target_length")
    pipeline, title, row = "text2text-generation", "text-to-text model", "pair"

    @classmethod
    def adapt(cls, tokenizer: PreTrainedTokenizerBase, limit: int) -> PreTrainedTokenizerBase:
        return super().adapt(end_texts(tokenizer), limit)

    @classmethod
    def encode(cls, rows: Dataset, tokenizer: Any, config: Any, lengths: Lengths) -> tuple[Dataset, int]:
        return tokenize_pairs(rows, tokenizer, **lengths)

    @classmethod
    def merit(cls, results: dict[str, Any]) -> float:
        """Exact matches decide where there are many. In translation they are a lucky few, and chrF decides."""
        return super().merit(results) + results.get("chrf", 0) / 100

    @cached_property
    def generator(self) -> Any:
        return pipeline("universal-transformer", model=self.model, tokenizer=self.tokenizer, device=self.model.device)

    def run(self, batch: list[dict[str, Any]]) -> list[Output]:
        self.generator.call_count = 0  # or it advises batching, which this is
        texts = [row["text"] for row in batch]
        options = self.options | self.streaming(partial(decode, self.tokenizer))
        settings = generation_arguments(self.generator, dict(self.options))[1]
        most = settings.get("max_new_tokens") or (settings.get("max_length") or 1) - 1
        if is_capped := (room := within_positions(self.model.config, most)) < most:
            options |= {"max_new_tokens": room, "max_length": None}
        made = self.generator(texts, batch_size=len(batch), truncation=True, return_tensors=True, **options)
        unfinished = sum(int(row["generated_token_ids"][-1]) not in self.ends() for row in made)
        self.notes["full" if is_capped else "unfinished"] += unfinished
        return [
            Output(decode(self.tokenizer, row["generated_token_ids"].tolist()), {s: row.get(s, []) for s in _STACKS})
            for row in made
        ]

    def evaluate(self, rows: Dataset) -> dict[str, Any]:
        self.options["return_ponder_steps"] = True
        made = self.answers(rows)
        # Trimmed and composed as the readers do it, so that what looks the same counts as the same.
        texts = {
            name: [unicodedata.normalize("NFC", text.strip()) for text in column]
            for name, column in (("predictions", [output.text for output in made]), ("references", rows["target"][:]))
        }
        ids = {
            name: self.tokenizer(each, add_special_tokens=False, verbose=False).input_ids
            for name, each in texts.items()
        }
        return {
            **ExactMatch(keep_in_memory=True).compute(**texts),
            **TokenAccuracy(keep_in_memory=True).compute(**ids),
            **Bleu(keep_in_memory=True).compute(**texts),
            **Chrf(keep_in_memory=True).compute(**texts),
            **error_rates(*texts.values()),
            "mean_steps": mean_steps(made, *_STACKS),
            **{stack: mean_steps(made, stack) for stack in _STACKS},
        }
