"""Which words take the most steps."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from .labels import readable
from .picture import Picture
from .style import BLUE, styled


def plot_word_steps(panels: Mapping[str, Mapping[str, float]], cap: int) -> Picture:
    """A panel for each title, with a bar for the mean steps of each of its words."""
    with styled():
        figure = Figure((3.2 * len(panels), 1 + 0.2 * max(map(len, panels.values()))), layout="constrained")
        for at, (title, steps) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), at, title=title, xlabel=f"mean steps, of {cap}")
            bars = axes.barh(range(len(steps)), list(steps.values()), color=BLUE)
            axes.bar_label(bars, fmt="%.1f", padding=3)
            axes.set_yticks(range(len(steps)), list(map(readable, steps)))
            axes.set_xlim(0, 1.15 * cap)
            axes.grid(False)
            axes.invert_yaxis()
    return Picture(figure, "Which words took longest")
