"""F1 against time, and the words that took longest."""

from typing import Any

from matplotlib.figure import Figure

from transformers_ut.plots import Picture
from transformers_ut.plots.labels import readable
from transformers_ut.plots.style import BLUE, INK, MUTED, ORANGE, styled

_CURVES = {"patience 3": BLUE, "patience 2": INK, "patience 1": MUTED, "steps": ORANGE}


def f1_against_time(result: dict[str, Any]) -> Picture:
    title, scores = "Entity F1 against time", result["development"]
    timed = {name: (each["time"], each["f1"]) for name, each in scores.items() if "time" in each}
    with styled():
        figure = Figure((6.4, 4), layout="constrained")
        axes = figure.add_subplot(title=title, xlabel="time, as a share of stock ALBERT's")
        axes.set_ylabel(f"F1 on {result['sentences']['development']:,} development sentences")
        for kind, colour in _CURVES.items():
            points = {name.split()[-1]: point for name, point in timed.items() if name.startswith(kind)}
            label = "the same model, by fixed steps" if kind == "steps" else f"{kind}, thresholds {', '.join(points)}"
            axes.plot(*zip(*points.values(), strict=True), color=colour, marker="o", markersize=4, label=label)
            if kind == "steps":  # The other curves lie too close together for labels.
                for name, point in points.items():
                    axes.annotate(name, point, (-4, 8), textcoords="offset points", ha="right", color=colour)
        axes.plot(*timed["stock"], "s", color=INK, label="stock ALBERT")
        chosen = [timed[name] for name in result["test"] if name != "stock"]
        axes.plot(*zip(*chosen, strict=True), "o", color=INK, fillstyle="none", markersize=10, label="chosen")
        axes.margins(0.08)
        axes.set_xlim(left=0)
        axes.legend(loc="lower right")
    return Picture(figure, title)


def slowest_words(result: dict[str, Any]) -> Picture:
    titles = {"kinds": "Words by their true tag", "words": "Slowest frequent words"}
    with styled():
        figure = Figure((6.4, 3.2), layout="constrained")
        for axes, (key, title) in zip(figure.subplots(1, 2, sharex=True), titles.items(), strict=True):
            steps = result["effort"][key]
            bars = axes.barh(range(len(steps)), steps.values(), color=BLUE, tick_label=list(map(readable, steps)))
            axes.bar_label(bars, fmt="%.1f", padding=3)
            axes.set(title=title, xlabel=f"mean steps, of {result['development']['stock']['mean_steps']}")
            axes.margins(x=0.15)
            axes.grid(False)
            axes.invert_yaxis()
    return Picture(figure, "Which words took longest")
