"""Turns bad input into an error that names the cause, before any work is done."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

IGNORED = -100  # The label that Transformers leaves out of a loss.
# Trainer, tokenizers and pipelines send these to every model.
_WITHOUT_EFFECT = ("num_items_in_batch", "special_tokens_mask", "offset_mapping", "length")
# Collators that pack documents send these beside `position_ids`, which say the same.
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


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
            raise ValueError(f"`{self.name}` must hold integer ids, got {self.values.dtype}.")
        ids = self.values.masked_fill(self.values == IGNORED, 0) if self.ignored else self.values
        return [ids.flatten()] if ids.numel() <= 64 else [torch.stack(torch.aminmax(ids))]

    def judge(self, values: list[int]) -> None:
        low, high = min(values), max(values)
        if low < 0 or high >= self.limit:
            wrong = low if low < 0 else high
            raise ValueError(f"`{self.name}` holds the id {wrong}, but `{self.limit_name}` is {self.limit}.")


class Padding(NamedTuple):
    """What an attention mask says."""

    real: Tensor | None = None  # (batch, keys), True at tokens. None if there is no padding.
    lengths: list[int] | None = None  # How many tokens each row has among the new places, if that can be read.
    gaps: bool = False  # Whether padding may stand before a token, and not just on the right.


class Mask(NamedTuple):
    """An attention mask whose last `new` places are this call's."""

    name: str
    values: Tensor
    new: int

    def measure(self) -> list[Tensor]:
        real = self.values.bool()
        flags = ((self.values != real).any(), (real[:, 1:] > real[:, :-1]).any(), real.all())
        return [torch.stack(flags), real[:, -self.new :].sum(1)]

    def judge(self, values: list[int]) -> Padding:
        invalid, gaps, full, *lengths = values
        if invalid:
            low, high = self.values.min().item(), self.values.max().item()
            raise ValueError(f"`{self.name}` must be 1 at tokens and 0 at padding, got values from {low} to {high}.")
        return Padding() if full else Padding(self.values.bool(), lengths, bool(gaps))


class Room(NamedTuple):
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
            raise ValueError(f"The static cache's `max_cache_len` is {self.capacity}, but the call needs {total}.")
        if self.mask_width < total:
            raise ValueError(f"`{self.mask_name}` has {self.mask_width} entries for {total} tokens, cached included.")


def inspect_inputs(*inputs: Ids | Mask | Room | None) -> list[Padding]:
    """Checks the values of all the inputs with one wait for the device, and returns what each mask says."""
    given = [item for item in inputs if item is not None]
    if given and not can_read(given[0].values):
        unread = [item if isinstance(item, Mask) else None for item in inputs]
        return [Padding() if mask is None else Padding(mask.values.bool(), None, True) for mask in unread]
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
        raise ValueError(f"`{name}` must have the shape ({wanted}) and not be empty, got {tuple(tensor.shape)}.")


def check_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"`{name}` must have the shape {shape}, got {tuple(tensor.shape)}.")


def check_positions(name: str, positions: Tensor, batch: int, length: int) -> Tensor:
    if (kind := getattr(positions, "dtype", type(positions))) not in (torch.int64, torch.int32):
        raise ValueError(f"`{name}` must be a tensor of integers, got {kind}.")
    if positions.shape != (1, length):
        check_shape(name, positions, batch, length)
    return positions


def mask_of(name: str, mask: Tensor | None, batch: int, past: int, length: int) -> Mask | None:
    if mask is None:
        return None
    if mask.shape != (batch, past + length):
        raise ValueError(
            f"`{name}` must have the shape {(batch, past + length)}, an entry for each token, cached ones included; "
            f"got {tuple(mask.shape)}."
        )
    return Mask(name, mask, length)


def refuse_unknown(kwargs: dict[str, Any], position_ids: Tensor | None) -> None:
    """Refuses a further keyword that would be dropped to any effect."""
    for name, value in kwargs.items():
        if value is None or name in _WITHOUT_EFFECT or (name in _BOUNDARIES and position_ids is not None):
            continue
        advice = " It tells documents apart by `position_ids`." if name in _BOUNDARIES else ""
        raise TypeError(f"The Universal Transformer takes no argument `{name}`.{advice}")
