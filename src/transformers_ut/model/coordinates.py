"""What is added to the state before each step: the token's position, the step's number, and perhaps its input."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from ..configuration_universal_transformer import UniversalTransformerConfig
from .parts.positions import sinusoid
from .tokens import Tokens
from .validation import can_read


def _step_sinusoid(step: int, width: int, base: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return sinusoid(torch.full((), step, device=device), width, base).to(dtype)


@lru_cache(maxsize=1024)
def _kept_step_sinusoid(step: int, width: int, base: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kept between calls, as decoding asks again for every token."""
    with torch.inference_mode(False):
        return _step_sinusoid(step, width, base, dtype, device)


class Coordinates(nn.Module):
    """One stack's position embedding and step embedding."""

    def __init__(self, config: UniversalTransformerConfig, steps: int, causal: bool) -> None:
        super().__init__()
        position = config.part("position_embedding")(config, causal)
        self.stored_as = position.stored_as
        self.add_module(position.stored_as, position)
        self.base = config.sinusoid_base if config.step_embedding == "sinusoidal" else None
        self.steps = nn.Embedding(steps, config.hidden_size) if config.step_embedding == "learned" else None

    @property
    def positions(self) -> Any:
        return self._modules[self.stored_as]


class Signals:
    """The coordinates of one pass, built once and handed out for whichever tokens run."""

    def __init__(self, coordinates: Coordinates, positions: Tensor, cap: int, like: Tensor) -> None:
        signal = getattr(coordinates.positions, "signal", None)
        self.first = self.later = None if signal is None else signal(positions).to(like.dtype)
        self.table = None if coordinates.steps is None else coordinates.steps(torch.arange(cap, device=like.device))
        self.base = coordinates.base
        self.packed: tuple[Tokens, Tensor, Tensor] | None = None  # The latest, since tokens change only by halting.
        self.sinusoid = _kept_step_sinusoid if can_read(like) and type(like) is Tensor else _step_sinusoid

    def inject(self, start: Tensor) -> None:
        """Adds the loop's input, (batch, length, width), again from the second step on."""
        self.later = start if self.first is None else start + self.first

    def add(self, state: Tensor, tokens: Tokens, step: int) -> Tensor:
        """state + coordinate(i, step). Steps count from 1; a prelude is step 0, which has no signal of its own."""
        if (by_place := self.later if step > 1 else self.first) is not None:
            if self.packed is None or self.packed[0] is not tokens or self.packed[1] is not by_place:
                self.packed = tokens, by_place, tokens.pack(by_place)
            state = state + self.packed[2]
        if step and self.table is not None:
            return state + self.table[step - 1]
        if step and self.base is not None:
            return state + self.sinusoid(step, state.shape[-1], self.base, state.dtype, state.device)
        return state
