"""Following links to the end of a chain. A link can point anywhere, so only attention can follow it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ..plots.depth import LINKS
from .rows import generated, grown
from .tagging import ThinkLonger
from .task import Row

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
class Links(ThinkLonger):
    depth: int = 8

    labels = _ENDS
    parts = ("links",)
    problem, test_factors, steps_per_token = LINKS, (0.5, 1, 1.5, 2, 3, 4), 1
    summary = (
        "Each word is the number of another place in the text, or a letter. It follows the numbers from every place, "
        "and labels the place with the letter where they end. All its rows had one length, and no two links had the "
        "same goal."
    )

    @property
    def places(self) -> int:
        """Every row has room for two of the tests' deepest chains, so that depth alone is new in a test."""
        return 2 * (4 * self.depth + 1)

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
        self.training = generated(f"training {seed}", rows, make)
        self.validation = self.rows("validation", self.validation_rows, 2 * self.depth)
        return {"vocab_size": len(words), "eos_token_id": None, "id2label": dict(enumerate(self.labels))}

    def collate(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        positions = pad_sequence([torch.tensor(row["positions"]) for row in rows], batch_first=True)
        return {**super().collate(rows), "position_ids": positions}

    def initialise(self, model: PreTrainedModel) -> None:
        """Attention starts even. From random queries a few numbers turn away from their goals, and never come back."""
        for name, weight in model.named_parameters():
            if name.endswith("q_proj.weight"):
                torch.nn.init.zeros_(weight)

    def example(self, split: str, size: int, rng: random.Random) -> Row:
        return example(self.places, size, rng)
