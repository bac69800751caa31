# Part of transformers-ut (Apache-2.0). This file is saved with every checkpoint.
"""The tied block during one forward pass: its layers, with the masks, keys and cache they work on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .attention import KEYS_AND_VALUES, Queries
from .cache import SourceCacheLayer, StepCacheLayer
from .checks import can_read
from .coordinates import Signals
from .layer import Layer
from .packing import Packing


@dataclass(eq=False)
class Context:
    """All that one pass of a stack takes beside the embeddings, already checked."""

    steps: int
    threshold: float
    real: Tensor | None  # (batch, cached + length), True at tokens. None if there is no padding.
    offset: Tensor | None = None  # (batch, 1 or length), added to the positions
    source: Tensor | None = None  # The encoder's output
    source_real: Tensor | None = None
    slots: Sequence[StepCacheLayer] = ()
    source_slots: Sequence[SourceCacheLayer] = ()
    eager: bool = False
    output_attentions: bool = False
    output_hidden_states: bool = False

    @property
    def past(self) -> int:
        return self.slots[0].length if self.slots else 0


def _source_copies(context: Context) -> int:
    """How many consecutive rows have the same source, as they do under beams or several samples."""
    if context.source is None or not context.source_slots:
        return 1
    if context.source_slots[0].is_initialized:
        return context.source_slots[0].copies
    if torch.is_grad_enabled() or not can_read(context.source):
        return 1
    differs = (context.source[1:] != context.source[:-1]).flatten(1).any(1)
    if context.source_real is not None:
        differs |= (context.source_real[1:] != context.source_real[:-1]).any(1)
    return math.gcd(len(context.source), *(differs.nonzero()[:, 0] + 1).tolist())


class Block:
    """Runs the layers on the running tokens, and remembers what the halted ones still show to them."""

    def __init__(
        self, layers: Sequence[Layer], causal: bool, context: Context, signals: Signals, start: Tensor
    ) -> None:
        self.layers, self.causal, self.context, self.signals = layers, causal, context, signals
        self.held: list[list[Tensor | None]] = [[None] * (1 + layer.transition.channels) for layer in layers]
        self.copies = _source_copies(context)
        self.source_real = None if context.source_real is None else context.source_real[:: self.copies]
        self.sources = [self._source(number) for number in range(len(layers))]
        self.queries: Queries | None = None
        self.hidden_states = [start]
        self.attentions: list[Tensor] = []
        self.cross_attentions: list[Tensor] = []

    def __call__(self, state: Tensor, tokens: Packing, step: int) -> Tensor:
        if self.queries is None or self.queries.tokens is not tokens:
            self._aim(tokens, state)
        slots = self.context.slots
        for number, layer in enumerate(self.layers):
            state, weights, cross_weights, *self.held[number] = layer(
                state,
                self.mask,
                *self.sources[number],
                *self.held[number],
                source_mask=self.source_mask,
                source_queries=self.source_queries,
                queries=self.queries,
                signals=self.signals,
                step=step,
                slots=slots[number] if slots else None,
            )
            self._record(state, tokens, weights, cross_weights)
        return state

    def freeze(self, state: Tensor, tokens: Packing) -> None:
        """Projects the keys and values that halted tokens show from now on."""
        for layer, held in zip(self.layers, self.held, strict=True):
            if layer.self_attn is not None:
                frozen = layer.keys_and_values(state, tokens, self.signals)
                held[KEYS_AND_VALUES] = tokens.overwrite(held[KEYS_AND_VALUES], frozen)

    def finish(self, step: int, length: int) -> None:
        """Accounts for the steps after `step`, which no token needed, and moves the cache past the new tokens."""
        for slots, held in zip(self.context.slots, self.held, strict=False):
            for channel, grid in enumerate(held):
                if grid is not None and step < self.context.steps:
                    slots.fill(channel, step, grid.transpose(1, 2))
            slots.length, slots.is_initialized = slots.length + length, True
        skipped = (self.context.steps - step) * len(self.layers)
        self.hidden_states += self.hidden_states[-1:] * skipped
        for record in (self.attentions, self.cross_attentions):
            record += [torch.zeros_like(last) for last in record[-1:] * skipped]

    def _aim(self, tokens: Packing, state: Tensor) -> None:
        """Builds the masks, which change only when tokens halt."""
        context = self.context
        queries = self.queries = Queries.of(tokens, context.output_attentions, context.eager)
        self.mask = None
        if self.layers[0].self_attn is not None:
            bias = self.signals.bias(tokens, queries.grid, queries.rows)
            self.mask = queries.mask(context.real, state, context.past if self.causal else None, bias)
        if self.copies > 1:  # Rows that share a source query it as one longer row.
            joined = Packing(tokens.batch // self.copies, tokens.length * self.copies, tokens.index, tokens.padding)
            queries = Queries.of(joined, context.output_attentions, context.eager)
        self.source_queries, self.source_mask = queries, queries.mask(self.source_real, state)

    def _source(self, number: int) -> tuple[Tensor | None, Tensor | None]:
        attention, context = self.layers[number].cross_attn, self.context
        if attention is None or context.source is None:
            return None, None
        slots = context.source_slots[number] if context.source_slots else None
        if slots is not None and slots.is_initialized:
            return slots.keys, slots.values
        source = context.source[:: self.copies]
        keys, values = attention.keys_and_values(source, Packing.of(self.source_real, *source.shape[:2]))
        if slots is None:
            return keys, values
        slots.copies = self.copies
        return slots.update(keys, values)

    def _record(self, state: Tensor, tokens: Packing, weights: Tensor | None, cross_weights: Tensor | None) -> None:
        if self.context.output_hidden_states:
            before = self.hidden_states[-1]
            self.hidden_states.append(tokens.unpack(state.to(before.dtype), onto=before))
        if self.context.output_attentions:
            self.attentions.append(self._identity(state, tokens) if weights is None else weights)
            if cross_weights is not None and self.copies > 1:
                cross_weights = cross_weights.unflatten(2, (self.copies, -1)).transpose(1, 2).flatten(0, 1)
            self.cross_attentions += [] if cross_weights is None else [cross_weights]

    def _identity(self, state: Tensor, tokens: Packing) -> Tensor:
        """The weights of a layer without self-attention: each running token looks at itself."""
        running = tokens.unpack(state.new_ones(tokens.count))
        weights = torch.nn.functional.pad(torch.diag_embed(running), (self.context.past, 0))
        return weights[:, None].expand(-1, self.signals.heads, -1, -1)
