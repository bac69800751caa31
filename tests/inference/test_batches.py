import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.training.conftest import TINY, WORDS, pairs
from transformers_ut.inference.batches import by_length, without_gross_padding
from transformers_ut.training import evaluate, generate, load_model, train


@given(st.lists(st.integers(1, 30) | st.integers(1, 8192), max_size=80), st.integers(1, 40))
def test_each_row_is_in_one_batch_of_little_padding(lengths, size):
    batches = list(by_length(lengths, size))
    assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
    for batch in batches:
        real = [lengths[row] for row in batch]
        assert len(batch) <= size and max(real) <= 2 * sum(real) / len(real) + 32
        assert len(batch) == 1 or max(real) * len(batch) <= 512 * size


def test_loading_names_a_setting_that_has_no_effect(trained):
    with pytest.warns(UserWarning, match="`halting_patience` has no effect"):
        load_model(trained[0], halting_patience=3)


def test_a_long_input_runs_alone_and_keeps_its_place(loaded):
    shapes = []
    loaded[0].get_encoder().register_forward_hook(lambda _, inputs, output: shapes.append(output[0].shape[:2]))
    outputs = list(generate(*loaded, ["one", "ten" * 100, "two"]))
    assert (outputs[::2], shapes) == (["1", "2"], [(2, 4), (1, 301)])
    evaluate(*loaded, pairs({"one": "1", "ten" * 100: "10", "two": "2"}))
    assert set(shapes) == {(2, 4), (1, 301)}


LONG = "ten" * 40
ROWS = {
    "seq2seq": {"source": [*WORDS, LONG, "one one"], "target": [*WORDS.values(), "1", LONG * 3]},
    "classifier": {"source": [*WORDS, LONG], "label": list("ababb")},
    "tagger": {"words": [["one"], ["two", "ten"], ["ten"] * 40], "tags": [["a"], ["b", "a"], ["b"] * 40]},
    "causal": {"source": [*WORDS, LONG]},
}


@pytest.mark.slow
@pytest.mark.parametrize("head", ROWS)
def test_a_long_training_row_gets_its_own_pass_and_the_update_stays_the_same(head, tmp_path, monkeypatch):
    def run(name, passes):
        monkeypatch.setattr("transformers_ut.training.user_job.without_gross_padding", passes)
        rows = Dataset.from_dict(ROWS[head])
        settings = {"hidden_size": 8, "max_steps": 1, "dropout": 0, "optim": "sgd", "warmup_steps": 0}
        settings |= {"learning_rate": 1, "ponder_weight": 0.5, "tokenizer": "characters", "eval_strategy": "no"}
        settings |= {"max_new_tokens": 1} if head == "seq2seq" else {"packing": False} if head == "causal" else {}
        train(rows, tmp_path / name, validation=rows.select([0]), **settings)
        return load_file(tmp_path / name / "model.safetensors")

    def watched(batch):
        split.append(parts := list(without_gross_padding(batch)))
        return parts

    split = []
    torch.testing.assert_close(run("parts", watched), run("whole", lambda batch: [batch]))
    assert len(split[0]) > 1 and split[0][0]["input_ids"].shape[1] < 10


@pytest.mark.slow
def test_a_row_past_the_limit_is_refused_before_training_unless_it_is_to_be_cut(tmp_path, caplog):
    rows = pairs(WORDS | {"o" * 8192: "0"})
    with pytest.raises(ValueError, match=r"Row 5 .* has 8,193 tokens, past the limit of 8,192"):
        train(rows, tmp_path / "out", tokenizer="characters", **TINY)
    assert not (tmp_path / "out").exists()
    train(rows, tmp_path / "out", validation=pairs(), tokenizer="characters", max_source_length=9, **TINY)
    assert "Cut 1 training row" in caplog.text
