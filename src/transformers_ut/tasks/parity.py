"""Running parity, in which each bit waits for the one before it, so that a longer input needs more steps."""

import random
from dataclasses import dataclass
from itertools import accumulate
from operator import xor
from typing import Any

from ..plots.depth import PARITY
from .rows import generated, grown
from .tagging import ThinkLonger
from .task import Row, new_tokenizer


def example(bits: int, rng: random.Random) -> Row:
    source = f"{rng.getrandbits(bits):0{bits}b}"
    return {"source": source, "target": "".join(map(str, accumulate(map(int, source), xor))), "depths": [*range(bits)]}


@dataclass
class Parity(ThinkLonger):
    bits: int = 32

    labels = "01"
    parts = ("parity",)
    problem, test_factors, steps_per_token = PARITY, (0.5, 1, 1.5, 2, 4, 7, 10), 1.25
    summary = (
        "It labels each bit with the parity of all bits up to it. Its cap on steps suits the lengths in the table "
        "below. For longer inputs, raise `num_encoder_steps`."
    )

    def load(self, rows: int, seed: int) -> dict[str, Any]:
        def make(rng: random.Random, at: float) -> Row:
            return example(grown(self.bits, at, self.curriculum), rng)

        self.tokenizer = new_tokenizer([self.labels], "characters")
        self.tokenizer.backend_tokenizer.post_processor = None  # No end token, so that tokens and bits are the same.
        self.training = generated(f"training {seed}", rows, make)
        self.validation = self.rows("validation", self.validation_rows, 2 * self.bits)
        return {"vocab_size": len(self.tokenizer), "id2label": dict(enumerate(self.labels))}

    def example(self, split: str, size: int, rng: random.Random) -> Row:
        return example(size, rng)
