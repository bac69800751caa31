"""ALBERT on real sentences, converted and fine-tuned, beside the stock model."""

import json

import pytest
import torch
from transformers import AlbertForSequenceClassification, AutoTokenizer, pipeline

from tests.real.conftest import ALBERT
from transformers_ut.cli import main
from transformers_ut.training import generate, load_model

NOUNS = ["dog", "child", "teacher", "farmer", "doctor", "neighbour"]
PAIRS = [
    ("The bridge was closed for repairs.", "Nobody could cross the river."),
    ("Markets | Shares fell sharply on Monday.", "Investors had a good day."),
    ("She plays the violin.", "She is a musician who practises every single morning before breakfast."),
    ("It rained all night.", "The streets are dry."),
]


def run(capsys, *words):
    capsys.readouterr()
    assert main(list(map(str, words))) == 0
    return capsys.readouterr().out


def write(path, rows):
    records = ({"premise": a, "hypothesis": b, "label": label} for (a, b), label in rows)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def asked(pairs):
    return [{"text": a, "text_pair": b} for a, b in pairs]


def test_masked_words_are_the_sources(converted):
    texts = ["The capital of France is [MASK].", "She drank a cup of [MASK] before she went to work."]
    ours, stock = (pipeline("fill-mask", model=str(name))(texts, top_k=3) for name in (converted(ALBERT), ALBERT))
    for found, wanted in zip(ours, stock, strict=True):
        assert [each["token_str"] for each in found] == [each["token_str"] for each in wanted]
        assert [each["score"] for each in found] == pytest.approx([each["score"] for each in wanted], abs=1e-4)


def test_a_converted_model_of_pairs_gives_the_sources_scores(tmp_path, capsys):
    torch.manual_seed(0)
    AlbertForSequenceClassification.from_pretrained(ALBERT, num_labels=1).save_pretrained(source := tmp_path / "a")
    names = ["input_ids", "token_type_ids", "attention_mask"]
    AutoTokenizer.from_pretrained(ALBERT, model_input_names=names).save_pretrained(source)
    run(capsys, "convert", source, "--output", ours := tmp_path / "b")

    def scores(folder, inputs):
        return [
            each["score"] for each in pipeline("text-classification", str(folder), function_to_apply="none")(inputs)
        ]

    *wanted, single = scores(source, [*asked(PAIRS), PAIRS[1][0]])
    assert scores(ours, asked(PAIRS)) == pytest.approx(wanted, abs=1e-4)
    data = write(tmp_path / "pairs.jsonl", zip(PAIRS, wanted, strict=True))
    assert json.loads(run(capsys, "evaluate", ours, "--data", data, "--json"))["rmse"] < 1e-4
    assert list(map(float, run(capsys, "generate", ours, "--input", data).split())) == pytest.approx(wanted, abs=1e-4)
    assert float(run(capsys, "generate", ours, PAIRS[1][0])) == pytest.approx(single, abs=1e-4)


def test_it_learns_from_pairs_and_answers_alike_by_every_route(converted, tmp_path, capsys):
    def rows(nouns):
        seconds = {"yes": "The {} is here.", "no": "Nobody has ever seen a {}."}
        return [((f"I met a {n}.", text.format(n)), label) for n in nouns for label, text in seconds.items()]

    pairs, labels = map(list, zip(*rows(["cat", "pilot"]), strict=True))
    files = ["--train", write(tmp_path / "a.jsonl", rows(NOUNS))]
    files += ["--validation", write(tmp_path / "b.jsonl", rows(["horse"])), "--output", folder := tmp_path / "tuned"]
    settings = ["--max-steps", 8, "--per-device-train-batch-size", 4, "--save-strategy", "no", "--eval-strategy", "no"]
    run(capsys, "train", "--from", converted(ALBERT), "--head", "classifier", *files, *settings)

    pipe = pipeline("text-classification", str(folder))
    assert pipe.tokenizer("a", "b").token_type_ids[-2:] == [1, 1]
    assert [each["label"] for each in pipe(asked(pairs))] == labels
    assert list(generate(*load_model(folder), pairs)) == labels
    assert run(capsys, "generate", folder, *map(" | ".join, pairs)).split() == labels
