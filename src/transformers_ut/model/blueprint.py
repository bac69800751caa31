"""Keeps a config true to the model that was built from it."""

from typing import Any

import torch

from ..configuration_universal_transformer import UniversalTransformerConfig

# These shape the modules. All other fields are read at each call, so a change takes effect.
_BUILT_IN = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_size",
    "hidden_act",
    "transition",
    "self_attention",
    "norm_position",
    "norm_type",
    "norm_eps",
    "use_bias",
    "scale_embedding",
    "embedding_size",
    "type_vocab_size",
    "pooling",
    "layers_per_step",
    "num_prelude_layers",
    "num_coda_layers",
    "halting",
    "halting_bias",
    "position_embedding",
    "step_embedding",
    "sinusoid_base",
    "is_encoder_decoder",
    "is_decoder",
)


def require_as_built(name: str, value: Any, built: Any) -> None:
    if value != built:
        raise ValueError(
            f"`config.{name}` is {value!r}, but the model was built with {built!r}. Set it back, or build another "
            f"model, for instance with `from_pretrained(..., {name}={value!r})`."
        )


class Blueprint:
    def __init__(self, config: UniversalTransformerConfig) -> None:
        self.fields = {**{name: getattr(config, name) for name in _BUILT_IN}, **config.part_settings()}
        self.checked = dict(config.__dict__)

    def check(self, config: UniversalTransformerConfig) -> None:
        compiling = torch.compiler.is_compiling()
        if not compiling and config.__dict__ == self.checked:
            return
        for name, built in self.fields.items():
            # Not `getattr`, which Transformers slows down, and a compiled graph's guards would call for each token.
            require_as_built(name, config.__dict__.get(name, built), built)
        if not compiling:
            config.check_fields()
            self.checked = dict(config.__dict__)
