"""Adapters, other heads, resizing, half precision and device maps."""

import copy
import pickle

import pytest
import torch
import transformers
from peft import AutoPeftModelForSeq2SeqLM, LoraConfig, get_peft_model
from transformers import AutoModelForSeq2SeqLM

import transformers_ut as ut
from tests import tiny, trainers
from tests.tiny import close

GENERATION = {"max_new_tokens": 6, "min_new_tokens": 6, "no_repeat_ngram_size": 2, "num_beams": 2}


@pytest.mark.slow
@pytest.mark.parametrize("targets", [None, "all-linear", ["embed_tokens", "fc1"]])
def test_lora_trains_saves_loads_and_merges(targets, tmp_path):
    # Merging into a tied table would change the output layer too.
    tiny.model(tie_word_embeddings="embed_tokens" not in (targets or ())).save_pretrained(tmp_path / "base")
    base, batch = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "base"), tiny.batch()
    before = base(**batch).logits
    model = get_peft_model(
        base, LoraConfig(task_type="SEQ_2_SEQ_LM", r=2, target_modules=targets, modules_to_save=["halting"])
    )
    trainer = trainers.trainer(model, tmp_path / "adapter", max_steps=3, learning_rate=0.1, **trainers.checkpointing())
    trainer.train()
    trainer.save_model()
    after, ids = model.eval()(**batch).logits, model.generate(**tiny.inputs(), **GENERATION)
    assert (after - before).abs().max() > 0.01
    with model.disable_adapter():
        close(model(**batch).logits, before)

    loaded = AutoPeftModelForSeq2SeqLM.from_pretrained(tmp_path / "adapter")
    close(loaded(**batch).logits, after)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "merged")
    close(merged(**batch).logits, after)
    assert torch.equal(merged.generate(**tiny.inputs(), **GENERATION), ids)


@pytest.mark.parametrize(
    ("head", "task", "labels"),
    [
        (ut.UniversalTransformerForCausalLM, "CAUSAL_LM", (3, 7)),
        (ut.UniversalTransformerForSequenceClassification, "SEQ_CLS", (3,)),
        (ut.UniversalTransformerForTokenClassification, "TOKEN_CLS", (3, 7)),
        (ut.UniversalTransformerForMaskedLM, None, (3, 7)),
        (ut.UniversalTransformerForQuestionAnswering, "QUESTION_ANS", (3,)),
    ],
)
def test_lora_on_the_other_heads(head, task, labels):
    model = get_peft_model(tiny.model(head), LoraConfig(task_type=task))
    names = ("start_positions", "end_positions") if task == "QUESTION_ANS" else ("labels",)
    targets = dict.fromkeys(names, torch.ones(labels, dtype=torch.long))
    gradients = tiny.gradients(model, model(**tiny.inputs(), **targets).loss)
    assert [bool(value.any()) for name, value in gradients.items() if "lora_B" in name] == [True, True]


def test_lora_on_the_encoder_alone():
    model = get_peft_model(tiny.model(ut.UniversalTransformerEncoderModel), LoraConfig(task_type="FEATURE_EXTRACTION"))
    gradients = tiny.gradients(model, model(**tiny.inputs()).last_hidden_state[..., 0].sum())
    assert [bool(value.any()) for name, value in gradients.items() if "lora_B" in name] == [True, True]


@pytest.mark.parametrize(
    ("saved", "auto", "advice"),
    [
        (ut.UniversalTransformerForSeq2SeqLM, "AutoModelForCausalLM", "AutoModelForSeq2SeqLM"),
        (ut.UniversalTransformerForCausalLM, "AutoModelForSeq2SeqLM", "AutoModelForCausalLM"),
        (ut.UniversalTransformerForCausalLM, "AutoModelForSequenceClassification", "AutoModelForCausalLM"),
        (ut.UniversalTransformerForCausalLM, "AutoModelForMaskedLM", "AutoModelForCausalLM"),
        (ut.UniversalTransformerForMaskedLM, "AutoModelForCausalLM", "UniversalTransformerForMaskedLM"),
        (ut.UniversalTransformerForTokenClassification, "AutoModelForSeq2SeqLM", "ForTokenClassification"),
    ],
)
def test_a_head_whose_stack_is_missing_names_the_right_class(saved, auto, advice, tmp_path):
    tiny.model(saved).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"cannot open this checkpoint.*{advice}"):
        getattr(transformers, auto).from_pretrained(tmp_path)


@pytest.mark.parametrize("saved", [ut.UniversalTransformerForSeq2SeqLM, ut.UniversalTransformerForMaskedLM])
def test_a_new_head_opens_on_a_saved_encoder(saved, tmp_path):
    model = tiny.model(saved)
    model.save_pretrained(tmp_path)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=5)
    close(classifier.model.encoder.state_dict(), model.model.encoder.state_dict(), 0)
    assert classifier(**tiny.inputs()).logits.shape == (3, 5)


@pytest.mark.parametrize("tied", [True, False])
def test_resizing_keeps_the_old_tokens_and_admits_new_ones(tied, tmp_path):
    model, batch = tiny.model(tie_word_embeddings=tied), tiny.batch()
    before = model(**batch).logits
    model.resize_token_embeddings(30)
    model.save_pretrained(tmp_path)
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    close(model(**batch).logits[..., :24], before)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    assert model(torch.tensor([[29]]), labels=torch.tensor([[29]])).logits.shape == (1, 1, 30)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.25), (torch.float16, 0.03), (torch.float64, 1e-4)])
@pytest.mark.parametrize(
    "settings", [{}, {"position_embedding": "relative", "transition": "sepconv"}, {"position_embedding": "rotary"}]
)
def test_other_precisions(dtype, tolerance, settings, tmp_path):
    model, batch = tiny.model(**settings), tiny.batch((7, 0, 5))
    model.save_pretrained(tmp_path)
    other = AutoModelForSeq2SeqLM.from_pretrained(tmp_path, dtype=dtype)
    output, expected = other(**batch), model(**batch)
    assert output.logits.dtype == dtype
    close(output.logits.float(), expected.logits, tolerance)
    assert all(gradient.isfinite().all() for gradient in tiny.gradients(other, output.loss).values())
    assert other.generate(**tiny.inputs(), **GENERATION).shape == (3, 7)


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["auto", "offloaded"])
def test_device_maps(placement, tmp_path):
    model = tiny.model(transition="sepconv", position_embedding="relative", step_embedding="learned")
    model.save_pretrained(tmp_path)
    memory = {"max_memory": {"cpu": 0}, "offload_folder": tmp_path / "disk"} if placement == "offloaded" else {}
    placed = AutoModelForSeq2SeqLM.from_pretrained(tmp_path, device_map="auto", **memory)
    assert not memory or set(placed.hf_device_map.values()) == {"disk"}
    close(placed(**tiny.batch()).logits.cpu(), model(**tiny.batch()).logits)
    assert torch.equal(
        placed.generate(**tiny.inputs(), **GENERATION).cpu(), model.generate(**tiny.inputs(), **GENERATION)
    )


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_int8_weights_generate_nearly_the_same():
    model, batch = tiny.model(halting="none", num_encoder_steps=2, num_decoder_steps=2), tiny.batch()
    layers = {name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    small = torch.ao.quantization.quantize_dynamic(model, layers)
    assert 1e-4 < (small(**batch).logits - model(**batch).logits).abs().max() < 0.3
    assert small.generate(**tiny.inputs(), **GENERATION).shape == (3, 7)


def test_copying_and_pickling():
    model, batch = tiny.model(), tiny.batch()
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        close(other(**batch).logits, model(**batch).logits, 1e-5)
