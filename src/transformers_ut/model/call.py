"""The settings of one call, made once by whichever `forward` the caller reached."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..configuration_universal_transformer import UniversalTransformerConfig, check_steps, check_threshold


class Call(NamedTuple):
    num_encoder_steps: int | None = None  # None is the config's.
    num_decoder_steps: int | None = None
    threshold: float | None = None
    attentions: bool = False  # `output_attentions`
    hidden_states: bool = False  # `output_hidden_states`
    steps: bool = False  # `output_steps`
    extra_steps: int = 0  # drawn by `max_extra_steps`
    # What a head adds:
    head: Callable[[Tensor, Any], Tensor] | None = None  # from the running tokens' normed states to their logits
    scored: bool = False  # Whether it has labels.
    by_row: int = 0  # How many labels it takes for each row, or 0 if it takes one for each token.

    @classmethod
    def of(
        cls,
        config: UniversalTransformerConfig,
        kwargs: dict[str, Any],
        num_encoder_steps: int | None = None,
        num_decoder_steps: int | None = None,
        halting_threshold: float | None = None,
    ) -> "Call":
        """Takes the output switches out of `kwargs`."""
        if num_encoder_steps is not None:
            check_steps("num_encoder_steps", num_encoder_steps)
        if num_decoder_steps is not None:
            check_steps("num_decoder_steps", num_decoder_steps)
        if halting_threshold is not None:
            check_threshold(halting_threshold)
            if not (config.learns_to_halt or torch.compiler.is_compiling()):
                warnings.warn(f"`halting_threshold` has no effect with `halting={config.halting!r}`.", stacklevel=2)
        attentions, states = kwargs.pop("output_attentions", None), kwargs.pop("output_hidden_states", None)
        return cls(
            num_encoder_steps,
            num_decoder_steps,
            halting_threshold,
            bool(config.output_attentions if attentions is None else attentions),
            bool(config.output_hidden_states if states is None else states),
            bool(kwargs.pop("output_steps", None)),
        )
