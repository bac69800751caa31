"""The decoder's memory of earlier tokens, as layers of Transformers' own dynamic and static caches.

A layer's cache has a slot for each step, and in it a channel for each thing that tokens show to each other.
With `cache_steps` there are fewer slots, and the steps use them in turn.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache, StaticCache, StaticLayer

from ..configuration_universal_transformer import UniversalTransformerConfig
from ..errors import UsageError
from .metadata import AttentionMetadata
from .parts.halting import reads_coda
from .validation import CacheRoom, MaskValues, Padding, can_read, inspect_inputs

SHIFTS = -1  # The first layer's channel for how far `position_ids` lie from the tokens' count.
_MIN_CAPACITY = 32
MIN_DEPTH = 8


def _check_crop(tokens_to_remove: int) -> None:
    if tokens_to_remove > 0:
        raise UsageError(f"`crop` takes the negative number of tokens to remove, got {tokens_to_remove}.")


class StepCacheLayer(DynamicLayer):
    """Each channel is a buffer of shape (depth, batch, groups, capacity, size) that is written in place.

    It doubles when tokens or steps fill it, so its depth follows the steps taken and not the cap. Below the cap, the
    deepest slot holds every token's frozen values, and stands for all the slots that are not there yet.
    """

    def __init__(self, steps: int, slots: int) -> None:
        super().__init__()
        self.steps, self.slots = steps, slots
        self.length = 0
        self.channels: dict[int, Tensor] = {}
        self.writers: Tensor | None = None  # (batch, tokens so far): the row that first wrote what a place holds

    def write(self, step: int, channel: int, new: Tensor) -> Tensor:
        """Puts new tokens, (batch, groups, length, size), in a step's slot, and returns all tokens of that slot."""
        start, end = self.length, self.length + new.shape[2]
        buffer = self.channels.get(channel)
        if buffer is None or buffer.shape[3] < end or buffer.shape[0] <= min(step, self.slots - 1):
            buffer = self.channels[channel] = self._grown(buffer, step, new)
        slot = buffer[(step - 1) % self.slots, :, :, :end]
        slot.narrow(2, start, end - start).copy_(new)
        if start == 0:
            return new
        # Autograd saves what attention reads, and a later write to the buffer would spoil a view.
        return slot.clone() if torch.is_grad_enabled() else slot

    def _grown(self, buffer: Tensor | None, step: int, new: Tensor) -> Tensor:
        batch, groups, length, size = new.shape
        depth, capacity = (0, 0) if buffer is None else (buffer.shape[0], buffer.shape[3])
        deeper = depth if step < depth else min(self.slots, max(2 * step, MIN_DEPTH))
        end = self.length + length
        longer = capacity if end <= capacity else max(end, 2 * self.length, _MIN_CAPACITY)
        grown = new.new_empty(deeper, batch, groups, longer, size)
        if buffer is None:
            grown[..., : self.length, :] = 0
        else:
            kept = min(end, capacity)  # The new tokens' earlier steps too.
            grown[:depth, ..., :kept, :] = buffer[..., :kept, :]
            grown[depth:, ..., :kept, :] = buffer[-1, ..., :kept, :]
        return grown

    def close(self, step: int, frozen: Sequence[Tensor], length: int) -> None:
        """Puts the new tokens' `frozen` channels in every slot after `step`, and moves past them."""
        start = step % self.slots
        end = start + min(self.steps - step, self.slots)
        for slots in [slice(start, end)] * (start < end) + [slice(end - self.slots)] * (end > self.slots):
            for channel, grid in enumerate(frozen):
                self.channels[channel][slots, :, :, self.length : self.length + length] = grid
        self.length, self.is_initialized = self.length + length, True

    def get_seq_length(self) -> int:
        return self.length

    def reset(self) -> None:
        self.length, self.channels, self.writers, self.is_initialized = 0, {}, None, False

    def crop(self, tokens_to_remove: int) -> None:
        _check_crop(tokens_to_remove)
        self.length, self.writers = max(self.length + int(tokens_to_remove), 0), None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        buffer = next(iter(self.channels.values()), None)
        # Finding the places that differ would make the host wait for an accelerator.
        if buffer is None or not buffer.is_cpu or len(beam_idx) != buffer.shape[1]:
            return self.batch_select_indices(beam_idx)
        # Beams share most of their past, so this copies only the places where a row differs from its new parent.
        beam_idx = beam_idx.cpu()
        writers = torch.arange(len(beam_idx))[:, None].repeat(1, self.length)
        if self.writers is not None:
            writers[:, : self.writers.shape[1]] = self.writers
        self.writers = writers[beam_idx]
        rows, places = (self.writers != writers).nonzero(as_tuple=True)
        for buffer in self.channels.values():
            steps, batch, groups, capacity, size = buffer.shape
            starts = torch.arange(steps * batch * groups).view(steps, batch, groups) * capacity
            to, of = ((starts[:, row] + places[:, None]).flatten() for row in (rows, beam_idx[rows]))
            flat = buffer.view(-1, size)
            flat.index_copy_(0, to, flat.index_select(0, of))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda buffer: buffer.repeat_interleave(repeats, dim=1))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map(lambda buffer: buffer[:, torch.as_tensor(indices, device=buffer.device)])

    def _map(self, change: Callable[[Tensor], Tensor]) -> None:
        self.channels = {channel: change(buffer).contiguous() for channel, buffer in self.channels.items()}
        self.writers = None


def slots_after(step: int | Tensor, steps: int, slots: int, device: torch.device) -> Tensor:
    """(slots, 1, 1, 1, 1): which slots the steps after this one would have written."""
    return ((torch.arange(slots, device=device) - step) % slots < steps - step).view(-1, 1, 1, 1, 1)


def _fixed_in_place(tensor: Tensor) -> Tensor:
    """Tells CUDA graphs that they need not copy the tensor in."""
    if not torch.compiler.is_compiling():
        torch._dynamo.mark_static_address(tensor)
    return tensor


class StaticStepCacheLayer(StaticLayer):
    """Each channel is a buffer of shape (slots, batch, groups, max_cache_len, size) that never moves."""

    carried = ()  # What a graph's loop must hand from step to step for it. Nothing, since it is written in place.

    def __init__(self, steps: int, slots: int, max_cache_len: int, device: torch.device) -> None:
        super().__init__(max_cache_len)
        self.steps, self.slots = steps, slots
        self.length = self.cumulative_length = _fixed_in_place(torch.zeros((), dtype=torch.int64, device=device))
        self.channels: dict[int, Tensor] = {}

    def carrying(self, carried: Any) -> "StaticStepCacheLayer":
        return self

    def columns(self, new: Tensor) -> Tensor:
        return torch.arange(new.shape[-2], device=new.device) + self.length.to(new.device)

    def write(self, step: int | Tensor, channel: int, new: Tensor) -> Tensor:
        if channel not in self.channels:
            shape = (self.slots, *new.shape[:2], self.max_cache_len, new.shape[3])
            self.channels[channel] = _fixed_in_place(new.new_zeros(shape))
        buffer, slot = self.channels[channel], (step - 1) % self.slots
        if buffer.shape[1] != new.shape[0]:
            raise UsageError(f"This static cache was made for {buffer.shape[1]} rows, but the call has {new.shape[0]}.")
        if isinstance(slot, Tensor):
            buffer[slot.view(1), :, :, self.columns(new)] = new.permute(2, 0, 1, 3)
            return buffer.index_select(0, slot.view(1))[0]
        buffer[slot, :, :, self.columns(new)] = new
        return buffer[slot].clone() if torch.is_grad_enabled() else buffer[slot]

    def close(self, step: int | Tensor, frozen: Sequence[Tensor], length: int) -> None:
        if isinstance(step, Tensor) or step < self.steps:
            for channel, grid in enumerate(frozen):
                buffer = self.channels[channel]
                columns = self.columns(grid := grid.to(buffer.device))
                later = slots_after(step, self.steps, self.slots, grid.device)
                buffer[:, :, :, columns] = torch.where(later, grid, buffer[:, :, :, columns])
        self.length.add_(length)
        self.is_initialized = True

    def get_seq_length(self) -> Any:
        return self.length if self.is_initialized else 0

    def reset(self) -> None:
        self.length.zero_()
        self.channels.pop(SHIFTS, None)

    def crop(self, tokens_to_remove: int) -> None:
        _check_crop(tokens_to_remove)
        self.length.add_(tokens_to_remove).clamp_(min=0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for channel, buffer in self.channels.items():
            chosen = buffer.index_select(1, beam_idx.to(buffer.device))
            self.channels[channel] = buffer.copy_(chosen) if chosen.shape == buffer.shape else chosen


class SourceCacheLayer(DynamicLayer):
    """Cross-attention keys and values, stored once for all steps, and once for all rows that share a source."""

    copies = 1  # How many consecutive rows each stored row stands for.
    known: Any = None  # The encoder's output and mask as they were last given, and what was made of them.

    def keep(self, keys: Tensor, values: Tensor, copies: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = _fixed_in_place(keys.contiguous()), _fixed_in_place(values.contiguous())
        self.copies, self.is_initialized, self.device = copies, True, keys.device
        return self.keys, self.values

    def reset(self) -> None:
        self.keys, self.values, self.copies, self.is_initialized = None, None, 1, False  # type: ignore[assignment]
        self.known = None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.copies, self.known = self.copies * repeats, None

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_repeat_interleave(self.copies)
        super().batch_select_indices(indices)
        self.copies, self.known = 1, None


def turns_of(block: int, blocks: int, steps: Any) -> Any:
    """How many of so many steps run this one of the blocks, counted from 0."""
    return steps if blocks == 1 else (steps + (blocks - 1 - block)) // blocks


def cache_depths(config: UniversalTransformerConfig, steps: int) -> list[tuple[int, int]]:
    """The steps and slots of each layer: prelude, loop, coda, and the coda as a halting rule reads it in mid-loop."""
    looped = [turns_of(block, config.num_blocks, steps) for block in range(config.num_blocks)]
    turns = [1] * config.num_prelude_layers + [each for each in looped for _ in range(config.layers_per_step)]
    turns += [1] * config.num_coda_layers + [steps] * config.num_coda_layers * reads_coda(config)
    return [(each, max(min(each, config.cache_steps or each), 1)) for each in turns]


def new_cache(cross_attention: bool) -> Cache:
    return EncoderDecoderCache(DynamicCache(), DynamicCache()) if cross_attention else DynamicCache()


def own_cache(cache: Cache) -> Cache:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def open_cache(cache: Cache, config: UniversalTransformerConfig, steps: int, device: torch.device) -> Any:
    """The first of our layers in a cache. An empty one gets them now, so the object that a caller holds fills."""
    own, paired = own_cache(cache), isinstance(cache, EncoderDecoderCache)
    if not isinstance(own, DynamicCache | StaticCache) or own.offloading or config.is_encoder_decoder != paired:
        wanted = "an EncoderDecoderCache of two caches, each " if config.is_encoder_decoder else ""
        raise UsageError(
            f"The Universal Transformer keeps a cache slot for each step and needs {wanted}a DynamicCache or a "
            f"StaticCache, got {type(own).__name__}. Quantized and offloaded caches are not supported: leave "
            "`cache_implementation` unset, or set it to 'static'."
        )
    depths = cache_depths(config, steps)
    first = own.layers[0] if own.layers else None
    ours = isinstance(first, StepCacheLayer | StaticStepCacheLayer) and len(own.layers) == len(depths)
    start, size = config.num_prelude_layers, config.layers_per_step
    of_blocks = slice(start, start + config.num_blocks * size, size)  # the first layer of each
    looped = [(layer.steps, layer.slots) for layer in own.layers[of_blocks]] if ours else None
    if looped == depths[of_blocks]:
        if isinstance(first, StaticStepCacheLayer) or own.get_seq_length():
            return first
    elif first is not None and first.is_initialized and own.get_seq_length():
        if looped is None:
            raise UsageError("This cache was filled by another model, or by prefix tuning, which is not supported.")
        if (earlier := sum(turns for turns, _ in looped)) == steps:
            raise UsageError(f"The cache was filled with {looped[0][1]} slots, and `cache_steps` has changed since.")
        raise UsageError(f"The cache was filled with `num_decoder_steps` {earlier} and cannot continue with {steps}.")
    if isinstance(own, StaticCache):
        own.layers = [StaticStepCacheLayer(*depth, own.layers[0].max_cache_len, device) for depth in depths]
    else:
        own.layers = [StepCacheLayer(*depth) for depth in depths]
    if paired:
        count = of_blocks.stop + config.num_coda_layers
        cache.cross_attention_cache.layers = [SourceCacheLayer() for _ in range(count)]
    return own.layers[0]


def cache_layers(cache: Cache) -> tuple[list[Any], list[Any]]:
    """What an opened cache holds for self-attention and for cross-attention."""
    return own_cache(cache).layers, cache.cross_attention_cache.layers if isinstance(cache, EncoderDecoderCache) else []


def describe_target(name: str, mask: Tensor | None, given: Tensor, first: Any, unread: list[Any]) -> AttentionMetadata:
    """A decoder's `given` tokens, behind those of the cache's `first` layer. The same wait serves the `unread`."""
    batch, length = given.shape[:2]
    if not isinstance(first, StaticStepCacheLayer):
        past = 0 if first is None else first.length
        padding = inspect_inputs(MaskValues(name, mask, length, (batch, past + length)), *unread)
        return AttentionMetadata.counted(padding, past + length, length, past, given.device, causal=True)
    keys, held = first.max_cache_len, first.length.clone()
    if mask is not None and (mask.dim() != 2 or mask.shape[0] != batch or mask.shape[1] > keys):
        raise UsageError(f"`{name}` must have {batch} rows of at most {keys} entries, got {tuple(mask.shape)}.")
    room = CacheRoom(name, held, length, keys, keys if mask is None else mask.shape[1])
    padding = inspect_inputs(MaskValues(name, mask, length), *unread, room)
    if padding.mask is not None:
        padding = Padding(F.pad(padding.mask, (0, keys - padding.mask.shape[1])), None, True, True)
    return AttentionMetadata.counted(padding, keys, length, held, given.device, causal=True)


def describe_source(
    states: Tensor, mask: Tensor | None, positions: Tensor | None, segment_ids: Tensor | None, cache: Cache | None
) -> AttentionMetadata:
    """The encoder's output as a decoder sees it. A cache remembers that, since `generate` brings the same tensors."""
    kept = cache.cross_attention_cache.layers[0] if isinstance(cache, EncoderDecoderCache) else None
    if kept is not None and can_read(states) and kept.known and kept.known[0] is states and kept.known[1] is mask:
        return kept.known[2]
    batch, length, _ = states.shape
    padding = inspect_inputs(MaskValues("attention_mask", mask, length, (batch, length)))
    seen = AttentionMetadata.counted(padding, length, length, 0, states.device)
    seen = seen._replace(positions=seen.positions if positions is None else positions, segment_ids=segment_ids)
    if kept is not None:
        seen = seen.every(kept.copies if kept.is_initialized else _copies(states, seen))
        if can_read(states):
            kept.known = states, mask, seen
    return seen


def _copies(states: Tensor, metadata: AttentionMetadata) -> int:
    """How many consecutive rows have the same source, as they do under beams or several samples."""
    if not can_read(states) or torch.is_grad_enabled() or len(states) == 1:
        return 1
    differs = (states[1:] != states[:-1]).flatten(1).any(1)
    for marks in (metadata.padding.mask, metadata.positions, metadata.segment_ids):
        if marks is not None and len(marks) > 1:
            differs |= (marks[1:] != marks[:-1]).any(1)
    return math.gcd(len(states), *(row for row, new in enumerate(differs.tolist(), 1) if new))


def all_positions(metadata: Any, given: Tensor | None, first: Any, batch: int) -> Tensor:
    """The positions of cached and new tokens. The cache remembers how far the caller's lay from the tokens' count."""
    counted = metadata.positions.expand(batch, -1)
    if first is None and given is not None:
        return given.expand(batch, -1)

    def remember(shifts: Tensor) -> Tensor:
        return first.write(1, SHIFTS, shifts[:, None, :, None])[:, 0, :, 0]

    if given is not None:
        return counted + remember(given - metadata.new(counted))
    latest = remember(torch.zeros_like(metadata.new(counted))).index_select(
        1, (metadata.columns()[:1] - 1).clamp(min=0)
    )
    return counted + remember(latest.expand(-1, metadata.length))
