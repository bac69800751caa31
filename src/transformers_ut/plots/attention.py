"""Attention as a table of heat maps: a row for each step and layer, a column for each head."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from ..errors import UsageError
from .style import BLUES, INK, MUTED, TOKEN_FONT, cut, heading, sheet, token_width
from .trace import Attention

_POINTS = 7.5
_CELL, _MARGIN, _GAP, _PAD = 0.12, 0.25, 0.2, 0.05  # All measures are in inches.
_TITLE, _HEADING, _KEY, _NARROWEST = 0.25, 0.5, 0.5, 6.3
_LONGEST_SIDE, _LARGEST_AREA = 150, 4000  # In a PNG, 15,000 pixels and 40 million.
_HALTED = "#a7b0ba"


class _Table:
    """The measures of one kind of attention."""

    def __init__(self, attention: Attention) -> None:
        self.attention = attention
        steps, self.layers, heads, queries, keys = attention.weights.shape
        self.rows = steps * self.layers
        self.map_width, self.map_height = keys * _CELL, queries * _CELL
        self.before = _MARGIN + _widest(attention.queries.tokens) + _PAD
        self.above = _TITLE + _widest(attention.keys) + _PAD
        self.column = max(self.map_width, 1.5 if self.layers > 1 else 1.0) + _GAP  # The title needs room too.
        self.row = self.above + self.map_height + _GAP
        self.width = max(self.before + heads * self.column, _NARROWEST)
        self.height = _HEADING + self.rows * self.row


def draw_attention(attentions: list[Attention]) -> Figure:
    tables = [_Table(attention) for attention in attentions]
    widths, heights = [table.width for table in tables], [table.height for table in tables]
    across = sum(widths) < sum(heights)  # The tables go side by side if that is closer to a square.
    width, height = (sum(widths), max(heights)) if across else (max(widths), sum(heights))
    if max(width, height) > _LONGEST_SIDE or width * height > _LARGEST_AREA:
        raise UsageError(
            f"Every step and head of this text would fill {width:.0f} by {height:.0f} inches. Shorten the text, "
            "or leave out the kind and save as .html, which shows one step at a time."
        )
    axes, x, y = sheet(), 0.0, _MARGIN
    for table in tables:
        heading(axes, x + _MARGIN, y, table.attention.title, table.attention.summary)
        for row in range(table.rows):
            step, layer = divmod(row, table.layers)
            _row(axes, table, step, layer, left=x + table.before, top=y + _HEADING + row * table.row)
        x, y = (x + table.width, y) if across else (x, y + table.height)
    _key(axes, _MARGIN + height)
    return cut(axes, width, _MARGIN + height + _KEY)


def _row(axes: Axes, table: _Table, step: int, layer: int, left: float, top: float) -> None:
    attention, y = table.attention, top + table.above
    font: dict[str, Any] = {"size": _POINTS, "family": TOKEN_FONT, "va": "center_baseline", "rotation_mode": "anchor"}
    halted = np.array(attention.queries.steps) <= step
    for index, token in enumerate(attention.queries.tokens):
        colour = _HALTED if halted[index] else INK
        axes.text(left - _PAD, y + (index + 0.5) * _CELL, token.strip(), color=colour, ha="right", **font)
    for head, weights in enumerate(attention.weights[step, layer]):
        x = left + head * table.column
        title = f"step {step + 1}, " + (f"layer {layer + 1}, " if table.layers > 1 else "") + f"head {head + 1}"
        axes.text(x, top + _TITLE - 0.1, title, size=8, color=MUTED)
        for index, token in enumerate(attention.keys):
            label, middle = token.strip(), x + (index + 0.5) * _CELL
            if len(label) == 1:  # Single characters stand upright, so that they read as the text does.
                axes.text(middle, y - _PAD, label, size=_POINTS, family=TOKEN_FONT, ha="center")
            else:
                axes.text(middle, y - _PAD, label, rotation=90, **font)
        shown = np.ma.masked_array(weights, np.broadcast_to(halted[:, None], weights.shape))
        _heat_map(axes, shown, x, y, table.map_width, table.map_height)


def _key(axes: Axes, y: float) -> None:
    _heat_map(axes, np.linspace(0, 1, 100)[None] ** 2, _MARGIN, y, 2.5, _CELL)
    for weight in (0, 0.05, 0.25, 0.5, 1):
        axes.text(_MARGIN + 2.5 * weight**0.5, y + 0.27, f"{weight:g}", size=8, color=MUTED, ha="center")
    axes.text(_MARGIN + 2.6, y + 0.1, "attention weight", color=MUTED)
    _heat_map(axes, np.ma.masked_all((1, 1)), 4.3, y, 0.4, _CELL)
    axes.text(4.8, y + 0.1, "the token has halted", color=MUTED)


def _heat_map(axes: Axes, weights: np.ndarray, x: float, y: float, width: float, height: float) -> None:
    # On a square-root scale, attention that is spread over many tokens still shows.
    image = AxesImage(axes, cmap=BLUES, norm=PowerNorm(0.5, 0, 1), interpolation="none")
    image.set_data(weights)
    axes.add_image(image).set_extent((x, x + width, y + height, y))


def _widest(tokens: list[str]) -> float:
    return max(token_width(token.strip(), _POINTS) for token in tokens)
