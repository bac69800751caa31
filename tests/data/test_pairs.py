"""How a pair of texts reaches a classifier."""

import json

import pytest
import torch
from transformers import pipeline

import transformers_ut as ut
from tests.plots.helpers import bars, word_tokenizer
from transformers_ut.data import DataError, read_inputs, read_labelled, tokenize_labelled, train_tokenizer
from transformers_ut.data.pairs import as_input
from transformers_ut.plots import plot_thinking
from transformers_ut.training import evaluate, generate, load_model, train

PAIRS = [("a | b", "c"), ("a", "b | c"), ("c c c c c c", "a b"), ("b", "")]


@pytest.fixture(scope="module")
def path(save):
    records = ({"premise": a, "hypothesis": b, "label": at / 8} for at, (a, b) in enumerate(PAIRS))
    return save("\n".join(map(json.dumps, records)), "pairs.jsonl")


def test_a_bar_inside_a_text_does_not_move_the_separator(path):
    rows = read_labelled(path)[0]
    assert rows["pair"] == read_inputs(path, like="labelled")[0]["pair"] == list(map(list, PAIRS))
    tokenizer = train_tokenizer(rows, "words")
    encoded, cut = tokenize_labelled(rows, tokenizer, ["score"], max_length=7)
    assert encoded["input_ids"] == [tokenizer(*pair, truncation=True, max_length=7).input_ids for pair in PAIRS]
    assert cut == 1


def test_a_model_of_pairs_gives_one_answer_by_every_route(path, tmp_path):
    rows = read_labelled(path)[0]
    train(rows, tmp_path, validation=rows, tokenizer="words", hidden_size=16, num_encoder_steps=2, max_steps=1)
    model, tokenizer = load_model(tmp_path)
    pipe = pipeline("text-classification", model=str(tmp_path))
    wanted = torch.tensor([pipe({"text": a, "text_pair": b})["score"] for a, b in PAIRS])
    assert list(map(float, generate(model, tokenizer, [*PAIRS, "a | b | c"]))) == pytest.approx(
        [*wanted.tolist(), wanted[1].item()], abs=1e-5
    )
    errors = wanted - torch.tensor(rows["label"][:])
    assert evaluate(model, tokenizer, rows)["mae"] == pytest.approx(errors.abs().mean().item(), abs=1e-5)
    assert bars(plot_thinking(model, tokenizer, "a | c"))[0] == ["a", "</s>", "c", "</s>"]

    config = json.loads((tmp_path / "config.json").read_text())  # as a release saved it
    config = {name: value for name, value in config.items() if name not in ("join_pairs", "finetuning_task")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    joined = [each["score"] for each in pipe(rows["source"][:])]
    for texts in (PAIRS, rows["source"]):
        assert list(map(float, generate(*load_model(tmp_path), texts))) == pytest.approx(joined, abs=1e-5)


def test_only_a_model_of_pairs_splits_a_text_and_only_a_tokenizer_with_a_separator_takes_one(path):
    tokenizer, single = train_tokenizer(read_labelled(path)[0], "words"), ut.UniversalTransformerConfig()
    paired = ut.UniversalTransformerConfig(finetuning_task="pairs")
    assert as_input("a | b", single, tokenizer) == "a | b"
    assert as_input("a | b", paired, tokenizer) == as_input(["a", "b"], single, tokenizer) == ("a", "b")
    assert as_input(("a", "b"), paired, word_tokenizer(["a", "b"])) == "a | b"
    with pytest.raises(DataError, match="one string or a pair"):
        as_input(("a", "b", "c"), paired, tokenizer)
