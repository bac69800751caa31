"""The ways to start the loop, and to show it the token's input again at each step."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ...configuration_universal_transformer import UniversalTransformerConfig
from ...errors import UsageError
from .registry import Part, register_part


class Injection(Part):
    """Makes the first state and each step's input. Tensors are (count, width), with a row for each running token."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.config = config

    def start(self, inputs: Tensor) -> Tensor:
        """The first state, as `state_init` says, unless the caller gives an `initial_state`."""
        if self.config.state_init == "random":
            # Normal noise within three deviations. `trunc_normal_` would branch on its values, which no graph can.
            uniform = 2 * torch.rand_like(inputs, dtype=torch.float32) - 1
            noise = (uniform * math.erf(3 / math.sqrt(2))).erfinv() * math.sqrt(2)
            return (noise * self.config.state_init_std).to(inputs.dtype)
        return torch.zeros_like(inputs) if self.config.state_init == "zeros" else inputs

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

    def start(self, inputs: Tensor) -> Tensor:
        # The first step adds the input, so starting from it too would count it twice.
        return torch.zeros_like(inputs) if self.config.state_init == "input" else super().start(inputs)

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
