"""Collects what a caller asked to see of a pass: states, attention weights, and each step's output and share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..configuration_universal_transformer import UniversalTransformerConfig
from .masks import AttentionMetadata
from .packing import Tokens
from .parts.halting import Verdict


class Recorder:
    """Records have an entry for every step up to the cap, however early the tokens halt."""

    def __init__(
        self, config: UniversalTransformerConfig, options: Any, metadata: AttentionMetadata, embeddings: Tensor
    ) -> None:
        self.options, self.metadata = options, metadata
        self.every_step = options.output_steps or (options.has_labels and config.loss_at_every_step)
        self.is_idle = not (self.every_step or options.output_attentions or options.output_hidden_states)
        self.layers: dict[str, list[Tensor]] = {"hidden_states": [], "attentions": [], "cross_attentions": []}
        self.steps: dict[str, list[Tensor]] = {"halting_weights": [], "loss_weights": [], "exit_probabilities": []}
        self.outputs: list[Tensor] = []  # For each step, the output had that been the cap.
        if options.output_hidden_states:
            self.layers["hidden_states"].append(embeddings)

    def add_layer(self, state: Tensor, tokens: Tokens, weights: Tensor | None, cross_weights: Tensor | None) -> None:
        if states := self.layers["hidden_states"]:
            states.append(tokens.unpack(state.to(states[-1].dtype), onto=states[-1]))
        if self.options.output_attentions:
            if weights is None:
                weights = self._identity(state) * tokens.padding_mask(state.device)[:, None, :, None]
            self.layers["attentions"].append(weights)
            if cross_weights is not None:
                by_row = cross_weights.unflatten(2, (self.metadata.copies, -1)).transpose(1, 2).flatten(0, 1)
                self.layers["cross_attentions"].append(by_row if self.metadata.copies > 1 else cross_weights)

    def _identity(self, state: Tensor) -> Tensor:
        """The weights of a layer without self-attention: each token looks at itself."""
        metadata = self.metadata
        itself = torch.arange(metadata.positions.shape[1], device=state.device) == metadata.columns()[:, None]
        return itself.to(state.dtype).expand(1, metadata.config.num_attention_heads, -1, -1)

    def add_verdict(self, verdict: Verdict, state: Tensor, tokens: Tokens) -> None:
        if verdict.loss_weight is not None:
            self.steps["loss_weights"].append(tokens.unpack(verdict.loss_weight))
        if not self.options.output_steps:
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
