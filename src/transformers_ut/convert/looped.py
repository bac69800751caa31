"""Language models that were trained as loops: Ouro, Nanbeige, Huginn, and the retrofits of Llama and OLMo."""

import logging
import math
import os
from typing import Any

from torch import Tensor
from transformers import LlamaConfig, Qwen2Config

from .. import UniversalTransformerForCausalLM
from ..configuration_universal_transformer import check_count
from ..errors import UsageError
from .llama import decoder_config, language_model, read_layers
from .source import TOKEN_IDS, Source, read_tokenizer
from .weights import State, Weights, blank, in_turn, under

_OURO_ENTROPY_WEIGHT = 0.05  # as in the later stages of its training
_NANBEIGE_EXTENSIONS = (
    "emb_neighbor_num",
    "enable_depth_attention",
    "enable_double_loop_split",
    "enable_hyper_connection",
    "enable_mhc",
    "insert_ngram_layer_idx",
    "loop_loss_weights",
    "loop_share_kv",
    "ngram_insert_all_layers",
    "qk_layernorm",
)
# Huginn's names for Llama's fields.
_RAVEN_NAMES = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_heads",
    "num_hidden_layers": "n_layers_in_recurrent_block",
    "rms_norm_eps": "norm_eps",
    "tie_word_embeddings": "tie_embeddings",
}
_RAVEN_FIXED = {
    "architecture_class_name": "RecurrentGPT",
    "bias": False,
    "block_class_name": "SandwichBlock",
    "injection_type": "linear",
    "mlp_class_name": "GatedMLP",
    "nonlin_name": "SiLU",
    "norm_class_name": "RMSNorm_llama",
    "state_init": "like-init",
    "test_time_noise": 0,
}
_HUGINN_TOKENS = range(65504, 65510)

logger = logging.getLogger(__name__)


class _RavenConfig:
    """Huginn and the retrofits share this config, which is read as Llama's."""

    @staticmethod
    def from_dict(settings: dict[str, Any]) -> LlamaConfig:
        needed = [*_RAVEN_NAMES.values(), "n_layers_in_prelude", "n_layers_in_coda", "mean_recurrence", "init_values"]
        if missing := [name for name in [*needed, "mean_backprop_depth", "qk_bias"] if name not in settings]:
            raise UsageError(f"it lacks {', '.join(missing)}.")
        if not all(type(settings["init_values"].get(name)) in (int, float) for name in ("std", "embed_scale")):
            raise UsageError("its init_values must have the numbers std and embed_scale.")
        renamed = {llama: settings[raven] for llama, raven in _RAVEN_NAMES.items()}
        return LlamaConfig.from_dict(dict.fromkeys(TOKEN_IDS) | settings | renamed)


KINDS = {"ouro": Qwen2Config, "nanbeige": LlamaConfig, "huginn_raven": _RavenConfig}


def from_looped(name: str | os.PathLike[str]) -> UniversalTransformerForCausalLM:
    """Convert Ouro, Nanbeige, Huginn or a retrofit, from a folder or by its name on the Hub. None of its code is run.

    Raises:
        ValueError: A setting is not supported, or a tensor is missing, left over or of the wrong shape.
    """
    source = Source(name, KINDS)
    return {"ouro": _ouro, "nanbeige": _nanbeige, "huginn_raven": _raven}[source.type](source)


def _loops(source: Source, field: str, default: int | None = None) -> dict[str, Any]:
    check_count(field, steps := source.settings.get(field, default))
    return {"layers_per_step": source.config.num_hidden_layers, "num_decoder_steps": steps}


def _ouro(source: Source) -> UniversalTransformerForCausalLM:
    source.architecture("OuroForCausalLM")
    source.require("early_exit_step", None)
    if (threshold := source.settings.get("early_exit_threshold")) not in (None, 1):
        logger.warning(
            f"The model runs every loop, though the source's early_exit_threshold is {threshold}. Set "
            "`halting_threshold` to stop earlier. Tokens then skip the later loops, which changes what others read."
        )
    config = decoder_config(
        source,
        **_loops(source, "total_ut_steps", 4),
        norm_position="sandwich",
        norm_between_steps=True,
        halting="gate",
        halting_threshold=1.0,
        ponder_weight=_OURO_ENTROPY_WEIGHT,
    )
    gate = source.weights.modules(blank(config.part("halting"), config), {"unit": "model.early_exit_gate"})
    return language_model(source, config, under("halting", gate) | in_turn("layers", read_layers(source, config)))


def _nanbeige(source: Source) -> UniversalTransformerForCausalLM:
    source.architecture("NanbeigeForCausalLM")
    for field in _NANBEIGE_EXTENSIONS:
        if source.settings.get(field):
            raise UsageError(f"{source.name} sets {field!r} to {source.settings[field]!r}, which is not supported.")
    normed = not source.settings.get("skip_loop_final_norm")
    config = decoder_config(source, **_loops(source, "num_loops", 1), norm_between_steps=normed)
    return language_model(source, config, in_turn("layers", read_layers(source, config)))


def _raven(source: Source) -> UniversalTransformerForCausalLM:
    source.architecture("RavenForCausalLM")
    for field, needed in _RAVEN_FIXED.items():
        source.require(field, needed)
    raven, weights = source.config, source.weights
    scale = raven.init_values["embed_scale"]
    if not math.isclose(scale, math.sqrt(raven.hidden_size), rel_tol=1e-6):
        source.require("embed_scale", 1, math.sqrt(raven.hidden_size), within=raven.init_values)
    # Only the names of their tensors tell the three kinds of layer apart.
    huginn, olmo = (f"transformer.core_block.0.{name}.weight" in weights.left for name in ("norm_4", "attn.q_norm"))
    config = decoder_config(
        source,
        **_loops(source, "mean_recurrence"),
        **_huginn_fields(source) if huginn else _retrofit_fields(source, olmo),
        vocab_size=getattr(raven, "padded_vocab_size", raven.vocab_size),
        num_prelude_layers=raven.n_layers_in_prelude,
        num_coda_layers=raven.n_layers_in_coda,
        qk_bias=raven.qk_bias,
        scale_embedding=scale != 1,
        input_injection="concat",
        state_init="random" if raven.init_values["std"] else "zeros",
        state_init_std=scale * raven.init_values["std"] or 1.0,
        depth_distribution="lognormal_poisson",
        backprop_steps=raven.mean_backprop_depth,
    )
    width = config.hidden_size
    loop = {"injection.adapter.weight": weights.take("transformer.adapter.weight", width, 2 * width)}
    for ours, theirs, depth in (
        ("prelude", "prelude", config.num_prelude_layers),
        ("layers", "core_block", config.layers_per_step),
        ("coda", "coda", config.num_coda_layers),
    ):
        loop |= in_turn(
            ours, (_raven_layer(weights, config, f"transformer.{theirs}.{n}", huginn) for n in range(depth))
        )
    model = language_model(source, config, loop, embedding="transformer.wte", norm="transformer.ln_f")
    if not huginn:
        _replace_stale_tokens(model, source)
    return model


def _huginn_fields(source: Source) -> dict[str, Any]:
    source.require("rope_type", "default", within=source.config.rope_parameters)
    return {
        "norm_position": "pre_post",
        "norm_before_coda": True,
        "sinusoid_base": source.settings.get("rope_base", 50_000),
        "max_position_embeddings": source.settings.get("block_size", 4096),
    }


def _retrofit_fields(source: Source, olmo: bool) -> dict[str, Any]:
    """A retrofit's config has Huginn's token ids, so these come from its tokenizer."""
    tokenizer = read_tokenizer(source.name)
    ids = {name: getattr(tokenizer, name, None) for name in TOKEN_IDS}
    return ids | ({"norm_position": "output", "qk_norm": "full"} if olmo else {})


def _replace_stale_tokens(model: UniversalTransformerForCausalLM, source: Source) -> None:
    """A retrofit's generation config may be Huginn's too, or be made from its config."""
    for name in TOKEN_IDS:
        value = getattr(model.generation_config, name)
        first = value[0] if value and isinstance(value, list) else value
        if value in (None, source.settings.get(name)) or first in _HUGINN_TOKENS:
            setattr(model.generation_config, name, getattr(model.config, name))


def _raven_layer(weights: Weights, config: Any, prefix: str, huginn: bool) -> State:
    width, inner, head = config.hidden_size, config.intermediate_size, config.attention_head_size
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head

    def take(name: str, *shape: int) -> Tensor:
        return weights.take(f"{prefix}.{name}.weight", *shape)

    norms = [f"{part}_{norm}" for part in ("self_attn", "transition") for norm in ["norm", "post_norm"][: 1 + huginn]]
    state = {f"{ours}.weight": take(f"norm_{number}", width) for number, ours in enumerate(norms, 1)}

    query, key, value = take("attn.Wqkv", queries + 2 * keys, width).split([queries, keys, keys])
    rotated = {"q_proj.weight": query, "k_proj.weight": key}
    if config.qk_bias:
        biases = weights.take(f"{prefix}.attn.qk_bias", 2, 1, config.num_attention_heads, head).flatten(1)
        rotated |= {"q_proj.bias": biases[0], "k_proj.bias": biases[1]}
    if config.qk_norm:
        rotated |= {"q_norm.weight": take("attn.q_norm", queries), "k_norm.weight": take("attn.k_norm", keys)}
    if huginn:  # It turns channels 2j and 2j + 1 of a head together, where we turn j and j + head / 2.
        rotated = {
            name: x.unflatten(0, (-1, head // 2, 2)).transpose(1, 2).flatten(0, 2) for name, x in rotated.items()
        }
    state |= under(
        "self_attn", rotated | {"v_proj.weight": value, "out_proj.weight": take("attn.proj", width, queries)}
    )

    gate, up = take("mlp.fc", 2 * inner, width).chunk(2)
    state |= under("transition", {"fc1.weight": gate, "up.weight": up, "fc2.weight": take("mlp.proj", width, inner)})
    return {name: tensor.clone() for name, tensor in state.items()}  # Saving would copy all that share memory at once.
