"""Copies finished runs into the repository, and makes the tables and the plot of docs/results.md from them."""

import argparse
import json
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from transformers_ut.tasks.presets import TASKS
from transformers_ut.tasks.record import RESULT, best_seeds
from transformers_ut.tasks.task import Result

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "results.md"
MODELS = {
    "neural-gpu": "the Neural GPU reduction",
    "act": "UT with ACT",
    "fixed": "UT, fixed steps",
    "transformer": "Transformer",
    "paper-act": "UT with ACT, paper's recipe",
    "paper-fixed": "UT, fixed steps, paper's recipe",
    "paper-transformer": "Transformer, paper's recipe",
}


@dataclass
class Table:
    task: str
    columns: dict[str, tuple[str, str]]  # heading -> the part, and how to write its test figures
    paper: dict[str, list[str]] = field(default_factory=dict)


_BOTH = "{character_accuracy:.2f} / {sequence_accuracy:.2f}"
_BITS = {f"{n} bits": f"{{bit_accuracy_{n}:.2f}} / {{sequence_accuracy_{n}:.2f}}" for n in (8, 16, 80)}
_ATTRACTORS = {
    str(n + 1): ("agreement", f"{{by_attractors[{n}][accuracy]:.3f}} / {{by_attractors[{n}][balanced_accuracy]:.3f}}")
    for n in range(5)
}
TABLES = {
    "algorithmic": Table(
        "algorithmic",
        {part: (part, _BOTH) for part in ("copy", "reverse", "addition")},
        {
            "the paper's UT": ["0.91 / 0.35", "0.96 / 0.46", "0.34 / 0.02"],
            "the paper's Transformer": ["0.53 / 0.03", "0.13 / 0.06", "0.07 / 0.00"],
        },
    ),
    **{
        layout: Table("neural-gpu", {name: (layout, form) for name, form in _BITS.items()})
        for layout in ("consecutive", "interleaved")
    },
    "agreement": Table(
        "agreement",
        _ATTRACTORS,
        {"the paper's UT with ACT": ["", "", "", "", "0.907"], "the paper's Transformer": ["", "", "", "", "0.883"]},
    ),
}


def results() -> list[Result]:
    return [json.loads(path.read_text()) for path in sorted((ROOT / "results").rglob("*.json"))]


def _span(values: list[int]) -> str:
    return f"{min(values):,}" if min(values) == max(values) else f"{min(values):,} to {max(values):,}"


def _row(table: Table, runs: list[Result]) -> list[str]:
    cells = []
    for part, form in table.columns.values():
        seeds = [run for run in runs if run["part"] == part]
        cells.append(form.format(**best_seeds(seeds)[0]["test"]) if seeds else "not run")
    seeds_run = str(len({run["seed"] for run in runs}))
    return [
        *cells,
        *(_span([round(run[name]) for run in runs]) for name in ("parameters", "updates", "seconds")),
        seeds_run,
    ]


def markdown(table: Table, everything: list[Result]) -> str:
    parts = {part for part, _ in table.columns.values()}
    runs = [run for run in everything if run["task"] == table.task and run["part"] in parts]
    heading = ["", *table.columns, "parameters", "updates", "seconds", "seeds"]
    rows = [heading, ["---", *["--:"] * (len(heading) - 1)]]
    rows += [[name, *cells] for name, cells in table.paper.items()]
    for model, name in MODELS.items():
        if own := [run for run in runs if run["model"] == model]:
            rows.append([name, *_row(table, own)])
    if table.task == "agreement" and runs:
        for name, key, form in (
            ("always singular", "training_majority", "{:.3f} / 0.500"),
            ("each test's commoner class", "test_majority", "{:.3f} / 0.500"),
            ("rows", "rows", "{:,}"),
        ):
            rows.append([name, *(form.format(each[key]) for each in runs[0]["test"]["by_attractors"])])
    return "".join(f"| {' | '.join(row + [''] * (len(heading) - len(row)))} |\n" for row in rows)


def page() -> str:
    """The page, with the table after each `<!-- name -->` made anew."""
    everything = results()
    return re.sub(
        r"(<!-- ([\w-]+) -->\n\n)(?:\|.*\n)*",
        lambda match: match[1] + markdown(TABLES[match[2]], everything),
        PAGE.read_text(),
    )


def add_result(path: Path) -> None:
    result = json.loads(path.read_text())
    if "test" in result:
        part = "" if result["part"] == result["task"] else f"{result['part']}-"
        target = ROOT / "results" / result["task"] / f"{part}{result['model']}-seed{result['seed']}.json"
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)


def add_card(run: Path, name: str) -> None:
    """The model without the package's code, which is beside it here."""
    target = ROOT / "model_cards" / name
    shutil.copytree(run, target, ignore=shutil.ignore_patterns("*.py", "checkpoints"), dirs_exist_ok=True)
    config = json.loads((target / "config.json").read_text())
    del config["auto_map"]
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    card = (target / "README.md").read_text()
    (target / "README.md").write_text(card.replace(repr(run.name), repr(f"model_cards/{name}")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="folders that `transformers-ut reproduce` wrote to")
    parser.add_argument("--card", nargs=2, action="append", default=[], metavar=("RUN", "NAME"), help="publish a model")
    args = parser.parse_args()
    for folder in args.runs:
        for path in folder.rglob(RESULT):
            add_result(path)
    for run, name in args.card:
        add_card(Path(run), name)
    PAGE.write_text(page())
    for task, kind in TASKS.items():
        order = list(MODELS)
        runs = sorted(
            (run for run in results() if run["task"] == task),
            key=lambda run: (kind.parts.index(run["part"]), order.index(run["model"])),
        )
        for name, picture in (kind.draw_results(best_seeds(runs)) if runs else {}).items():
            picture.save(ROOT / "docs" / "images" / name)
