"""Running parity, in which each bit waits for the one before it, so that a longer input needs more steps."""

import math
import random
from dataclasses import dataclass
from itertools import accumulate
from operator import xor
from typing import Any

import torch
from transformers import PreTrainedModel

from ..plots import Picture
from ..plots.depth import PARITY, plot_depth
from .strings import character_tokenizer
from .tagging import Tagging, accuracies, rise, tests_by_model
from .task import Generated, Result, Row, grown

_TEST_FACTORS = (0.5, 1, 1.5, 2, 4, 7, 10)
_STEPS_PER_BIT = 1.25


def example(bits: int, rng: random.Random) -> Row:
    source = f"{rng.getrandbits(bits):0{bits}b}"
    return {"source": source, "target": "".join(map(str, accumulate(map(int, source), xor)))}


def _cap(bits: int) -> int:
    return math.ceil(_STEPS_PER_BIT * bits)


@dataclass
class Parity(Tagging):
    bits: int = 32
    validation_rows: int = 200
    test_rows: int = 200
    curriculum: float = 0.0
    think_longer: bool = True  # Whether validation and tests raise the cap on steps with the length.

    labels = "01"
    parts = ("parity",)
    test_only = ("test_rows",)
    summary = "It labels each bit with the parity of all bits up to it."
    credit = "The data is generated."
    limits = (
        "A step reaches three bits further, so set `num_encoder_steps` for the input's length: with too few, the later "
        "labels are guesses. It knows only the characters 0 and 1."
    )
    validated_by = "the mean of bit and sequence accuracy at twice the training length"

    def load(self, rows: int, seed: int) -> dict[str, Any]:
        def make(rng: random.Random, at: float) -> Row:
            return example(grown(self.bits, at, self.curriculum), rng)

        self.tokenizer = character_tokenizer(self.labels)
        self.tokenizer.backend_tokenizer.post_processor = None  # No end token, so that tokens and bits are the same.
        self.training = Generated(f"training {seed}", rows, make)
        self.validation = self._rows("validation", self.validation_rows, 2 * self.bits)
        return {"vocab_size": len(self.tokenizer), "id2label": dict(enumerate(self.labels))}

    def embed(self, model: PreTrainedModel, batch: dict[str, Any]) -> dict[str, Any]:
        if model.training or not self.think_longer:
            return batch
        return {**batch, "num_encoder_steps": max(model.config.num_encoder_steps, _cap(batch["input_ids"].shape[1]))}

    def validate(self, model: PreTrainedModel) -> float:
        return sum(accuracies(self.passes(model, self.validation))) / 2

    def test(self, model: PreTrainedModel) -> dict[str, Any]:
        by_length = []
        for bits in sorted({math.ceil(factor * self.bits) for factor in _TEST_FACTORS}):
            passes = list(self.passes(model, self._rows("test", self.test_rows, bits)))
            steps = torch.cat([output.ponder_steps for _, output in passes]).double()
            scores = dict(zip(("bit_accuracy", "sequence_accuracy"), accuracies(passes), strict=True))
            by_length.append({"bits": bits, **scores, "mean_steps": steps.mean().item()})
        return {
            **by_length[-1],
            "correlation_of_place_and_steps": rise(torch.arange(bits), steps),
            "by_length": by_length,
            "steps_by_place": {"mean": [round(mean, 2) for mean in steps.mean(0).tolist()]},
        }

    def usage(self, name: str) -> str:
        cap = f", num_encoder_steps={_cap(10 * self.bits)}" if self.think_longer else ""
        return (
            "import transformers_ut\nfrom transformers import AutoModelForTokenClassification, AutoTokenizer\n\n"
            f"model = AutoModelForTokenClassification.from_pretrained({name!r})\n"
            f'inputs = AutoTokenizer.from_pretrained({name!r})("1101001110" * {self.bits}, return_tensors="pt")\n'
            f"output = model(**inputs{cap})\n"
            "output.logits[0].argmax(-1), output.ponder_steps[0]  # each bit's label, and how long it thought"
        )

    def _rows(self, name: str, rows: int, bits: int) -> list[Row]:
        return list(Generated(f"{name} {bits}", rows, lambda rng, _: example(bits, rng)))

    @classmethod
    def draw_results(cls, results: list[Result]) -> dict[str, Picture]:
        return {"think-longer.png": plot_depth(tests_by_model(results), results[0]["options"]["bits"], PARITY)}
