"""Accuracy against a problem's size, beside the steps that a model spends on tokens of each difficulty."""

from itertools import cycle
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from .labels import readable
from .picture import Picture
from .style import BLUE, FAINT, MUTED, ORANGE, styled


class Problem(NamedTuple):
    """The keys of a task's result, and the title and the x axis of each panel."""

    setting: str
    sizes: str
    size: str
    accuracy: str
    depth: str
    file: str
    accuracy_panel: tuple[str, str]
    steps_panel: tuple[str, str]


PARITY = Problem(
    *("bits", "by_length", "bits", "bit_accuracy", "place", "think-longer.png"),
    ("Right on longer inputs", "bits in the input"),
    ("Later bits think longer", "a bit's place in the longest input"),
)
LINKS = Problem(
    *("depth", "by_depth", "links", "word_accuracy", "depth", "links.png"),
    ("Right on longer chains", "links in a chain"),
    ("Deeper places think longer", "links from a place to its chain's end"),
)


def plot_depth(results: list[dict[str, Any]], problem: Problem) -> Picture:
    """Each run gets a line, in the colour of its model."""
    colours = dict(zip(dict.fromkeys(result["model"] for result in results), cycle((BLUE, ORANGE, MUTED))))
    with styled():
        figure = Figure((8.4, 3.4), layout="constrained")
        accuracy, steps = figure.subplots(1, 2)
        accuracy.set(title=problem.accuracy_panel[0], xlabel=problem.accuracy_panel[1], ylabel="rows wholly right")
        steps.set(title=problem.steps_panel[0], xlabel=problem.steps_panel[1], ylabel="mean steps")
        handles: dict[str, Any] = {}
        for model, test in ((result["model"], result["test"]) for result in results):
            points = [(each[problem.size], each["sequence_accuracy"]) for each in test[problem.sizes]]
            (handles[readable(model)],) = accuracy.plot(*zip(*points, strict=True), "o-", color=colours[model], ms=3)
            if len(set(means := test[f"steps_by_{problem.depth}"]["mean"])) > 1:
                steps.plot(means, color=colours[model])
        for axes in (accuracy, steps):
            handles["sizes in training"] = axes.axvspan(0, results[0]["options"][problem.setting], color=FAINT)
            axes.set_xlim(left=0)
        accuracy.set_ylim(-0.03, 1.03)
        steps.set_ylim(bottom=0)
        figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=len(handles))
    return Picture(figure, "Train short, think longer")
