# Part of transformers-ut (Apache-2.0). This file is saved with every checkpoint.
"""Tells the block where a token stands and which step it is in."""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_universal_transformer import UniversalTransformerConfig
from .packing import Packing, take


def _angles(positions: Tensor, width: int, base: float) -> Tensor:
    """(...) -> (..., width / 2), in float32 whatever the model's precision: half floats cannot count far."""
    pairs = (width + 1) // 2
    last = -2 * (pairs - 1) / width
    return positions[..., None] * torch.logspace(0, last, pairs, base, dtype=torch.float32, device=positions.device)


def sinusoid(positions: Tensor, width: int, base: float) -> Tensor:
    """The paper's signal: sines in the even channels, cosines in the odd ones."""
    angles = _angles(positions, width, base)
    return torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(-2)[..., :width]


@lru_cache(maxsize=8)
def _kept_table(rows: int, width: int, base: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return sinusoid(torch.arange(rows, device=device), width, base).to(dtype)


def _table(rows: int, base: float, like: Tensor) -> Tensor:
    """The sinusoids of 0 to at least `rows - 1`. Kept between calls, as decoding asks again for every token."""
    if torch.compiler.is_compiling() or type(like) is not Tensor:
        return sinusoid(torch.arange(rows, device=like.device), like.shape[-1], base).to(like.dtype)
    return _kept_table(max(64, 2 ** rows.bit_length()), like.shape[-1], base, like.dtype, like.device)


def restarts(separators: Tensor, real: Tensor | None) -> Tensor:
    """(batch, length): what to add to the positions, so that the token after each separator stands at 0 again."""
    real = torch.ones_like(separators) if real is None else real
    passed = (real.cumsum(1) * (separators & real)).cummax(1).values
    return -F.pad(passed[:, :-1], (1, 0))


class RelativeBias(nn.Module):
    """A learned attention bias per head for each bucket of distances: one bucket each when near, then ever wider."""

    buckets = 32
    max_distance = 128

    def __init__(self, heads: int, causal: bool) -> None:
        super().__init__()
        self.causal = causal
        self.table = nn.Embedding(self.buckets, heads)

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Positions (rows, Q) and (rows, K) -> (rows, heads, Q, K)"""
        ahead = keys[:, None, :] - queries[:, :, None]
        span = self.buckets if self.causal else self.buckets // 2
        near = span // 2
        distance = ahead.abs()
        spread = (distance.clamp(min=near).float() / near).log() / math.log(self.max_distance / near)
        bucket = torch.where(distance < near, distance, (near + (spread * near).long()).clamp(max=span - 1))
        return self.table(bucket if self.causal else bucket + span * (ahead > 0)).permute(0, 3, 1, 2)


class Coordinates(nn.Module):
    """The learned parts of one stack's position and step signals."""

    def __init__(self, config: UniversalTransformerConfig, steps: int, causal: bool) -> None:
        super().__init__()
        self.config = config
        relative = config.position_embedding == "relative" and config.self_attention
        self.relative = RelativeBias(config.num_attention_heads, causal) if relative else None
        self.steps = nn.Embedding(steps, config.hidden_size) if config.step_embedding == "learned" else None


class Signals:
    """The coordinates of one forward pass, built once and handed out for whichever tokens run."""

    def __init__(
        self,
        coordinates: Coordinates,
        embeddings: Tensor,
        real: Tensor | None,
        past: int,
        steps: int,
        offset: Tensor | None,
    ) -> None:
        config, (_, length, width) = coordinates.config, embeddings.shape
        self.relative, self.heads = coordinates.relative, config.num_attention_heads

        # (batch or 1, past + length). Padding does not count, so padding on the left moves no token.
        if real is None:
            self.key_positions = torch.arange(past + length, device=embeddings.device)[None]
        else:
            self.key_positions = (real.cumsum(1) - 1).clamp(min=0)
        self.positions = self.key_positions[:, past:]

        self.position_signal: Tensor | None = None
        self.step_signals: Tensor | None = None
        self.turns: Tensor | None = None
        kind, base = config.position_embedding, config.sinusoid_base
        if kind == "sinusoidal" and offset is not None:
            self.position_signal = sinusoid(self.positions + offset, width, base).to(embeddings.dtype)
        elif kind == "sinusoidal":
            self.position_signal = F.embedding(self.positions, _table(past + length, base, embeddings))
        elif kind == "rotary":
            angles = _angles(self.positions, config.attention_head_size, base)
            self.turns = torch.stack((angles.cos(), angles.sin()), dim=-2)

        if coordinates.steps is not None:
            self.step_signals = coordinates.steps(torch.arange(steps, device=embeddings.device))
        elif config.step_embedding == "sinusoidal":
            self.step_signals = _table(steps + 1, base, embeddings)[1 : steps + 1]
        # In decoding, all tokens often stand at one position, and the two signals become one row for each step.
        if self.position_signal is not None and self.step_signals is not None and self.positions.shape == (1, 1):
            self.step_signals = self.step_signals + self.position_signal[0]
            self.position_signal = None

    def add(self, state: Tensor, tokens: Packing, step: int) -> Tensor:
        """state + coordinate(i, step), for packed tokens. Steps count from 1."""
        if self.position_signal is not None:
            state = state + tokens.pack(self.position_signal)
        if self.step_signals is not None:
            state = state + self.step_signals[step - 1]
        return state

    def rotate(self, heads: Tensor, tokens: Packing) -> Tensor:
        """Turns packed queries or keys, (count, heads, head size), by their positions."""
        assert self.turns is not None
        cos, sin = tokens.pack(self.turns).to(heads.dtype).split(1, dim=1)
        first, second = heads.chunk(2, dim=-1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)

    def bias(self, tokens: Packing, grid: Packing, rows: Tensor | None) -> Tensor | None:
        """The relative bias for tokens whose queries lie in `grid`, which keeps the batch rows `rows`."""
        if self.relative is None:
            return None
        queries = self.positions if grid is tokens else grid.unpack(tokens.pack(self.positions))
        return self.relative(
            queries, self.key_positions if len(self.key_positions) == 1 else take(self.key_positions, rows)
        )
