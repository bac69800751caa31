# Part of transformers-ut (Apache-2.0). This file is saved with every checkpoint.
"""What the two language models add to the stock `generate`."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin

from .linear import constant_weights, is_hooked

CALL_SETTINGS = ("num_encoder_steps", "num_decoder_steps", "halting_threshold")


def _only_ids_come_out(model: Any, arguments: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether no tensor of the call can reach other code: no hook, wrapper, callback, cache or detailed output."""
    modules: list[nn.Module] = list(model.modules())
    return (
        all(value is None or isinstance(value, Tensor | int | float) for value in arguments)
        and not (kwargs.get("return_dict_in_generate") or model.generation_config.return_dict_in_generate)
        and type(model).__module__.endswith("modeling_universal_transformer")
        and not any(map(is_hooked, modules))
        and all(type(weight) is nn.Parameter for module in modules for weight in module.parameters(recurse=False))
    )


class UniversalTransformerGenerationMixin(GenerationMixin):
    def _keep_call_settings(self) -> None:
        """Before saving: a generation config that counts as derived from the model's loses unknown keys on loading."""
        if any(hasattr(self.generation_config, name) for name in CALL_SETTINGS):
            self.generation_config._from_model_config = False

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The stock `generate`. It also takes `num_encoder_steps`, `num_decoder_steps` and `halting_threshold`."""
        with constant_weights():
            if not _only_ids_come_out(self, [*args, *kwargs.values()], kwargs):
                return super().generate(*args, **kwargs)
            # Inference mode makes each small operation cheaper, but its tensors could not be trained on later.
            with torch.inference_mode():
                ids = super().generate(*args, **kwargs)
            return ids.clone()

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> tuple[GenerationConfig, dict[str, Any]]:
        # A keyword that the generation config also holds stays in it, and would never reach `forward`.
        generation_config, model_kwargs = super()._prepare_generation_config(*args, **kwargs)
        for name in CALL_SETTINGS:
            if (value := getattr(generation_config, name, None)) is not None:
                model_kwargs.setdefault(name, value)
        return generation_config, model_kwargs
