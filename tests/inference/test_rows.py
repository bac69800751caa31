"""A row's result is its own, whatever else is in its batch."""

import math
import random

import pytest
import torch
from datasets import Dataset

import transformers_ut as ut
from tests import tiny
from transformers_ut.data import causal_tokenizer, train_tokenizer
from transformers_ut.inference.evaluation import records
from transformers_ut.inference.heads import HEADS
from transformers_ut.training import evaluate, generate

CAUSAL = ut.UniversalTransformerForCausalLM
LEARNED = {"position_embedding": "learned", "max_position_embeddings": 12}
RANDOM = {"state_init": "random", "input_injection": True}
LABELS = {"id2label": dict(enumerate("wxyz"))}
SHORT = {"max_new_tokens": 6}
CASES = {  # the head, its config, its saved generation settings, and the call's
    "seq2seq": ("seq2seq", {}, SHORT, {}),
    "seq2seq, beams": ("seq2seq", {}, {"max_length": 7}, {"num_beams": 2}),
    "seq2seq, past its positions": ("seq2seq", LEARNED, {}, {"max_new_tokens": 30}),
    "causal": ("causal", {}, SHORT, {}),
    "causal, saved max_length": ("causal", {}, {"max_length": 18}, {}),
    "causal, given max_length": ("causal", {}, {}, {"max_length": 9}),
    "causal, learned positions": ("causal", LEARNED, {}, {}),
    "causal, past its positions": ("causal", LEARNED, {}, SHORT),
    "causal, beams": ("causal", {}, {"max_length": 18}, {"num_beams": 2}),
    "causal, settings that count padding": ("causal", {}, SHORT | {"repetition_penalty": 3.0, "min_length": 6}, {}),
    "classifier": ("classifier", LABELS, {}, {}),
    "classifier, scores": ("classifier", LABELS | {"problem_type": "multi_label_classification"}, {}, {}),
    "tagger": ("tagger", LABELS, {}, {}),
    "symbols": ("symbols", LABELS | {"finetuning_task": "symbols"}, {}, {}),
}
CASES |= {f"{name}, random state": (name, CASES[name][1] | RANDOM, *CASES[name][2:]) for name in HEADS}


def build(name, config, saved):
    head = HEADS[name]
    model = tiny.model(head.kind, seed=2, **config)
    letters = Dataset.from_dict({"source": ["abcdefghijklmnopqrstu"]})
    tokenizer = head.adapt(train_tokenizer(letters, "characters") if name == "symbols" else tiny.tokenizer(), 99)
    if saved:
        model.generation_config.update(**{"max_length": None, "max_new_tokens": None} | saved)
    return model, tokenizer


@pytest.mark.parametrize("case", CASES)
def test_each_input_gets_the_same_line_at_any_batch_size_and_in_any_order(case):
    name, config, saved, options = CASES[case]
    (model, tokenizer), draw = build(name, config, saved), random.Random(case)
    lengths = [0, 1, 3, 3, 15, *(draw.randint(2, 10) for _ in range(4))]
    texts = [(" " * (name != "symbols")).join(draw.choices("abcdefghijklmnopqrstu", k=n)) for n in lengths]
    alone = {text: next(generate(model, tokenizer, [text], **options)) for text in texts}
    assert len(set(alone.values())) > 2
    for size in (2, 4, 32):
        draw.shuffle(texts)
        assert list(generate(model, tokenizer, texts, batch_size=size, **options)) == [alone[text] for text in texts]


@pytest.mark.parametrize("case", [*HEADS, "classifier, scores"])
@torch.no_grad()
def test_a_record_has_the_output_its_steps_and_an_encoders_confidence(case):
    name, config, saved, _ = CASES[case]
    model, tokenizer = build(name, config | {"num_encoder_steps": 4}, saved)
    texts = [(" " * (name != "symbols")).join(letters) for letters in ("a", "bcdefgh", "ij", "k", "lmn", "u")]
    found = list(records(model, tokenizer, texts))
    assert [each["output"] for each in found] == list(generate(model, tokenizer, texts))
    for text, record in zip(texts, found, strict=True):
        if model.can_generate():
            assert list(record) == ["output", "mean_steps"] and 1 <= record["mean_steps"] <= 5
            assert [record] == list(records(model, tokenizer, [text]))
            continue
        output = model(**tokenizer(text, return_tensors="pt"))
        logits = output.logits[0, :-1] if name == "tagger" else output.logits[0]  # The end token is no word.
        chances = torch.maximum(logits.sigmoid(), 1 - logits.sigmoid()) if "," in case else logits.softmax(-1).amax(-1)
        expected = output.ponder_steps.float().mean().item(), bool(output.ponder_steps.max() < 4), chances.min().item()
        assert (record["mean_steps"], record["halted"], record["confidence"]) == pytest.approx(expected, abs=1e-5)


def test_a_prompt_past_the_positions_is_counted_and_ends_no_run(caplog):
    model, tokenizer = build("causal", LEARNED, {})
    outputs = generate(model, tokenizer, ["a", "b " * 30], max_new_tokens=5, suppress_tokens=[0, 1, 2])
    assert [len(output.split()) for output in outputs] == [6, 31]
    assert "Cut 1 input to 12 tokens" in caplog.text and "1 output ended at the last position" in caplog.text


@pytest.mark.parametrize("batch_size", [1, 3])
def test_fewer_cache_slots_are_scored_as_generation_reads_them(batch_size):
    model, tokenizer = tiny.model(CAUSAL, halting="none"), causal_tokenizer(tiny.tokenizer())
    rows = Dataset.from_dict({"source": ["a b c d e f", "g", "h i j"]})

    def perplexity(slots):
        model.config.cache_steps = slots
        return evaluate(model, tokenizer, rows, batch_size=batch_size)["perplexity"]

    assert perplexity(5) == pytest.approx(perplexity(None), rel=1e-4)
    found, losses = perplexity(1), []
    for ids in tokenizer(rows["source"][:]).input_ids:
        ids = [*ids, tokenizer.eos_token_id]
        forced = {"prefix_allowed_tokens_fn": lambda _, made, ids=ids: [ids[len(made)]], "max_new_tokens": 9}
        made = model.generate(torch.tensor([ids[:1]]), **forced, output_logits=True, return_dict_in_generate=True)
        losses += (-torch.cat(made.logits).log_softmax(-1)[range(len(ids) - 1), ids[1:]]).tolist()
    assert found == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-4)
    assert found != pytest.approx(perplexity(None), rel=1e-2)
