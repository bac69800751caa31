"""Between steps: the first and the last state, truncated gradients, a drawn depth and fewer cache slots."""

import copy
import math
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import StaticCache

import transformers_ut as ut
from tests import reference, tiny
from tests.model.invariants import Case, cache_is_exact
from tests.model.test_cache import HEADS, VARIED, prompts
from tests.tiny import close
from transformers_ut.configuration_universal_transformer import PARTS

CAUSAL = ut.UniversalTransformerForCausalLM
RANDOM = {"input_injection": "concat", "state_init": "random"}


@pytest.mark.parametrize("head", [CAUSAL, ut.UniversalTransformerForSeq2SeqLM, ut.UniversalTransformerForMaskedLM])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"input_injection": True, "num_prelude_layers": 1},
        {"norm_between_steps": True, "num_coda_layers": 1},
        RANDOM,
    ],
)
def test_three_steps_and_three_more_equal_six(head, options):
    model, batch = tiny.model(head, halting="none", step_embedding="none", **options), tiny.inputs()
    name = "num_encoder_steps" if head is ut.UniversalTransformerForMaskedLM else "num_decoder_steps"

    def run(steps, **state):
        torch.manual_seed(0)
        return model(**batch, **{name: steps}, **state, output_final_state=True)

    half, whole = run(3), run(6)
    rest = run(3, initial_state=half.final_state)
    close((rest.logits, rest.final_state), (whole.logits, whole.final_state), 1e-5)
    assert not torch.allclose(half.logits, whole.logits, atol=1e-2)
    assert "final_state" not in model(**batch)
    with pytest.raises(ValueError, match=r"`initial_state` must have the shape \(3, 7, 16\)"):
        run(3, initial_state=half.final_state[:, :2])


def first_states(model, inputs, seed):
    states, injection = [], model.model.decoder.recurrence.injection
    torch.manual_seed(seed)
    with injection.register_forward_hook(lambda _, args, x: states.append(args[0])):
        model(**inputs)
    return states[0]


@pytest.mark.parametrize("training", [False, True])
def test_a_random_first_state_has_its_deviation_and_follows_the_seed_in_training_alone(training):
    model, inputs = tiny.model(CAUSAL, **RANDOM, state_init_std=0.2).train(training), tiny.inputs([3000])
    noise, again, other = (first_states(model, inputs, seed) for seed in (1, 1, 2))
    assert torch.equal(noise, again) and torch.equal(noise, other) != training
    assert noise.std().item() == pytest.approx(0.2 * 0.987, rel=0.02) and noise.abs().max() <= 0.6
    assert noise.mean().abs() < 0.004
    for one, following in ((noise[1:], noise[:-1]), (noise[:, 1:], noise[:, :-1])):
        assert torch.corrcoef(torch.stack((one.flatten(), following.flatten())))[0, 1].abs() < 0.02


@HEADS
def test_a_random_first_state_gives_a_row_one_answer_in_any_batch(head):
    model, rows = tiny.model(head, **RANDOM, seed=3), tiny.rows(7, 3, 5)
    together = model.generate(**prompts(), **VARIED)[:, -12:]
    assert torch.equal(together, torch.cat([model.generate(row[None], **VARIED)[:, -12:] for row in rows]))


class Counting(ut.HaltingRule):
    def forward(self, step, memory):
        return ut.Verdict(False, cost=torch.zeros_like(step.state[:, :1]) + step.number + step.cap)


class Fading(ut.Injection):
    def forward(self, state, inputs, number):
        return state + inputs / number


@pytest.mark.parametrize("step_embedding", ["sinusoidal", "learned"])
def test_each_row_goes_on_from_its_initial_step(step_embedding, monkeypatch):
    monkeypatch.setitem(PARTS["halting"], "counting", Counting)
    monkeypatch.setitem(PARTS["input_injection"], "fading", Fading)
    parts = {"halting": "counting", "input_injection": "fading", "step_embedding": step_embedding}
    model, taken = tiny.model(ut.UniversalTransformerEncoderModel, **parts), torch.tensor([3, 1, 2])
    after = {n: model(**tiny.inputs(), num_encoder_steps=n, output_final_state=True).final_state for n in range(1, 6)}
    state, expected = (torch.stack([after[n + more][row] for row, n in enumerate(taken.tolist())]) for more in (0, 2))
    output = model(
        **tiny.inputs(), num_encoder_steps=2, initial_state=state, initial_step=taken, output_final_state=True
    )
    close(output.final_state, expected)
    close(output.ponder_cost, 2 * (taken + 2.0))
    with pytest.raises(ValueError, match=r"`initial_step` must have the shape \(3,\)"):
        model(**tiny.inputs(), initial_step=taken[:2])


def test_among_several_blocks_a_row_goes_on_only_after_whole_rounds():
    model = tiny.model(ut.UniversalTransformerEncoderModel, halting="none", num_blocks=2)
    state = model(**tiny.inputs(), num_encoder_steps=2, output_final_state=True).final_state
    going_on = {**tiny.inputs(), "num_encoder_steps": 3, "initial_state": state}
    close(model(**going_on, initial_step=torch.tensor([2, 2, 2]))[0], model(**tiny.inputs())[0])
    with pytest.raises(ValueError, match=r"multiple of `num_blocks` \(2\) steps. `initial_step` holds 3"):
        model(**going_on, initial_step=torch.tensor([2, 3, 2]))


@HEADS
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_generate_takes_a_first_state_for_all_tokens(head, options):
    model, state = tiny.model(head, input_injection="concat", seed=3), 3 * torch.randn(3, 19, 16)
    cached = model.generate(**prompts(), **VARIED, **options, initial_state=state)
    beams = {"num_beams": options.get("num_beams", 1)}
    assert torch.equal(cached, model.generate(**prompts(), **VARIED, **beams, initial_state=state, use_cache=False))
    assert not torch.equal(cached, model.generate(**prompts(), **VARIED, **beams))


def saved_bytes(model):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model.train()(**tiny.batch())
    assert output.loss.requires_grad
    return sum(sizes.values())


def test_only_the_last_steps_keep_activations():
    def size(steps, **options):
        depth = {"num_encoder_steps": steps, "num_decoder_steps": steps}
        return saved_bytes(tiny.model(halting="none", input_injection=True, **depth, **options))

    assert size(64, backprop_steps=4) <= 1.05 * size(4) < size(64) / 10


@pytest.mark.parametrize("positions", ["relative", "sinusoidal"])
def test_truncated_gradients_hold_under_checkpointing_and_autocast(positions):
    model = tiny.model(backprop_steps=3, input_injection=True, position_embedding=positions).train()
    expected = tiny.gradients(model, model(**tiny.batch()).loss)
    again = copy.deepcopy(model)
    again.gradient_checkpointing_enable()
    close(tiny.gradients(again, again(**tiny.batch()).loss), expected, 1e-5)
    with torch.autocast("cpu"):
        loss = model(**tiny.batch()).loss
    rounded = tiny.gradients(model, loss)
    assert all(rounded[name].any() for name, value in expected.items() if value.abs().max() > 1e-4)


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({"backprop_steps": 3, "tie_word_embeddings": False}, {"halting_threshold": 0.01}),
        ({"num_prelude_layers": 1}, {"initial_state": torch.ones(3, 6, 16)}),
        ({"halting": "gate"}, {}),
    ],
)
def test_every_weight_gets_a_gradient_for_ddp_even_if_it_is_idle(options, inputs):
    model = tiny.model(**options).train()
    model(**tiny.batch(), **inputs).loss.backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []


def test_truncation_that_no_token_reaches_is_refused():
    model = CAUSAL(tiny.config(num_decoder_steps=32, backprop_steps=8)).train()
    with pytest.raises(ValueError, match=r"gradients begin at step 25.*so the loop learns nothing"):
        for _ in range(16):
            model(**tiny.inputs(), labels=tiny.inputs()["input_ids"])


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 cannot trace this")
def test_a_random_first_state_is_drawn_inside_a_graph():
    model = tiny.model(CAUSAL, halting="none", num_decoder_steps=1, **RANDOM).train()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert not torch.equal(*(compiled(**tiny.inputs(), use_cache=False).logits for _ in range(2)))


def test_generate_names_what_it_cannot_do_with_a_state_or_with_slots():
    with pytest.raises(ValueError, match="`initial_state` must cover the prompt and all new tokens"):
        tiny.model(CAUSAL).generate(**prompts(), **VARIED, initial_state=torch.zeros(3, 8, 16))
    with pytest.raises(ValueError, match="With `cache_steps`, checking several drafted tokens"):
        tiny.model(CAUSAL, cache_steps=2).generate(**tiny.inputs([4]), **VARIED, assistant_early_exit=1)


def test_huginns_depth_has_its_mean_and_spread():
    model = tiny.model(CAUSAL, halting="none", depth_distribution="lognormal_poisson", self_attention=False)
    ids = torch.tensor([[3]])
    assert model(ids).ponder_steps == 5
    with torch.no_grad():
        depths = torch.cat([model.train()(ids, num_decoder_steps=4).ponder_steps for _ in range(400)]).float()
    assert depths.min() == 1 and depths.mean().item() == pytest.approx(1 + 4, abs=0.4)
    assert depths.std().item() == pytest.approx(math.sqrt(4 + 16 * (math.exp(1 / 4) - 1)), rel=0.15)


@settings(max_examples=10)
@given(
    st.integers(1, 4),
    st.integers(6, 20),
    st.sampled_from(["act", "none"]),
    st.sampled_from(["projected", "last"]),
    st.booleans(),
    st.integers(1, 2),
)
@torch.no_grad()
def test_fewer_cache_slots_are_used_in_turn(slots, cap, halting, keys, static, blocks):
    cap *= blocks
    options = {
        "halting": halting,
        "halted_keys": keys,
        "layers_per_step": 2,
        "num_coda_layers": 1,
        "num_blocks": blocks,
    }
    model = tiny.model(CAUSAL, cache_steps=slots, num_decoder_steps=cap, transition="sepconv", **options)
    ids, cache, outputs = tiny.rows(5)[0], StaticCache(model.config, max_cache_len=6) if static else None, []
    for token in ids:
        outputs.append(model(token.view(1, 1), cache=cache))
        cache = outputs[-1].cache
    logits, steps = reference.decode_with_slots(model, ids)
    assert torch.equal(torch.cat([output.ponder_steps[0] for output in outputs]), steps)
    close(torch.cat([output.logits[0] for output in outputs]), logits)
    assert not torch.allclose(model(ids[None], use_cache=False).logits[0], logits, atol=1e-3)


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_four_slots_for_32_loops_take_a_sixth_of_the_memory(static):
    def size(**slots):
        layers = {"num_prelude_layers": 2, "layers_per_step": 4, "num_coda_layers": 2}
        model = tiny.model(CAUSAL, halting="none", num_decoder_steps=32, **layers, **slots)
        cache = model(**tiny.inputs(), cache=StaticCache(model.config, max_cache_len=9) if static else None).cache
        return sum(buffer.nbytes for layer in cache.layers for buffer in layer.channels.values())

    assert size(cache_steps=4) / size() == pytest.approx((4 + 4 * 4) / (4 + 4 * 32))


def test_as_many_slots_as_steps_change_nothing():
    cache_is_exact(Case({"cache_steps": 5}, None, (6, 3, 5), seed=0))


def test_a_training_pass_enters_few_functions():
    model, entered = tiny.model(dropout=0.1).train(), set()
    sys.setprofile(lambda frame, event, _: entered.add(frame.f_code))
    try:
        model(**tiny.batch()).loss.backward()
    finally:
        sys.setprofile(None)
    ours = [code for code in entered if code.co_filename.startswith(ut.__path__[0]) and code.co_name.isidentifier()]
    assert 50 < len(ours) <= 100
