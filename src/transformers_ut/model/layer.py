"""One layer of the tied block."""

from typing import NamedTuple

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..configuration_universal_transformer import UniversalTransformerConfig
from .attention import CrossAttention, SelfAttention
from .dropout import Dropout
from .neighbours import Keep, Neighbours
from .scene import View


def new_norm(config: UniversalTransformerConfig, width: int | None = None) -> nn.Module:
    if config.norm_type == "rms":
        return nn.RMSNorm(width or config.hidden_size, config.norm_eps)
    return nn.LayerNorm(width or config.hidden_size, config.norm_eps, bias=config.use_bias)


class Store(NamedTuple):
    """What one layer has of the other tokens."""

    held: tuple[Tensor, ...] = ()  # What each token last showed, by channel. Keys and values come first.
    source: tuple[Tensor, ...] = ()  # The keys and values of the encoder's output.
    keep: Keep | None = None


class Layer(GradientCheckpointingLayer):
    """Self-attention, cross-attention and the transition, each with a residual, dropout and a norm."""

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__()
        self.config, self.pre_norm = config, config.norm_position == "pre"
        self.self_attn = SelfAttention(config) if config.self_attention else None
        if self.self_attn is not None:
            self.self_attn_norm = new_norm(config)
        self.cross_attn = CrossAttention(config) if causal and config.is_encoder_decoder else None
        if self.cross_attn is not None:
            self.cross_attn_norm = new_norm(config)
        self.transition = config.part("transition")(config, causal)
        self.transition_norm = new_norm(config)
        self.dropout = Dropout(config)

    def forward(
        self, x: Tensor, view: View, store: Store
    ) -> tuple[Tensor, tuple[Tensor, ...], Tensor | None, Tensor | None]:
        """The new state, what the tokens now show, and both attentions' weights.

        It changes none of its arguments, since activation checkpointing runs it again.
        """
        neighbours = Neighbours(view, store.held, store.keep)
        weights = cross_weights = None
        if self.self_attn is not None:
            update, weights = self.self_attn(self._read(x, self.self_attn_norm), view, neighbours)
            x = self._add(x, update, self.self_attn_norm)
        if self.cross_attn is not None:
            update, cross_weights = self.cross_attn(self._read(x, self.cross_attn_norm), view, *store.source)
            x = self._add(x, update, self.cross_attn_norm)
        update = self.transition(self._read(x, self.transition_norm), neighbours)
        return self._add(x, update, self.transition_norm), tuple(neighbours.shown), weights, cross_weights

    def keys_and_values(self, x: Tensor, turns: Tensor | None) -> Tensor:
        assert self.self_attn is not None
        return self.self_attn.keys_and_values(self._read(x, self.self_attn_norm), turns)

    def _read(self, x: Tensor, norm: nn.Module) -> Tensor:
        return norm(x) if self.pre_norm else x

    def _add(self, x: Tensor, update: Tensor, norm: nn.Module) -> Tensor:
        x = x + (self.dropout(update) if self.training else update)
        return x if self.pre_norm else norm(x)
