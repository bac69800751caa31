"""Subject-verb agreement: from the words before a verb, say whether it is singular or plural."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from ..data import DataError
from ..inference.heads import Classifier
from ..inference.heads.base import Output, mean_steps
from . import sources
from .task import BATCH, Row, Task, new_tokenizer

_TAGS = ("VBZ", "VBP")
_LABELS = ("singular", "plural")
_ATTRACTORS = range(6)


def scores(outputs: Sequence[Output], rows: Sequence[Row]) -> dict[str, float]:
    """Balanced accuracy is the mean over the two classes, so that always giving one answer scores 0.5."""
    right = np.array([output.text == _LABELS[row["label"]] for output, row in zip(outputs, rows, strict=True)])
    labels = np.array([row["label"] for row in rows])
    balanced = fmean(right[labels == label].mean() for label in set(labels))
    return {"accuracy": float(right.mean()), "balanced_accuracy": balanced}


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
    call = '"the keys to the house"'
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
        self.tokenizer = new_tokenizer([row["text"] for row in training], self.tokens, self.vocab_size)
        return {"vocab_size": len(self.tokenizer), "id2label": dict(enumerate(_LABELS))}

    def encode(self, row: Row) -> Row:
        return {**self.tokenizer(row["text"]), "labels": row["label"]}

    def validate(self, model: PreTrainedModel) -> float:
        return scores(self._outputs(model, self.validation), self.validation)["balanced_accuracy"]

    def test(self, model: PreTrainedModel) -> dict[str, Any]:
        outputs = {n: self._outputs(model, rows) for n, rows in self.tests.items()}
        details = [
            {
                "attractors": n,
                "rows": len(rows),
                **scores(outputs[n], rows),
                "test_majority": max(fmean(row["label"] == label for row in rows) for label in (0, 1)),
                "mean_steps": mean_steps(outputs[n], "ponder_steps"),
            }
            for n, rows in self.tests.items()
            if rows
        ]
        overall = scores([*chain(*outputs.values())], [*chain(*self.tests.values())])
        each = {f"accuracy_{detail['attractors']}": detail["accuracy"] for detail in details}
        return {**overall, **each, "by_attractors": details}

    def _outputs(self, model: PreTrainedModel, rows: Sequence[Row]) -> list[Output]:
        return list(self.head(model, self.tokenizer, BATCH).outputs(row["text"] for row in rows))

    def _read(self, name: str) -> list[Row]:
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
