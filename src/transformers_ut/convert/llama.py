"""The Llama family as a Universal Transformer: whole in one step, or with its middle folded into a loop."""

import os
from typing import Any

import torch
from transformers import LlamaConfig, MistralConfig, Olmo2Config, Qwen2Config, Qwen3Config

from .. import UniversalTransformerConfig, UniversalTransformerForCausalLM
from ..errors import UsageError
from ..model.layer import Layer
from .folding import block_of, block_size, halting_fields, halting_unit
from .source import Source
from .weights import OUTPUT_LAYER, State, blank, in_turn, under

KINDS = {kind.model_type: kind for kind in (LlamaConfig, MistralConfig, Qwen2Config, Qwen3Config, Olmo2Config)}
_LAYERS = {"qwen3": {"qk_norm": "head"}, "olmo2": {"qk_norm": "full", "norm_position": "output"}}
# Their names for our modules. Those of the norms go by `norm_position`.
_MODULES = {f"self_attn.{name}": f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "q_norm", "k_norm")} | {
    "self_attn.out_proj": "self_attn.o_proj",
    "transition.fc1": "mlp.gate_proj",
    "transition.up": "mlp.up_proj",
    "transition.fc2": "mlp.down_proj",
}
_NORMS = {
    "pre": {"self_attn_norm": "input_layernorm", "transition_norm": "post_attention_layernorm"},
    "output": {"self_attn_norm": "post_attention_layernorm", "transition_norm": "post_feedforward_layernorm"},
}
_NORMS["sandwich"] = _NORMS["pre"] | {
    "self_attn_post_norm": "input_layernorm_2",
    "transition_post_norm": "post_attention_layernorm_2",
}


def from_llama(
    name: str | os.PathLike[str],
    *,
    layers_per_step: int | None = None,
    num_prelude_layers: int = 0,
    num_coda_layers: int = 0,
    fold: str | None = None,
    halting: str = "none",
) -> UniversalTransformerForCausalLM:
    """Convert a Llama, Mistral, Qwen2, Qwen3 or OLMo 2 language model, from a folder or by its name on the Hub.

    Args:
        layers_per_step: Fold the middle layers into a block of this many, which loops to their depth. A folded model
            needs fine-tuning. By default they all run in one step, and the model computes what the original does.
        num_prelude_layers, num_coda_layers: How many first and last layers stay as they are, outside the loop.
        fold: Which layers make the block: "spread", "first", "last" or "average".
        halting: "act" or "confidence", for a folded model.

    Raises:
        ValueError: A setting is not supported, or a tensor is missing, left over or of the wrong shape.
    """
    source = Source(name, KINDS)
    source.architecture(type(source.config).__name__.removesuffix("Config") + "ForCausalLM")
    source.require("auto_map", None)
    depth, first, last = source.config.num_hidden_layers, num_prelude_layers, num_coda_layers
    loop = _loop(depth, first, last, layers_per_step, fold, halting)
    config = decoder_config(source, **loop, **_LAYERS.get(source.type, {}))

    layers = read_layers(source, config)
    middle = {number: layers[number] for number in range(first, depth - last)}
    state = block_of(middle, config.layers_per_step, fold, "The block is")
    state |= in_turn("prelude", layers[:first]) | in_turn("coda", layers[depth - last :]) | halting_unit(config)
    return language_model(source, config, state)


def _loop(depth: int, first: int, last: int, size: int | None, fold: str | None, halting: str) -> dict[str, Any]:
    """The config's fields for this way to divide the layers."""
    ends = {"num_prelude_layers": first, "num_coda_layers": last}
    for field, value in ends.items():
        if type(value) is not int or value < 0:
            raise UsageError(f"`{field}` must be an integer of at least 0, got {value!r}.")
    if (middle := depth - first - last) < 1:
        raise UsageError(f"`num_prelude_layers` and `num_coda_layers` leave none of the {depth} layers for the loop.")
    size = block_size([middle], f"the {middle} layers between prelude and coda", size, fold, halting)
    steps = middle // size
    return {**ends, "layers_per_step": size, "num_decoder_steps": steps, **halting_fields(halting, steps)}


def decoder_config(source: Source, **fields: Any) -> UniversalTransformerConfig:
    """From a config with Llama's names. `fields` describe the loop, and whatever differs from Llama."""
    llama = source.config
    source.require("rope_interleaved", False)
    source.require("is_causal", True)
    # Qwen names a window even where no layer uses it.
    if not hasattr(type(llama), "layer_types") or set(llama.layer_types) != {"full_attention"}:
        source.require("sliding_window", None)
        source.require("layer_types", None, ["full_attention"] * llama.num_hidden_layers)
    common = {
        "vocab_size": llama.vocab_size,
        "hidden_size": llama.hidden_size,
        "intermediate_size": llama.intermediate_size,
        "num_attention_heads": llama.num_attention_heads,
        "num_key_value_heads": llama.num_key_value_heads,
        "head_size": getattr(llama, "head_dim", None),
        "hidden_act": llama.hidden_act,
        "transition": "gated",
        "norm_type": "rms",
        "norm_eps": llama.rms_norm_eps,
        "use_bias": bool(_biased(source)),
        "tie_word_embeddings": llama.tie_word_embeddings,
        "scale_embedding": False,
        "position_embedding": "rotary",
        "sinusoid_base": llama.rope_parameters["rope_theta"],
        "rotary_scaling": _rotary_scaling(source),
        "step_embedding": "none",
        "halting": "none",
        "dropout": 0.0,
        "attention_dropout": llama.attention_dropout or 0.0,
        "is_encoder_decoder": False,
        "is_decoder": True,
    }
    longest = fields.pop("max_position_embeddings", llama.max_position_embeddings)
    config = UniversalTransformerConfig(**common | source.token_ids() | source.prompt() | fields)
    config.max_position_embeddings = longest  # Only tools read it, such as lm-evaluation-harness.
    return config


def _rotary_scaling(source: Source) -> dict[str, Any] | None:
    rope = source.config.rope_parameters
    source.require("partial_rotary_factor", 1.0, within=rope)
    source.require("rope_type", "default", "linear", "llama3", "yarn", within=rope)
    if rope["rope_type"] == "default":
        return None
    scaling = {
        name: value for name, value in rope.items() if name not in ("type", "rope_theta", "partial_rotary_factor")
    }
    if rope["rope_type"] == "yarn" and rope["factor"] is None:
        scaling["factor"] = source.config.max_position_embeddings / rope["original_max_position_embeddings"]
    return scaling


def _biased(source: Source) -> tuple[str, ...]:
    """How our names start for the dense layers that have a bias. A switch counts only in a family that has it."""
    if source.type == "qwen2":
        return ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    switches, llama = {"attention_bias": "self_attn.", "mlp_bias": "transition."}, source.config
    return tuple(ours for switch, ours in switches.items() if hasattr(type(llama), switch) and getattr(llama, switch))


def read_layers(source: Source, config: UniversalTransformerConfig) -> list[State]:
    wanted, names = blank(Layer, config, True), _MODULES | _NORMS[config.norm_position]
    # We have a bias in every dense layer or in none.
    lacking = [name for name in wanted if name.endswith(".bias") and not name.startswith(_biased(source))]
    zeros = {name: wanted.pop(name).shape for name in lacking}
    return [
        source.weights.modules(wanted, names, f"model.layers.{number}.")
        | {name: torch.zeros(shape) for name, shape in zeros.items()}
        for number in range(source.config.num_hidden_layers)
    ]


def language_model(
    source: Source, config: Any, loop: State, embedding: str = "model.embed_tokens", norm: str = "model.norm"
) -> UniversalTransformerForCausalLM:
    """Puts the source's embedding, final norm and head around the loop's weights."""
    weights = source.weights
    table = weights.take(f"{embedding}.weight", config.vocab_size, config.hidden_size)
    state = weights.output_layer("lm_head.weight", table, required=not config.tie_word_embeddings)
    config.tie_word_embeddings = OUTPUT_LAYER not in state
    loop["final_norm.weight"] = weights.take(f"{norm}.weight", config.hidden_size)
    state |= under("model.decoder", {"embed_tokens.weight": table} | under("recurrence", loop))
    rotary_tables = [key for key in weights.left if key.endswith(("rotary_emb.inv_freq", "freqs_cis"))]
    weights.leave_out(rotary_tables, "which the config gives")
    model = weights.build(UniversalTransformerForCausalLM, config, state)
    model.generation_config = source.generation_config()
    return model
