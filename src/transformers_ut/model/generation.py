"""What the two language models add to the stock `generate`, each through one of its hooks."""

import copy
import os
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, StoppingCriteriaList
from transformers.cache_utils import Cache, StaticCache

from ..configuration_universal_transformer import CALL_SETTINGS, check_steps
from ..integrations.compat import CACHE
from .cache import MIN_DEPTH, new_cache, open_cache, own_cache
from .linear import constant_weights, is_hooked
from .progress import DecodedStopStrings, Progress, QuickProcessors, WatchedCriteria, current_progress

_OWN_MODULE = "modeling_universal_transformer"


def _only_ids_come_out(model: Any, arguments: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether no tensor of the call can reach other code: no hook, wrapper, callback, cache or detailed output."""
    modules: list[nn.Module] = list(model.modules())
    defaults = model.generation_config
    return (
        all(value is None or isinstance(value, Tensor | int | float) for value in arguments)
        and not (kwargs.get("return_dict_in_generate") or defaults.return_dict_in_generate)
        and defaults.cache_implementation is None
        and type(model).__module__.endswith(_OWN_MODULE)
        and not any(map(is_hooked, modules))
        and all(type(weight) is nn.Parameter for module in modules for weight in module.parameters(recurse=False))
    )


def _call_settings(generation_config: GenerationConfig) -> dict[str, Any]:
    return {name: value for name in CALL_SETTINGS if (value := getattr(generation_config, name, None)) is not None}


def _memory_of(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**40


class UniversalTransformerGenerationMixin(GenerationMixin):
    def generate(self, *args: Any, return_ponder_steps: bool = False, **kwargs: Any) -> Any:
        """The stock `generate`. It also takes `num_encoder_steps`, `num_decoder_steps` and `halting_threshold`.

        With `return_ponder_steps` and `return_dict_in_generate`, the output has the steps that each new token took.
        """
        self._follow_token_ids()
        progress = Progress(return_ponder_steps, stock_loop=kwargs.get("custom_generate") is None)
        earlier = current_progress.set(progress)
        try:
            with constant_weights():
                if _only_ids_come_out(self, [*args, *kwargs.values()], kwargs):
                    # Inference mode makes each small operation cheaper, but its tensors could not be trained on later.
                    with torch.inference_mode():
                        ids = super().generate(*args, **kwargs)
                    return ids.clone()
                output = super().generate(*args, **kwargs)
        finally:
            current_progress.reset(earlier)
        if return_ponder_steps:
            if not progress.steps:
                raise ValueError("`return_ponder_steps` cannot follow this `custom_generate` loop.")
            progress.report(output, self.config.is_encoder_decoder)
        return output

    def generate_batch(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "Continuous batching needs a paged cache, which has no slot for each step. Use `generate` on a padded "
            "batch, where finished rows cost nothing."
        )

    init_continuous_batching = continuous_batching_context_manager = generate_batch

    def _follow_token_ids(self) -> None:
        """A change to the config's special tokens holds for `generate` too, unless that has been given its own."""
        for name, earlier in self._token_ids.items():
            now = self._token_ids[name] = getattr(self.config, name)
            if now != earlier and getattr(self.generation_config, name) == earlier:
                setattr(self.generation_config, name, now)

    def _keep_call_settings(self) -> None:
        """Before saving: a generation config that counts as derived from the model's loses unknown keys on loading."""
        if any(hasattr(self.generation_config, name) for name in CALL_SETTINGS):
            self.generation_config._from_model_config = False

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> tuple[GenerationConfig, dict[str, Any]]:
        settings, model_kwargs = super()._prepare_generation_config(*args, **kwargs)
        if (progress := current_progress.get()) and progress.keeps_steps and not settings.return_dict_in_generate:
            raise ValueError("`return_ponder_steps` needs `return_dict_in_generate=True`.")
        # A keyword that the generation config also holds stays in it, and would never reach `forward`.
        return settings, {**_call_settings(settings), **model_kwargs}

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """The model counts the same ones, without a wait for the device."""

    def _expand_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        if (progress := current_progress.get()) and isinstance(encoded := kwargs.get("encoder_outputs"), dict):
            progress.encoder_steps = encoded.get("ponder_steps")
        ids, model_kwargs = super()._expand_inputs_for_generation(*args, **kwargs)
        if progress:
            progress.prompt = progress.accepted = ids.shape[1]
        return ids, model_kwargs

    def _prepare_cache_for_generation(
        self, settings: GenerationConfig, model_kwargs: dict[str, Any], mode: Any, batch_size: int, length: int
    ) -> None:
        steps = model_kwargs.get("num_decoder_steps")
        check_steps("num_decoder_steps", steps := self.config.num_decoder_steps if steps is None else steps)
        made_here = model_kwargs.get(CACHE) is None and settings.use_cache is not False
        dynamic = made_here and settings.cache_implementation in (None, "dynamic")
        if made_here:
            self._check_cache_fits(settings, batch_size, length, steps, dynamic)
        if dynamic:
            model_kwargs[CACHE] = new_cache(self.config.is_encoder_decoder)
        else:
            super()._prepare_cache_for_generation(settings, model_kwargs, mode, batch_size, length)
        if isinstance(cache := model_kwargs.get(CACHE), Cache):  # Here, so that a compiled `forward` need not.
            open_cache(cache, self.config, steps, self.device)

        if (progress := current_progress.get()) and progress.stock_loop:
            progress.follows_rows = mode in ("greedy_search", "sample") and settings._eos_token_tensor is not None
            shown = settings.return_dict_in_generate and (
                settings.output_scores
                or settings.output_logits
                or settings.output_attentions
                or settings.output_hidden_states
            )
            several = batch_size * settings.num_return_sequences > 1
            progress.skips_rows = (
                progress.follows_rows and dynamic and several and not shown and self.device.type == "cpu"
            )

    def _check_cache_fits(self, settings: GenerationConfig, batch: int, length: int, steps: int, dynamic: bool) -> None:
        """By the least that it takes to reach `length`: a dynamic cache may get there with one row and few steps."""
        config = self.config
        if dynamic and config.learns_to_halt and not config.part("halting").fills_cache:
            steps = min(steps, MIN_DEPTH)
        may_end = dynamic and settings._eos_token_tensor is not None
        rows = 1 if may_end else batch * max(settings.num_beams, settings.num_return_sequences)
        slots = config.num_prelude_layers + steps * config.layers_per_step + config.num_coda_layers
        heads = config.num_key_value_heads or config.num_attention_heads
        size = rows * length * slots * 2 * heads * config.attention_head_size * self.dtype.itemsize
        if size > (memory := _memory_of(self.device)):
            name = "max_length" if settings.max_new_tokens is None else "max_new_tokens"
            raise ValueError(
                f"With `{name}={getattr(settings, name)}` the cache needs {size / 2**30:,.0f} GiB, but the device "
                f"has {memory / 2**30:,.0f} GiB. Lower `{name}`, `num_decoder_steps` or the batch size."
            )

    def create_masks_for_generate(self, attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor | None:
        """A mask of one width for all of a static cache's tokens, so that one graph serves them."""
        cache = own_cache(kwargs[CACHE])
        if attention_mask is None or not isinstance(cache, StaticCache):
            return attention_mask
        return F.pad(attention_mask, (0, max(cache.layers[0].max_cache_len - attention_mask.shape[1], 0)))

    def prepare_inputs_for_generation(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> dict[str, Any]:
        kwargs.pop("tokenizer", None)  # It is for `stop_strings`, but the stock loop passes it on.
        inputs = super().prepare_inputs_for_generation(input_ids, *args, **kwargs)
        if progress := current_progress.get():
            progress.offered = input_ids.shape[1]
            if progress.skips_rows:
                name = "decoder_attention_mask" if self.config.is_encoder_decoder else "attention_mask"
                inputs[name] = progress.without_finished(inputs.get(name), inputs[CACHE].get_seq_length() + 1)
        return inputs

    # `generate` looks in the signature for the arguments that a model takes.
    prepare_inputs_for_generation.__wrapped__ = GenerationMixin.prepare_inputs_for_generation  # type: ignore[attr-defined]

    def _update_model_kwargs_for_generation(
        self, outputs: Any, model_kwargs: dict[str, Any], is_encoder_decoder: bool = False, num_new_tokens: int = 1
    ) -> dict[str, Any]:
        if progress := current_progress.get():
            steps = outputs.get("decoder_ponder_steps" if is_encoder_decoder else "ponder_steps")
            progress.advance(steps, int(num_new_tokens))
        return super()._update_model_kwargs_for_generation(outputs, model_kwargs, is_encoder_decoder, num_new_tokens)

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> QuickProcessors:
        return QuickProcessors(super()._get_logits_processor(*args, **kwargs))

    def _get_stopping_criteria(
        self, generation_config: GenerationConfig, stopping_criteria: Any, tokenizer: Any = None, **kwargs: Any
    ) -> StoppingCriteriaList:
        own = []
        if generation_config.stop_strings and tokenizer is not None and DecodedStopStrings.is_needed(tokenizer):
            own.append(DecodedStopStrings(tokenizer, generation_config.stop_strings))
            generation_config = copy.copy(generation_config)
            generation_config.stop_strings = None
        criteria = super()._get_stopping_criteria(generation_config, stopping_criteria, tokenizer, **kwargs)
        criteria.extend(own)
        progress = current_progress.get()
        watched = progress and progress.follows_rows and (progress.skips_rows or progress.keeps_steps)
        return WatchedCriteria(criteria, progress) if progress and watched else criteria

    def _reorder_cache(self, cache: Cache, beam_idx: Tensor) -> Cache:
        """A beam descends from one with the same source, so the source's keys stay where they are."""
        own_cache(cache).reorder_cache(beam_idx)
        return cache

    def _get_candidate_generator(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> Any:
        """A draft runs with its own step settings. Under `assistant_early_exit` it is this model, with fewer steps."""
        settings = copy.copy(generation_config)
        for name in CALL_SETTINGS:
            vars(settings).pop(name, None)
        if (steps := settings.assistant_early_exit) is not None:
            check_steps("assistant_early_exit", steps)
            settings.assistant_early_exit, kwargs["assistant_model"] = None, self
            model_kwargs = {**model_kwargs, "num_decoder_steps": steps}
        elif (draft := kwargs.get("assistant_model")) is not None:
            others = {name: value for name, value in model_kwargs.items() if name not in CALL_SETTINGS}
            model_kwargs = {**others, **_call_settings(draft.generation_config)}
        generator = super()._get_candidate_generator(generation_config=settings, model_kwargs=model_kwargs, **kwargs)
        if steps is not None and self.generation_config.assistant_early_exit is not None:
            generator.assistant_kwargs["assistant_early_exit"] = None  # Or the draft would draft for itself.
        return generator
