"""The package works when installed outside the checkout."""

import shutil
import subprocess

import pytest

from tests.processes import ROOT, python

pytestmark = pytest.mark.slow

USE = """
import sys, torch, transformers_ut
from importlib.resources import files
from transformers import AutoModelForSeq2SeqLM, Seq2SeqTrainer, Seq2SeqTrainingArguments

assert transformers_ut.__file__.startswith(sys.argv[1])
assert list(files("transformers_ut").joinpath("plots").glob("*.html"))
assert list(files("transformers_ut").joinpath("tasks", "configs").glob("*.yaml"))
torch.manual_seed(0)
config = transformers_ut.UniversalTransformerConfig(vocab_size=8, hidden_size=16, intermediate_size=16, dropout=0)
rows = [{"input_ids": [2, 3], "labels": [4, 5, 1]}, {"input_ids": [3, 6], "labels": [7, 6, 1]}]
arguments = Seq2SeqTrainingArguments("model", max_steps=60, learning_rate=0.02, use_cpu=True)
trainer = Seq2SeqTrainer(AutoModelForSeq2SeqLM.from_config(config), arguments, train_dataset=rows)
trainer.train()
trainer.save_model()
print(AutoModelForSeq2SeqLM.from_pretrained("model").generate(torch.tensor([[2, 3], [3, 6]])).tolist())
"""


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_package_trains_and_generates(route, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "Add all"]):
            subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
        requirement = f"git+{source.as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, requirement)

    assert python("-c", USE, site, cwd=tmp_path, PYTHONPATH=site).endswith("[[0, 4, 5, 1], [0, 7, 6, 1]]\n")
    assert "preview" in python(site / "bin" / "transformers-ut", "--help", cwd=tmp_path, PYTHONPATH=site)
