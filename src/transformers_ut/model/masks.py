"""Attention metadata: the positions, padding and segment ids of a pass, and the masks that follow from them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..configuration_universal_transformer import UniversalTransformerConfig
from ..errors import UsageError
from .packing import Gathered, Packed, Rows, Tokens, take
from .validation import Padding, can_read

# A mask with more entries than this is made for a block of queries at a time, so that memory is linear in length.
_MAX_MASK = {"cpu": 2**21}
_MAX_MASK_ELSEWHERE = 2**26
_MIN_BLOCK = 128


class Mask(NamedTuple):
    """How the running tokens see one set of keys. Their queries lie in `grid`, which keeps the batch's `rows`."""

    grid: Tokens
    rows: Rows = None
    is_causal: bool = False  # With no bias, every key is seen, or with this every earlier one.
    attention_sink: bool = False
    bias: Tensor | None = None  # (rows, heads, queries, keys), each of the first three perhaps 1: added to the scores
    of_block: Callable[[int, int], Tensor] | None = None  # For long rows, in its place: that of some queries.
    block_size: int = 0


class AttentionMetadata(NamedTuple):
    """Describes the places that a stack's tokens can attend to: `past` cached ones, then `length` new ones.

    Tensors are (batch or 1, keys). With a static cache there are more keys behind, and `past` is a tensor.
    """

    padding: Padding
    positions: Tensor
    length: int
    past: int | Tensor = 0
    segment_ids: Tensor | None = None  # The documents of a row, from 0. None if no row has more than one.
    causal: bool = False
    source: "AttentionMetadata | None" = None  # that of the encoder's output
    copies: int = 1  # How many consecutive rows share each row of the source, as beams do.
    # Set by `for_pass`:
    config: Any = None
    implementation: str = "sdpa"  # of attention
    attention_function: Any = None  # What `AttentionInterface` has under that name; None for "eager".
    output_attentions: bool = False
    all_rotary: tuple[Tensor, Tensor] | None = None  # cos and sin, (batch or 1, length, 1, head size)
    # Set by `for_tokens`:
    tokens: Any = None
    rotary: tuple[Tensor, Tensor] | None = None
    self_mask: Mask | None = None
    cross_mask: Mask | None = None

    @classmethod
    def counted(
        cls, padding: Padding, keys: int, length: int, past: int | Tensor, device: torch.device, causal: bool = False
    ) -> "AttentionMetadata":
        """Padding does not count, so padding on the left moves no token."""
        if padding.mask is None or not padding.gaps:
            return cls(padding, torch.arange(keys, device=device)[None], length, past, causal=causal)
        return cls(padding, (padding.mask.cumsum(1) - 1).clamp(min=0), length, past, causal=causal)

    def at(self, positions: Tensor) -> "AttentionMetadata":
        """With the caller's positions, in which a restart begins a new document."""
        positions = positions.long()
        segment_ids = _restarts(positions, self._is_token(positions)).cumsum(1)
        if can_read(positions):
            lowest, several = torch.stack(((positions * self._is_token(positions)).min(), segment_ids.max())).tolist()
            if lowest < 0:
                raise UsageError(f"`position_ids` must not be negative, got {lowest}.")
            if not several:
                return self._replace(positions=positions.clamp(min=0))
        return self._replace(positions=positions.clamp(min=0), segment_ids=segment_ids)

    def restarted(self, separators: Tensor) -> "AttentionMetadata":
        """With the token after each separator at position 0 again, in the same document."""
        is_token, positions = self._is_token(separators), self.positions.expand_as(separators)
        begins = _restarts(positions, is_token)
        passed = _latest((positions + 1) * separators, is_token & (separators | begins), 0)
        return self._replace(positions=(positions - passed * ~begins).clamp(min=0))

    def every(self, copies: int) -> "AttentionMetadata":
        """One of each `copies` consecutive rows."""
        mask, lengths = self.padding.mask, self.padding.lengths
        return self._replace(
            padding=self.padding._replace(
                mask=None if mask is None else mask[::copies], lengths=lengths and lengths[::copies]
            ),
            positions=self.positions[::copies],
            segment_ids=None if self.segment_ids is None else self.segment_ids[::copies],
        )

    def for_pass(
        self, config: UniversalTransformerConfig, position: Any, output_attentions: bool, dtype: torch.dtype
    ) -> "AttentionMetadata":
        rotary = None
        if config.self_attention and hasattr(position, "angles"):
            angles = position.angles(self.new(self.positions))[:, :, None]
            cos, sin = (
                (angles.cos() * position.rotary_scale).to(dtype),
                (angles.sin() * position.rotary_scale).to(dtype),
            )
            rotary = torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)
        name = config._attn_implementation
        return self._replace(
            config=config,
            implementation=name,
            attention_function=ALL_ATTENTION_FUNCTIONS.get_interface(name, None),
            output_attentions=output_attentions,
            all_rotary=rotary,
        )

    def for_tokens(self, tokens: Tokens, position: Any, like: Tensor) -> "AttentionMetadata":
        """With the masks of the running tokens, which change only when some halt."""
        if self.tokens is tokens:
            return self
        if self.tokens is not None and not isinstance(tokens, Packed):  # Dense queries never move.
            return self._replace(tokens=tokens)
        new = self._replace(tokens=tokens, rotary=self.rotary_of(tokens))
        if isinstance(tokens, Gathered):  # Its queries go back to their places, so the biases hold.
            own, cross = (mask and mask._replace(grid=tokens) for mask in (self.self_mask, self.cross_mask))
            return new._replace(self_mask=own, cross_mask=cross)
        return new._replace(
            self_mask=_self_attention_mask(new, position, like) if self.config.self_attention else None,
            cross_mask=None if self.source is None else _cross_attention_mask(new, self.source, position, like),
        )

    def rotary_of(self, tokens: Tokens) -> tuple[Tensor, Tensor] | None:
        return None if self.all_rotary is None else (tokens.pack(self.all_rotary[0]), tokens.pack(self.all_rotary[1]))

    def columns(self) -> Tensor:
        """(length): the new tokens' places among the keys."""
        return torch.arange(self.length, device=self.positions.device) + self.past

    def new(self, grid: Tensor) -> Tensor:
        """(batch, keys) -> (batch, length)"""
        if isinstance(self.past, Tensor):
            return grid.index_select(1, self.columns())
        return grid[:, self.past :] if self.past else grid

    @property
    def new_padding_mask(self) -> Tensor | None:
        """(batch, length): which new places hold a token. None if all do."""
        return None if self.padding.mask is None else self.new(self.padding.mask)

    def segment_lengths(self) -> Tensor:
        """For each new place, how many tokens its document has."""
        is_token = self._is_token(self.positions)
        if self.segment_ids is None:
            return is_token.sum(1, keepdim=True).expand(-1, self.length)
        return self.new(_sizes(self.segment_ids, is_token).gather(1, self.segment_ids))

    def segment_means(self, values: Tensor) -> Tensor:
        """For each new place, the mean of its document's `values`, which are 0 at padding."""
        assert self.segment_ids is not None
        segment_ids = self.new(self.segment_ids)
        sums = values.new_zeros(self.segment_ids.shape).scatter_add(1, segment_ids, values)
        return sums.gather(1, segment_ids) / self.segment_lengths().clamp(min=1)

    def remaining(self) -> Tensor:
        """How many tokens follow each one, until the row ends or its positions restart."""
        is_token = self._is_token(self.positions)
        runs = _restarts(self.positions.expand_as(is_token), is_token).cumsum(1)
        return _sizes(runs, is_token).cumsum(1).gather(1, runs) - is_token.cumsum(1)

    def windows(self, before: int, after: int) -> tuple[Tensor, Tensor]:
        """(batch, length, window): the flat places of the tokens around each new one, and which are in its document."""
        batch, keys, device = self.tokens.batch, self.positions.shape[1], self.positions.device
        is_token = self._is_token(self.positions).expand(batch, -1)
        rank = is_token.cumsum(1)  # of tokens, from 1
        flat = torch.arange(batch * keys, device=device).view(batch, keys)
        by_rank = flat.new_zeros(batch, keys + 1).scatter(1, rank * is_token, flat)
        wanted = self.new(rank)[..., None] + torch.arange(-before, after + 1, device=device)
        places = by_rank.gather(1, wanted.clamp(0, keys).flatten(1)).view(wanted.shape)
        inside = (wanted >= 1) & (wanted <= rank[:, -1:, None])
        if self.segment_ids is not None:
            segment_ids = self.segment_ids.expand(batch, -1)
            inside = inside & (segment_ids.flatten()[places] == self.new(segment_ids)[..., None])
        return places, inside

    def _is_token(self, like: Tensor) -> Tensor:
        return torch.ones_like(like, dtype=torch.bool) if self.padding.mask is None else self.padding.mask


def _latest(values: Tensor, marked: Tensor, default: int) -> Tensor:
    """For each place of (batch, length), the value at the nearest marked place before it."""
    rank = marked.cumsum(1)
    table = F.pad(torch.full_like(rank, default), (0, 1), value=default)
    return table.scatter(1, rank * marked, torch.where(marked, values, default)).gather(1, rank - marked.long())


def _restarts(positions: Tensor, is_token: Tensor) -> Tensor:
    """Where a token's position is no higher than that of the token before it."""
    return is_token & (positions <= _latest(positions, is_token, -1))


def _sizes(runs: Tensor, is_token: Tensor) -> Tensor:
    """How many tokens each numbered run of a row has, by its number."""
    return torch.zeros_like(runs, dtype=torch.int32).scatter_add(1, runs, is_token.int()).long()


def _self_attention_mask(metadata: AttentionMetadata, position: Any, like: Tensor) -> Mask:
    tokens, bias, static = metadata.tokens, getattr(position, "bias", None), isinstance(metadata.past, Tensor)
    # Weights are reported at their tokens' own places, so their grid is the batch itself.
    grid, rows = tokens.compact(shrink=not metadata.output_attentions)
    mask = Mask(grid, rows, attention_sink=position.attention_sink)
    keys = {}
    if metadata.segment_ids is not None:
        keys["segment_ids"] = metadata.segment_ids
    if bias is not None:
        keys["positions"] = metadata.positions
    # Padding on the right lies in the future, which a causal stack hides anyway.
    padding = metadata.padding.mask if metadata.padding.gaps or not metadata.causal else None
    if metadata.causal and (static or metadata.length > 1):
        # Only SDPA is sure to honour `is_causal`; any other function gets the mask itself.
        fused = metadata.implementation == "sdpa" and not metadata.output_attentions
        plain = not keys and padding is None and not mask.attention_sink
        if plain and fused and not static and metadata.past == 0 and 2 * mask.grid.length > metadata.length:
            return Mask(tokens.compact(shrink=False)[0], is_causal=True)
        keys["columns"] = torch.arange(metadata.positions.shape[1], device=like.device)[None]
    queries = {name: metadata.new(values) for name, values in keys.items()}
    return _with_bias(mask, metadata, queries, keys if padding is None else {**keys, "padding": padding}, bias, like)


def _cross_attention_mask(metadata: AttentionMetadata, source: AttentionMetadata, position: Any, like: Tensor) -> Mask:
    grid, rows = metadata.tokens.compact(metadata.copies, shrink=not metadata.output_attentions)
    queries, keys = {}, {} if source.padding.mask is None else {"padding": source.padding.mask}
    if source.segment_ids is not None:
        # Each document reads the source's document of the same number, or else its last.
        own = torch.zeros_like(metadata.positions) if metadata.segment_ids is None else metadata.segment_ids
        last = source.segment_ids[:, -1:].repeat_interleave(
            metadata.copies if len(source.segment_ids) > 1 else 1, dim=0
        )
        queries["segment_ids"], keys["segment_ids"] = torch.minimum(metadata.new(own), last), source.segment_ids
    if (bias := getattr(position, "source_bias", None)) is not None:
        queries["positions"] = metadata.new(metadata.positions)
        keys |= {"positions": source.positions, "remaining": source.remaining()}
    return _with_bias(Mask(grid, rows, attention_sink=position.attention_sink), metadata, queries, keys, bias, like)


def _with_bias(
    mask: Mask,
    metadata: AttentionMetadata,
    queries: dict[str, Tensor],
    keys: dict[str, Tensor],
    bias: Any,
    like: Tensor,
) -> Mask:
    """`queries` and `keys` hold what decides a pair's score, each as (batch or 1, places)."""
    if not keys:
        return mask
    grid, tokens, device = mask.grid, metadata.tokens, like.device.type
    if mask.rows is not None or grid.length != tokens.length or grid.batch != tokens.batch:
        queries = {name: grid.unpack(tokens.pack(values)) for name, values in queries.items()}
    keys = {name: values if values.shape[0] == 1 else take(values, mask.rows) for name, values in keys.items()}
    # Autocast would round a wider type's minimum to infinity.
    dtype = torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else like.dtype

    if queries and can_read(like) and not metadata.output_attentions and grid.length > 2 * _MIN_BLOCK:
        entries = grid.batch * next(iter(keys.values())).shape[1] * (metadata.config.num_attention_heads if bias else 1)
        size = max(_MAX_MASK.get(device, _MAX_MASK_ELSEWHERE) // entries, _MIN_BLOCK)
        in_place = "columns" in keys and isinstance(metadata.past, int) and grid.length == metadata.length

        def of_block(start: int, end: int) -> Tensor:
            seen = {name: values[:, : metadata.past + end if in_place else None] for name, values in keys.items()}
            return _bias({name: x[:, start:end] for name, x in queries.items()}, seen, bias, mask.attention_sink, dtype)

        if grid.length > 2 * size:
            return mask._replace(of_block=of_block, block_size=size)
    return mask._replace(bias=_bias(queries, keys, bias, mask.attention_sink, dtype))


def _bias(queries: dict[str, Tensor], keys: dict[str, Tensor], bias: Any, sink: bool, dtype: torch.dtype) -> Tensor:
    scores = next(iter(keys.values())).new_zeros((), dtype=dtype)
    if bias is not None:
        further = (keys["remaining"],) if "remaining" in keys else ()
        scores = bias(queries["positions"], keys["positions"], *further).to(dtype)
    hidden = [~keys["padding"][:, None]] if "padding" in keys else []
    if "columns" in keys:
        hidden.append(keys["columns"][:, None] > queries["columns"][..., None])
    if "segment_ids" in keys:
        hidden.append(keys["segment_ids"][:, None] != queries["segment_ids"][..., None])
    if hidden:
        unseen = hidden[0]
        for more in hidden[1:]:
            unseen = unseen | more
        if "padding" in keys and not sink:
            # Padding, or a token with an empty source, sees the first key: with none, cuDNN's gradient is NaN.
            unseen = torch.cat((unseen[..., :1] & ~unseen.all(-1, keepdim=True), unseen[..., 1:]), dim=-1)
        scores = torch.where(unseen[:, None], torch.finfo(dtype).min, scores)
    # The fused kernels of a GPU need the keys to lie side by side.
    return (F.pad(scores, (1, 0)) if sink else scores).contiguous()
