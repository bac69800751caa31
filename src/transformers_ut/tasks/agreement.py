"""Subject-verb agreement: from the words before a verb, say whether it is singular or plural."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedModel

from ..card import pipeline_usage
from ..data import DataError, train_tokenizer
from ..inference.heads import Classifier
from . import sources
from .task import Row, Task

_TAGS = ("VBZ", "VBP")
_LABELS = ("singular", "plural")
_ATTRACTORS = range(6)


def scores(predicted: Tensor, rows: Sequence[Row]) -> dict[str, float]:
    """Balanced accuracy is the mean over the two classes, so that always giving one answer scores 0.5."""
    labels = torch.tensor([row["label"] for row in rows])
    right = (predicted == labels).double()
    balanced = fmean(right[labels == label].mean().item() for label in labels.unique())
    return {"accuracy": right.mean().item(), "balanced_accuracy": balanced}


@dataclass
class Agreement(Task):
    tokens: str = "words"
    vocab_size: int = 5000

    head = Classifier
    parts = ("agreement",)
    licence = "cc-by-sa-4.0"
    summary = (
        "It reads an English sentence up to a present-tense verb, and says whether the verb is singular or plural. It "
        "expects lower-case, tokenized text, with rare words replaced by their part of speech. The data is by Linzen, "
        "Dupoux and Goldberg 2016, from Wikipedia's text (CC BY-SA)."
    )
    validated_by = "balanced accuracy"

    def load(self, rows: int, seed: int) -> dict[str, Any]:
        training, validation = self._read("train"), self._read("valid") or self._read("val")
        if not validation:
            raise DataError(f"{self.data} holds no numpred.val. Give the folder with the unpacked files as `data`.")
        if not training:  # Split by text, which some rows share.
            texts = sorted({row["text"] for row in validation})
            held = set(random.Random(0).sample(texts, max(len(texts) // 10, 1)))
            training, validation = (
                [row for row in validation if (row["text"] in held) == side] for side in (False, True)
            )
        self.training, self.validation = training, validation
        seen = {(row["text"], row["label"]) for row in training + validation}
        tests = {attractors: self._read(f"test.{attractors}") for attractors in _ATTRACTORS}
        self.tests = {n: [row for row in rows if (row["text"], row["label"]) not in seen] for n, rows in tests.items()}
        if not any(self.tests.values()):
            raise DataError(f"{self.data} holds no numpred.test.1 or its like, with rows that training lacks.")
        texts = Dataset.from_dict({"source": [row["text"] for row in training]})
        self.tokenizer = train_tokenizer(texts, self.tokens, self.vocab_size)  # type: ignore[arg-type]
        return {"vocab_size": len(self.tokenizer), "id2label": dict(enumerate(_LABELS))}

    def collate(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        inputs = self.tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        return {**inputs, "labels": torch.tensor([row["label"] for row in rows])}

    def validate(self, model: PreTrainedModel) -> float:
        return scores(self.classify(model, self.validation), self.validation)["balanced_accuracy"]

    def test(self, model: PreTrainedModel) -> dict[str, Any]:
        tests = {n: sorted(rows, key=lambda row: len(row["text"])) for n, rows in self.tests.items() if rows}
        predicted = {n: self.classify(model, rows) for n, rows in tests.items()}
        details = [
            {
                "attractors": n,
                "rows": len(rows),
                **scores(predicted[n], rows),
                "test_majority": max(fmean(row["label"] == label for row in rows) for label in (0, 1)),
                "mean_steps": self.mean_steps(model, rows[:: -(-len(rows) // 1000)]),
            }
            for n, rows in tests.items()
        ]
        overall = scores(torch.cat(list(predicted.values())), [row for rows in tests.values() for row in rows])
        each = {f"accuracy_{detail['attractors']}": detail["accuracy"] for detail in details}
        return {**overall, **each, "by_attractors": details}

    def usage(self, name: str) -> str:
        return pipeline_usage(self.head.pipeline, name, '"the keys to the house"')

    def _read(self, name: str) -> list[Row]:
        assert self.data
        if sources.is_dataset(self.data):
            raise DataError(f"{self.data} is not a folder. This task has no data set on the Hub: give its files.")
        if (path := sources.search(self.data, f"numpred.{name}")) is None:
            return []
        rows = []
        for line in sources.lines(path):
            tag, _, text = line.partition("\t")
            if tag not in _TAGS:
                raise DataError(f"{path} has a line that does not start with VBZ or VBP and a tab: {line[:60]!r}.")
            rows.append({"text": text, "label": _TAGS.index(tag)})
        return rows
