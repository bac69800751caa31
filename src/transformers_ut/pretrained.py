# Part of transformers-ut (Apache-2.0). This file is saved with every checkpoint.
"""What all the models have in common: initialisation and saving."""

import copy
import os
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers import initialization as init

from .configuration_universal_transformer import UniversalTransformerConfig
from .generation import UniversalTransformerGenerationMixin
from .shipping import AUTO_MAP, save_code, source_files
from .stacks import ScaledEmbedding


def with_stacks(config: UniversalTransformerConfig, encoder: bool, decoder: bool) -> UniversalTransformerConfig:
    """The config of a model with these stacks. It is a copy if it differs, as the caller's may serve other heads."""
    flags = (encoder and decoder, decoder and not encoder)
    if (config.is_encoder_decoder, config.is_decoder) != flags:
        config = copy.deepcopy(config)
        config.is_encoder_decoder, config.is_decoder = flags
    return config


class UniversalTransformerPreTrainedModel(PreTrainedModel):
    config: UniversalTransformerConfig
    config_class = UniversalTransformerConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _supports_sdpa = True
    _no_split_modules = ["Recurrence"]
    _skip_keys_device_placement = ["cache"]

    def __init__(self, config: UniversalTransformerConfig) -> None:
        config.validate()
        super().__init__(config)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            init.normal_(module.weight, std=module.in_features**-0.5 * getattr(module, "init_gain", 1.0))
            if module.bias is not None:
                init.constant_(module.bias, getattr(module, "init_bias", 0.0))
        elif isinstance(module, nn.Conv2d):
            init.normal_(module.weight, std=module.kernel_size[1] ** -0.5)
        elif isinstance(module, nn.Embedding):
            init.normal_(module.weight, std=1 / module.embed_scale if isinstance(module, ScaledEmbedding) else 0.5)
        else:
            super()._init_weights(module)

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Saves as every model does, and adds the code."""
        if self.should_save_on_this_rank(is_main_process):
            self.config.auto_map = {**getattr(self.config, "auto_map", {}), **AUTO_MAP}
            save_code(Path(save_directory))
        if isinstance(self, UniversalTransformerGenerationMixin):
            self._keep_call_settings()
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)

    def _get_files_timestamps(self, working_dir: str | os.PathLike[str]) -> dict[str, float]:
        """A push uploads the files that are not listed here or are newer, which must include the code."""
        code = {path.name for path in source_files()}
        return {name: time for name, time in super()._get_files_timestamps(working_dir).items() if name not in code}
