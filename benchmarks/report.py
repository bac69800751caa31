"""A run's results as Markdown tables and a plot."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .workloads import BASELINES, COMPILED, INT8, INT8_ENGINES, ONE_THREAD, SWEEP

LABELS = {
    "fixed": "ours, 6 fixed steps",
    "act-2": "ours, ACT at 2 steps",
    INT8: "ours, ACT at 2 steps, int8",
    "act-6": "ours, ACT at 6 steps",
    "fixed-plain": "ours, fixed, without the kernel",
    "fixed-untied": "ours, 6 untied layers",
    "fixed-compiled": "ours, fixed, compiled",
    "act-2-compiled": "ours, ACT at 2 steps, compiled",
    "onnx-fixed": "ours, fixed, exported",
    "onnx-fixed-int8": "ours, fixed, exported in int8",
    "onnx-act-2": "ours, ACT at 2 steps, exported",
    "onnx-act-2-int8": "ours, ACT at 2 steps, exported in int8",
    "rotary": "ours, causal, rotary",
    "relative": "ours, causal, relative",
    "llama": "Llama",
    "bart": "BART",
    "bart-compiled": "BART, compiled",
    "bart-kernel": "BART with our kernel",
    "t5": "T5",
    "ct2-float32": "CTranslate2 float32",
    "ct2-int8": "CTranslate2 int8",
    ONE_THREAD: "CTranslate2 int8, one thread",
}
# Each ratio is the time of the fastest of the first models over that of the last.
RATIOS = {
    "fixed: speed over the faster of BART and T5": (BASELINES, "fixed"),
    "fixed: speed over CTranslate2 float32": (("ct2-float32",), "fixed"),
    "ACT at 2: speed over CTranslate2 int8": (INT8_ENGINES, "act-2"),
    "ACT at 2 in int8: speed over CTranslate2 int8": (INT8_ENGINES, INT8),
    "fixed, exported: speed over CTranslate2 float32": (("ct2-float32",), "onnx-fixed"),
    "ACT at 2, exported: speed over CTranslate2 float32": (("ct2-float32",), "onnx-act-2"),
    "ACT at 2, exported in int8: speed over CTranslate2 int8": (INT8_ENGINES, "onnx-act-2-int8"),
    "ACT at 2: time over fixed": (("act-2",), "fixed"),
    "ACT at 6: time over fixed": (("act-6",), "fixed"),
    "fixed, compiled: speed over BART": (("bart",), "fixed-compiled"),
    "fixed, compiled: speed over compiled BART": (("bart-compiled",), "fixed-compiled"),
    "ACT at 2, compiled: speed over CTranslate2 float32": (("ct2-float32",), "act-2-compiled"),
    "ACT at 2, compiled: time over fixed, compiled": (("act-2-compiled",), "fixed-compiled"),
    "rotary: time over Llama": (("rotary",), "llama"),
    "relative: time over Llama": (("relative",), "llama"),
    "kernel: BART's speed with it over without": (("bart",), "bart-kernel"),
    "design: our speed over BART's, both with the kernel": (("bart-kernel",), "fixed"),
    "of which tying: our speed over 6 untied layers": (("fixed-untied",), "fixed"),
}
Results = dict[str, dict[str, dict[str, Any]]]  # workload -> model -> figures


def _table(title: str, columns: list[str], rows: dict[str, list[str]]) -> str:
    lines = [[title, *columns], ["---", *["--:"] * len(columns)]]
    lines += [[name, *cells] for name, cells in rows.items() if any(cells)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def _ratio(figures: dict[str, dict[str, Any]], others: tuple[str, ...], base: str) -> str:
    if not all(name in figures for name in (*others, base)):
        return ""
    return f"{figures[base]['tokens_per_second'] / max(figures[name]['tokens_per_second'] for name in others):.2f}"


def _growth(short: dict[str, Any] | None, long: dict[str, Any] | None) -> str:
    if not short or not long:
        return ""
    before, after = 1000 / short["tokens_per_second"], 1000 / long["tokens_per_second"]
    less, more = short["peak_mib"], long["peak_mib"]
    time = f"time {after / before:.2f}x ({after - before:+.2f} ms a token)"
    return f"{time}, memory {more / less:.2f}x ({more - less:+.0f} MiB)"


def tables(results: Results) -> str:
    def by_model(title: str, cell: str, names: Iterable[str] = LABELS) -> str:
        rows = {
            LABELS[name]: [cell.format(**figures[name]) if name in figures else "" for figures in results.values()]
            for name in names
        }
        return _table(title, list(results), rows)

    ratios = {name: [_ratio(figures, *models) for figures in results.values()] for name, models in RATIOS.items()}
    ratios["ACT at 2: measured mean steps"] = [str(f.get("act-2", {}).get("mean_steps", "")) for f in results.values()]
    exported = [figures.get("onnx-act-2", {}).get("decoder_steps", "") for figures in results.values()]
    ratios["ACT at 2, exported: measured mean steps of the decoder"] = list(map(str, exported))
    longs = [workload for workload in results if workload.endswith("-long")]
    growth = {
        label: [
            _growth(results.get(long.removesuffix("-long"), {}).get(name), results[long].get(name)) for long in longs
        ]
        for name, label in LABELS.items()
    }
    return "\n\n".join(
        (
            by_model("tokens a second", "{tokens_per_second:,.0f} ±{spread:.0%}"),
            by_model("peak MiB", "{peak_mib:,.0f}"),
            by_model("seconds for the first call, which compiles", "{first_seconds:,.0f}", COMPILED),
            _table("ratio", list(results), ratios),
            *([_table("growth from 32 to 320 tokens", longs, growth)] if longs else []),
        )
    )


def plot(results: Results, title: str, path: Path) -> None:
    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 6], [0, 1], ":", color="grey", label="in proportion")
    for workload, figures in results.items():
        if SWEEP[0] in figures:
            fixed = figures["fixed"]["tokens_per_second"]
            halting = [f for name, f in figures.items() if "mean_steps" in f and name != INT8]
            points = [(f["mean_steps"], fixed / f["tokens_per_second"]) for f in halting]
            axes.plot(*zip(*sorted(points), strict=True), marker="o", label=workload)
    axes.set(
        xlabel="mean steps under ACT", ylabel="time over 6 fixed steps", title=title, xlim=(0, 6.2), ylim=(0, None)
    )
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
