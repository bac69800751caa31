"""The script with which users check a converted model against its source."""

import runpy
import subprocess
import sys

import pytest

from tests.convert.looped import save_looped
from tests.convert.sources import edit_config, save
from tests.processes import ROOT
from transformers_ut.convert import convert

SCRIPT = str(ROOT / "scripts/compare_with_source.py")
CONFIG = """
from transformers import PretrainedConfig

class Config(PretrainedConfig):
    model_type = "huginn_raven"

Authors.config_class = Config
"""


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", [SCRIPT, *map(str, words)])
        runpy.run_path(SCRIPT, run_name="__main__")
        return subprocess.CompletedProcess(words, 0)

    def compare(*flags):
        run("source", "out", "lines", *flags)
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    (tmp_path / "lines").write_text("a b c\n\nd e\n")
    compare.in_one_process = lambda: monkeypatch.setattr(subprocess, "run", lambda words: run(*words[2:]))
    return compare


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "AlbertForMaskedLM"])
def test_it_passes_a_conversion_and_fails_another_model(architecture, compare, tmp_path):
    save(tmp_path / "source", architecture)
    convert("source", "out")
    compare.in_one_process()
    assert "Same token ids: True" in compare()
    edit_config(tmp_path / "out", norm_eps=0.01)
    with pytest.raises(SystemExit, match="differs from its source"):
        compare()


@pytest.mark.slow
def test_it_runs_a_sources_own_code_only_when_told_to(compare, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    save_looped(tmp_path / "source", "huginn")
    (tmp_path / "source/own.py").write_text((ROOT / "tests/convert/authors.py").read_text() + CONFIG)
    convert("source", "out")
    with pytest.raises(SystemExit):
        compare()
    assert "add --trust-remote-code" in capsys.readouterr().err
    assert "Same greedy continuations: 2 of 2." in compare("--trust-remote-code", "--python", sys.executable)
