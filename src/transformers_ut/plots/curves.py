"""Learning curves, from the log that `Trainer` keeps."""

import math
import re
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from ..errors import UsageError
from .labels import readable
from .picture import Picture
from .style import BLUE, ORANGE, styled

# `train_loss` is the mean over the whole run, not a point on its curve.
_BOOKKEEPING = re.compile(
    r"step|epoch|learning_rate|grad_norm|total_flos|train_loss|num_input_tokens_seen|.*(runtime|_time|_per_second)"
    r"|.*_mem_.*"
)
_COLOURS = {"training": BLUE, "validation": ORANGE}
_MOST_PANELS, _MOST_MARKERS = 24, 30

Curves = dict[str, list[tuple[float, float]]]


def plot_learning_curves(log_history: Iterable[Mapping[str, Any]]) -> Picture:
    """Draws a panel for each number in `trainer.state.log_history`, with `x` and `eval_x` in the same one.

    Timings, the learning rate and the gradient norm are left out. A value that is not finite leaves a gap.
    """
    panels = _panels(log_history)
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    with styled():
        figure = Figure((max(3.8 * columns, 5), 2.9 * rows), layout="constrained")
        for number, name in enumerate(sorted(panels, key=lambda name: name != "loss")):
            axes = figure.add_subplot(rows, columns, number + 1, sharex=figure.axes[0] if number else None)
            _draw(axes, name, panels[name])
    return Picture(figure, "Learning curves")


def _panels(log_history: Iterable[Any]) -> dict[str, Curves]:
    panels: dict[str, Curves] = {}
    for number, entry in enumerate(log_history):
        if not isinstance(entry, Mapping) or not isinstance(entry.get("step"), Real):
            raise UsageError(f"`log_history` must be a list of dicts with a numeric 'step'. Entry {number} is not one.")
        for key, value in entry.items():
            name = str(key).removeprefix("eval_")
            if isinstance(value, Real) and not isinstance(value, bool) and not _BOOKKEEPING.fullmatch(name):
                curve = panels.setdefault(name, {}).setdefault("training" if name == key else "validation", [])
                curve.append((entry["step"], float(value) if math.isfinite(value) else math.nan))
    if not panels:
        raise UsageError("`log_history` holds no loss or metric. Train for at least `logging_steps` steps.")
    if len(panels) > _MOST_PANELS:
        raise UsageError(f"`log_history` holds {len(panels)} quantities. Keep at most {_MOST_PANELS} for one picture.")
    return panels


def _draw(axes: Axes, name: str, curves: Curves) -> None:
    for split, colour in _COLOURS.items():
        if split in curves:
            steps, values = zip(*curves[split], strict=True)
            marker = "o" if len(steps) <= _MOST_MARKERS else None
            axes.plot(steps, values, color=colour, marker=marker, markersize=3, label=f"{split}, last {values[-1]:.3g}")
    finite = [value for curve in curves.values() for _, value in curve if not math.isnan(value)]
    if name.endswith("loss") and finite and 0 < 30 * min(finite) < max(finite):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set(title=readable(name.replace("_", " "), 32), xlabel="training step")
    axes.legend(fontsize=8)
