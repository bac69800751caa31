"""ALBERT, which is a Universal Transformer as it stands: one block, run a fixed number of steps."""

import logging
import os
from typing import Any

import torch
from torch import Tensor
from transformers import AlbertConfig, PreTrainedModel

from .. import (
    UniversalTransformerConfig,
    UniversalTransformerEncoderModel,
    UniversalTransformerForMaskedLM,
    UniversalTransformerForQuestionAnswering,
    UniversalTransformerForSequenceClassification,
    UniversalTransformerForTokenClassification,
)
from ..errors import UsageError
from .folding import halting_fields, halting_unit
from .source import Source
from .weights import EMBEDDING, OUTPUT_LAYER, State, Weights, blank, under

KINDS = {"albert": AlbertConfig}
_HEADS: dict[str, Any] = {
    "AlbertForMaskedLM": UniversalTransformerForMaskedLM,
    "AlbertModel": UniversalTransformerEncoderModel,
    "AlbertForPreTraining": UniversalTransformerForMaskedLM,
    "AlbertForSequenceClassification": UniversalTransformerForSequenceClassification,
    "AlbertForTokenClassification": UniversalTransformerForTokenClassification,
    "AlbertForQuestionAnswering": UniversalTransformerForQuestionAnswering,
}
_FIXED = {"num_hidden_groups": 1, "position_embedding_type": "absolute"}
_FUSED = {"gelu_new": "gelu_pytorch_tanh"}  # the same function, in one kernel in place of eight
# Its names for our modules.
_ENCODER = {
    "embed_tokens": "embeddings.word_embeddings",
    "embed_types": "embeddings.token_type_embeddings",
    "recurrence.coordinates.position.table": "embeddings.position_embeddings",
    "recurrence.entry.0": "embeddings.LayerNorm",
    "recurrence.entry.1": "encoder.embedding_hidden_mapping_in",
}
_LAYER = {
    "self_attn.q_proj": "attention.query",
    "self_attn.k_proj": "attention.key",
    "self_attn.v_proj": "attention.value",
    "self_attn.out_proj": "attention.dense",
    "self_attn_norm": "attention.LayerNorm",
    "transition.fc1": "ffn",
    "transition.fc2": "ffn_output",
    "transition_norm": "full_layer_layer_norm",
}
_HEAD = {
    "classifier": "classifier",
    "qa_outputs": "qa_outputs",
    "transform.0": "predictions.dense",
    "transform.2": "predictions.LayerNorm",
}

logger = logging.getLogger(__name__)


def from_albert(name: str | os.PathLike[str], *, halting: str = "none") -> PreTrainedModel:
    """Convert an ALBERT model with its head and label names, from a folder or by its name on the Hub.

    Args:
        halting: With "none" it computes what ALBERT does. "confidence" and "act" are for fine-tuning.

    Raises:
        ValueError: A setting is not supported, or a tensor is missing, left over or of the wrong shape.
    """
    source = Source(name, KINDS)
    for field, needed in _FIXED.items():
        source.require(field, needed)
    kind = _HEADS[source.architecture(*_HEADS)]
    if halting == "confidence" and kind is UniversalTransformerEncoderModel:
        raise UsageError(f"`halting` cannot be 'confidence': {source.name} has no head that could be sure.")
    config, weights = _config(source, halting), source.weights
    body = "albert." if any(key.startswith("albert.") for key in weights.left) else ""

    wanted, stack = blank(kind, config), "encoder" if kind is UniversalTransformerEncoderModel else "model.encoder"
    state = weights.modules(wanted, under(stack, _ENCODER), body) | weights.modules(wanted, _HEAD)
    for number in range(config.layers_per_step):
        layer = f"{body}encoder.albert_layer_groups.0.albert_layers.{number}."
        state |= weights.modules(wanted, under(f"{stack}.recurrence.layers.{number}", _LAYER), layer)
    state |= under(f"{stack}.recurrence", halting_unit(config))
    if kind is UniversalTransformerForMaskedLM:
        state |= _output_layer(weights, config, state[EMBEDDING])
        config.tie_word_embeddings = OUTPUT_LAYER not in state
    if kind is UniversalTransformerForSequenceClassification or f"{body}pooler.weight" in weights.left:
        state |= weights.modules(wanted, {"pooler": "pooler"}, body)
    else:
        state |= under("pooler", _new_pooler(source.config))
    weights.left.pop(f"{body}embeddings.position_ids", None)  # 0, 1, 2 ...
    weights.leave_out([key for key in weights.left if key.startswith("sop_classifier.")], "which only pretraining uses")
    if halting == "confidence":
        logger.warning("Its head has learnt to read the last step only. Fine-tune it before trusting an earlier one.")
    return weights.build(kind, config, state)


def _config(source: Source, halting: str) -> UniversalTransformerConfig:
    albert = source.config
    return UniversalTransformerConfig(
        vocab_size=albert.vocab_size,
        hidden_size=albert.hidden_size,
        intermediate_size=albert.intermediate_size,
        num_attention_heads=albert.num_attention_heads,
        hidden_act=_FUSED.get(albert.hidden_act, albert.hidden_act),
        norm_position="post",
        norm_eps=albert.layer_norm_eps,
        tie_word_embeddings=albert.tie_word_embeddings,
        scale_embedding=False,
        embedding_size=albert.embedding_size,
        type_vocab_size=albert.type_vocab_size,
        pooling="first",
        keep_pooler=True,
        layers_per_step=albert.inner_group_num,
        num_encoder_steps=albert.num_hidden_layers,
        position_embedding="learned",
        max_position_embeddings=albert.max_position_embeddings,
        step_embedding="none",
        dropout=albert.hidden_dropout_prob,
        attention_dropout=albert.attention_probs_dropout_prob,
        classifier_dropout=albert.classifier_dropout_prob,
        id2label=albert.id2label,
        label2id={label: number for number, label in albert.id2label.items()},  # The source's is often stale.
        problem_type=albert.problem_type,
        is_encoder_decoder=False,
        **halting_fields(halting, albert.num_hidden_layers),
        **source.token_ids(),
    )


def _new_pooler(albert: AlbertConfig) -> State:
    """Where ALBERT would draw one on each loading, it is drawn once: a LoRA adapter is saved without the pooler."""
    noise = torch.randn(albert.hidden_size, albert.hidden_size, generator=torch.Generator().manual_seed(0))
    return {"weight": noise * albert.initializer_range, "bias": torch.zeros(albert.hidden_size)}


def _output_layer(weights: Weights, config: UniversalTransformerConfig, table: Tensor) -> State:
    state = weights.output_layer("predictions.decoder.weight", table, required=not config.tie_word_embeddings)
    # The published files hold two different biases, and Transformers computes with the decoder's.
    bias = "predictions.decoder.bias" if "predictions.decoder.bias" in weights.left else "predictions.bias"
    state["lm_head.bias"] = weights.take(bias, config.vocab_size)
    weights.leave_out(["predictions.bias"], "which Transformers does not read beside predictions.decoder.bias")
    return state
