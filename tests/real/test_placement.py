"""A model that is split over devices, or offloaded to disk, by Accelerate."""

import re

import pytest
import torch
from accelerate import dispatch_model, infer_auto_device_map
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.looped import OURO, write_checkpoint
from tests import tiny
from tests.real.conftest import SMOL
from tests.second_device import DEVICE, SecondDevice
from transformers_ut import UniversalTransformerForCausalLM, UniversalTransformerForSeq2SeqLM
from transformers_ut.convert import from_looped

# Thresholds at which the tiny model's tokens stop at different steps.
RULES = {"none": None, "input_length": None, "act": 0.7, "basic": 0.7, "accumulated": 0.7, "confidence": 0.15}
RULES |= {"gate": 0.6, "converged": 0.6, "kl": 0.97}
LOOP = "model.decoder.recurrence"


def looped(rule, **settings):
    head = UniversalTransformerForSeq2SeqLM if rule == "input_length" else UniversalTransformerForCausalLM
    shape = {"num_prelude_layers": 1, "layers_per_step": 2, "num_coda_layers": 1, "input_injection": "concat"}
    shape |= {"halted_keys": "projected", "step_embedding": "learned", "num_encoder_steps": 9}
    return tiny.model(head, halting=rule, halting_threshold=RULES[rule] or 0.5, **shape, **settings)


def assert_writes_the_same(placed, model, rule, **settings):
    inputs = tiny.inputs(side="left") | settings | {"max_new_tokens": 5, "eos_token_id": None}
    expected = model.generate(**inputs, return_dict_in_generate=True, output_logits=True)
    written = placed.generate(**inputs, return_dict_in_generate=True, output_logits=True)
    assert torch.equal(written.sequences.cpu(), expected.sequences)
    tiny.close(torch.stack(written.logits).cpu(), torch.stack(expected.logits))
    steps = model(**tiny.inputs([9, 9, 9]), labels=tiny.inputs([9, 9, 9])["input_ids"]).get("ponder_steps")
    assert RULES[rule] is None or len(steps.unique()) > 1


def test_ouro_is_split_over_two_devices_that_each_hold_two_thirds(tmp_path):
    small = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    write_checkpoint(tmp_path, "ouro", OURO | small)
    config = from_looped(tmp_path).config
    config.update({name: OURO[name] for name in small if name != "num_hidden_layers"} | {"layers_per_step": 48})
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    assert round(model.num_parameters() / 1e8) == 27
    room = dict.fromkeys((0, 1), 2 * model.num_parameters() * 2 // 3) | {"cpu": 10**12}
    places = infer_auto_device_map(model, room, no_split_module_classes=model._no_split_modules)
    assert set(places.values()) == {0, 1}
    assert {places[f"{LOOP}.layers.{number}"] for number in range(48)} == {0, 1}


@pytest.mark.parametrize("rule", RULES)
def test_layers_on_disk_write_the_same(rule, tmp_path):
    model = looped(rule)
    model.save_pretrained(tmp_path)
    room = {"cpu": int(model.num_parameters() * 4 * 0.7)}
    placed = type(model).from_pretrained(tmp_path, device_map="auto", max_memory=room, offload_folder=tmp_path / "disk")
    assert set(placed.hf_device_map.values()) == {"cpu", "disk"}
    assert placed.get_submodule(f"{LOOP}.layers.1").self_attn.q_proj.weight.is_meta
    assert_writes_the_same(placed, model, rule)


def test_a_pretrained_model_on_disk_writes_what_its_source_does(converted, tmp_path):
    settings = {"dtype": torch.float32, "device_map": "auto", "max_memory": {"cpu": "450MB"}}
    inputs, texts = AutoTokenizer.from_pretrained(SMOL)("The capital of France is", return_tensors="pt"), []
    for number, name in enumerate((SMOL, converted(SMOL))):
        model = AutoModelForCausalLM.from_pretrained(name, **settings, offload_folder=tmp_path / str(number))
        assert set(model.hf_device_map.values()) == {"cpu", "disk"}
        texts.append(model.generate(**inputs, max_new_tokens=6).tolist())
    assert texts[0] == texts[1]


def test_the_second_device_is_one():
    with SecondDevice(), pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2, 2) @ torch.ones(2, 2).to(DEVICE)


@pytest.mark.parametrize(
    ("rule", "moved"),
    [(rule, "layers.1|coda|halting|final_norm|lm_head") for rule in RULES]
    + [("confidence", "lm_head"), ("kl", "lm_head"), ("act", "prelude|injection|layers.0")],
)
def test_a_second_device_writes_the_same(rule, moved):
    model, placed = (looped(rule, tie_word_embeddings=False) for _ in range(2))
    units = {re.sub(r"((prelude|layers|coda)\.\d+).*|\.\w+$", r"\1", name) for name in placed.state_dict()}
    with SecondDevice():
        dispatch_model(placed, {unit: DEVICE if re.search(moved, unit) else "cpu" for unit in units}, main_device="cpu")
        assert {weight.device.type for weight in placed.parameters()} == {"cpu", DEVICE}
        others = [{"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}]
        for settings in [{}, *others * (rule == "act")]:
            assert_writes_the_same(placed, model, rule, **settings)
