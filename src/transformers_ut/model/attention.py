"""How a running token sees other tokens: self-attention, cross-attention, and its neighbours in the row."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..configuration_universal_transformer import UniversalTransformerConfig
from ..errors import UsageError
from .masks import AttentionMetadata, Mask
from .modules import Dropout, new_norm
from .packing import Tokens, take
from .validation import is_exporting


class Neighbours:
    """The other tokens of a row, in one layer at one step: running, halted and cached."""

    def __init__(
        self,
        metadata: AttentionMetadata,
        earlier: Sequence[Tensor],
        update_cache: Callable[[int, Tensor], Tensor] | None,
    ) -> None:
        self._metadata, self._earlier, self._update_cache = metadata, earlier, update_cache
        self.key_values: list[Tensor] = []

    def update(self, x: Tensor) -> Tensor:
        """(count, groups, size) of the running tokens -> (batch, groups, keys, size) of all tokens.

        Each call opens the next channel: one for keys and values, one for the input of each convolution. Running tokens
        overwrite their places in it, so a halted token goes on showing what it wrote last. Padding shows zeros.
        """
        channel = len(self.key_values)
        self.key_values.append(self._metadata.tokens.overwrite(self._earlier[channel] if self._earlier else None, x))
        grid = self.key_values[channel].transpose(1, 2)
        return grid if self._update_cache is None else self._update_cache(channel, grid)

    def slide(self, x: Tensor, function: Callable[[Tensor], Tensor], before: int, after: int = 0) -> Tensor:
        """Mixes each token's row of `x`, (count, size), with the rows of its `before` and `after` neighbours.

        `function` maps (rows, before + n + after, size) to (rows, n, any size), as a convolution without padding does.
        It skips padding, and beyond a document's ends it reads zeros.
        """
        metadata, tokens = self._metadata, self._metadata.tokens
        if after and metadata.causal:
            raise UsageError(f"A causal transition cannot see the future, so `after` must be 0, got {after}.")
        row = self.update(x[:, None])[:, 0]  # (batch, keys, size)
        # A graph must serve a past of any length, even one that is shorter than the window.
        is_known = isinstance(metadata.past, int) and not (metadata.causal and is_exporting())
        if metadata.segment_ids is None and is_known and not metadata.padding.holes:
            reach = before + metadata.length
            row = row[:, -reach:]
            return tokens.pack(function(F.pad(row, (0, 0, reach - row.shape[1], after))))
        places, inside = metadata.windows(before, after)  # Each token gets a window of its own.
        return function(row.flatten(0, 1)[tokens.pack(places)] * tokens.pack(inside)[..., None])[:, 0]


def eager_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **settings: Any
) -> tuple[Tensor, Tensor]:
    if (groups := module.num_key_value_groups) > 1:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    scores = (query * settings["scaling"]) @ key.transpose(2, 3)
    scores = scores if mask is None else scores + mask
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(value.dtype)
    weights = weights * settings["running"] if "running" in settings else weights
    return (F.dropout(weights, settings["dropout"]) @ value).transpose(1, 2), weights


def _compiles_one_query(query: Tensor) -> bool:
    if not torch.compiler.is_compiling() or is_exporting() or torch.is_grad_enabled():
        return False
    return query.is_cpu and query.shape[0] == 1 and query.shape[2] == 1 and query.dtype == torch.float32


def _one_query_attention(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """SDPA written out for a scaled query of (1, heads, 1, head size), so that the compiler can fuse it."""
    grouped = (keys.shape[1], -1)
    scores = (query.unflatten(1, grouped) * keys[:, :, None]).sum(-1).flatten(1, 2)
    weights = (scores if bias is None else scores + bias[:, :, 0]).softmax(-1)
    return (weights.unflatten(1, grouped)[..., None] * values[:, :, None]).sum(-2).flatten(1, 2)[:, None]


class Attention(nn.Module):
    """Multi-head attention of the running tokens' queries over keys and values in the batch's grid."""

    is_causal = False  # Attention functions fall back on this. Ours says so in each call, or gives a mask.

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.heads, self.head_size = config.num_attention_heads, config.attention_head_size
        self.key_heads = config.num_key_value_heads or self.heads
        self.num_key_value_groups = self.heads // self.key_heads
        self.scaling = self.head_size**-0.5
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
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Mask, metadata: AttentionMetadata
    ) -> tuple[Tensor, Tensor | None]:
        running = None
        if metadata.output_attentions:
            running = metadata.tokens.padding_mask(query.device).view(mask.grid.batch, 1, -1, 1)
        query = mask.grid.unpack(query).transpose(1, 2)  # (rows, heads, grid length, head size)
        if mask.rows is not None:
            keys, values = take(keys, mask.rows), take(values, mask.rows)
        if mask.attention_sink:
            keys, values = F.pad(keys, (0, 0, 1, 0)), F.pad(values, (0, 0, 1, 0))
        if mask.of_block is None:
            mixed, weights = self._mix(query, keys, values, mask.bias, metadata, mask.is_causal, running)
        else:
            mixed, weights = self._in_blocks(query, keys, values, mask, metadata), None
        if mask.attention_sink and weights is not None:
            weights = weights[..., 1:]
        return self.out_proj(mask.grid.pack_heads(mixed)), weights

    def _mix(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        bias: Tensor | None,
        metadata: AttentionMetadata,
        is_causal: bool = False,
        running: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Given which queries are `running`, it also returns their weights."""
        name = metadata.implementation
        settings = {
            "dropout": self.dropout.p if self.training else 0.0,
            "scaling": self.scaling,
            "is_causal": is_causal,
        }
        if running is not None and name in ("sdpa", "eager"):
            return eager_attention(self, query, keys, values, bias, running=running, **settings)
        if name == "sdpa" and query.is_cpu and bias is not None and bias.requires_grad:
            # For a learned bias, SDPA falls back on a slower way to write out the same.
            return eager_attention(self, query, keys, values, bias, **settings)[0], None
        if name == "sdpa" and not settings["dropout"] and _compiles_one_query(query):
            return _one_query_attention(query * self.scaling, keys, values, bias), None
        if name == "sdpa" and query.is_cpu and query.requires_grad and query.dtype == torch.bfloat16:
            with torch.autocast("cpu", enabled=False):  # SDPA's backward pass is several times as slow in bfloat16.
                wide = query.float(), keys.float(), values.float(), None if bias is None else bias.float()
                return self._mix(*wide, metadata, is_causal)[0].to(query.dtype), None
        mixed, weights = (metadata.attention_function or eager_attention)(self, query, keys, values, bias, **settings)
        if running is not None and weights is None:
            raise UsageError(f"`attn_implementation={name!r}` returns no weights, which `output_attentions` needs.")
        return mixed, None if running is None else weights * running

    def _in_blocks(self, query: Tensor, keys: Tensor, values: Tensor, mask: Any, metadata: AttentionMetadata) -> Tensor:
        """Long rows, a block of queries at a time. The backward pass makes each block's mask again."""

        def block(query: Tensor, keys: Tensor, values: Tensor, start: int) -> Tensor:
            bias = mask.of_block(start, start + query.shape[2])
            seen = bias.shape[-1]  # It leaves out keys that lie in the future of the whole block.
            return self._mix(query, keys[:, :, :seen], values[:, :, :seen], bias, metadata)[0]

        mixed = []
        for index, part in enumerate(query.split(mask.block_size, dim=2)):
            arguments = part, keys, values, index * mask.block_size
            again = torch.is_grad_enabled()
            mixed.append(checkpoint(block, *arguments, use_reentrant=False) if again else block(*arguments))
        return torch.cat(mixed, dim=1)


def _rotate(heads: Tensor, rotary: tuple[Tensor, Tensor] | None) -> Tensor:
    if rotary is None:
        return heads
    cos, sin = rotary  # The sine's first half is negated.
    first, second = heads.chunk(2, dim=-1)  # Not `roll`, which a graph cannot trace for an unknown count.
    return torch.addcmul(heads * cos, torch.cat((second, first), dim=-1), sin).to(heads.dtype)


class SelfAttention(Attention):
    def forward(self, x: Tensor, metadata: AttentionMetadata, neighbours: Neighbours) -> tuple[Tensor, Tensor | None]:
        assert metadata.self_mask is not None
        query, key_values = self.project(x, metadata.rotary)
        keys, values = neighbours.update(key_values).chunk(2, dim=1)
        return self.attend(query, keys, values, metadata.self_mask, metadata)

    def project(self, x: Tensor, rotary: tuple[Tensor, Tensor] | None) -> Sequence[Tensor]:
        return _rotate(self.split_heads(x, self.q_proj, self.q_norm), rotary), self.key_values(x, rotary)

    def key_values(self, x: Tensor, rotary: tuple[Tensor, Tensor] | None) -> Tensor:
        """(count, width) -> (count, key heads + value heads, head size)"""
        keys = _rotate(self.split_heads(x, self.k_proj, self.k_norm), rotary)
        return torch.cat((keys, self.split_heads(x, self.v_proj)), dim=1)


class CrossAttention(Attention):
    def forward(
        self, x: Tensor, metadata: AttentionMetadata, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        assert metadata.cross_mask is not None
        return self.attend(self.split_heads(x, self.q_proj, self.q_norm), keys, values, metadata.cross_mask, metadata)

    def key_values(self, source: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The encoder's output, (batch, length, width) -> twice (batch, heads, length, head size)"""
        x = tokens.pack(source)
        keys, values = self.split_heads(x, self.k_proj, self.k_norm), self.split_heads(x, self.v_proj)
        return tokens.unpack(keys).transpose(1, 2), tokens.unpack(values).transpose(1, 2)
