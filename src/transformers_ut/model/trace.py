"""What a caller asked to see of a pass: states, attention weights, and each step's output and share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .call import Call
from .parts.halting import Verdict
from .scene import Scene
from .tokens import Tokens


class Trace:
    """Records have an entry for every step up to the cap, however early the tokens halt."""

    def __init__(self, call: Call, scene: Scene, start: Tensor) -> None:
        self.call, self.scene = call, scene
        self.watches_layers = call.attentions or call.hidden_states
        self.hidden_states = [start] if call.hidden_states else []
        self.attentions: list[Tensor] = []
        self.cross_attentions: list[Tensor] = []
        self.outputs: list[Tensor] = []  # For each step, the output had that been the cap.
        self.shares: list[Tensor] = []
        self.loss_weights: list[Tensor] = []

    def layer_ran(self, state: Tensor, tokens: Tokens, weights: Tensor | None, cross_weights: Tensor | None) -> None:
        if self.call.hidden_states:
            before = self.hidden_states[-1]
            self.hidden_states.append(tokens.unpack(state.to(before.dtype), onto=before))
        if self.call.attentions:
            self.attentions.append(self._identity(state) * tokens.marks(state) if weights is None else weights)
            if cross_weights is not None and self.scene.source is not None:
                if (copies := self.scene.source.copies) > 1:
                    cross_weights = cross_weights.unflatten(2, (copies, -1)).transpose(1, 2).flatten(0, 1)
                self.cross_attentions.append(cross_weights)

    def _identity(self, state: Tensor) -> Tensor:
        """The weights of a layer without self-attention: each token looks at itself."""
        places = self.scene.places
        itself = torch.arange(places.positions.shape[1], device=state.device) == places.columns()[:, None]
        return itself.to(state.dtype).expand(1, self.scene.heads, -1, -1)

    def judged(self, verdict: Verdict, state: Tensor, tokens: Tokens) -> None:
        if verdict.loss_weight is not None:
            self.loss_weights.append(tokens.unpack(verdict.loss_weight))
        if not self.call.steps:
            return
        ones = state.new_ones(state.shape[0], 1, dtype=torch.promote_types(state.dtype, torch.float32))
        weight, keep = (ones, 0 * ones) if verdict.weight is None else (verdict.weight, verdict.keep)
        if keep is not None and self.shares:
            self.shares = [torch.cat(self.shares, dim=-1) * (1 - tokens.unpack(1 - keep))]
        self.shares.append(tokens.unpack(weight))

    def capped(self, output: Tensor, tokens: Tokens) -> None:
        self.outputs.append(tokens.unpack(output, onto=self.outputs[-1] if self.outputs else None))

    def skip(self, layers: int) -> None:
        """Accounts for layers that no token needed."""
        if self.watches_layers and layers:
            self.hidden_states += self.hidden_states[-1:] * layers
            for record in (self.attentions, self.cross_attentions):
                record += [torch.zeros_like(last) for last in record[-1:]] * layers

    def fields(self, cap: int) -> dict[str, Any]:
        def by_step(record: list[Tensor]) -> Tensor | None:
            joined = torch.cat(record, dim=-1) if record else None
            return None if joined is None else F.pad(joined, (0, cap - joined.shape[-1]))

        return {
            "hidden_states": tuple(self.hidden_states) or None,
            "attentions": tuple(self.attentions) or None,
            "cross_attentions": tuple(self.cross_attentions) or None,
            "halting_weights": by_step(self.shares),
            "loss_weights": by_step(self.loss_weights),
        }
