"""The ways to make one block of a few layers from a stack of many."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import UniversalTransformerConfig
from ..configuration_universal_transformer import bias_for_all_steps, check_count
from ..errors import UsageError
from .weights import State, in_turn

# Of `depth` layers, those that are averaged into one `place` of a block of `size`.
FOLDS: dict[str, Callable[[int, int, int], list[int]]] = {
    "spread": lambda depth, size, place: [place * (depth - 1) // max(size - 1, 1)],
    "first": lambda depth, size, place: [place],
    "last": lambda depth, size, place: [depth - size + place],
    "average": lambda depth, size, place: list(range(place, depth, size)),
}
DEFAULT_FOLD = "spread"

logger = logging.getLogger(__name__)


def block_size(
    depths: Sequence[int], described: str, layers_per_step: int | None, fold: str | None, halting: str
) -> int:
    """The size of a block that loops to each of these depths. Refuses options that would do nothing."""
    size = depths[0] if layers_per_step is None else layers_per_step
    check_count("layers_per_step", size)
    sizes = [number for number in range(1, min(depths) + 1) if not any(depth % number for depth in depths)]
    if size not in sizes:
        raise UsageError(f"`layers_per_step` must divide {described}: choose from {sizes}, got {size}.")
    if fold is not None and fold not in FOLDS:
        raise UsageError(f"`fold` must be one of {', '.join(map(repr, FOLDS))}, got {fold!r}.")
    if size == max(depths) and (fold is not None or halting != "none"):
        idle = "halting" if fold is None else "fold"
        raise UsageError(f"`{idle}` has no effect with all layers in one step. Set `layers_per_step` below {size}.")
    return size


def block_of(layers: dict[int, State], size: int, fold: str | None, subject: str) -> State:
    """From layers by their numbers in the source. After `subject`, it reports which it holds and which it lacks."""
    if size == len(layers):
        return in_turn("layers", layers.values())
    numbers, choose = list(layers), FOLDS[fold or DEFAULT_FOLD]
    groups = [[numbers[at] for at in choose(len(layers), size, place)] for place in range(size)]
    kept = ", ".join("+".join(map(str, group)) for group in groups)
    dropped = ", ".join(str(number) for number in numbers if not any(number in group for group in groups))
    logger.info(f"{subject} layers {kept}, {f'without {dropped}' if dropped else 'averaged'}.")
    return in_turn("layers", (_mean([layers[number] for number in group]) for group in groups))


def _mean(layers: list[State]) -> State:
    if len(layers) == 1:
        return layers[0]
    return {name: torch.stack([layer[name] for layer in layers]).mean(0) for name in layers[0]}


def halting_fields(halting: str, steps: int, rules: Sequence[str] = ("none", "act", "confidence")) -> dict[str, Any]:
    if halting not in rules:
        raise UsageError(f"`halting` must be one of {', '.join(map(repr, rules))}, got {halting!r}.")
    return {"halting": halting} | ({"halting_bias": bias_for_all_steps(steps)} if halting == "act" else {})


def halting_unit(config: UniversalTransformerConfig) -> State:
    """For ACT, one that starts out running every step."""
    if config.halting != "act":
        return {}
    bias = torch.full((1,), float(config.halting_bias))
    return {"halting.unit.weight": torch.zeros(1, config.hidden_size), "halting.unit.bias": bias}
