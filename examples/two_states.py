"""The two states of the Tiny Recursive Model (Jolicoeur-Martineau 2025) as a part of one's own.

transformers-ut train --import examples/two_states.py --input-injection two_states --state-init zeros \
  --head symbols --grid-shape 3,3,3,3 --train train.csv --output runs/two-states
"""

from typing import Any

import torch
from torch import Tensor

from transformers_ut import Injection, UniversalTransformerConfig, register_injection


class TwoStates(Injection):
    """The state is the answer, which the head reads. The memory holds a latent state, in which the block reasons.

    `latent_steps` times: latent <- block(input + answer + latent). Then once: answer <- block(answer + latent).
    """

    settings = {"latent_steps": 3}  # With the answer's step, that is one turn of training.

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        if config.latent_steps < 1:
            raise ValueError(f"`latent_steps` must be at least 1, got {config.latent_steps}.")

    def answers(self, number: Any, device: torch.device) -> Tensor:
        """`number` is an int or a tensor, since rows that were carried over stand at different steps."""
        return (torch.zeros((), dtype=torch.int64, device=device) + number) % (self.config.latent_steps + 1) == 0

    def start_memory(self, state: Tensor) -> dict[str, Tensor]:
        return {"latent": torch.zeros_like(state)}

    def forward(self, state: Tensor, inputs: Tensor, number: Any, memory: dict[str, Tensor]) -> Tensor:
        return state + memory["latent"] + inputs * ~self.answers(number, state.device)

    def update(
        self, state: Tensor, output: Tensor, number: Any, memory: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        answers = self.answers(number, state.device)
        return torch.where(answers, output, state), {"latent": torch.where(answers, memory["latent"], output)}


register_injection("two_states", TwoStates)
