"""The decoder's cache as inputs and outputs of a graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..model.cache import StepCacheLayer, slots_after


class GraphCacheLayer(StepCacheLayer):
    """Only reads the `past`, and keeps the new tokens apart, so that the loop does not copy the cache at each step.

    Both have a tensor of shape (slots, batch, groups, tokens, size) for each channel.
    """

    def __init__(self, steps: int, slots: int, length: int, past: list[Tensor], carried: list[Tensor]) -> None:
        super().__init__(steps, slots)
        self.length, self.past, self.carried, self.is_initialized = length, past, list(carried), True

    def carrying(self, carried: list[Tensor]) -> "GraphCacheLayer":
        return GraphCacheLayer(self.steps, self.slots, self.length, self.past, carried)

    def write(self, step: Any, channel: int, new: Tensor) -> Tensor:
        slot = step - 1 if self.slots == self.steps else (step - 1) % self.slots
        slot = slot if isinstance(slot, Tensor) else new.new_full((), slot, dtype=torch.int64)
        self.carried[channel] = self.carried[channel].index_copy(0, slot.view(1), new[None])
        return torch.cat((self.past[channel].index_select(0, slot.view(1))[0], new), dim=2)

    def close(self, step: Any, frozen: Sequence[Tensor], length: int) -> None:
        if isinstance(step, Tensor) or step < self.steps:
            for channel, grid in enumerate(frozen):
                later = slots_after(step, self.steps, self.slots, grid.device)
                self.carried[channel] = torch.where(later, grid, self.carried[channel])

    def present(self) -> list[Tensor]:
        return [torch.cat(both, dim=3) for both in zip(self.past, self.carried, strict=True)]
