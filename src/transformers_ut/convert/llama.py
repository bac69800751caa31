"""Llama, Mistral and Qwen2 as a Universal Transformer: whole in one step, or with their middle folded into a loop."""

import os
from typing import Any

import torch
from transformers import LlamaConfig, MistralConfig, Qwen2Config

from .. import UniversalTransformerConfig, UniversalTransformerForCausalLM
from .folding import block_of, block_size, halting_bias, halting_unit
from .source import Source
from .weights import OUTPUT_LAYER, State, Weights, build, in_turn, under

KINDS = (LlamaConfig, MistralConfig, Qwen2Config)
_FIXED: dict[str, Any] = {"rope_interleaved": False, "is_causal": True, "auto_map": None}
_FIXED_ROTATION = {"rope_type": "default", "partial_rotary_factor": 1.0}
_RULES = ("none", "act", "confidence")


def from_llama(
    name: str | os.PathLike[str],
    *,
    layers_per_step: int | None = None,
    num_prelude_layers: int = 0,
    num_coda_layers: int = 0,
    fold: str | None = None,
    halting: str = "none",
) -> UniversalTransformerForCausalLM:
    """Convert a Llama, Mistral or Qwen2 language model, from a folder or by its name on the Hub.

    Args:
        layers_per_step: Fold the middle layers into a block of this many, which loops to their depth. A folded model
            needs fine-tuning. By default they all run in one step, and the model computes what the original does.
        num_prelude_layers, num_coda_layers: How many first and last layers stay as they are, outside the loop.
        fold: Which layers make the block: "spread", "first", "last" or "average".
        halting: "act" or "confidence", for a folded model. Confidence needs a model without a coda.

    Raises:
        ValueError: A setting is not supported, or a tensor is missing, left over or of the wrong shape.
    """
    source = Source(name, KINDS)
    _check(source)
    depth, first, last = source.config.num_hidden_layers, num_prelude_layers, num_coda_layers
    config = _config(source, _loop(depth, first, last, layers_per_step, fold, halting))
    weights = source.weights()

    table = weights.take("model.embed_tokens.weight", config.vocab_size, config.hidden_size)
    state = weights.output_layer("lm_head.weight", table, required=not config.tie_word_embeddings)
    config.tie_word_embeddings = OUTPUT_LAYER not in state
    layers = [_layer(weights, config, _biased(source.config), f"model.layers.{number}") for number in range(depth)]
    middle = {number: layers[number] for number in range(first, depth - last)}
    loop = block_of(middle, config.layers_per_step, fold, "The block is")
    loop |= in_turn("prelude", layers[:first]) | in_turn("coda", layers[depth - last :]) | halting_unit(config)
    loop["final_norm.weight"] = weights.take("model.norm.weight", config.hidden_size)
    state |= under("model.decoder", {"embed_tokens.weight": table} | under("recurrence", loop))
    weights.leave_out([key for key in weights.left if key.endswith("rotary_emb.inv_freq")], "which the config gives")
    weights.check_all_taken()

    model = build(UniversalTransformerForCausalLM, config, state)
    model.generation_config = source.generation_config() or model.generation_config
    return model


def _check(source: Source) -> None:
    head = type(source.config).__name__.removesuffix("Config") + "ForCausalLM"
    source.architecture([head], head)
    for field, needed in _FIXED.items():
        source.require(field, needed)
    for field, needed in _FIXED_ROTATION.items():
        source.require(field, needed, within=source.config.rope_parameters)
    # Qwen2 names a window even where no layer uses it.
    if not isinstance(source.config, Qwen2Config) or set(source.config.layer_types) != {"full_attention"}:
        source.require("sliding_window", None)


def _loop(depth: int, first: int, last: int, size: int | None, fold: str | None, halting: str) -> dict[str, Any]:
    """The config's fields for this way to divide the layers."""
    ends = {"num_prelude_layers": first, "num_coda_layers": last}
    for field, value in ends.items():
        if type(value) is not int or value < 0:
            raise ValueError(f"`{field}` must be an integer of at least 0, got {value!r}.")
    if (middle := depth - first - last) < 1:
        raise ValueError(f"`num_prelude_layers` and `num_coda_layers` leave none of the {depth} layers for the loop.")
    if halting not in _RULES:
        raise ValueError(f"`halting` must be one of {', '.join(map(repr, _RULES))}, got {halting!r}.")
    if halting == "confidence" and last:
        raise ValueError("`halting` by confidence reads the head at each step, so `num_coda_layers` must be 0.")
    size = block_size([middle], f"the {middle} layers between prelude and coda", size, fold, halting)
    steps = {"num_decoder_steps": middle // size, "halting": halting, "halting_bias": halting_bias(middle // size)}
    return {**ends, "layers_per_step": size, **steps}


def _biased(llama: Any) -> list[str]:
    """The dense layers that have a bias."""
    if isinstance(llama, Qwen2Config):
        return ["q_proj", "k_proj", "v_proj"]
    if not isinstance(llama, LlamaConfig):
        return []
    attention, transition = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
    return attention * llama.attention_bias + transition * llama.mlp_bias


def _config(source: Source, loop: dict[str, Any]) -> UniversalTransformerConfig:
    llama = source.config
    return UniversalTransformerConfig(
        vocab_size=llama.vocab_size,
        hidden_size=llama.hidden_size,
        intermediate_size=llama.intermediate_size,
        num_attention_heads=llama.num_attention_heads,
        num_key_value_heads=llama.num_key_value_heads,
        head_size=getattr(llama, "head_dim", None),
        hidden_act=llama.hidden_act,
        transition="gated",
        norm_type="rms",
        norm_eps=llama.rms_norm_eps,
        use_bias=bool(_biased(llama)),
        tie_word_embeddings=llama.tie_word_embeddings,
        scale_embedding=False,
        position_embedding="rotary",
        sinusoid_base=llama.rope_parameters["rope_theta"],
        step_embedding="none",
        dropout=0.0,
        attention_dropout=llama.attention_dropout or 0.0,
        is_encoder_decoder=False,
        is_decoder=True,
        **loop,
        **source.token_ids(),
    )


def _layer(weights: Weights, config: Any, biased: list[str], prefix: str) -> State:
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = (n * config.attention_head_size for n in (config.num_attention_heads, config.num_key_value_heads))
    modules = {
        "self_attn.q_proj": ("self_attn.q_proj", (queries, width)),
        "self_attn.k_proj": ("self_attn.k_proj", (keys, width)),
        "self_attn.v_proj": ("self_attn.v_proj", (keys, width)),
        "self_attn.out_proj": ("self_attn.o_proj", (width, queries)),
        "transition.fc1": ("mlp.gate_proj", (inner, width)),
        "transition.up": ("mlp.up_proj", (inner, width)),
        "transition.fc2": ("mlp.down_proj", (width, inner)),
    }
    state = {
        "self_attn_norm.weight": weights.take(f"{prefix}.input_layernorm.weight", width),
        "transition_norm.weight": weights.take(f"{prefix}.post_attention_layernorm.weight", width),
    }
    for ours, (theirs, shape) in modules.items():
        dense = weights.module(f"{prefix}.{theirs}", *shape, bias=theirs.partition(".")[2] in biased)
        # We have a bias in every dense layer or in none.
        state |= under(ours, {"bias": torch.zeros(shape[0])} | dense if biased else dense)
    return state
