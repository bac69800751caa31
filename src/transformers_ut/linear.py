# Part of transformers-ut (Apache-2.0). This file is saved with every checkpoint.
"""Applies `nn.Linear` layers by the fastest route that gives their result.

torch sends float32 products to MKL, which leaves AMD's AVX-512 units half idle. The oneDNN kernel inside torch uses
them, but is a private op, so it stays in this file and the layers themselves stay stock modules.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Below these counts of multiplications, oneDNN's fixed cost per call outweighs its gain.
_MIN_WORK = 2**23
_MIN_WORK_PREPACKED = 2**20
# Above this many rows a product is no longer bound by reading the weight, so prepacking gains nothing.
_MAX_ROWS_PREPACKED = 256


def _onednn_dtypes() -> tuple[torch.dtype, ...]:
    """Decided by the kind of CPU, not by a timing, so that two runs round alike."""
    cpu = torch.cpu.get_capabilities()
    present = all(hasattr(torch.ops.mkldnn, op) for op in ("_linear_pointwise", "_reorder_linear_weight"))
    if not (torch.backends.mkldnn.is_available() and present and cpu.get("avx512_f") and "AMD" in cpu["cpu_name"]):
        return ()
    return (torch.float32, torch.bfloat16) if cpu.get("avx512_bf16") else (torch.float32,)


_ONEDNN_DTYPES = _onednn_dtypes()


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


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


def _is_plain(layer: nn.Module) -> bool:
    """Whether calling the layer is exactly `F.linear`: no adapter, hook, offloading, sharding or quantisation."""
    hooks = nn.modules.module
    return (
        type(layer) is nn.Linear
        and type(layer.weight) is nn.Parameter
        and "forward" not in layer.__dict__
        and not (layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)
        and not (hooks._global_forward_hooks or hooks._global_forward_pre_hooks or hooks._global_backward_hooks)
    )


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
        return _OneDnnLinear.apply(x, layer.weight, layer.bias)
    return layer(x)


class _Fused:
    """Layers that read the same input, as one matrix, which is laid out for oneDNN once that pays."""

    def __init__(self, x: Tensor, layers: tuple[Any, ...]) -> None:
        self.weight, self.bias = layers[0].weight, layers[0].bias
        if len(layers) > 1:
            self.weight = torch.cat([layer.weight for layer in layers])
            self.bias = None if self.bias is None else torch.cat([layer.bias for layer in layers])
        self.min_rows = _MIN_WORK_PREPACKED / self.weight.numel() if _suits_onednn(x, self.weight) else float("inf")
        self.prepacked: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        if rows < self.min_rows:
            return F.linear(x, self.weight, self.bias)
        if self.prepacked is None:
            if rows > _MAX_ROWS_PREPACKED:
                return _onednn(x, self.weight, self.bias)
            self.prepacked = torch.ops.mkldnn._reorder_linear_weight(self.weight, 32)
        return _onednn(x, self.prepacked, self.bias)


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


def project(x: Tensor, *layers: nn.Module) -> Tensor:
    """The outputs of the layers for the packed matrix `x`, side by side."""
    if torch.compiler.is_compiling():
        outputs = [layer(x) for layer in layers]
    else:
        kept = _fused.get()
        if kept is not None and not torch.is_grad_enabled():
            if layers not in kept:
                kept[layers] = _Fused(x, layers) if all(map(_is_plain, layers)) and _is_eager(x) else None
            if (fused := kept[layers]) is not None:
                return fused(x)
        outputs = [_apply(x, layer) for layer in layers]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
