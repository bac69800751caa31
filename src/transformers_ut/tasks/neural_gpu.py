"""Binary addition as the Neural GPU does it: an encoder alone, which writes the sum over its input."""

import random
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel

from .rows import generated, grown
from .tagging import Tagging
from .task import Row, new_tokenizer

_TEST_FACTORS = (1, 2, 10)


def example(layout: str, bits: int, rng: random.Random, runs: bool = False) -> Row:
    """Two numbers and their sum, lowest bit first, in 2 * bits + 1 places. Places without a bit of the sum are `_`.

    With `runs`, the row draws its own odds that a column's bits differ, which is what passes a carry on.
    """
    first, second = rng.getrandbits(bits), rng.getrandbits(bits)
    if runs:
        odds = rng.random()
        second = first ^ sum((rng.random() < odds) << place for place in range(bits))
    a, b, total = f"{first:0{bits}b}"[::-1], f"{second:0{bits}b}"[::-1], f"{first + second:0{bits + 1}b}"[::-1]
    if layout == "interleaved":
        return {"source": "".join(x + y for x, y in zip(a, b, strict=True)) + "+", "target": "_".join(total)}
    return {"source": f"{a}+{b}", "target": total + "_" * bits}


def with_fixed_steps(model: PreTrainedModel, steps: int) -> PreTrainedModel:
    config = deepcopy(model.config)
    config.halting, config.num_encoder_steps = "none", steps
    fixed = type(model)(config)
    fixed.load_state_dict(model.state_dict(), assign=True)
    return fixed.to(model.device).eval()


@dataclass
class NeuralGpu(Tagging):
    bits: int = 20
    long_carries: bool = False  # Whether training and validation have many. Tests have random bits.

    labels = "01_"
    parts = ("consecutive", "interleaved")
    summary = (
        "It adds two binary numbers of one length, lowest bit first, and labels each place with a bit of the sum. The "
        "task is from Kaiser and Sutskever 2016. A carry may fail if it runs much further than any did in training."
    )
    validated_by = "the mean of bit and sequence accuracy, at the training length and half as long again"

    def load(self, rows: int, seed: int) -> dict[str, Any]:
        def make(rng: random.Random, at: float) -> Row:
            return example(self.part, rng.randint(1, grown(self.bits, at, self.curriculum)), rng, self.long_carries)

        self.tokenizer = new_tokenizer(["01+"], "characters")
        self.training = generated(f"training {seed}", rows, make)
        half = -(-self.validation_rows // 2)
        self.validation = self.rows("validation", half, self.bits) + self.rows("validation", half, self.bits * 3 // 2)
        return {"vocab_size": len(self.tokenizer), "id2label": dict(enumerate(self.labels))}

    def example(self, split: str, size: int, rng: random.Random) -> Row:
        return example(self.part, size, rng, self.long_carries and split != "test")

    def test(self, model: PreTrainedModel) -> dict[str, Any]:
        scores = {}
        for bits in (factor * self.bits for factor in _TEST_FACTORS):
            rows = self.rows("test", self.test_rows, bits)
            both = self.accuracies(self.passes(model, rows))
            scores[f"bit_accuracy_{bits}"], scores[f"sequence_accuracy_{bits}"] = both
            if model.config.halting == "input_length":  # Training may leave it no step to spare.
                longer = with_fixed_steps(model, 2 * len(rows[0]["source"]))
                _, scores[f"sequence_accuracy_{bits}_with_twice_the_steps"] = self.accuracies(self.passes(longer, rows))
        return scores
