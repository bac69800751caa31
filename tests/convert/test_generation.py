"""A source's generation settings, wherever it keeps them."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from tests import tiny
from tests.convert.sources import edit_config, save
from tests.convert.t5 import save_t5
from transformers_ut.convert import convert


@pytest.mark.parametrize("auto", [AutoModelForCausalLM, AutoModelForSeq2SeqLM])
def test_those_in_the_models_config_carry_over(auto, tmp_path):
    source = tmp_path / "source"
    save(source, "LlamaForCausalLM") if auto is AutoModelForCausalLM else save_t5(source)
    (source / "generation_config.json").unlink(missing_ok=True)
    settings = {"num_beams": 3, "min_length": 11, "max_length": 12, "no_repeat_ngram_size": 1, "length_penalty": 2.0}
    edit_config(source, **settings, prefix="a b ")
    convert(source, tmp_path / "out")
    model, theirs = auto.from_pretrained(tmp_path / "out"), auto.from_pretrained(source)
    assert {name: getattr(model.generation_config, name) for name in settings} == settings
    assert torch.equal(*(each.generate(**tiny.inputs((5, 5))) for each in (model, theirs)))
    assert model.config.prefix == "a b "


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_those_that_transformers_refuses_to_save_are_left_out_by_name(file, tmp_path, caplog):
    save(source := tmp_path / "source", "LlamaForCausalLM")
    idle = {"length_penalty": 2.0, "early_stopping": True, "temperature": 0.5}
    (source / file).write_text(json.dumps(json.loads((source / file).read_text()) | idle | {"max_length": 9}))
    if file == "config.json":
        (source / "generation_config.json").unlink()
    convert(source, tmp_path / "out")
    saved = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert saved["max_length"] == 9 and not saved.keys() & idle
    assert all(f"{name}={value}" in caplog.text for name, value in idle.items())
