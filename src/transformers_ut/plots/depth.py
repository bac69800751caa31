"""Accuracy against a problem's size, beside the steps that a model spends on tokens of each difficulty."""

from typing import Any, NamedTuple

from matplotlib.figure import Figure

from .labels import readable
from .picture import Picture
from .style import BLUE, FAINT, MUTED, ORANGE, styled

_COLOURS = (BLUE, ORANGE, MUTED)


class Problem(NamedTuple):
    """Where a task's scores hold the figures, and the title and the x axis of each panel."""

    sizes: str
    size: str
    steps: str
    accuracy_panel: tuple[str, str]
    steps_panel: tuple[str, str]


PARITY = Problem(
    "by_length",
    "bits",
    "steps_by_place",
    ("Right on longer inputs", "bits in the input"),
    ("Later bits think longer", "a bit's place in the longest input"),
)
LINKS = Problem(
    "by_depth",
    "links",
    "steps_by_depth",
    ("Right on longer chains", "links in a chain"),
    ("Deeper places think longer", "links from a place to its chain's end"),
)


def plot_depth(tests: dict[str, list[dict[str, Any]]], trained: int, problem: Problem) -> Picture:
    """`tests` holds each model's scores. Each seed gets a line."""
    with styled():
        figure = Figure((8.4, 3.4), layout="constrained")
        accuracy, steps = figure.subplots(1, 2)
        accuracy.set(title=problem.accuracy_panel[0], xlabel=problem.accuracy_panel[1], ylabel="rows wholly right")
        steps.set(title=problem.steps_panel[0], xlabel=problem.steps_panel[1], ylabel="mean steps")
        handles: dict[str, Any] = {}
        for at, (model, seeds) in enumerate(tests.items()):
            colour = _COLOURS[at % len(_COLOURS)]
            for test in seeds:
                points = [(each[problem.size], each["sequence_accuracy"]) for each in test[problem.sizes]]
                (handles[readable(model)],) = accuracy.plot(*zip(*points, strict=True), "o-", color=colour, ms=3)
                if len(set(means := test[problem.steps]["mean"])) > 1:
                    steps.plot(means, color=colour)
        for axes in (accuracy, steps):
            handles["sizes in training"] = axes.axvspan(0, trained, color=FAINT)
            axes.set_xlim(left=0)
        accuracy.set_ylim(-0.03, 1.03)
        steps.set_ylim(bottom=0)
        figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=len(handles))
    return Picture(figure, "Train short, think longer")
