"""Scores and several labels a row, from the file to the stock pipeline."""

import json
from itertools import product

import pytest
import torch
from transformers import pipeline

from transformers_ut.data import read_labelled
from transformers_ut.inference.batches import without_gross_padding
from transformers_ut.training import evaluate, load_model

TEXTS = ["".join(letters) for letters in product("abc", repeat=3)]
SETTINGS = ["--hidden-size", 32, "--num-encoder-steps", 2, "--learning-rate", 5e-3, "--dropout", 0, "--max-steps", 60]


@pytest.fixture
def trained(command, tmp_path):
    def trained(label, validation):
        for name, texts in (("train.tsv", TEXTS), ("test.tsv", validation)):
            (tmp_path / name).write_text("".join(f"{text}\t{label(text)}\n" for text in texts))
        files = ["--train", tmp_path / "train.tsv", "--validation", tmp_path / "test.tsv", "--output", tmp_path / "m"]
        columns = ["--source-column", 1, "--target-column", 2, "--header", "false"]
        assert (result := command("train", *files, *columns, "--head", "classifier", *SETTINGS)).status == 0, result.err
        scores = json.loads(command("evaluate", tmp_path / "m", "--data", files[3], *columns, "--json").out)
        return scores, pipeline("text-classification", model=str(tmp_path / "m"))

    return trained


def test_several_labels(trained, command, tmp_path):
    scores, pipe = trained(lambda text: ",".join(sorted(set(text))), ["aaaa", "bbbb"])  # which show no list
    assert pipe.model.config.problem_type == "multi_label_classification"
    assert (scores["micro_f1"], scores["f1"], scores["exact_match"]) == (1, 1, 1)
    assert command("generate", tmp_path / "m", "cac", "bbb").out == "a, c\nb\n"
    assert {row["label"] for row in pipe("cac", top_k=None) if row["score"] > 0.5} == {"a", "c"}


def test_scores_of_any_size(trained, command, tmp_path):
    def price(text):
        return 50_000 + 1000 * text.count("a") + 0.5 * text.count("b")

    scores, pipe = trained(price, ["ccc", "aac", "cac", "aaa"])  # whose scores are whole numbers
    assert pipe.model.config.problem_type == "regression"
    assert scores["mae"] <= scores["rmse"] < 100 and scores["pearson"] > 0.99 and scores["spearman"] == 1
    written = float(command("generate", tmp_path / "m", "aba").out)
    assert written == pytest.approx(52_000, abs=100)
    assert pipe("aba") == [{"label": "score", "score": pytest.approx(written)}]

    with pytest.raises(ValueError, match="Read them with problem_type='regression'"):
        evaluate(*load_model(tmp_path / "m"), read_labelled(tmp_path / "test.tsv")[0])


def test_the_problem_type_is_a_flag_of_classifiers(command, tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label\nfine,4\n")
    words = ["preview", path, "--problem-type", "regression"]
    assert command(*words, "--head", "classifier").out == '{"source": "fine", "label": 4.0}\n'
    assert "does not apply to --head seq2seq" in command(*words).err


def test_as_many_labels_as_tokens_are_not_cut_with_the_padding():
    mask = (torch.arange(400) < torch.tensor([[2], [400]])).long()
    batch = {"input_ids": mask, "attention_mask": mask, "labels": torch.ones(2, 400)}
    assert [part["labels"].shape for part in without_gross_padding(batch)] == [(1, 400)] * 2
