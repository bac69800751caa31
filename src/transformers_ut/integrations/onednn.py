"""Faster matrix products on a CPU, for a model's stock `nn.Linear` layers. `cpu_kernels` is the one way in.

torch sends float32 products to MKL, which on AMD CPUs is slow for few rows and leaves AVX-512 units half idle. The
oneDNN kernel inside torch is neither, but is a private op.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..model.attention import SelfAttention
from .compat import cpu_capabilities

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
# A prepacked weight is a second copy. Larger models do without.
_MAX_PREPACKED_BYTES = 2**30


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


class _OneDnnProduct(torch.autograd.Function):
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


class _Products:
    """Chooses the kernel for each product. If the weights are `constant`, it prepacks those that are used often."""

    def __init__(self, constant: bool, size: int) -> None:
        self.constant, self.prepacks = constant, size <= _MAX_PREPACKED_BYTES
        self.dtypes = _ONEDNN_DTYPES if torch.backends.mkldnn.enabled else ()
        self.calls: Counter[nn.Module] = Counter()
        self.fused: dict[nn.Module, nn.Module] = {}
        self.prepacked: dict[nn.Module, Tensor] = {}

    def __call__(self, layer: Any, x: Tensor) -> Tensor:
        weight, bias = layer._parameters.values()
        rows, size = x.shape[0], weight.numel()
        decoding = self.constant and not torch.is_grad_enabled()
        pays = size >= _LARGE_WEIGHT or rows * size >= _MIN_WORK_PREPACKED if decoding else rows * size >= _MIN_WORK
        if not pays or x.dtype != weight.dtype or x.dtype not in self.dtypes or torch.is_autocast_enabled("cpu"):
            return F.linear(x, weight, bias)
        if not decoding:  # In bfloat16, F.linear is oneDNN already.
            return _in_few_shapes(_OneDnnProduct.apply if x.dtype == torch.float32 else F.linear, x, weight, bias)
        if self.prepacks and layer not in self.prepacked and rows <= _MAX_ROWS_PREPACKED:
            self.calls[layer] += 1 if rows == 1 else 8
            if self.calls[layer] > _CALLS_TO_REPAY:
                self.prepacked[layer] = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
        return _in_few_shapes(_onednn, x, self.prepacked.get(layer, weight), bias)


_products: ContextVar[_Products | None] = ContextVar("products", default=None)


class _OneDnnLinear(nn.Linear):
    """What a layer without hooks is inside `cpu_kernels`. To other threads it is the stock one."""

    def __call__(self, x: Tensor) -> Tensor:  # Not `forward`: in decoding, the way there takes as long as the product.
        products = None if torch.compiler.is_compiling() else _products.get()
        if products is None:
            return super().__call__(x)
        return products(self, x) if x.dim() == 2 else products(self, x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)


class _FusedSelfAttention(SelfAttention):
    """Makes queries, keys and values in one product, while the weights are constant."""

    def forward(self, x: Tensor, running: Any, neighbours: Any, slot: Any) -> tuple[Tensor, Tensor | None]:
        products = None if torch.compiler.is_compiling() else _products.get()
        if products is None or not products.constant or running.rotary is not None or torch.is_grad_enabled():
            return super().forward(x, running, neighbours, slot)
        if (fused := products.fused.get(self)) is None:
            fused = products.fused[self] = nn.Module()
            for name in ("weight", "bias"):
                parts = [getattr(layer, name) for layer in (self.q_proj, self.k_proj, self.v_proj)]
                fused.register_parameter(name, None if parts[0] is None else nn.Parameter(torch.cat(parts), False))
        heads = products(fused, x).view(x.shape[0], self.heads + 2 * self.key_heads, self.head_size)
        query, key_values = heads.split_with_sizes((self.heads, 2 * self.key_heads), dim=1)
        keys, values = neighbours.update(key_values).chunk(2, dim=1)
        return self.attend(query, keys, values, running.self_mask, running, slot)


class _OneRowLinear(nn.Linear):
    """Writes out the product of a single token. The compiler then fuses it, as it cannot a call to MKL."""

    def forward(self, x: Tensor) -> Tensor:
        one_row = torch.compiler.is_compiling() and x.dim() == 2 and x.shape[0] == 1 and x.dtype == torch.float32
        if not one_row or torch.is_autocast_enabled("cpu"):
            return F.linear(x, self.weight, self.bias)
        product = (x[:, None] * self.weight).sum(-1)
        return product if self.bias is None else product + self.bias


def is_hooked(module: nn.Module) -> bool:
    """Whether a call runs more than the class's `forward`, as it does under hooks, offloading and sharding."""
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    everywhere = vars(nn.modules.module)
    return "forward" in vars(module) or any(vars(module)[name] or everywhere[f"_global{name}"] for name in hooks)


@contextmanager
def _with_kernels(model: nn.Module, kind: type[nn.Linear], constant: bool) -> Iterator[None]:
    """The layers' class changes only for the block, since quantisers take nothing but `nn.Linear` itself."""
    modules: list[Any] = list(model.modules())
    layers = [m for m in modules if type(m) is nn.Linear and type(m.weight) is nn.Parameter and m.weight.is_cpu]
    layers = [layer for layer in layers if not is_hooked(layer) and list(layer._parameters) == ["weight", "bias"]]
    # Checkpointing runs layers again after the block has ended, and must then get the same kernel.
    if not constant and any(getattr(m, "gradient_checkpointing", 0) or hasattr(m, "checkpoint_fn") for m in modules):
        layers = []
    products = _Products(constant, sum(layer.weight.nbytes for layer in layers))
    kinds: dict[nn.Module, tuple[type, type]] = dict.fromkeys(layers, (nn.Linear, kind))
    if constant and products.prepacks:
        for each in modules:
            plain = type(each) is SelfAttention and each.q_norm is None and not each.config.qk_bias
            if plain and all(layer in kinds for layer in (each.q_proj, each.k_proj, each.v_proj)):
                kinds[each] = SelfAttention, _FusedSelfAttention
    token = _products.set(products)
    try:
        for module, (_, fast) in kinds.items():
            module.__class__ = fast
        yield
    finally:
        for module, (stock, _) in kinds.items():
            module.__class__ = stock
        _products.reset(token)


def cpu_kernels(model: nn.Module, constant_weights: bool = False) -> AbstractContextManager[Any]:
    """Inside this block, the model's linear layers take the fastest route that gives their result.

    Prepacked weights end with it: fused optimizers and writes to `.data` change a weight without leaving a trace.
    """
    if torch.compiler.is_compiling() or _products.get() is not None:
        return nullcontext()
    if constant_weights and (model._compiled_call_impl or hasattr(model.forward, "_torchdynamo_orig_callable")):
        return _with_kernels(model, _OneRowLinear, True)
    pays = constant_weights or (_ONEDNN_DTYPES and math.isfinite(_MIN_WORK))
    if not pays or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return nullcontext()
    return _with_kernels(model, _OneDnnLinear, constant_weights)
