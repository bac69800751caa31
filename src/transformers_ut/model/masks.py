"""Which keys the running tokens may see, in the form that attention takes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .tokens import Rows, Tokens, take

# A mask with more entries than this is made for a block of queries at a time, so that memory is linear in length.
_MAX_MASK = {"cpu": 2**21}
_MAX_MASK_ELSEWHERE = 2**26
_MIN_BLOCK = 128


class Marks(NamedTuple):
    """What decides a pair's score, for the queries or for the keys. Each is (rows or 1, places), or not needed."""

    columns: Tensor | None = None  # A key with a higher one lies in the future.
    documents: Tensor | None = None
    positions: Tensor | None = None
    real: Tensor | None = None
    remaining: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Marks":
        return Marks(*[None if mark is None else change(mark) for mark in self])


class Sight:
    """How the running tokens see one set of keys. Their queries lie in `grid`, which keeps the batch's `rows`."""

    def __init__(self, grid: Tokens, rows: Rows = None, is_causal: bool = False) -> None:
        """With no mask: every key is seen, or under `is_causal` every earlier one."""
        self.grid, self.rows, self.is_causal = grid, rows, is_causal
        self.resting_key = False
        self.mask: Tensor | None = None
        self.block = 0  # If set, `mask` is not kept, and is made for this many queries at a time.


class MaskedSight(Sight):
    def __init__(
        self, grid: Tokens, rows: Rows, queries: Marks, keys: Marks, bias: Callable[..., Tensor] | None
    ) -> None:
        super().__init__(grid, rows)
        self.queries, self.bias = queries, bias
        self.keys = keys.map(lambda mark: mark if mark.shape[0] == 1 else take(mark, rows))

    def prepare(self, like: Tensor, heads: int, resting_key: bool, in_blocks: bool) -> "MaskedSight":
        device = like.device.type
        # Autocast would round a wider type's minimum to infinity.
        autocast = device != "meta" and torch.is_autocast_enabled(device)
        self.dtype, self.resting_key = torch.get_autocast_dtype(device) if autocast else like.dtype, resting_key
        if in_blocks and self.grid.length > 2 * _MIN_BLOCK and any(mark is not None for mark in self.queries):
            keys = max(mark.shape[1] for mark in self.keys if mark is not None)
            each = self.grid.batch * keys * (heads if self.bias else 1)
            block = max(_MAX_MASK.get(device, _MAX_MASK_ELSEWHERE) // each, _MIN_BLOCK)
            self.block = block if self.grid.length > 2 * block else 0
        if not self.block:
            self.mask = self._mask(self.queries, self.keys)
        return self

    def part(self, start: int, end: int, reach: int | None) -> Tensor | None:
        """The mask of some queries over the first `reach` keys."""
        return self._mask(self.queries.map(lambda mark: mark[:, start:end]), self.keys.map(lambda m: m[:, :reach]))

    def _mask(self, queries: Marks, keys: Marks) -> Tensor | None:
        """(rows, heads, queries, keys), each of the first three perhaps 1: what to add to the scores."""
        hidden = [] if keys.real is None else [~keys.real[:, None]]
        if queries.columns is not None and keys.columns is not None:
            hidden.append(keys.columns[:, None] > queries.columns[..., None])
        if queries.documents is not None and keys.documents is not None:
            hidden.append(keys.documents[:, None] != queries.documents[..., None])
        mask = None
        if self.bias is not None:
            further = () if keys.remaining is None else (keys.remaining,)
            mask = self.bias(queries.positions, keys.positions, *further).to(self.dtype)
        if hidden:
            unseen = hidden[0]
            for more in hidden[1:]:
                unseen = unseen | more
            # Finite, so that a query with no key to see gives no NaN.
            seen = unseen.new_zeros((), dtype=self.dtype) if mask is None else mask
            mask = torch.where(unseen[:, None], torch.finfo(self.dtype).min, seen)
        if mask is None:
            return None
        # The fused kernels of a GPU need the keys to lie side by side.
        return (F.pad(mask, (1, 0)) if self.resting_key else mask).contiguous()
