"""What the running tokens have around them during one pass of a stack."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..configuration_universal_transformer import UniversalTransformerConfig
from .masks import Marks, MaskedSight, Sight
from .places import Places
from .tokens import Packed, Rows, Tokens
from .validation import can_read


class Source(NamedTuple):
    """The encoder's output, once for each `copies` consecutive rows, which share it as beams do."""

    states: Tensor
    places: Places
    copies: int = 1


class View(NamedTuple):
    """The scene as one set of running tokens has it."""

    tokens: Tokens
    places: Places
    turns: Tensor | None  # (count, 2, head size / 2): the cosines and sines of their angles
    own: Sight | None
    source: Sight | None
    implementation: str  # of attention
    function: Any  # What `AttentionInterface` has under that name; None for "eager".
    keep_weights: bool
    causal: bool


class Scene:
    """Makes the views of a pass. Masks change only when tokens halt, so the latest view is kept."""

    def __init__(
        self,
        config: UniversalTransformerConfig,
        position: Any,
        places: Places,
        source: Source | None,
        causal: bool,
        keep_weights: bool,
    ) -> None:
        self.position, self.places, self.source = position, places, source
        self.causal, self.keep_weights = causal, keep_weights
        self.heads, self.self_attention = config.num_attention_heads, config.self_attention
        self.implementation = config._attn_implementation
        self.function = ALL_ATTENTION_FUNCTIONS.get_interface(self.implementation, None)
        # Only SDPA is sure to honour `is_causal`; any other function gets the mask itself.
        self.fused = self.implementation == "sdpa" and not keep_weights
        self.turns = None
        if self.self_attention and hasattr(position, "angles"):
            angles = position.angles(places.new(places.positions))
            self.turns = torch.stack((angles.cos(), angles.sin()), dim=-2)
        self.latest: View | None = None

    def view(self, tokens: Tokens, like: Tensor) -> View:
        latest = self.latest
        if latest is not None and latest.tokens is tokens:
            return latest
        if latest is not None and not isinstance(tokens, Packed):  # Dense queries never move.
            self.latest = latest._replace(tokens=tokens)
        else:
            own = self._own_sight(tokens, like) if self.self_attention else None
            source = None if self.source is None else self._source_sight(tokens, self.source, like)
            lasting = self.implementation, self.function, self.keep_weights, self.causal
            self.latest = View(tokens, self.places, self.turns_of(tokens), own, source, *lasting)
        return self.latest

    def turns_of(self, tokens: Tokens) -> Tensor | None:
        return None if self.turns is None else tokens.pack(self.turns)

    def _own_sight(self, tokens: Tokens, like: Tensor) -> Sight:
        places, bias = self.places, getattr(self.position, "bias", None)
        static = isinstance(places.past, Tensor)
        # Weights are reported at their tokens' own places, so their grid is the batch itself.
        grid, rows = tokens.compact(shrink=not self.keep_weights)
        # Padding on the right lies in the future, which a causal stack hides anyway.
        real = places.padding.real if places.padding.gaps or not self.causal else None
        future = self.causal and (static or places.length > 1)
        if real is None and bias is None and places.documents is None and not self.position.resting_key:
            if not future:
                return Sight(grid, rows)
            if self.fused and not static and places.past == 0 and 2 * grid.length > places.length:
                return Sight(tokens.compact(shrink=False)[0], is_causal=True)
        columns = torch.arange(places.positions.shape[1], device=like.device)[None] if future else None
        keys = Marks(columns, places.documents, None if bias is None else places.positions, real)
        return self._masked(tokens, grid, rows, keys._replace(real=None).map(places.new), keys, bias, like)

    def _source_sight(self, tokens: Tokens, source: Source, like: Tensor) -> Sight:
        places, seen, bias = self.places, source.places, getattr(self.position, "source_bias", None)
        grid, rows = tokens.compact(source.copies, shrink=not self.keep_weights)
        if seen.padding.real is None and seen.documents is None and bias is None and not self.position.resting_key:
            return Sight(grid, rows)
        queries, keys = Marks(), Marks(documents=seen.documents, real=seen.padding.real)
        if seen.documents is not None:
            # Each document reads the source's document of the same number, or else its last.
            own = torch.zeros_like(places.positions) if places.documents is None else places.documents
            last = seen.documents[:, -1:].repeat_interleave(source.copies if seen.documents.shape[0] > 1 else 1, dim=0)
            queries = Marks(documents=torch.minimum(places.new(own), last))
        if bias is not None:
            queries = queries._replace(positions=places.new(places.positions))
            keys = keys._replace(positions=seen.positions, remaining=seen.remaining())
        return self._masked(tokens, grid, rows, queries, keys, bias, like)

    def _masked(
        self, tokens: Tokens, grid: Tokens, rows: Rows, queries: Marks, keys: Marks, bias: Any, like: Tensor
    ) -> Sight:
        if rows is not None or grid.length != tokens.length or grid.batch != tokens.batch:
            queries = queries.map(lambda mark: grid.unpack(tokens.pack(mark)))
        in_blocks = can_read(like) and not self.keep_weights
        return MaskedSight(grid, rows, queries, keys, bias).prepare(
            like, self.heads, self.position.resting_key, in_blocks
        )
