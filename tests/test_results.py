"""The published tables follow from the results, and each published model earns the figures on its card."""

import json
import re
import runpy
import shlex
import tarfile
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

import pytest
import transformers
from huggingface_hub import ModelCard

from tests.data.conftest import cache  # noqa: F401  (keeps these tests out of the user's cache too)
from tests.processes import ROOT
from transformers_ut.card import task_card
from transformers_ut.cli.parser import parse
from transformers_ut.data import read_symbols
from transformers_ut.tasks.presets import TASKS, plan
from transformers_ut.tasks.strings import accuracies
from transformers_ut.training import evaluate, load_model
from transformers_ut.training.settings import trial_config

TRAINED = sorted(path.parent for path in ROOT.glob("model_cards/*/model.safetensors"))
REPRODUCED = [folder for folder in TRAINED if folder.name != "sudoku"]  # which `train` made
RESULTS = [*sorted(ROOT.glob("results/*/*.json")), *(folder / "result.json" for folder in REPRODUCED)]
ARCHIVES = {"babi": "babi", "translation": "multi30k"}
each_model = pytest.mark.parametrize("folder", REPRODUCED, ids=lambda folder: folder.name)


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def unpacked(name, folder):
    archive = ROOT.parent / "shared" / "data" / f"{name}.tar.xz"
    if not archive.exists():
        pytest.skip(f"needs {archive.name} in ../shared/data")
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    return str(folder)


# Each gives figures that the card claims, and those that the model earns now. A whole test would take minutes.


def short_strings(task, model, test):
    bands = test["by_length"][:3]
    rows = task._rows("test", task.test_rows, task.test_length)[: sum(band["rows"] for band in bands)]
    claimed = fmean([band["sequence_accuracy"] for band in bands], [band["rows"] for band in bands])
    return claimed, pytest.approx(accuracies(rows, task.write(model, rows))["sequence_accuracy"], abs=0.01)


def long_rows(task, model, test):
    task.test_rows = 10
    names = ["sequence_accuracy", "mean_steps", *(name for name in test if name.startswith("correlation"))]
    earned = task.test(model)
    return [test[name] for name in names], pytest.approx([earned[name] for name in names], rel=0.01)


def one_babi_task(task, model, test):
    (earned,) = task.test(model)["by_task"]
    return test["by_task"][earned["task"] - 1], pytest.approx(earned, abs=0.01)


def bleu(task, model, test):
    pairs = task.tests["test"]
    options = {"num_beams": task.num_beams}
    earned = task._scores(model, pairs, **options)
    return [test["bleu"], test["mean_steps"]], pytest.approx([earned["bleu"], earned["mean_steps"]], rel=0.003)


FIGURES = dict(algorithmic=short_strings, parity=long_rows, links=long_rows, babi=one_babi_task, translation=bleu)


def test_the_tables_are_made_from_the_results():
    assert runpy.run_path(ROOT / "scripts" / "result_tables.py")["page"]() == (ROOT / "docs/results.md").read_text()


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_results_command_still_gives_its_settings(path):
    result = json.loads(path.read_text())
    args = parse(shlex.split(result["command"])[1:])
    (run,) = plan(args.task, args.preset or "cpu", args.parts, args.models, args.seeds, args.settings)
    planned = json.loads(json.dumps(asdict(run)))
    for each in (planned, result):  # A default counts the same whether it is named or not.
        each["config"] = trial_config(TASKS[run.task].head, each["config"]).to_dict()
    assert planned == {name: result[name] for name in planned}


@pytest.mark.parametrize(("name", "size"), [("parity", 320), ("links", 32)])
def test_a_model_that_thinks_longer_solves_its_largest_test_with_no_setting(name, size):
    result = result_of(folder := ROOT / "model_cards" / name)
    task = TASKS[name](name, None, **result["options"])
    task.load(1, 0)
    batch = task.collate(task.rows("test", 2, size))
    assert task.head.kind.from_pretrained(folder)(batch["input_ids"]).logits.argmax(-1).equal(batch["labels"])


@pytest.mark.parametrize("folder", TRAINED, ids=lambda folder: folder.name)
def test_the_commands_tokenize_as_the_model_was_trained(folder):
    saved = transformers.AutoTokenizer.from_pretrained(folder)
    assert load_model(folder)[1]("1 0").input_ids == saved("1 0").input_ids


def test_the_sudoku_cards_example_gives_a_valid_board(monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "model_cards/sudoku/README.md").read_text(), re.S)[1], names)
    puzzle, board = names["puzzle"], names["board"]
    assert puzzle.count(".") == 81 - 17 and all(a in (".", b) for a, b in zip(puzzle, board, strict=True))
    for group in (lambda at: at // 9, lambda at: at % 9, lambda at: (at // 27, at % 9 // 3)):
        assert len({(group(at), digit) for at, digit in enumerate(board)}) == 81


@pytest.mark.slow
def test_the_sudoku_model_earns_the_figure_on_its_card(tmp_path):
    folder, (path,) = ROOT / "model_cards/sudoku", Path(unpacked("sudoku", tmp_path)).rglob("validation.csv")
    claims = {each.metric_type: each.metric_value for each in ModelCard.load(folder / "README.md").data.eval_results}
    earned = evaluate(*load_model(folder), read_symbols(path)[0].select(range(200)))
    assert earned["exact_match"] == pytest.approx(claims["exact_match"], abs=0.025)  # two deviations of 200 rows


def test_the_weights_are_small():
    sizes = [(folder / "model.safetensors").stat().st_size for folder in TRAINED]
    assert max(sizes) < 10e6 and sum(sizes) < 30e6


@each_model
def test_a_card_states_its_result_and_its_example_runs(folder, monkeypatch):
    result, card = result_of(folder), ModelCard.load(folder / "README.md")
    assert {claim.metric_type: claim.metric_value for claim in card.data.eval_results} == pytest.approx(
        {name: value for name, value in result["test"].items() if isinstance(value, int | float)}, abs=1e-4
    )
    task = TASKS[result["task"]](result["part"], "multi30k", **result["options"])
    monkeypatch.setattr(task, "usage", str)
    written = task_card(task, result, "", [path.name for path in folder.glob("*.png")])
    assert card.text.partition("## Results")[2] == written.partition("## Results")[2]
    monkeypatch.chdir(ROOT)
    exec(re.search(r"```python\n(.*?)```", card.text, re.S)[1], {})


@pytest.mark.slow
@each_model
def test_a_model_earns_the_figure_on_its_card(folder, tmp_path):
    result = result_of(folder)
    kind = TASKS[result["task"]]
    data = unpacked(ARCHIVES[result["task"]], tmp_path) if kind.needs_data else None
    task = kind("qa2" if result["task"] == "babi" else result["part"], data, **result["options"])
    task.load(1, 0)
    task.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = kind.head.kind.from_pretrained(folder)
    claimed, earned = FIGURES[result["task"]](task, model, result["test"])
    assert claimed == earned  # Nearly: another CPU may round a close choice the other way.
