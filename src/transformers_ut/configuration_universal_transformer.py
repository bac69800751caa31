# Part of transformers-ut (Apache-2.0). This file is saved with every checkpoint.
"""The model's settings, and what each accepts."""

import math
import warnings
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from transformers import PreTrainedConfig
from transformers.activations import ACT2CLS

FORMAT_VERSION = 1

_CHOICES = {
    "halting": ("act", "none", "input_length", "basic", "accumulated"),
    "transition": ("ffn", "gated", "sepconv"),
    "norm_type": ("layer", "rms"),
    "norm_position": ("pre", "post"),
    "position_embedding": ("sinusoidal", "relative", "rotary"),
    "step_embedding": ("sinusoidal", "learned", "none"),
    "hidden_act": tuple(ACT2CLS),
}
_COUNTS = (
    "format_version",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_encoder_steps",
    "num_decoder_steps",
    "layers_per_step",
)
_FRACTIONS = ("dropout", "attention_dropout", "label_smoothing")
_SWITCHES = ("self_attention", "use_bias", "tie_word_embeddings", "use_cache", "is_decoder")
_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id", "position_restart_token_id")
# What BART and T5 call our fields. Transformers would keep these silently, and build another model than was meant.
_FOREIGN_NAMES = {
    "d_model": "hidden_size",
    "d_ff": "intermediate_size",
    "encoder_ffn_dim": "intermediate_size",
    "decoder_ffn_dim": "intermediate_size",
    "d_kv": "head_size",
    "head_dim": "head_size",
    "layer_norm_eps": "norm_eps",
    "layer_norm_epsilon": "norm_eps",
    "num_heads": "num_attention_heads",
    "encoder_attention_heads": "num_attention_heads",
    "decoder_attention_heads": "num_attention_heads",
    "num_layers": "num_encoder_steps",
    "encoder_layers": "num_encoder_steps",
    "decoder_layers": "num_decoder_steps",
}


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_number(value: Any) -> bool:
    return _is_integer(value) or (isinstance(value, float) and math.isfinite(value))


def _require(holds: bool, name: str, value: Any, accepted: str) -> None:
    if not holds:
        raise ValueError(f"`{name}` must be {accepted}, got {value!r}.")


def check_count(name: str, value: Any) -> None:
    _require(_is_integer(value) and value >= 1, name, value, "an integer of at least 1")


def check_threshold(value: Any) -> None:
    _require(_is_number(value) and 0 < value <= 1, "halting_threshold", value, "a number above 0 and at most 1")


class UniversalTransformerConfig(PreTrainedConfig):
    """Settings of a Universal Transformer. `docs/reference.md` in the project describes each field."""

    model_type = "universal_transformer"
    keys_to_ignore_at_inference = [
        "cache",
        "ponder_loss",
        "ponder_cost",
        "ponder_steps",
        "encoder_ponder_steps",
        "decoder_ponder_steps",
    ]

    format_version: int = FORMAT_VERSION

    vocab_size: int = 32000
    hidden_size: int = 512
    intermediate_size: int = 2048
    num_attention_heads: int = 8
    head_size: int | None = None
    hidden_act: str = "relu"
    transition: str = "ffn"
    self_attention: bool = True
    norm_position: str = "pre"
    norm_type: str = "layer"
    norm_eps: float | int = 1e-5
    use_bias: bool = True
    tie_word_embeddings: bool = True

    num_encoder_steps: int = 6
    num_decoder_steps: int = 6
    layers_per_step: int = 1
    halting: str = "act"
    halting_threshold: float | int = 0.99
    halting_bias: float | int = -2.0
    ponder_weight: float | int = 0.001

    position_embedding: str = "sinusoidal"
    step_embedding: str = "sinusoidal"
    sinusoid_base: float | int = 10000.0
    max_position_offset: int = 0
    position_restart_token_id: int | None = None

    dropout: float | int = 0.1
    attention_dropout: float | int = 0.0
    label_smoothing: float | int = 0.0

    pad_token_id: int | None = 0
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = 1
    decoder_start_token_id: int | None = 0
    use_cache: bool = True

    # Which stacks a checkpoint holds; each head sets them. With both off it is an encoder.
    is_encoder_decoder: bool = True
    is_decoder: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        self._check_fields()
        known = [field.name for field in fields(self)]
        for name in kwargs:
            meant = [_FOREIGN_NAMES[name]] if name in _FOREIGN_NAMES else get_close_matches(name, known, 1, 0.8)
            if meant and not name.endswith("_token_id") and name != "torch_dtype":
                warnings.warn(
                    f"`{name}` is not a config field and has no effect. Did you mean `{meant[0]}`?", stacklevel=4
                )
        super().__post_init__(**kwargs)

    @property
    def num_hidden_layers(self) -> int:
        """How many layers a token passes at most, in the last stack. Transformers' tools ask for it."""
        has_decoder = self.is_encoder_decoder or self.is_decoder
        return self.layers_per_step * (self.num_decoder_steps if has_decoder else self.num_encoder_steps)

    @num_hidden_layers.setter
    def num_hidden_layers(self, value: int) -> None:
        raise ValueError(
            "`num_hidden_layers` cannot be set: use `num_encoder_steps`, `num_decoder_steps` and `layers_per_step`."
        )

    @property
    def attention_head_size(self) -> int:
        return self.head_size or self.hidden_size // self.num_attention_heads

    @property
    def learns_to_halt(self) -> bool:
        return self.halting not in ("none", "input_length")

    def validate(self) -> None:
        """Runs on saving and on building a model, since `from_pretrained` sets its overrides after construction."""
        self._check_fields()
        super().validate()

    def _check_fields(self) -> None:
        # First, because a newer format may hold values that the checks below don't know.
        if _is_integer(self.format_version) and self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint has `format_version` {self.format_version}, but this release of transformers-ut "
                f"reads versions up to {FORMAT_VERSION}. Upgrade transformers-ut."
            )
        for name in _COUNTS:
            check_count(name, getattr(self, name))
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            _require(value in choices, name, value, "one of " + ", ".join(map(repr, choices)))
        for name in _FRACTIONS:
            value = getattr(self, name)
            _require(_is_number(value) and 0 <= value < 1, name, value, "a number of at least 0 and below 1")
        for name in _SWITCHES:
            value = getattr(self, name)
            _require(isinstance(value, bool), name, value, "True or False")
        for name in _TOKENS:
            value = getattr(self, name)
            ids = value if name == "eos_token_id" and isinstance(value, list) else [value]
            known = value is None or all(_is_integer(token) and 0 <= token < self.vocab_size for token in ids)
            _require(known, name, value, f"None or an id below `vocab_size` ({self.vocab_size})")

        check_threshold(self.halting_threshold)
        _require(_is_number(self.halting_bias), "halting_bias", self.halting_bias, "a finite number")
        weight, offset = self.ponder_weight, self.max_position_offset
        _require(_is_number(weight) and weight >= 0, "ponder_weight", weight, "a number of at least 0")
        _require(_is_integer(offset) and offset >= 0, "max_position_offset", offset, "an integer of at least 0")
        _require(_is_number(self.norm_eps) and self.norm_eps > 0, "norm_eps", self.norm_eps, "a number above 0")
        base = self.sinusoid_base
        _require(_is_number(base) and base > 1, "sinusoid_base", base, "a number above 1")

        if (restart := self.position_restart_token_id) is not None:
            accepted = "None unless `position_embedding` is 'sinusoidal'"
            _require(self.position_embedding == "sinusoidal", "position_restart_token_id", restart, accepted)

        heads, size = self.num_attention_heads, self.head_size
        if size is None:
            divides = self.hidden_size % heads == 0
            _require(divides, "num_attention_heads", heads, f"a divisor of `hidden_size` ({self.hidden_size})")
        else:
            _require(_is_integer(size) and size >= 1, "head_size", size, "None or an integer of at least 1")
        if self.position_embedding == "rotary":
            name = "hidden_size / num_attention_heads" if size is None else "head_size"
            _require(self.attention_head_size % 2 == 0, name, self.attention_head_size, "even for rotary positions")
