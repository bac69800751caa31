"""Orders training rows so that a batch holds rows of like length, and little time goes into padding."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from .task import Row

_POOL = 16  # Batches that are sorted together. With more, a batch would hold one kind of row only.


class Batched(Sequence[Row]):
    """Epoch after epoch, to be read in order.

    Trainer's `group_by_length` would go from long to short, and a resumed run would not see an unbroken one's order.
    """

    def __init__(self, rows: Sequence[Row], lengths: Sequence[int], batch: int, total: int, seed: int) -> None:
        self.rows, self.lengths, self.batch, self.total, self.seed = rows, np.array(lengths), batch, total, seed
        self._epoch, self._pool = lru_cache(2)(self._shuffle), lru_cache(2)(self._sort)

    def __len__(self) -> int:
        return self.total

    def __getitem__(self, index: Any) -> Any:
        if not 0 <= index < self.total:
            raise IndexError(index)
        pool, at = divmod(index, _POOL * self.batch)
        return self.rows[int(self._pool(pool)[at])]

    def _shuffle(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self.seed, 0, epoch]).permutation(len(self.rows))

    def _sort(self, pool: int) -> np.ndarray:
        size = _POOL * self.batch
        places = (divmod(place, len(self.rows)) for place in range(pool * size, (pool + 1) * size))
        drawn = np.array([self._epoch(epoch)[at] for epoch, at in places])
        batches = drawn[self.lengths[drawn].argsort(kind="stable")].reshape(_POOL, self.batch)
        return np.random.default_rng([self.seed, 1, pool]).permutation(batches).ravel()
