"""The comparison of ALBERT that halts with stock ALBERT is a fair one. No test looks at a time."""

import json

import pytest
import torch

from benchmarks import commands
from benchmarks.tagging import __main__ as benchmark
from benchmarks.tagging import scoring
from tests import tiny
from tests.convert.sources import save
from tests.data.conftest import cache  # noqa: F401
from transformers_ut import cli

SENTENCES = "a B-PER\nb I-PER\nc O\n\nc O\n\nd B-LOC\nc O\n\n"


def test_scores_follow_the_sentences_through_sorting(tmp_path):
    (path := tmp_path / "words.conll").write_text(SENTENCES * 20)
    sentences = scoring.Sentences(path, tiny.tokenizer(), ["B-PER", "I-PER", "O", "B-LOC"])
    assert [tuple(batch["input_ids"].shape) for batch in sentences.batches] == [(32, 3), (28, 4)]
    right = [torch.eye(4)[(batch["input_ids"] - 3).clamp(min=0)] for batch in sentences.batches]
    assert sentences.f1(right) == 100
    assert sentences.f1([logits[..., :3] + torch.tensor([0, 0, 0.5]) for logits in right]) == 66.67  # finds no place


@pytest.mark.parametrize(("needed", "chosen"), [(70, "quick"), (85, "middle"), (95, "best")])
def test_the_quickest_that_is_good_enough_is_chosen(needed, chosen):
    found = {"best": (90, 6), "quick": (80, 1), "middle": (85, 3), "slow": (89, 12)}
    assert scoring.choose({name: {"f1": f1, "mean_steps": n} for name, (f1, n) in found.items()}, needed) == chosen


@pytest.mark.slow
def test_from_the_files_to_the_pictures(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "albert", "AlbertForMaskedLM")
    for file in benchmark.FILES:
        (tmp_path / file).write_text(SENTENCES * 6)
    monkeypatch.setattr(commands, "run", lambda words, **_: cli.main(words[3:]))  # saves two start-ups
    monkeypatch.setattr("sys.argv", ["tagging", ".", "--source", "albert", "--updates", "2"])
    benchmark.main()
    result = json.loads((tmp_path / "benchmarks/tagging/result.json").read_text())
    assert [name.split()[0] for name in result["test"]] == ["stock", "patience"]
    assert result["sentences"] == {"test": 18, "development": 18, "development_timed": 18}
    assert sorted(path.name for path in tmp_path.glob("docs/images/*")) == ["tagging-time.png", "tagging-words.png"]

    monkeypatch.setattr("sys.argv", ["tagging", ".", "--source", "albert", "--updates", "3"])
    with pytest.raises(SystemExit):
        benchmark.main()
    assert "Choose another --work" in capsys.readouterr().err
