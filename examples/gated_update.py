"""A gated update as a part of one's own: each feature of the state takes a learned share of the block's output.

transformers-ut train --import examples/gated_update.py --input-injection gated --state-init zeros \
  --head symbols --grid-shape 3,3,3,3 --train train.csv --output runs/gated
"""

from typing import Any

import torch
from torch import Tensor, nn

from transformers_ut import Injection, UniversalTransformerConfig, register_injection


class GatedUpdate(Injection):
    """state <- state + g·(output - state), as in a GRU. A cell that is done can shut its gate, and stay as it is."""

    settings = {"gate_bias": 2.0}  # The gate starts nearly open.

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.gate = nn.Linear(2 * config.hidden_size, config.hidden_size)
        nn.init.zeros_(self.gate.weight)
        nn.init.constant_(self.gate.bias, config.gate_bias)

    def forward(self, state: Tensor, inputs: Tensor, number: Any) -> Tensor:
        return state + inputs

    def update(self, state: Tensor, output: Tensor, number: Any) -> Tensor:
        share = self.gate(torch.cat((state, output), dim=1)).sigmoid()
        return state + share * (output - state)


register_injection("gated", GatedUpdate)
