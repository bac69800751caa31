"""Following links to the end of a chain. A link can point anywhere, so only attention can follow it."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ..plots import Picture
from ..plots.depth import LINKS, plot_depth
from .tagging import Tagging, accuracies, rise, tests_by_model
from .task import Generated, Result, Row, grown

_TEST_FACTORS = (0.5, 1, 1.5, 2, 3, 4)
_ENDS = "abcdefgh"


def example(places: int, depth: int, rng: random.Random, among: int | None = None) -> Row:
    """All places, dealt into chains of `depth` links, of which the last may be shorter.

    A place holds the number of the next in its chain or, at the end, a letter, which is the label of the whole chain.
    Two chains share a letter only once all letters are in use. With `among`, the places are a few of that many.
    """
    positions = sorted(rng.sample(range(among), places)) if among else list(range(places))
    order, letters = rng.sample(range(places), places), rng.sample(_ENDS, len(_ENDS))
    words, labels, depths = [""] * places, [""] * places, [0] * places
    for at, place in enumerate(order):
        chain, depths[place] = divmod(at, depth + 1)
        labels[place] = letters[chain % len(letters)]
        words[place] = str(positions[order[at - 1]]) if depths[place] else labels[place]
    return {"source": " ".join(words), "target": "".join(labels), "depths": depths, "positions": positions}


@dataclass
class Links(Tagging):
    depth: int = 8
    validation_rows: int = 200
    test_rows: int = 200
    curriculum: float = 0.0
    think_longer: bool = True  # Whether validation and tests allow a step for each place.

    labels = _ENDS
    parts = ("links",)
    test_only = ("test_rows",)
    summary = (
        "Each word is the number of another place in the text, or a letter. It follows the numbers from every place, "
        "and labels the place with the letter where they end."
    )
    credit = "The data is generated."
    limits = "All its rows had one length, and no two links had the same goal. With too few steps, labels are guesses."
    validated_by = "the mean of word and sequence accuracy at twice the training depth"

    @property
    def places(self) -> int:
        """Every row has room for two of the tests' deepest chains, so that depth alone is new in a test."""
        return 2 * (math.ceil(max(_TEST_FACTORS) * self.depth) + 1)

    def load(self, rows: int, seed: int) -> dict[str, Any]:
        def make(rng: random.Random, at: float) -> Row:
            # Among many places attention never finds a link's goal. So the rows grow, and after a pause the chains.
            span = 0.4 * self.curriculum
            depth = 1 if at < self.curriculum - span else grown(self.depth, at - self.curriculum + span, span)
            # Short rows use every number: one that came in when attention was already sharp might never be learnt.
            return example(min(grown(self.places, at, span) + 4, self.places), depth, rng, among=self.places)

        words = ["<pad>", "<unk>", *_ENDS, *map(str, range(self.places))]
        backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>")
        self.training = Generated(f"training {seed}", rows, make)
        self.validation = self._rows("validation", self.validation_rows, 2 * self.depth)
        return {"vocab_size": len(words), "eos_token_id": None, "id2label": dict(enumerate(self.labels))}

    def collate(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        positions = pad_sequence([torch.tensor(row["positions"]) for row in rows], batch_first=True)
        return {**super().collate(rows), "position_ids": positions}

    def initialise(self, model: PreTrainedModel) -> None:
        """Attention starts even. From random queries a few numbers turn away from their goals, and never come back."""
        for name, weight in model.named_parameters():
            if name.endswith("q_proj.weight"):
                torch.nn.init.zeros_(weight)

    def embed(self, model: PreTrainedModel, batch: dict[str, Any]) -> dict[str, Any]:
        if model.training or not self.think_longer:
            return batch
        return {**batch, "num_encoder_steps": max(model.config.num_encoder_steps, self.places)}

    def validate(self, model: PreTrainedModel) -> float:
        return sum(accuracies(self.passes(model, self.validation))) / 2

    def test(self, model: PreTrainedModel) -> dict[str, Any]:
        by_depth = []
        for depth in sorted({math.ceil(factor * self.depth) for factor in _TEST_FACTORS}):
            passes = list(self.passes(model, rows := self._rows("test", self.test_rows, depth)))
            steps = torch.cat([output.ponder_steps.cpu() for _, output in passes]).double()
            scores = dict(zip(("word_accuracy", "sequence_accuracy"), accuracies(passes), strict=True))
            by_depth.append({"links": depth, **scores, "mean_steps": steps.mean().item()})
        depths = torch.tensor([row["depths"] for row in rows])
        return {
            **by_depth[-1],
            "correlation_of_depth_and_steps": rise(depths, steps),
            "by_depth": by_depth,
            "steps_by_depth": {"mean": [round(steps[depths == each].mean().item(), 2) for each in range(depth + 1)]},
        }

    def usage(self, name: str) -> str:
        cap = f", num_encoder_steps={self.places}" if self.think_longer else ""
        text = self._rows("card", 1, self.places // 2 - 1)[0]["source"]
        return (
            "import transformers_ut\nfrom transformers import AutoModelForTokenClassification, AutoTokenizer\n\n"
            f"model = AutoModelForTokenClassification.from_pretrained({name!r})\n"
            f'text = "{text}"\n'
            f'output = model(**AutoTokenizer.from_pretrained({name!r})(text, return_tensors="pt"){cap})\n'
            "output.logits[0].argmax(-1), output.ponder_steps[0]  # each place's letter, and how long it thought"
        )

    def _rows(self, name: str, rows: int, depth: int) -> list[Row]:
        return list(Generated(f"{name} {depth}", rows, lambda rng, _: example(self.places, depth, rng)))

    @classmethod
    def draw_results(cls, results: list[Result]) -> dict[str, Picture]:
        return {"links.png": plot_depth(tests_by_model(results), results[0]["options"]["depth"], LINKS)}
