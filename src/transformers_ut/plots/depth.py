"""Accuracy against length, beside the steps that a model spends on each place."""

from typing import Any

from matplotlib.figure import Figure

from .labels import readable
from .picture import Picture
from .style import BLUE, FAINT, MUTED, ORANGE, styled

_COLOURS = (BLUE, ORANGE, MUTED)


def plot_depth(tests: dict[str, list[dict[str, Any]]], trained: int) -> Picture:
    """`tests` holds each model's scores on running parity. Each seed gets a line."""
    with styled():
        figure = Figure((8.4, 3.4), layout="constrained")
        accuracy, steps = figure.subplots(1, 2)
        accuracy.set(title="Right on longer inputs", xlabel="bits in the input", ylabel="rows wholly right")
        steps.set(title="Later bits think longer", xlabel="a bit's place in the longest input", ylabel="mean steps")
        handles: dict[str, Any] = {}
        for at, (model, seeds) in enumerate(tests.items()):
            colour = _COLOURS[at % len(_COLOURS)]
            for test in seeds:
                points = [(each["bits"], each["sequence_accuracy"]) for each in test["by_length"]]
                (handles[readable(model)],) = accuracy.plot(*zip(*points, strict=True), "o-", color=colour, ms=3)
                if len(set(means := test["steps_by_place"]["mean"])) > 1:
                    steps.plot(means, color=colour)
        for axes in (accuracy, steps):
            handles["lengths in training"] = axes.axvspan(0, trained, color=FAINT)
            axes.set_xlim(left=0)
        accuracy.set_ylim(-0.03, 1.03)
        steps.set_ylim(bottom=0)
        figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=len(handles))
    return Picture(figure, "Train short, think longer")
