"""The loop inside a compiled or exported graph, where `torch.while_loop` ends it with the last token.

What such a loop carries from step to step must keep its shapes. There are three forms of the step that see to that.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_map

from ..model.masks import running_tokens
from ..model.packing import Dense, Gathered
from ..model.parts.halting import Verdict
from ..model.validation import is_exporting

HAS_LOOPS = torch.__version__ >= "2.13"  # Before that, a loop's body could not write to the cache.

Carried = dict[str, Any]  # "runs" says which tokens do, and "loop" holds fields of the `LoopState`.
_PER_TOKEN = ("state", "memory", "injection_memory", "output")
_FIELDS = ("number", "key_values", "coda_key_values", *_PER_TOKEN)


def _can_loop(recurrence: Any, loop: Any, context: Any) -> bool:
    """Else the graph holds every step up to the cap, as a backward pass and a CUDA graph need."""
    plain = recurrence.loops_in_graphs and context.recorder.is_idle and context.initial_step is None
    if recurrence.training or not (HAS_LOOPS and plain and context.cap > 1):
        return False
    fits = is_exporting() or (loop.state.is_cpu and not torch.is_grad_enabled())
    if len(context.blocks) > 1:
        if _is_fixed(recurrence) and context.cap <= len(context.blocks):  # There is nothing to repeat or to skip.
            return False
        fits = fits and (is_exporting() or not context.is_cached)  # A block's first write would make its buffers.
    return fits and all(hasattr(cache, "carried") for cache in _caches(context))


def _is_fixed(recurrence: Any) -> bool:
    return recurrence.is_built_in and not (recurrence.halting.adaptive or recurrence.halting.sets_depth)


def _given(record: Any, *names: str) -> Carried:
    return {name: getattr(record, name) for name in names if getattr(record, name) is not None}


def _with_sizes_of_inputs(loop: Any) -> Any:
    """Export cannot relate a size that it kept as a number outside the loop to the tensors inside."""
    running, metadata = loop.running, loop.running.metadata
    tokens = Dense(loop.inputs.shape[0], loop.inputs.shape[1], running.tokens.mask)
    past = metadata.past if isinstance(metadata.past, Tensor) else metadata.positions.shape[1] - tokens.length
    own, cross = (mask and mask._replace(grid=tokens.compact()[0]) for mask in (running.self_mask, running.cross_mask))
    metadata = metadata._replace(length=tokens.length, past=past)
    return loop._replace(running=running._replace(tokens=tokens, metadata=metadata, self_mask=own, cross_mask=cross))


class Masked:
    """Tokens halt one by one, and every step computes them all. A compiler needs such fixed shapes."""

    def __init__(self, recurrence: Any, first: Any) -> None:
        self.recurrence, self.first = recurrence, first

    def resume(self, carried: Carried, context: Any) -> Any:
        loop = self.first._replace(**carried["loop"])
        return _with_sizes_of_inputs(loop) if is_exporting() else loop

    def start(self) -> Carried:
        return {"runs": self.first.running.tokens.padding_mask(self.first.state.device).flatten(), "loop": {}}

    def step(self, carried: Carried, context: Any) -> Carried:
        loop = self.resume(carried, context)
        tokens = Dense(loop.running.tokens.batch, loop.running.tokens.length, carried["runs"])
        loop = self.recurrence.step(loop._replace(running=loop.running._replace(tokens=tokens)), context)
        return {"runs": loop.running.tokens.mask, "loop": _given(loop, *_FIELDS, "halted")}

    def finish(self, carried: Carried, context: Any) -> Any:
        return self.first._replace(running=None, **carried["loop"])


class Skipping(Masked):
    """Each step gathers the running tokens, so that halted ones and padding skip the dense layers."""

    def step(self, carried: Carried, context: Any) -> Carried:
        index, loop = carried["runs"].nonzero().flatten(), self.resume(carried, context)
        torch._check(index.shape[0] > 0)
        rows = tree_map(lambda x: x.index_select(0, index), _given(loop, *_PER_TOKEN))
        tokens = Gathered(loop.running.tokens.batch, loop.running.tokens.length, index=index)
        context = context._replace(metadata=loop.running.metadata)
        running = running_tokens(tokens, context, loop.running)
        loop = self.recurrence.step(loop._replace(running=running, **rows), context)

        def spread(x: Tensor) -> Tensor:
            return x.new_zeros(carried["runs"].shape[0], *x.shape[1:]).index_put((loop.running.tokens.index,), x)

        fields = _given(loop, *_FIELDS, "halted") | tree_map(spread, _given(loop, *_PER_TOKEN))
        return {"runs": spread(torch.ones_like(loop.running.tokens.index, dtype=torch.bool)), "loop": fields}


class Together(Masked):
    """All tokens stop at one step, as under fixed steps or when there is just one. They halt after the loop."""

    def start(self) -> Carried:
        return {"runs": self.first.state.new_ones((), dtype=torch.bool), "loop": {}}

    def step(self, carried: Carried, context: Any) -> Carried:
        loop, verdict = self.recurrence.advance(self.resume(carried, context), context)
        runs = loop.number < context.cap
        if verdict.halts is not False:
            runs = runs & ~torch.as_tensor(verdict.halts, device=runs.device).view(())
        return {"runs": runs, "loop": _given(loop, *_FIELDS), "verdict": _given(verdict, "cost", "steps")}

    def finish(self, carried: Carried, context: Any) -> Any:
        loop = self.first._replace(**carried["loop"])
        if self.recurrence.is_built_in and not self.recurrence.halting.adaptive:  # No later step needs keys.
            loop = loop._replace(number=context.cap)
        return self.recurrence.halt(loop.running.tokens, False, Verdict(True, **carried["verdict"]), loop, context)


def _caches(context: Any) -> list[Any]:
    return [cache for block in (*context.blocks, context.coda_in_loop) if block for cache in block.caches]


def _with_caches(context: Any, carried: list[Any]) -> Any:
    blocks, first = [], 0
    for block in (*context.blocks, context.coda_in_loop):
        caches = [cache.carrying(x) for cache, x in zip(block.caches if block else (), carried[first:], strict=False)]
        blocks.append(block and block._replace(caches=caches))
        first += len(caches)
    return context._replace(blocks=blocks[:-1], coda_in_loop=blocks[-1])


def _copied(carried: Carried) -> Carried:
    """What a loop carries must not share memory."""
    return tree_map(lambda x: x.clone(memory_format=torch.contiguous_format), carried)


def loop_in_graph(recurrence: Any, loop: Any, context: Any) -> Any:
    if not _can_loop(recurrence, loop, context):
        return recurrence.loop(loop, context)
    first, blocks = loop._replace(number=loop.state.new_zeros((), dtype=torch.int64)), len(context.blocks)
    together = _is_fixed(recurrence) or statically_known_true(loop.state.shape[0] == 1)
    form = (Together if together else Skipping if is_exporting() else Masked)(recurrence, first)

    def step(carried: Carried, block: int = 0) -> Carried:
        inner = _with_caches(context._replace(graph_block=block), carried["caches"])
        return _copied(form.step(carried, inner) | {"caches": [cache.carried for cache in _caches(inner)]})

    def turn(carried: Carried, block: int) -> Carried:
        """A graph cannot choose weights by a tensor. So each block has a loop, which runs once if a token is left."""

        def is_due(carried: Carried) -> Tensor:
            return carried["runs"].any() & (carried["loop"]["number"] % blocks == block)

        return torch.while_loop(is_due, lambda carried: (step(carried, block),), (carried,))[0]

    def in_turn(carried: Carried) -> Carried:
        for block in range(min(blocks, context.cap)):
            carried = turn(carried, block)
        return carried

    # The first step runs by itself, which gives every carried tensor its shape.
    start = form.start() | {"caches": [cache.carried for cache in _caches(context)]}
    carried = step(start)
    if is_exporting() and carried["loop"]["memory"].keys() == first.memory.keys():
        # If only the shapes are used, the graph drops that step, and a runtime holds the block's weights once.
        blank = tree_map(lambda x: torch.zeros(x.shape, dtype=x.dtype, device=x.device), carried)
        carried = _copied(blank | start | {"loop": blank["loop"] | _given(first, *_PER_TOKEN)})

    body = step if blocks == 1 else in_turn
    if context.cap <= blocks:
        carried = body(carried)
    else:
        [carried] = torch.while_loop(
            lambda carried: carried["runs"].any(), lambda carried: (body(carried),), (carried,)
        )
    for cache, values in zip(_caches(context), carried["caches"], strict=True):
        if values:
            cache.carried = values
    return form.finish(carried, context)
