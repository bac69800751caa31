"""The scripts and examples that the manual names run on today's package."""

import json
import re
import runpy
import shutil
import sys
from functools import partial

import pytest
import transformers
from transformers import AutoModelForSeq2SeqLM

from tests.convert.t5 import save_t5
from tests.processes import ROOT
from tests.tasks.conftest import TINY
from transformers_ut.tasks import reproduce


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
        monkeypatch.syspath_prepend(script.parent)
        sys.modules.pop("result_tables", None)  # Its own path says where results are written.
        runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_quickstart_trains_saves_and_shows_steps(tmp_path, capsys):
    example = runpy.run_path(str(ROOT / "examples/quickstart.py"))
    train, numbers = example["train"], example["distinct_numbers"](50)

    def briefly(*args, **kwargs):
        return transformers.Seq2SeqTrainingArguments(*args, **kwargs | {"max_steps": 2})

    train.__globals__["Seq2SeqTrainingArguments"] = briefly
    train(numbers, str(tmp_path), 0)
    example["show"](numbers[:2], str(tmp_path))
    printed = capsys.readouterr().out
    assert printed.count("\n  steps ") == 4 and "Sequence accuracy on 2 unseen inputs" in printed


def test_the_parity_example_prints_a_row_for_each_length_and_draws_its_picture(run, tmp_path, monkeypatch):
    small = {"max_steps": 1, "bits": 2, "validation_rows": 2, "test_rows": 2, **TINY}
    monkeypatch.setattr("transformers_ut.tasks.reproduce", partial(reproduce, **small))
    printed = run(ROOT / "examples/think_longer.py", "--output", tmp_path)
    assert re.findall(r"^ +(\d+)(?: +[\d.]+){3}$", printed, re.M) == ["1", "2", "3", "4", "8", "14", "20"]
    assert (tmp_path / "think-longer.png").exists()


def test_the_dates_example_keeps_its_test_rows_unseen(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(ROOT / "examples/dates.py")
    train, dev, test = (set((tmp_path / f"{n}.csv").read_text().splitlines()[1:]) for n in ("train", "dev", "test"))
    assert len(test) == 1000 and dev and train and not test & (train | dev)


@pytest.mark.slow
def test_the_comparison_with_t5_finds_the_same_translations(run, tmp_path):
    save_t5(tmp_path / "t5")
    (tmp_path / "lines.en").write_text("a b c\nd\n")
    assert "Same translations: 2 of 2." in run(
        ROOT / "scripts/compare_with_t5.py", tmp_path / "t5", tmp_path / "lines.en"
    )


def test_collecting_publishes_a_result_its_row_and_a_model_with_shared_code(run, tmp_path):
    for name in ("scripts", "results", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    small = {"length": 4, "validation_length": 5, "test_length": 10, "validation_rows": 4, "test_rows": 6, **TINY}
    (result,) = reproduce("copy", tmp_path / "runs", models=["act"], seeds=[0], max_steps=1, **small)
    run(tmp_path / "scripts/collect_results.py", tmp_path / "runs", "--card", tmp_path / "runs/copy/act-seed0", "new")
    assert json.loads((tmp_path / "results/algorithmic/copy-act-seed0.json").read_text()) == result
    assert f"{result['parameters']:,}" in (tmp_path / "docs/results.md").read_text()
    card = tmp_path / "model_cards/new"
    assert {path.is_symlink() for path in card.glob("*.py")} == {True}
    assert "'model_cards/new'" in (card / "README.md").read_text()
    assert AutoModelForSeq2SeqLM.from_pretrained(card).num_parameters() == result["parameters"]
