"""A grid model's answer as a board, with each cell shaded by the step at which it settled."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_hex
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from .page import fill
from .style import BLUES, INK, MUTED, ORANGE, TOKEN_FONT, cut, heading, sheet, token_width
from .trace import WALL, Board

_MARGIN, _TOP, _CELL, _LONGEST = 0.25, 0.8, 0.42, 12.0  # inches
_LIGHTEST = 0.08  # of BLUES, so that only a given cell is white
_SHADES = LinearSegmentedColormap.from_list("settled", BLUES(np.linspace(_LIGHTEST, 1, 32)))


def _cells(board: Board) -> list[dict[str, Any]]:
    last = len(board.guesses)
    shares = [None if given else step / last for given, step in zip(board.given, board.settled, strict=True)]
    is_maze, wrong = board.is_maze, set(board.wrong or ())
    if is_maze:  # A path that is there from the first step would hardly show.
        shares = [share and 0.4 + 0.6 * share for share in shares]
    return [
        {
            "fill": to_hex(_SHADES(share)) if share else INK if is_maze and symbol == WALL else "white",
            "ink": "white" if share is not None and share > 0.55 else INK,
            # A maze's open cell may be taken for the path before it settles.
            "given": share is None and (symbol == WALL or not is_maze),
            "settled": step,
            "wrong": at in wrong,
        }
        for at, (share, step, symbol) in enumerate(zip(shares, board.settled, board.inputs, strict=True))
    ]


def mark_wrong(axes: Axes, board: Board, left: float, top: float, side: float) -> None:
    for row, column in (divmod(at, board.size[1]) for at in board.wrong or ()):
        corner, inner = (left + (column + 0.1) * side, top + (row + 0.1) * side), 0.8 * side
        axes.add_artist(Rectangle(corner, inner, inner, fill=False, edgecolor=ORANGE, linewidth=1 + 4 * side, zorder=3))


def draw_board(board: Board) -> Figure:
    axes, (rows, columns), (box_rows, box_columns) = sheet(), board.size, board.box
    side = min(_CELL, _LONGEST / max(rows, columns))
    points = min(15 * side / _CELL, *(0.9 * side / token_width(name or " ", 1) for name in board.names))
    heading(axes, _MARGIN, _MARGIN - 0.05, "When each cell settled", board.summary)
    for at, cell in enumerate(_cells(board)):
        x, y = _MARGIN + at % columns * side, _TOP + at // columns * side
        axes.add_artist(Rectangle((x, y), side, side, facecolor=cell["fill"], edgecolor="#a7b0ba", linewidth=0.5))
        look = {"color": cell["ink"], "weight": "bold" if cell["given"] else "normal", "family": TOKEN_FONT}
        name = board.names[board.guesses[-1][at]]
        axes.text(x + side / 2, y + side / 2, name, size=points, ha="center", va="center_baseline", **look)
    mark_wrong(axes, board, _MARGIN, _TOP, side)
    right, bottom = _MARGIN + columns * side, _TOP + rows * side
    axes.hlines(np.linspace(_TOP, bottom, rows // box_rows + 1), _MARGIN, right, INK, linewidth=1.4)
    axes.vlines(np.linspace(_MARGIN, right, columns // box_columns + 1), _TOP, bottom, INK, linewidth=1.4)

    width = max(right, 0.068 * len(board.summary), 4.0)
    figure = cut(axes, width + _MARGIN, bottom + 0.85)
    key = axes.inset_axes((_MARGIN, bottom + 0.18, width - _MARGIN, 0.12), transform=axes.transData)
    steps = ScalarMappable(Normalize(0, len(board.guesses)), _SHADES)
    bar = figure.colorbar(steps, key, orientation="horizontal", ticks=MaxNLocator(integer=True))
    bar.set_label("step", color=MUTED)
    key.spines[:].set_visible(False)
    return figure


def write_board_page(board: Board) -> str:
    data = {name: getattr(board, name) for name in ("names", "guesses", "size", "box", "summary")}
    return fill("board.html", data | {"cells": _cells(board)})
