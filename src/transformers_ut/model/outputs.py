"""Transformers' output classes, with the loop's fields added at the end so that tuples keep their usual order.

`ponder_steps` is (batch, length) and 0 at padding. `ponder_cost` is each row's mean of N + R, summed over the stacks.
`ponder_loss` is the weighted mean of the rows' costs, before `ponder_weight`.
"""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_outputs as stock

# Transformers 5.24.1 renamed `past_key_values`. Our arguments and outputs answer to both names on every release.
CACHE = "cache" if "cache" in stock.BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"


def new_output(kind: Any, values: dict[str, Any], lists_loss: bool = False) -> Any:
    """`kind(**values)`, with `metadata` as an attribute only, and `ponder_loss` too unless it `lists_loss`.

    Pipelines split every listed field by row.
    """
    unlisted = ("metadata",) if lists_loss else ("metadata", "ponder_loss")
    listed = {name: value for name, value in values.items() if value is not None and name not in unlisted}
    if torch.compiler.is_compiling():
        output = kind(**listed)
    else:  # The stock constructor lists all fields for each of them, which slows decoding.
        output = kind.__new__(kind)
        for name in sorted(listed, key=list(kind.__dataclass_fields__).index):
            OrderedDict.__setitem__(output, name, listed[name])
        vars(output).update(listed)
    for name in unlisted:
        if name in values:
            object.__setattr__(output, name, values[name])
    return output


class _HasCache:
    if CACHE != "cache":
        cache = property(lambda self: self.past_key_values)


@dataclass
class StackOutput(stock.BaseModelOutputWithPastAndCrossAttentions, _HasCache):
    ponder_steps: Tensor | None = None
    ponder_cost: Tensor | None = None
    ponder_loss: Tensor | None = None  # None from a bare encoder: beam search repeats every field along the batch.
    step_states: tuple[Tensor, ...] | None = None
    halting_weights: Tensor | None = None
    final_state: Tensor | None = None
    exit_probabilities: Tensor | None = None
    # For a loss:
    loss_weights: Tensor | None = None
    label_cost: Tensor | None = None  # (batch, length): what each token's label brings, if not its row's cost
    router_logits: tuple[Tensor, ...] | None = None
    # What a decoder needs to know of its source, where the attention mask does not tell it:
    positions: Tensor | None = None
    segment_ids: Tensor | None = None


@dataclass
class Seq2SeqModelOutput(stock.Seq2SeqModelOutput, _HasCache):
    encoder_ponder_steps: Tensor | None = None
    decoder_ponder_steps: Tensor | None = None
    ponder_cost: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_states: tuple[Tensor, ...] | None = None
    encoder_halting_weights: Tensor | None = None
    decoder_halting_weights: Tensor | None = None
    final_state: Tensor | None = None
    exit_probabilities: Tensor | None = None
    loss_weights: Tensor | None = None
    label_cost: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None


@dataclass
class Seq2SeqLMOutput(stock.Seq2SeqLMOutput, _HasCache):
    encoder_ponder_steps: Tensor | None = None
    decoder_ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_logits: tuple[Tensor, ...] | None = None
    encoder_halting_weights: Tensor | None = None
    decoder_halting_weights: Tensor | None = None
    final_state: Tensor | None = None
    exit_probabilities: Tensor | None = None


@dataclass
class CausalLMOutput(stock.CausalLMOutputWithPast, _HasCache):
    ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_logits: tuple[Tensor, ...] | None = None
    halting_weights: Tensor | None = None
    final_state: Tensor | None = None
    exit_probabilities: Tensor | None = None
    aux_loss: Tensor | None = None


@dataclass
class ClassifierOutput(stock.SequenceClassifierOutput):
    ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_logits: tuple[Tensor, ...] | None = None
    halting_weights: Tensor | None = None
    final_state: Tensor | None = None
    exit_probabilities: Tensor | None = None


@dataclass
class AnswerOutput(stock.QuestionAnsweringModelOutput):
    ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_logits: tuple[Tensor, ...] | None = None  # Each is (batch, length, 2): the start's, then the end's.
    halting_weights: Tensor | None = None
    final_state: Tensor | None = None
    exit_probabilities: Tensor | None = None
