# Part of transformers-ut (Apache-2.0). This file is saved with every checkpoint.
"""The decoder's memory of earlier tokens, as layers of Transformers' own dynamic caches."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache

_MIN_CAPACITY = 32


class StepCacheLayer(DynamicLayer):
    """What earlier tokens showed to one layer of the block, with a slot for each step.

    Each channel (the keys and values, or a convolution's input) is a buffer of shape
    (steps, batch, groups, capacity, size) that is written in place and doubles when full.
    """

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.length = 0
        self.channels: dict[int, Tensor] = {}
        self.writers: Tensor | None = None  # (batch, tokens so far): the row that first wrote what a place holds

    def write(self, channel: int, step: int, new: Tensor) -> Tensor:
        """Puts new tokens, (batch, groups, length, size), in a step's slot, and returns all tokens of that slot."""
        start, end = self.length, self.length + new.shape[2]
        buffer = self.channels.get(channel)
        if buffer is None or buffer.shape[3] < end:
            batch, groups, _, size = new.shape
            grown = new.new_empty(self.steps, batch, groups, max(end, 2 * start, _MIN_CAPACITY), size)
            if buffer is not None:
                grown[..., :start, :] = buffer[..., :start, :]
            buffer = self.channels[channel] = grown
        slot = buffer[step - 1]
        slot.narrow(2, start, end - start).copy_(new)
        if start == 0:
            return new
        # Autograd saves what attention reads, and a later write to the buffer would spoil a view.
        return slot.narrow(2, 0, end).clone() if torch.is_grad_enabled() else slot.narrow(2, 0, end)

    def fill(self, channel: int, step: int, frozen: Tensor) -> None:
        """Puts new tokens in every slot after `step`, for later tokens that think longer than they did."""
        self.channels[channel][step:, :, :, self.length : self.length + frozen.shape[2]] = frozen

    def get_seq_length(self) -> int:
        return self.length

    def reset(self) -> None:
        self.length, self.channels, self.writers, self.is_initialized = 0, {}, None, False

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"`crop` takes the negative number of tokens to remove, got {tokens_to_remove}.")
        self.length, self.writers = max(self.length + int(tokens_to_remove), 0), None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Beams share most of their past, so this copies only the places where a row differs from its new parent."""
        writers = torch.arange(len(beam_idx), device=beam_idx.device)[:, None].repeat(1, self.length)
        if self.writers is not None:
            writers[:, : self.writers.shape[1]] = self.writers
        self.writers = writers[beam_idx]
        rows, places = (self.writers != writers).nonzero(as_tuple=True)
        for buffer in self.channels.values():
            steps, batch, groups, capacity, size = buffer.shape
            starts = torch.arange(steps * batch * groups, device=rows.device).view(steps, batch, groups) * capacity
            to, of = ((starts[:, row] + places[:, None]).flatten().to(buffer.device) for row in (rows, beam_idx[rows]))
            flat = buffer.view(-1, size)
            flat.index_copy_(0, to, flat.index_select(0, of))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda buffer: buffer.repeat_interleave(repeats, dim=1))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map(lambda buffer: buffer[:, indices])

    def _map(self, change: Callable[[Tensor], Tensor]) -> None:
        self.channels = {channel: change(buffer).contiguous() for channel, buffer in self.channels.items()}
        self.writers = None


class SourceCacheLayer(DynamicLayer):
    """Cross-attention keys and values, stored once for all steps, and once for all rows that share a source."""

    copies = 1  # How many consecutive rows each stored row stands for.

    def reorder_cache(self, beam_idx: Tensor) -> None:
        # In beam search every row keeps its source, and nothing moves.
        rows = torch.arange(len(beam_idx), device=beam_idx.device)
        if not torch.equal(beam_idx // self.copies, rows // self.copies):
            self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.copies *= repeats

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_repeat_interleave(self.copies)
        super().batch_select_indices(indices)
        self.copies = 1


def new_cache(cross_attention: bool) -> Cache:
    return EncoderDecoderCache(DynamicCache(), DynamicCache()) if cross_attention else DynamicCache()


def open_cache(
    cache: Cache, layers: int, steps: int, cross_attention: bool
) -> tuple[list[StepCacheLayer], list[SourceCacheLayer]]:
    """Our layers in a cache. An empty one gets them now, so that the object a caller holds is the one that fills."""
    own = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
    dynamic = isinstance(own, DynamicCache) and not own.offloading
    if not dynamic or cross_attention != isinstance(cache, EncoderDecoderCache):
        wanted = "an EncoderDecoderCache of two DynamicCaches" if cross_attention else "a DynamicCache"
        raise ValueError(
            f"The Universal Transformer keeps a cache slot for each step and needs {wanted}, got {type(own).__name__}. "
            "Static, quantized and offloaded caches are not supported: leave `cache_implementation` unset."
        )
    if own.get_seq_length() == 0:
        own.layers[:] = [StepCacheLayer(steps) for _ in range(layers)]
        if cross_attention:
            cache.cross_attention_cache.layers[:] = [SourceCacheLayer() for _ in range(layers)]
    elif not isinstance(own.layers[0], StepCacheLayer) or len(own.layers) != layers:
        raise ValueError("This cache was filled by another model, or by prefix tuning, which is not supported.")
    elif own.layers[0].steps != steps:
        raise ValueError(
            f"The cache was filled with `num_decoder_steps` {own.layers[0].steps} and cannot continue with {steps}."
        )
    return own.layers, cache.cross_attention_cache.layers if cross_attention else []
