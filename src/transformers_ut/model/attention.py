"""How a running token sees other tokens: self-attention, cross-attention, and its neighbours in the row."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..configuration_universal_transformer import UniversalTransformerConfig
from ..errors import UsageError
from .masks import Mask, Running
from .modules import Dropout, new_norm
from .packing import Tokens, take
from .validation import is_exporting


class Neighbours:
    """The other tokens of a row, in one layer at one step: running, halted and cached."""

    def __init__(
        self, running: Running, earlier: Sequence[Tensor], update_cache: Callable[[int, Tensor], Tensor] | None
    ) -> None:
        self._running, self._earlier, self._update_cache = running, earlier, update_cache
        self.key_values: list[Tensor] = []

    def update(self, x: Tensor) -> Tensor:
        """(count, groups, size) of the running tokens -> (batch, groups, keys, size) of all tokens.

        Each call opens the next channel: one for keys and values, one for the input of each convolution. Running tokens
        overwrite their places in it, so a halted token goes on showing what it wrote last. Padding shows zeros.
        """
        channel = len(self.key_values)
        self.key_values.append(self._running.tokens.overwrite(self._earlier[channel] if self._earlier else None, x))
        grid = self.key_values[channel].transpose(1, 2)
        return grid if self._update_cache is None else self._update_cache(channel, grid)

    def slide(self, x: Tensor, function: Callable[[Tensor], Tensor], before: int, after: int = 0) -> Tensor:
        """Mixes each token's row of `x`, (count, size), with the rows of its `before` and `after` neighbours.

        `function` maps (rows, before + n + after, size) to (rows, n, any size), as a convolution without padding does.
        It skips padding, and beyond a document's ends it reads zeros.
        """
        metadata, tokens = self._running.metadata, self._running.tokens
        if after and metadata.causal:
            raise UsageError(f"A causal transition cannot see the future, so `after` must be 0, got {after}.")
        row = self.update(x[:, None])[:, 0]  # (batch, keys, size)
        # A graph must serve a past of any length, even one that is shorter than the window.
        is_known = isinstance(metadata.past, int) and not (metadata.causal and is_exporting())
        if metadata.segment_ids is None and is_known and not metadata.padding.holes:
            reach = before + metadata.length
            row = row[:, -reach:]
            return tokens.pack(function(F.pad(row, (0, 0, reach - row.shape[1], after))))
        places, inside = metadata.windows(tokens.batch, before, after)  # Each token gets a window of its own.
        return function(row.flatten(0, 1)[tokens.pack(places)] * tokens.pack(inside)[..., None])[:, 0]


def eager_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **settings: Any
) -> tuple[Tensor, Tensor]:
    if (groups := module.num_key_value_groups) > 1:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    scores = (query * settings["scaling"]) @ key.transpose(2, 3)
    scores = scores if mask is None else scores + mask
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(value.dtype)
    if (runs := settings.get("runs")) is not None:  # Here, so that the weights that a caller sees get a gradient.
        weights = weights * runs
    return (F.dropout(weights, settings["dropout"]) @ value).transpose(1, 2), weights


class Attention(nn.Module):
    """Multi-head attention of the running tokens' queries over keys and values in the batch's grid."""

    is_causal = False  # Attention functions fall back on this. Ours says so in each call, or gives a mask.

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.heads, self.head_size = config.num_attention_heads, config.attention_head_size
        self.key_heads = config.num_key_value_heads or self.heads
        self.num_key_value_groups = self.heads // self.key_heads
        self.dropout = Dropout(config, "attention_dropout")
        width, queries, keys = config.hidden_size, self.heads * self.head_size, self.key_heads * self.head_size
        self.q_proj = nn.Linear(width, queries, config.use_bias or config.qk_bias)
        self.k_proj = nn.Linear(width, keys, config.use_bias or config.qk_bias)
        self.v_proj = nn.Linear(width, keys, config.use_bias)
        self.out_proj = nn.Linear(queries, width, config.use_bias)
        self.q_norm = self.k_norm = None
        if config.qk_norm is not None:
            sizes = (self.head_size, self.head_size) if config.qk_norm == "head" else (queries, keys)
            self.q_norm, self.k_norm = (new_norm(config, size) for size in sizes)

    def split_heads(self, x: Tensor, projection: nn.Module, norm: Any = None) -> Tensor:
        """(count, width) -> (count, heads, head size)"""
        projected = projection(x)
        if norm is not None:
            groups = projected.unflatten(1, (-1, norm.normalized_shape[0]))
            projected = norm(groups.to(x.dtype)).to(projected.dtype).flatten(1)
        return projected.view(x.shape[0], projected.shape[1] // self.head_size, self.head_size)

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Mask, running: Running, slot: Any = None
    ) -> tuple[Tensor, Tensor | None]:
        """`slot` numbers this layer at this step, for an attention function that keeps the keys itself."""
        if mask.places is not None:
            return self.out_proj(self._attend_around(query, keys, values, mask)), None
        query = mask.grid.unpack(query).transpose(1, 2)  # (rows, heads, grid length, head size)
        if mask.rows is not None:
            keys, values = take(keys, mask.rows), take(values, mask.rows)
        if mask.attention_sink:
            keys, values = F.pad(keys, (0, 0, 1, 0)), F.pad(values, (0, 0, 1, 0))
        # Not an attribute: a compiler makes a symbol of a float that differs between models, and its loop takes none.
        scaling, dropout = self.head_size**-0.5, self.dropout.p if self.training else 0.0
        settings = {"dropout": dropout, "scaling": scaling, "is_causal": mask.is_causal, "slot": slot}
        function = running.attention if mask.of_block is None else partial(_in_blocks, running.attention, mask)
        if running.shows_weights:  # A token that does not run looks nowhere.
            settings["runs"] = running.tokens.padding_mask(query.device).view(mask.grid.batch, 1, -1, 1)
        mixed, weights = function(self, query, keys, values, mask.bias, **settings)
        if running.shows_weights and weights is not None and function is not eager_attention:
            weights = weights * settings["runs"]
        if mask.attention_sink and weights is not None:
            weights = weights[..., 1:]
        return self.out_proj(mask.grid.pack(mixed).flatten(1)), weights

    def _attend_around(self, query: Tensor, keys: Tensor, values: Tensor, mask: Any) -> Tensor:
        """Each token gathers the n keys that it sees, as (n, count, width). A head alone would be too narrow."""
        places, heads = mask.grid.pack(mask.places).T, torch.arange(self.heads, device=query.device)
        if (groups := self.num_key_value_groups) > 1:
            keys, values = keys.repeat_interleave(groups, dim=1), values.repeat_interleave(groups, dim=1)
        keys, values = (x.transpose(1, 2).flatten(2).flatten(0, 1) for x in (keys, values))
        keys, values = (x.index_select(0, places.flatten()).view(*places.shape, x.shape[1]) for x in (keys, values))
        channels = (heads[:, None] == torch.arange(keys.shape[2], device=query.device) // self.head_size).to(
            query.dtype
        )
        scores = (query.flatten(1) * self.head_size**-0.5 * keys) @ channels.T + mask.grid.pack(mask.bias).transpose(
            0, 1
        )
        scores = F.pad(scores, (0, 0, 0, 0, 1, 0))  # the sink
        weights = scores.softmax(0, dtype=torch.promote_types(scores.dtype, torch.float32))[1:].to(values.dtype)
        return ((self.dropout(weights) @ channels) * values).sum(0).to(query.dtype)


def _in_blocks(
    function: Any, mask: Any, module: Any, query: Tensor, keys: Tensor, values: Tensor, _: Any, **settings: Any
) -> tuple[Tensor, None]:
    """Long rows, a block of queries at a time. The backward pass makes each block's mask again."""

    def block(query: Tensor, keys: Tensor, values: Tensor, start: int) -> Tensor:
        bias = mask.of_block(start, start + query.shape[2]).to(query.device)
        seen = bias.shape[-1]  # It leaves out keys that lie in the future of the whole block.
        return function(module, query, keys[:, :, :seen], values[:, :, :seen], bias, **settings)[0]

    mixed = []
    for index, part in enumerate(query.split(mask.block_size, dim=2)):
        arguments = part, keys, values, index * mask.block_size
        again = torch.is_grad_enabled()
        mixed.append(checkpoint(block, *arguments, use_reentrant=False) if again else block(*arguments))
    return torch.cat(mixed, dim=1), None


def _rotate(heads: Tensor, rotary: tuple[Tensor, Tensor] | None) -> Tensor:
    if rotary is None:
        return heads
    cos, sin = rotary  # The sine's first half is negated.
    first, second = heads.chunk(2, dim=-1)  # Not `roll`, which a graph cannot trace for an unknown count.
    return torch.addcmul(heads * cos, torch.cat((second, first), dim=-1), sin).to(heads.dtype)


class SelfAttention(Attention):
    def forward(self, x: Tensor, running: Running, neighbours: Neighbours, slot: Any) -> tuple[Tensor, Tensor | None]:
        assert running.self_mask is not None
        query = _rotate(self.split_heads(x, self.q_proj, self.q_norm), running.rotary)
        keys, values = neighbours.update(self.key_values(x, running.rotary)).chunk(2, dim=1)
        return self.attend(query, keys, values, running.self_mask, running, slot)

    def key_values(self, x: Tensor, rotary: tuple[Tensor, Tensor] | None) -> Tensor:
        """(count, width) -> (count, key heads + value heads, head size)"""
        keys = _rotate(self.split_heads(x, self.k_proj, self.k_norm), rotary)
        return torch.cat((keys, self.split_heads(x, self.v_proj)), dim=1)

    halted_key_values = key_values  # from outside `forward`, and so with hooks of its own if this module is sharded


class CrossAttention(Attention):
    def forward(self, x: Tensor, running: Running, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor | None]:
        assert running.cross_mask is not None
        return self.attend(self.split_heads(x, self.q_proj, self.q_norm), keys, values, running.cross_mask, running)

    def source_key_values(self, source: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The encoder's output, (batch, length, width) -> twice (batch, heads, length, head size)"""
        x = tokens.pack(source)
        keys, values = self.split_heads(x, self.k_proj, self.k_norm), self.split_heads(x, self.v_proj)
        return tokens.unpack(keys).transpose(1, 2), tokens.unpack(values).transpose(1, 2)
