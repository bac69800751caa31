# Part of transformers-ut (Apache-2.0). This file is saved with every checkpoint.
"""The model's settings, and what each accepts."""

import math
import re
import warnings
from collections.abc import Callable
from dataclasses import field, fields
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

from huggingface_hub.dataclasses import type_validator  # noqa: E402
from transformers import PreTrainedConfig  # noqa: E402
from transformers.activations import ACT2CLS  # noqa: E402

from .errors import UsageError  # noqa: E402

FORMAT_VERSION = 3
MAX_STEPS = 100_000
CALL_SETTINGS = ("num_encoder_steps", "num_decoder_steps", "halting_threshold")  # One call can override these.

# The classes that these fields can name. `register_halting_rule` and its siblings fill them.
PARTS: dict[str, dict[str, Any]] = {"halting": {}, "input_injection": {}, "transition": {}, "position_embedding": {}}
REGISTER = {
    "halting": "register_halting_rule",
    "input_injection": "register_injection",
    "transition": "register_transition",
    "position_embedding": "register_position_embedding",
}
# Keywords that are no field of ours, but that Transformers or its tools read.
_READ_ELSEWHERE = re.compile(
    r"_.*|.*_token_id|(attn|experts)_implementation|output_attentions|num_labels|torch_dtype|name_or_path|model_type"
    r"|auto_map|custom_pipelines|quantization_config|task_specific_params|finetuning_task|prefix|tokenizer_class"
    r"|max_position_embeddings|converted_from|calibrated_from|output_router_logits|num_hidden_layers"
    r"|sentence_transformers|sbert_ce_default_activation_function"
)


def _field(default: Any, accepted: str, holds: Callable[[Any], bool] = lambda value: True, **more: Any) -> Any:
    return field(default=default, metadata={"accepted": accepted, "holds": holds, **more})


def _integer(default: int | None, least: int = 1) -> Any:
    accepted = f"{'None or ' if default is None else ''}an integer of at least {least}"
    return _field(default, accepted, lambda value: value >= least)


def _steps(default: int, least: int = 1) -> Any:
    return _field(default, f"an integer from {least} to {MAX_STEPS:,}", lambda value: least <= value <= MAX_STEPS)


def _above(default: float, bound: int) -> Any:
    return _field(default, f"a number above {bound}", lambda value: bound < value < math.inf)


def _fraction(default: float | None) -> Any:
    return _field(default, "a number of at least 0 and below 1", lambda value: 0 <= value < 1)


def _choice(*choices: str | None) -> Any:
    """The first is the default."""
    return _field(choices[0], "one of " + ", ".join(map(repr, choices)), choices.__contains__, choices=choices)


def _switch(default: bool) -> Any:
    return _field(default, "True or False")


def _require(holds: bool, name: str, value: Any, accepted: str) -> None:
    if not holds:
        raise UsageError(f"`{name}` must be {accepted}, got {value!r}.")


def check_count(name: str, value: Any) -> None:
    _require(type(value) is int and value >= 1, name, value, "an integer of at least 1")


def check_field(name: str, value: Any, like: str | None = None) -> None:
    """Checks a value as `@strict` does, but raises `ValueError`, and says what the field accepts."""
    if (declared := _FIELDS.get(like or name)) is None:
        return
    try:
        type_validator(name, value, declared.type)
        holds = value is None or declared.metadata["holds"](value)
    except TypeError:
        holds = False
    _require(holds, name, value, declared.metadata["accepted"])


def check_threshold(value: Any) -> None:
    check_field("halting_threshold", value)


class UniversalTransformerConfig(PreTrainedConfig):
    """Settings of a Universal Transformer. `docs/reference.md` in the project describes each field."""

    model_type = "universal_transformer"
    keys_to_ignore_at_inference = [
        *("cache", "past_key_values", "ponder_loss", "ponder_cost", "label_cost", "aux_loss", "router_logits"),
        *("step_logits", "step_states", "final_state", "exit_probabilities"),
        *(stack + name for stack in ("", "encoder_", "decoder_") for name in ("ponder_steps", "halting_weights")),
    ]

    format_version: int = _integer(FORMAT_VERSION)

    vocab_size: int = _integer(32000)
    hidden_size: int = _integer(512)
    intermediate_size: int = _integer(2048)
    num_attention_heads: int = _integer(8)
    num_key_value_heads: int | None = _integer(None)
    head_size: int | None = _integer(None)
    hidden_act: str = _choice("relu", *sorted(ACT2CLS.keys() - {"relu"}))
    transition: str = _field("ffn", "a name")
    self_attention: bool = _switch(True)
    qk_norm: str | None = _choice(None, "head", "full")
    qk_bias: bool = _switch(False)
    norm_position: str = _choice("pre", "post", "sandwich", "pre_post", "output")
    norm_type: str = _choice("layer", "rms")
    norm_eps: float | int = _above(1e-5, 0)
    use_bias: bool = _switch(True)
    tie_word_embeddings: bool = _switch(True)
    scale_embedding: bool = _switch(True)
    embedding_size: int | None = _integer(None)
    embedding_norm: bool = _switch(False)
    type_vocab_size: int = _integer(0, least=0)
    pooling: str = _choice("mean", "first")
    pooler_act: str = _choice("tanh", "relu")
    keep_pooler: bool = _switch(False)
    join_pairs: bool = _switch(False)  # Whether a classifier gets a pair of texts as one, `a | b`.

    num_encoder_steps: int = _steps(6)
    num_decoder_steps: int = _steps(6)
    layers_per_step: int = _integer(1)
    num_blocks: int = _integer(1)
    num_prelude_layers: int = _integer(0, least=0)
    num_coda_layers: int = _integer(0, least=0)
    input_injection: bool | str = _field(False, "True, False or a name")
    state_init: str = _choice("input", "zeros", "random")
    state_init_std: float | int = _above(1.0, 0)
    norm_between_steps: bool = _switch(False)
    norm_before_coda: bool = _switch(False)
    cache_steps: int | None = _integer(None)

    depth_distribution: str = _choice("uniform", "lognormal_poisson")
    max_extra_steps: int = _steps(0, least=0)
    backprop_steps: int | None = _integer(None)
    loss_at_every_step: bool = _switch(False)

    halting: str = _field("act", "a name")
    halting_threshold: float | int = _field(0.99, "a number above 0 and at most 1", lambda value: 0 < value <= 1)
    halted_keys: str | None = _choice(None, "projected", "last")  # None is the one that suits the block.
    ponder_weight: float | int = _field(0.001, "a number of at least 0", lambda value: 0 <= value < math.inf)

    position_embedding: str = _field("sinusoidal", "a name")
    step_embedding: str = _choice("sinusoidal", "learned", "none")
    sinusoid_base: float | int = _above(10000.0, 1)
    max_position_offset: int = _integer(0, least=0)
    position_restart_token_id: int | None = _field(None, "None or an id")

    dropout: float | int = _fraction(0.1)
    attention_dropout: float | int = _fraction(0.0)
    classifier_dropout: float | int | None = _fraction(None)
    label_smoothing: float | int = _fraction(0.0)

    pad_token_id: int | None = _field(0, "None or an id")
    bos_token_id: int | None = _field(None, "None or an id")
    eos_token_id: int | list[int] | None = _field(1, "None, an id or a list of ids")
    decoder_start_token_id: int | None = _field(0, "None or an id")
    use_cache: bool = _switch(True)

    # Which stacks a checkpoint holds; each head sets them. With both off it is an encoder.
    is_encoder_decoder: bool = _switch(True)
    is_decoder: bool = _switch(False)

    # TRL adds an auxiliary loss for a config with these names: see `router_logits` in `integrations/trainer.py`.
    output_router_logits = False
    num_experts_per_tok = 1

    @property
    def router_aux_loss_coef(self) -> float:
        return self.ponder_weight if self.learns_to_halt or self.loss_at_every_step else 0.0

    def __setattr__(self, name: str, value: Any) -> None:
        check_field(name, value)
        if name == "format_version":  # The first of our fields, as a newer format may hold values that we don't know.
            if value > FORMAT_VERSION:
                raise UsageError(
                    f"This checkpoint has `format_version` {value}, but this release of transformers-ut reads "
                    f"versions up to {FORMAT_VERSION}. Upgrade transformers-ut."
                )
            value = FORMAT_VERSION  # Each version only adds fields, whose defaults give the earlier model.
        super().__setattr__(name, value)

    def __post_init__(self, **kwargs: Any) -> None:
        saved = self.transformers_version is not None
        super().__post_init__(**kwargs)
        # A saved config may name a part that its checkpoint brings along, or that the caller is about to replace.
        self.check_fields(unknown_parts=saved)
        if not saved:
            self.warn_of_idle(vars(self))
        if all(map(self.part, PARTS)):
            self._warn_of_unknown(kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Takes overrides of our fields before any check, with the settings of a part that they swap in."""
        ours = {*_FIELDS, *_settings_of_parts()}
        given = {name: kwargs.pop(name) for name in ours & kwargs.keys()}
        if config_dict.get("transformers_version"):
            config_dict = as_loaded(config_dict, given)
        result = super().from_dict({**config_dict, **given}, **kwargs)
        config = result[0] if isinstance(result, tuple) else result
        if config.transformers_version:
            config.warn_of_idle(given)
        if config is result:  # Else a model refuses the rest. Tokenizers send theirs here too, which are unlike ours.
            config._warn_of_unknown(name for name in kwargs if get_close_matches(name, ours, 1, 0.8))
        return result

    @classmethod
    def register_for_auto_class(cls, *args: Any, **kwargs: Any) -> None:
        """Transformers would save the installed sources as they are, in place of the joined code."""
        if not cls.__module__.startswith("transformers_ut."):
            super().register_for_auto_class(*args, **kwargs)

    def to_diff_dict(self) -> dict[str, Any]:
        """What is saved. A user's part may read any setting, so a model with one keeps them all."""
        idle = self.idle_settings() if all(_is_ours(self.part(name)) for name in PARTS) else {}
        return {name: value for name, value in super().to_diff_dict().items() if name not in idle or name in PARTS}

    def idle_settings(self) -> dict[str, str]:
        """The settings that have no effect on this model, each with the reason."""
        idle = {
            name: f"unless `{at}` is {choice!r}"
            for name, (at, choice) in _settings_of_parts().items()
            if self.part(at) and name not in self.part_settings()
        }
        if self.is_encoder_decoder or self.is_decoder:  # Servers and trainers take it for the longest context.
            idle.pop("max_position_embeddings", None)

        def add(holds: Any, reason: str, names: str) -> None:
            idle.update(dict.fromkeys(names.split() if holds else (), reason))

        if not self.is_encoder_decoder:
            add(
                self.is_decoder,
                "without an encoder",
                "num_encoder_steps pooling pooler_act keep_pooler join_pairs classifier_dropout",
            )
            add(not self.is_decoder, "without a decoder", "num_decoder_steps cache_steps use_cache")
        attention = "num_key_value_heads head_size qk_norm qk_bias attention_dropout"
        add(not self._has_attention, "without attention", attention)
        add(not self.self_attention, "without `self_attention`", "halted_keys")
        add(self.use_bias, "with `use_bias`, which gives every layer a bias", "qk_bias")
        add(self.embedding_size, "with `embedding_size`, which brings that norm", "embedding_norm")
        add(self.pooling != "first", "unless `pooling` is 'first'", "pooler_act")
        add(self.state_init != "random", "unless `state_init` is 'random'", "state_init_std")
        scores = self.problem_type in ("regression", "multi_label_classification")
        add(scores, f"where `problem_type` is {self.problem_type!r}", "label_smoothing")
        for at in ("halting", "position_embedding"):
            idle |= part.idle_settings(self) if (part := self.part(at)) else {}
        return idle

    def without_effect(self, names: Any) -> list[str]:
        """A message for each of these settings whose value was chosen in vain."""
        idle = self.idle_settings()
        chosen = [name for name in names if name in idle and getattr(self, name, None) != self._default(name)]
        messages = [f"`{name}` has no effect {idle[name]}." for name in chosen]
        has_encoder, has_decoder = (
            self.is_encoder_decoder or not self.is_decoder,
            self.is_encoder_decoder or self.is_decoder,
        )
        most = max(self.num_encoder_steps * has_encoder, self.num_decoder_steps * has_decoder) + self.max_extra_steps
        if "num_blocks" in names and self.num_blocks > most:  # Not among the idle ones, since it shapes the weights.
            messages.append(f"`num_blocks` has no effect above {most}, the most steps that a token takes.")
        return messages

    def warn_of_idle(self, names: Any) -> None:
        for message in self.without_effect(names):
            warnings.warn(message, stacklevel=4)

    def _default(self, name: str) -> Any:
        if name == "halted_keys":  # The later layers of a deep block never see what the projection reads.
            return "last" if self.layers_per_step > 1 else "projected"
        return _FIELDS[name].default if name in _FIELDS else None

    def _warn_of_unknown(self, names: Any) -> None:
        """Transformers would keep such a keyword in silence, and build another model than was meant."""
        known = {*(declared.name for declared in fields(self)), *_settings_of_parts()}
        for name in sorted(name for name in names if name not in known and not _READ_ELSEWHERE.fullmatch(name)):
            warnings.warn(f"`{name}` is not a config field and has no effect.", stacklevel=5)

    def part(self, name: str) -> Any:
        """The class that a field of `PARTS` names, or None if no such class is registered."""
        return PARTS[name].get(part_name(getattr(self, name)))

    def part_settings(self) -> dict[str, Any]:
        """The settings that the chosen parts bring along, each with its value here or else its default."""
        parts = [part for name in PARTS if (part := self.part(name))]
        return {name: getattr(self, name, default) for part in parts for name, default in part.settings.items()}

    @property
    def num_hidden_layers(self) -> int:
        """How many layers a token passes at most, in the last stack. Transformers' tools ask for it."""
        has_decoder = self.is_encoder_decoder or self.is_decoder
        steps = self.num_decoder_steps if has_decoder else self.num_encoder_steps
        return self.num_prelude_layers + self.layers_per_step * steps + self.num_coda_layers

    @num_hidden_layers.setter
    def num_hidden_layers(self, value: int) -> None:
        raise UsageError(
            "`num_hidden_layers` cannot be set: use `num_encoder_steps`, `num_decoder_steps` and `layers_per_step`."
        )

    @property
    def attention_head_size(self) -> int:
        return self.head_size or self.hidden_size // self.num_attention_heads

    @property
    def learns_to_halt(self) -> bool:
        """Whether the model's own state decides when a token stops, and so `halting_threshold` matters."""
        return getattr(self.part("halting"), "adaptive", True)

    @property
    def _has_attention(self) -> bool:
        return self.self_attention or self.is_encoder_decoder

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> PreTrainedConfig:
        """Both stacks read the same fields. The stock method would make a copy and rename some."""
        return self

    def validate(self) -> None:
        """Runs on saving."""
        self.check_fields(unknown_parts=True)
        super().validate()

    def check_fields(self, unknown_parts: bool = False) -> None:
        """What must hold between fields. Each field by itself is checked when it is set."""
        for name in _FIELDS:
            if name.endswith("_token_id") and (value := getattr(self, name)) is not None:
                known = all(0 <= token < self.vocab_size for token in (value if isinstance(value, list) else [value]))
                _require(known, name, value, f"None or an id below `vocab_size` ({self.vocab_size})")
        heads, shared = self.num_attention_heads, self.num_key_value_heads
        divides = self.head_size is not None or self.hidden_size % heads == 0 or not self._has_attention
        _require(divides, "num_attention_heads", heads, f"a divisor of `hidden_size` ({self.hidden_size})")
        _require(heads % (shared or 1) == 0, "num_key_value_heads", shared, f"a divisor of the {heads} heads")
        _require(not self.norm_before_coda or self.num_coda_layers > 0, "norm_before_coda", True, "off without a coda")
        if self.depth_distribution != "uniform":
            free = not self.max_extra_steps and self.step_embedding != "learned"
            accepted = "'uniform' with `max_extra_steps` or a learned `step_embedding`"
            _require(free, "depth_distribution", self.depth_distribution, accepted)
        for name, value in self.part_settings().items():
            setattr(self, name, value)
        if self.halted_keys is None:
            self.halted_keys = self._default("halted_keys")
        for name, parts in PARTS.items():
            if part := self.part(name):
                try:
                    part.check(self)
                except ValueError as refusal:  # A user's part need not know our type.
                    raise UsageError(*refusal.args) from refusal
            elif parts and not unknown_parts:  # A checkpoint's config file loads before the code with the parts.
                raise UsageError(
                    f"`{name}` must be one of {', '.join(map(repr, parts))}, or a name given to `{REGISTER[name]}` "
                    f"beforehand, got {getattr(self, name)!r}. If a checkpoint carries this part's code, and you trust "
                    "it, pass `trust_remote_code=True` when you load it."
                )


def part_name(value: Any) -> Any:
    """`input_injection` is also a switch."""
    return ("add" if value else "none") if isinstance(value, bool) else str(value)


def bias_for_all_steps(steps: int) -> float:
    """For a new halting unit on trained weights: the steps before the last get at most 4% of the output."""
    return round(math.log(0.04 / steps), 1)


def _settings_of_parts() -> dict[str, tuple[str, str]]:
    """For each setting of any registered part, the field and the name that choose the first part to have it."""
    parts = [(at, choice, part) for at, choices in PARTS.items() for choice, part in choices.items()]
    return {name: (at, choice) for at, choice, part in reversed(parts) for name in part.settings}


def _is_ours(part: Any) -> bool:
    """Whether a class is one of our parts, which all lie in one package."""
    return (
        part is not None and part.__module__.rpartition(".")[0] == PARTS["halting"]["act"].__module__.rpartition(".")[0]
    )


def as_loaded(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A saved config without its idle keys, so that one which `given` brings into play starts from its default."""
    if saved.get("format_version", 1) == 1:
        saved = {"halted_keys": "projected", **saved}
    if saved.get("architectures") == ["UniversalTransformerForSequenceClassification"]:
        saved = {"join_pairs": True, **saved}  # A classifier that does not say was trained on the joined form.
    chosen: list[Any] = [PARTS[at].get(part_name((saved | given).get(at, _FIELDS[at].default))) for at in PARTS]
    if not all(map(_is_ours, chosen)):
        return saved
    idle = _settings_of_parts().keys() - {name for part in chosen for name in part.settings}
    if saved.get("is_encoder_decoder", True) or saved.get("is_decoder"):
        idle.discard("max_position_embeddings")
    if not saved.get("halting_in_training"):
        idle.add("halting_dropout")
    if saved.get("halting") == "none":
        idle.add("halted_keys")
        steps = max((saved | given).get(name, 1) for name in ("num_encoder_steps", "num_decoder_steps"))
        saved = {"halting_bias": bias_for_all_steps(steps), **saved}
    return {name: value for name, value in saved.items() if name not in idle}


_FIELDS = {declared.name: declared for declared in fields(UniversalTransformerConfig) if "holds" in declared.metadata}
