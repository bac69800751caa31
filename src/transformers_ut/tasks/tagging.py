"""What the generated tasks of an encoder share: symbols in, and a label for each place out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import StatisticsError, correlation
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .. import UniversalTransformerForTokenClassification
from ..model.validation import IGNORED
from .task import Result, Row, Task


@dataclass
class Tagging(Task):
    head = UniversalTransformerForTokenClassification
    labels: ClassVar[str]  # A character each.
    kind = "token-classification"
    needs_data = False

    def collate(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        sources = [row["source"] for row in rows]
        labels = [torch.tensor([self.labels.index(symbol) for symbol in row["target"]]) for row in rows]
        inputs = self.tokenizer(sources, add_special_tokens=False, padding=True, return_tensors="pt")
        return {**inputs, "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED)}


def accuracies(passes: Iterable[tuple[dict[str, Tensor], Any]], blank: int = IGNORED) -> tuple[float, float]:
    """The share of right labels, leaving any easy `blank` out, and of rows that are right in every place."""
    right_labels = counted = right_rows = rows = 0
    for batch, output in passes:
        labels = batch["labels"]
        right, counts = output.logits.argmax(-1) == labels, (labels != blank) & (labels != IGNORED)
        right_labels, counted = right_labels + int(right[counts].sum()), counted + int(counts.sum())
        right_rows, rows = right_rows + int((right | (labels == IGNORED)).all(1).sum()), rows + len(labels)
    return right_labels / counted, right_rows / rows


def rise(difficulty: Tensor, steps: Tensor) -> float:
    """Pearson's r over all tokens of (rows, tokens). It is 0 if all take as many steps."""
    try:
        return correlation(difficulty.expand_as(steps).flatten().tolist(), steps.flatten().tolist())
    except StatisticsError:
        return 0.0


def tests_by_model(results: list[Result]) -> dict[str, list[dict[str, Any]]]:
    tests: dict[str, list[dict[str, Any]]] = {}
    for result in results:
        tests.setdefault(result["model"], []).append(result["test"])
    return tests
