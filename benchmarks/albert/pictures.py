"""The validation score against time."""

from typing import Any

from matplotlib.figure import Figure

from transformers_ut.plots import Picture
from transformers_ut.plots.style import BLUE, INK, ORANGE, styled

_SHARES = (0.05, 0.1, 0.2, 0.5, 1)
_CURVES = {"threshold": ("thresholds", BLUE), "steps": ("the same weights at steps", ORANGE)}


def score_against_time(result: dict[str, Any]) -> Picture:
    figures = result["validation"]
    points = {name: (each["seconds"] / figures["stock"]["seconds"], each["score"]) for name, each in figures.items()}
    points |= {f"threshold {result['threshold']}": points["halting"], f"steps {result['depth']}": points["cut"]}
    title = "Score against time"
    with styled():
        figure = Figure((6.4, 4), layout="constrained")
        axes = figure.add_subplot(title=title, xlabel="time, as a share of stock ALBERT's")
        axes.set_ylabel(f"{result['metric']} on {result['rows']['validation']:,} validation rows")
        for kind, (label, colour) in _CURVES.items():
            curve = sorted((float(name.split()[1]), at) for name, at in points.items() if name.startswith(kind))
            label += " " + ", ".join(f"{setting:g}" for setting, _ in curve)
            axes.plot(*zip(*(at for _, at in curve), strict=True), "o-", color=colour, markersize=4, label=label)
        axes.plot(*points["stock"], "s", color=INK, label="stock ALBERT")
        axes.plot(*points["shallow"], "D", color=INK, fillstyle="none", label=f"fine-tuned at {result['depth']} steps")
        axes.set_xscale("log")
        axes.set_xticks(_SHARES, list(map(str, _SHARES)))
        axes.minorticks_off()
        axes.legend(loc="lower right")
    return Picture(figure, title)
