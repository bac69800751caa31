import pytest

from tests.training.conftest import WORDS, pairs
from transformers_ut.training import evaluate, generate, sweep_steps, sweep_threshold


def test_outputs_keep_the_order_of_inputs(loaded):
    texts = ["eleven", "", "one", "ten", "two"] * 14  # more than one sorted chunk
    assert list(generate(*loaded, iter(texts), batch_size=2)) == [WORDS.get(text, "") for text in texts]


def test_what_is_lost_is_counted(loaded, caplog):
    model, tokenizer = loaded
    tokenizer.model_max_length = 5
    list(generate(model, tokenizer, ["eleven", "ten", "é"], max_new_tokens=1))
    assert "Cut 1 input to 5 tokens." in caplog.text
    assert "1 input had characters" in caplog.text
    assert "3 outputs reached the length limit" in caplog.text


def test_one_text_is_not_taken_for_its_letters(loaded):
    with pytest.raises(TypeError, match="list of texts"):
        generate(*loaded, "one")


def test_scores_and_steps(loaded):
    model, tokenizer = loaded
    model.config.halting_threshold = 1  # nothing halts before the cap
    for name, weight in model.named_parameters():
        if "halting" in name and weight.dim() == 1:
            weight.data.fill_(-30)
    outputs = list(generate(model, tokenizer, ["one", "eleven"]))
    results = evaluate(model, tokenizer, pairs({"one": outputs[0], "eleven": outputs[1] + "2"}))
    written = sum(map(len, outputs))
    assert (results["rows"], results["exact_match"]) == (2, 0.5)
    assert results["token_accuracy"] == written / (written + 1)
    assert (results["encoder_ponder_steps"], results["decoder_ponder_steps"]) == (3, 2)
    assert results["mean_steps"] == pytest.approx((3 * 11 + 2 * (written + 2)) / (11 + written + 2))


def test_a_sweep_trades_steps(loaded):
    low, high = sweep_threshold(*loaded, pairs(), [1e-9, 0.99])
    assert (low["halting_threshold"], low["mean_steps"]) == (1e-9, 1)
    assert high == {"halting_threshold": 0.99, **evaluate(*loaded, pairs())}
    assert high["mean_steps"] > 1


def test_a_sweep_needs_a_threshold(loaded):
    with pytest.raises(ValueError, match="`halting_threshold` must be"):
        sweep_threshold(*loaded, pairs(), [0.5, 2])
    loaded[0].config.halting = "none"
    with pytest.raises(ValueError, match="no threshold to sweep"):
        sweep_threshold(*loaded, pairs())


def test_a_sweep_of_steps_leaves_a_given_stack_alone(loaded):
    loaded[0].config.halting_threshold = 1
    (both,) = sweep_steps(*loaded, pairs(), [1])
    assert both == {"steps": 1, **evaluate(*loaded, pairs(), num_encoder_steps=1, num_decoder_steps=1)}
    (one,) = sweep_steps(*loaded, pairs(), [1], num_encoder_steps=2)
    assert one["encoder_ponder_steps"] > one["decoder_ponder_steps"] == 1
