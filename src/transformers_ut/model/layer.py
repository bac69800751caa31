"""One layer, and a block of them during a pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers.cache_utils import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from ..configuration_universal_transformer import UniversalTransformerConfig
from .attention import CrossAttention, Neighbours, SelfAttention
from .cache import cache_layers
from .masks import AttentionMetadata
from .modules import Dropout, new_norm
from .packing import Tokens, lay_out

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
        metadata: AttentionMetadata,
        key_values: tuple[Tensor, ...],
        source_key_values: tuple[Tensor, ...],
        update_cache: Callable[[int, Tensor], Tensor] | None,
    ) -> tuple[Tensor, tuple[Tensor, ...], Tensor | None, Tensor | None]:
        """(count, width) -> the same, the new keys and values, and both attentions' weights.

        It changes none of its arguments, since activation checkpointing runs it again.
        """
        neighbours = Neighbours(metadata, key_values, update_cache)
        weights = cross_weights = None
        if self.self_attn is not None:
            update, weights = self.self_attn(self.norm("self_attn", "input", x), metadata, neighbours)
            x = self._residual("self_attn", x, update)
        if self.cross_attn is not None:
            update, cross_weights = self.cross_attn(self.norm("cross_attn", "input", x), metadata, *source_key_values)
            x = self._residual("cross_attn", x, update)
        x = self._residual("transition", x, self.transition(self.norm("transition", "input", x), neighbours))
        return x, tuple(neighbours.key_values), weights, cross_weights

    def norm(self, sublayer: str, place: str, x: Tensor) -> Tensor:
        name = self.norm_names.get((sublayer, place))
        return x if name is None else self._modules[name](x)  # type: ignore[misc]

    def _residual(self, sublayer: str, x: Tensor, update: Tensor) -> Tensor:
        if (sublayer, "output") in self.norm_names:
            update = self.norm(sublayer, "output", update.to(x.dtype))
        return self.norm(sublayer, "sum", x + (self.dropout(update) if self.training else update))


class Block(NamedTuple):
    """Layers that run one after the other, with their caches and their keys and values of the encoder's output."""

    layers: Sequence[Any]
    source_key_values: KeyValues
    caches: Sequence[Any]  # empty without a cache
    recorder: Any

    def __call__(
        self, x: Tensor, metadata: AttentionMetadata, key_values: KeyValues, step: Any
    ) -> tuple[Tensor, KeyValues]:
        updated = []
        for index, layer in enumerate(self.layers):
            update_cache = partial(self.caches[index].write, step) if self.caches else None
            earlier = key_values[index] if key_values else ()
            x, latest, *weights = layer(x, metadata, earlier, self.source_key_values[index], update_cache)
            updated.append(latest)
            if self.recorder is not None:
                self.recorder.add_layer(x, metadata.tokens, *weights)
        return x, tuple(updated)

    def once(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        x, key_values = self(x, metadata, (), 1)
        self.close(1, key_values, metadata.length)
        return x

    def project_halted(
        self, x: Tensor, tokens: Tokens, metadata: AttentionMetadata, key_values: KeyValues
    ) -> KeyValues:
        """Gives halted tokens the keys and values that every layer makes of `x`."""
        if self.layers[0].self_attn is None:
            return key_values
        rotary = metadata.rotary_of(tokens)
        return tuple(
            (tokens.overwrite(held, layer.self_attn.key_values(layer.norm("self_attn", "input", x), rotary)), *others)
            for layer, (held, *others) in zip(self.layers, key_values, strict=True)
        )

    def close(self, step: int, key_values: KeyValues, length: int) -> None:
        """Ends the pass after `step`. Later tokens may think longer, and find these keys and values in the cache."""
        for cache, channels in zip(self.caches, key_values, strict=False):
            cache.close(step, [grid.transpose(1, 2) for grid in channels], length)


def new_blocks(
    recurrence: Any, metadata: AttentionMetadata, source: Tensor | None, cache: Cache | None, recorder: Any
) -> tuple[Block, Block, Block, Block]:
    """The prelude, the looped block, the coda, and the coda again for reading the head in mid-loop."""
    layers = [*recurrence.prelude, *recurrence.layers, *recurrence.coda]
    caches, source_caches = ([], []) if cache is None else cache_layers(cache)
    sources: list[tuple[Tensor, ...]] = [()] * len(layers)
    if source is not None and metadata.source is not None:
        if source_caches and source_caches[0].is_initialized:
            sources = [(kept.keys, kept.values) for kept in source_caches]
        else:
            tokens = lay_out(source, metadata.source.padding.mask, metadata.source.padding.lengths)
            sources = [layer.cross_attn.key_values(source, tokens) for layer in layers]
            for index, kept in enumerate(source_caches):
                sources[index] = kept.keep(*sources[index], metadata.copies)
    looped, coda, end = len(recurrence.prelude), len(layers) - len(recurrence.coda), len(layers)
    return (
        Block(layers[:looped], tuple(sources[:looped]), caches[:looped], recorder),
        Block(layers[looped:coda], tuple(sources[looped:coda]), caches[looped:coda], recorder),
        Block(layers[coda:], tuple(sources[coda:]), caches[coda:end], recorder),
        Block(layers[coda:], tuple(sources[coda:]), caches[end:], None),
    )
