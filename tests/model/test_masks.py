"""Long rows attend a block of queries at a time, with the results of one whole mask."""

import pytest
import torch
import torch.nn.functional as F

import transformers_ut as ut
from tests import tiny
from tests.model.invariants import dense_layout
from tests.tiny import close
from transformers_ut.model import masks

POSITIONS = pytest.mark.parametrize("positions", ["sinusoidal", "relative", "aligned"])


def in_blocks(monkeypatch):
    """Makes rows of a dozen tokens count as long. Lists the number of queries of each mask that is then made."""
    sizes, whole = [], masks._bias

    def noting(*arguments):
        mask = whole(*arguments)
        sizes.append(mask.shape[2])
        return mask

    monkeypatch.setattr(masks, "_MAX_MASK", {"cpu": 1})
    monkeypatch.setattr(masks, "_MIN_BLOCK", 3)
    monkeypatch.setattr(masks, "_bias", noting)
    return sizes


@POSITIONS
@pytest.mark.parametrize("head", [ut.UniversalTransformerForSeq2SeqLM, ut.UniversalTransformerForCausalLM])
def test_blocks_change_no_logit_and_no_gradient(head, positions, monkeypatch):
    model, batch = tiny.model(head, position_embedding=positions).train(), tiny.inputs((17, 9, 14), side="left")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    if model.config.is_encoder_decoder:
        batch["labels"] = tiny.batch(targets=(11, 16, 5))["labels"]
    expected, sizes = model(**batch), in_blocks(monkeypatch)
    output = model(**batch)
    close(dict(output), dict(expected))
    close(tiny.gradients(model, output.loss), tiny.gradients(model, expected.loss))
    assert 3 in sizes and max(sizes) <= 6


@POSITIONS
@torch.no_grad()
def test_blocks_continue_a_cache(positions, monkeypatch):
    model, ids = tiny.model(ut.UniversalTransformerForCausalLM, position_embedding=positions), tiny.rows(25)[0][None]
    expected, sizes = model(ids).logits, in_blocks(monkeypatch)
    close(model(ids[:, 11:], cache=model(ids[:, :11]).cache).logits, expected[:, 11:])
    assert 3 in sizes


@pytest.mark.parametrize("layout", [torch.enable_grad, dense_layout])
def test_every_query_sees_a_key(layout, monkeypatch):
    """cuDNN gives NaN gradients for one that does not."""
    seen, attention = [], F.scaled_dot_product_attention

    def noting(*args, attn_mask=None, **kwargs):
        seen.append(attn_mask is None or bool((attn_mask.amax(-1) > -1e30).all()))
        return attention(*args, attn_mask=attn_mask, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    with layout():
        tiny.model(ut.UniversalTransformerForCausalLM)(**tiny.inputs(side="left"))
        tiny.model()(**tiny.batch((7, 0, 5)))
    assert len(seen) > 10 and all(seen)
