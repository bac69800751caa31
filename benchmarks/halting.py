"""Gives a model with random weights halting that differs from token to token, around a chosen mean."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .workloads import DEPTH

# Of the halting logit over tokens. At a mean of two steps, it has a fifth halt at once and a few run to the cap.
_SPREAD = 2.5


def _stacks(model: nn.Module) -> list[nn.Module]:
    return [model.model.encoder.recurrence, model.model.decoder.recurrence]


@contextmanager
def _watching(modules: list[nn.Module], note: Callable[..., Any]) -> Iterator[list[list[Any]]]:
    """Lists `note(arguments by name, output)` for each call of each module."""

    def hook(seen: list[Any], module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        seen.append(note(signature(module.forward).bind_partial(*args).arguments, output))

    notes: list[list[Any]] = [[] for _ in modules]
    handles = [module.register_forward_hook(partial(hook, seen)) for module, seen in zip(modules, notes, strict=True)]
    yield notes
    for handle in handles:
        handle.remove()


def steps_taken(model: nn.Module, run: Callable[[], Any]) -> list[Tensor]:
    """The steps of each real token during `run`, for the encoder and the decoder."""
    with _watching(_stacks(model), lambda args, output: output["ponder_steps"][output["ponder_steps"] > 0]) as notes:
        run()
    return [torch.cat(steps) for steps in notes]


def calibrate(model: nn.Module, run: Callable[[], Any], mean: int) -> None:
    units = [stack.halting.unit for stack in _stacks(model)]
    for unit in units:
        unit.bias.data.fill_(20 if mean == 1 else -20)
    if mean in (1, DEPTH):
        return

    rules = [stack.halting for stack in _stacks(model)]
    with _watching(rules, lambda args, _: (args["step"].number, args["step"].state.detach())) as notes:
        run()
    for unit, seen in zip(units, notes, strict=True):
        states = [torch.cat([state for at, state in seen if at == step]).float() for step in range(1, DEPTH + 1)]
        states = [F.layer_norm(state, state.shape[-1:]) for state in states]
        # Blind to each step's mean state, or the step signal would decide for all tokens alike.
        means = torch.linalg.qr(torch.stack([state.mean(0) for state in states], dim=1)).Q
        weight = unit.weight[0].detach().float()
        weight = weight - means @ (means.T @ weight)
        unit.weight.data[0] = weight * _SPREAD / (states[0] @ weight).std()
        unit.bias.data.zero_()

    for halving in range(7):
        for unit, steps in zip(units, steps_taken(model, run), strict=True):
            unit.bias.data += 4 / 2**halving * (1 if steps.float().mean() > mean else -1)
