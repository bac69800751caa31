import copy

import pytest
import torch
from transformers import DynamicCache, EncoderDecoderCache, TextIteratorStreamer

from tests import tiny
from tests.tiny import close
from transformers_ut import UniversalTransformerForCausalLM, UniversalTransformerForSeq2SeqLM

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
    settings = {
        **prompts(),
        **VARIED,
        **DETAILS,
        "num_beams": beams,
        "num_return_sequences": beams,
        "num_decoder_steps": steps,
    }
    cached, plain = model.generate(**settings), model.generate(**settings, use_cache=False)
    assert cached.cache.get_seq_length() >= 8
    assert plain.cache is None
    assert torch.equal(cached.sequences, plain.sequences)
    close(cached.logits, plain.logits)
    assert len(seen - {0}) >= 3
    assert (max(seen) > 5) == (steps is not None)


@HEADS
def test_the_cache_grows(head):
    model = tiny.model(head, transition="sepconv", num_decoder_steps=2)
    settings = {**prompts(), "max_new_tokens": 70, "min_new_tokens": 70, "no_repeat_ngram_size": 3, "num_beams": 2}
    assert torch.equal(model.generate(**settings), model.generate(**settings, use_cache=False))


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
    with pytest.warns(FutureWarning, match="past_key_values"):
        close(model(ids.flip(0)[:, 4:], past_key_values=cache).logits, whole.flip(0)[:, 4:])
    cache.reset()
    close(model(ids, cache=cache).logits, whole)


def test_a_cache_refuses_another_depth():
    model, ids = tiny.model(UniversalTransformerForCausalLM), tiny.rows(3)[0][None]
    with pytest.raises(ValueError, match="`num_decoder_steps` 5 and cannot continue with 6"):
        model(ids, cache=model(ids).cache, num_decoder_steps=6)


@HEADS
def test_a_static_cache_is_refused(head):
    with pytest.raises(ValueError, match="leave `cache_implementation` unset"):
        tiny.model(head).generate(**prompts(), max_new_tokens=2, cache_implementation="static")
