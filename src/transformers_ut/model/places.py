"""Where the tokens of one pass stand: their positions, their documents and the padding between them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .validation import Padding, can_read


def _latest(values: Tensor, marked: Tensor, default: int) -> Tensor:
    """For each place of (batch, length), the value at the nearest marked place before it."""
    rank = marked.cumsum(1)
    table = F.pad(torch.full_like(rank, default), (0, 1), value=default)
    return table.scatter(1, rank * marked, torch.where(marked, values, default)).gather(1, rank - marked.long())


def _restarts(positions: Tensor, real: Tensor) -> Tensor:
    """Where a token's position is no higher than that of the token before it."""
    return real & (positions <= _latest(positions, real, -1))


def _sizes(runs: Tensor, real: Tensor) -> Tensor:
    """How many tokens each numbered run of a row has, by its number."""
    return torch.zeros_like(runs, dtype=torch.int32).scatter_add(1, runs, real.int()).long()


class Places(NamedTuple):
    """The places that a stack's tokens can attend to: cached ones, then `length` new ones.

    Tensors are (batch or 1, keys). With a static cache there are more keys behind, and `past` is a tensor.
    """

    padding: Padding
    positions: Tensor
    length: int
    past: int | Tensor = 0
    documents: Tensor | None = None  # Numbered from 0 in each row. None if no row has more than one.

    @classmethod
    def counted(cls, padding: Padding, keys: int, length: int, past: int | Tensor, device: torch.device) -> "Places":
        """Padding does not count, so padding on the left moves no token."""
        if padding.real is None or not padding.gaps:
            return cls(padding, torch.arange(keys, device=device)[None], length, past)
        return cls(padding, (padding.real.cumsum(1) - 1).clamp(min=0), length, past)

    def at(self, positions: Tensor) -> "Places":
        """With the caller's positions, in which a restart begins a new document."""
        positions = positions.long()
        documents = _restarts(positions, self._real(positions)).cumsum(1)
        if can_read(positions):
            lowest, several = torch.stack(((positions * self._real(positions)).min(), documents.max())).tolist()
            if lowest < 0:
                raise ValueError(f"`position_ids` must not be negative, got {lowest}.")
            if not several:
                return self._replace(positions=positions.clamp(min=0))
        return self._replace(positions=positions.clamp(min=0), documents=documents)

    def restarted(self, separators: Tensor) -> "Places":
        """With the token after each separator at position 0 again, in the same document."""
        real, positions = self._real(separators), self.positions.expand_as(separators)
        begins = _restarts(positions, real)
        passed = _latest((positions + 1) * separators, real & (separators | begins), 0)
        return self._replace(positions=(positions - passed * ~begins).clamp(min=0))

    def columns(self) -> Tensor:
        """(length): the new tokens' places among the keys."""
        return torch.arange(self.length, device=self.positions.device) + self.past

    def new(self, grid: Tensor) -> Tensor:
        """(..., keys) -> (..., length)"""
        if isinstance(self.past, Tensor):
            return grid.index_select(1, self.columns())
        return grid[:, self.past :] if self.past else grid

    @property
    def real(self) -> Tensor | None:
        """(batch, length): which new places hold a token. None if all do."""
        return None if self.padding.real is None else self.new(self.padding.real)

    def document_lengths(self) -> Tensor:
        real = self._real(self.positions)
        if self.documents is None:
            return real.sum(1, keepdim=True).expand(-1, self.length)
        return self.new(_sizes(self.documents, real).gather(1, self.documents))

    def document_means(self, values: Tensor) -> Tensor:
        """For each new place, the mean of its document's `values`, which are 0 at padding."""
        assert self.documents is not None
        documents = self.new(self.documents)
        sums = values.new_zeros(self.documents.shape).scatter_add(1, documents, values)
        return sums.gather(1, documents) / self.document_lengths().clamp(min=1)

    def remaining(self) -> Tensor:
        """How many tokens follow each one, until the row ends or its positions restart."""
        real = self._real(self.positions)
        runs = _restarts(self.positions.expand_as(real), real).cumsum(1)
        return _sizes(runs, real).cumsum(1).gather(1, runs) - real.cumsum(1)

    def every(self, copies: int) -> "Places":
        """One of each `copies` consecutive rows."""
        if copies == 1:
            return self
        real, lengths, gaps = self.padding
        padding = Padding(None if real is None else real[::copies], lengths and lengths[::copies], gaps)
        documents = None if self.documents is None else self.documents[::copies]
        return self._replace(padding=padding, positions=self.positions[::copies], documents=documents)

    def _real(self, like: Tensor) -> Tensor:
        return torch.ones_like(like, dtype=torch.bool) if self.padding.real is None else self.padding.real
