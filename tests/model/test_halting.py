import math

import pytest
import torch

from tests import tiny
from tests.tiny import close
from transformers_ut import UniversalTransformerEncoderModel, UniversalTransformerForSeq2SeqLM


def set_probability(model, p):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "halting" in name:
                parameter.fill_(math.log(p / (1 - p)) if name.endswith("bias") else 0)
    return model


@pytest.mark.parametrize(
    ("p", "cap", "weights"),
    [(0.7311, 6, [0.7311, 0.2689]), (0.3, 6, [0.3, 0.3, 0.3, 0.1]), (0.1, 4, [0.1, 0.1, 0.1, 0.7]), (0.995, 6, [1])],
)
def test_constant_probability(p, cap, weights):
    model = set_probability(tiny.model(num_encoder_steps=cap, num_decoder_steps=cap, norm_position="post"), p).model
    ids = tiny.rows(5)[0][None]
    output = model(ids, decoder_input_ids=ids, output_hidden_states=True)
    for steps, states, result in (
        (output.encoder_ponder_steps, output.encoder_hidden_states, output.encoder_last_hidden_state),
        (output.decoder_ponder_steps, output.decoder_hidden_states, output.last_hidden_state),
    ):
        assert steps.tolist() == [[len(weights)] * 5]
        close(result, sum(weight * state for weight, state in zip(weights, states[1:], strict=False)))
    assert output.ponder_loss.item() == pytest.approx(2 * (len(weights) + weights[-1]), abs=1e-4)


@pytest.mark.parametrize(
    ("rule", "p", "steps", "remainder", "weights"),
    [
        ("accumulated", 0.4, 3, 0.2, [0.4, 0.4, 0.2]),
        ("basic", 0.4, 3, 0.2, [0.4 * 0.6 * 0.8, 0.4 * 0.8, 0.2]),
        ("accumulated", 0.1, 5, 0, [0.1] * 5),
    ],
)
def test_constant_probability_under_the_authors_rules(rule, p, steps, remainder, weights):
    model = set_probability(tiny.model(UniversalTransformerEncoderModel, halting=rule, norm_position="post"), p)
    output = model(**tiny.inputs([4]), output_hidden_states=True)
    assert output.ponder_steps.tolist() == [[steps] * 4]
    close(output.last_hidden_state, sum(w * state for w, state in zip(weights, output.hidden_states[1:], strict=False)))
    assert output.ponder_loss.item() == pytest.approx(steps + remainder, abs=1e-4)


@pytest.mark.parametrize(("use_cache", "passes"), [(False, 3), (True, 5)])
def test_the_authors_rules_leave_the_loop_early_unless_they_fill_a_cache(use_cache, passes):
    model, calls = set_probability(tiny.model(halting="basic"), 0.4), []
    model.model.decoder.recurrence.layers[0].register_forward_hook(lambda *_: calls.append(None))
    assert model(**tiny.batch(), use_cache=use_cache).decoder_ponder_steps.max() == 3
    assert len(calls) == passes


@pytest.mark.parametrize("rule", ["act", "basic"])
def test_a_sum_equal_to_the_threshold_does_not_halt(rule):
    model = set_probability(tiny.model(UniversalTransformerEncoderModel, halting=rule), 0.5)
    assert model(**tiny.inputs([3]), halting_threshold=0.5).ponder_steps.tolist() == [[2, 2, 2]]
    assert model(**tiny.inputs([3]), halting_threshold=0.49).ponder_steps.tolist() == [[1, 1, 1]]


def test_the_bias_is_the_configured_one():
    model = UniversalTransformerForSeq2SeqLM(tiny.config(halting_bias=-2.5))
    biases = [value.item() for name, value in model.named_parameters() if "halting" in name and "bias" in name]
    assert biases == [-2.5, -2.5]


@pytest.mark.parametrize("source", ["loss", "ponder_loss"])
def test_the_unit_gets_a_gradient_from_the_labels_and_from_the_cost(source):
    model = tiny.model(ponder_weight=0)
    gradients = tiny.gradients(model, model(**tiny.batch())[source])
    assert [bool(value.abs().max() > 1e-4) for name, value in gradients.items() if "halting" in name] == [True] * 4


@pytest.mark.parametrize("settings", [{"halting_bias": 9}, {"num_encoder_steps": 1, "num_decoder_steps": 1}])
def test_every_parameter_is_in_the_graph_when_all_halt_at_once(settings):
    model = UniversalTransformerForSeq2SeqLM(tiny.config(**settings))
    output = model(**tiny.batch())
    output.loss.backward()
    assert output.decoder_ponder_steps.max() == 1
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []


@pytest.mark.slow
def test_a_larger_ponder_weight_gives_fewer_steps():
    def mean_steps(weight):
        torch.manual_seed(0)
        model = UniversalTransformerForSeq2SeqLM(tiny.config(ponder_weight=weight, halting_bias=-1.5))
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(60):
            ids = torch.randint(2, tiny.VOCABULARY, (16, 4))
            model(ids, labels=ids.flip(1)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        output = model(ids, labels=ids.flip(1))
        return (output.encoder_ponder_steps + output.decoder_ponder_steps).float().mean() / 2

    assert mean_steps(0.5) < mean_steps(0) - 1


def test_input_length_runs_each_row_by_its_own_length():
    output = tiny.model(halting="input_length")(**tiny.batch(sources=(9, 1, 3), targets=(2, 2, 2)))
    assert output.encoder_ponder_steps.tolist() == [[9] * 9, [1] + [0] * 8, [3] * 3 + [0] * 6]
    assert output.decoder_ponder_steps.unique().tolist() == [5]
    assert output.ponder_loss == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rule", ["act", "accumulated"])
def test_sums_stay_in_float32(dtype, rule):
    # In bfloat16, adding 0.002 to a sum of 1/2 or more leaves it as it is or doubles the term.
    model = tiny.model(UniversalTransformerEncoderModel, norm_position="post", halting=rule)
    model = set_probability(model, 0.002).to(dtype)
    p = model.encoder.recurrence.halting.unit.bias.float().sigmoid().item()
    output = model(**tiny.inputs([2]), num_encoder_steps=600)
    assert output.ponder_steps.unique().tolist() == [math.ceil(0.99 / p)]
    assert output.last_hidden_state.dtype == dtype
