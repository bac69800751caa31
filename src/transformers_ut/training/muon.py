"""Keller Jordan's Muon, which takes a small model further than AdamW does in as many updates."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainingArguments

_MOMENTUM = 0.95
_HIDDEN = re.compile(r"\.(prelude|layers|coda|injection)\.")


def _orthogonal(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1, by five Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(5):
        square = x @ x.T
        x = torch.addmm(x, torch.addmm(square, square, square, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.AdamW):
    """Muon for the matrices of the layers and of the injection, and AdamW for the rest.

    torch's own Muon has no second half, and computes in bfloat16, which is slow on most CPUs.
    """

    def __init__(self, model: PreTrainedModel, args: TrainingArguments) -> None:
        groups: dict[tuple[bool, bool], list[nn.Parameter]] = defaultdict(list)
        for name, weight in model.named_parameters():
            is_matrix = weight.dim() == 2 and min(weight.shape) > 1
            groups[is_matrix and bool(_HIDDEN.search(name)), weight.dim() > 1].append(weight)
        super().__init__(
            [
                {"params": weights, "muon": muon, "weight_decay": args.weight_decay * decays}
                for (muon, decays), weights in groups.items()
            ],
            lr=args.learning_rate,
            betas=(args.adam_beta1, args.adam_beta2),
            eps=args.adam_epsilon,
        )

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in filter(lambda group: group["muon"], self.param_groups):
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:  # AdamW looks for "step" when it loads a checkpoint.
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
                ahead = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
                # At this scale an update is as large as AdamW's, so one learning rate serves both.
                scale = 0.2 * max(weight.shape) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(_orthogonal(ahead), alpha=group["lr"] * scale)
                weight.grad = None  # AdamW then passes it by.
        return super().step(closure)
