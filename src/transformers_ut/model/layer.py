"""One layer, and a block of them during a pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..configuration_universal_transformer import UniversalTransformerConfig
from .attention import CrossAttention, Neighbours, SelfAttention
from .masks import Running
from .modules import Dropout, new_norm
from .packing import Tokens

# For each layer, what all tokens of the pass last showed to the others: keys and values, then each convolution's input.
KeyValues = tuple[tuple[Tensor, ...], ...]

# Where a sublayer f has its first and second norm, in `sum`(x + `output`(f(`input`(x)))).
_NORM_POSITIONS = {
    "pre": ("input",),
    "post": ("sum",),
    "output": ("output",),
    "sandwich": ("input", "output"),
    "pre_post": ("input", "sum"),
}


class Layer(GradientCheckpointingLayer):
    """Self-attention, cross-attention and the transition, each with a residual, dropout and its norms."""

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__()
        self.norm_names: dict[tuple[str, str], str] = {}
        self.self_attn = SelfAttention(config) if config.self_attention else None
        self._add_norms(config, "self_attn")
        self.cross_attn = CrossAttention(config) if causal and config.is_encoder_decoder else None
        self._add_norms(config, "cross_attn")
        self.transition = config.part("transition")(config, causal)
        self._add_norms(config, "transition")
        self.dropout = Dropout(config)

    def _add_norms(self, config: UniversalTransformerConfig, sublayer: str) -> None:
        if getattr(self, sublayer) is not None:
            for place, suffix in zip(_NORM_POSITIONS[config.norm_position], ("_norm", "_post_norm"), strict=False):
                self.norm_names[sublayer, place] = sublayer + suffix
                self.add_module(sublayer + suffix, new_norm(config))

    def forward(
        self,
        x: Tensor,
        running: Running,
        key_values: tuple[Tensor, ...],
        source_key_values: tuple[Tensor, ...],
        update_cache: Callable[[int, Tensor], Tensor] | None,
        slot: Any,
    ) -> tuple[Tensor, tuple[Tensor, ...], Tensor | None, Tensor | None]:
        """(count, width) -> the same, the new keys and values, and both attentions' weights.

        It changes none of its arguments, since activation checkpointing runs it again.
        """
        neighbours = Neighbours(running, key_values, update_cache)
        weights = cross_weights = None
        if self.self_attn is not None:
            update, weights = self.self_attn(self.norm("self_attn", "input", x), running, neighbours, slot)
            x = self._residual("self_attn", x, update)
        if self.cross_attn is not None:
            update, cross_weights = self.cross_attn(self.norm("cross_attn", "input", x), running, *source_key_values)
            x = self._residual("cross_attn", x, update)
        x = self._residual("transition", x, self.transition(self.norm("transition", "input", x), neighbours))
        return x, tuple(neighbours.key_values), weights, cross_weights

    def halted_key_values(self, x: Tensor, rotary: tuple[Tensor, Tensor] | None) -> Tensor:
        """What tokens show from now on, unless `halted_keys` is "last". `x` is what their next step would have read."""
        assert self.self_attn is not None
        return self.self_attn.halted_key_values(self.norm("self_attn", "input", x), rotary)

    def source_key_values(self, source: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        assert self.cross_attn is not None
        return self.cross_attn.source_key_values(source, tokens)

    def norm(self, sublayer: str, place: str, x: Tensor) -> Tensor:
        name = self.norm_names.get((sublayer, place))
        return x if name is None else self._modules[name](x)  # type: ignore[misc]

    def _residual(self, sublayer: str, x: Tensor, update: Tensor) -> Tensor:
        if (sublayer, "output") in self.norm_names:
            update = self.norm(sublayer, "output", update.to(x.dtype))
        return self.norm(sublayer, "sum", x + (self.dropout(update) if self.training else update))


class Layers(nn.ModuleList):
    def forward(self) -> None:
        """A `Block` calls the layers. But FSDP's policy by size fails on a list that has no `forward`."""


class Block(NamedTuple):
    """Layers that run one after the other, with their caches and their keys and values of the encoder's output."""

    layers: Sequence[Any]
    source_key_values: KeyValues
    caches: Sequence[Any]  # empty without a cache
    first_slot: int  # A slot is a layer at a step. They are numbered in the order in which a token passes them.
    recorder: Any  # if the caller asked for the layers' states or weights
    stride: int = 1  # how many blocks take turns

    def __call__(
        self, x: Tensor, running: Running, key_values: KeyValues = (), turn: Any = 1
    ) -> tuple[Tensor, KeyValues]:
        """`turn` counts this block's own steps, from 1."""
        updated, slot = [], self.first_slot + (turn - 1) * self.stride * len(self.layers)
        for index, layer in enumerate(self.layers):
            update_cache = partial(self.caches[index].write, turn) if self.caches else None
            earlier, source = key_values[index] if key_values else (), self.source_key_values[index]
            x, latest, *weights = layer(x, running, earlier, source, update_cache, slot + index)
            updated.append(latest)
            if self.recorder is not None:
                self.recorder.add_layer(x, running, *weights)
        return x, tuple(updated)

    def halt(self, x: Tensor, tokens: Tokens, rotary: tuple[Tensor, Tensor] | None, key_values: KeyValues) -> KeyValues:
        """Replaces the keys and values of tokens that have halted."""
        rotary = rotary and (tokens.pack(rotary[0]), tokens.pack(rotary[1]))
        return tuple(
            (tokens.overwrite(held, layer.halted_key_values(x, rotary)), *others)
            for layer, (held, *others) in zip(self.layers, key_values, strict=True)
        )

    def close(self, turns: Any, key_values: KeyValues, length: int) -> None:
        """Ends the pass. Later tokens may think longer, and find these keys and values in the cache."""
        for cache, channels in zip(self.caches, key_values or [()] * len(self.caches), strict=True):
            frozen = [grid.transpose(1, 2) for grid in channels]
            for channel, grid in enumerate(frozen if (turns == 0) is True else ()):  # Only a write makes room.
                cache.write(1, channel, grid)
            cache.close(turns, frozen, length)
