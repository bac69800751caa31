# Part of transformers-ut (Apache-2.0). This file is saved with every checkpoint.
"""Turns bad input into an error that names the cause, before any work is done."""

from typing import Any

import torch
from torch import Tensor

IGNORED = -100  # The label that Transformers leaves out of a loss.
# Trainer, tokenizers and pipelines send these to every model.
_WITHOUT_EFFECT = ("num_items_in_batch", "token_type_ids", "special_tokens_mask", "offset_mapping", "length")


def can_read(tensor: Tensor) -> bool:
    """Whether a tensor's values can be looked at, as they cannot while a graph is being captured."""
    return not (torch.compiler.is_compiling() or tensor.is_meta)


def check_ids(name: str, ids: Tensor, limit_name: str, limit: int, ignored: bool = False) -> None:
    if ids.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"`{name}` must hold integer ids, got {ids.dtype}.")
    if can_read(ids) and ids.numel():
        low, high = map(int, torch.aminmax(ids.masked_fill(ids == IGNORED, 0) if ignored else ids))
        if low < 0 or high >= limit:
            raise ValueError(f"`{name}` holds the id {low if low < 0 else high}, but `{limit_name}` is {limit}.")


def check_grid(name: str, tensor: Tensor, *features: int) -> None:
    """Requires the shape (batch, length, *features), and that it is not empty."""
    if tensor.dim() != 2 + len(features) or tensor.shape[2:] != features or 0 in tensor.shape:
        wanted = ", ".join(map(str, ("batch", "length", *features)))
        raise ValueError(f"`{name}` must have the shape ({wanted}) and not be empty, got {tuple(tensor.shape)}.")


def check_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"`{name}` must have the shape {shape}, got {tuple(tensor.shape)}.")


def real_tokens(name: str, mask: Tensor | None, batch: int, length: int) -> Tensor | None:
    """An attention mask as booleans, or None if it hides nothing."""
    if mask is None:
        return None
    if mask.shape != (batch, length):
        raise ValueError(
            f"`{name}` must have the shape {(batch, length)}, an entry for each token, cached ones included; "
            f"got {tuple(mask.shape)}."
        )
    if can_read(mask):
        low, high = (value.item() for value in torch.aminmax(mask))
        if low not in (0, 1) or high not in (0, 1):
            raise ValueError(f"`{name}` must be 1 at tokens and 0 at padding, got values from {low} to {high}.")
        if low == 1:
            return None
    return mask.bool()


def supported(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The output switches among a call's further keywords. One that would be dropped to any effect is refused."""
    switches = {}
    for name, value in kwargs.items():
        if name in ("output_attentions", "output_hidden_states"):
            switches[name] = value
        elif value is not None and name not in _WITHOUT_EFFECT:
            raise TypeError(f"The Universal Transformer takes no argument `{name}`.")
    return switches
