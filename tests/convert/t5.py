import json

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from tests import tiny

SHAPE = {"vocab_size": tiny.VOCABULARY, "d_model": 16, "d_ff": 24, "d_kv": 4, "num_heads": 2, "num_layers": 4}


def save_t5(folder, seed=0, loudness=1, **settings):
    """A random T5, in files like the published ones: the config says if the output layer is a tensor of its own."""
    settings = {"model_type": "t5", "decoder_start_token_id": 0, **SHAPE, **settings}
    t5 = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(**settings))
    if settings.get("tie_word_embeddings") is False:
        t5.lm_head.weight = torch.nn.Parameter(t5.lm_head.weight.clone())
    tiny.scramble(t5, seed)
    for name, value in t5.named_parameters():
        if name.endswith("wo.weight"):
            value.data *= loudness
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    save_file({name: value.detach() for name, value in t5.named_parameters()}, folder / "model.safetensors")
    tiny.tokenizer().save_pretrained(folder)
    return t5.eval()
