"""The ways to tell the block where a token stands, and which step it is on."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...configuration_universal_transformer import UniversalTransformerConfig, check_count
from ...errors import UsageError
from ..validation import Ids, can_read, inspect_inputs
from .registry import Part, register_part


def _frequencies(width: int, base: float) -> tuple[float, ...]:
    """Not a buffer, which would be cast with the model: half floats cannot count far."""
    return tuple(base ** (-channel / width) for channel in range(0, width, 2))


_kept_tensor = lru_cache(maxsize=16)(torch.inference_mode(False)(torch.tensor))


def _angles(positions: Tensor, frequencies: tuple[float, ...]) -> Tensor:
    """(...) -> (..., frequencies), in float32"""
    kept = can_read(positions) and type(positions) is Tensor
    return positions[..., None] * (_kept_tensor if kept else torch.tensor)(
        frequencies, dtype=torch.float32, device=positions.device
    )


def sinusoid(angles: Tensor, width: int) -> Tensor:
    """The paper's signal: sines in the even channels, cosines in the odd ones."""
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
    check_positions: Callable[[Tensor], None]  # raises for a position that it cannot serve

    attention_sink = False  # Whether attention has one more key, with a score and a value of zero.
    rotary_scale = 1.0  # on the cosines and sines of `angles`
    restarts = True  # Whether it honours `position_restart_token_id`.
    stored_as = "position"  # Its name in the state dict.

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        if config.position_restart_token_id is not None and not cls.restarts:
            raise UsageError(
                "`position_restart_token_id` must be None unless `position_embedding` can restart, as 'sinusoidal' "
                f"and 'aligned' can, got {config.position_restart_token_id}."
            )
        if hasattr(cls, "angles") and (size := config.attention_head_size) % 2:
            name = "hidden_size / num_attention_heads" if config.head_size is None else "head_size"
            raise UsageError(f"`{name}` must be even for rotary positions, got {size}.")

    @classmethod
    def idle_settings(cls, config: UniversalTransformerConfig) -> dict[str, str]:
        reason = f"where `position_embedding` is {config.position_embedding!r}"
        idle = {} if hasattr(cls, "signal") else {"max_position_offset": reason}
        if not (hasattr(cls, "signal") or hasattr(cls, "angles") or config.step_embedding == "sinusoidal"):
            idle["sinusoid_base"] = f"{reason} and `step_embedding` is {config.step_embedding!r}"
        return idle


class Sinusoidal(PositionEmbedding):
    """The paper's: a sinusoid of the position, added at every step."""

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.width, self.frequencies = config.hidden_size, _frequencies(config.hidden_size, config.sinusoid_base)

    def signal(self, positions: Tensor) -> Tensor:
        return sinusoid(_angles(positions, self.frequencies), self.width)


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
    settings = {"rotary_scaling": None}  # as Transformers' `rope_parameters`

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.frequencies = _frequencies(config.attention_head_size, config.sinusoid_base)
        if config.rotary_scaling is not None:
            self.frequencies, self.rotary_scale = self._scaled(config)

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        super().check(config)
        if config.rotary_scaling is not None:
            cls._scaled(config)

    @staticmethod
    def _scaled(config: UniversalTransformerConfig) -> tuple[tuple[float, ...], float]:
        scaling, stock = config.rotary_scaling, PreTrainedConfig()
        # The frequencies of the other types depend on the text's length, so no cache could be exact.
        known = isinstance(scaling, dict) and scaling.get("rope_type") in ("linear", "llama3", "yarn")
        if not known or not scaling.get("factor") or scaling.keys() & {"rope_theta", "partial_rotary_factor"}:
            raise UsageError(
                "`rotary_scaling` must be None or a dict with a `factor`, a `rope_type` of 'linear', 'llama3' or "
                f"'yarn', and no `rope_theta` or `partial_rotary_factor`, got {scaling!r}."
            )
        stock.hidden_size, stock.num_attention_heads = config.attention_head_size, 1
        stock.rope_parameters = {**scaling, "rope_theta": config.sinusoid_base}
        try:
            if scaling["rope_type"] != "linear":
                stock.max_position_embeddings = scaling["original_max_position_embeddings"] * scaling["factor"]
            with torch.device("cpu"):
                frequencies, scale = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](stock)
        except KeyError as missing:
            raise UsageError(f"`rotary_scaling` lacks {missing}.") from None
        return tuple(frequencies.tolist()), scale

    def angles(self, positions: Tensor) -> Tensor:
        return _angles(positions, self.frequencies)


class Aligned(PositionEmbedding):
    """A learned bias for near distances and a linear penalty beyond, so that no length looks new.

    In cross-attention, the first half of the heads count the source from its start and the others from its end.
    """

    attention_sink = True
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
        return self.table(positions)

    def check_positions(self, positions: Tensor) -> None:
        inspect_inputs(Ids("position_ids", positions, "max_position_embeddings", self.table.num_embeddings))


class Grid(PositionEmbedding):
    """Tokens are the cells of an array, in row order. Each head learns a bias for each set of axes that two share."""

    restarts = False
    settings = {"grid_shape": ()}
    cells = 0
    gain = 10.0  # on the table, so that a head settles on a relation within few updates

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.shape, self.cells = tuple(config.grid_shape), math.prod(config.grid_shape)
        if config.self_attention:
            self.table = nn.Embedding(self._relations(), config.num_attention_heads)
            self.table.__dict__.update(init_gain=1 / self.gain)

    def _relations(self) -> int:
        return 2 ** len(self.shape)

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        super().check(config)
        shape = config.grid_shape
        if not (
            isinstance(shape, list | tuple) and 1 <= len(shape) <= 12 and all(type(n) is int and n > 0 for n in shape)
        ):
            raise UsageError(f"`grid_shape` must be 1 to 12 sizes, such as [3, 3, 3, 3] for Sudoku, got {shape!r}.")

    def check_positions(self, positions: Tensor) -> None:
        if can_read(positions) and (last := int(positions.max())) >= (cells := self.cells):
            raise UsageError(f"A row reaches position {last}, but `grid_shape` {list(self.shape)} has {cells} cells.")

    def bias(self, queries: Tensor, keys: Tensor) -> Tensor:
        shared: Any = 0  # a bit for each axis
        for size in reversed(self.shape):
            shared = 2 * shared + (queries[:, :, None] % size == keys[:, None, :] % size)
            queries, keys = queries // size, keys // size
        return (self.table(shared) * self.gain).permute(0, 3, 1, 2)


class Neighbourhood(Grid):
    """A cell attends to itself and the eight around it, with a learned bias for each direction, on a grid of any size.

    Heads start out looking evenly at the four sides. A rule that is the same in all directions is then soon learnt.
    """

    attention_sink = True  # So that a head can count its neighbours, and not just average them.
    first_scores = (-4, 0, -4, 0, -4, 0, -4, 0, -4)  # of the directions, in row order

    def __init__(self, config: UniversalTransformerConfig, causal: bool) -> None:
        super().__init__(config, causal)
        if config.self_attention:
            rows = [[score / self.gain] * config.num_attention_heads for score in self.first_scores]
            self.table.__dict__.update(init_values=rows)

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        shape = config.grid_shape
        if not isinstance(shape, list | tuple) or len(shape) != 2:
            raise UsageError(
                f"With 'neighbours', `grid_shape` must be rows and columns, such as [9, 9], got {shape!r}."
            )
        super().check(config)

    def _relations(self) -> int:
        return 9

    def bias(self, queries: Tensor, keys: Tensor) -> Tensor:
        queries, keys, columns = queries[:, :, None], keys[:, None, :], self.shape[1]
        down, across = keys // columns - queries // columns, keys % columns - queries % columns
        near = (down.abs() <= 1) & (across.abs() <= 1)
        scores = self.table((3 * down + across + 4) * near) * self.gain
        return scores.masked_fill(~near[..., None], -math.inf).permute(0, 3, 1, 2)

    def around(self, positions: Tensor) -> Tensor:
        """(rows, tokens, 9): the positions that `bias` does not hide, or -1 beyond the grid's edge."""
        (rows, columns), directions = self.shape, torch.arange(9, device=positions.device)
        row = positions[..., None] // columns + directions // 3 - 1
        column = positions[..., None] % columns + directions % 3 - 1
        return torch.where((row >= 0) & (row < rows) & (column >= 0) & (column < columns), row * columns + column, -1)


@lru_cache(maxsize=1024)
def _step_sinusoid(
    number: int, width: int, frequencies: tuple[float, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Kept between calls, as decoding asks again for every token."""
    with torch.inference_mode(False):
        return sinusoid(_angles(torch.full((), number, device=device), frequencies), width).to(dtype)


class Coordinates(nn.Module):
    """One stack's position embedding and step embedding."""

    def __init__(self, config: UniversalTransformerConfig, steps: int, causal: bool) -> None:
        super().__init__()
        position = config.part("position_embedding")(config, causal)
        self.stored_as = position.stored_as
        self.add_module(position.stored_as, position)
        self.base = config.sinusoid_base if config.step_embedding == "sinusoidal" else None
        self.frequencies = _frequencies(config.hidden_size, config.sinusoid_base)
        self.steps = nn.Embedding(steps, config.hidden_size) if config.step_embedding == "learned" else None

    @property
    def positions(self) -> Any:
        return self._modules[self.stored_as]

    def add_step_signal(self, x: Tensor, number: Any, cap: int) -> Tensor:
        if self.steps is None and self.base is None:
            return x
        if self.base is not None and isinstance(number, int) and can_read(x) and type(x) is Tensor:
            return x + _step_sinusoid(number, x.shape[-1], self.frequencies, x.dtype, x.device)
        if isinstance(number, Tensor) and number.dim() and self.base is not None:  # Rows go on from different steps.
            return x + sinusoid(_angles(number[:, 0], self.frequencies), x.shape[-1]).to(x.dtype)
        number = number.view(-1) if isinstance(number, Tensor) else x.new_full((1,), number, dtype=torch.int64)
        if self.steps is not None:  # A graph's loop also projects keys for a step past the cap, which no token reads.
            return x + self.steps(number.clamp(max=self.steps.num_embeddings) - 1)
        assert self.base is not None
        # Computed, because the compiler cannot take a constant tensor into a loop. For all steps, so that it folds.
        frequencies = self.base ** (torch.arange(0, x.shape[-1], 2, device=x.device) / -x.shape[-1])
        table = sinusoid(torch.arange(cap + 2, device=x.device)[:, None] * frequencies, x.shape[-1])
        return x + table.index_select(0, number).to(x.dtype)


def register_position_embedding(name: str, cls: type[PositionEmbedding]) -> None:
    """Makes `position_embedding=name` choose this class."""
    register_part("position_embedding", PositionEmbedding, name, cls)


register_position_embedding("sinusoidal", Sinusoidal)
register_position_embedding("relative", RelativeBias)
register_position_embedding("rotary", Rotary)
register_position_embedding("aligned", Aligned)
register_position_embedding("learned", Learned)
register_position_embedding("grid", Grid)
register_position_embedding("neighbours", Neighbourhood)
