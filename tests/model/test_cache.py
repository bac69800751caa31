import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DynamicCache, EncoderDecoderCache, TextIteratorStreamer

from tests import tiny
from tests.tiny import close
from transformers_ut import UniversalTransformerForCausalLM, UniversalTransformerForSeq2SeqLM
from transformers_ut.model.outputs import CACHE

HEADS = pytest.mark.parametrize("head", [UniversalTransformerForSeq2SeqLM, UniversalTransformerForCausalLM])
# Random weights would repeat one token, which hides a stale cache.
VARIED = {"max_new_tokens": 12, "min_new_tokens": 8, "no_repeat_ngram_size": 2}
DETAILS = {"return_dict_in_generate": True, "output_logits": True}


def prompts():
    return tiny.inputs(side="left")


@HEADS
@pytest.mark.parametrize("transition", ["ffn", "sepconv"])
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("steps", [None, 10])
def test_the_cache_changes_no_token(head, transition, beams, steps):
    model, seen = tiny.model(head, transition=transition, seed=3), set()
    model.model.decoder.register_forward_hook(
        lambda module, args, output: seen.update(output.ponder_steps.flatten().tolist())
    )
    options = {
        **prompts(),
        **VARIED,
        **DETAILS,
        "num_beams": beams,
        "num_return_sequences": beams,
        "num_decoder_steps": steps,
    }
    cached, plain = model.generate(**options), model.generate(**options, use_cache=False)
    assert cached[CACHE].get_seq_length() >= 8
    assert plain.get(CACHE) is None
    assert torch.equal(cached.sequences, plain.sequences)
    close(cached.logits, plain.logits)
    assert len(seen - {0}) >= 3
    assert (max(seen) > 5) == (steps is not None)


@HEADS
@pytest.mark.parametrize("halting", ["basic", "accumulated"])
@pytest.mark.parametrize("beams", [1, 3])
def test_the_cache_changes_no_token_under_the_authors_rules(head, halting, beams):
    model = tiny.model(head, halting=halting, transition="sepconv", seed=3)
    options = {**prompts(), **VARIED, **DETAILS, "num_beams": beams}
    cached, plain = model.generate(**options), model.generate(**options, use_cache=False)
    assert cached[CACHE].get_seq_length() >= 8
    assert torch.equal(cached.sequences, plain.sequences)
    close(cached.logits, plain.logits)


@pytest.mark.slow
@HEADS
def test_the_cache_grows(head):
    model = tiny.model(head, transition="sepconv", num_decoder_steps=2)
    options = {**prompts(), "max_new_tokens": 70, "min_new_tokens": 70, "no_repeat_ngram_size": 3, "num_beams": 2}
    assert torch.equal(model.generate(**options), model.generate(**options, use_cache=False))


@pytest.mark.slow
@HEADS
def test_sampling_several_sequences(head):
    model, results = tiny.model(head), []
    for use_cache in (True, False):
        torch.manual_seed(1)
        results.append(
            model.generate(**prompts(), **VARIED, do_sample=True, num_return_sequences=4, use_cache=use_cache)
        )
    assert torch.equal(*results)
    assert len(results[0].unique(dim=0)) == 12


@HEADS
def test_a_padded_batch_generates_what_each_row_does(head):
    model = tiny.model(head, eos_token_id=None)
    together = model.generate(**prompts(), max_new_tokens=6, **DETAILS)
    for number, row in enumerate(tiny.rows(7, 3, 5)):
        alone = model.generate(row[None], max_new_tokens=6, **DETAILS)
        close(torch.cat(alone.logits), torch.stack(together.logits)[:, number])


def test_streaming():
    model, tokenizer, inputs = tiny.model(), tiny.tokenizer(), tiny.inputs([6])
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    ids = model.generate(**inputs, **VARIED, streamer=streamer)
    pieces = list(streamer)
    assert len(pieces) > 8
    assert "".join(pieces) == tokenizer.decode(ids[0, 1:])


@pytest.mark.parametrize("setting", [{"num_encoder_steps": 2}, {"num_decoder_steps": 2}, {"halting_threshold": 0.4}])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_setting_holds_for_one_call(setting, beams):
    def logits(model, **kwargs):
        return torch.stack(
            model.generate(**prompts(), max_new_tokens=2, min_new_tokens=2, num_beams=beams, **DETAILS, **kwargs).logits
        )

    model = tiny.model()
    usual, expected = logits(model), logits(tiny.model(**setting))
    assert not torch.allclose(usual, expected)
    close(logits(model, **setting), expected)
    close(logits(model), usual)

    # As a default in the generation config, which a call still overrides.
    model.generation_config.update(**setting, allow_custom_entries=True)
    close(logits(model), expected)
    close(logits(model, **{name: getattr(model.config, name) for name in setting}), usual)


@HEADS
def test_generation_reports_attentions_and_states(head):
    model = tiny.model(head)
    output = model.generate(**prompts(), **VARIED, **DETAILS, output_attentions=True, output_hidden_states=True)
    attentions = output.get("decoder_attentions") or output.attentions
    assert torch.equal(output.sequences, model.generate(**prompts(), **VARIED))
    assert [weights.shape for weights in attentions[-1]] == [(3, 2, 1, output.sequences.shape[1] - 1)] * 5


@HEADS
@pytest.mark.parametrize("transition", ["ffn", "sepconv"])
def test_assisted_generation_crops_the_cache(head, transition):
    model, inputs = tiny.model(head, transition=transition), tiny.inputs([6])
    assistant = tiny.model(head, transition=transition, num_decoder_steps=2)
    assert torch.equal(
        model.generate(**inputs, **VARIED, assistant_model=assistant), model.generate(**inputs, **VARIED)
    )


@HEADS
def test_generation_from_embeddings(head):
    model, inputs = tiny.model(head), prompts()
    expected = model.generate(**inputs, max_new_tokens=4, **DETAILS).logits
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    close(model.generate(**inputs, max_new_tokens=4, **DETAILS).logits, expected)


def test_the_callers_own_cache_is_the_one_that_fills():
    model, cache = tiny.model(), EncoderDecoderCache(DynamicCache(), DynamicCache())
    inputs, target = tiny.inputs(), tiny.pad(tiny.rows(4, 4, 4))[0]
    parts = [model(**inputs, decoder_input_ids=token, cache=cache).logits for token in target.split(1, dim=1)]
    whole = model(**inputs, decoder_input_ids=target).logits
    close(torch.cat(parts, dim=1), whole)
    close(tiny.gradients(model, parts[-1].sum()), tiny.gradients(model, whole[:, -1].sum()), 1e-3)
    assert len(cache.cross_attention_cache) == 1


@torch.no_grad()
def test_a_prompts_cache_can_be_copied_repeated_selected_and_reset():
    model, ids = tiny.model(UniversalTransformerForCausalLM, transition="sepconv"), tiny.pad(tiny.rows(6, 6))[0]
    whole, cache = model(ids).logits, copy.deepcopy(model(ids[:, :4]).cache)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0]))
    close(model(ids.flip(0)[:, 4:], past_key_values=cache).logits, whole.flip(0)[:, 4:])
    cache.reset()
    close(model(ids, cache=cache).logits, whole)


@HEADS
@pytest.mark.parametrize(("blocks", "steps"), [(2, 40), (3, 5), (5, 2)])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}])
def test_the_cache_changes_no_token_where_blocks_take_turns(head, blocks, steps, options):
    model, asked = tiny.model(head, num_blocks=blocks), {**prompts(), **VARIED, **DETAILS, "num_decoder_steps": steps}
    cached = model.generate(**asked, **options)
    plain = model.generate(**asked, num_beams=options.get("num_beams", 1), use_cache=False)
    assert torch.equal(cached.sequences, plain.sequences)
    close(cached.logits[:8], plain.logits[:8])


@pytest.mark.parametrize("blocks", [1, 2, 6])
def test_a_cache_refuses_another_depth(blocks):
    model, ids = tiny.model(UniversalTransformerForCausalLM, num_blocks=blocks), tiny.rows(3)[0][None]
    with pytest.raises(ValueError, match="`num_decoder_steps` 5 and cannot continue with 6"):
        model(ids, cache=model(ids).cache, num_decoder_steps=6)


def test_whatever_comes_out_of_generate_can_be_trained_on():
    model, inputs, seen = tiny.model(), tiny.inputs(), []
    ids = model.generate(**inputs, max_new_tokens=3)
    model(**inputs, labels=ids).loss.backward()
    seen += model.generate(**inputs, max_new_tokens=1, **DETAILS).logits
    model.generate(**inputs, max_new_tokens=1, logits_processor=[lambda ids, scores: seen.append(scores) or scores])
    model.model.decoder.recurrence.final_norm.register_forward_hook(lambda _, args, output: seen.append(output))
    model.generate(**inputs, max_new_tokens=1)
    assert [tensor.is_inference() for tensor in (ids, *seen)] == [False] * 4


@pytest.mark.parametrize("rows", [[0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 1, 2], [2] * 6])
@torch.no_grad()
def test_rows_with_the_same_source_share_its_keys(rows):
    model, target = tiny.model(), tiny.pad(tiny.rows(*[5] * 6))[0]
    inputs = {name: value[rows] for name, value in tiny.inputs().items()}
    whole = model(**inputs, decoder_input_ids=target, use_cache=False, output_attentions=True)
    # Encoded once and repeated, as `generate` does: equal rows of one product need not round alike.
    encoded = model.get_encoder()(**tiny.inputs()).last_hidden_state[rows]
    cache = model(**inputs, encoder_outputs=(encoded,), decoder_input_ids=target[:, :2]).cache
    stored = {3: 2, 2: 3, 6: 1}[rows.count(rows[0])] if rows[-1] == rows[-2] else 6
    assert len(cache.cross_attention_cache.layers[0].keys) == stored
    part = model(**inputs, decoder_input_ids=target[:, 2:4], cache=cache, output_attentions=True)
    close(part.logits, whole.logits[:, 2:4])
    close(part.cross_attentions, [weights[:, :, 2:4] for weights in whole.cross_attentions])

    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([11, 0, 5]))
    chosen = {name: value[[5, 0, 2]] for name, value in inputs.items()}
    last = model(**chosen, decoder_input_ids=target[[5, 0, 2], 4:], cache=cache)
    close(last.logits, whole.logits[[5, 0, 2], 4:])


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(st.tuples(st.lists(st.integers(0, 3), min_size=4, max_size=4), st.booleans()), max_size=8))
@torch.no_grad()
def test_any_order_of_reordering_and_cropping_keeps_the_cache_exact(moves):
    model = tiny.model(UniversalTransformerForCausalLM, transition="sepconv", halting="none", num_decoder_steps=2)
    ids = tiny.pad(tiny.rows(2, 2, 2, 2))[0]
    cache = model(ids).cache
    for seed, (parents, crop) in enumerate(moves, 1):
        cache.reorder_cache(torch.tensor(parents))
        cache.crop(-1 if crop else 0)
        new = tiny.pad(tiny.rows(1, 1, 1, 1, seed=seed))[0]
        ids = torch.cat((ids[parents, : -1 if crop else None], new), dim=1)
        close(model(new, cache=cache).logits, model(ids).logits[:, -1:])


@pytest.mark.parametrize("order", [[2, 3, 0, 1], [1, 0, 3, 3], [3, 0, 1, 2], [3, 0], [0, 2, 2, 1, 3, 3]])
@torch.no_grad()
def test_reordering_rows_of_different_sources(order):
    model, target = tiny.model(), tiny.pad(tiny.rows(3, 3, 3, 3))[0]
    inputs = {name: value[[0, 0, 1, 1]] for name, value in tiny.inputs().items()}
    cache = model(**inputs, decoder_input_ids=target[:, :2]).cache
    cache.reorder_cache(torch.tensor(order))
    moved = model(
        **{name: value[order] for name, value in inputs.items()}, decoder_input_ids=target[order, 2:], cache=cache
    )
    close(moved.logits, model(**inputs, decoder_input_ids=target).logits[order, 2:])


def test_a_default_depth_for_generation_is_saved(tmp_path):
    model = tiny.model()
    model.generation_config.num_decoder_steps = 9
    model.save_pretrained(tmp_path)
    assert type(model).from_pretrained(tmp_path).generation_config.num_decoder_steps == 9
