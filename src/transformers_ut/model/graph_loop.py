"""The loop inside a compiled graph, where `torch.while_loop` ends it with the last token."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .cache import StaticStepCacheLayer
from .packing import Dense
from .validation import is_exporting

_WRITES_IN_LOOPS = torch.__version__ >= "2.13"  # Before that, a loop's body could not write to the cache.


def can_loop_in_graph(loop: Any, context: Any) -> bool:
    """Else the graph holds every step up to the cap, as a backward pass and a CUDA graph need."""
    if not (torch.compiler.is_compiling() and _WRITES_IN_LOOPS) or torch.is_grad_enabled() or is_exporting():
        return False
    static = all(isinstance(cache, StaticStepCacheLayer) for cache in context.block.caches)
    return loop.state.is_cpu and static and context.cap > 1 and context.recorder.is_idle


def loop_in_graph(step: Callable[[Any, Any], Any], loop: Any, context: Any) -> Any:
    """The first step runs by itself, which gives every tensor of the loop's state its shape."""
    first = step(loop._replace(number=loop.state.new_zeros((), dtype=torch.int64)), context)
    names = ["number", "state", "memory", "key_values", "coda_key_values", "halted"]
    names += [] if first.output is None else ["output"]

    def carried(loop: Any) -> tuple[Any, ...]:  # Copies, since what a loop carries must not share memory.
        tensors = (loop.running.mask, *(getattr(loop, name) for name in names))
        return tree_map(lambda tensor: tensor.clone(memory_format=torch.contiguous_format), tensors)

    def restored(mask: Tensor, *values: Any) -> Any:
        running = Dense(first.running.batch, first.running.length, mask)
        return first._replace(running=running, **dict(zip(names, values, strict=True)))

    last = torch.while_loop(
        lambda mask, *_: mask.any(), lambda *x: carried(step(restored(*x), context)), carried(first)
    )
    return restored(*last)._replace(running=None)
