"""Brings the ponder cost into the gradient when someone else computes the loss.

The cost rides on the backward pass of the output states, as a mixture of experts' auxiliary loss does. It stays out
if the loss has it already.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from ..integrations.compat import outside_graphs
from .trainers import Update

_OWN_LOSS = "To do that yourself, set `ponder_weight=0` and add your multiple of `outputs.ponder_loss`."


class _Ride(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.devices = settings, [None if cost is None else cost.device for cost in inputs[:4]]
        # Not views, which a caller could not change in place.
        return tuple(given.clone() for given in inputs[3:])

    @staticmethod
    def backward(ctx: Any, for_cost: Tensor | None, *for_states: Tensor | None) -> tuple[Tensor | None, ...]:
        weight, by_row, update, counted = ctx.settings
        reached = [(gradient != 0).any(-1) for gradient in for_states if gradient is not None]
        if for_cost is not None or not reached:
            return None, None, None, None, for_cost, *for_states
        # A token has a label if the loss depends on it. As in the model's own loss, a row counts once for each.
        labelled = torch.stack(reached).any(0)
        counts = labelled.any(1) * by_row if by_row else labelled.sum(1)
        if update is not None:
            factor = update.factor(counts.sum())
        elif counted:
            raise ValueError(
                "The ponder cost cannot be scaled like a loss that this trainer computes, as under DataParallel. "
                f"Launch a process for each device with `torchrun`. {_OWN_LOSS}"
            )
        else:
            factor = 1 / counts.sum().clamp(min=1)
            warnings.warn(
                "This loss lacks the ponder cost, so `ponder_weight` times its mean was added to the gradient. That is "
                f"right unless the loss is scaled, as for accumulation or float16. {_OWN_LOSS}",
                stacklevel=1,
            )
        for_rows = weight * factor * counts
        source, target, excess, whole = ctx.devices
        if target is None:
            for_excess = excess and (weight * factor * labelled).to(excess)
            return None, None, None, for_excess, for_rows.to(whole), *for_states
        real = labelled.flip(1).cumsum(1).flip(1) > 0
        for_target = real * (for_rows / real.sum(1).clamp(min=1))[:, None]
        return None, source and for_rows.to(source), for_target.to(target), None, None, *for_states


@outside_graphs("Without `labels`, the ponder cost joins the gradient outside the graph. Or set `ponder_weight=0`.")
def ride(output: Any, weight: float, by_row: int, counted: bool, source: Any = None, target: Any = None) -> None:
    """`counted` says that a trainer passed its count of labels.

    A seq2seq decoder without a mask gives its cost in two parts, that of each `source` row and each `target` token,
    since only the loss can tell where its padding begins.
    """
    states = {id(state): state for state in (output.last_hidden_state, *(output.step_states or ()))}
    settings = (weight, by_row, Update.running(), counted)
    costs = (source, target, output.get("document_excess"), output.ponder_cost)
    output.ponder_cost, *ridden = _Ride.apply(settings, *costs, *states.values())
    replaced = dict(zip(states, ridden, strict=True))
    output.last_hidden_state = ridden[0]
    if output.step_states is not None:
        output.step_states = tuple(replaced[id(state)] for state in output.step_states)


@outside_graphs("A loss at every step needs `labels`.")
def miss_labels(setting: str, counted: bool) -> None:
    """The loss at every step cannot ride along, since it needs the labels."""
    message = (
        f"{setting} trains on every step's logits, but the model got no `labels`. Let the model compute the loss, with "
        "`label_smoothing` in its config if you need that, or pass `output_steps=True` and score `step_logits`."
    )
    if counted or Update.running() is not None:
        raise ValueError(message)
    warnings.warn(message, stacklevel=2)
