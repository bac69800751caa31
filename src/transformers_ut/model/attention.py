"""Self-attention and cross-attention for the running tokens, through Transformers' `AttentionInterface`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..configuration_universal_transformer import UniversalTransformerConfig
from .dropout import Dropout
from .linear import is_one_row_in_graph, project
from .neighbours import Neighbours
from .scene import View
from .tokens import Tokens, take


def eager_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **settings: Any
) -> Any:
    if (groups := module.num_key_value_groups) > 1:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    scores = (query * settings["scaling"]) @ key.transpose(2, 3)
    scores = scores if mask is None else scores + mask
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(value.dtype)
    weights = weights * settings["running"] if "running" in settings else weights
    return (F.dropout(weights, settings["dropout"]) @ value).transpose(1, 2), weights


def _for_one_query(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """SDPA written out, for a scaled query of (1, heads, 1, head size)."""
    grouped = (keys.shape[1], -1)
    scores = (query.unflatten(1, grouped) * keys[:, :, None]).sum(-1).flatten(1, 2)
    weights = (scores if mask is None else scores + mask[:, :, 0]).softmax(-1)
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
        self.q_proj = nn.Linear(config.hidden_size, self.heads * self.head_size, config.use_bias)
        self.k_proj = nn.Linear(config.hidden_size, self.key_heads * self.head_size, config.use_bias)
        self.v_proj = nn.Linear(config.hidden_size, self.key_heads * self.head_size, config.use_bias)
        self.out_proj = nn.Linear(self.heads * self.head_size, config.hidden_size, config.use_bias)

    def split_heads(self, x: Tensor, *layers: nn.Module) -> Tensor:
        """(count, width) -> (count, the heads of each layer, head size)"""
        projected = project(x, *layers)
        return projected.view(x.shape[0], projected.shape[1] // self.head_size, self.head_size)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, sight: Any, view: View) -> tuple[Tensor, Any]:
        running = view.tokens.marks(query).view(sight.grid.batch, 1, -1, 1) if view.keep_weights else None
        query = sight.grid.unpack(query).transpose(1, 2)  # (rows, heads, grid length, head size)
        if sight.rows is not None:
            keys, values = take(keys, sight.rows), take(values, sight.rows)
        if sight.resting_key:
            keys, values = F.pad(keys, (0, 0, 1, 0)), F.pad(values, (0, 0, 1, 0))
        if sight.block:
            mixed, weights = self._in_blocks(query, keys, values, sight, view), None
        else:
            mixed, weights = self._mix(query, keys, values, sight.mask, sight.is_causal, view, running)
        if sight.resting_key and weights is not None:
            weights = weights[..., 1:]
        return project(sight.grid.pack_heads(mixed), self.out_proj), weights

    def _mix(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        is_causal: bool,
        view: View,
        running: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Given which queries are `running`, it also returns their weights."""
        dropout = self.dropout.p if self.training else 0.0
        settings = {"dropout": dropout, "scaling": self.scaling, "is_causal": is_causal}
        if running is not None and view.implementation in ("sdpa", "eager"):
            return eager_attention(self, query, keys, values, mask, running=running, **settings)
        if view.implementation == "sdpa" and is_one_row_in_graph(query) and query.shape[2] == 1 and not dropout:
            return _for_one_query(query * self.scaling, keys, values, mask), None
        mixed, weights = (view.function or eager_attention)(self, query, keys, values, mask, **settings)
        if running is not None and weights is None:
            name = view.implementation
            raise ValueError(f"`attn_implementation={name!r}` returns no weights, which `output_attentions` needs.")
        return mixed, None if running is None else weights * running

    def _in_blocks(self, query: Tensor, keys: Tensor, values: Tensor, sight: Any, view: View) -> Tensor:
        """Long rows, a block of queries at a time. The backward pass makes each block's mask again."""
        places = view.places
        in_place = (
            sight.keys.columns is not None and isinstance(places.past, int) and sight.grid.length == places.length
        )

        def block(query: Tensor, keys: Tensor, values: Tensor, start: int) -> Tensor:
            end = start + query.shape[2]
            reach = int(places.past) + end if in_place else keys.shape[2] - sight.resting_key  # Later keys are hidden.
            seen = slice(reach + sight.resting_key)
            mask = sight.part(start, end, reach)
            return self._mix(query, keys[:, :, seen], values[:, :, seen], mask, False, view)[0]

        mixed = []
        for number, part in enumerate(query.split(sight.block, dim=2)):
            arguments = part, keys, values, number * sight.block
            again = torch.is_grad_enabled()
            mixed.append(checkpoint(block, *arguments, use_reentrant=False) if again else block(*arguments))
        return torch.cat(mixed, dim=1)


class SelfAttention(Attention):
    def forward(self, x: Tensor, view: View, neighbours: Neighbours) -> tuple[Tensor, Tensor | None]:
        heads = self._rotate(self.split_heads(x, self.q_proj, self.k_proj, self.v_proj), view.turns)
        query, shown = heads.split_with_sizes((self.heads, 2 * self.key_heads), dim=1)
        keys, values = neighbours.share(shown).chunk(2, dim=1)
        return self.attend(query, keys, values, view.own, view)

    def keys_and_values(self, x: Tensor, turns: Tensor | None) -> Tensor:
        return self._rotate(self.split_heads(x, self.k_proj, self.v_proj), turns)

    def _rotate(self, heads: Tensor, turns: Tensor | None) -> Tensor:
        """Turns all but the values, which come last."""
        if turns is None:
            return heads
        cos, sin = turns.to(heads.dtype).split(1, dim=1)
        first, second = heads[:, : -self.key_heads].chunk(2, dim=-1)
        turned = torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)
        return torch.cat((turned, heads[:, -self.key_heads :]), dim=1)


class CrossAttention(Attention):
    def forward(self, x: Tensor, view: View, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.attend(self.split_heads(x, self.q_proj), keys, values, view.source, view)

    def keys_and_values(self, source: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The encoder's output, (batch, length, width) -> twice (batch, heads, length, head size)"""
        matrix = tokens.pack(source)
        keys, values = (self.split_heads(matrix, layer) for layer in (self.k_proj, self.v_proj))
        return tokens.unpack(keys).transpose(1, 2), tokens.unpack(values).transpose(1, 2)
