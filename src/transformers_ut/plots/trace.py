"""What a model did with one text: the numbers that the pictures of its thinking show."""

import math
from dataclasses import dataclass

import numpy as np

from ..errors import UsageError

MAX_TOKENS = 1024
MAX_WEIGHTS = 8_000_000  # A page of about 21 MB.
MAX_GUESSES = 1_000_000  # of a board: its cells times the cap


@dataclass(frozen=True)
class Side:
    """The tokens of one stack, and how many steps each took."""

    title: str
    tokens: list[str]
    steps: list[int]
    cap: int
    given: int  # How many of the tokens the user gave. The model wrote the rest.
    tags: list[str] | None = None  # What a tagger chose for each word, at its first token.

    @property
    def summary(self) -> str:
        return f"steps for each token: mean {np.mean(self.steps):.1f}, limit {self.cap}"


@dataclass(frozen=True)
class Attention:
    """One kind of attention, over the steps that ran."""

    title: str
    summary: str
    queries: Side
    keys: list[str]
    weights: np.ndarray  # (step, layer, head, query, key)


@dataclass(frozen=True)
class Thinking:
    text: str
    answer: str | None
    sides: list[Side]
    attentions: list[Attention]  # Empty if there would be more than MAX_WEIGHTS.

    def require_attentions(self) -> list[Attention]:
        if not self.attentions:
            raise UsageError(
                f"The attention of {sum(len(side.tokens) for side in self.sides)} tokens at every step and head is "
                f"over {MAX_WEIGHTS:,} weights. Shorten the text, or save the ponder steps as .png or .svg."
            )
        return self.attentions


@dataclass(frozen=True)
class Board:
    """What a grid model would have answered at each step. Half of the grid's axes run down, the rest across."""

    shape: list[int]
    names: list[str]  # of the labels
    guesses: list[list[int]]  # (step, cell)
    given: list[bool]  # whether a cell's answer stood in the input
    cap: int

    @property
    def size(self) -> tuple[int, int]:
        across = math.prod(self.shape[-max(len(self.shape) // 2, 1) :])
        return math.prod(self.shape) // across, across

    @property
    def box(self) -> tuple[int, int]:
        """The rows and columns between two thick lines."""
        down = self.shape[: -max(len(self.shape) // 2, 1)] or [1]
        return down[-1], self.shape[-1]

    @property
    def settled(self) -> list[int]:
        """For each cell, the step from which its guess no longer changes."""
        differs = np.array(self.guesses) != self.guesses[-1]
        return (1 + (differs * np.arange(1, len(differs) + 1)[:, None]).max(0)).tolist()

    @property
    def summary(self) -> str:
        return f"steps: {len(self.guesses):,}, limit {self.cap:,}; bold cells were given"
