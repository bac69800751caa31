import math

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.tiny import close
from transformers_ut import (
    UniversalTransformerEncoderModel,
    UniversalTransformerForCausalLM,
    UniversalTransformerForSeq2SeqLM,
)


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


def test_the_gate_has_ouros_exit_probabilities_and_loss():
    model = tiny.model(UniversalTransformerForCausalLM, halting="gate", halting_threshold=1, norm_between_steps=True)
    ids = tiny.rows(6)[0][None]
    states = model.model(ids, output_steps=True).step_states
    chances = torch.cat([model.model.decoder.recurrence.halting.unit(state).sigmoid() for state in states[:-1]], -1)
    p = F.pad(chances, (0, 1), value=1) * F.pad((1 - chances).cumprod(-1), (1, 0), value=1)
    output = model(ids, labels=ids, output_steps=True)
    close(output.exit_probabilities, p, 1e-6)
    assert output.ponder_steps.unique().tolist() == [5]

    losses = torch.stack(
        [F.cross_entropy(each[0, :-1], ids[0, 1:], reduction="none") for each in output.step_logits], 1
    )
    close(output.loss, losses[:, -1].mean())
    expected = (p[0, :-1] * losses).sum(1).mean() + 0.1 * (p * p.log())[0, :-1].sum(-1).mean()
    loss = model.train()(ids, labels=ids, halting_threshold=0.5).loss
    close(loss, expected)
    close(tiny.gradients(model, loss), tiny.gradients(model, expected))


def test_a_saturated_gate_still_runs_every_step_at_a_threshold_of_one():
    model = set_probability(tiny.model(UniversalTransformerForCausalLM, halting="gate"), 1 - 1e-12)
    assert model(**tiny.inputs([3]), halting_threshold=1).ponder_steps.tolist() == [[5] * 3]
    assert model(**tiny.inputs([3])).ponder_steps.tolist() == [[1] * 3]


@pytest.mark.parametrize("rule", ["converged", "kl"])
@pytest.mark.parametrize("trained_with", ["none", "act"])
def test_rules_without_weights_are_switched_on_at_loading(rule, trained_with, tmp_path):
    shape = {"num_decoder_steps": 60, "step_embedding": "none", "num_coda_layers": 1}
    tiny.model(UniversalTransformerForCausalLM, halting=trained_with, **shape).save_pretrained(tmp_path)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, halting=rule, output_loading_info=True)
    assert not report["missing_keys"]
    steps = [model(**tiny.inputs([6]), halting_threshold=each).ponder_steps.float().mean() for each in (0.9, 0.97, 1)]
    assert 2 <= steps[0] < steps[1] < steps[2] == 60
    assert model.train()(**tiny.inputs([6]), halting_threshold=0.9).ponder_steps.min() == 60


def test_a_gate_says_that_it_learns_only_from_the_models_own_loss():
    with pytest.warns(UserWarning, match="`halting='gate'` trains on every step's logits"):
        tiny.model(UniversalTransformerForCausalLM, halting="gate").train()(**tiny.inputs())
    with pytest.raises(ValueError, match="`loss_at_every_step` must be False"):
        tiny.config(halting="gate", loss_at_every_step=True)


def test_training_spares_the_coda_that_a_rule_would_not_read():
    model, calls = tiny.model(UniversalTransformerForCausalLM, halting="kl", num_coda_layers=1), []
    model.model.decoder.recurrence.coda[0].register_forward_hook(lambda *_: calls.append(None))
    model.train()(**tiny.inputs())
    assert len(calls) == 1
