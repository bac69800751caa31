"""In packed rows, SmolLM2 gives each text the loss that the stock model gives it alone."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.real.conftest import SMOL
from transformers_ut.data.token_ids import packed, text_ids
from transformers_ut.inference.heads import Causal
from transformers_ut.training import load_model

TEXTS = [
    "The capital of France is Paris.",
    "It lies on the Seine.",
    "Grass is green, and the sky is blue.",
    "So is it.",
]


@torch.no_grad()
def test_a_packed_text_sees_no_other(converted):
    model, tokenizer = load_model(converted(SMOL), device="cpu")
    texts = text_ids(tokenizer, {"source": TEXTS})
    rows = list(packed(zip(texts, texts, strict=True), 20, divides=False))
    stock = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    alone = [stock(ids, labels=ids, num_items_in_batch=1).loss for ids in (torch.tensor([text]) for text in texts)]
    together = model.float()(**Causal.collator(tokenizer, model)(rows), num_items_in_batch=1).loss
    assert len(rows) == 2 and float(together) == pytest.approx(float(sum(alone)), rel=1e-4)
