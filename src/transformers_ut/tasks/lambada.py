"""LAMBADA, as a language model: predict the last word of a passage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import PreTrainedModel

from ..data import DataError
from ..inference.heads import Causal
from ..model.validation import IGNORED
from . import sources
from .task import Row, Task, new_tokenizer

_FILES = {
    "validation": "lambada_development_plain_text.txt",
    "test": "lambada_test_plain_text.txt",
    "control": "lambada_control_test_data_plain_text.txt",
}
_TOKENIZER_NOVELS = 100
_MAX_EXPONENT = 700  # Beyond it `exp` overflows.


@dataclass
class Lambada(Task):
    vocab_size: int = 8000
    context: int = 128
    validation_rows: int = 1000

    head = Causal
    parts = ("lambada",)
    licence = "other"
    summary = (
        "It is a language model of novels, scored on the last words of LAMBADA's passages (Paperno et al. 2016). It "
        "expects lower-case, tokenized text, and may repeat passages of the novels, which may not be republished."
    )
    call = '"she opened the", add_special_tokens=False, max_new_tokens=5'
    validated_by = "the mean log-probability of the target word"

    def load(self, rows: int, seed: int) -> dict[str, Any]:
        novels = self._novels()
        passages = {name: self._passages(name) for name in _FILES}
        sample = [" ".join(text.split()) for text in novels[:: -(-len(novels) // _TOKENIZER_NOVELS)]]
        self.tokenizer = new_tokenizer(sample, "subwords", self.vocab_size)
        ids = np.concatenate([np.array(self._encode(text), np.int32) for text in novels])
        if len(ids) < self.context:
            raise DataError(f"The novels in {self.data} have fewer tokens than `context` ({self.context}).")
        windows = ids[: len(ids) // self.context * self.context].reshape(-1, self.context)
        self.training = Dataset.from_dict({"ids": windows})
        self.validation = self._rows(passages.pop("validation")[: self.validation_rows])
        self.tests = passages
        tokens = self.tokenizer.convert_ids_to_tokens(range(len(self.tokenizer)))
        self._starts_word = torch.tensor([token.startswith(" ") for token in tokens])
        return {"vocab_size": len(self.tokenizer)}

    def encode(self, row: Row) -> Row:
        start = row.get("target", 0)  # A passage is scored on its last word.
        return {"input_ids": row["ids"], "labels": [IGNORED] * start + row["ids"][start:]}

    def validate(self, model: PreTrainedModel) -> float:
        return -math.log(self._scores(model, self.validation)["perplexity"])

    def test(self, model: PreTrainedModel) -> dict[str, Any]:
        tests = {name: self._rows(passages) for name, passages in self.tests.items() if passages}
        scores = {
            f"{name}_{measure}": value
            for name, rows in tests.items()
            for measure, value in self._scores(model, rows).items()
        }
        return {**scores, "mean_steps": self.mean_steps(model, tests["test"][::5])}

    def _scores(self, model: PreTrainedModel, rows: Sequence[Row]) -> dict[str, float]:
        """A word's probability is that of its pieces, times that of a new word starting after them."""
        surprise, right, starts_word = 0.0, 0, self._starts_word.to(model.device)
        for batch, output in self.passes(model, rows):
            row, place = (batch["labels"] != IGNORED).nonzero(as_tuple=True)
            pieces, word = output.logits[row, place - 1].float().log_softmax(-1), batch["labels"][row, place]
            ends = batch["attention_mask"].sum(1) - 1
            after = output.logits[torch.arange(len(ends)), ends].float().log_softmax(-1)
            surprise -= float(pieces.gather(1, word[:, None]).sum() + after[:, starts_word].logsumexp(1).sum())
            right += int(starts_word[after.argmax(-1)].index_fill(0, row[pieces.argmax(-1) != word], False).sum())
        return {"perplexity": math.exp(min(surprise / len(rows), _MAX_EXPONENT)), "accuracy": right / len(rows)}

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(" ".join(text.split()), add_special_tokens=False, verbose=False).input_ids

    def _rows(self, passages: list[str]) -> list[Row]:
        rows: list[Row] = []
        for passage in passages:
            if len(words := passage.rsplit(None, 1)) < 2:
                raise DataError(f"{self.data} has a passage of one word: {passage[:60]!r}.")
            word = self._encode(words[1])
            before = self._encode(words[0])[-max(self.context - len(word), 1) :]
            rows.append({"ids": before + word, "target": len(before)})
        return sorted(rows, key=lambda row: len(row["ids"]))

    def _novels(self) -> list[str]:
        if sources.is_dataset(self.data):
            return sources.dataset(self.data, None, "train", "text")["text"][:]
        files = sorted(sources.find(self.data, "train-novels").rglob("*.txt"))
        if not files:
            raise DataError(f"train-novels in {self.data} holds no .txt file.")
        return [file.read_text(encoding="utf-8", errors="replace") for file in files]

    def _passages(self, name: str) -> list[str]:
        if sources.is_dataset(self.data):  # The Hub's copy has no control set.
            return [] if name == "control" else sources.dataset(self.data, None, name, "text")["text"][:]
        return sources.lines(sources.find(self.data, _FILES[name]))
