"""How the running tokens see the others: their rotation, and the masks that follow from a pass's metadata."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .metadata import AttentionMetadata
from .packing import Rows, Tokens, take
from .parts.positions import Neighbourhood
from .validation import can_read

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
    # If each token sees only n keys: their flat places, (batch, length, n). Its bias is (batch, length, n, heads).
    places: Tensor | None = None


class Running(NamedTuple):
    """The tokens that still run, with all that a layer needs to know of them."""

    tokens: Tokens
    metadata: AttentionMetadata
    attention: Callable[..., Any]  # as in Transformers' `AttentionInterface`
    rotary: tuple[Tensor, Tensor] | None  # cos and sin, (count, 1, head size)
    self_mask: Mask | None
    cross_mask: Mask | None
    shows_weights: bool  # Whether the caller asked for attention's weights.


def running_tokens(tokens: Tokens, context: Any, earlier: Running | None = None) -> Running:
    """`context` is the pass, and `earlier` held these tokens and more."""
    rotary = context.rotary and (tokens.pack(context.rotary[0]), tokens.pack(context.rotary[1]))
    if earlier is not None and not tokens.moves_queries:
        own, cross = earlier.self_mask, earlier.cross_mask
        own = own and own._replace(grid=tokens.compact()[0])
        cross = cross and cross._replace(grid=tokens.compact(context.source.copies)[0])
    else:
        own = _self_attention_mask(tokens, context) if context.config.self_attention else None
        cross = None if context.source is None else _cross_attention_mask(tokens, context)
    return Running(tokens, context.metadata, context.attention, rotary, own, cross, context.recorder.attentions)


def _self_attention_mask(tokens: Tokens, context: Any) -> Mask:
    metadata, position = context.metadata, context.position
    bias, static = getattr(position, "bias", None), isinstance(metadata.past, Tensor)
    is_plain = not (metadata.causal or context.recorder.attentions) and metadata.segment_ids is None
    if is_plain and isinstance(position, Neighbourhood) and context.config._attn_implementation in ("sdpa", "eager"):
        return _window_mask(tokens, context)
    # Weights are reported at their tokens' own places, so their grid is the batch itself.
    grid, rows = tokens.compact(shrink=not context.recorder.attentions)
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
        fused = context.config._attn_implementation == "sdpa" and not context.recorder.attentions
        plain = not keys and padding is None and not mask.attention_sink
        if plain and fused and not static and metadata.past == 0 and 2 * mask.grid.length > metadata.length:
            return Mask(tokens.compact(shrink=False)[0], is_causal=True)
        keys["columns"] = torch.arange(metadata.positions.shape[1], device=metadata.positions.device)[None]
    queries = {name: metadata.new(values) for name, values in keys.items()}
    return _with_bias(mask, tokens, context, queries, keys if padding is None else {**keys, "padding": padding}, bias)


def _window_mask(tokens: Tokens, context: Any) -> Mask:
    """Each token gathers the few keys that it sees, so that the cost follows the tokens and not their square."""
    metadata, position = context.metadata, context.position
    wanted = position.around(metadata.positions)
    bias = position.bias(metadata.positions.reshape(-1, 1), wanted.flatten(0, 1).clamp(min=0))
    places, found = metadata.places_of(wanted, position.cells, tokens.batch)
    bias = bias[:, :, 0].transpose(1, 2).reshape(*wanted.shape, bias.shape[1]).to(dtype := context.score_dtype)
    bias = torch.where(found[..., None], bias, torch.finfo(dtype).min)
    return Mask(tokens.compact(shrink=False)[0], bias=bias, places=places)


def _cross_attention_mask(tokens: Tokens, context: Any) -> Mask:
    metadata, source, position = context.metadata, context.source, context.position
    grid, rows = tokens.compact(source.copies, shrink=not context.recorder.attentions)
    queries, keys = {}, {} if source.padding.mask is None else {"padding": source.padding.mask}
    if source.segment_ids is not None:
        # Each document reads the source's document of the same number, or else its last.
        own = torch.zeros_like(metadata.positions) if metadata.segment_ids is None else metadata.segment_ids
        last = source.segment_ids[:, -1:].repeat_interleave(source.copies if len(source.segment_ids) > 1 else 1, dim=0)
        queries["segment_ids"], keys["segment_ids"] = torch.minimum(metadata.new(own), last), source.segment_ids
    if (bias := getattr(position, "source_bias", None)) is not None:
        queries["positions"] = metadata.new(metadata.positions)
        keys |= {"positions": source.positions, "remaining": source.remaining()}
    return _with_bias(Mask(grid, rows, attention_sink=position.attention_sink), tokens, context, queries, keys, bias)


def _with_bias(
    mask: Mask, tokens: Tokens, context: Any, queries: dict[str, Tensor], keys: dict[str, Tensor], bias: Any
) -> Mask:
    """`queries` and `keys` hold what decides a pair's score, each as (batch or 1, places)."""
    if not keys:
        return mask
    grid, metadata, device = mask.grid, context.metadata, context.metadata.positions.device.type
    if mask.rows is not None or grid.length != tokens.length or grid.batch != tokens.batch:
        queries = {name: grid.unpack(tokens.pack(values)) for name, values in queries.items()}
    keys = {name: values if values.shape[0] == 1 else take(values, mask.rows) for name, values in keys.items()}
    dtype = context.score_dtype
    divisible = not (context.recorder.attentions or (bias and tokens.in_lockstep))  # Each block reads a bias's weights.
    if queries and divisible and can_read(metadata.positions) and grid.length > 2 * _MIN_BLOCK:
        entries = grid.batch * next(iter(keys.values())).shape[1] * (context.config.num_attention_heads if bias else 1)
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
