"""Accuracy against the length of the input."""

from typing import Any

from matplotlib.figure import Figure

from .labels import readable
from .picture import Picture
from .style import FAINT, styled

_METRICS = ("character_accuracy", "sequence_accuracy")
_DASHED = "paper-"  # A model with the paper's recipe takes the colour of its namesake.
_TITLE = "Accuracy against length"


def plot_lengths(panels: dict[str, dict[str, list[list[dict[str, Any]]]]], trained: int) -> Picture:
    """`panels` holds, for each problem, model and seed, the scores of bands of lengths from `shortest` to `longest`."""
    kinds = list(dict.fromkeys(model.removeprefix(_DASHED) for lines in panels.values() for model in lines))
    with styled():
        figure = Figure((max(3.2 * len(panels), 6), 5.6), layout="constrained")
        grid = figure.subplots(len(_METRICS), len(panels), sharex=True, sharey=True, squeeze=False)
        handles = {}
        for column, (problem, lines) in zip(grid.T, panels.items(), strict=True):
            column[0].set_title(readable(problem))
            column[-1].set_xlabel("input length")
            for axes, metric in zip(column, _METRICS, strict=True):
                handles["lengths in training"] = axes.axvspan(0, trained, color=FAINT)
                axes.set_ylim(-0.03, 1.03)
                for model, bands in ((model, bands) for model, seeds in lines.items() for bands in seeds):
                    middles = [(band["shortest"] + band["longest"]) / 2 for band in bands]
                    kind = model.removeprefix(_DASHED)
                    look: dict[str, Any] = {"color": f"C{kinds.index(kind)}", "ls": "-" if kind == model else "--"}
                    (handles[readable(model)],) = axes.plot(middles, [band[metric] for band in bands], **look)
        for axes, metric in zip(grid[:, 0], _METRICS, strict=True):
            axes.set_ylabel(metric.replace("_", " "))
        figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=4)
    return Picture(figure, _TITLE)
