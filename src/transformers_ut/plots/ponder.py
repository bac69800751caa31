"""The text as it reads, with a bar above each token for the steps it took."""

from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from .style import BLUES, MUTED, ORANGE, ORANGES, TOKEN_FONT, cut, heading, sheet, token_width
from .trace import Side

_POINTS = 11
_MARGIN, _LINE, _NARROWEST, _WORD_GAP, _BAR_GAP = 0.25, 10.0, 4.0, 0.1, 0.03  # inches
_MOST_BLOCKS = 16  # Above this a bar is not divided into its steps.


def draw_ponder(sides: list[Side]) -> Figure:
    axes = sheet()
    most = max(max(side.steps) for side in sides)
    tallest = min(0.17 * most, 1.1)
    y, right = _MARGIN, _NARROWEST
    for side in sides:
        heading(axes, _MARGIN, y, side.title, side.summary)
        y += 0.4
        for line in _lines(side, narrowest=max(0.24, token_width(f"{most} ", 8))):
            y += 0.25 + tallest * max(side.steps[index] for index, _, _ in line) / most
            for index, x, width in line:
                _token(axes, side, index, x, y, width, tallest / most, most)
                right = max(right, x + width)
            y += 0.5 if side.tags else 0.3
        y += 0.15
    return cut(axes, right + _MARGIN, y)


def _lines(side: Side, narrowest: float) -> Iterator[list[tuple[int, float, float]]]:
    """Wraps the tokens. Each gets its index, its left edge and its width."""
    line: list[tuple[int, float, float]] = []
    x = 0.0
    for index, token in enumerate(side.tokens):
        width = max(narrowest, token_width(token.strip(), _POINTS) + 2 * _BAR_GAP)
        width = max(width, token_width(side.tags[index], 8) + 2 * _BAR_GAP) if side.tags else width
        x += _WORD_GAP if line and token.startswith(" ") else 0
        if x + width > _LINE:
            yield line
            line, x = [], 0.0
        line.append((index, _MARGIN + x, width))
        x += width
    yield line


def _token(axes: Axes, side: Side, index: int, x: float, base: float, width: float, block: float, most: int) -> None:
    steps, middle = side.steps[index], x + width / 2
    colour: Any = (BLUES if index < side.given else ORANGES)(0.2 + 0.65 * steps / most)
    axes.add_artist(Rectangle((x + _BAR_GAP / 2, base), width - _BAR_GAP, -steps * block, color=colour, linewidth=0))
    if most <= _MOST_BLOCKS:
        joints = [[(x, base - step * block), (x + width, base - step * block)] for step in range(1, steps)]
        axes.add_artist(LineCollection(joints, colors="white", linewidths=1))
    axes.text(middle, base - steps * block - 0.05, str(steps), size=8, color=MUTED, ha="center")
    axes.text(middle, base + 0.2, side.tokens[index].strip(), size=_POINTS, family=TOKEN_FONT, ha="center")
    if side.tags:
        colour = MUTED if side.tags[index] == "O" else ORANGE
        axes.text(middle, base + 0.38, side.tags[index], size=8, color=colour, family=TOKEN_FONT, ha="center")
