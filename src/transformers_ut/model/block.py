"""The layers during one pass, with what they remember of halted and cached tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..integrations.compat import is_exporting
from .cache import LayerCache
from .layer import Store
from .scene import Scene
from .tokens import Dense, Tokens, lay_out
from .trace import Trace


class Block:
    """Runs layers on the running tokens. Halted ones stay in the layers' stores, for the others to attend to."""

    def __init__(self, layers: Sequence[Any], caches: Sequence[LayerCache], scene: Scene, trace: Trace) -> None:
        self.layers, self.caches, self.scene, self.trace = layers, caches, scene, trace
        self.held: list[tuple[Tensor, ...]] = [() for _ in layers]
        self.sources = [self._source(number) for number in range(len(layers))]

    def __call__(self, state: Tensor, tokens: Tokens, step: int) -> Tensor:
        view = self.scene.view(tokens, state)
        for number, layer in enumerate(self.layers):
            if step > 1 and self._branches(tokens):
                state = self._unless_all_halted(number, state, tokens, step)
                continue
            keep = partial(self.caches[number].steps.write, step) if self.caches else None
            state, self.held[number], *weights = layer(
                state, view, Store(self.held[number], self.sources[number], keep)
            )
            self.trace.layer_ran(state, tokens, *weights)
        return state

    def freeze(self, state: Tensor, tokens: Tokens) -> None:
        """Projects the keys and values that these tokens show from now on."""
        if not self.scene.self_attention:
            return
        turns = self.scene.turns_of(tokens)
        for number, layer in enumerate(self.layers):

            def frozen(state: Tensor, shown: Tensor, layer: Any = layer) -> tuple[Tensor, ...]:
                return (tokens.overwrite(shown, layer.keys_and_values(state, turns)),)

            shown, *others = self.held[number]
            (shown,) = _if_any(tokens, frozen, (state, shown), 1) if self._branches(tokens) else frozen(state, shown)
            self.held[number] = (shown, *others)

    def close(self, step: int) -> None:
        """Ends the pass after `step`. Later tokens may think longer, and find these frozen in the cache."""
        for cache, held in zip(self.caches, self.held, strict=False):
            cache.steps.close(step, [grid.transpose(1, 2) for grid in held], self.scene.places.length)

    def _source(self, number: int) -> tuple[Tensor, ...]:
        source, kept = self.scene.source, self.caches[number].source if self.caches else None
        if source is None:
            return ()
        if kept is not None and kept.is_initialized:
            return kept.keys, kept.values
        tokens = lay_out(source.states, source.places.real, source.places.padding.lengths)
        keys, values = self.layers[number].cross_attn.keys_and_values(source.states, tokens)
        return (keys, values) if kept is None else kept.keep(keys, values, source.copies)

    def _branches(self, tokens: Tokens) -> bool:
        """Whether a compiled decoder skips the work that no token needs. On a GPU that would split its CUDA graph."""
        return (
            isinstance(tokens, Dense)
            and tokens.may_be_empty
            and isinstance(self.scene.places.past, Tensor)
            and self.scene.places.positions.is_cpu
            and not (torch.is_grad_enabled() or is_exporting() or self.trace.watches_layers)
        )

    def _unless_all_halted(self, number: int, state: Tensor, tokens: Tokens, step: int) -> Tensor:
        """A graph's branch must not write to its inputs, so the layer reads a copy, and the cache is written after."""
        view, slots = self.scene.view(tokens, state), self.caches[number].steps

        def run(state: Tensor, *held: Tensor) -> tuple[Tensor, ...]:
            store = Store(held, self.sources[number], partial(slots.with_new, step))
            state, held, _, _ = self.layers[number](state, view, store)
            return state, *held

        state, *held = _if_any(tokens, run, (state, *self.held[number]), 0)
        self.held[number] = tuple(held)
        for channel, grid in enumerate(held):
            slots.write(step, channel, grid.transpose(1, 2))
        return state


def _if_any(tokens: Any, work: Callable[..., Any], inputs: tuple[Tensor, ...], first: int) -> tuple[Tensor, ...]:
    """In a graph: `work(*inputs)` if there are any tokens, and else the inputs from `first` on."""

    def done(*inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.clone(memory_format=torch.contiguous_format) for result in work(*inputs))

    def skipped(*inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(given.clone(memory_format=torch.contiguous_format) for given in inputs[first:])

    return torch.cond(tokens.mask.any(), done, skipped, tuple(given.contiguous() for given in inputs))
