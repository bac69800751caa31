"""Each step's logits and share, and the options that train on them."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import transformers_ut as ut
from tests import tiny
from tests.model.invariants import dense_layout
from tests.tiny import close

LABELS = {
    ut.UniversalTransformerForSeq2SeqLM: {"labels": tiny.batch()["labels"]},
    ut.UniversalTransformerForCausalLM: {"labels": tiny.inputs()["input_ids"]},
    ut.UniversalTransformerForMaskedLM: {"labels": tiny.inputs()["input_ids"]},
    ut.UniversalTransformerForTokenClassification: {"labels": tiny.inputs()["input_ids"] % 2},
    ut.UniversalTransformerForSequenceClassification: {"labels": torch.tensor([0, 1, 1])},
    ut.UniversalTransformerForQuestionAnswering: {
        "start_positions": torch.tensor([0, 1, 2]),
        "end_positions": torch.tensor([4, 1, 3]),
    },
}
HEADS = pytest.mark.parametrize("head", LABELS)


def capped(model, cap):
    name = "num_decoder_steps" if hasattr(model.model, "decoder") else "num_encoder_steps"
    return model(**tiny.inputs(), **LABELS[type(model)], **{name: cap})


@settings(max_examples=20)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.sampled_from([0.5, 0.9, 0.99]),
    st.integers(1, 7),
    st.booleans(),
)
def test_acts_weights_sum_to_one_over_the_steps_taken(lengths, threshold, cap, dense):
    model = tiny.model(seed=cap, halting_threshold=threshold, num_encoder_steps=cap)
    with dense_layout() if dense else torch.no_grad():
        output = model(**tiny.batch(lengths, lengths[::-1]), output_steps=True)
    for stack, depth in (("encoder", cap), ("decoder", 5)):
        weights, steps = output[f"{stack}_halting_weights"], output[f"{stack}_ponder_steps"]
        close(weights.sum(-1), (steps > 0).float(), 1e-6)
        assert torch.equal(weights > 0, torch.arange(depth) < steps[..., None])


@pytest.mark.parametrize("rule", ["act", "basic", "accumulated", "none", "input_length"])
def test_the_weights_are_each_steps_share_of_the_output(rule):
    model = tiny.model(ut.UniversalTransformerEncoderModel, halting=rule, norm_position="post")
    output = model(**tiny.inputs(), output_steps=True, output_hidden_states=True)
    close((torch.stack(output.hidden_states[1:], -1) * output.halting_weights[:, :, None]).sum(-1), output[0])
    assert output.step_states[-1] is output.last_hidden_state


@HEADS
def test_each_steps_logits_are_those_of_that_cap(head):
    model = tiny.model(head)
    output = model(**tiny.inputs(), **LABELS[head], output_steps=True)
    assert len(output.step_logits) == 5
    for cap, logits in enumerate(output.step_logits, 1):
        lower = capped(model, cap)
        close(logits, lower.logits if "logits" in lower else torch.stack((lower.start_logits, lower.end_logits), -1))
    close(output.loss, capped(model, 5).loss, 0)
    assert "step_logits" not in capped(model, 5)


@HEADS
@pytest.mark.parametrize("rule", ["none", "act"])
def test_the_loss_at_every_step_is_the_mean_over_caps(head, rule):
    model, plain = (tiny.model(head, halting=rule, ponder_weight=0, loss_at_every_step=on) for on in (True, False))
    loss, expected = capped(model, 5).loss, sum(capped(plain, cap).loss for cap in range(1, 6)) / 5
    close(loss, expected)
    close(tiny.gradients(model, loss), tiny.gradients(plain, expected))


@pytest.mark.parametrize("head", list(LABELS)[:-1])
def test_confidence_trains_every_step_at_full_depth(head):
    model = tiny.model(head, halting="confidence", halting_threshold=0.01).train()
    close(capped(model, 4).loss, capped(tiny.model(head, halting="none", loss_at_every_step=True), 4).loss)
    for patience in (1, 3):
        model.eval().config.halting_patience = patience
        output = capped(model, 4)
        assert set(output.get("ponder_steps", output.get("decoder_ponder_steps")).flatten().tolist()) == {0, patience}


@pytest.mark.parametrize("exponent", [0, 2])
@pytest.mark.parametrize("head", list(LABELS)[:-1])
def test_halting_in_training_has_the_loss_of_the_halting_model_at_every_step(head, exponent):
    tops = torch.stack(tiny.model(head, halting="none")(**tiny.inputs(), **LABELS[head], output_steps=True).step_logits)
    rule = {"halting": "confidence", "halting_patience": 1}
    rule["halting_threshold"] = tops.softmax(-1).amax(-1).quantile(0.6).item()
    model = tiny.model(head, **rule, halting_in_training=True, halting_dropout=0, step_loss_exponent=exponent).train()
    plain, weights = tiny.model(head, **rule), {cap: cap**exponent for cap in range(1, 6)}
    expected = sum(weight * capped(plain, cap).loss for cap, weight in weights.items()) / sum(weights.values())
    output = capped(model, 5)
    assert set(output.get("ponder_steps", output.get("decoder_ponder_steps")).flatten().tolist()) - {0, 5}
    close(output.loss, expected)
    close(tiny.gradients(model, output.loss), tiny.gradients(plain, expected))


@pytest.mark.parametrize("layout", [torch.enable_grad, dense_layout])
@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_halting_dropout_runs_a_share_of_whole_rows_to_the_cap_in_training_alone(share, layout):
    rule = {"halting": "confidence", "halting_patience": 2, "halting_threshold": 1e-6, "halting_in_training": True}
    model = tiny.model(ut.UniversalTransformerForTokenClassification, **rule, halting_dropout=share)
    inputs = tiny.inputs((2, 3) * 100)
    real = inputs["labels"] = inputs["attention_mask"]
    with layout():
        assert torch.equal(model(**inputs).ponder_steps, 2 * real)
        steps = model.train()(**inputs).ponder_steps
    assert torch.equal(steps, steps[:, :1] * real) and set(steps[:, 0].tolist()) <= {2, 5}
    assert (steps[:, 0] == 5).float().mean() == pytest.approx(share, abs=0.4 * share * (1 - share))


@pytest.mark.parametrize("pooling", ["mean", "first"])
def test_a_confident_classifier_halts_whole_rows(pooling):
    head, inputs = ut.UniversalTransformerForSequenceClassification, tiny.inputs((7, 3, 5, 2, 6, 4), side="left")
    every = torch.stack(tiny.model(head, halting="none", pooling=pooling)(**inputs, output_steps=True).step_logits, 1)
    top = every.softmax(-1).amax(-1)
    threshold = top[:, :-1].flatten().quantile(0.5).item()
    steps = F.pad(top[:, :-1] > threshold, (0, 1), value=True).int().argmax(1) + 1
    model = tiny.model(head, halting="confidence", halting_patience=1, halting_threshold=threshold, pooling=pooling)
    for layout in (torch.no_grad, dense_layout):
        with layout():
            output = model(**inputs)
        assert len(steps.unique()) > 1 and torch.equal(output.ponder_steps, steps[:, None] * inputs["attention_mask"])
        close(output.logits, every[torch.arange(6), steps - 1])


@pytest.mark.parametrize(
    ("head", "config", "message"),
    [
        (ut.UniversalTransformerForQuestionAnswering, {}, "unlike question answering"),
        (ut.UniversalTransformerForSequenceClassification, {"num_labels": 1}, "unlike regression"),
        (ut.UniversalTransformerForCausalLM, {"halting_in_training": "yes"}, "must be True or False"),
        (ut.UniversalTransformerForCausalLM, {"halting_dropout": 1.5}, "must be a number from 0 to 1,"),
        (ut.UniversalTransformerForCausalLM, {"halting_patience": 0}, "`halting_patience` must be an integer"),
        (ut.UniversalTransformerForCausalLM, {"step_loss_exponent": -1}, "must be a number from 0 to 16"),
        (ut.UniversalTransformerForCausalLM, {"step_loss_exponent": True}, "must be a number from 0 to 16"),
    ],
)
def test_confidence_is_refused_where_it_has_no_meaning(head, config, message):
    with pytest.raises(ValueError, match=message):
        tiny.model(head, halting="confidence", **config)


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "base"), [("none", 5), ("input_length", 7)])
def test_extra_steps_are_drawn_in_training_alone(rule, base):
    model = tiny.model(halting=rule, max_extra_steps=2)
    assert model(**tiny.batch()).encoder_ponder_steps.max() == base
    outputs = [model.train()(**tiny.batch()) for _ in range(20)]
    depths = {(int(each.encoder_ponder_steps.max()), int(each.decoder_ponder_steps.max())) for each in outputs}
    assert depths == {(base + extra, 5 + extra) for extra in range(3)}


@torch.no_grad()
def test_the_loss_at_every_step_does_not_keep_each_steps_logits():
    model, made, alive = tiny.model(ut.UniversalTransformerForCausalLM, halting="none", loss_at_every_step=True), [], []
    model.lm_head.register_forward_hook(lambda _, args, logits: made.append(weakref.ref(logits)))
    model.lm_head.register_forward_pre_hook(lambda *_: alive.append(sum(each() is not None for each in made)))
    ids = tiny.rows(5)[0][None]
    model(ids, labels=ids, num_decoder_steps=12)
    assert len(alive) == 12 and max(alive) <= 2


def test_a_loss_at_every_step_keeps_the_rules_exponent():
    def loss(**settings):
        return tiny.model(halting="confidence", **settings).train()(**tiny.batch()).loss

    close(loss(step_loss_exponent=2, loss_at_every_step=True), loss(step_loss_exponent=2))
    assert abs(loss(step_loss_exponent=2) - loss()) > 1e-3
