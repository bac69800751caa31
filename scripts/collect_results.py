"""Copies finished runs into the repository, and makes the tables and the plots of docs/results.md from them."""

import argparse
import json
import shutil
from pathlib import Path

from result_tables import MODELS, PAGE, ROOT, page, results

from transformers_ut.card import RESULT
from transformers_ut.integrations.remote_code import CARD_CODE, CODE_FILES
from transformers_ut.tasks.presets import TASKS


def add_result(path: Path) -> None:
    result = json.loads(path.read_text())
    if "test" in result:
        part = "" if result["part"] == result["task"] else f"{result['part']}-"
        target = ROOT / "results" / result["task"] / f"{part}{result['model']}-seed{result['seed']}.json"
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)


def add_card(run: Path, name: str) -> None:
    """The model, with files that import the installed package in place of its copy of the code."""
    target = ROOT / "model_cards" / name
    shutil.copytree(
        run, target, ignore=shutil.ignore_patterns("*.py", "*.old", ".*", "checkpoints"), dirs_exist_ok=True
    )
    for file in CODE_FILES:
        (target / file).write_text(CARD_CODE)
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
        for name, picture in (kind.draw_results(runs) if runs else {}).items():
            picture.save(ROOT / "docs" / "images" / name)
