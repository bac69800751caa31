# Part of transformers-ut (Apache-2.0). This file is saved with every checkpoint.
"""The model's settings, and what each accepts."""

import math
import re
import warnings
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

import torch
import transformers

# Here, and before anything is taken from them, because both the package and a checkpoint load this file first.
for _library, _oldest in ((transformers, (5, 17)), (torch, (2, 6))):
    if tuple(map(int, re.findall(r"\d+", _library.__version__)[:2])) < _oldest:
        raise ImportError(
            f"The Universal Transformer needs {_library.__name__} {_oldest[0]}.{_oldest[1]} or later, "
            f"but {_library.__version__} is installed."
        )

from transformers import PreTrainedConfig  # noqa: E402
from transformers.activations import ACT2CLS  # noqa: E402

FORMAT_VERSION = 1
MAX_STEPS = 100_000
CALL_SETTINGS = (
    "num_encoder_steps",
    "num_decoder_steps",
    "halting_threshold",
)  # One call can override these.

# The classes that these fields can name. `register_halting_rule` and its two siblings fill them.
PARTS: dict[str, dict[str, Any]] = {"halting": {}, "transition": {}, "position_embedding": {}}
_CHOICES = {
    "norm_type": ("layer", "rms"),
    "norm_position": ("pre", "post"),
    "pooling": ("mean", "first"),
    "step_embedding": ("sinusoidal", "learned", "none"),
    "hidden_act": tuple(ACT2CLS),
}
_COUNTS = (
    "format_version",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "layers_per_step",
    "halting_patience",
)
_OPTIONAL_COUNTS = ("head_size", "num_key_value_heads", "embedding_size")
_WHOLE_NUMBERS = ("max_position_offset", "max_extra_steps", "num_prelude_layers", "num_coda_layers", "type_vocab_size")
_FRACTIONS = ("dropout", "attention_dropout", "label_smoothing")
_SWITCHES = (
    "self_attention",
    "use_bias",
    "tie_word_embeddings",
    "scale_embedding",
    "input_injection",
    "loss_at_every_step",
    "use_cache",
    "is_decoder",
)
_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id", "position_restart_token_id")
# What other models call our fields. Transformers would keep these silently, and build another model than was meant.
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
    "num_decoder_layers": "num_decoder_steps",
    "n_layer": "num_decoder_steps",
    "n_layers": "num_encoder_steps",
    "n_embd": "hidden_size",
    "dim": "hidden_size",
    "n_head": "num_attention_heads",
    "n_heads": "num_attention_heads",
    "n_inner": "intermediate_size",
    "hidden_dim": "intermediate_size",
    "activation_function": "hidden_act",
    "resid_pdrop": "dropout",
    "embd_pdrop": "dropout",
    "dropout_rate": "dropout",
    "hidden_dropout_prob": "dropout",
    "attn_pdrop": "attention_dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "rms_norm_eps": "norm_eps",
    "rope_theta": "sinusoid_base",
    "n_positions": "max_position_embeddings",
    "n_ctx": "max_position_embeddings",
}


def _did_you_mean(field: str) -> str:
    return f"is not a config field and has no effect. Did you mean `{field}`?"


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_number(value: Any) -> bool:
    return _is_integer(value) or (isinstance(value, float) and math.isfinite(value))


def _require(holds: bool, name: str, value: Any, accepted: str) -> None:
    if not holds:
        raise ValueError(f"`{name}` must be {accepted}, got {value!r}.")


def check_count(name: str, value: Any) -> None:
    _require(_is_integer(value) and value >= 1, name, value, "an integer of at least 1")


def check_steps(name: str, value: Any) -> None:
    check_count(name, value)
    _require(value <= MAX_STEPS, name, value, f"at most {MAX_STEPS:,}")


def check_threshold(value: Any) -> None:
    _require(_is_number(value) and 0 < value <= 1, "halting_threshold", value, "a number above 0 and at most 1")


class UniversalTransformerConfig(PreTrainedConfig):
    """Settings of a Universal Transformer. `docs/reference.md` in the project describes each field."""

    model_type = "universal_transformer"
    keys_to_ignore_at_inference = [
        "cache",
        "past_key_values",
        "ponder_loss",
        "ponder_cost",
        "ponder_steps",
        "encoder_ponder_steps",
        "decoder_ponder_steps",
        "step_logits",
        "step_states",
        "halting_weights",
        "encoder_halting_weights",
        "decoder_halting_weights",
    ]

    format_version: int = FORMAT_VERSION

    vocab_size: int = 32000
    hidden_size: int = 512
    intermediate_size: int = 2048
    num_attention_heads: int = 8
    num_key_value_heads: int | None = None
    head_size: int | None = None
    hidden_act: str = "relu"
    transition: str = "ffn"
    self_attention: bool = True
    norm_position: str = "pre"
    norm_type: str = "layer"
    norm_eps: float | int = 1e-5
    use_bias: bool = True
    tie_word_embeddings: bool = True
    scale_embedding: bool = True
    embedding_size: int | None = None
    type_vocab_size: int = 0
    pooling: str = "mean"

    num_encoder_steps: int = 6
    num_decoder_steps: int = 6
    layers_per_step: int = 1
    num_prelude_layers: int = 0
    num_coda_layers: int = 0
    input_injection: bool = False
    max_extra_steps: int = 0
    loss_at_every_step: bool = False
    halting: str = "act"
    halting_threshold: float | int = 0.99
    halting_patience: int = 2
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
        self.check_fields()
        for name in kwargs.keys() - self.part_settings().keys():
            if advice := self._advice_on(name):
                warnings.warn(f"`{name}` {advice}", stacklevel=4)
        super().__post_init__(**{**self.part_settings(), **kwargs})

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Lets `from_pretrained` take the settings of a part that it swaps in, which the saved config lacks."""
        for field, parts in PARTS.items():
            if isinstance(name := kwargs.get(field), str) and name in parts:
                given = {setting: kwargs.pop(setting) for setting in parts[name].settings if setting in kwargs}
                config_dict = {**config_dict, field: name, **given} if given else config_dict
        for name in kwargs.keys() & _FOREIGN_NAMES.keys() - config_dict.keys():  # Transformers would drop them.
            warnings.warn(f"`{name}` {_did_you_mean(_FOREIGN_NAMES[name])}", stacklevel=2)
        return super().from_dict(config_dict, **kwargs)

    def _advice_on(self, name: str) -> str | None:
        """For a keyword that would be kept, to no effect."""
        for field, parts in PARTS.items():
            if users := [choice for choice, part in parts.items() if name in part.settings]:
                return f"has no effect unless `{field}` is {users[0]!r}."
        if name.endswith("_token_id") or name in ("torch_dtype", "max_position_embeddings"):
            return None
        known = [*(field.name for field in fields(self)), *self.part_settings()]
        meant = [_FOREIGN_NAMES[name]] if name in _FOREIGN_NAMES else get_close_matches(name, known, 1, 0.8)
        return _did_you_mean(meant[0]) if meant else None

    def part(self, field: str) -> Any:
        """The class that `halting`, `transition` or `position_embedding` names; None until the model's code loads."""
        return PARTS[field].get(getattr(self, field))

    def part_settings(self) -> dict[str, Any]:
        """The settings that the chosen parts bring along, each with its value here or else its default."""
        parts = [part for field in PARTS if (part := self.part(field))]
        return {name: getattr(self, name, default) for part in parts for name, default in part.settings.items()}

    @property
    def num_hidden_layers(self) -> int:
        """How many layers a token passes at most, in the last stack. Transformers' tools ask for it."""
        has_decoder = self.is_encoder_decoder or self.is_decoder
        steps = self.num_decoder_steps if has_decoder else self.num_encoder_steps
        return self.num_prelude_layers + self.layers_per_step * steps + self.num_coda_layers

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
        """Whether the model's own state decides when a token stops, and so `halting_threshold` matters."""
        return getattr(self.part("halting"), "adaptive", True)

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> PreTrainedConfig:
        """Both stacks read the same fields. The stock method makes a deep copy, several times in each `generate`."""
        return self

    def validate(self) -> None:
        """Runs on saving and on building a model, since `from_pretrained` sets its overrides after construction."""
        self.check_fields()
        for name, value in self.part_settings().items():
            setattr(self, name, value)
        super().validate()

    def check_fields(self) -> None:
        # First, because a newer format may hold values that the checks below don't know.
        if _is_integer(self.format_version) and self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint has `format_version` {self.format_version}, but this release of transformers-ut "
                f"reads versions up to {FORMAT_VERSION}. Upgrade transformers-ut."
            )
        for name in _COUNTS:
            check_count(name, getattr(self, name))
        for name in ("num_encoder_steps", "num_decoder_steps"):
            check_steps(name, getattr(self, name))
        for name in _OPTIONAL_COUNTS:
            value = getattr(self, name)
            valid = value is None or (_is_integer(value) and value >= 1)
            _require(valid, name, value, "None or an integer of at least 1")
        for name in _WHOLE_NUMBERS:
            value = getattr(self, name)
            _require(_is_integer(value) and value >= 0, name, value, "an integer of at least 0")
        for name, parts in PARTS.items():
            value, register = getattr(self, name), f"register_{name}" + ("_rule" if name == "halting" else "")
            accepted = f"one of {', '.join(map(repr, parts))}, or a name given to `{register}` beforehand"
            # A checkpoint's config loads before its model's code, which checks the names again.
            _require(isinstance(value, str) and (value in parts or not parts), name, value, accepted)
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
        weight, extra = self.ponder_weight, self.max_extra_steps
        _require(_is_number(weight) and weight >= 0, "ponder_weight", weight, "a number of at least 0")
        _require(extra <= MAX_STEPS, "max_extra_steps", extra, f"at most {MAX_STEPS:,}")
        _require(_is_number(self.norm_eps) and self.norm_eps > 0, "norm_eps", self.norm_eps, "a number above 0")
        base = self.sinusoid_base
        _require(_is_number(base) and base > 1, "sinusoid_base", base, "a number above 1")

        heads, shared = self.num_attention_heads, self.num_key_value_heads
        divides = self.head_size is not None or self.hidden_size % heads == 0
        _require(divides, "num_attention_heads", heads, f"a divisor of `hidden_size` ({self.hidden_size})")
        _require(heads % (shared or 1) == 0, "num_key_value_heads", shared, f"a divisor of the {heads} heads")
        for name in PARTS:
            if part := self.part(name):
                part.check(self)
