"""The ways to tell the block where a token stands."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...configuration_universal_transformer import UniversalTransformerConfig, check_count
from ..validation import Ids, can_read, inspect_inputs
from .registry import Part, register_part


def _frequencies(width: int, base: float, device: torch.device) -> Tensor:
    values = [base ** (-channel / width) for channel in range(0, width, 2)]
    return torch.tensor(values, dtype=torch.float32, device=device)


@lru_cache(maxsize=16)
def _kept_frequencies(width: int, base: float, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return _frequencies(width, base, device)


def _angles(positions: Tensor, width: int, base: float) -> Tensor:
    """(...) -> (..., width / 2), in float32 whatever the model's precision: half floats cannot count far."""
    lasting = can_read(positions) and type(positions) is Tensor
    return positions[..., None] * (_kept_frequencies if lasting else _frequencies)(width, base, positions.device)


def sinusoid(positions: Tensor, width: int, base: float) -> Tensor:
    """The paper's signal: sines in the even channels, cosines in the odd ones."""
    angles = _angles(positions, width, base)
    return torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(-2)[..., :width]


class PositionEmbedding(Part):
    """A subclass defines any of the five methods below. Positions are integers, (rows, tokens); rows can be 1.

    start(positions) -> (rows, tokens, embedding width), added to the embeddings once.
    signal(positions) -> (rows, tokens, width), added to the state before every step.
    angles(positions) -> (rows, tokens, head size / 2), by which self-attention turns queries and keys.
    bias(queries, keys) -> (rows, heads or 1, queries, keys), added to the scores of self-attention.
    source_bias(queries, keys, remaining) -> the same for cross-attention; `remaining` counts the keys from their end.
    """

    start: Callable[[Tensor], Tensor]
    signal: Callable[[Tensor], Tensor]
    angles: Callable[[Tensor], Tensor]
    bias: Callable[[Tensor, Tensor], Tensor]
    source_bias: Callable[[Tensor, Tensor, Tensor], Tensor]

    resting_key = False  # Whether attention has one more key, with a score and a value of zero.
    restarts = True  # Whether it honours `position_restart_token_id`.
    stored_as = "position"  # Its name in the state dict.

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        if config.position_restart_token_id is not None and not cls.restarts:
            raise ValueError(
                "`position_restart_token_id` must be None unless `position_embedding` can restart, as 'sinusoidal' "
                f"and 'aligned' can, got {config.position_restart_token_id}."
            )
        if hasattr(cls, "angles") and (size := config.attention_head_size) % 2:
            name = "hidden_size / num_attention_heads" if config.head_size is None else "head_size"
            raise ValueError(f"`{name}` must be even for rotary positions, got {size}.")


class Sinusoidal(PositionEmbedding):
    """The paper's: a sinusoid of the position, added at every step."""

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.width, self.base = config.hidden_size, config.sinusoid_base

    def signal(self, positions: Tensor) -> Tensor:
        return sinusoid(positions, self.width, self.base)


class RelativeBias(PositionEmbedding):
    """A learned attention bias per head for each bucket of distances: one bucket each when near, then ever wider."""

    restarts = False
    stored_as = "relative"
    buckets = 32
    max_distance = 128

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.causal = causal
        if config.self_attention:
            self.table = nn.Embedding(self.buckets, config.num_attention_heads)

    def bias(self, queries: Tensor, keys: Tensor) -> Tensor:
        far, span = self.max_distance, self.buckets if self.causal else self.buckets // 2
        near = span // 2
        ahead = torch.arange(-far, far + 1, device=keys.device)
        distance = ahead.abs()
        spread = (distance.clamp(min=near).float() / near).log() / math.log(far / near)
        bucket = torch.where(distance < near, distance, (near + (spread * near).long()).clamp(max=span - 1))
        by_distance = self.table(bucket if self.causal else bucket + span * (ahead > 0))
        return _look_up(by_distance, keys[:, None, :] - queries[:, :, None])


def _look_up(table: Tensor, ahead: Tensor) -> Tensor:
    """(2n + 1, heads) for the distances -n to n, at (rows, Q, K) -> (rows, heads, Q, K). Further ones get the ends'."""
    reach = table.shape[0] // 2
    return F.embedding(ahead.clamp(-reach, reach) + reach, table).permute(0, 3, 1, 2)


class Rotary(PositionEmbedding):
    """Channels j and j + half of each query and key turn together, by an angle in proportion to the position."""

    restarts = False

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.size, self.base = config.attention_head_size, config.sinusoid_base

    def angles(self, positions: Tensor) -> Tensor:
        return _angles(positions, self.size, self.base)


class Aligned(PositionEmbedding):
    """A learned bias for near distances and a linear penalty beyond, so that no length looks new.

    In cross-attention, the first half of the heads count the source from its start and the others from its end.
    """

    resting_key = True
    reach = 3
    gain = 10.0  # on the table, so that a head settles on a distance within few updates

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.forwards = (config.num_attention_heads + 1) // 2
        if config.self_attention:
            self.table = self._new_table(config)
        if causal and config.is_encoder_decoder:
            self.source_table = self._new_table(config)

    def _new_table(self, config: UniversalTransformerConfig) -> nn.Embedding:
        table = nn.Embedding(2 * self.reach + 1, config.num_attention_heads)
        table.__dict__.update(init_gain=1 / self.gain)
        return table

    def _scores(self, table: nn.Embedding, heads: slice, queries: Tensor, keys: Tensor) -> Tensor:
        near = table(torch.arange(2 * self.reach + 1, device=keys.device))[:, heads] * self.gain
        ahead = keys[:, None, :] - queries[:, :, None]
        return _look_up(near, ahead) - (ahead.abs() - self.reach).clamp(min=0)[:, None]

    def bias(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self._scores(self.table, slice(None), queries, keys)

    def source_bias(self, queries: Tensor, keys: Tensor, remaining: Tensor) -> Tensor:
        from_start = self._scores(self.source_table, slice(self.forwards), queries, keys.expand_as(remaining))
        if self.forwards == self.source_table.embedding_dim:
            return from_start
        from_end = self._scores(self.source_table, slice(self.forwards, None), queries, remaining)
        return torch.cat((from_start, from_end), dim=1)


class Learned(PositionEmbedding):
    """A row of a table for each position, added once, as in BERT and ALBERT."""

    restarts = False
    # Not a field of every config, since Transformers' tools take its presence for a limit on length.
    settings = {"max_position_embeddings": 512}

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        check_count("max_position_embeddings", config.max_position_embeddings)
        self.table = nn.Embedding(config.max_position_embeddings, config.embedding_size or config.hidden_size)

    def start(self, positions: Tensor) -> Tensor:
        inspect_inputs(Ids("position_ids", positions, "max_position_embeddings", self.table.num_embeddings))
        return self.table(positions)


def register_position_embedding(name: str, cls: type[PositionEmbedding]) -> None:
    """Makes `position_embedding=name` choose this class."""
    register_part("position_embedding", PositionEmbedding, name, cls)


register_position_embedding("sinusoidal", Sinusoidal)
register_position_embedding("relative", RelativeBias)
register_position_embedding("rotary", Rotary)
register_position_embedding("aligned", Aligned)
register_position_embedding("learned", Learned)
