"""What stays the same during one stack's pass. `new_pass` builds it whole, from the caller's keywords."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from ..configuration_universal_transformer import UniversalTransformerConfig
from .cache import cache_layers
from .layer import Block
from .metadata import AttentionMetadata
from .packing import Tokens, lay_out
from .parts.halting import reads_coda
from .recorder import Recorder

Head = Callable[[Tensor, Tokens], Tensor]  # from the running tokens' final states to their logits


class Pass(NamedTuple):
    config: UniversalTransformerConfig
    dtype: torch.dtype
    score_dtype: torch.dtype  # of attention's masks. Autocast would round a wider type's minimum to infinity.
    # How long the loop runs:
    cap: int
    extra_steps: int  # of the cap, drawn in training
    threshold: float | Tensor  # A graph serves every value of a tensor.
    initial_step: Tensor | None  # (batch, length, 1): the steps that earlier passes took
    # Where the tokens stand:
    metadata: AttentionMetadata
    source: AttentionMetadata | None  # that of the encoder's output
    position: Any  # the position embedding
    position_signal: Tensor | None  # (batch or 1, length, width)
    rotary: tuple[Tensor, Tensor] | None  # cos and sin, (batch or 1, length, 1, head size)
    # What they pass through:
    lay_out: Callable[..., Tokens]
    attention: Callable[..., Any]
    prelude: Block
    blocks: list[Block]  # of the loop, which take turns
    coda: Block
    coda_in_loop: Block | None  # if the halting rule reads the head through the coda
    head: Head | None
    is_cached: bool
    # What comes out:
    has_labels: bool
    recorder: Recorder
    graph_block: int = 0  # In a graph's loop, where a step's number is a tensor: the block that is being traced.


def new_pass(
    recurrence: Any,
    embeddings: Tensor,
    metadata: AttentionMetadata,
    *,
    cap: int,
    attention: Callable[..., Any],
    recorder: Recorder,
    lay_out: Callable[..., Tokens] = lay_out,
    source: tuple[Tensor, AttentionMetadata] | None = None,
    cache: Cache | None = None,
    halting_threshold: float | Tensor | None = None,
    initial_step: Tensor | None = None,
    extra_steps: int = 0,
    position_offset: Tensor | None = None,
    head: Head | None = None,
    has_labels: bool = False,
) -> Pass:
    config, position, dtype = recurrence.config, recurrence.coordinates.positions, embeddings.dtype
    positions, signal, rotary = metadata.new(metadata.positions), None, None
    if hasattr(position, "signal"):
        signal = position.signal(positions if position_offset is None else positions + position_offset).to(dtype)
    if config.self_attention and hasattr(position, "angles"):
        angles = position.angles(positions)[:, :, None]
        cos, sin = ((wave * position.rotary_scale).to(dtype) for wave in (angles.cos(), angles.sin()))
        rotary = torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)

    prelude, blocks, coda, coda_in_loop = _blocks(recurrence, cap, source, cache, recorder)
    device = positions.device.type
    decides = cache is not None or not recurrence.training or recurrence.halting.decides_in_training
    return Pass(
        config=config,
        dtype=dtype,
        score_dtype=torch.get_autocast_dtype(device)
        if device != "meta" and torch.is_autocast_enabled(device)
        else dtype,
        cap=cap,
        extra_steps=extra_steps,
        threshold=config.halting_threshold if halting_threshold is None else halting_threshold,
        initial_step=None if initial_step is None else initial_step[:, None, None].expand(-1, metadata.length, 1),
        metadata=metadata,
        source=None if source is None else source[1],
        position=position,
        position_signal=signal,
        rotary=rotary,
        lay_out=lay_out,
        attention=attention,
        prelude=prelude,
        blocks=blocks,
        coda=coda,
        coda_in_loop=coda_in_loop if coda.layers and recurrence.is_last and decides and reads_coda(config) else None,
        head=head,
        is_cached=bool(blocks[0].caches),
        has_labels=has_labels,
        recorder=recorder,
    )


def _blocks(
    recurrence: Any, cap: int, source: tuple[Tensor, AttentionMetadata] | None, cache: Cache | None, recorder: Recorder
) -> tuple[Block, list[Block], Block, Block]:
    """The prelude, the loop's blocks, the coda, and the coda again for reading the head in mid-loop."""
    layers = [*recurrence.prelude, *recurrence.layers, *recurrence.coda]
    caches, source_caches = ([], []) if cache is None else cache_layers(cache)
    sources: list[tuple[Tensor, ...]] = [()] * len(layers)
    if source_caches and source_caches[0].is_initialized:
        sources = [(kept.keys, kept.values) for kept in source_caches]
    elif source is not None:
        states, seen = source
        tokens = lay_out(states, seen.padding.mask, seen.padding.lengths)
        sources = [layer.source_key_values(states, tokens) for layer in layers]
        for index, kept in enumerate(source_caches):
            sources[index] = kept.keep(*sources[index], seen.copies)
    looped, coda, end = len(recurrence.prelude), len(layers) - len(recurrence.coda), len(layers)
    size, watcher = (
        recurrence.config.layers_per_step,
        recorder if recorder.attentions or recorder.hidden_states else None,
    )
    coda_slot, starts = looped + cap * size, range(looped, coda, size)
    spans = [
        (0, looped, 0, 1),
        *((start, start + size, start, len(starts)) for start in starts),
        (coda, end, coda_slot, 1),
    ]
    prelude, *blocks, last = [
        Block(layers[start:stop], tuple(sources[start:stop]), caches[start:stop], slot, watcher, stride)
        for start, stop, slot, stride in spans
    ]
    return prelude, blocks, last, last._replace(caches=caches[end:], first_slot=coda_slot + end - coda, recorder=None)
