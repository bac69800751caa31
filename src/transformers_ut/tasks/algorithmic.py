"""Copy, reverse and add strings of digits, and do so at lengths that training never showed."""

import random
import string
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from transformers import PreTrainedModel

from ..plots import Picture
from ..plots.lengths import plot_lengths
from .rows import generated, grown
from .strings import Strings, accuracies
from .task import Result, Row, new_tokenizer

_BANDS = 10
_PROBLEMS = {
    "copy": "It copies a string of digits, and knows nothing else.",
    "reverse": "It reverses a string of digits, and knows nothing else.",
    "addition": "It adds two numbers. They and their sum are written with the lowest digit first. It knows no signs or "
    "fractions, and was tested on random digits, among which long carries are rare.",
}


def example(problem: str, longest: int, rng: random.Random, alphabet: Sequence[str] = string.digits) -> Row:
    """A source of at most `longest` symbols, drawn as the authors draw it. Sums use all digits."""
    if problem == "addition":
        longest = max(longest, 3)
        first = rng.randint(1, longest // 2)
        a, b = _number(first, rng), _number(rng.randint(1, longest - first - 1), rng)
        return {"source": f"{str(a)[::-1]}+{str(b)[::-1]}", "target": str(a + b)[::-1]}  # Lowest digit first.
    digits = "".join(rng.choices(alphabet, k=rng.randint(1, longest)))
    return {"source": digits, "target": {"copy": digits, "reverse": digits[::-1]}[problem]}


def _number(digits: int, rng: random.Random) -> int:
    return rng.randrange(10 ** (digits - 1) if digits > 1 else 0, 10**digits)


@dataclass
class Algorithmic(Strings):
    length: int = 40
    validation_length: int = 200
    test_length: int = 400
    validation_rows: int = 200
    test_rows: int = 1000
    curriculum: float = 0.0
    repetitive: float = 0.0

    parts = tuple(_PROBLEMS)
    test_only = ("test_length", "test_rows")

    def load(self, rows: int, seed: int) -> dict[str, Any]:
        def make(rng: random.Random, at: float) -> Row:
            # A long string repeats itself by chance. A short one does so only if it has few distinct digits.
            alphabet = rng.sample(string.digits, rng.randint(2, 4) if rng.random() < self.repetitive else 10)
            return example(self.part, grown(self.length, at, self.curriculum), rng, alphabet)

        self.tokenizer = new_tokenizer([string.digits + "+"], "characters")
        self.training = generated(f"training {seed}", rows, make)
        self.validation = self._rows("validation", self.validation_rows, self.validation_length)
        return {"vocab_size": len(self.tokenizer)}

    def test(self, model: PreTrainedModel) -> dict[str, Any]:
        rows = self._rows("test", self.test_rows, self.test_length)
        outputs, width = self.write(model, rows), -(-self.test_length // _BANDS)
        bands = []
        for longest in range(width, self.test_length + width, width):
            if band := [at for at, row in enumerate(rows) if longest - width < len(row["source"]) <= longest]:
                scores = accuracies([rows[at] for at in band], [outputs[at] for at in band])
                bands.append({"shortest": longest - width + 1, "longest": longest, "rows": len(band), **scores})
        scores = {**accuracies(rows, outputs), "mean_steps": self.mean_steps(model, rows)}
        long = -(-3 * self.test_length // 4)
        if quarter := [at for at, row in enumerate(rows) if len(row["source"]) >= long]:
            scores[f"sequence_accuracy_from_{long}"] = fmean(outputs[at] == rows[at]["target"] for at in quarter)
        return {**scores, "by_length": bands}

    @property
    def summary(self) -> str:
        return _PROBLEMS[self.part]

    def _rows(self, name: str, rows: int, longest: int) -> list[Row]:
        made = generated(name, rows, lambda rng, _: example(self.part, longest, rng))
        return sorted(made, key=lambda row: len(row["source"]))

    @classmethod
    def draw_results(cls, results: list[Result]) -> dict[str, Picture]:
        panels: dict[str, dict[str, Any]] = {}
        for result in results:
            panels.setdefault(result["part"], {}).setdefault(result["model"], []).append(result["test"]["by_length"])
        return {"accuracy-against-length.png": plot_lengths(panels, results[0]["options"]["length"])}
