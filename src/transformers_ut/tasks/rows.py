"""Training rows in an order that a resumed run finds again: generated ones, and batches of like length."""

import random
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from .task import Row

_POOL = 16  # Batches that are sorted together. With more, a batch would hold one kind of row only.


class OnDemand(Sequence[Row]):
    def __init__(self, size: int, row: Callable[[int], Row]) -> None:
        self.numbers, self.row = range(size), row

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        return self.row(self.numbers[index])


def generated(name: str, size: int, make: Callable[[random.Random, float], Row]) -> OnDemand:
    """Each row has a seed of its own. `make` also gets the share of the rows that come before, for a curriculum."""
    return OnDemand(size, lambda index: make(random.Random(f"{name} {index}"), index / size))


def grown(final: int, progress: float, curriculum: float) -> int:
    """A size that rises from 2 to `final` over the first `curriculum` share of training."""
    return final if progress >= curriculum else min(final, 2 + int((final - 1) * progress / curriculum))


def batched(rows: Sequence[Row], lengths: Sequence[int], batch: int, total: int, seed: int) -> OnDemand:
    """Epoch after epoch. Trainer's `group_by_length` would go from long to short, and resume in another order."""
    size, sizes = _POOL * batch, np.array(lengths)
    shuffled = lru_cache(2)(lambda epoch: np.random.default_rng([seed, 0, epoch]).permutation(len(rows)))

    @lru_cache(2)
    def pool(number: int) -> np.ndarray:
        places = (divmod(place, len(rows)) for place in range(number * size, (number + 1) * size))
        drawn = np.array([shuffled(epoch)[at] for epoch, at in places])
        batches = drawn[sizes[drawn].argsort(kind="stable")].reshape(_POOL, batch)
        return np.random.default_rng([seed, 1, number]).permutation(batches).ravel()

    return OnDemand(total, lambda index: rows[int(pool(index // size)[index % size])])
