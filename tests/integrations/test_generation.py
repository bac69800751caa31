"""What `generate` does around the model: steps, finished rows, stop strings, drafts and limits."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from tests import tiny
from tests.model.test_cache import HEADS, VARIED, prompts
from transformers_ut import UniversalTransformerForCausalLM
from transformers_ut.model.outputs import CACHE

WITH_STEPS = {"return_dict_in_generate": True, "return_ponder_steps": True}


def ending_unevenly(head):
    """A model whose end token comes early in some rows and late in others."""
    model = tiny.model(head, seed=3, eos_token_id=None)
    rows = model.generate(**prompts(), max_new_tokens=9, no_repeat_ngram_size=2)[:, -9:].tolist()

    def lengths(token):
        return {row.index(token) if token in row else 9 for row in rows}

    model.generation_config.eos_token_id = max(
        range(1, 24), key=lambda token: (len(lengths(token)), min(lengths(token)))
    )
    return model


def assert_steps_of_a_forward_pass(model, inputs, output):
    ids = output.sequences
    inputs = {name: value.repeat_interleave(len(ids) // len(value), 0) for name, value in inputs.items()}
    if model.config.is_encoder_decoder:
        again, steps = model(**inputs, decoder_input_ids=ids[:, :-1]), output.decoder_ponder_steps
        assert torch.equal(output.encoder_ponder_steps, again.encoder_ponder_steps)
        expected, new = again.decoder_ponder_steps, ids[:, 1:]
    else:
        mask, steps = inputs["attention_mask"], output.ponder_steps
        new = ids[:, mask.shape[1] :]
        expected = model(ids, torch.cat((mask, torch.ones_like(new)), 1)).ponder_steps[:, mask.shape[1] - 1 : -1]
    ends = torch.isin(new, torch.tensor(model.generation_config.eos_token_id))
    assert torch.equal(steps, expected * (ends.cumsum(1) - ends.long() == 0))
    assert len(steps[steps > 0].unique()) > 1


@HEADS
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 2, "cache_implementation": "static"},
        {"do_sample": True, "num_return_sequences": 2},
    ],
)
def test_the_steps_are_those_of_a_forward_pass(head, options):
    model = ending_unevenly(head)
    output = model.generate(**prompts(), max_new_tokens=9, no_repeat_ngram_size=2, **options, **WITH_STEPS)
    assert_steps_of_a_forward_pass(model, prompts(), output)


def test_steps_need_a_place_in_the_output():
    with pytest.raises(ValueError, match="`return_ponder_steps` needs `return_dict_in_generate=True`"):
        tiny.model().generate(**prompts(), max_new_tokens=2, return_ponder_steps=True)


@HEADS
def test_finished_rows_get_no_work_and_change_no_token(head):
    model, counts = ending_unevenly(head), []
    options = {**prompts(), "max_new_tokens": 12, "no_repeat_ngram_size": 2}
    expected = model.generate(**options, return_dict_in_generate=True, output_logits=True).sequences
    hook = model.model.decoder.register_forward_hook
    hook(lambda _, args, output: counts.append(int(output.ponder_steps[:, -1].count_nonzero())))
    assert torch.equal(model.generate(**options), expected)
    ends = torch.isin(expected[:, -len(counts) :], torch.tensor(model.generation_config.eos_token_id))
    assert counts == (ends.cumsum(1) - ends.long() == 0).sum(0).tolist() and counts[-1] < 3


def test_the_returned_cache_holds_every_token_of_a_finished_row():
    model = ending_unevenly(UniversalTransformerForCausalLM)
    output = model.generate(**prompts(), max_new_tokens=12, no_repeat_ngram_size=2, return_dict_in_generate=True)
    ids, mask = output.sequences, prompts()["attention_mask"]
    mask = torch.cat((mask, torch.ones_like(ids[:, mask.shape[1] :])), dim=1)
    assert (ids[:, :-2] == model.generation_config.eos_token_id)[:, 7:].any()
    tiny.close(model(ids[:, -1:], mask, cache=output[CACHE]).logits[:, -1], model(ids, mask).logits[:, -1])


@HEADS
@pytest.mark.parametrize("stop", ["{} {}", "{}"])
def test_stop_strings_with_a_small_vocabulary(head, stop):
    model, tokenizer, inputs = tiny.model(head, seed=3), tiny.tokenizer(), tiny.inputs([6])
    options = {**inputs, **VARIED, "suppress_tokens": [0, 1, 2]}
    ids = model.generate(**options)[0]
    words, start = tokenizer.convert_ids_to_tokens(ids), len(ids) - 12
    stop = stop.format(*words[-7:])
    end = next(end for end in range(start + 1, len(ids)) if " ".join(words[:end]).endswith(stop))
    assert model.generate(**options, stop_strings=[stop], tokenizer=tokenizer)[0].tolist() == ids[:end].tolist()


def depths_seen(model):
    seen = []
    model.model.decoder.register_forward_hook(lambda _, args, output: seen.append(int(output.ponder_steps.max())))
    return seen


@HEADS
@pytest.mark.parametrize("in_config", [False, True])
def test_early_exit_drafts_with_fewer_steps_of_the_same_weights(head, in_config):
    model, options = tiny.model(head, halting="none"), {**tiny.inputs([6]), **VARIED, "num_decoder_steps": 7}
    expected, seen = model.generate(**options), depths_seen(model)
    if in_config:
        model.generation_config.assistant_early_exit = 2
    assert torch.equal(model.generate(**options, **({} if in_config else {"assistant_early_exit": 2})), expected)
    assert set(seen) == {2, 7}


@HEADS
@pytest.mark.parametrize("drafting", [{"assistant_early_exit": 3}, {"prompt_lookup_num_tokens": 3}])
def test_the_steps_of_drafted_tokens_are_the_targets(head, drafting):
    model, inputs = tiny.model(head, seed=3), tiny.inputs([6])
    model.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    assert_steps_of_a_forward_pass(model, inputs, model.generate(**inputs, **VARIED, **drafting, **WITH_STEPS))


@HEADS
@pytest.mark.parametrize("default", [None, 3])
def test_a_draft_keeps_its_own_depth(head, default):
    model, draft = tiny.model(head, halting="none"), tiny.model(head, halting="none", num_decoder_steps=2)
    model.generation_config.num_decoder_steps = 7
    if default:
        draft.generation_config.num_decoder_steps = default
    seen, options = depths_seen(draft), {**tiny.inputs([6]), **VARIED}
    assert torch.equal(model.generate(**options, assistant_model=draft), model.generate(**options))
    assert set(seen) == {default or 2}


def test_another_kind_of_model_drafts_and_is_drafted_for():
    ours, options = tiny.model(UniversalTransformerForCausalLM), {**tiny.inputs([6]), **VARIED}
    other = GPT2LMHeadModel(
        GPT2Config(vocab_size=tiny.VOCABULARY, n_embd=8, n_layer=1, n_head=1, eos_token_id=1)
    ).eval()
    assert torch.equal(other.generate(**options, assistant_model=ours), other.generate(**options))
    options["num_decoder_steps"] = 3
    assert torch.equal(ours.generate(**options, assistant_model=other), ours.generate(**options))


@HEADS
@pytest.mark.parametrize("cache", [None, "static"])
def test_a_cache_that_cannot_fit_is_refused(head, cache):
    with pytest.raises(ValueError, match="Lower `max_new_tokens`"):
        tiny.model(head).generate(**prompts(), max_new_tokens=10**12, cache_implementation=cache)
    with pytest.raises(ValueError, match="`num_decoder_steps` must be an integer from 1 to 100,000"):
        tiny.model(head).generate(**prompts(), max_new_tokens=2, num_decoder_steps=10**9, cache_implementation=cache)


def test_a_rule_that_fills_the_cache_is_judged_by_its_cap():
    with pytest.raises(ValueError, match="Lower `max_new_tokens`, `num_decoder_steps`"):
        tiny.model(halting="basic").generate(**prompts(), max_new_tokens=10**6, num_decoder_steps=10**5)


@HEADS
def test_the_caches_depth_follows_the_steps_and_not_the_cap(head):
    model = tiny.model(head)
    options = {**prompts(), **VARIED, **WITH_STEPS}
    deep, enough = model.generate(**options, num_decoder_steps=100_000), model.generate(**options, num_decoder_steps=90)
    assert torch.equal(deep.sequences, enough.sequences)
    steps = deep.get("ponder_steps", deep.get("decoder_ponder_steps")).max()
    layer = getattr(deep[CACHE], "self_attention_cache", deep[CACHE]).layers[0]
    assert steps < len(layer.channels[0]) < 90
