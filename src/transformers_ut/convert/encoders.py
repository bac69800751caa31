"""BERT and its relatives. ALBERT runs one block for a fixed number of steps, and the others a new block at each."""

import logging
import os
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import AlbertConfig, BertConfig, DistilBertConfig, PreTrainedModel, RobertaConfig, XLMRobertaConfig

from .. import (
    UniversalTransformerConfig,
    UniversalTransformerEncoderModel,
    UniversalTransformerForMaskedLM,
    UniversalTransformerForQuestionAnswering,
    UniversalTransformerForSequenceClassification,
    UniversalTransformerForTokenClassification,
)
from ..errors import UsageError
from .embedders import reranker_fields
from .folding import halting_fields, halting_unit
from .source import Source
from .weights import EMBEDDING, OUTPUT_LAYER, State, Weights, blank, under

ALBERT_KINDS = {"albert": AlbertConfig}
BERT_KINDS = {
    "bert": BertConfig,
    "distilbert": DistilBertConfig,
    "roberta": RobertaConfig,
    "xlm-roberta": XLMRobertaConfig,
}
ENCODER_TYPES = (*ALBERT_KINDS, *BERT_KINDS)

_HEADS: dict[str, Any] = {  # by how the source's class name ends
    "ForMaskedLM": UniversalTransformerForMaskedLM,
    "Model": UniversalTransformerEncoderModel,
    "ForPreTraining": UniversalTransformerForMaskedLM,
    "ForSequenceClassification": UniversalTransformerForSequenceClassification,
    "ForTokenClassification": UniversalTransformerForTokenClassification,
    "ForQuestionAnswering": UniversalTransformerForQuestionAnswering,
}
_FIXED = {"num_hidden_groups": 1, "position_embedding_type": "absolute", "is_decoder": False}
_FUSED = {"gelu_new": "gelu_pytorch_tanh"}  # the same function, in one kernel in place of eight
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
_POSITIONS = "recurrence.coordinates.position.table"
_ENCODER = {
    "embed_tokens": "embeddings.word_embeddings",
    "embed_types": "embeddings.token_type_embeddings",
    _POSITIONS: "embeddings.position_embeddings",
    "recurrence.entry.0": "embeddings.LayerNorm",
    "recurrence.entry.1": "encoder.embedding_hidden_mapping_in",
}
_LAYER: tuple[str, ...] = (
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.out_proj",
    "self_attn_norm",
)
_LAYER += ("transition.fc1", "transition.fc2", "transition_norm")
_SAME_FIELDS = ("vocab_size", "hidden_size", "num_attention_heads", "tie_word_embeddings", "id2label", "problem_type")
_FIELDS = {
    "intermediate_size": "intermediate_size",
    "hidden_act": "hidden_act",
    "norm_eps": "layer_norm_eps",
    "type_vocab_size": "type_vocab_size",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}


@dataclass(frozen=True)
class _Family:
    """Its names for our modules and config fields."""

    body: str
    layers: str
    layer: str  # the modules of `_LAYER`, in that order
    words: str  # how the names begin in the head that fills in masked tokens
    word_modules: str  # that head's dense layer, norm and output layer
    fields: dict[str, str]
    constants: dict[str, Any]
    pooler: str = "pooler.dense"
    own_pooler: str | None = None  # where a classifier has one in its head, and not in its body
    classifier: str = "classifier"  # of a whole text


_ALBERT = _Family(
    body="albert.",
    layers="encoder.albert_layer_groups.0.albert_layers",
    layer="attention.query attention.key attention.value attention.dense attention.LayerNorm "
    "ffn ffn_output full_layer_layer_norm",
    words="predictions.",
    word_modules="dense LayerNorm decoder",
    fields=_FIELDS
    | {"layers_per_step": "inner_group_num", "embedding_size": "embedding_size"}
    | {"classifier_dropout": "classifier_dropout_prob"},
    constants={},
    pooler="pooler",
)
_BERT = _Family(
    body="bert.",
    layers="encoder.layer",
    layer="attention.self.query attention.self.key attention.self.value attention.output.dense "
    "attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm",
    words="cls.predictions.",
    word_modules="transform.dense transform.LayerNorm decoder",
    fields=_FIELDS | {"num_blocks": "num_hidden_layers", "classifier_dropout": "classifier_dropout"},
    constants={"embedding_norm": True},
)
_ROBERTA = replace(
    _BERT,
    body="roberta.",
    words="lm_head.",
    word_modules="dense layer_norm decoder",
    own_pooler="classifier.dense",
    classifier="classifier.out_proj",
)
_DISTILBERT = _Family(
    body="distilbert.",
    layers="transformer.layer",
    layer="attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm "
    "ffn.lin1 ffn.lin2 output_layer_norm",
    words="vocab_",
    word_modules="transform layer_norm projector",
    fields={"num_blocks": "n_layers", "intermediate_size": "hidden_dim", "hidden_act": "activation"}
    | {"dropout": "dropout", "attention_dropout": "attention_dropout", "classifier_dropout": "seq_classif_dropout"},
    constants={"embedding_norm": True, "norm_eps": 1e-12, "pooler_act": "relu"},
    own_pooler="pre_classifier",
)
_FAMILIES = {"albert": _ALBERT, "bert": _BERT, "distilbert": _DISTILBERT, "roberta": _ROBERTA, "xlm-roberta": _ROBERTA}

logger = logging.getLogger(__name__)


def from_albert(name: str | os.PathLike[str], *, halting: str = "none") -> PreTrainedModel:
    """Convert an ALBERT model with its head and label names, from a folder or by its name on the Hub.

    Args:
        halting: With "none" it computes what ALBERT does. "confidence" and "act" are for fine-tuning.

    Raises:
        ValueError: A setting is not supported, or a tensor is missing, left over or of the wrong shape.
    """
    return _convert(Source(name, ALBERT_KINDS), halting)


def from_bert(name: str | os.PathLike[str], *, halting: str = "none") -> PreTrainedModel:
    """Convert a BERT, RoBERTa, XLM-RoBERTa, DistilBERT or MiniLM with its head and label names. Each layer is a step.

    Args:
        name: A folder, or a name on the Hub.
        halting: With "none" it computes what the source does. "confidence" and "act" are for fine-tuning.

    Raises:
        ValueError: A setting is not supported, or a tensor is missing, left over or of the wrong shape.
    """
    return _convert(Source(name, BERT_KINDS), halting)


def _convert(source: Source, halting: str) -> PreTrainedModel:
    for field, needed in _FIXED.items():
        source.require(field, needed)
    family, kind = _FAMILIES[source.type], _head(source)
    if halting == "confidence" and kind is UniversalTransformerEncoderModel:
        raise UsageError(f"`halting` cannot be 'confidence': {source.name} has no head that could be sure.")
    if family is _ROBERTA and kind is UniversalTransformerForMaskedLM:
        source.require("hidden_act", "gelu")  # Its head uses GELU whatever its layers do, and ours uses theirs.
    if family is _ROBERTA and source.config.pad_token_id is None:
        raise UsageError(f"{source.name} has no 'pad_token_id', from which RoBERTa counts its positions.")
    config, weights = _config(source, family, halting), source.weights
    if family is _DISTILBERT and kind is UniversalTransformerForTokenClassification:
        config.classifier_dropout = None  # Only its classifier of texts has a rate of its own.
    for name in list(weights.left):
        module, _, last = name.rpartition(".")
        if last in _OLD_NAMES:
            weights.left[f"{module}.{_OLD_NAMES[last]}"] = weights.left.pop(name)
    body = family.body if any(key.startswith(family.body) for key in weights.left) else ""

    wanted, stack = blank(kind, config), "encoder" if kind is UniversalTransformerEncoderModel else "model.encoder"
    positions = f"{stack}.{_POSITIONS}.weight"
    wanted[positions] = wanted[positions].new_empty(source.config.max_position_embeddings, wanted[positions].shape[1])
    state = weights.modules(wanted, under(stack, _ENCODER), body)
    state[positions] = state[positions][-config.max_position_embeddings :].clone()
    layer = dict(zip(_LAYER, family.layer.split(), strict=True))
    for number in range(config.num_blocks * config.layers_per_step):
        ours, theirs = f"{stack}.recurrence.layers.{number}", f"{body}{family.layers}.{number}."
        state |= weights.modules(wanted, under(ours, layer), theirs)
    state |= under(f"{stack}.recurrence", halting_unit(config))

    classifies = kind is UniversalTransformerForSequenceClassification
    head = {"classifier": family.classifier if classifies else "classifier", "qa_outputs": "qa_outputs"}
    pooler = (classifies and family.own_pooler) or body + family.pooler
    if classifies or f"{pooler}.weight" in weights.left:
        head["pooler"] = pooler
    else:
        state |= under("pooler", _new_pooler(source.config))
    state |= weights.modules(wanted, head)
    if kind is UniversalTransformerForMaskedLM:
        state |= _word_head(weights, family, wanted, config, state[EMBEDDING])
        config.tie_word_embeddings = OUTPUT_LAYER not in state

    for buffer in ("position_ids", "token_type_ids"):  # 0, 1, 2 ... and zeros
        weights.left.pop(f"{body}embeddings.{buffer}", None)
    unused = ("sop_classifier.", "cls.seq_relationship.", family.words, f"{body}{family.pooler}.")
    weights.leave_out([key for key in weights.left if key.startswith(unused)], "which its head does not use")
    if halting == "confidence":
        logger.warning("Its head has learnt to read the last step only. Fine-tune it before trusting an earlier one.")
    return weights.build(kind, config, state)


def _head(source: Source) -> Any:
    """Our class for its architecture. If the config names none, the files show whether there is a head."""
    prefix = type(source.config).__name__.removesuffix("Config")
    if not source.config.architectures:
        has_head = any(key.startswith(_FAMILIES[source.type].words) for key in source.weights.left)
        return _HEADS["ForMaskedLM" if has_head else "Model"]
    return _HEADS[source.architecture(*(prefix + head for head in _HEADS)).removeprefix(prefix)]


def _config(source: Source, family: _Family, halting: str) -> UniversalTransformerConfig:
    theirs = source.config
    names = dict(zip(_SAME_FIELDS, _SAME_FIELDS, strict=True)) | family.fields
    fields = {ours: getattr(theirs, name) for ours, name in names.items()} | family.constants
    fields["hidden_act"] = _FUSED.get(fields["hidden_act"], fields["hidden_act"])
    skipped = theirs.pad_token_id + 1 if family is _ROBERTA else 0  # Its positions count from behind the padding id.
    return UniversalTransformerConfig(
        **fields,
        norm_position="post",
        scale_embedding=False,
        pooling="first",
        keep_pooler=True,
        num_encoder_steps=theirs.num_hidden_layers,
        position_embedding="learned",
        max_position_embeddings=theirs.max_position_embeddings - skipped,
        step_embedding="none",
        label2id={label: number for number, label in theirs.id2label.items()},  # The source's is often stale.
        is_encoder_decoder=False,
        **halting_fields(halting, theirs.num_hidden_layers),
        **source.token_ids(),
        **reranker_fields(source.settings),
    )


def _new_pooler(theirs: Any) -> State:
    """Where the source would draw one on each loading, it is drawn once: a LoRA adapter is saved without the pooler."""
    noise = torch.randn(theirs.hidden_size, theirs.hidden_size, generator=torch.Generator().manual_seed(0))
    return {"weight": noise * theirs.initializer_range, "bias": torch.zeros(theirs.hidden_size)}


def _word_head(
    weights: Weights, family: _Family, wanted: State, config: UniversalTransformerConfig, table: Tensor
) -> State:
    dense, norm, output = (family.words + module for module in family.word_modules.split())
    state = weights.modules(wanted, {"transform.0": dense, "transform.2": norm})
    state |= weights.output_layer(f"{output}.weight", table, required=not config.tie_word_embeddings)
    # Some published files hold two different biases, and Transformers computes with the output layer's.
    bias = f"{family.words}bias"
    bias = bias if bias in weights.left and f"{output}.bias" not in weights.left else f"{output}.bias"
    return state | {"lm_head.bias": weights.take(bias, config.vocab_size)}
