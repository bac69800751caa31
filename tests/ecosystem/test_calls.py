"""Ordinary calls that Transformers' own models take."""

import pytest
import torch
from transformers import AutoModelForCausalLM, StaticCache, pipeline

import transformers_ut as ut
from tests import tiny
from tests.processes import ROOT
from tests.tiny import close

CAUSAL = ut.UniversalTransformerForCausalLM


@pytest.mark.parametrize("name", ["n_embd", "n_head", "n_layer"])
def test_gpt2s_names_do_not_pass_in_silence(name, tmp_path):
    with pytest.warns(UserWarning, match=f"`{name}` .* has no effect"):
        tiny.config(**{name: 4})
    tiny.model(CAUSAL).save_pretrained(tmp_path)
    with pytest.raises(TypeError, match=name):
        AutoModelForCausalLM.from_pretrained(tmp_path, **{name: 4})


@pytest.mark.parametrize("beams", [1, 3])
def test_a_stop_string_ends_only_its_own_row_in_the_pipeline(beams):
    translate = pipeline("text2text-generation", str(ROOT / "model_cards/translation"), device="cpu", batch_size=2)
    texts = ["A man in a blue shirt is riding a bike.", "Two dogs play in the snow."]
    first, second = (row["generated_text"] for row in translate(texts, num_beams=beams))
    stopped = [row["generated_text"] for row in translate(texts, num_beams=beams, stop_strings=["Hemd"])]
    assert stopped == [first[: first.index("Hemd") + 4], second] != [first, second]


def test_a_stop_string_in_the_stock_pipeline():
    model, tokenizer = tiny.model(CAUSAL, tie_word_embeddings=False), tiny.tokenizer()
    write = pipeline("text-generation", model, tokenizer=tokenizer, device="cpu", do_sample=False, max_new_tokens=6)
    whole = write("a b", return_tensors=True)[0]["generated_token_ids"]
    stop = tokenizer.decode(whole[4])
    stopped = write("a b", return_tensors=True, stop_strings=[stop], tokenizer=tokenizer)[0]["generated_token_ids"]
    assert stopped == whole[:5] != whole


@pytest.mark.parametrize("order", [[1], [2, 0, 0, 1, 2]])
@pytest.mark.parametrize("head", [ut.UniversalTransformerForSeq2SeqLM, CAUSAL])
@torch.no_grad()
def test_reordering_a_cache_into_a_batch_of_another_size(head, order):
    model, ids = tiny.model(head, transition="sepconv"), tiny.pad(tiny.rows(3, 3, 3))[0]

    def run(rows, ids, **cache):
        if head is CAUSAL:
            return model(ids[rows], **cache)
        return model(
            **{name: value[rows] for name, value in tiny.inputs().items()}, decoder_input_ids=ids[rows], **cache
        )

    cache = run([0, 1, 2], ids[:, :2]).cache
    cache.reorder_cache(torch.tensor(order))
    close(run(order, ids[:, 2:], cache=cache).logits, run(order, ids).logits[:, 2:])


@torch.no_grad()
def test_a_hand_written_decoding_loop_may_pass_the_cache_position():
    model, ids = tiny.model(CAUSAL), tiny.rows(4)[0][None]
    cache = StaticCache(config=model.config, max_cache_len=8)
    logits = [model(ids[:, [at]], cache_position=torch.tensor([at]), past_key_values=cache).logits for at in range(4)]
    close(torch.cat(logits, dim=1), model(ids).logits)
