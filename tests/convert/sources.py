"""Tiny random models of the BERT and Llama families, saved as Transformers saves them."""

import json
import re

import pytest
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny
from transformers_ut.convert import convert

SHAPE = {"vocab_size": tiny.VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
SHAPE |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}
ALBERT = {**SHAPE, "embedding_size": 6, "num_hidden_layers": 3, "max_position_embeddings": 20}
BERT = {**SHAPE, "num_hidden_layers": 3, "max_position_embeddings": 20}
ROBERTA = {**BERT, "max_position_embeddings": 22, "pad_token_id": 1, "type_vocab_size": 1}
DISTILBERT = {name: value for name, value in BERT.items() if name != "intermediate_size"} | {"hidden_dim": 24}
ENCODERS = {"Albert": ALBERT, "Bert": BERT, "DistilBert": DISTILBERT, "Roberta": ROBERTA, "XLMRoberta": ROBERTA}
LLAMA = {**SHAPE, "num_key_value_heads": 2, "num_hidden_layers": 2, "max_position_embeddings": 64}


def save(folder, architecture, seed=0, **settings):
    kind = getattr(transformers, architecture)
    defaults = ENCODERS.get(kind.config_class.__name__.removesuffix("Config"), LLAMA)
    defaults = defaults | ({"sliding_window": None} if architecture.startswith("Mistral") else {})
    defaults |= {"head_dim": 4} if architecture.startswith("Qwen3") else {}
    model = tiny.scramble(kind(kind.config_class(**defaults | settings)), seed).eval()
    for name, weight in model.named_parameters():
        if name.endswith("LayerNorm.weight"):
            weight.data += 1
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return model


def edit_config(folder, without=(), **changes):
    path = folder / "config.json"
    kept = {name: value for name, value in json.loads(path.read_text()).items() if name not in without}
    path.write_text(json.dumps(kept | changes))


def edit_tensors(folder, changes):
    """None removes a tensor."""
    path = folder / "model.safetensors"
    save_file({name: value.clone() for name, value in (load_file(path) | changes).items() if value is not None}, path)


def refused(source, message, **options):
    with pytest.raises(ValueError, match=re.escape(message)):
        convert(source, source.parent / "out", **options)
    assert not (source.parent / "out").exists()
