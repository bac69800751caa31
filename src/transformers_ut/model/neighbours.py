"""How a running token sees the other tokens of its row: running, halted and cached."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .scene import View

Keep = Callable[[int, Tensor], Tensor]  # From a channel's number and the new tokens to all tokens, through a cache.


class Neighbours:
    """What the tokens show to each other in one layer, at one step.

    Each call opens the next channel: one for keys and values, one for the input of each convolution. Running tokens
    overwrite their places in it, so a halted token goes on showing what it wrote last. Padding shows zeros.
    """

    def __init__(self, view: View, held: Sequence[Tensor], keep: Keep | None) -> None:
        self._view, self._held, self._keep = view, held, keep
        self.shown: list[Tensor] = []

    def share(self, matrix: Tensor) -> Tensor:
        """(count, groups, size) of the running tokens -> (batch, groups, keys, size) of all tokens"""
        channel = len(self.shown)
        self.shown.append(self._view.tokens.overwrite(self._held[channel] if self._held else None, matrix))
        grid = self.shown[channel].transpose(1, 2)
        return grid if self._keep is None else self._keep(channel, grid)

    def slide(self, x: Tensor, function: Callable[[Tensor], Tensor], before: int, after: int = 0) -> Tensor:
        """Mixes each token's row of `x`, (count, size), with the rows of its `before` and `after` neighbours.

        `function` maps (rows, before + n + after, size) to (rows, n, any size), as a convolution without padding does.
        Beyond a document's ends it reads zeros.
        """
        if after and self._view.causal:
            raise ValueError(f"A causal transition cannot see the future, so `after` must be 0, got {after}.")
        tokens, places = self._view.tokens, self._view.places
        row = self.share(x[:, None])[:, 0]  # (batch, keys, size)
        if places.documents is None and isinstance(places.past, int):
            reach = before + places.length
            row = row[:, -reach:]
            return tokens.pack(function(F.pad(row, (0, 0, reach - row.shape[1], after))))

        # Each token gets a window of its own.
        keys, device = row.shape[1], row.device
        columns = places.columns()[:, None] + torch.arange(-before, after + 1, device=device)
        inside = (columns >= 0) & (columns < keys)
        flat = torch.arange(tokens.batch, device=device)[:, None, None] * keys + columns.clamp(0, keys - 1)
        if places.documents is not None:
            documents = places.documents.expand(tokens.batch, -1)
            inside = inside & (documents.flatten()[flat] == places.new(documents)[..., None])
        windows = row.flatten(0, 1)[tokens.pack(flat)] * tokens.pack(inside.expand_as(flat))[..., None]
        return function(windows)[:, 0]
