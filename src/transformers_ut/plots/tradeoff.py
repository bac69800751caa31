"""Quality against compute, as the halting threshold or the depth moves."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .labels import readable
from .picture import Picture
from .style import BLUE, styled

_LABEL_ROOM = (0.065, 0.06)  # As shares of the axes' width and height.


def plot_tradeoff(results: Iterable[Mapping[str, Any]], metric: str = "exact_match") -> Picture:
    """Draws a metric against the mean steps, with a point for each halting threshold, or against the depth.

    Args:
        results: A dict for each threshold, with the keys `halting_threshold`, `mean_steps` and `metric`; or for each
            depth, with `steps` and `metric`.
        metric: The key of the quality to draw.
    """
    if isinstance(results, str | Mapping) or not isinstance(results, Iterable):
        raise ValueError(f"`results` must be a list with a dict for each threshold, got {type(results).__name__}.")
    if not (results := list(results)):
        raise ValueError("`results` is empty. Evaluate at one halting threshold or more.")
    by_depth = isinstance(results[0], Mapping) and "steps" in results[0] and "halting_threshold" not in results[0]
    keys = ("steps", "steps", metric) if by_depth else ("halting_threshold", "mean_steps", metric)
    rows = sorted([_number(result, key, at) for key in keys] for at, result in enumerate(results))
    swept, points = [row[0] for row in rows], np.array(rows)[:, 1:]
    title = f"Quality against {'depth' if by_depth else 'compute'}"
    with styled():
        figure = Figure((6.4, 4), layout="constrained")
        axes = figure.add_subplot(title=title, ylabel=readable(metric.replace("_", " "), 40))
        axes.plot(*points.T, color=BLUE, marker="o", markersize=5)
        axes.margins(0.12)
        if by_depth:
            axes.set(xlabel="most steps for each token", xscale="log")
            axes.set_xticks(swept, [f"{steps:g}" for steps in swept])
            axes.minorticks_off()
        else:
            axes.set_xlabel("mean steps for each token")
            axes.set_title("labels: halting threshold", loc="right", size=9, weight="normal", color=BLUE)
            _label(axes, swept, points)
    return Picture(figure, title)


def _number(result: Any, key: str, at: int) -> float:
    if not isinstance(result, Mapping):
        raise ValueError(f"Result {at} must be a dict, got {type(result).__name__}.")
    if key not in result:
        raise ValueError(f"Result {at} has no {key!r}. It has {', '.join(map(repr, result)) or 'no keys'}.")
    if not isinstance(value := result[key], Real) or not math.isfinite(value):
        raise ValueError(f"Result {at} has {readable(repr(value))} under {key!r}, where a finite number belongs.")
    return float(value)


def _label(axes: Axes, thresholds: list[float], points: np.ndarray) -> None:
    """Names each point's threshold. Neighbours too close for a label each share one."""
    room = np.ptp([axes.get_xlim(), axes.get_ylim()], axis=1) * _LABEL_ROOM
    groups = [[0]]
    for at in range(1, len(points)):
        if (abs(points[at] - points[groups[-1][0]]) < room).all():
            groups[-1].append(at)
        else:
            groups.append([at])
    below = False
    for group in groups:
        text = " to ".join(dict.fromkeys(f"{thresholds[at]:g}" for at in (group[0], group[-1])))
        place = points[group].mean(0)
        below = not below and len(group) > 1  # A shared label is wide, and would reach its neighbours.
        offset = (0, -15) if below else (-7, 8)
        axes.annotate(text, tuple(place), offset, textcoords="offset points", ha="center", color=BLUE)
