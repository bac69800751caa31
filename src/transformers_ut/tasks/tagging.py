"""What the generated tasks of an encoder share: symbols in, and a label for each place out."""

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..inference.heads import Tagger
from ..model.validation import IGNORED
from ..plots import Picture
from ..plots.depth import Problem, plot_depth
from .rows import generated
from .task import Result, Row, Task

_USAGE = """import transformers_ut
from transformers import AutoModelForTokenClassification, AutoTokenizer

model = AutoModelForTokenClassification.from_pretrained({name!r})
tokenizer = AutoTokenizer.from_pretrained({name!r})
text = {text!r}
output = model(**tokenizer(text, add_special_tokens=False, return_tensors="pt"))
output.logits[0].argmax(-1), output.ponder_steps[0]  # each place's label, and how long it thought"""


@dataclass
class Tagging(Task):
    validation_rows: int = 200
    test_rows: int = 200
    curriculum: float = 0.0

    head = Tagger
    needs_data = False
    test_only = ("test_rows",)
    labels: ClassVar[str]  # A character each. `_` is a blank, which is too easy to count as a right label.

    def example(self, split: str, size: int, rng: random.Random) -> Row:
        raise NotImplementedError

    def rows(self, split: str, number: int, size: int) -> list[Row]:
        return list(generated(f"{split} {size}", number, lambda rng, _: self.example(split, size, rng)))

    def encode(self, row: Row) -> Row:
        labels = list(map(self.labels.index, row["target"]))
        return {**self.tokenizer(row["source"], add_special_tokens=False), "labels": labels}

    def validate(self, model: PreTrainedModel) -> float:
        return sum(self.accuracies(self.passes(model, self.validation))) / 2

    def accuracies(self, passes: Iterable[tuple[dict[str, Tensor], Any]]) -> tuple[float, float]:
        """The share of right labels, and of rows that are right in every place."""
        places, rows = [], []
        for batch, output in passes:
            right, real = output.logits.argmax(-1) == batch["labels"], batch["labels"] != IGNORED
            places.append(right[real & (batch["labels"] != self.labels.find("_"))])
            rows.append((right | ~real).all(1))
        return torch.cat(places).cpu().double().mean().item(), torch.cat(rows).cpu().double().mean().item()

    def usage(self, name: str) -> str:
        return _USAGE.format(name=name, text=self.validation[0]["source"])


@dataclass
class ThinkLonger(Tagging):
    """A task whose tests need more steps than training ran. A row's `depths` say how far each label has to come."""

    think_longer: bool = True  # Whether validation and tests raise the cap on steps.

    problem: ClassVar[Problem]
    test_factors: ClassVar[tuple[float, ...]]
    steps_per_token: ClassVar[float]
    validated_by = "the mean of token and sequence accuracy, at twice the size in training"

    def embed(self, model: PreTrainedModel, batch: dict[str, Any]) -> dict[str, Any]:
        if model.training or not self.think_longer:
            return batch
        return {**batch, "num_encoder_steps": math.ceil(self.steps_per_token * batch["input_ids"].shape[1])}

    def saved_settings(self) -> dict[str, Any]:
        """The cap of its largest test. That of training is too low even for training's sizes."""
        (row,) = self.rows("test", 1, self._sizes()[-1])
        return {"num_encoder_steps": math.ceil(self.steps_per_token * len(row["target"]))} if self.think_longer else {}

    def _sizes(self) -> list[int]:
        return sorted({math.ceil(factor * getattr(self, self.problem.setting)) for factor in self.test_factors})

    def test(self, model: PreTrainedModel) -> dict[str, Any]:
        names, by_size = self.problem, []
        for size in self._sizes():
            passes = list(self.passes(model, rows := self.rows("test", self.test_rows, size)))
            steps = torch.cat([output.ponder_steps.cpu() for _, output in passes]).double()
            scores = dict(zip((names.accuracy, "sequence_accuracy"), self.accuracies(passes), strict=True))
            by_size.append({names.size: size, **scores, "mean_steps": steps.mean().item()})
        depths = torch.tensor([row["depths"] for row in rows])
        means = [round(steps[depths == depth].mean().item(), 2) for depth in depths.unique()]
        return {
            **by_size[-1],
            f"correlation_of_{names.depth}_and_steps": correlation(depths, steps),
            names.sizes: by_size,
            f"steps_by_{names.depth}": {"mean": means},
        }

    @classmethod
    def draw_results(cls, results: list[Result]) -> dict[str, Picture]:
        return {cls.problem.file: plot_depth(results, cls.problem)}


def correlation(depths: Tensor, steps: Tensor) -> float:
    """Pearson's r over all tokens. It is 0 if all take as many steps."""
    return torch.stack([depths.double().flatten(), steps.flatten()]).corrcoef()[0, 1].nan_to_num().item()
