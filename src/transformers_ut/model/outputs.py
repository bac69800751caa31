"""Transformers' output classes, with the ponder fields added at the end so that tuples keep their usual order.

`ponder_steps` is (batch, length) and 0 at padding. `ponder_cost` is each row's mean of N + R, summed over the stacks.
`ponder_loss` is the weighted mean of the rows' costs, before `ponder_weight`.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import modeling_outputs as stock

from ..integrations.compat import HasCache


def with_ponder_loss(output: Any, ponder_loss: Tensor | None, listed: bool) -> Any:
    """Sets `ponder_loss`, as an attribute only unless `listed`: pipelines split every listed field by row."""
    (setattr if listed else object.__setattr__)(output, "ponder_loss", ponder_loss)
    return output


def with_lengths(output: Any, lengths: list[int] | None) -> Any:
    """Notes how many tokens each row has, which saves a head from waiting for the device to count them."""
    object.__setattr__(output, "row_lengths", lengths)
    return output


class _Sparse:
    """Transformers lists all fields on each assignment, which slows decoding. Most of ours are None."""

    def __setattr__(self, name: str, value: Any) -> None:
        if value is None and name in type(self).__dataclass_fields__:  # type: ignore[attr-defined]
            object.__setattr__(self, name, None)
        else:
            super().__setattr__(name, value)


@dataclass
class StackOutput(_Sparse, stock.BaseModelOutputWithPastAndCrossAttentions, HasCache):
    ponder_steps: Tensor | None = None
    ponder_cost: Tensor | None = None
    ponder_loss: Tensor | None = None  # None from a bare encoder: beam search repeats every field along the batch.
    step_states: tuple[Tensor, ...] | None = None
    halting_weights: Tensor | None = None
    loss_weights: Tensor | None = None
    token_costs: Tensor | None = None  # from a decoder that reads a source, in training
    document_excess: Tensor | None = None  # In packed rows: the mean cost of a token's document, less its row's.
    # What a decoder needs to know of its source, where the attention mask does not tell it:
    positions: Tensor | None = None
    documents: Tensor | None = None


@dataclass
class Seq2SeqModelOutput(_Sparse, stock.Seq2SeqModelOutput, HasCache):
    encoder_ponder_steps: Tensor | None = None
    decoder_ponder_steps: Tensor | None = None
    ponder_cost: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_states: tuple[Tensor, ...] | None = None
    encoder_halting_weights: Tensor | None = None
    decoder_halting_weights: Tensor | None = None
    loss_weights: Tensor | None = None


@dataclass
class Seq2SeqLMOutput(_Sparse, stock.Seq2SeqLMOutput, HasCache):
    encoder_ponder_steps: Tensor | None = None
    decoder_ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_logits: tuple[Tensor, ...] | None = None
    encoder_halting_weights: Tensor | None = None
    decoder_halting_weights: Tensor | None = None


@dataclass
class CausalLMOutput(_Sparse, stock.CausalLMOutputWithPast, HasCache):
    ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_logits: tuple[Tensor, ...] | None = None
    halting_weights: Tensor | None = None


@dataclass
class ClassifierOutput(stock.SequenceClassifierOutput):
    ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_logits: tuple[Tensor, ...] | None = None
    halting_weights: Tensor | None = None


@dataclass
class AnswerOutput(stock.QuestionAnsweringModelOutput):
    ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None
    step_logits: tuple[Tensor, ...] | None = None  # Each is (batch, length, 2): the start's, then the end's.
    halting_weights: Tensor | None = None
