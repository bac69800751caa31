"""Collects what a caller asked to see of a pass: states, attention weights, and each step's output and share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..configuration_universal_transformer import UniversalTransformerConfig
from ..errors import UsageError
from .masks import Running
from .packing import Tokens
from .parts.halting import Verdict


class Recorder:
    """Records have an entry for every step up to the cap, however early the tokens halt."""

    def __init__(self, config: UniversalTransformerConfig, asked: dict[str, Any], has_labels: bool) -> None:
        """Takes the `output_` keywords out of those that were `asked`."""
        names = ("output_attentions", "output_hidden_states", "output_steps", "output_final_state")
        self.attentions, self.hidden_states, self.shares, self.final_state = (
            bool(getattr(config, name, False) if (value := asked.pop(name, None)) is None else value) for name in names
        )
        self.config, self.every_step = config, self.shares or (has_labels and config.loss_at_every_step)
        self.is_idle = not (self.every_step or self.attentions or self.hidden_states)
        self.layers: dict[str, list[Tensor]] = {"hidden_states": [], "attentions": [], "cross_attentions": []}
        self.steps: dict[str, list[Tensor]] = {"halting_weights": [], "loss_weights": [], "exit_probabilities": []}
        self.outputs: list[Tensor] = []  # For each step, the output had that been the cap.

    def add_layer(self, state: Tensor, running: Running, weights: Tensor | None, cross_weights: Tensor | None) -> None:
        tokens = running.tokens
        if states := self.layers["hidden_states"]:
            states.append(tokens.unpack(state.to(states[-1].dtype), onto=states[-1]))
        if not self.attentions:
            return
        if running.self_mask is None:  # Without self-attention, each token looks at itself.
            keys = torch.arange(running.metadata.positions.shape[1], device=state.device)
            itself = (keys == running.metadata.columns()[:, None]).to(state.dtype)
            runs = tokens.padding_mask(state.device)[:, None, :, None]
            weights = itself.expand(1, self.config.num_attention_heads, -1, -1) * runs
        if weights is None:
            name = self.config._attn_implementation
            raise UsageError(f"`attn_implementation={name!r}` returns no weights, which `output_attentions` needs.")
        self.layers["attentions"].append(weights)
        if cross_weights is not None:
            if cross_weights.shape[0] != tokens.batch:  # Rows that share a source lie side by side in its grid.
                cross_weights = cross_weights.unflatten(2, (-1, tokens.length)).transpose(1, 2).flatten(0, 1)
            self.layers["cross_attentions"].append(cross_weights)

    def add_verdict(self, verdict: Verdict, state: Tensor, tokens: Tokens) -> None:
        if verdict.loss_weight is not None:
            self.steps["loss_weights"].append(tokens.unpack(verdict.loss_weight))
        if not self.shares:
            return
        if verdict.exit_probability is not None:
            self.steps["exit_probabilities"].append(tokens.unpack(verdict.exit_probability))
        ones = state.new_ones(state.shape[0], 1, dtype=torch.promote_types(state.dtype, torch.float32))
        weight, keep = (ones, 0 * ones) if verdict.weight is None else (verdict.weight, verdict.keep)
        shares = self.steps["halting_weights"]
        if keep is not None and shares:
            shares[:] = [torch.cat(shares, dim=-1) * (1 - tokens.unpack(1 - keep))]
        shares.append(tokens.unpack(weight))

    def add_output(self, output: Tensor, tokens: Tokens) -> None:
        self.outputs.append(tokens.unpack(output, onto=self.outputs[-1] if self.outputs else None))

    def skip(self, layers: int) -> None:
        """Accounts for layers that no token needed."""
        for name, record in self.layers.items():
            if record:
                record += [record[-1] if name == "hidden_states" else torch.zeros_like(record[-1])] * layers

    def fields(self, cap: int) -> dict[str, Any]:
        joined = {name: torch.cat(record, dim=-1) for name, record in self.steps.items() if record}
        by_step = {name: F.pad(values, (0, cap - values.shape[-1])) for name, values in joined.items()}
        return by_step | {name: tuple(record) for name, record in self.layers.items() if record}
