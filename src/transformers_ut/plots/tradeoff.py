"""Quality against compute, as the halting threshold or the depth moves."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..errors import UsageError
from .labels import readable
from .picture import Picture
from .style import BLUE, INK, MUTED, ORANGE, styled

_LABEL_ROOM = (0.13, 0.06)  # As shares of the axes' width and height.
_CAPS = ("num_encoder_steps", "num_decoder_steps")
_COSTS = {
    "steps": "most steps for each token",
    "mean_steps": "mean steps for each token",
    "ms_per_row": "ms for each row",
}


def plot_tradeoff(results: Iterable[Mapping[str, Any]], metric: str = "exact_match") -> Picture:
    """Draws a metric against the mean steps, and against the time if that was measured, or against the depth.

    Args:
        results: What `calibrate` or a sweep returns. That is a dict for each threshold, with the keys
            `halting_threshold`, `mean_steps` and `metric`; or for each depth, with `steps` and `metric`.
        metric: The key of the quality to draw.
    """
    if not (results := list(results)):
        raise UsageError("`results` is empty. Evaluate at one halting threshold or more.")
    scores = [_number(result, metric, at) for at, result in enumerate(results)]
    by_depth = "steps" in results[0] and "halting_threshold" not in results[0]
    costs = ["steps"] if by_depth else ["mean_steps", "ms_per_row"] if "ms_per_row" in results[0] else ["mean_steps"]
    title = f"Quality against {'depth' if by_depth else 'compute'}"
    with styled():
        figure = Figure((2.4 + 4 * len(costs), 4), layout="constrained")
        panels = figure.subplots(1, len(costs), sharey=True, squeeze=False)[0]
        panels[0].set(title=title, ylabel=readable(metric.replace("_", " "), 40))
        for axes, cost in zip(panels, costs, strict=True):
            points = np.array([[_number(result, cost, at) for at, result in enumerate(results)], scores]).T
            axes.set_xlabel(_COSTS[cost])
            axes.margins(0.12)
            if by_depth:
                points = points[points[:, 0].argsort()]
                axes.plot(*points.T, color=BLUE, marker="o", markersize=5)
                axes.set_xscale("log")
                axes.set_xticks(points[:, 0], [f"{steps:g}" for steps in points[:, 0]])
                axes.minorticks_off()
            else:
                _draw_settings(axes, results, points)
        if not by_depth:
            panels[0].legend(title="labels: threshold" + " or steps" * ("halting" in results[0]))
    return Picture(figure, title)


def _draw_settings(axes: Axes, results: list[Mapping[str, Any]], points: np.ndarray) -> None:
    """A line through each rule's thresholds, squares for fewer steps, and a ring around the chosen setting."""
    caps = ["+".join(str(value) for name, value in each.items() if name in _CAPS) for each in results]
    series: dict[tuple[str, bool], list[int]] = {}
    for at, result in enumerate(results):
        rule = str(result.get("halting", "halting"))
        first = series.get((rule, False), [at])[0]
        series.setdefault((rule, rule == "none" or caps[at] != caps[first]), []).append(at)
    axes.update_datalim(points)  # The labels' room follows from the final limits.
    for (rule, by_cap), places in series.items():
        name, colour = ("fixed depth", ORANGE) if rule == "none" else (readable(rule, 40), BLUE)
        if by_cap:
            name += "" if rule == "none" else ", lower cap"
            axes.plot(*points[places].T, "s", color=colour, markersize=5, label=name)
            for at in places if rule == "none" else ():
                gaps = (points[at] - points[places]) / _room(axes)
                taken = ((gaps[:, 0] > 0) & (abs(gaps) < 0.8).all(1)).any()  # by another point on its left
                side: dict[str, Any] = {"xytext": (6, -3)} if taken else {"xytext": (-6, -3), "ha": "right"}
                axes.annotate(readable(caps[at]), tuple(points[at]), textcoords="offset points", c=colour, **side)
        elif len(places) == 1 and "halting" in results[0]:
            axes.plot(*points[places].T, "D", color=MUTED, markersize=5, label=name)
        else:
            thresholds = {at: _number(results[at], "halting_threshold", at) for at in places}
            places.sort(key=thresholds.__getitem__)
            axes.plot(*points[places].T, color=colour, marker="o", markersize=5, label=name)
            _label(axes, sorted(thresholds.values()), points[places])
    if chosen := [at for at, result in enumerate(results) if result.get("chosen")]:
        axes.plot(*points[chosen].T, "o", color=INK, fillstyle="none", markersize=13, label="chosen")


def _number(result: Any, key: str, at: int) -> float:
    if not isinstance(result, Mapping):
        raise UsageError(f"`results` must be a list, and result {at} must be a dict, got {type(result).__name__}.")
    if key not in result:
        raise UsageError(f"Result {at} has no {key!r}. It has {', '.join(map(repr, result)) or 'no keys'}.")
    if not isinstance(value := result[key], Real) or not math.isfinite(value):
        raise UsageError(f"Result {at} has {readable(repr(value))} under {key!r}, where a finite number belongs.")
    return float(value)


def _room(axes: Axes) -> np.ndarray:
    return np.ptp([axes.get_xlim(), axes.get_ylim()], axis=1) * _LABEL_ROOM


def _label(axes: Axes, thresholds: list[float], points: np.ndarray) -> None:
    """Names each point's threshold. Neighbours too close for a label each share one."""
    room, groups = _room(axes), [[0]]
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
