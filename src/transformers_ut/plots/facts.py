"""Where a story's lines look at each step, as in the paper's bAbI figures."""

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from .labels import readable
from .picture import Picture
from .style import BLUES, MUTED, ORANGE, styled


def plot_facts(title: str, lines: list[str], supporting: list[int], weights: np.ndarray, steps: list[int]) -> Picture:
    """`lines` are the question, then the facts from last to first. `weights` is (step, head, query, key)."""
    ran = [step for step in weights if step.any()]
    heads, order = weights.shape[1], list(reversed(range(len(lines))))
    with styled():
        figure = Figure((3.6 + len(ran) * (0.25 * heads + 0.3), 1.8 + 0.25 * len(lines)), layout="constrained")
        figure.suptitle(readable(title, 120), x=0.01, ha="left", weight="bold")
        panels = figure.subplots(1, len(ran), sharey=True, squeeze=False)[0]
        for number, (axes, step) in enumerate(zip(panels, ran, strict=True), 1):
            # A halted line's row is zero, so this is the mean over those that still run.
            mean = step.sum(1) / step.sum((1, 2))[:, None]
            image = axes.imshow(mean.T[order], cmap=BLUES, norm=PowerNorm(0.5, 0, 1), aspect="auto")
            axes.set_title(f"step {number}", size=9, weight="normal", color=MUTED)
            axes.set_xticks(range(heads), map(str, range(1, heads + 1)))
            axes.set_xlabel("head")
            axes.grid(False)
        panels[0].set_yticks(range(len(lines)), [f"{readable(lines[at], 60)} ({steps[at]})" for at in order])
        for at, label in zip(order, panels[0].get_yticklabels(), strict=True):
            label.set(color=ORANGE if at in supporting else MUTED, weight="bold" if at == 0 else "normal")
        figure.colorbar(image, ax=list(panels), label="attention received", aspect=25)
        figure.supxlabel("orange: supporting facts; in brackets: the line's steps", size=9, color=MUTED)
    return Picture(figure, "Attention over the facts")
