"""Pretrained T5 as a Universal Transformer: whole in one step, or folded into a block that loops."""

import json
import logging
import math
import os
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, MT5Config, T5Config
from transformers.modeling_utils import load_state_dict
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from .. import UniversalTransformerConfig, UniversalTransformerForSeq2SeqLM
from ..configuration_universal_transformer import check_count
from ..data.configs import read_config
from ..data.report import gist
from ..model.positions import RelativeBias
from .folding import DEFAULT_FOLD, FOLDS, fold_layers
from .rescaling import fit_float16
from .weights import EMBEDDING, OUTPUT_LAYER, STACKS, State, Weights, build, under

# The share of the output that new halting units give to all steps before the last, at most.
_EARLY_SHARE = 0.04
_CONFIGS = {kind.model_type: kind for kind in (T5Config, MT5Config)}
_FIXED = {
    "relative_attention_num_buckets": RelativeBias.buckets,
    "relative_attention_max_distance": RelativeBias.max_distance,
}
_NEVER_READ = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"

logger = logging.getLogger(__name__)


def from_t5(
    name: str | os.PathLike[str], *, layers_per_step: int | None = None, fold: str | None = None, halting: str = "none"
) -> UniversalTransformerForSeq2SeqLM:
    """Convert a T5, T5 1.1, Flan-T5 or mT5 model, from a folder or by its name on the Hub. It keeps its tokenizer.

    Args:
        layers_per_step: Fold each stack into a block of this many layers, which loops to T5's depth. A folded model
            needs fine-tuning. By default all layers run in one step, and the model computes what T5 does.
        fold: Which layers make the block: "spread", "first", "last" or "average".
        halting: "act" adds halting units to a folded model, which start out running every step.

    Raises:
        ValueError: A setting is not supported, or a tensor is missing, left over or of the wrong shape.
    """
    name = os.path.expanduser(name)
    settings = read_config(name)
    t5 = _t5_config(name, settings)
    config = _config(t5, layers_per_step, fold, halting)
    weights = Weights(name, _read_tensors(name))

    state = _embeddings(weights, config, head_required=settings.get("tie_word_embeddings") is False)
    config.tie_word_embeddings = OUTPUT_LAYER not in state
    for stack, depth in zip(STACKS, (t5.num_layers, t5.num_decoder_layers), strict=True):
        state |= under(f"model.{stack}.recurrence", _stack(weights, config, stack, depth, fold or DEFAULT_FOLD))
    # The last norm takes over T5's scale on the decoder's output, and makes up for the smaller table if it is tied.
    scaled = isinstance(t5, T5Config) and t5.scale_decoder_outputs  # mT5 never has that scale
    scale = config.hidden_size ** (0.5 * (config.tie_word_embeddings - scaled))
    state["model.decoder.recurrence.final_norm.weight"] *= scale
    if weights.left.pop(_NEVER_READ, None) is not None:
        logger.info(f"Left out {_NEVER_READ}, which T5 never reads.")
    weights.check_all_taken()

    model = fit_float16(build(config, state))
    if cached_file(name, GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False):
        model.generation_config = GenerationConfig.from_pretrained(name)
    return model


def _t5_config(name: str, settings: dict[str, Any]) -> T5Config | MT5Config:
    if (kind := settings.get("model_type")) not in list(_CONFIGS):
        raise ValueError(f"{name} is not a T5 or mT5 model: its model_type is {kind!r}.")
    try:
        t5 = _CONFIGS[settings["model_type"]].from_dict(dict(settings))
    except Exception as error:  # the errors of strict configs have no narrower base class
        raise ValueError(f"{name} has a damaged config: {' '.join(str(error).split())}") from error
    for field, needed in (_FIXED | {"quantization_config": None}).items():
        if (value := getattr(t5, field, None)) != needed:
            raise ValueError(f"{name} sets {field!r} to {value!r}, but only {needed!r} is supported.")
    return t5


def _config(
    t5: T5Config | MT5Config, layers_per_step: int | None, fold: str | None, halting: str
) -> UniversalTransformerConfig:
    depths = (t5.num_layers, t5.num_decoder_layers)
    described = f"num_layers {depths[0]} and num_decoder_layers {depths[1]}"
    if layers_per_step is None and depths[0] != depths[1]:
        raise ValueError(f"This T5 has {described}, but both blocks have one size. Fold it with `layers_per_step`.")
    size = depths[0] if layers_per_step is None else layers_per_step
    check_count("layers_per_step", size)
    sizes = [number for number in range(1, min(depths) + 1) if not any(depth % number for depth in depths)]
    if size not in sizes:
        raise ValueError(f"`layers_per_step` must divide {described}: choose from {sizes}, got {size}.")
    if fold is not None and fold not in FOLDS:
        raise ValueError(f"`fold` must be one of {', '.join(map(repr, FOLDS))}, got {fold!r}.")
    if halting not in ("none", "act"):
        raise ValueError(f"`halting` must be 'none' or 'act', got {halting!r}.")
    if size == max(depths) and (fold is not None or halting != "none"):
        idle = "halting" if fold is None else "fold"
        raise ValueError(f"`{idle}` has no effect with all layers in one step. Set `layers_per_step` below {size}.")
    return UniversalTransformerConfig(
        vocab_size=t5.vocab_size,
        hidden_size=t5.d_model,
        intermediate_size=t5.d_ff,
        num_attention_heads=t5.num_heads,
        head_size=t5.d_kv,
        hidden_act=t5.dense_act_fn,
        transition="gated" if t5.is_gated_act else "ffn",
        norm_type="rms",
        norm_eps=t5.layer_norm_epsilon,
        use_bias=False,
        layers_per_step=size,
        num_encoder_steps=depths[0] // size,
        num_decoder_steps=depths[1] // size,
        halting=halting,
        halting_bias=round(math.log(_EARLY_SHARE / (max(depths) // size)), 1),
        position_embedding="relative",
        step_embedding="none",
        dropout=t5.dropout_rate,
        attention_dropout=t5.dropout_rate,
        pad_token_id=t5.pad_token_id,
        eos_token_id=t5.eos_token_id,
        decoder_start_token_id=getattr(t5, "decoder_start_token_id", t5.pad_token_id),
    )


def _read_tensors(name: str) -> State:
    """From the files, since `from_pretrained` fills in some missing tensors and passes over some unknown ones."""
    try:
        for file in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
            if path := cached_file(name, file, _raise_exceptions_for_missing_entries=False):
                return load_state_dict(path)
            if index := cached_file(name, f"{file}.index.json", _raise_exceptions_for_missing_entries=False):
                shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
                return {key: value for one in shards for key, value in load_state_dict(cached_file(name, one)).items()}
    except Exception as error:  # the Hub client, safetensors and pickle share no base class
        raise ValueError(f"No weights load from {name}: {gist(error)}.") from error
    raise ValueError(f"{name} has no weights: neither {SAFE_WEIGHTS_NAME} nor {WEIGHTS_NAME}.")


def _embeddings(weights: Weights, config: UniversalTransformerConfig, head_required: bool) -> State:
    shape = (config.vocab_size, config.hidden_size)
    table = weights.take("shared.weight", *shape)
    for name in (f"{stack}.embed_tokens.weight" for stack in STACKS):
        if name in weights.left and not torch.equal(weights.take(name, *shape), table):
            raise ValueError(f"In {weights.origin}, {name} differs from shared.weight, but both stacks need one table.")
    state = {EMBEDDING: table / config.hidden_size**0.5}
    if head_required or "lm_head.weight" in weights.left:
        head = weights.take("lm_head.weight", *shape)
        if not torch.equal(head, table):
            state[OUTPUT_LAYER] = head
    return state


def _stack(weights: Weights, config: UniversalTransformerConfig, stack: str, depth: int, fold: str) -> State:
    bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    state = {
        "coordinates.relative.table.weight": weights.take(bias, RelativeBias.buckets, config.num_attention_heads),
        "final_norm.weight": weights.take(f"{stack}.final_layer_norm.weight", config.hidden_size),
    }
    layers = [_layer(weights, config, f"{stack}.block.{number}.layer", stack == "decoder") for number in range(depth)]
    if config.layers_per_step < depth:
        layers, described = fold_layers(layers, config.layers_per_step, fold)
        logger.info(f"The {stack}'s block is T5's {described}.")
    for number, layer in enumerate(layers):
        state |= under(f"layers.{number}", layer)
    if config.halting == "act":
        unit = {"weight": torch.zeros(1, config.hidden_size), "bias": torch.full((1,), float(config.halting_bias))}
        state |= under("halting.unit", unit)
    return state


def _layer(weights: Weights, config: UniversalTransformerConfig, prefix: str, cross_attention: bool) -> State:
    width, inner = config.hidden_size, config.num_attention_heads * config.attention_head_size
    attentions = {"self_attn": "SelfAttention"} | ({"cross_attn": "EncDecAttention"} if cross_attention else {})
    state = {}
    for number, ours in enumerate([*attentions, "transition"]):
        state[f"{ours}_norm.weight"] = weights.take(f"{prefix}.{number}.layer_norm.weight", width)
    for number, (ours, theirs) in enumerate(attentions.items()):
        scope = f"{prefix}.{number}.{theirs}"
        for part in "qkv":
            state[f"{ours}.{part}_proj.weight"] = weights.take(f"{scope}.{part}.weight", inner, width)
        state[f"{ours}.q_proj.weight"] *= config.attention_head_size**0.5  # T5 does not scale its scores
        state[f"{ours}.out_proj.weight"] = weights.take(f"{scope}.o.weight", width, inner)
    dense = f"{prefix}.{len(attentions)}.DenseReluDense"
    for ours, theirs in ({"fc1": "wi_0", "up": "wi_1"} if config.transition == "gated" else {"fc1": "wi"}).items():
        state[f"transition.{ours}.weight"] = weights.take(f"{dense}.{theirs}.weight", config.intermediate_size, width)
    state["transition.fc2.weight"] = weights.take(f"{dense}.wo.weight", width, config.intermediate_size)
    return state
