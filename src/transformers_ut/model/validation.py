"""Turns bad input into an error that names the cause, before any work is done."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..configuration_universal_transformer import UniversalTransformerConfig
from ..errors import UsageError

IGNORED = -100  # The label that Transformers leaves out of a loss.
# Trainer, tokenizers, pipelines and decoding loops send these to every model.
_WITHOUT_EFFECT = ("num_items_in_batch", "special_tokens_mask", "offset_mapping", "length", "cache_position")
# Collators that pack documents send these beside `position_ids`, which say the same.
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")

# These shape the modules. All other fields are read at each call, so a change takes effect.
_ARCHITECTURE = """
    hidden_size intermediate_size num_attention_heads num_key_value_heads head_size hidden_act transition self_attention
    qk_norm qk_bias norm_position norm_type norm_eps use_bias scale_embedding embedding_size type_vocab_size pooling
    keep_pooler layers_per_step num_prelude_layers num_coda_layers input_injection norm_between_steps norm_before_coda
    halting halting_bias position_embedding step_embedding sinusoid_base is_encoder_decoder is_decoder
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
        self.built = {name: getattr(config, name) for name in _ARCHITECTURE.split()} | config.part_settings()
        self.checked = dict(config.__dict__)

    def check(self, config: UniversalTransformerConfig) -> None:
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

    def measure(self) -> list[Tensor]:
        if self.values.dtype not in (torch.int64, torch.int32):
            raise UsageError(f"`{self.name}` must hold integer ids, got {self.values.dtype}.")
        ids = self.values.masked_fill(self.values == IGNORED, 0) if self.ignored else self.values
        return [ids.flatten()] if ids.numel() <= 64 else [torch.stack(torch.aminmax(ids))]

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
    values: Tensor
    new: int

    def measure(self) -> list[Tensor]:
        mask = self.values.bool()
        resumes = (mask[:, 1:] > mask[:, :-1]).sum(1)
        flags = ((self.values != mask).any(), resumes.any(), (resumes + mask[:, 0] > 1).any(), mask.all())
        return [torch.stack(flags), mask[:, -self.new :].sum(1)]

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

    def measure(self) -> list[Tensor]:
        return [self.values.view(1)]

    def judge(self, values: list[int]) -> None:
        total = values[0] + self.new
        if total > self.capacity:
            raise UsageError(f"The static cache's `max_cache_len` is {self.capacity}, but the call needs {total}.")
        if self.mask_width < total:
            raise UsageError(f"`{self.mask_name}` has {self.mask_width} entries for {total} tokens, cached included.")


def inspect_inputs(*inputs: Ids | MaskValues | CacheRoom | None) -> list[Padding]:
    """Checks the values of all the inputs with one wait for the device, and returns what each mask says."""
    given = [item for item in inputs if item is not None]
    if given and not can_read(given[0].values):
        unread = [item if isinstance(item, MaskValues) else None for item in inputs]
        return [Padding() if mask is None else Padding(mask.values.bool(), None, True, True) for mask in unread]
    measures = [[] if item is None else item.measure() for item in inputs]
    flat = [measure.to(given[0].values.device) for group in measures for measure in group]
    values = (flat[0] if len(flat) == 1 else torch.cat(flat)).tolist() if flat else []
    results, start = [], 0
    for item, group in zip(inputs, measures, strict=True):
        end = start + sum(measure.shape[0] for measure in group)
        results.append((None if item is None else item.judge(values[start:end])) or Padding())
        start = end
    return results


def check_grid(name: str, tensor: Tensor, *features: int) -> None:
    """Requires the shape (batch, length, *features), and that it is not empty."""
    if tensor.dim() != 2 + len(features) or tensor.shape[2:] != features or 0 in tensor.shape:
        wanted = ", ".join(map(str, ("batch", "length", *features)))
        raise UsageError(f"`{name}` must have the shape ({wanted}) and not be empty, got {tuple(tensor.shape)}.")


def check_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise UsageError(f"`{name}` must have the shape {shape}, got {tuple(tensor.shape)}.")


def check_positions(name: str, positions: Tensor, batch: int, length: int) -> Tensor:
    if (kind := getattr(positions, "dtype", type(positions))) not in (torch.int64, torch.int32):
        raise UsageError(f"`{name}` must be a tensor of integers, got {kind}.")
    if positions.shape != (1, length):
        check_shape(name, positions, batch, length)
    return positions


def mask_of(name: str, mask: Tensor | None, batch: int, past: int, length: int) -> MaskValues | None:
    if mask is None:
        return None
    if mask.shape != (batch, past + length):
        raise UsageError(
            f"`{name}` must have the shape {(batch, past + length)}, an entry for each token, cached ones included; "
            f"got {tuple(mask.shape)}."
        )
    return MaskValues(name, mask, length)


def refuse_unknown(kwargs: dict[str, Any], position_ids: Tensor | None) -> None:
    """Refuses a further keyword that would be dropped to any effect."""
    for name, value in kwargs.items():
        if value is None or name in _WITHOUT_EFFECT or (name in _BOUNDARIES and position_ids is not None):
            continue
        advice = " It tells documents apart by `position_ids`." if name in _BOUNDARIES else ""
        raise TypeError(f"The Universal Transformer takes no argument `{name}`.{advice}")
