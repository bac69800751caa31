"""Chooses a pass's attention function, and registers the form of SDPA that suits a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..model.attention import eager_attention
from ..model.validation import is_exporting

_CPU_SDPA = "universal_transformer_cpu_sdpa"


def attention_function(implementation: str, on_cpu: bool, needs_weights: bool) -> Callable[..., Any]:
    if implementation == "sdpa" and (needs_weights or on_cpu):
        implementation = "eager" if needs_weights else _CPU_SDPA
    return ALL_ATTENTION_FUNCTIONS.get_interface(implementation, eager_attention)


def cpu_sdpa(
    module: Any, query: Tensor, keys: Tensor, values: Tensor, bias: Any, **settings: Any
) -> tuple[Tensor, None]:
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    if bias is not None and bias.requires_grad:  # SDPA would fall back on a slower way to write out the same.
        return eager_attention(module, query, keys, values, bias, **settings)[0], None
    if query.requires_grad and query.dtype == torch.bfloat16:  # Its backward pass is several times as slow in that.
        with torch.autocast("cpu", enabled=False):
            wide = query.float(), keys.float(), values.float(), None if bias is None else bias.float()
            return sdpa(module, *wide, **settings)[0].to(query.dtype), None
    decodes = torch.compiler.is_compiling() and not (is_exporting() or torch.is_grad_enabled() or settings["dropout"])
    if decodes and query.shape[0] == 1 and query.shape[2] == 1 and query.dtype == torch.float32:
        return _one_query_attention(query * settings["scaling"], keys, values, bias), None
    return sdpa(module, query, keys, values, bias, **settings)


def _one_query_attention(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """SDPA written out for a scaled query of (1, heads, 1, head size), so that the compiler can fuse it."""
    grouped = (keys.shape[1], -1)
    scores = (query.unflatten(1, grouped) * keys[:, :, None]).sum(-1).flatten(1, 2)
    weights = (scores if bias is None else scores + bias[:, :, 0]).softmax(-1)
    return (weights.unflatten(1, grouped)[..., None] * values[:, :, None]).sum(-2).flatten(1, 2)[:, None]


AttentionInterface.register(_CPU_SDPA, cpu_sdpa)
