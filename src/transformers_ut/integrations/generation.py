"""What the two language models add to the stock `generate`, each through one of its hooks."""

import copy
import os
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, StoppingCriteria, StoppingCriteriaList
from transformers.cache_utils import Cache, StaticCache

from ..configuration_universal_transformer import CALL_SETTINGS, check_field
from ..errors import UsageError
from ..model.cache import MIN_DEPTH, StaticStepCacheLayer, cache_depths, new_cache, open_cache, own_cache
from ..model.outputs import CACHE
from .continuous_batching import new_manager
from .onednn import cpu_kernels, is_hooked


class GenerationState:
    """One call of `generate` as the model follows it: which rows have finished, and the new tokens' steps."""

    def __init__(self, keeps_steps: bool, stock_loop: bool) -> None:
        self.keeps_steps, self.stock_loop = keeps_steps, stock_loop
        self.follows_rows = False  # Whether a row stays in its place, and gets filler once it has finished.
        self.skips_rows = False  # Whether no one sees what the model makes of that filler.
        self.finished: Tensor | None = None
        self.prompt = self.accepted = self.offered = 0  # Lengths. A draft's tokens are offered before they count.
        self.steps: list[Tensor] = []
        self.encoder_steps: Tensor | None = None

    def advance(self, steps: Tensor, new: int) -> None:
        """Notes the steps at the places whose logits gave the `new` tokens."""
        if self.keeps_steps:
            steps = steps[:, -max(self.offered - self.accepted, 0) - 1 :][:, :new].clone()
            self.steps.append(steps if self.finished is None else steps * ~self.finished.to(steps.device)[:, None])
        self.accepted += new

    def without_finished(self, mask: Tensor | None, length: int) -> Tensor | None:
        """The attention mask, with the newest token of each finished row as padding, which costs nothing."""
        if not self.skips_rows or self.finished is None or not any(self.finished.tolist()):
            return mask
        mask = self.finished.new_ones(len(self.finished), length) if mask is None else mask.clone()
        mask[:, -1] = ~self.finished
        return mask

    def report(self, output: Any, seq2seq: bool) -> None:
        rows, length = output.sequences.shape
        steps = torch.cat(self.steps, dim=1)[:, : length - self.prompt].to(output.sequences.device)
        if (beams := output.get("beam_indices")) is not None:
            steps = steps.gather(0, beams.long().clamp(min=0)) * (beams >= 0)
        output["decoder_ponder_steps" if seq2seq else "ponder_steps"] = steps
        if (encoder := self.encoder_steps) is not None:
            output["encoder_ponder_steps"] = encoder.repeat_interleave(rows // len(encoder), dim=0)


# Not an attribute of the model, which may generate in several threads, or draft for itself.
_generation_state: ContextVar[GenerationState | None] = ContextVar("generation_state", default=None)


class WatchedCriteria(StoppingCriteriaList):
    def __init__(self, criteria: StoppingCriteriaList, state: GenerationState) -> None:
        super().__init__(criteria)
        self.state = state

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        done, before = super().__call__(input_ids, scores, **kwargs), self.state.finished
        self.state.finished = done if before is None else before | done
        return done


class DecodedStopStrings(StoppingCriteria):
    """`stop_strings` for a small vocabulary. Transformers' own criterion needs one that can spell "abcdef"."""

    def __init__(self, tokenizer: Any, stops: str | list[str]) -> None:
        self.tokenizer, self.stops = tokenizer, [stops] if isinstance(stops, str) else list(stops)
        self.window = max(len(stop.encode()) for stop in self.stops) + 1

    @staticmethod
    def is_needed(tokenizer: Any) -> bool:
        return "abcdef" not in tokenizer.decode(tokenizer("abcdef", add_special_tokens=False)["input_ids"])

    def _ends_in_newest(self, ids: list[int]) -> bool:
        text, known = self.tokenizer.decode(ids), len(self.tokenizer.decode(ids[:-1]))
        return any(stop in text[max(known - len(stop) + 1, 0) :] for stop in self.stops)

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        found = [self._ends_in_newest(ids) for ids in input_ids[:, -self.window :].tolist()]
        return torch.tensor(found, device=input_ids.device)


def _only_ids_come_out(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether no tensor of the call can reach other code: no hook, wrapper, callback, cache or detailed output."""
    defaults = model.generation_config
    return (
        all(value is None or isinstance(value, Tensor | int | float) for value in (*args, *kwargs.values()))
        and not (kwargs.get("return_dict_in_generate") or defaults.return_dict_in_generate)
        and defaults.cache_implementation is None
        and type(model).__module__.endswith("modeling_universal_transformer")
        and not any(map(is_hooked, model.modules()))
        and all(type(weight) is nn.Parameter for weight in model.parameters())
    )


def _call_settings(generation_config: GenerationConfig | None) -> dict[str, Any]:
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
        state = GenerationState(return_ponder_steps, stock_loop=kwargs.get("custom_generate") is None)
        earlier = _generation_state.set(state)
        try:
            # A compiled loop cannot take a float as a symbol, which it becomes if another model's differs.
            with cpu_kernels(self, constant_weights=True), torch._dynamo.config.patch(specialize_float=True):
                if _only_ids_come_out(self, args, kwargs):
                    # Up to a fifth quicker for a narrow model. Its tensors cannot be trained on, but a copy can.
                    with torch.inference_mode():
                        ids = super().generate(*args, **kwargs)
                    return ids.clone()
                output = super().generate(*args, **kwargs)
        finally:
            _generation_state.reset(earlier)
        if return_ponder_steps:
            if not state.steps:
                raise UsageError("`return_ponder_steps` cannot follow this `custom_generate` loop.")
            state.report(output, self.config.is_encoder_decoder)
        return output

    def generate_batch(
        self, inputs: list[list[int]], generation_config: GenerationConfig | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """The stock `generate_batch`, which would drop a `num_decoder_steps` or a `halting_threshold`."""
        generation_config = copy.deepcopy(generation_config or self.generation_config)
        vars(generation_config).update((name, kwargs.pop(name)) for name in CALL_SETTINGS if name in kwargs)
        return super().generate_batch(inputs, generation_config, *args, **kwargs)

    def init_continuous_batching(
        self, generation_config: GenerationConfig | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        settings = _call_settings(self.generation_config) | _call_settings(generation_config)
        return new_manager(self, settings, generation_config, *args, **kwargs)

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
        if (state := _generation_state.get()) and state.keeps_steps and not settings.return_dict_in_generate:
            raise UsageError("`return_ponder_steps` needs `return_dict_in_generate=True`.")
        # A keyword that the generation config also holds stays in it, and would never reach `forward`.
        return settings, {**_call_settings(settings), **model_kwargs}

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """The model counts the same ones, without a wait for the device."""

    def _expand_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        if (state := _generation_state.get()) and isinstance(encoded := kwargs.get("encoder_outputs"), dict):
            state.encoder_steps = encoded.get("ponder_steps")
        ids, model_kwargs = super()._expand_inputs_for_generation(*args, **kwargs)
        if state:
            state.prompt = state.accepted = ids.shape[1]
        return ids, model_kwargs

    def _prepare_cache_for_generation(
        self, settings: GenerationConfig, model_kwargs: dict[str, Any], mode: Any, batch_size: int, length: int
    ) -> None:
        steps = model_kwargs.get("num_decoder_steps")
        check_field("num_decoder_steps", steps := self.config.num_decoder_steps if steps is None else steps)
        made_here = model_kwargs.get(CACHE) is None and settings.use_cache is not False
        dynamic = made_here and settings.cache_implementation in (None, "dynamic")
        if made_here:
            self._check_cache_fits(settings, batch_size, length, steps, dynamic)
        if dynamic:
            model_kwargs[CACHE] = new_cache(self.config.is_encoder_decoder)
        else:
            super()._prepare_cache_for_generation(settings, model_kwargs, mode, batch_size, length)
        if isinstance(cache := model_kwargs.get(CACHE), Cache):  # Here, so that a compiled `forward` need not.
            first = open_cache(cache, self.config, steps, self.device)
            if isinstance(first, StaticStepCacheLayer):
                self._prepare_for_graphs(settings, model_kwargs, batch_size, is_allocated=first.is_initialized)

        if (state := _generation_state.get()) and state.stock_loop:
            state.follows_rows = mode in ("greedy_search", "sample") and settings._eos_token_tensor is not None
            shown = settings.return_dict_in_generate  # with the cache, which must hold every token
            several = batch_size * settings.num_return_sequences > 1
            state.skips_rows = state.follows_rows and dynamic and several and not shown and self.device.type == "cpu"

    def _prepare_for_graphs(
        self, settings: GenerationConfig, model_kwargs: dict[str, Any], batch: int, is_allocated: bool
    ) -> None:
        """Does now what would otherwise become a part of a compiled `forward`."""
        if settings.prefill_chunk_size and not (is_allocated or self.config.is_encoder_decoder):
            # The first chunk is compiled too. Only a pass tells which buffers the layers need.
            rows = batch * max(settings.num_beams, settings.num_return_sequences)
            ids = torch.zeros(rows, 1, dtype=torch.int64, device=self.device)
            self.model.decoder(ids, cache=model_kwargs[CACHE], num_decoder_steps=model_kwargs.get("num_decoder_steps"))
            model_kwargs[CACHE].reset()
        if self.config.learns_to_halt and self.model.decoder.recurrence.is_built_in:
            threshold = model_kwargs.get("halting_threshold")
            threshold = self.config.halting_threshold if threshold is None else threshold
            if not isinstance(threshold, Tensor):  # One graph serves every value of a tensor.
                check_field("halting_threshold", threshold)
                model_kwargs["halting_threshold"] = torch.tensor(threshold, dtype=torch.float32, device=self.device)

    def _check_cache_fits(self, settings: GenerationConfig, batch: int, length: int, steps: int, dynamic: bool) -> None:
        """By the least that it takes to reach `length`: a dynamic cache may get there with one row and few steps."""
        config = self.config
        if dynamic and config.learns_to_halt and not config.part("halting").fills_cache:
            steps = min(steps, MIN_DEPTH)
        may_end = dynamic and settings._eos_token_tensor is not None
        rows = 1 if may_end else batch * max(settings.num_beams, settings.num_return_sequences)
        slots = sum(slots for _, slots in cache_depths(config, steps))
        heads = config.num_key_value_heads or config.num_attention_heads
        size = rows * length * slots * 2 * heads * config.attention_head_size * self.dtype.itemsize
        if size > (memory := _memory_of(self.device)):
            name = "max_length" if settings.max_new_tokens is None else "max_new_tokens"
            raise UsageError(
                f"With `{name}={getattr(settings, name)}` the cache needs {size / 2**30:,.0f} GiB, but the device "
                f"has {memory / 2**30:,.0f} GiB. Lower `{name}`, `num_decoder_steps` or the batch size."
            )

    def create_masks_for_generate(self, attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor | None:
        """A mask of one width for all of a static cache's tokens, so that one graph serves them."""
        cache = own_cache(kwargs[CACHE])
        if attention_mask is None or not isinstance(cache, StaticCache):
            return attention_mask
        return F.pad(attention_mask, (0, max(cache.layers[0].max_cache_len - attention_mask.shape[1], 0)))

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, *args: Any, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        kwargs.pop("tokenizer", None)  # It is for `stop_strings`, but the stock loop passes it on.
        inputs = super().prepare_inputs_for_generation(input_ids, *args, inputs_embeds=inputs_embeds, **kwargs)
        if (first := inputs.get("initial_state")) is not None:  # It covers the prompt and the tokens to come.
            start = 0 if inputs.get(CACHE) is None else int(inputs[CACHE].get_seq_length())
            new = inputs.get("decoder_input_ids" if self.config.is_encoder_decoder else "input_ids")
            length = (inputs["inputs_embeds"] if new is None else new).shape[1]
            if first.dim() != 3 or first.shape[1] < start + length:
                raise UsageError(f"`initial_state` must cover the prompt and all new tokens, got {tuple(first.shape)}.")
            inputs["initial_state"] = first[:, start : start + length]
        if state := _generation_state.get():
            state.offered = input_ids.shape[1]
            if state.skips_rows:
                name = "decoder_attention_mask" if self.config.is_encoder_decoder else "attention_mask"
                inputs[name] = state.without_finished(inputs.get(name), inputs[CACHE].get_seq_length() + 1)
        return inputs

    def _update_model_kwargs_for_generation(
        self, outputs: Any, model_kwargs: dict[str, Any], is_encoder_decoder: bool = False, num_new_tokens: int = 1
    ) -> dict[str, Any]:
        if state := _generation_state.get():
            steps = outputs.get("decoder_ponder_steps" if is_encoder_decoder else "ponder_steps")
            state.advance(steps, int(num_new_tokens))
        return super()._update_model_kwargs_for_generation(outputs, model_kwargs, is_encoder_decoder, num_new_tokens)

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
        state = _generation_state.get()
        watched = state and state.follows_rows and (state.skips_rows or state.keeps_steps)
        return WatchedCriteria(criteria, state) if state and watched else criteria

    def _reorder_cache(self, cache: Cache, beam_idx: Tensor) -> Cache:
        """A beam descends from one with the same source, so the source's keys stay where they are."""
        own_cache(cache).reorder_cache(beam_idx)
        return cache

    def _get_candidate_generator(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> Any:
        """A draft runs with its own step settings. Under `assistant_early_exit` it is this model, with fewer steps."""
        if self.config.cache_steps is not None:
            raise UsageError("With `cache_steps`, checking several drafted tokens at once would change the text.")
        settings = copy.copy(generation_config)
        for name in CALL_SETTINGS:
            vars(settings).pop(name, None)
        if (steps := settings.assistant_early_exit) is not None:
            check_field("assistant_early_exit", steps, like="num_decoder_steps")
            settings.assistant_early_exit, kwargs["assistant_model"] = None, self
            model_kwargs = {**model_kwargs, "num_decoder_steps": steps}
        elif (draft := kwargs.get("assistant_model")) is not None:
            others = {
                name: value for name, value in model_kwargs.items() if name not in (*CALL_SETTINGS, "initial_state")
            }
            model_kwargs = {**others, **_call_settings(draft.generation_config)}
        generator = super()._get_candidate_generator(generation_config=settings, model_kwargs=model_kwargs, **kwargs)
        if steps is not None and self.generation_config.assistant_early_exit is not None:
            generator.assistant_kwargs["assistant_early_exit"] = None  # Or the draft would draft for itself.
        return generator
