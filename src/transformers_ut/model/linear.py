"""Applies `nn.Linear` layers by the fastest route that gives their result.

torch sends float32 products to MKL, which on AMD CPUs is slow for few rows and leaves AVX-512 units half idle. The
oneDNN kernel inside torch is neither, but is a private op, so it stays in this file and the layers stay stock modules.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..integrations.compat import cpu_capabilities, is_exporting

_AVX512 = cpu_capabilities().get("avx512_f")
# oneDNN has a fixed cost per call. With AVX-512 it pays from this many multiplications...
_MIN_WORK = 2**23 if _AVX512 else math.inf
# ...or, with a weight that may be prepacked, from this many.
_MIN_WORK_PREPACKED = 2**20 if _AVX512 else math.inf
# In decoding it always pays for a weight too large for a core's cache.
_LARGE_WEIGHT = 2**18
# Prepacking costs what it saves in about this many calls with one row, or an eighth as many with a few rows.
_CALLS_TO_REPAY = 48
# Above this many rows a product is no longer bound by reading the weight, so prepacking saves nothing.
_MAX_ROWS_PREPACKED = 256


def _onednn_dtypes() -> tuple[torch.dtype, ...]:
    """Decided by the kind of CPU, not by a timing, so that two runs round alike."""
    cpu = cpu_capabilities()
    present = all(hasattr(torch.ops.mkldnn, op) for op in ("_linear_pointwise", "_reorder_linear_weight"))
    if not (torch.backends.mkldnn.is_available() and present and cpu.get("avx2") and "AMD" in cpu["cpu_name"]):
        return ()
    return (torch.float32, torch.bfloat16) if cpu.get("avx512_bf16") else (torch.float32,)


_ONEDNN_DTYPES = _onednn_dtypes()


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _in_few_shapes(product: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN compiles and keeps code for each shape, and halting makes every row count. This rounds them up."""
    rows = x.shape[0]
    spare = 0 if rows <= 32 else -rows % max(16, 2 ** (rows.bit_length() - 4))
    if not spare:
        return product(x, weight, bias)
    return product(torch.cat((x, x.new_zeros(spare, x.shape[1]))), weight, bias)[:rows]


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    enabled = bool(torch.backends.mkldnn.enabled)
    return enabled and x.is_cpu and weight.is_cpu and x.dtype == weight.dtype and x.dtype in _ONEDNN_DTYPES


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        product = F.linear if torch.is_grad_enabled() else _onednn  # A second derivative needs a differentiable op.
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            product(grad, weight.t()) if for_x else None,
            product(grad.t(), x.t()) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def is_hooked(module: nn.Module) -> bool:
    """Whether a call runs more than the class's `forward`, as it does under hooks, offloading and sharding."""
    every = nn.modules.module
    return "forward" in module.__dict__ or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


def _is_plain(layer: nn.Module) -> bool:
    """Whether calling the layer is exactly `F.linear`: no adapter, quantisation or hook."""
    return type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and not is_hooked(layer)


def _is_eager(x: Tensor) -> bool:
    return not (
        (x.device.type != "meta" and torch.is_autocast_enabled(x.device.type))
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def _apply(x: Tensor, layer: Any) -> Tensor:
    large = _is_plain(layer) and x.dim() == 2 and x.shape[0] * layer.weight.numel() >= _MIN_WORK
    # In bfloat16, F.linear is oneDNN already.
    if large and x.dtype == torch.float32 and _suits_onednn(x, layer.weight) and _is_eager(x):
        return _in_few_shapes(_OneDnnLinear.apply, x, layer.weight, layer.bias)
    return layer(x)


class _Fused:
    """Layers that read the same input, as one matrix, which is laid out for oneDNN once that pays."""

    def __init__(self, x: Tensor, layers: tuple[Any, ...]) -> None:
        self.weight, self.bias = layers[0].weight, layers[0].bias
        if len(layers) > 1:
            self.weight = torch.cat([layer.weight for layer in layers])
            self.bias = None if self.bias is None else torch.cat([layer.bias for layer in layers])
        size = self.weight.numel()
        min_rows = 1 if size >= _LARGE_WEIGHT else _MIN_WORK_PREPACKED / size
        self.min_rows = min_rows if _suits_onednn(x, self.weight) else math.inf
        self.prepacked: Tensor | None = None
        self.calls = 0

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        if rows < self.min_rows:
            return F.linear(x, self.weight, self.bias)
        if self.prepacked is None and rows <= _MAX_ROWS_PREPACKED:
            self.calls += 1 if rows == 1 else 8
            if self.calls > _CALLS_TO_REPAY:
                self.prepacked = torch.ops.mkldnn._reorder_linear_weight(self.weight, 32)
        return _in_few_shapes(_onednn, x, self.weight if self.prepacked is None else self.prepacked, self.bias)


_fused: ContextVar[dict[tuple[nn.Module, ...], _Fused | None] | None] = ContextVar("fused", default=None)


@contextmanager
def constant_weights() -> Iterator[None]:
    """Lets `project` keep fused and prepacked copies of weights until the block ends.

    They cannot live longer: fused optimizers and writes to `.data` change a weight without leaving a trace.
    """
    token = _fused.set({})
    try:
        yield
    finally:
        _fused.reset(token)


def is_one_row_in_graph(x: Tensor) -> bool:
    """Whether to write a product out: the compiler then fuses it with its neighbours, as it cannot a call to MKL."""
    one_row = torch.compiler.is_compiling() and x.is_cpu and x.shape[0] == 1 and x.dtype == torch.float32
    return one_row and not (is_exporting() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))


def _in_graph(x: Tensor, layer: Any) -> Tensor:
    if not (is_one_row_in_graph(x) and _is_plain(layer)):
        return layer(x)
    product = (x[:, None] * layer.weight).sum(-1)
    return product if layer.bias is None else product + layer.bias


def project(x: Tensor, *layers: nn.Module) -> Tensor:
    """The outputs of the layers for the packed matrix `x`, side by side."""
    if torch.compiler.is_compiling():
        outputs = [_in_graph(x, layer) for layer in layers]
    else:
        kept = _fused.get()
        if kept is not None and not torch.is_grad_enabled():
            if layers not in kept:
                kept[layers] = _Fused(x, layers) if all(map(_is_plain, layers)) and _is_eager(x) else None
            if (fused := kept[layers]) is not None:
                return fused(x)
        outputs = [_apply(x, layer) for layer in layers]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
