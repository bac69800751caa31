"""The loop against PyTorch's own layers, and the work it saves."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests import reference, tiny
from tests.model.test_halting import set_probability
from tests.tiny import close
from transformers_ut import UniversalTransformerEncoderModel, UniversalTransformerModel


def torch_layer(ours, config):
    decoder = ours.cross_attn is not None
    layer = (nn.TransformerDecoderLayer if decoder else nn.TransformerEncoderLayer)(
        config.hidden_size,
        config.num_attention_heads,
        config.intermediate_size,
        dropout=0,
        batch_first=True,
        norm_first=config.norm_position == "pre",
    )
    attentions = {"self_attn": ours.self_attn} | ({"multihead_attn": ours.cross_attn} if decoder else {})
    norms = [ours.self_attn_norm, *([ours.cross_attn_norm] if decoder else []), ours.transition_norm]
    modules = {"linear1": ours.transition.fc1, "linear2": ours.transition.fc2}
    modules |= {f"norm{number}": norm for number, norm in enumerate(norms, 1)}
    modules |= {f"{name}.out_proj": attention.out_proj for name, attention in attentions.items()}
    weights = {}
    for kind in ("weight", "bias"):
        weights |= {f"{name}.{kind}": getattr(module, kind) for name, module in modules.items()}
        for name, attention in attentions.items():
            parts = (attention.q_proj, attention.k_proj, attention.v_proj)
            weights[f"{name}.in_proj_{kind}"] = torch.cat([getattr(part, kind) for part in parts])
    layer.load_state_dict(weights)
    return layer


@pytest.mark.parametrize("norm_position", ["pre", "post"])
@pytest.mark.parametrize(("steps", "layers"), [(4, 1), (1, 6), (3, 2)])
def test_fixed_steps_equal_torchs_layers(norm_position, steps, layers):
    depth = {"num_encoder_steps": steps, "num_decoder_steps": steps, "layers_per_step": layers}
    model = tiny.model(UniversalTransformerModel, halting="none", norm_position=norm_position, **depth)
    source, source_mask = tiny.pad(tiny.rows(7, 3, 5))
    target, target_mask = tiny.pad(tiny.rows(4, 6, 2, seed=1))

    def run(stack, ids, *args, **masks):
        x, width = model.get_input_embeddings()(ids), model.config.hidden_size
        for step in range(1, steps + 1):
            x = x + reference.sinusoid(torch.arange(ids.shape[1]), width) + reference.sinusoid(step, width)
            for layer in stack.recurrence.layers:
                x = torch_layer(layer, model.config)(x, *args, **masks)
        return stack.recurrence.final_norm(x)

    memory = run(model.encoder, source, src_key_padding_mask=source_mask == 0)
    future = torch.ones(6, 6, dtype=torch.bool).triu(1)
    decoded = run(model.decoder, target, memory, tgt_mask=future, memory_key_padding_mask=source_mask == 0)
    output = model(source, source_mask, target, target_mask)
    close(output.encoder_last_hidden_state[source_mask == 1], memory[source_mask == 1])
    close(output.last_hidden_state[target_mask == 1], decoded[target_mask == 1])


def flops(lengths, backward, p=None, **settings):
    shape = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4, "num_encoder_steps": 8}
    # Eager, because the counter does not know the fused attention kernel of the CPU.
    model = tiny.model(UniversalTransformerEncoderModel, attn_implementation="eager", **shape, **settings)
    with FlopCounterMode(display=False) as counter:
        output = (set_probability(model, p) if p else model)(**tiny.inputs(lengths))
        if backward:
            output.last_hidden_state.square().sum().backward()
    assert output.ponder_steps.max() == (2 if p else 8)
    return counter.get_total_flops()


# The counter takes a depthwise convolution's backward pass for a full one's, so that case says nothing.
@pytest.mark.slow
@pytest.mark.parametrize(("transition", "backward"), [("ffn", False), ("ffn", True), ("sepconv", False)])
def test_halted_tokens_and_padding_cost_no_work(transition, backward):
    full = flops([32] * 8, backward, halting="none", transition=transition)
    halting = flops([32] * 8, backward, p=0.7311, transition=transition) / full
    padded = flops([32, 4, 8, 12, 16, 16, 20, 20], backward, halting="none", transition=transition) / full
    print(f"{halting=:.3f} {padded=:.3f}")
    assert 0.25 <= halting <= 0.35
    assert 0.5 <= padded <= 0.6


def test_each_step_projects_only_its_running_tokens():
    model, rows = tiny.model(UniversalTransformerEncoderModel), []
    transition = model.encoder.recurrence.layers[0].transition
    transition.fc1.register_forward_hook(lambda module, args, output: rows.append(len(args[0])))
    steps = model(**tiny.inputs((20, 9, 14))).ponder_steps
    assert rows == [(steps >= step).sum() for step in range(1, steps.max() + 1)]
    assert len(set(rows)) >= 3


@pytest.mark.parametrize("self_attention", [True, False])
def test_states_and_attentions_have_an_entry_for_each_step_and_layer(self_attention):
    model, batch = tiny.model(layers_per_step=2, self_attention=self_attention), tiny.batch()
    output = model(
        **batch, output_attentions=True, output_hidden_states=True, halting_threshold=0.3, num_decoder_steps=30
    )
    close(output.logits, model(**batch, halting_threshold=0.3, num_decoder_steps=30).logits)
    assert output.decoder_ponder_steps.max() < 30
    assert [len(output[name]) for name in ("encoder_attentions", "decoder_attentions", "cross_attentions")] == [
        10,
        60,
        60,
    ]
    assert [len(output.encoder_hidden_states), len(output.decoder_hidden_states)] == [11, 61]
    for entry, (own, cross) in enumerate(zip(output.decoder_attentions, output.cross_attentions, strict=True)):
        running = output.decoder_ponder_steps > entry // 2
        for weights in (own, cross):
            close(weights.sum(-1), running[:, None].expand(-1, 2, -1).float())
        assert not own.triu(1).any()
        assert not (cross * (1 - batch["attention_mask"])[:, None, None]).any()
        changed = (output.decoder_hidden_states[entry + 1] != output.decoder_hidden_states[entry]).any(-1)
        assert torch.equal(changed, running)


@pytest.mark.parametrize("position_embedding", ["sinusoidal", "relative", "rotary"])
@torch.no_grad()
def test_there_is_no_limit_on_length(position_embedding):
    model = tiny.model(position_embedding=position_embedding, num_encoder_steps=1, num_decoder_steps=1)
    assert model(**tiny.batch((2100,), (2100,))).loss.isfinite()


@pytest.mark.slow
@given(st.lists(st.lists(st.integers(4, 6), min_size=1, max_size=9), min_size=1, max_size=4), st.booleans())
@torch.no_grad()
def test_positions_restart_after_every_separator_but_not_after_padding(rows, left):
    model = tiny.model(position_restart_token_id=5, halting="none", num_encoder_steps=1, num_decoder_steps=1)
    sources, target = [torch.tensor(row) for row in rows], torch.tensor([0, 7])
    ids, mask = tiny.pad(sources, value=5, side="left" if left else "right")
    logits = model(ids, mask, target.expand(len(rows), -1)).logits
    close(logits, torch.stack([reference.run(model, source, target).logits for source in sources]))


@torch.no_grad()
def test_after_a_separator_a_token_looks_as_it_does_at_the_start():
    model = tiny.model(UniversalTransformerEncoderModel, position_restart_token_id=5)
    states = model(torch.tensor([[8, 9, 5, 8, 9, 5, 9, 8]])).last_hidden_state[0]
    close(states[:3], states[3:6])
    assert not torch.allclose(states[0], states[7], atol=1e-2)


@pytest.mark.parametrize("restarts", [False, True])
def test_both_stacks_share_a_random_offset_in_training_only(restarts):
    source, target = tiny.rows(4, 3)
    separator = source[1].item() if restarts else None
    model = tiny.model(max_position_offset=3, halting="none", position_restart_token_id=separator)
    expected = torch.stack([reference.run(model, source, target, offset).logits for offset in range(4)])

    def offsets():
        logits = model(source.expand(64, -1), decoder_input_ids=target.expand(64, -1)).logits
        error, offset = (logits[:, None] - expected).abs().flatten(2).amax(2).min(1)
        assert error.max() < 1e-4
        return offset.unique().tolist()

    assert offsets() == [0]
    model.train().config.ponder_weight = 0
    assert offsets() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["dropout", "attention_dropout"])
def test_dropout_acts_in_training_only(name):
    model, batch = tiny.model(**{name: 0.3}), tiny.batch()
    assert model(**batch).loss == tiny.model()(**batch).loss
    assert model.train()(**batch).loss != model(**batch).loss
