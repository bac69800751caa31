"""The layouts of the running tokens. All hold them as the rows of a matrix, and give the same results."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from .validation import can_read

Rows = Tensor | slice | None  # Some rows of a tensor; None is all of them.

# Below this many tokens times width squared, an accelerator spends its time launching kernels, and packing adds some.
_MIN_WORK_TO_PACK = 2**34
# Elsewhere attention keeps the batch's shape at every step, since cuDNN plans anew for each shape that it meets.
_SHRINKS_ON = ("cpu",)


def take(tensor: Tensor, rows: Rows) -> Tensor:
    if rows is None:
        return tensor
    return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)


@dataclass(eq=False)
class Tokens:
    """Some places of a (batch, length) grid."""

    batch: int
    length: int
    moves_queries: ClassVar[bool] = False  # Whether attention's grid follows the tokens that run, and so its masks do.
    in_lockstep: ClassVar[bool] = False  # Whether other processes wait for this one at each use of a weight.

    def to(self, device: torch.device, non_blocking: bool = False) -> "Tokens":
        """For a layer on another device."""
        moved: dict[str, Any] = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **moved)

    def pack(self, grid: Tensor) -> Tensor:
        """(batch or 1, length, ...) -> (count, ...)"""
        return (grid if grid.shape[0] == self.batch else grid.expand(self.batch, *grid.shape[1:])).flatten(0, 1)

    def unpack(self, matrix: Tensor, onto: Tensor | None = None) -> Tensor:
        """(count, ...) -> (batch, length, ...). The other places keep their value in `onto`, or else are zero."""
        return matrix.view(self.batch, self.length, *matrix.shape[1:])

    def overwrite(self, grid: Tensor | None, matrix: Tensor) -> Tensor:
        """Like `unpack`, onto a grid that the caller gives up."""
        return self.unpack(matrix, grid)

    def padding_mask(self, device: torch.device) -> Tensor:
        """(batch, length): True at these tokens."""
        return self.unpack(self.pack(torch.ones(self.batch, self.length, dtype=torch.int32, device=device))) > 0

    def split(self, halts: Tensor | bool, last: Tensor | bool) -> tuple["Tokens | None", "Tokens | None"]:
        """The tokens that halt and those that run on, or None for none. At the `last` step all halt."""
        if last is True or halts is True:
            return self, None
        if last is False and halts is False:
            return None, self
        return self._split(halts if last is False else halts | last)  # type: ignore[arg-type]

    def _split(self, halts: Tensor) -> tuple["Tokens | None", "Tokens | None"]:
        """A step's one wait for the device."""
        raise NotImplementedError

    def narrow(self, part: "Tokens", matrix: Tensor, otherwise: Tensor | None = None) -> Tensor:
        """The matrix for one part of a split. Rows that are held outside the part take their value in `otherwise`."""
        raise NotImplementedError

    def at(self, places: Tensor) -> "Tokens | None":
        """The tokens where (batch, length) is true, in a layout of this kind, or None if it can tell there are none."""
        return Dense(self.batch, self.length, places.flatten())

    def compact(self, copies: int = 1, shrink: bool = True) -> tuple["Tokens", Rows]:
        """The grid in which attention takes these tokens as queries, and the rows that it keeps.

        Each `copies` consecutive rows become one, and with `shrink` it leaves out as many idle places as pays.
        """
        return Tokens(self.batch // copies, self.length * copies), None


@dataclass(eq=False)
class Packed(Tokens):
    """Only running tokens have a row, so halted ones and padding cost nothing. The data decides the shapes."""

    lengths: list[int] | None = None  # The tokens in each row, known on the host so that no shape needs a wait.
    index: Tensor | None = None  # Flat places. None is all of them, which needs no gather.
    origin: Tensor | None = None  # Their rows in the matrix that they were split from.
    moves_queries = True

    def pack(self, grid: Tensor) -> Tensor:
        if grid.shape[0] != self.batch:
            return super().pack(grid) if self.index is None else grid[0].index_select(0, self.index % self.length)
        return grid.flatten(0, 1) if self.index is None else grid.flatten(0, 1).index_select(0, self.index)

    def unpack(self, matrix: Tensor, onto: Tensor | None = None) -> Tensor:
        if self.index is None:
            return matrix.view(self.batch, self.length, *matrix.shape[1:])
        if onto is None:
            return self.put(matrix.new_zeros(self.batch, self.length, *matrix.shape[1:]), matrix)
        return self.put(onto.clone(memory_format=torch.contiguous_format), matrix)

    def overwrite(self, grid: Tensor | None, matrix: Tensor) -> Tensor:
        if grid is None or self.index is None or torch.is_grad_enabled():
            return self.unpack(matrix, grid)
        return self.put(grid.contiguous(), matrix)

    def put(self, grid: Tensor, matrix: Tensor) -> Tensor:
        assert self.index is not None
        flat, matrix = grid.flatten(0, 1), matrix.to(grid.dtype)
        flat = flat.index_put_((self.index,), matrix) if flat.is_mps else flat.index_copy_(0, self.index, matrix)
        return flat.view(grid.shape)

    def _split(self, halts: Tensor) -> tuple[Tokens | None, Tokens | None]:
        count = halts.shape[0]
        if count <= 1:
            return (self, None) if count == 0 or bool(halts) else (None, self)
        halts = halts.view(-1).int()
        if self.index is None:
            leaving = halts.view(self.batch, self.length).sum(1).tolist()
        else:
            leaving = halts.new_zeros(self.batch).index_add_(0, self.index // self.length, halts).tolist()
        staying = count - sum(leaving)
        if staying in (0, count):
            return (None, self) if staying else (self, None)
        lengths = self.lengths or [self.length] * self.batch
        order = halts.argsort(stable=True)
        left = [length - gone for length, gone in zip(lengths, leaving, strict=True)]
        halting, running = (
            Packed(self.batch, self.length, counts, origin if self.index is None else self.index[origin], origin)
            for counts, origin in ((leaving, order[staying:]), (left, order[:staying]))
        )
        return halting, running

    def narrow(self, part: Any, matrix: Tensor, otherwise: Tensor | None = None) -> Tensor:
        return matrix if part is self else matrix.index_select(0, part.origin)

    def at(self, places: Tensor) -> Tokens | None:
        index = places.flatten().nonzero().flatten()
        return Packed(self.batch, self.length, index=index) if len(index) else None

    def compact(self, copies: int = 1, shrink: bool = True) -> tuple[Tokens, Rows]:
        batch, length, index, lengths = self.batch // copies, self.length * copies, self.index, self.lengths or []
        whole = self if copies == 1 else type(self)(batch, length, index=index)
        if index is None or not shrink or index.device.type not in _SHRINKS_ON or not any(lengths):
            return whole, None
        if copies > 1:
            lengths = [sum(lengths[row : row + copies]) for row in range(0, self.batch, copies)]
        live, width = [row for row, count in enumerate(lengths) if count], max(lengths)
        # Rows that lie side by side are a view. Leaving out others copies keys, which pays only when few remain.
        adjacent = live[-1] - live[0] + 1 == len(live)
        fewer = len(live) < batch and (adjacent or len(live) <= batch // 3)
        if length == 1 and fewer:
            return Packed(len(live), 1), slice(live[0], live[-1] + 1) if adjacent else index
        if width == length and not fewer:
            return whole, None
        row = index // length
        column = torch.arange(len(row), device=row.device) - torch.searchsorted(row, row)
        if not fewer:
            return Packed(batch, width, index=row * width + column), None
        rank = (column == 0).cumsum(0) - 1
        rows = slice(live[0], live[-1] + 1) if adjacent else row.new_zeros(len(live)).scatter_(0, rank, row)
        return Packed(len(live), width, index=rank * width + column), rows


@dataclass(eq=False)
class Gathered(Packed):
    """Packed by the same operations whatever the data, as a graph needs. Attention takes the whole batch's grid."""

    moves_queries = False

    def pack(self, grid: Tensor) -> Tensor:
        return take(Tokens.pack(self, grid), self.index)

    def _split(self, halts: Tensor) -> tuple[Tokens | None, Tokens | None]:
        assert self.index is not None
        halts = halts.flatten().expand(self.index.shape)
        leaving, staying = halts.nonzero().flatten(), (~halts).nonzero().flatten()
        return self._gathered(leaving), self._gathered(staying)

    def at(self, places: Tensor) -> Tokens | None:
        return Gathered(self.batch, self.length, index=places.flatten().nonzero().flatten())

    def _gathered(self, origin: Tensor) -> "Gathered":
        return type(self)(self.batch, self.length, None, take(self.index, origin), origin)  # type: ignore[arg-type]

    def overwrite(self, grid: Tensor | None, matrix: Tensor) -> Tensor:
        return self.unpack(matrix, grid)

    def put(self, grid: Tensor, matrix: Tensor) -> Tensor:
        return grid.flatten(0, 1).index_put((self.index,), matrix.to(grid.dtype)).view(grid.shape)  # type: ignore[arg-type]


@dataclass(eq=False)
class Dense(Tokens):
    """Every place has a row, and a mask says which count. Shapes never change, as graphs and export need."""

    mask: Tensor | None = None  # (batch * length). None is all of them.

    def _where(self, matrix: Tensor, otherwise: Tensor | None) -> Tensor:
        if self.mask is None:
            return matrix
        mask = self.mask.view(-1, *[1] * (matrix.dim() - 1))
        return matrix.masked_fill(~mask, 0) if otherwise is None else torch.where(mask, matrix, otherwise)

    def unpack(self, matrix: Tensor, onto: Tensor | None = None) -> Tensor:
        matrix = self._where(matrix, None if onto is None else onto.flatten(0, 1))
        return matrix.view(self.batch, self.length, *matrix.shape[1:])

    def _split(self, halts: Tensor) -> tuple[Tokens | None, Tokens | None]:
        halts = halts.view(-1).expand(self.batch * self.length)
        leaving, staying = (halts, ~halts) if self.mask is None else (halts & self.mask, ~halts & self.mask)
        if can_read(halts):
            some_leave, some_stay = torch.stack((leaving, staying)).any(1).tolist()
            if not (some_leave and some_stay):
                return (None, self) if some_stay else (self, None)
        return Dense(self.batch, self.length, leaving), Dense(self.batch, self.length, staying)

    def narrow(self, part: Any, matrix: Tensor, otherwise: Tensor | None = None) -> Tensor:
        return matrix if otherwise is None or part is self else part._where(matrix, otherwise)


def packing_pays(states: Tensor) -> bool:
    batch, length, width = states.shape
    return can_read(states) and (states.is_cpu or batch * length * width**2 >= _MIN_WORK_TO_PACK)


def lay_out(states: Tensor, padding_mask: Tensor | None, lengths: list[int] | None) -> Tokens:
    """The tokens of (batch, length, width), in the layout that is faster for the device and the size."""
    batch, length, _ = states.shape
    if packing_pays(states):
        if padding_mask is None or (lengths is not None and sum(lengths) == batch * length):
            return Packed(batch, length)
        if lengths is not None:
            return Packed(batch, length, lengths, (~padding_mask).flatten().int().argsort(stable=True)[: sum(lengths)])
    # A copy, since a graph's loop cannot read two views of one tensor.
    return Dense(batch, length, None if padding_mask is None else padding_mask.flatten().clone())
