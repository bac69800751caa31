"""The ways to start the loop, and to show it the token's input again at each step."""

from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor, nn

from ...configuration_universal_transformer import UniversalTransformerConfig
from ...errors import UsageError
from .registry import Part, register_part

# Evenly spaced quantiles of normal noise within three deviations.
_NOISE = tuple(NormalDist().inv_cdf(0.00135 + 0.9973 * (index + 0.5) / 1024) for index in range(1024))
_PRIME = 2**31 - 1


class Injection(Part):
    """Makes the first state and each step's input. Tensors are (count, width), with a row for each running token."""

    adds_inputs = False

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.config = config

    def start(self, inputs: Tensor) -> Tensor:
        """The first state, as `state_init` says, unless the caller gives an `initial_state`."""
        if self.config.state_init == "random":
            return self._noise(torch.randint(len(_NOISE), inputs.shape, device=inputs.device), inputs.dtype)
        # If the first step adds the input, starting from it too would count it twice.
        return torch.zeros_like(inputs) if self.config.state_init == "zeros" or self.adds_inputs else inputs

    def start_at(self, positions: Tensor, inputs: Tensor) -> Tensor:
        """Outside training, noise that follows from each token's position, so that a text has one answer."""
        if type(self).start is not Injection.start:
            return self.start(inputs)
        mixed = positions[:, None] * inputs.shape[1] + torch.arange(inputs.shape[1], device=inputs.device)
        for _ in range(3):
            mixed = (mixed + 123_456_789) % _PRIME
            mixed = mixed * mixed % _PRIME
        return self._noise(mixed % len(_NOISE), inputs.dtype)

    def _noise(self, quantiles: Tensor, dtype: torch.dtype) -> Tensor:
        return (torch.tensor(_NOISE, device=quantiles.device)[quantiles] * self.config.state_init_std).to(dtype)

    def forward(self, state: Tensor, inputs: Tensor, number: Any) -> Tensor:
        """What the block reads at step `number`, from 1, before the coordinates are added."""
        raise NotImplementedError


class NoInjection(Injection):
    """The paper's: the input is the first state, and is not seen again."""

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        if config.state_init != "input":
            raise UsageError(f"`state_init={config.state_init!r}` needs `input_injection`, or the input is never read.")

    def forward(self, state: Tensor, inputs: Tensor, number: Any) -> Tensor:
        return state


class AddInjection(Injection):
    """The state plus the input."""

    adds_inputs = True

    def forward(self, state: Tensor, inputs: Tensor, number: Any) -> Tensor:
        return state + inputs


class ConcatInjection(Injection):
    """A linear adapter on the state and the input, side by side (Geiping et al. 2025)."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.adapter = nn.Linear(2 * config.hidden_size, config.hidden_size, config.use_bias)

    def forward(self, state: Tensor, inputs: Tensor, number: Any) -> Tensor:
        return self.adapter(torch.cat((state, inputs), dim=-1))


def register_injection(name: str, cls: type[Injection]) -> None:
    """Makes `input_injection=name` choose this class."""
    register_part("input_injection", Injection, name, cls)


register_injection("none", NoInjection)
register_injection("add", AddInjection)
register_injection("concat", ConcatInjection)
