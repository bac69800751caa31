"""What the generated tasks of an encoder share: bits in, and a label for each place out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .. import UniversalTransformerForTokenClassification
from ..model.checks import IGNORED
from .task import Row, Task


@dataclass
class Tagging(Task):
    head = UniversalTransformerForTokenClassification
    labels: ClassVar[str]  # A character each. The first two are the bits.
    kind = "token-classification"
    needs_data = False

    def collate(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        sources = [row["source"] for row in rows]
        labels = [torch.tensor([self.labels.index(symbol) for symbol in row["target"]]) for row in rows]
        inputs = self.tokenizer(sources, add_special_tokens=False, padding=True, return_tensors="pt")
        return {**inputs, "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED)}


def accuracies(passes: Iterable[tuple[dict[str, Tensor], Any]]) -> tuple[float, float]:
    """The share of right bits, leaving any easy blanks out, and of rows that are right in every place."""
    right_bits = bits = right_rows = rows = 0
    for batch, output in passes:
        labels = batch["labels"]
        right, is_bit = output.logits.argmax(-1) == labels, (labels == 0) | (labels == 1)
        right_bits, bits = right_bits + int(right[is_bit].sum()), bits + int(is_bit.sum())
        right_rows, rows = right_rows + int((right | (labels == IGNORED)).all(1).sum()), rows + len(labels)
    return right_bits / bits, right_rows / rows
