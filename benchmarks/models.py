"""The models at one shape, with random weights."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import nn
from torch.ao.quantization import quantize_dynamic
from transformers import (
    BartConfig,
    BartForConditionalGeneration,
    LlamaConfig,
    LlamaForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
)

from transformers_ut import (
    UniversalTransformerConfig,
    UniversalTransformerForCausalLM,
    UniversalTransformerForSeq2SeqLM,
)

from .workloads import DEPTH, END, HEADS, PAD, START, VOCABULARY

_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": END, "decoder_start_token_id": START}


def ours(width: int, halting: str, generates: bool, layers: int = 1) -> nn.Module:
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": HEADS}
    steps = {"num_encoder_steps": DEPTH // layers, "num_decoder_steps": DEPTH // layers, "layers_per_step": layers}
    # With random weights, a tied output layer repeats one token, and then all tokens would halt alike.
    config = UniversalTransformerConfig(halting=halting, tie_word_embeddings=not generates, **shape, **steps, **_COMMON)
    return UniversalTransformerForSeq2SeqLM(config)


def causal(width: int, positions: str, halting: str = "none", vocabulary: int = VOCABULARY) -> nn.Module:
    """In Llama's shape. The `positions` can also be "llama", for that model itself."""
    shape = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": HEADS,
        "vocab_size": vocabulary,
    }
    if positions == "llama":
        return LlamaForCausalLM(LlamaConfig(num_hidden_layers=DEPTH, tie_word_embeddings=True, **shape))
    layer = {"transition": "gated", "hidden_act": "silu", "norm_type": "rms", "use_bias": False, "dropout": 0.0}
    loop = {"halting": halting, "num_decoder_steps": DEPTH, "position_embedding": positions}
    return UniversalTransformerForCausalLM(UniversalTransformerConfig(**shape, **layer, **loop))


def bart(width: int) -> nn.Module:
    stack = {"layers": DEPTH, "ffn_dim": 4 * width, "attention_heads": HEADS}
    shape = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in stack.items()}
    config = BartConfig(d_model=width, activation_function="relu", max_position_embeddings=512, **shape, **_COMMON)
    model = BartForConditionalGeneration(config)
    model.generation_config.forced_eos_token_id = None
    return model


def t5(width: int) -> nn.Module:
    shape = {"d_model": width, "d_ff": 4 * width, "d_kv": width // HEADS, "num_heads": HEADS, "num_layers": DEPTH}
    return T5ForConditionalGeneration(T5Config(**shape, **_COMMON))


def in_int8(model: nn.Module) -> None:
    layers = {name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and "halting" not in name}
    quantize_dynamic(model, layers, inplace=True)


def convert_bart(width: int, folder: Path) -> None:
    """Writes BART in CTranslate2's format, with each id's decimal digits as its token."""
    from ctranslate2.converters import TransformersConverter

    class Converter(TransformersConverter):
        def load_model(self, *args: Any, **kwargs: Any) -> nn.Module:
            model = bart(width)
            model.config.normalize_before = False
            return model

        def load_tokenizer(self, *args: Any, **kwargs: Any) -> SimpleNamespace:
            return SimpleNamespace(
                get_vocab=lambda: {str(number): number for number in range(VOCABULARY)},
                convert_ids_to_tokens=str,
                bos_token=str(START),
                eos_token=str(END),
                unk_token=str(PAD),
            )

    bart(width).config.save_pretrained(folder / "config")
    Converter(str(folder / "config")).convert(str(folder / "model"))
