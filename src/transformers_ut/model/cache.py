"""The decoder's memory of earlier tokens, as layers of Transformers' own dynamic and static caches.

A layer's cache has a slot for each step, and in it a channel for each thing that tokens show to each other.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache, StaticCache, StaticLayer

from ..configuration_universal_transformer import UniversalTransformerConfig

SHIFTS = -1  # The first layer's channel for how far `position_ids` lie from the tokens' count.
_MIN_CAPACITY = 32
MIN_DEPTH = 8


def _check_crop(tokens_to_remove: int) -> None:
    if tokens_to_remove > 0:
        raise ValueError(f"`crop` takes the negative number of tokens to remove, got {tokens_to_remove}.")


class StepCacheLayer(DynamicLayer):
    """Each channel is a buffer of shape (depth, batch, groups, capacity, size) that is written in place.

    It doubles when tokens or steps fill it, so its depth follows the steps taken and not the cap. Below the cap, the
    deepest slot holds every token's frozen values, and stands for all the slots that are not there yet.
    """

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.length = 0
        self.channels: dict[int, Tensor] = {}
        self.writers: Tensor | None = None  # (batch, tokens so far): the row that first wrote what a place holds

    def write(self, step: int, channel: int, new: Tensor) -> Tensor:
        """Puts new tokens, (batch, groups, length, size), in a step's slot, and returns all tokens of that slot."""
        start, end = self.length, self.length + new.shape[2]
        buffer = self.channels.get(channel)
        if buffer is None or buffer.shape[3] < end or buffer.shape[0] <= min(step, self.steps - 1):
            buffer = self.channels[channel] = self._grown(buffer, step, new)
        slot = buffer[step - 1]
        slot.narrow(2, start, end - start).copy_(new)
        if start == 0:
            return new
        # Autograd saves what attention reads, and a later write to the buffer would spoil a view.
        return slot.narrow(2, 0, end).clone() if torch.is_grad_enabled() else slot.narrow(2, 0, end)

    def _grown(self, buffer: Tensor | None, step: int, new: Tensor) -> Tensor:
        batch, groups, length, size = new.shape
        depth, capacity = (0, 0) if buffer is None else (buffer.shape[0], buffer.shape[3])
        deeper = depth if step < depth else min(self.steps, max(2 * step, MIN_DEPTH))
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
        if step < self.steps:
            for channel, grid in enumerate(frozen):
                self.channels[channel][step:, :, :, self.length : self.length + length] = grid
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


def _fixed_in_place(tensor: Tensor) -> Tensor:
    """Tells CUDA graphs that they need not copy the tensor in."""
    if not torch.compiler.is_compiling():
        torch._dynamo.mark_static_address(tensor)
    return tensor


class StaticStepCacheLayer(StaticLayer):
    """Each channel is a tensor of shape (batch, groups, max_cache_len, size) for each step, and never moves."""

    def __init__(self, steps: int, max_cache_len: int, device: torch.device) -> None:
        super().__init__(max_cache_len)
        self.steps = steps
        self.length = self.cumulative_length = _fixed_in_place(torch.zeros((), dtype=torch.int64, device=device))
        self.channels: dict[int, list[Tensor]] = {}

    def _places(self, new: Tensor) -> tuple[Any, ...]:
        return slice(None), slice(None), torch.arange(new.shape[2], device=new.device) + self.length.to(new.device)

    def write(self, step: int, channel: int, new: Tensor) -> Tensor:
        if channel not in self.channels:
            shape = (*new.shape[:2], self.max_cache_len, new.shape[3])
            self.channels[channel] = [_fixed_in_place(new.new_zeros(shape)) for _ in range(self.steps)]
        slot = self.channels[channel][step - 1]
        if slot.shape[0] != new.shape[0]:
            raise ValueError(f"This static cache was made for {slot.shape[0]} rows, but the call has {new.shape[0]}.")
        slot[self._places(new)] = new
        return slot.clone() if torch.is_grad_enabled() else slot

    def with_new(self, step: int, channel: int, new: Tensor) -> Tensor:
        """What `write` returns, as a copy."""
        return self.channels[channel][step - 1].index_copy(2, self._places(new)[2], new)

    def close(self, step: int, frozen: Sequence[Tensor], length: int) -> None:
        for channel, grid in enumerate(frozen):
            places = self._places(grid)
            for slot in self.channels[channel][step:]:
                slot[places] = grid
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
        for slots in self.channels.values():
            for number, slot in enumerate(slots):
                chosen = slot.index_select(0, beam_idx.to(slot.device))
                slots[number] = slot.copy_(chosen) if chosen.shape == slot.shape else chosen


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


class LayerCache(NamedTuple):
    steps: Any  # a StepCacheLayer or a StaticStepCacheLayer
    source: SourceCacheLayer | None


def new_cache(cross_attention: bool) -> Cache:
    return EncoderDecoderCache(DynamicCache(), DynamicCache()) if cross_attention else DynamicCache()


def own_cache(cache: Cache) -> Cache:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def open_cache(cache: Cache, config: UniversalTransformerConfig, steps: int, device: torch.device) -> Any:
    """The first of our layers in a cache. An empty one gets them now, so the object that a caller holds fills."""
    own, paired = own_cache(cache), isinstance(cache, EncoderDecoderCache)
    if not isinstance(own, DynamicCache | StaticCache) or own.offloading or config.is_encoder_decoder != paired:
        wanted = "an EncoderDecoderCache of two caches, each " if config.is_encoder_decoder else ""
        raise ValueError(
            f"The Universal Transformer keeps a cache slot for each step and needs {wanted}a DynamicCache or a "
            f"StaticCache, got {type(own).__name__}. Quantized, offloaded and paged caches are not supported: leave "
            "`cache_implementation` unset, or set it to 'static'."
        )
    depths = [1] * config.num_prelude_layers + [steps] * config.layers_per_step + [1] * config.num_coda_layers
    first = own.layers[0] if own.layers else None
    ours = isinstance(first, StepCacheLayer | StaticStepCacheLayer) and len(own.layers) == len(depths)
    if ours and (found := own.layers[config.num_prelude_layers].steps) == steps:
        if isinstance(first, StaticStepCacheLayer) or own.get_seq_length():
            return first
    elif first is not None and first.is_initialized and own.get_seq_length():
        if not ours:
            raise ValueError("This cache was filled by another model, or by prefix tuning, which is not supported.")
        raise ValueError(f"The cache was filled with `num_decoder_steps` {found} and cannot continue with {steps}.")
    if isinstance(own, StaticCache):
        own.layers = [StaticStepCacheLayer(depth, own.layers[0].max_cache_len, device) for depth in depths]
    else:
        own.layers = [StepCacheLayer(depth) for depth in depths]
    if paired:
        cache.cross_attention_cache.layers = [SourceCacheLayer() for _ in depths]
    return own.layers[0]


def layer_caches(cache: Cache | None, prelude: int, looped: int) -> tuple[Sequence[LayerCache], ...]:
    """What an opened cache holds for each layer of the prelude, the loop and the coda."""
    if cache is None:
        return (), (), ()
    own = own_cache(cache).layers
    sources = cache.cross_attention_cache.layers if isinstance(cache, EncoderDecoderCache) else [None] * len(own)
    layers = [LayerCache(steps, source) for steps, source in zip(own, sources, strict=True)]
    return layers[:prelude], layers[prelude : prelude + looped], layers[prelude + looped :]
