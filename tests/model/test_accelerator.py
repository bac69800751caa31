"""On a GPU: the CPU's results in float32, and nearly those in half precision."""

import copy
import random

import pytest
import torch
from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments, pipeline

from tests import tiny
from tests.model.invariants import Case
from tests.model.test_invariants import OPTIONS
from tests.tiny import close
from transformers_ut import UniversalTransformerForSeq2SeqLM
from transformers_ut.model import packing

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="Needs a CUDA device")
DEVICE = "cuda"
HALF = [torch.bfloat16, torch.float16]


def drawn(seed):
    rng = random.Random(seed)
    return {name: rng.choice(values) for name, values in OPTIONS.items()}


def moved(batch):
    return {name: value.to(DEVICE) for name, value in batch.items()}


def stepwise(model, batch, ids):
    """The logits of decoding `ids` one by one, through the cache."""
    cache, logits = None, []
    for token in ids.split(1, dim=1):
        output = model(batch["input_ids"], batch["attention_mask"], token, cache=cache, use_cache=True)
        cache, logits = output.cache, [*logits, output.logits]
    return torch.cat(logits, dim=1)


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("seed", range(40))
def test_float32_gives_the_results_of_the_cpu(seed, monkeypatch):
    if seed % 2:  # Only large batches are packed on a GPU.
        monkeypatch.setattr(packing, "_MIN_WORK_TO_PACK", 0)
    case = Case(drawn(seed), sources=(5, 2, 4), targets=(6, 3, 5), seed=seed)
    assert case.usable
    batch = dict(zip(("input_ids", "attention_mask"), tiny.pad(case.sources, side="left"), strict=True))
    batch["decoder_input_ids"], batch["decoder_attention_mask"] = tiny.pad(case.targets)
    batch["labels"] = tiny.pad([(row + 3) % tiny.VOCABULARY for row in case.targets], -100)[0]
    model, there = copy.deepcopy(case.model).to(DEVICE), moved(batch)
    expected, output = case.model(**batch), model(**there)

    for name in ("logits", "loss", "encoder_ponder_steps", "decoder_ponder_steps"):
        close(output[name].cpu(), expected[name])
    gradients = {name: value.cpu() for name, value in tiny.gradients(model, output.loss).items()}
    close(gradients, tiny.gradients(case.model, expected.loss))
    with torch.no_grad():
        real = there["decoder_attention_mask"] == 1
        close(stepwise(model, there, there["decoder_input_ids"])[real], output.logits[real])


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("transition", ["ffn", "sepconv"])
def test_generates_the_tokens_of_the_cpu(beams, transition):
    model, inputs = tiny.model(transition=transition, tie_word_embeddings=False), tiny.inputs()
    options = {"num_beams": beams, "min_new_tokens": 40, "max_new_tokens": 40}
    expected = model.generate(**inputs, **options)
    assert torch.equal(model.to(DEVICE).generate(**moved(inputs), **options).cpu(), expected)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("halting", ["none", "act"])
def test_compiled_decoding_generates_the_tokens_of_the_cpu(beams, halting):
    torch.compiler.reset()
    model, inputs = tiny.model(halting=halting, tie_word_embeddings=False), tiny.inputs()
    options = {"num_beams": beams, "min_new_tokens": 12, "max_new_tokens": 12}
    expected = model.generate(**inputs, **options)
    model.to(DEVICE)
    for _ in range(2):  # On a GPU `generate` compiles by itself, and the second call replays the CUDA graph.
        assert torch.equal(model.generate(**moved(inputs), **options, cache_implementation="static").cpu(), expected)


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("seed", range(12))
def test_half_precision_stays_near_float32(seed, dtype, autocast):
    model = tiny.model(seed=seed, **drawn(seed)).to(DEVICE)
    batch = moved({**tiny.batch(targets=(9, 12, 7)), **tiny.inputs(side="left")})
    real, expected = batch["labels"] != -100, model(**batch)
    with torch.autocast(DEVICE, dtype, enabled=autocast):
        output = (model if autocast else model.to(dtype))(**batch)
        with torch.no_grad():
            cached = stepwise(model, batch, model.prepare_decoder_input_ids_from_labels(batch["labels"]))

    # The median, as rounding lets a token near the threshold halt a step sooner or later.
    for logits in (output.logits, cached):
        assert logits.isfinite().all()
        assert (logits - expected.logits)[real].abs().median() < 0.05
    assert (output.decoder_ponder_steps == expected.decoder_ponder_steps)[real].float().mean() > 0.75
    assert all(gradient.isfinite().all() for gradient in tiny.gradients(model, output.loss).values())


@pytest.mark.parametrize(
    "settings",
    [{}, {"bf16": True}, {"fp16": True}, {"bf16": True, "gradient_checkpointing": True}],
    ids=lambda settings: "-".join(settings) or "float32",
)
def test_trainer_learns_and_the_pipeline_serves(tmp_path, settings):
    tokenizer = tiny.tokenizer()
    texts = [" ".join(random.Random(seed).choices("abcdefgh", k=1 + seed % 3)) for seed in range(32)]
    rows = [{**tokenizer(text), "labels": tokenizer(text).input_ids} for text in texts]
    model = UniversalTransformerForSeq2SeqLM(tiny.config(hidden_size=32, ponder_weight=0.001))
    schedule = {"max_steps": 120, "learning_rate": 1e-2, "per_device_train_batch_size": 32, "save_strategy": "no"}
    args = Seq2SeqTrainingArguments(tmp_path, disable_tqdm=True, **schedule, **settings)
    trainer = Seq2SeqTrainer(model, args, DataCollatorForSeq2Seq(tokenizer), rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()

    serve = pipeline("text2text-generation", model=str(tmp_path), device=DEVICE, dtype=torch.bfloat16)
    assert [output["generated_text"] for output in serve(texts, batch_size=8, max_new_tokens=5)] == texts
