"""Small random checkpoints of the five looped families, in the Hub's layout."""

import torch

from benchmarks.looped import write_checkpoint
from tests import tiny
from tests.convert.authors import Authors

_SHAPE = {"vocab_size": tiny.VOCABULARY, "intermediate_size": 24, "head_dim": 4, "num_key_value_heads": 2}
_SHAPE |= {"rope_theta": 30.0, "max_position_embeddings": 64}
_SHAPE |= {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Authors"}}
_LLAMA = {**_SHAPE, "hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 2, "rms_norm_eps": 0.01}
_LLAMA |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}
_RAVEN = {**_SHAPE, "model_type": "huginn_raven", "n_embd": 16, "n_heads": 4, "norm_eps": 0.01, "rope_base": 50}
_RAVEN |= {"n_layers_in_prelude": 1, "n_layers_in_recurrent_block": 2, "n_layers_in_coda": 1, "block_size": 32}
_RAVEN |= {"mean_recurrence": 3, "mean_backprop_depth": 2, "qk_bias": False, "tie_embeddings": False}
_RAVEN |= {"init_values": {"std": 0.2, "embed_scale": 1.0}, "bos_token_id": 65504, "eos_token_id": 65505}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 48}
FAMILIES = {
    "ouro": {**_LLAMA, "model_type": "ouro", "total_ut_steps": 3, "early_exit_threshold": 1.0},
    "nanbeige": {**_LLAMA, "model_type": "nanbeige", "num_loops": 2, "head_dim": 8},
    "huginn": {
        **_RAVEN,
        **{"init_values": {"std": 0.2, "embed_scale": 4.0}, "bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0},
        **{"num_key_value_heads": 4, "qk_bias": True, "tie_embeddings": True},
    },
    "recurrent-llama": {**_RAVEN, "rope_scaling": LLAMA_3},
    "recurrent-olmo": _RAVEN,
}


def save_looped(folder, family, dtype=torch.float32, **changes):
    write_checkpoint(folder, family, FAMILIES[family] | changes, dtype)
    tiny.tokenizer().save_pretrained(folder)
    return Authors(folder)


def first_state(model, batch, length):
    """For a model that would draw one."""
    if model.config.state_init != "random":
        return {}
    return {"initial_state": torch.randn(batch, length, model.config.hidden_size, generator=torch.Generator())}
