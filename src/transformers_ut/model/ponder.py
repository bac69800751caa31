"""Carries each token's state, output and memory from step to step, until it halts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .parts.halting import Memory, Verdict
from .tokens import Tokens


class Halted(NamedTuple):
    """Tokens that stopped at one step. Each tensor has a row for each of them."""

    tokens: Tokens
    state: Tensor
    output: Tensor
    steps: Tensor
    cost: Tensor | None


class Running(NamedTuple):
    """The tokens that have not halted. The memory is the rule's, and is carried along unread."""

    tokens: Tokens
    state: Tensor
    memory: Memory
    output: Tensor | None = None

    def blend(self, state: Tensor, verdict: Verdict) -> Tensor:
        """What the tokens put out if they stop at this state."""
        if verdict.weight is None:
            return state
        if self.output is None:
            return verdict.weight * state
        return torch.addcmul(self.output if verdict.keep is None else verdict.keep * self.output, verdict.weight, state)

    def advance(self, state: Tensor, verdict: Verdict, step: int, last: bool) -> tuple[Halted | None, "Running | None"]:
        """Carries out a verdict: the tokens that halt and those that run on, or None for none."""
        tokens, output = self.tokens, self.blend(state, verdict)
        leaving: Tokens | None
        staying: Tokens | None
        if last or isinstance(verdict.halts, bool):
            leaving, staying = (tokens, None) if last or verdict.halts else (None, tokens)
        else:
            leaving, staying = tokens.split(verdict.halts)
        if leaving is None:
            return None, Running(tokens, state, verdict.memory, output)

        def of(part: Tokens, matrix: Tensor | None, otherwise: Tensor | None = None) -> Any:
            return None if matrix is None else tokens.narrow(part, matrix, otherwise)

        final, steps = of(leaving, state), of(leaving, verdict.steps)
        steps = torch.full((final.shape[0], 1), step, device=state.device) if steps is None else steps
        halted = Halted(
            leaving, final, final if output is state else of(leaving, output), steps, of(leaving, verdict.cost)
        )
        if staying is None:
            return halted, None
        # A dense layout goes on computing halted tokens. They keep their earlier values, so that those stay finite.
        memory = {name: of(staying, value, self.memory.get(name)) for name, value in verdict.memory.items()}
        rest = of(staying, state, self.state)
        return halted, Running(staying, rest, memory, rest if output is state else of(staying, output))


def gather(tokens: Tokens, halted: list[Halted]) -> tuple[Tensor, Tensor, Tensor | None]:
    """Every token's output, steps and cost, back at its place in the batch."""
    parts, costs = [group.tokens for group in halted], [group.cost for group in halted if group.cost is not None]
    if costs and len(costs) != len(halted):
        raise ValueError("A halting rule must give a `cost` at every step or at none.")
    return (
        tokens.join(parts, [group.output for group in halted]),
        tokens.join(parts, [group.steps for group in halted])[..., 0],
        tokens.join(parts, costs)[..., 0] if costs else None,
    )
