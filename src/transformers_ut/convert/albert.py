"""ALBERT, which is a Universal Transformer as it stands: one block, run a fixed number of steps."""

import logging
import os
from typing import Any

from transformers import AlbertConfig, PreTrainedModel

from .. import (
    UniversalTransformerConfig,
    UniversalTransformerEncoderModel,
    UniversalTransformerForMaskedLM,
    UniversalTransformerForQuestionAnswering,
    UniversalTransformerForSequenceClassification,
    UniversalTransformerForTokenClassification,
)
from .folding import halting_bias, halting_unit
from .source import Source
from .weights import OUTPUT_LAYER, State, Weights, build, in_turn, under

KINDS = (AlbertConfig,)
_HEADS: dict[str, Any] = {
    "AlbertModel": UniversalTransformerEncoderModel,
    "AlbertForPreTraining": UniversalTransformerForMaskedLM,
    "AlbertForMaskedLM": UniversalTransformerForMaskedLM,
    "AlbertForSequenceClassification": UniversalTransformerForSequenceClassification,
    "AlbertForTokenClassification": UniversalTransformerForTokenClassification,
    "AlbertForQuestionAnswering": UniversalTransformerForQuestionAnswering,
}
_FIXED = {"num_hidden_groups": 1, "position_embedding_type": "absolute"}
_RULES = ("none", "act", "confidence")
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
    kind = _HEADS[source.architecture(_HEADS, "AlbertForMaskedLM")]
    if halting not in _RULES:
        raise ValueError(f"`halting` must be one of {', '.join(map(repr, _RULES))}, got {halting!r}.")
    if halting == "confidence" and kind is UniversalTransformerEncoderModel:
        raise ValueError(f"`halting` cannot be 'confidence': {source.name} has no head that could be sure.")
    config, weights = _config(source, halting), source.weights()
    body = "albert." if any(key.startswith("albert.") for key in weights.left) else ""

    encoder = _encoder(weights, config, body)
    if kind is UniversalTransformerEncoderModel:
        state = under("encoder", encoder)
    else:
        state = under("model.encoder", encoder) | _head(kind, weights, config, encoder)
    if kind is UniversalTransformerForMaskedLM:
        config.tie_word_embeddings = OUTPUT_LAYER not in state
    weights.left.pop(f"{body}embeddings.position_ids", None)  # 0, 1, 2 ...
    others = [key for key in weights.left if key.startswith((f"{body}pooler.", "sop_classifier."))]
    weights.leave_out(others, "which this head does not use")
    weights.check_all_taken()
    if halting == "confidence":
        logger.warning("Its head has learnt to read the last step only. Fine-tune it before trusting an earlier one.")
    return build(kind, config, state)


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
        layers_per_step=albert.inner_group_num,
        num_encoder_steps=albert.num_hidden_layers,
        halting=halting,
        halting_bias=halting_bias(albert.num_hidden_layers),
        position_embedding="learned",
        max_position_embeddings=albert.max_position_embeddings,
        step_embedding="none",
        dropout=albert.hidden_dropout_prob,
        attention_dropout=albert.attention_probs_dropout_prob,
        id2label=albert.id2label,
        label2id={label: number for number, label in albert.id2label.items()},  # The source's is often stale.
        problem_type=albert.problem_type,
        is_encoder_decoder=False,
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
    state = under("classifier", weights.module("classifier", config.num_labels, width))
    if kind is UniversalTransformerForSequenceClassification:
        state |= under("pooler", weights.module("albert.pooler", width, width))
    return state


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
