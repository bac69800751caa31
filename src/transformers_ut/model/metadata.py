"""What is known of a batch's places before a pass: padding, positions, and the documents that share a row."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import UsageError
from .validation import Padding, can_read


class AttentionMetadata(NamedTuple):
    """Describes the places that a stack's tokens can attend to: `past` cached ones, then `length` new ones.

    Tensors are (batch or 1, keys). With a static cache there are more keys behind, and `past` is a tensor.
    """

    padding: Padding
    positions: Tensor
    length: int
    past: int | Tensor = 0
    segment_ids: Tensor | None = None  # The documents of a row, from 0. None if no row has more than one.
    causal: bool = False
    copies: int = 1  # For a decoder's source: how many consecutive rows read each of these, as beams do.

    @classmethod
    def counted(
        cls, padding: Padding, keys: int, length: int, past: int | Tensor, device: torch.device, causal: bool = False
    ) -> "AttentionMetadata":
        """Padding does not count, so padding on the left moves no token."""
        if padding.mask is None or not padding.gaps:
            return cls(padding, torch.arange(keys, device=device)[None], length, past, causal=causal)
        return cls(padding, (padding.mask.cumsum(1) - 1).clamp(min=0), length, past, causal=causal)

    def at(self, positions: Tensor) -> "AttentionMetadata":
        """With the caller's positions, in which a restart begins a new document."""
        positions = positions.long()
        segment_ids = _restarts(positions, self._is_token(positions)).cumsum(1)
        if can_read(positions):
            lowest, several = torch.stack(((positions * self._is_token(positions)).min(), segment_ids.max())).tolist()
            if lowest < 0:
                raise UsageError(f"`position_ids` must not be negative, got {lowest}.")
            if not several:
                return self._replace(positions=positions.clamp(min=0))
        return self._replace(positions=positions.clamp(min=0), segment_ids=segment_ids)

    def restarted(self, separators: Tensor) -> "AttentionMetadata":
        """With the token after each separator at position 0 again, in the same document."""
        is_token, positions = self._is_token(separators), self.positions.expand_as(separators)
        begins = _restarts(positions, is_token)
        passed = _latest((positions + 1) * separators, is_token & (separators | begins), 0)
        return self._replace(positions=(positions - passed * ~begins).clamp(min=0))

    def every(self, copies: int) -> "AttentionMetadata":
        """One of each `copies` consecutive rows."""
        mask, lengths = self.padding.mask, self.padding.lengths
        return self._replace(
            padding=self.padding._replace(
                mask=None if mask is None else mask[::copies], lengths=lengths and lengths[::copies]
            ),
            positions=self.positions[::copies],
            copies=copies,
            segment_ids=None if self.segment_ids is None else self.segment_ids[::copies],
        )

    def columns(self) -> Tensor:
        """(length): the new tokens' places among the keys."""
        return torch.arange(self.length, device=self.positions.device) + self.past

    def new(self, grid: Tensor) -> Tensor:
        """(batch, keys) -> (batch, length)"""
        if isinstance(self.past, Tensor):
            return grid.index_select(1, self.columns())
        return grid[:, self.past :] if self.past else grid

    def segment_sums(self, values: Tensor) -> Tensor:
        """For each new place, the sum of its document's `values`, (batch, length), which are 0 at padding."""
        if self.segment_ids is None:
            return values.sum(1, keepdim=True).expand_as(values)
        segment_ids = self.new(self.segment_ids).expand_as(values)
        sums = values.new_zeros(values.shape[0], self.segment_ids.shape[1]).scatter_add(1, segment_ids, values)
        return sums.gather(1, segment_ids)

    def segment_lengths(self) -> Tensor:
        """For each new place, how many tokens its document has."""
        is_token = self._is_token(self.positions)
        if self.segment_ids is None:
            return is_token.sum(1, keepdim=True).expand(-1, self.length)
        return self.new(_sizes(self.segment_ids, is_token).gather(1, self.segment_ids))

    def remaining(self) -> Tensor:
        """How many tokens follow each one, until the row ends or its positions restart."""
        is_token = self._is_token(self.positions)
        runs = _restarts(self.positions.expand_as(is_token), is_token).cumsum(1)
        return _sizes(runs, is_token).cumsum(1).gather(1, runs) - is_token.cumsum(1)

    def windows(self, batch: int, before: int, after: int) -> tuple[Tensor, Tensor]:
        """(batch, length, window): the flat places of the tokens around each new one, and which are in its document."""
        keys, device = self.positions.shape[1], self.positions.device
        is_token = self._is_token(self.positions).expand(batch, -1)
        rank = is_token.cumsum(1)  # of tokens, from 1
        flat = torch.arange(batch * keys, device=device).view(batch, keys)
        by_rank = flat.new_zeros(batch, keys + 1).scatter(1, rank * is_token, flat)
        wanted = self.new(rank)[..., None] + torch.arange(-before, after + 1, device=device)
        places = by_rank.gather(1, wanted.clamp(0, keys).flatten(1)).view(wanted.shape)
        inside = (wanted >= 1) & (wanted <= rank[:, -1:, None])
        if self.segment_ids is not None:
            segment_ids = self.segment_ids.expand(batch, -1)
            inside = inside & (segment_ids.flatten()[places] == self.new(segment_ids)[..., None])
        return places, inside

    def places_of(self, wanted: Tensor, limit: int, batch: int) -> tuple[Tensor, Tensor]:
        """The flat places of the tokens at these positions, (batch or 1, keys, n), and which are there.

        Positions lie below `limit`, and none is at -1. Each row must be one document.
        """
        positions, wanted = self.positions.expand(batch, -1), wanted.expand(batch, -1, -1)
        is_token, keys = self._is_token(positions), positions.shape[1]
        flat = torch.arange(batch * keys, device=positions.device).view(batch, keys)
        by_position = flat.new_zeros(batch, limit + 1).scatter(1, (positions + 1) * is_token, (flat + 1) * is_token)
        places = by_position.gather(1, wanted.flatten(1) + 1).view(wanted.shape)  # from 1
        return (places - 1).clamp(min=0), places > 0

    def _is_token(self, like: Tensor) -> Tensor:
        return torch.ones_like(like, dtype=torch.bool) if self.padding.mask is None else self.padding.mask


def _latest(values: Tensor, marked: Tensor, default: int) -> Tensor:
    """For each place of (batch, length), the value at the nearest marked place before it."""
    rank = marked.cumsum(1)
    table = F.pad(torch.full_like(rank, default), (0, 1), value=default)
    return table.scatter(1, rank * marked, torch.where(marked, values, default)).gather(1, rank - marked.long())


def _restarts(positions: Tensor, is_token: Tensor) -> Tensor:
    """Where a token's position is no higher than that of the token before it."""
    return is_token & (positions <= _latest(positions, is_token, -1))


def _sizes(runs: Tensor, is_token: Tensor) -> Tensor:
    """How many tokens each numbered run of a row has, by its number."""
    return torch.zeros_like(runs, dtype=torch.int32).scatter_add(1, runs, is_token.int()).long()
