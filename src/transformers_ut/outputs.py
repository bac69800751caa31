# Part of transformers-ut (Apache-2.0). This file is saved with every checkpoint.
"""Transformers' output classes, with the ponder fields added at the end so that tuples keep their usual order.

`ponder_steps` is (batch, length) and 0 at padding. `ponder_cost` is each row's mean of N + R, summed over the stacks.
`ponder_loss` is the weighted mean of the rows' costs, before `ponder_weight`.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import modeling_outputs as stock


def with_ponder_loss(output: Any, ponder_loss: Tensor | None, listed: bool) -> Any:
    """Sets `ponder_loss`, as an attribute only unless `listed`: pipelines split every listed field by row."""
    (setattr if listed else object.__setattr__)(output, "ponder_loss", ponder_loss)
    return output


@dataclass
class StackOutput(stock.BaseModelOutputWithPastAndCrossAttentions):
    ponder_steps: Tensor | None = None
    ponder_cost: Tensor | None = None
    ponder_loss: Tensor | None = None  # None from a bare encoder: beam search repeats every field along the batch.


@dataclass
class Seq2SeqModelOutput(stock.Seq2SeqModelOutput):
    encoder_ponder_steps: Tensor | None = None
    decoder_ponder_steps: Tensor | None = None
    ponder_cost: Tensor | None = None
    ponder_loss: Tensor | None = None


@dataclass
class Seq2SeqLMOutput(stock.Seq2SeqLMOutput):
    encoder_ponder_steps: Tensor | None = None
    decoder_ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None


@dataclass
class CausalLMOutput(stock.CausalLMOutputWithPast):
    ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None


@dataclass
class ClassifierOutput(stock.SequenceClassifierOutput):
    ponder_steps: Tensor | None = None
    ponder_loss: Tensor | None = None
