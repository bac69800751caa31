"""Config fields as a caller or a command line gives them."""

import json
import math
from contextlib import suppress
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin

from transformers import PreTrainedConfig

from .. import UniversalTransformerConfig
from ..configuration_universal_transformer import PARTS
from ..errors import UsageError

_CONFIG = {field.name: field.type for field in fields(UniversalTransformerConfig)}
_CONFIG = {name: _CONFIG[name] for name in _CONFIG.keys() - {field.name for field in fields(PreTrainedConfig)}}
_REFUSED = {
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), "the tokenizer decides it"),
    **dict.fromkeys(("is_encoder_decoder", "is_decoder", "format_version"), "the kind of model is fixed"),
}
_KINDS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    dict: "a JSON object",
    list: "a list",
    str: "text",
}

_WORDS = {"true": True, "yes": True, "false": False, "no": False, "null": None, "none": None}


def part_settings() -> dict[str, Any]:
    """The settings of all registered parts, each with the type of its default."""
    defaults = {
        name: value for parts in PARTS.values() for part in parts.values() for name, value in part.settings.items()
    }
    return {name: {type(None): Any, tuple: list}.get(type(value), type(value)) for name, value in defaults.items()}


def split_config(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config fields, each in its type, and the other settings as they are."""
    known = part_settings() | _CONFIG
    for name in settings.keys() & _REFUSED:
        raise UsageError(f"`{name}` cannot be set: {_REFUSED[name]}.")
    config = {name: convert(name, value, known[name]) for name, value in settings.items() if name in known}
    return config, {name: value for name, value in settings.items() if name not in known}


def check_parts(config: UniversalTransformerConfig, given: dict[str, Any]) -> None:
    """Refuses a given value that has no effect on this model."""
    for message in config.without_effect(given):
        raise UsageError(message)


def convert(name: str, value: Any, annotation: Any) -> Any:
    """A setting's value, in the type of its field."""
    if annotation is Any:
        return _parsed(value)
    kinds = _kinds(annotation)
    if isinstance(value, str):
        parsed = _parsed(value)
        if str not in kinds or type(parsed) in kinds:
            value = [parsed] if list in kinds and str not in kinds and not isinstance(parsed, list | None) else parsed
    elif isinstance(value, list | tuple):
        value = _parsed(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise UsageError(f"`{name}` must be a finite number, got {value}.")
    plain = type(value) in _KINDS or value is None  # anything else, such as an enum, is left to Transformers
    if plain and type(value) not in kinds and not (type(value) is int and float in kinds):
        names = [words for kind, words in _KINDS.items() if kind in kinds and not (kind is int and float in kinds)]
        raise UsageError(f"`{name}` must be {' or '.join(names) or 'set in Python'}, got {value!r}.")
    return value


def _kinds(annotation: Any) -> list[Any]:
    if (origin := get_origin(annotation)) is Literal:
        return list(map(type, get_args(annotation)))
    if origin in (None, list, dict):
        return [origin or annotation]
    return [kind for member in get_args(annotation) for kind in _kinds(member)]


def _parsed(value: Any) -> Any:
    """What a text spells: a truth value, nothing, JSON, a number, or numbers with commas between them."""
    if not isinstance(value, str):
        return list(map(_parsed, value)) if isinstance(value, list | tuple) else value
    for parse in (lambda text: _WORDS[text.lower()], json.loads, float, lambda text: json.loads(f"[{text}]") or text):
        with suppress(KeyError, ValueError):
            return parse(value)
    return value
