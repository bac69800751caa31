"""The scripts and examples that the manual names run on today's package."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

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
    assert "Mean steps in the decoder: " in printed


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


def test_collecting_publishes_a_result_its_row_and_a_model_with_its_code(run, tmp_path):
    for name in ("scripts", "results", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    small = {"length": 4, "validation_length": 5, "test_length": 10, "validation_rows": 4, "test_rows": 6, **TINY}
    (result,) = reproduce("copy", tmp_path / "runs", models=["act"], seeds=[0], max_steps=1, **small)
    run(tmp_path / "scripts/collect_results.py", tmp_path / "runs", "--card", tmp_path / "runs/copy/act-seed0", "new")
    assert json.loads((tmp_path / "results/algorithmic/copy-act-seed0.json").read_text()) == result
    assert f"{result['parameters']:,}" in (tmp_path / "docs/results.md").read_text()
    card = tmp_path / "model_cards/new"
    assert {path.is_symlink() for path in card.glob("*.py")} == {False}
    assert "'model_cards/new'" in (card / "README.md").read_text()
    assert AutoModelForSeq2SeqLM.from_pretrained(card).num_parameters() == result["parameters"]


# Stands in for Python: it makes venvs as Linux or Windows lays them out, and notes who installs.
FAKE_PYTHON = """#!/bin/sh
case "$*" in
  *version_info*) exit {too_old} ;;
  "-m venv "*) mkdir -p "$3/{folder}" && touch "$3/pyvenv.cfg"
    for name in {names}; do cp "$0" "$3/{folder}/$name"; done ;;
  "-m pip "*) echo "$0" >> {log} ;;
esac
"""


@pytest.fixture
def clone(tmp_path):
    if os.name == "nt":
        pytest.skip("The stand-ins for Python are shell scripts")
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("setup.cfg", "pyproject.toml", "installers"):
        (tmp_path / name).touch()
    return tmp_path


def fake_python(path, clone, too_old=False, windows=False):
    layout = {"folder": "Scripts", "names": "python python.exe"} if windows else {"folder": "bin", "names": "python"}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(FAKE_PYTHON.format(too_old=int(too_old), log=clone / "installers", **layout))
    path.chmod(0o755)


def prepare(clone, **variables):
    """How the script ended, and which Pythons it installed into."""
    variables["PATH"] = f"{clone / 'global'}:{os.defpath}"
    command = ["bash", "-c", "source scripts/environment; prepare"]
    ended = subprocess.run(command, cwd=clone, env=variables, capture_output=True, text=True)
    return ended, {Path(line).relative_to(clone).as_posix() for line in (clone / "installers").read_text().splitlines()}


@pytest.mark.parametrize(("windows", "python"), [(False, ".venv/bin/python"), (True, ".venv/Scripts/python")])
def test_packages_go_into_the_venv_alone(clone, windows, python):
    for name in ("python", "python3"):
        fake_python(clone / "global" / name, clone, windows=windows)
    ended, installers = prepare(clone)
    assert (ended.returncode, installers) == (0, {python})
    (clone / "installers").write_text("")
    assert prepare(clone)[1] == set()


def test_a_venv_of_too_old_a_python_is_set_aside_for_one_of_a_newer_python(clone):
    fake_python(clone / ".venv/bin/python", clone, too_old=True)
    (clone / ".venv/pyvenv.cfg").write_text("old")
    fake_python(clone / "global/python3", clone, too_old=True)
    fake_python(clone / "global/python", clone)
    ended, installers = prepare(clone)
    assert (ended.returncode, installers) == (0, {".venv/bin/python"}) and "too old" in ended.stderr
    assert (clone / ".venv/bin/python").read_text() == (clone / "global/python").read_text()
    assert [path.read_text() for path in clone.glob(".venv-old-*/.venv/pyvenv.cfg")] == ["old"]


def test_too_old_a_python_is_named_and_makes_no_venv(clone):
    fake_python(clone / "global/python3", clone, too_old=True)
    ended, installers = prepare(clone, PYTHON="python3")
    assert ended.returncode == 1 and "needs Python 3.11" in ended.stderr
    assert not installers and not (clone / ".venv").exists()
