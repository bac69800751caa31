"""Turns bad input into an error that names the cause, before any work is done."""

import math
import warnings
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..configuration_universal_transformer import MAX_STEPS, UniversalTransformerConfig, check_field
from ..errors import UsageError

IGNORED = -100  # The label that Transformers leaves out of a loss.
_FOR_EACH_STACK = ("output_attentions", "output_hidden_states", "output_steps", "output_final_state", "has_labels")
_FOR_LAST_STACK = ("head", "initial_step")
# Trainer, tokenizers, pipelines and decoding loops send these to every model.
_WITHOUT_EFFECT = ("num_items_in_batch", "special_tokens_mask", "offset_mapping", "length", "cache_position")
# Collators that pack documents send these beside `position_ids`, which say the same.
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")

# These shape the modules. All other fields are read at each call, so a change takes effect.
_ARCHITECTURE = """
    hidden_size intermediate_size num_attention_heads num_key_value_heads head_size hidden_act transition self_attention
    qk_norm qk_bias norm_position norm_type norm_eps use_bias scale_embedding embedding_size type_vocab_size pooling
    keep_pooler layers_per_step num_prelude_layers num_coda_layers input_injection norm_between_steps norm_before_coda
    halting position_embedding step_embedding sinusoid_base is_encoder_decoder is_decoder num_blocks embedding_norm
    pooler_act
"""

is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)  # Old torch lacks it.


def require_as_built(name: str, value: Any, built: Any) -> None:
    if value != built:
        raise UsageError(
            f"`config.{name}` is {value!r}, but the model was built with {built!r}. Set it back, or build another "
            f"model, for instance with `from_pretrained(..., {name}={value!r})`."
        )


def check_same_config(config: UniversalTransformerConfig, built: UniversalTransformerConfig) -> None:
    """Refuses another object in the config's place, whose fields the stacks would never see."""
    if config is not built:
        for name in UniversalTransformerConfig.__annotations__:
            require_as_built(name, getattr(config, name), getattr(built, name))


class ConfigSnapshot:
    """Keeps a config true to the model that was built from it."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        self.config = config
        self.built = {name: getattr(config, name) for name in _ARCHITECTURE.split()} | config.part_settings()
        for name in config.part("halting").live_settings:
            del self.built[name]
        self.checked = dict(config.__dict__)

    def check(self, config: UniversalTransformerConfig) -> None:
        if config is not self.config:
            check_same_config(config, self.config)
        compiling = torch.compiler.is_compiling()
        if not compiling and config.__dict__ == self.checked:
            return
        for name, built in self.built.items():
            # Not `getattr`, which Transformers slows down, and a compiled graph's guards would call for each token.
            require_as_built(name, config.__dict__.get(name, built), built)
        if not compiling:
            config.check_fields()
            self.checked = dict(config.__dict__)


def can_read(tensor: Tensor) -> bool:
    """Whether a tensor's values can be looked at, as they cannot while a graph is being captured."""
    return not (torch.compiler.is_compiling() or tensor.is_meta or torch.jit.is_tracing())


class Ids(NamedTuple):
    """Integers that must lie below a limit."""

    name: str
    values: Tensor
    limit_name: str
    limit: int
    ignored: bool = False  # Whether they may also be `IGNORED`.

    def measure(self) -> Tensor:
        if self.values.dtype not in (torch.int64, torch.int32):
            raise UsageError(f"`{self.name}` must hold integer ids, got {self.values.dtype}.")
        ids = self.values.masked_fill(self.values == IGNORED, 0) if self.ignored else self.values
        return ids.flatten() if ids.numel() <= 64 else torch.stack(torch.aminmax(ids))

    def judge(self, values: list[int]) -> None:
        low, high = min(values), max(values)
        if low < 0 or high >= self.limit:
            wrong = low if low < 0 else high
            raise UsageError(f"`{self.name}` holds the id {wrong}, but `{self.limit_name}` is {self.limit}.")


class Padding(NamedTuple):
    """What an attention mask says."""

    mask: Tensor | None = None  # (batch, keys), True at tokens. None if there is no padding.
    lengths: list[int] | None = None  # How many tokens each row has among the new places, if that can be read.
    gaps: bool = False  # Whether padding may stand before a token, and not just on the right.
    holes: bool = False  # Whether it may stand between two tokens.


class MaskValues(NamedTuple):
    """An attention mask whose last `new` places are this call's."""

    name: str
    values: Any  # None if there is no mask
    new: int
    shape: tuple[int, int] | None = None  # that it must have

    def measure(self) -> Tensor:
        if self.shape is not None and self.values.shape != self.shape:
            raise UsageError(
                f"`{self.name}` must have the shape {self.shape}, an entry for each token, cached ones included; "
                f"got {tuple(self.values.shape)}."
            )
        mask = self.values.bool()
        resumes = (mask[:, 1:] > mask[:, :-1]).sum(1)
        flags = ((self.values != mask).any(), resumes.any(), (resumes + mask[:, 0] > 1).any(), mask.all())
        return torch.cat((torch.stack(flags), mask[:, -self.new :].sum(1)))

    def judge(self, values: list[int]) -> Padding:
        invalid, gaps, holes, full, *lengths = values
        if invalid:
            low, high = self.values.min().item(), self.values.max().item()
            raise UsageError(f"`{self.name}` must be 1 at tokens and 0 at padding, got values from {low} to {high}.")
        return Padding() if full else Padding(self.values.bool(), lengths, bool(gaps), bool(holes))


class CacheRoom(NamedTuple):
    """A static cache, whose count of tokens lies on the device, with the width of the mask that came with it."""

    mask_name: str
    values: Tensor
    new: int
    capacity: int
    mask_width: int

    def measure(self) -> Tensor:
        return self.values.view(1)

    def judge(self, values: list[int]) -> None:
        total = values[0] + self.new
        if total > self.capacity:
            raise UsageError(f"The static cache's `max_cache_len` is {self.capacity}, but the call needs {total}.")
        if self.mask_width < total:
            raise UsageError(f"`{self.mask_name}` has {self.mask_width} entries for {total} tokens, cached included.")


def inspect_inputs(*inputs: Ids | MaskValues | CacheRoom) -> Padding:
    """Checks the values of all the inputs with one wait for the device. If the first is a mask, says what it does."""
    given: list[Any] = [item for item in inputs if item.values is not None]
    if not given:
        return Padding()
    if not can_read(given[0].values):
        return Padding(given[0].values.bool(), None, True, True) if isinstance(given[0], MaskValues) else Padding()
    measures = [item.measure() for item in given]
    flat = [measure.to(given[0].values.device) for measure in measures]
    values = iter((flat[0] if len(flat) == 1 else torch.cat(flat)).tolist())
    said = [item.judge(list(islice(values, len(measure)))) for item, measure in zip(given, measures, strict=True)]
    return said[0] or Padding()


def check_grid(name: str, tensor: Tensor, *features: int) -> None:
    """Requires the shape (batch, length, *features), and that it is not empty."""
    if tensor.dim() != 2 + len(features) or tensor.shape[2:] != features or 0 in tensor.shape:
        wanted = ", ".join(map(str, ("batch", "length", *features)))
        raise UsageError(f"`{name}` must have the shape ({wanted}) and not be empty, got {tuple(tensor.shape)}.")


def check_filled(config: UniversalTransformerConfig, ids: Tensor | None, mask: Tensor | None) -> None:
    """A solver would answer a puzzle that lacks a cell, and be sure of it."""
    if ids is not None and ids.dim() == 2 and can_read(ids) and hasattr(config.part("position_embedding"), "cells"):
        cells, lengths = math.prod(config.grid_shape), [ids.shape[1]] if mask is None else mask.sum(-1).tolist()
        if wrong := [length for length in lengths if length != cells]:
            raise UsageError(f"A puzzle has {wrong[0]} cells, but `grid_shape` {list(config.grid_shape)} has {cells}.")


def check_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise UsageError(f"`{name}` must have the shape {shape}, got {tuple(tensor.shape)}.")


def check_positions(name: str, positions: Tensor, batch: int, length: int) -> Tensor:
    if (kind := getattr(positions, "dtype", type(positions))) not in (torch.int64, torch.int32):
        raise UsageError(f"`{name}` must be a tensor of integers, got {kind}.")
    if positions.shape != (1, length):
        check_shape(name, positions, batch, length)
    return positions


def check_initial_step(config: UniversalTransformerConfig, earlier: Tensor, batch: int) -> None:
    check_shape("initial_step", earlier, batch)
    inspect_inputs(Ids("initial_step", earlier, "MAX_STEPS", MAX_STEPS))
    if config.num_blocks > 1 and can_read(earlier) and (earlier % config.num_blocks).any():
        raise UsageError(
            f"A pass begins with the first block, so a row can go on only after a multiple of `num_blocks` "
            f"({config.num_blocks}) steps. `initial_step` holds {earlier[earlier % config.num_blocks > 0][0]}."
        )


def check_call_threshold(config: UniversalTransformerConfig, threshold: float | Tensor) -> None:
    if not isinstance(threshold, Tensor) or can_read(threshold):
        check_field("halting_threshold", threshold.tolist() if isinstance(threshold, Tensor) else threshold)
    if not (config.learns_to_halt or torch.compiler.is_compiling()):
        warnings.warn(f"`halting_threshold` has no effect with `halting={config.halting!r}`.", stacklevel=2)


def check_keywords(kwargs: dict[str, Any], position_ids: Tensor | None) -> dict[str, Any]:
    """Those that go to every stack. Refuses one that would be dropped to any effect."""
    for name, value in kwargs.items():
        known = name in (*_FOR_EACH_STACK, *_FOR_LAST_STACK, *_WITHOUT_EFFECT)
        if not (value is None or known or (name in _BOUNDARIES and position_ids is not None)):
            advice = " It tells documents apart by `position_ids`." if name in _BOUNDARIES else ""
            raise TypeError(f"The Universal Transformer takes no argument `{name}`.{advice}")
    return {name: kwargs[name] for name in _FOR_EACH_STACK if name in kwargs}
