"""A maze at four of its steps, with its walls and the path as the model then saw it."""

import math
from collections import Counter

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from .board import mark_wrong
from .style import INK, MUTED, TOKEN_FONT, cut, heading, sheet
from .trace import WALL, Board

_MARGIN, _TOP, _SIDE, _PANELS = 0.25, 1.0, 2.3, 4  # inches, but for the last
_PATH, _LANDMARK = "#4a9be8", "#ffd54a"


def draw_maze(board: Board) -> Figure:
    axes, (rows, columns), last = sheet(), board.size, len(board.guesses)
    side, inputs = _SIDE / max(rows, columns), np.array(board.inputs)
    # The commonest symbols are walls and open cells. Rare ones, such as the start and the goal, keep their letter.
    common = {WALL, *[symbol for symbol, _ in Counter(board.inputs).most_common(2) if symbol != WALL][:1]}
    landmarks = ~np.isin(inputs, list(common))
    heading(axes, _MARGIN, _MARGIN - 0.05, "The path, step by step", board.summary)
    right = 0.0
    for step in sorted({math.ceil(last * (panel / _PANELS) ** 1.5) for panel in range(1, _PANELS + 1)}):
        left, bottom = right + _MARGIN, _TOP + rows * side
        right, guess = left + columns * side, np.array(board.names)[board.guesses[step - 1]]
        colours = np.ones((rows * columns, 3))
        for cells, colour in ((inputs == WALL, INK), (landmarks, _LANDMARK), (guess != inputs, _PATH)):
            colours[cells] = to_rgb(colour)
        axes.imshow(colours.reshape(rows, columns, 3), extent=(left, right, bottom, _TOP), interpolation="none")
        axes.plot([left, right, right, left, left], [_TOP, _TOP, bottom, bottom, _TOP], color=INK, linewidth=1.4)
        axes.text(left, _TOP - 0.08, f"step {step:,}", color=MUTED)
        for at in np.flatnonzero(landmarks):
            middle = left + (at % columns + 0.5) * side, _TOP + (at // columns + 0.5) * side
            axes.text(
                *middle, inputs[at], size=min(70 * side, 12), ha="center", va="center_baseline", family=TOKEN_FONT
            )
    mark_wrong(axes, board, left, _TOP, side)
    return cut(axes, max(right, 5.0) + _MARGIN, bottom + _MARGIN)
