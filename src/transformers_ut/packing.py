# Part of transformers-ut (Apache-2.0). This file is saved with every checkpoint.
"""Moves tokens between the padded batch and the packed matrix that holds the running ones."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(eq=False)
class Packing:
    """A set of places in a (batch, length) grid. In order, they are the rows of a packed matrix."""

    batch: int
    length: int
    index: Tensor | None = None  # Flat places. None is all of them, which needs no gather.
    padding: Tensor | None = None  # Padding that is packed all the same, to keep a compiled graph's shapes static.

    @classmethod
    def of(cls, real: Tensor | None, batch: int, length: int) -> "Packing":
        """The places where the boolean mask `real` holds."""
        if real is None:
            return cls(batch, length)
        if torch.compiler.is_compiling():
            return cls(batch, length, padding=~real)
        index = real.flatten().nonzero()[:, 0]
        return cls(batch, length, None if len(index) == batch * length else index)

    @property
    def count(self) -> int:
        return self.batch * self.length if self.index is None else self.index.shape[0]

    def pack(self, grid: Tensor) -> Tensor:
        """(batch or 1, length, ...) -> (count, ...)"""
        if grid.shape[0] != self.batch:
            if self.index is not None:
                return grid[0].index_select(0, self.index % self.length)
            grid = grid.expand(self.batch, *grid.shape[1:])
        flat = grid.flatten(0, 1)
        return flat if self.index is None else flat.index_select(0, self.index)

    def unpack(self, packed: Tensor, onto: Tensor | None = None) -> Tensor:
        """(count, ...) -> (batch, length, ...). The other places keep their value in `onto`, or else are zero."""
        features = packed.shape[1:]
        if self.index is not None and onto is not None:
            packed = onto.flatten(0, 1).index_copy(0, self.index, packed)
        elif self.index is not None:
            packed = packed.new_zeros(self.batch * self.length, *features).index_copy_(0, self.index, packed)
        elif self.padding is not None:
            packed = packed.masked_fill(self.padding.reshape(-1, *[1] * len(features)), 0)
        return packed.view(self.batch, self.length, *features)

    def overwrite(self, held: Tensor | None, packed: Tensor) -> Tensor:
        """Like `unpack` onto a grid that the caller gives up, which saves a copy unless autograd needs the old one."""
        # Reentrant checkpointing switches gradients off, yet keeps its inputs for the backward pass.
        if held is None or self.index is None or torch.is_grad_enabled() or held.requires_grad:
            return self.unpack(packed, onto=held)
        held.flatten(0, 1).index_copy_(0, self.index, packed)
        return held

    def select(self, rows: Tensor | None) -> "Packing":
        """The places of some rows of the packed matrix; None is all of them."""
        if rows is None:
            return self
        return Packing(self.batch, self.length, rows if self.index is None else self.index[rows])

    def compact(self) -> tuple["Packing", Tensor | None]:
        """The same tokens in a smaller grid, pushed to the left, so that attention has few idle queries.

        Also returns the batch rows that the new grid keeps, or None for all of them.
        """
        if self.index is None or self.count == 0:
            return self, None
        # Leaving rows out copies the keys of the others, which pays only when few remain.
        few = self.batch // 3
        if self.length == 1:
            return (Packing(self.count, 1), self.index) if self.count <= few else (self, None)
        row = self.index // self.length
        rows, rank, counts = row.unique_consecutive(return_inverse=True, return_counts=True)
        width = int(counts.max())
        column = torch.arange(self.count, device=row.device) - (counts.cumsum(0) - counts)[rank]
        if len(rows) <= few:
            return Packing(len(rows), width, rank * width + column), rows
        return (self if width == self.length else Packing(self.batch, width, row * width + column)), None


def take(packed: Tensor, rows: Tensor | None) -> Tensor:
    """Some rows of a tensor; None is all of them."""
    return packed if rows is None else packed.index_select(0, rows)
