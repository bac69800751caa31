"""The ways to start the loop, to show it the token's input again at each step, and to take in the block's output."""

from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor, nn

from ...configuration_universal_transformer import UniversalTransformerConfig
from ...errors import UsageError
from ..validation import can_read
from .halting import Memory
from .registry import Part, register_part

# Evenly spaced quantiles of normal noise within three deviations.
_NOISE = tuple(NormalDist().inv_cdf(0.00135 + 0.9973 * (index + 0.5) / 1024) for index in range(1024))
_PRIME = 2**31 - 1


class Injection(Part):
    """Makes the first state and each step's input. Tensors are (count, width), with a row for each running token.

    A subclass may define these too:

    update(state, output, number) -> the next state, from the state before the step and the block's output.
    start_memory(state) -> a dict of tensors, each (count, any size), from the first state. `forward` and `update` then
        get it as the argument `memory`, and `update` returns the next one after the state.
    """

    update: Callable[..., Any]
    start_memory: Callable[[Tensor], Memory]
    adds_inputs = False
    reads_head = False  # Whether `forward` gets the head's logits of the state, as the keyword `logits`.

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.config = config
        self.updates, self.remembers = hasattr(self, "update"), hasattr(self, "start_memory")
        if self.remembers and not self.updates:
            raise UsageError(f"{type(self).__name__} has a `start_memory`, so it needs an `update` too.")

    def start(self, inputs: Tensor) -> Tensor:
        """The first state, as `state_init` says, unless the caller gives an `initial_state`."""
        if self.config.state_init == "random":
            return self._noise(torch.randint(len(_NOISE), inputs.shape, device=inputs.device), inputs.dtype)
        # If the first step adds the input, starting from it too would count it twice.
        return torch.zeros_like(inputs) if self.config.state_init == "zeros" or self.adds_inputs else inputs

    def start_at(self, positions: Tensor, inputs: Tensor) -> Tensor:
        """Outside training, noise that follows from each token's position, so that a text has one answer."""
        if type(self).start is not Injection.start:
            return self.start(inputs)
        mixed = positions[:, None] * inputs.shape[1] + torch.arange(inputs.shape[1], device=inputs.device)
        for _ in range(3):
            mixed = (mixed + 123_456_789) % _PRIME
            mixed = mixed * mixed % _PRIME
        return self._noise(mixed % len(_NOISE), inputs.dtype)

    def _noise(self, quantiles: Tensor, dtype: torch.dtype) -> Tensor:
        return (torch.tensor(_NOISE, device=quantiles.device)[quantiles] * self.config.state_init_std).to(dtype)

    def forward(self, state: Tensor, inputs: Tensor, number: Any) -> Tensor:
        """What the block reads at step `number`, from 1, before the coordinates are added."""
        raise NotImplementedError

    def next_state(self, state: Tensor, output: Tensor, number: Any, memory: Memory) -> tuple[Tensor, Memory]:
        """Checks the result of `update`, where a wrong shape could broadcast to one that looks right."""
        given: Any = (
            self.update(state, output, number, memory=memory)
            if self.remembers
            else (self.update(state, output, number), {})
        )
        new, kept = given if isinstance(given, tuple) and len(given) == 2 else (None, None)
        if can_read(state) and _shapes(new, kept) != (wanted := _shapes(state, memory)):
            what = "the next state and a dict with the next memory" if self.remembers else "the next state alone"
            raise UsageError(f"{type(self).__name__}'s `update` must return {what}, with the shapes {wanted}.")
        return new.to(state.dtype), {name: kept[name].to(x.dtype) for name, x in memory.items()}  # type: ignore[index,union-attr]

    def resume(self, given: Tensor) -> tuple[Tensor, Memory]:
        """The state and the memory from a first state, or from an earlier pass's, which has them side by side."""
        state = given[:, : (width := self.config.hidden_size)]
        memory = self.start_memory(state)
        for name, x in memory.items():
            if x.dim() != 2 or x.shape[0] != state.shape[0] or not x.is_floating_point():
                raise UsageError(f"{type(self).__name__}'s memory {name!r} must be floats, with a row for each token.")
        sizes = [x.shape[1] for x in memory.values()]
        if given.shape[1] == width:
            return state, memory
        if given.shape[1] != width + sum(sizes):
            widths = f"{width}, or {width + sum(sizes)} with the memory"
            raise UsageError(f"`initial_state` must have the width {widths}, got {given.shape[1]}.")
        return state, dict(zip(memory, given[:, width:].split(sizes, dim=1), strict=True))


def side_by_side(state: Tensor, memory: Memory) -> Tensor:
    return torch.cat((state, *memory.values()), dim=1) if memory else state


def _shapes(state: Any, memory: Any) -> dict[str, Any]:
    named = {"state": state, **(memory if isinstance(memory, dict) else {})}
    return {name: tuple(x.shape) if isinstance(x, Tensor) else None for name, x in named.items()}


class NoInjection(Injection):
    """The paper's: the input is the first state, and is not seen again."""

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        if config.state_init != "input":
            raise UsageError(f"`state_init={config.state_init!r}` needs `input_injection`, or the input is never read.")

    def forward(self, state: Tensor, inputs: Tensor, number: Any) -> Tensor:
        return state


class AddInjection(Injection):
    """The state plus the input."""

    adds_inputs = True

    def forward(self, state: Tensor, inputs: Tensor, number: Any) -> Tensor:
        return state + inputs


class ConcatInjection(Injection):
    """A linear adapter on the state and the input, side by side (Geiping et al. 2025)."""

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.adapter = nn.Linear(2 * config.hidden_size, config.hidden_size, config.use_bias)

    def forward(self, state: Tensor, inputs: Tensor, number: Any) -> Tensor:
        return self.adapter(torch.cat((state, inputs), dim=-1))


class AnswerInjection(Injection):
    """The input plus an embedding of the label that the head last chose. Nothing else passes from step to step.

    So no signal can fade with distance or time, and a local rule that is learnt on small grids can hold on large ones.
    """

    adds_inputs = reads_head = True

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.answers = nn.Embedding(config.num_labels, config.hidden_size)
        self.answers.__dict__.update(init_gain=2.0)  # as large as a token's embedding

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        if config.num_coda_layers or config.state_init == "random":
            raise UsageError("`input_injection='answer'` takes no `num_coda_layers`, and no random `state_init`.")

    def forward(self, state: Tensor, inputs: Tensor, number: Any, logits: Tensor | None = None) -> Tensor:
        if logits is None or logits.shape[1] != self.answers.num_embeddings:
            raise UsageError("`input_injection='answer'` needs a head that chooses among `num_labels` labels.")
        has_answer = state.abs().amax(1, keepdim=True) > 0  # The first state is zero.
        return inputs + self.answers(logits.argmax(1)) * has_answer


def register_injection(name: str, cls: type[Injection]) -> None:
    """Makes `input_injection=name` choose this class."""
    register_part("input_injection", Injection, name, cls)


register_injection("none", NoInjection)
register_injection("add", AddInjection)
register_injection("concat", ConcatInjection)
register_injection("answer", AnswerInjection)
