"""Scores as text for a terminal."""

from itertools import takewhile
from typing import Any


def score_table(results: dict[str, Any]) -> list[str]:
    width = max(map(len, results))
    return [
        f"{name:{width}}  {_cell(name, value):>7}  {results.get(f'{name}_signature', '')}".rstrip()
        for name, value in results.items()
        if not name.endswith("_signature")
    ]


def sweep_table(sweep: list[dict[str, Any]], scores: list[str]) -> list[str]:
    settings = takewhile(lambda name: name != "rows", sweep[0])
    names = [
        *settings,
        "mean_steps",
        *scores,
        *(name for name in ("ms_per_row", "ms_noise", "chosen") if name in sweep[0]),
    ]
    signatures = [f"{name}: {sweep[0][key]}" for name in scores if (key := f"{name}_signature") in sweep[0]]
    return _aligned(names, sweep) + (["", *signatures] if signatures else [])


def result_table(results: list[dict[str, Any]]) -> list[str]:
    """A line for each run of an experiment, with the numbers of its test."""
    shared = ("part", "model", "seed", "parameters", "seconds", "validation")
    rows = [{name: result[name] for name in shared} | result.get("test", {}) for result in results]
    names = dict.fromkeys(
        name for row in rows for name, value in row.items() if name in shared or isinstance(value, int | float)
    )
    return _aligned(list(names), rows) if rows else []


def _aligned(names: list[str], rows: list[dict[str, Any]]) -> list[str]:
    cells = [names, *([_cell(name, row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)).rstrip() for row in cells]


def _cell(name: str, value: Any) -> str:
    if value is None or name == "chosen":
        return "*" if value else ""
    if name in ("halting_threshold", "seconds") or not isinstance(value, float):
        return str(value)
    return (
        f"{value:.2f}"
        if name in ("bleu", "chrf", "perplexity") or name.endswith("steps") or name.startswith("ms_")
        else f"{value:.4f}"
    )
