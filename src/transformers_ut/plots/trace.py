"""What a model did with one text: the numbers that the pictures of its thinking show."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..data.boards import rows_and_columns
from ..errors import UsageError, count

MAX_TOKENS = 1024
MAX_WEIGHTS = 8_000_000  # A page of about 21 MB.
MAX_GUESSES = 10_000_000  # of a board: its cells times its steps
WALL = "#"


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
    inputs: list[str]  # the symbol of each cell
    cap: int
    gave_up: bool = False  # whether a model that can halt did not
    wrong: Sequence[int] | None = None  # the cells that differ from a solution, if one is known

    @property
    def given(self) -> list[bool]:
        """For each cell, whether its answer stood in the input."""
        return [symbol == self.names[label] for symbol, label in zip(self.inputs, self.guesses[-1], strict=True)]

    @property
    def is_maze(self) -> bool:
        return WALL in self.names and WALL in self.inputs

    @property
    def size(self) -> tuple[int, int]:
        return rows_and_columns(self.shape)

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
        steps = (
            f"never halted in {self.cap:,} steps"
            if self.gave_up
            else f"steps: {len(self.guesses):,}, limit {self.cap:,}"
        )
        wrong = "" if self.wrong is None else f"; {count(len(self.wrong), 'wrong cell')}"
        return steps + wrong + "; bold cells were given" * (not self.is_maze)
