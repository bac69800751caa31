"""Pretrained T5 as a Universal Transformer: whole in one step, or folded into a block that loops."""

import os

import torch
from transformers import MT5Config, T5Config

from .. import UniversalTransformerConfig, UniversalTransformerForSeq2SeqLM
from ..errors import UsageError
from ..model.layer import Layer
from ..model.parts.positions import RelativeBias
from .folding import block_of, block_size, halting_fields, halting_unit
from .rescaling import fit_float16
from .source import Source
from .weights import EMBEDDING, OUTPUT_LAYER, STACKS, State, Weights, blank, under

KINDS = {"t5": T5Config, "mt5": MT5Config}
_FIXED = {
    "relative_attention_num_buckets": RelativeBias.buckets,
    "relative_attention_max_distance": RelativeBias.max_distance,
}
_NEVER_READ = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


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
    source = Source(name, KINDS)
    t5 = source.config
    for field, needed in _FIXED.items():
        source.require(field, needed)
    config, weights = _config(source, layers_per_step, fold, halting), source.weights
    weights.precision = torch.float32  # T5's scales go into its weights, which 16 bits would round

    state = _embeddings(weights, config, head_required=source.settings.get("tie_word_embeddings") is False)
    config.tie_word_embeddings = OUTPUT_LAYER not in state
    for stack, depth in zip(STACKS, (t5.num_layers, t5.num_decoder_layers), strict=True):
        state |= under(f"model.{stack}.recurrence", _stack(weights, config, stack, depth, fold))
    # The last norm takes over T5's scale on the decoder's output, and makes up for the smaller table if it is tied.
    scaled = isinstance(t5, T5Config) and t5.scale_decoder_outputs  # mT5 never has that scale
    scale = config.hidden_size ** (0.5 * (config.tie_word_embeddings - scaled))
    state["model.decoder.recurrence.final_norm.weight"] *= scale
    weights.leave_out([_NEVER_READ], "which T5 never reads")

    model = fit_float16(weights.build(UniversalTransformerForSeq2SeqLM, config, state))
    model.generation_config = source.generation_config(decoder_start_token_id=config.decoder_start_token_id)
    return model


def _config(source: Source, layers_per_step: int | None, fold: str | None, halting: str) -> UniversalTransformerConfig:
    t5 = source.config
    depths = (t5.num_layers, t5.num_decoder_layers)
    described = f"num_layers {depths[0]} and num_decoder_layers {depths[1]}"
    if layers_per_step is None and depths[0] != depths[1]:
        raise UsageError(f"This T5 has {described}, but both blocks have one size. Fold it with `layers_per_step`.")
    size = block_size(depths, described, layers_per_step, fold, halting)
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
        position_embedding="relative",
        step_embedding="none",
        dropout=t5.dropout_rate,
        attention_dropout=t5.dropout_rate,
        pad_token_id=t5.pad_token_id,
        eos_token_id=t5.eos_token_id,
        decoder_start_token_id=getattr(t5, "decoder_start_token_id", t5.pad_token_id),
        **halting_fields(halting, max(depths) // size, ("none", "act")),
        **source.prompt(),
    )


def _embeddings(weights: Weights, config: UniversalTransformerConfig, head_required: bool) -> State:
    shape = (config.vocab_size, config.hidden_size)
    table = weights.take("shared.weight", *shape)
    for name in (f"{stack}.embed_tokens.weight" for stack in STACKS):
        if name in weights.left and not torch.equal(weights.take(name, *shape), table):
            raise UsageError(f"In {weights.origin}, {name} differs from shared.weight, but both stacks need one table.")
    return {EMBEDDING: table / config.hidden_size**0.5} | weights.output_layer("lm_head.weight", table, head_required)


def _stack(weights: Weights, config: UniversalTransformerConfig, stack: str, depth: int, fold: str | None) -> State:
    bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    state = {
        "coordinates.relative.table.weight": weights.take(bias, RelativeBias.buckets, config.num_attention_heads),
        "final_norm.weight": weights.take(f"{stack}.final_layer_norm.weight", config.hidden_size),
    }
    layers = [_layer(weights, config, f"{stack}.block.{number}.layer.", stack == "decoder") for number in range(depth)]
    block = block_of(dict(enumerate(layers)), config.layers_per_step, fold, f"The {stack}'s block is T5's")
    return state | block | halting_unit(config)


def _layer(weights: Weights, config: UniversalTransformerConfig, prefix: str, decodes: bool) -> State:
    last = 1 + decodes  # It numbers its sublayers.
    names = {"transition_norm": f"{last}.layer_norm"}
    for number, (ours, theirs) in enumerate((("self_attn", "SelfAttention"), ("cross_attn", "EncDecAttention"))):
        names[f"{ours}_norm"] = f"{number}.layer_norm"
        names |= {f"{ours}.{part}_proj": f"{number}.{theirs}.{part[0]}" for part in ("q", "k", "v", "out")}
    for ours, theirs in (("fc1", "wi_0" if config.transition == "gated" else "wi"), ("up", "wi_1"), ("fc2", "wo")):
        names[f"transition.{ours}"] = f"{last}.DenseReluDense.{theirs}"
    state = weights.modules(blank(Layer, config, decodes), names, prefix)
    scale = config.attention_head_size**0.5  # T5 does not scale its scores
    return {name: x * scale if name.endswith("q_proj.weight") else x for name, x in state.items()}
