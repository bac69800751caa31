"""ALBERT, which is a Universal Transformer as it stands: one block, run a fixed number of steps."""

import logging
import os
from typing import Any

import torch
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
from .weights import OUTPUT_LAYER, State, Weights, in_turn, under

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

    encoder = _encoder(weights, config, body)
    if kind is UniversalTransformerEncoderModel:
        state = under("encoder", encoder)
    else:
        state = under("model.encoder", encoder) | _head(kind, weights, config, encoder)
    if kind is UniversalTransformerForMaskedLM:
        config.tie_word_embeddings = OUTPUT_LAYER not in state
    weights.left.pop(f"{body}embeddings.position_ids", None)  # 0, 1, 2 ...
    weights.leave_out([key for key in weights.left if key.startswith("sop_classifier.")], "which only pretraining uses")
    state |= under("pooler", _pooler(source, f"{body}pooler", kind is UniversalTransformerForSequenceClassification))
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


def _encoder(weights: Weights, config: Any, body: str) -> State:
    size = config.embedding_size
    tables = {
        "embed_tokens": ("word", config.vocab_size),
        "embed_types": ("token_type", config.type_vocab_size),
        "recurrence.coordinates.position.table": ("position", config.max_position_embeddings),
    }
    state = {
        f"{ours}.weight": weights.take(f"{body}embeddings.{theirs}_embeddings.weight", rows, size)
        for ours, (theirs, rows) in tables.items()
    }
    group = f"{body}encoder.albert_layer_groups.0.albert_layers"
    loop = in_turn("layers", (_layer(weights, config, f"{group}.{n}") for n in range(config.layers_per_step)))
    loop |= under("entry.0", weights.module(f"{body}embeddings.LayerNorm", size))
    loop |= under("entry.1", weights.module(f"{body}encoder.embedding_hidden_mapping_in", config.hidden_size, size))
    return state | under("recurrence", loop | halting_unit(config))


def _layer(weights: Weights, config: UniversalTransformerConfig, prefix: str) -> State:
    width, inner = config.hidden_size, config.intermediate_size
    modules = {
        "self_attn.q_proj": ("attention.query", (width, width)),
        "self_attn.k_proj": ("attention.key", (width, width)),
        "self_attn.v_proj": ("attention.value", (width, width)),
        "self_attn.out_proj": ("attention.dense", (width, width)),
        "self_attn_norm": ("attention.LayerNorm", (width,)),
        "transition.fc1": ("ffn", (inner, width)),
        "transition.fc2": ("ffn_output", (width, inner)),
        "transition_norm": ("full_layer_layer_norm", (width,)),
    }
    state: State = {}
    for ours, (theirs, shape) in modules.items():
        state |= under(ours, weights.module(f"{prefix}.{theirs}", *shape))
    return state


def _head(kind: type, weights: Weights, config: Any, encoder: State) -> State:
    width = config.hidden_size
    if kind is UniversalTransformerForMaskedLM:
        return _word_head(weights, config, encoder)
    if kind is UniversalTransformerForQuestionAnswering:
        return under("qa_outputs", weights.module("qa_outputs", 2, width))
    return under("classifier", weights.module("classifier", config.num_labels, width))


def _pooler(source: Source, name: str, required: bool) -> State:
    """Where ALBERT would draw one on each loading, it is drawn once: a LoRA adapter is saved without the pooler."""
    width = source.config.hidden_size
    if required or f"{name}.weight" in source.weights.left:
        return source.weights.module(name, width, width)
    noise = torch.randn(width, width, generator=torch.Generator().manual_seed(0))
    return {"weight": noise * source.config.initializer_range, "bias": torch.zeros(width)}


def _word_head(weights: Weights, config: Any, encoder: State) -> State:
    state = under("transform.0", weights.module("predictions.dense", config.embedding_size, config.hidden_size))
    state |= under("transform.2", weights.module("predictions.LayerNorm", config.embedding_size))
    table = encoder["embed_tokens.weight"]
    state |= weights.output_layer("predictions.decoder.weight", table, required=not config.tie_word_embeddings)
    # The published files hold two different biases, and Transformers computes with the decoder's.
    bias = "predictions.decoder.bias" if "predictions.decoder.bias" in weights.left else "predictions.bias"
    state["lm_head.bias"] = weights.take(bias, config.vocab_size)
    weights.leave_out(["predictions.bias"], "which Transformers does not read beside predictions.decoder.bias")
    return state
