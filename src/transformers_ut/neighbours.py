# Part of transformers-ut (Apache-2.0). This file is saved with every checkpoint.
"""How a packed token sees the other tokens of its row: running, halted and cached."""

from collections.abc import Sequence

from torch import Tensor

from .cache import StepCacheLayer
from .packing import Packing


class Neighbours:
    """What the tokens show to each other in one layer, at one step.

    There is a channel for keys and values, and one for the input of each convolution. Running tokens overwrite their
    places in it, so a halted token goes on showing what it wrote last. Padding shows zeros.
    """

    def __init__(self, tokens: Packing, step: int, held: Sequence[Tensor | None], cache: StepCacheLayer | None) -> None:
        self.tokens, self.step, self.cache = tokens, step, cache
        self.held = list(held)

    def share(self, channel: int, packed: Tensor) -> Tensor:
        """(count, groups, size) of the running tokens -> (batch, groups, cached + length, size) of all tokens"""
        grid = self.held[channel] = self.tokens.overwrite(self.held[channel], packed)
        grid = grid.transpose(1, 2)
        return grid if self.cache is None else self.cache.write(channel, self.step, grid)
