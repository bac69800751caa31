"""What all the models have in common: initialisation, loading and saving."""

import copy
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers import initialization as init

from ..configuration_universal_transformer import UniversalTransformerConfig
from ..errors import UsageError
from ..model.modules import ScaledEmbedding
from ..model.parts.halting import HaltingRule
from ..model.parts.injection import Injection
from ..model.parts.positions import PositionEmbedding
from ..model.parts.registry import Part, fill_as_written, is_built_in, is_from_checkpoint, is_same_part
from ..model.parts.transitions import Transition
from ..model.recurrence import Recurrence
from ..model.validation import require_as_built
from .distributed import class_of, return_results_to_callers
from .generation import UniversalTransformerGenerationMixin
from .model_card import add_credit
from .remote_code import AUTO_MAP, CODE_FILES, PART_FILES, load_parts, save_code
from .trainer import is_counting_flops, parameters_at_work

_INTERFACES = {
    "halting": HaltingRule,
    "input_injection": Injection,
    "transition": Transition,
    "position_embedding": PositionEmbedding,
}
_SPECIAL_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")
# By `is_encoder_decoder` and `is_decoder`.
_HOLDS = {
    (True, False): "an encoder and a decoder that reads it. Open it with `AutoModelForSeq2SeqLM` "
    "(`UniversalTransformerForSeq2SeqLM`; in lm-evaluation-harness, `backend=seq2seq`)",
    (False, True): "a decoder alone. Open it with `AutoModelForCausalLM` (`UniversalTransformerForCausalLM`)",
    (False, False): "an encoder alone. Open it with `AutoModel`, or a head on the encoder such as `{saved_as}`",
}


def _stacks_of(config: UniversalTransformerConfig) -> tuple[bool, bool]:
    return config.is_encoder_decoder, config.is_decoder and not config.is_encoder_decoder


class UniversalTransformerPreTrainedModel(PreTrainedModel):
    config: UniversalTransformerConfig
    config_class = UniversalTransformerConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _supports_sdpa = True
    _supports_attention_backend = True
    _can_compile_fullgraph = True
    _no_split_modules = ["Layer"]
    _skip_keys_device_placement = ["cache", "past_key_values"]
    stacks: tuple[str, ...] = ()  # "encoder", "decoder" or both. With neither, the config says.
    _has_own_folder = False  # Set in a process that saves where the first one cannot.

    def __init__(self, config: UniversalTransformerConfig, *, owner: nn.Module | None = None) -> None:
        """A model keeps a copy of the config, which the caller may go on to change. Only its own head shares that."""
        given = _stacks_of(config)
        if owner is None:
            config = copy.deepcopy(config)
            if not isinstance(config, UniversalTransformerConfig) and config.model_type == self.config_class.model_type:
                # Transformers imports a local checkpoint's config file twice, and only this copy knows the parts.
                config.__class__ = UniversalTransformerConfig
            flags = (len(self.stacks) == 2, self.stacks == ("decoder",)) if self.stacks else given
            idle_before = config.idle_settings()
            config.is_encoder_decoder, config.is_decoder = flags
            config.check_fields()
            if config.transformers_version is None:  # A checkpoint's other stack is no one's mistake.
                config.warn_of_idle(vars(config).keys() - idle_before)
        super().__init__(config)
        self._given_stacks, self._built_tied = given, config.tie_word_embeddings
        self._token_ids = {name: getattr(config, name) for name in _SPECIAL_TOKENS}

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Loads as every model does. With `trust_remote_code=True` it first runs the checkpoint's own parts."""
        load_parts(pretrained_model_name_or_path, kwargs)
        return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    @classmethod
    def register_for_auto_class(cls, *args: Any, **kwargs: Any) -> None:
        """Transformers would save the installed sources as they are, in place of the joined code."""
        if not cls.__module__.startswith("transformers_ut."):
            super().register_for_auto_class(*args, **kwargs)

    @property
    def hf_device_map(self) -> dict[str, Any]:
        return self._device_map

    @hf_device_map.setter
    def hf_device_map(self, device_map: dict[str, Any]) -> None:
        """Accelerate sets it once its hooks are in place."""
        self._device_map = device_map
        return_results_to_callers(self)

    def num_parameters(self, *args: Any, **kwargs: Any) -> int:
        once = super().num_parameters(*args, **kwargs)
        return parameters_at_work(self, once) if is_counting_flops(sys._getframe(1)) else once

    def initialize_weights(self) -> None:
        users = [module for module in self.modules() if isinstance(module, Part) and not is_built_in(type(module))]
        waiting = [part for part in users if not getattr(part, "_is_hf_initialized", False)]
        super().initialize_weights()
        with torch.no_grad():
            for part in waiting:
                fill_as_written(part)

    def _init_weights(self, module: nn.Module) -> None:
        gain = getattr(module, "init_gain", 1.0)
        if isinstance(module, nn.Linear):
            init.normal_(module.weight, std=module.in_features**-0.5 * gain)
            if module.bias is not None:
                init.constant_(module.bias, getattr(module, "init_bias", 0.0))
        elif isinstance(module, nn.Conv2d):
            init.normal_(module.weight, std=module.kernel_size[1] ** -0.5)
        elif hasattr(module, "init_values"):
            init.copy_(module.weight, torch.tensor(module.init_values))
        elif isinstance(module, nn.Embedding):
            of_tokens = isinstance(module, ScaledEmbedding)
            init.normal_(module.weight, std=1 / module.embedding_dim**0.5 if of_tokens else gain / 2)
        else:
            super()._init_weights(module)
            if type(pooler := getattr(module, "pooler", None)) is nn.Module:  # one that is only carried along
                init.eye_(pooler.weight)
                init.zeros_(pooler.bias)

    def _check_and_adjust_attn_implementation(self, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        if any(kind in (attn_implementation or "") for kind in ("flash", "flex", "paged")):
            raise UsageError(
                f"`attn_implementation={attn_implementation!r}` cannot take the masks that halted tokens need. Use "
                "'sdpa', which picks a fused kernel where it can, 'eager', or a function given to `AttentionInterface`."
            )
        return super()._check_and_adjust_attn_implementation(attn_implementation, *args, **kwargs)

    def _set_gradient_checkpointing(self, enable: bool = True, *args: Any, **kwargs: Any) -> None:
        function = kwargs.get("gradient_checkpointing_func")
        if isinstance(function, partial) and function.keywords.get("use_reentrant"):
            warnings.warn(
                "Reentrant checkpointing cannot serve a block that runs many times, so `use_reentrant=False` is used.",
                stacklevel=2,
            )
            kwargs["gradient_checkpointing_func"] = partial(function, use_reentrant=False)
        super()._set_gradient_checkpointing(enable, *args, **kwargs)

    def _adjust_missing_and_unexpected_keys(self, loading_info: Any) -> None:
        """Transformers would fill a stack that the checkpoint lacks with random weights."""
        vital = ("embed_tokens.weight", "recurrence.layers.0.transition_norm.weight")
        if self._given_stacks != _stacks_of(self.config) and any(k.endswith(vital) for k in loading_info.missing_keys):
            saved_as = (self.config.architectures or ["UniversalTransformerEncoderModel"])[0]
            holds = _HOLDS[self._given_stacks].format(saved_as=saved_as)
            raise UsageError(f"{type(self).__name__} cannot open this checkpoint, which holds {holds}.")
        if not any("recurrence.halting." in name for name, _ in self.named_parameters()):  # This rule has no weights.
            loading_info.unexpected_keys = {k for k in loading_info.unexpected_keys if "recurrence.halting." not in k}
        super()._adjust_missing_and_unexpected_keys(loading_info)

    def _check_reloads_alike(self) -> None:
        config = self.config
        rows = getattr(self.get_input_embeddings(), "num_embeddings", config.vocab_size)
        require_as_built("vocab_size", config.vocab_size, rows)
        if (classes := getattr(getattr(self, "classifier", None), "out_features", None)) is not None:
            require_as_built("num_labels", config.num_labels, classes)
        if config.tie_word_embeddings != self._built_tied and (output := self.get_output_embeddings()) is not None:
            tied = output.weight is self.get_input_embeddings().weight
            require_as_built("tie_word_embeddings", config.tie_word_embeddings, tied)
        for module in self.modules():
            if isinstance(module, Recurrence):
                module.snapshot.check(config)
                if (table := module.coordinates.steps) is not None:
                    steps = "num_decoder_steps" if module.causal else "num_encoder_steps"
                    require_as_built(steps, getattr(config, steps), table.num_embeddings - config.max_extra_steps)
            for name, interface in _INTERFACES.items():
                if not isinstance(module, interface) or is_from_checkpoint(class_of(module)):
                    continue
                if not is_same_part(class_of(module), config.part(name)):
                    raise UsageError(
                        f"The model holds a {type(module).__name__}, but `{name}={getattr(config, name)!r}` "
                        f"would reload as {config.part(name).__name__}. Register the class, and name it in the config."
                    )

    def should_save_on_this_rank(self, is_main_process: bool) -> bool:
        """The stock answer is yes for the first process alone, even under Trainer's `save_on_each_node`."""
        return self._has_own_folder or super().should_save_on_this_rank(is_main_process)

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Saves as every model does, and adds the code."""
        self._check_reloads_alike()
        self.config.__dict__.pop("calibrated_from", None)  # It describes the weights that were loaded, not these.
        if self.should_save_on_this_rank(is_main_process):
            self.config.auto_map = {**getattr(self.config, "auto_map", {}), **AUTO_MAP}
            parts = {
                name: next(class_of(m) for m in self.modules() if isinstance(m, kind))
                for name, kind in _INTERFACES.items()
            }
            save_code(Path(save_directory), self.config, parts)
        if isinstance(self, UniversalTransformerGenerationMixin):
            self._follow_token_ids()
            self._keep_call_settings()
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)

    def _get_files_timestamps(self, working_dir: str | os.PathLike[str]) -> dict[str, float]:
        """A push uploads the files that are not listed here or are newer, which must include the code."""
        listed = super()._get_files_timestamps(working_dir)
        return {name: time for name, time in listed.items() if name not in (*CODE_FILES, *PART_FILES.values())}

    def _upload_modified_files(self, working_dir: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        add_credit(Path(working_dir) / "README.md", self.config)
        return super()._upload_modified_files(working_dir, *args, **kwargs)
