"""The comparison of ALBERT that halts with stock ALBERT is a fair one. No test looks at a time."""

import json

import pytest
import torch

from benchmarks.albert import __main__ as benchmark
from benchmarks.albert.data import Sentences
from benchmarks.albert.training import Clock
from tests import tiny
from tests.convert.sources import save
from tests.data.conftest import cache  # noqa: F401

SENTENCES = "a B-PER\nb I-PER\nc O\n\nc O\n\nd B-LOC\nc O\n\n"
FILES = {
    "tagger": ("rows.conll", SENTENCES.replace("d", "é") * 6),
    "classifier": ("rows.csv", "text,label\n" + "a b,x\nc,y\nd c,x\n" * 6),
}


def test_scores_follow_the_sentences_through_sorting(tmp_path):
    (path := tmp_path / "words.conll").write_text(SENTENCES * 20)
    sentences = Sentences(path, tiny.tokenizer(), ["B-PER", "I-PER", "O", "B-LOC"])
    assert [tuple(batch["input_ids"].shape) for batch in sentences.batches] == [(32, 3), (28, 4)]
    right = [torch.eye(4)[(batch["input_ids"] - 3).clamp(min=0)] for batch in sentences.batches]
    assert sentences.score(right) == 1
    no_place = [logits[..., :3] + torch.tensor([0, 0, 0.5]) for logits in right]
    assert sentences.score(no_place) == pytest.approx(2 / 3)


@pytest.mark.parametrize(("seconds", "rate"), [(0, 0), (5, 0.5), (10, 1), (55, 0.5), (100, 0), (120, 0)])
def test_stock_alberts_learning_rate_runs_its_whole_course_in_the_time(seconds, rate):
    clock = Clock(100)
    clock.seconds = seconds
    assert clock.rate(0) == pytest.approx(rate)


@pytest.mark.slow
@pytest.mark.parametrize("head", FILES)
def test_from_the_files_to_the_pictures(head, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "albert", "AlbertForMaskedLM")
    (file := tmp_path / FILES[head][0]).write_text(FILES[head][1])
    monkeypatch.setattr("sys.argv", words := ["albert", head, *[file.name] * 3, "--source", "albert"])
    benchmark.main()
    result = json.loads((tmp_path / f"benchmarks/albert/{head}.json").read_text())
    assert list(result["test"]["32"]) == ["stock", "halting", "shallow", "cut"]
    assert result["rows"] == {"test": 18, "validation": 18}
    assert min(result["training"], key=lambda name: result["training"][name]["cpu_seconds"]) == "halting"
    shallow = json.loads((tmp_path / f"runs/albert-benchmark/{head}/shallow-{result['depth']}/config.json").read_text())
    assert shallow["num_hidden_layers"] == result["test"]["32"]["cut"]["mean_steps"] == result["depth"]
    assert len(list(tmp_path.glob("docs/images/*.png"))) == (2 if head == "tagger" else 1)

    monkeypatch.setattr("sys.argv", [*words, "--epochs", "1"])
    with pytest.raises(SystemExit):
        benchmark.main()
    assert "Choose another --work" in capsys.readouterr().err
