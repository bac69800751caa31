"""Sorts a run's settings into config fields and training arguments, and chooses those that were left out."""

import json
import logging
import math
from contextlib import suppress
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any, Literal, get_args, get_origin

import torch
from transformers import PreTrainedConfig, Seq2SeqTrainingArguments, get_scheduler

from .. import UniversalTransformerConfig
from ..configuration_universal_transformer import PARTS, check_count
from ..errors import gist
from .metrics import LOWER_IS_BETTER

_CONFIG = {field.name: field.type for field in fields(UniversalTransformerConfig)}
_CONFIG = {name: _CONFIG[name] for name in _CONFIG.keys() - {field.name for field in fields(PreTrainedConfig)}}
_ARGUMENTS = {field.name: field.type for field in fields(Seq2SeqTrainingArguments)}
_REFUSED = {
    "output_dir": "the output folder is given on its own",
    "resume_from_checkpoint": "the same run resumes by itself",
    "hub_token": "Trainer would save it in every checkpoint. Use HF_TOKEN or 'hf auth login'",
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), "the tokenizer decides it"),
    **dict.fromkeys(("is_encoder_decoder", "is_decoder", "format_version"), "the kind of model is fixed"),
}
_POSITIVE = (
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "num_train_epochs",
    "generation_max_length",
    "generation_num_beams",
)
_KINDS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    dict: "a JSON object",
    list: "a list",
    str: "text",
}

_WORDS = {"true": True, "yes": True, "false": False, "no": False, "null": None, "none": None}
# What has no meaning for layers that run once.
_OF_A_LOOP = ("halting", "ponder_", "max_extra_steps", "depth_distribution", "backprop_steps", "cache_steps")

_MANY_ROWS, _WIDE = 10_000, 768
_EPOCHS, _MIN_STEPS, _MAX_STEPS = 20, 1_500, 100_000

logger = logging.getLogger(__name__)


@dataclass
class Arguments(Seq2SeqTrainingArguments):
    """Trainer's arguments, with `optim="muon"` and the warm-up of the ponder weight."""

    ponder_warmup_steps: int = 0

    def __post_init__(self) -> None:
        self.muon: bool = self.optim == "muon"
        self.optim: str = "adamw_torch" if self.muon else self.optim
        super().__post_init__()


def part_settings() -> dict[str, Any]:
    """The settings of all registered parts, each with the type of its default."""
    defaults = {
        name: value for parts in PARTS.values() for part in parts.values() for name, value in part.settings.items()
    }
    return {name: {type(None): Any, tuple: list}.get(type(value), type(value)) for name, value in defaults.items()}


def sort_settings(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config fields and the training arguments. A value may be given as text, as it is on a command line."""
    config: dict[str, Any] = {}
    arguments: dict[str, Any] = {}
    known = part_settings() | _CONFIG
    for name, value in settings.items():
        if name == "label_smoothing_factor":  # so that the model computes its own loss, and is saved with it
            name = "label_smoothing"
        if name in _REFUSED:
            raise ValueError(f"`{name}` cannot be set: {_REFUSED[name]}.")
        if name in known:
            config[name] = convert(name, value, known[name])
        elif name == "max_new_tokens":  # its name in `generate`; Trainer's counts the start token too
            check_count(name, value := convert(name, value, int))
            arguments["generation_max_length"] = value + 1
        elif name in _ARGUMENTS:
            arguments[name] = value = convert(name, value, _ARGUMENTS[name])
            if value is not None and ((name in _POSITIVE and value <= 0) or (name == "max_steps" and value == 0)):
                raise ValueError(f"`{name}` must be above 0, got {value}.")
        else:
            near = get_close_matches(name, (known | _ARGUMENTS).keys() - _REFUSED, 1, 0.5)
            near = ["per_device_train_batch_size"] if name == "batch_size" else near
            hint = f" Did you mean `{near[0]}`?" if near else ""
            raise ValueError(f"`{name}` is neither a config field nor a training argument.{hint}")
    return config, arguments


def check_parts(config: UniversalTransformerConfig, given: dict[str, Any]) -> None:
    """Refuses the setting of a part that was not chosen."""
    for name in given.keys() - _CONFIG.keys() - config.part_settings().keys():
        field, choice = next((f, c) for f in PARTS for c, part in PARTS[f].items() if name in part.settings)
        raise ValueError(f"`{name}` applies only if `{field}` is {choice!r}.")


def convert(name: str, value: Any, annotation: Any) -> Any:
    """A setting's value, in the type of its field."""
    if annotation is Any:
        return _parsed(value)
    kinds = _kinds(annotation)
    if isinstance(value, str):
        parsed = _parsed(value)
        # Trainer's arguments take the word "none" as it is.
        if str not in kinds or (type(parsed) in kinds and not (name in _ARGUMENTS and value == "none")):
            value = [parsed] if list in kinds and str not in kinds and not isinstance(parsed, list | None) else parsed
    elif isinstance(value, list | tuple) and name not in _ARGUMENTS:
        value = _parsed(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"`{name}` must be a finite number, got {value}.")
    plain = type(value) in _KINDS or value is None  # anything else, such as an enum, is left to Transformers
    if plain and type(value) not in kinds and not (type(value) is int and float in kinds):
        names = [words for kind, words in _KINDS.items() if kind in kinds and not (kind is int and float in kinds)]
        raise ValueError(f"`{name}` must be {' or '.join(names) or 'set in Python'}, got {value!r}.")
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


def default_config(rows: int, given: dict[str, Any], untied: bool) -> dict[str, Any]:
    """A model small enough to train on a CPU, or a wider one if there is data for it."""
    width = given.get("hidden_size", 128 if rows < _MANY_ROWS else 256)
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4}
    caps = {"num_encoder_steps": 4, "num_decoder_steps": 4}
    halting: dict[str, Any] = {}
    if given.get("halting", "act") == "act" and not untied:
        halting["ponder_weight"] = 0.01  # At the config's 0.001, a short run ends before tokens have learnt to halt.
        if not given.keys() & {*caps, "max_extra_steps", "depth_distribution"}:
            halting["halting_bias"] = -1.0  # They start at this cap, and not beyond it.
    return shape | caps | halting | given


def early_exit(given: dict[str, Any]) -> dict[str, Any]:
    """The confidence rule's settings for a pretrained block, whose late steps know the most and so count the most."""
    recipe = {"halting_in_training": True, "halting_patience": 1, "step_loss_exponent": 2.0} | given
    return {"halting_dropout": 0.25 * recipe["halting_in_training"]} | recipe


def untie(config: dict[str, Any], depths: list[str]) -> dict[str, Any]:
    """The same model with a layer of its own for each step: one long block that runs once."""
    looped = UniversalTransformerConfig(**config)
    steps, *others = {getattr(looped, name) for name in depths}
    if others:
        raise ValueError("With `untied`, `num_encoder_steps` and `num_decoder_steps` must be equal.")
    dropped = [name for name in config if name.startswith(_OF_A_LOOP) or name in looped.part("halting").settings]
    layers, without = steps * looped.layers_per_step, ", ".join(f"`{name}`" for name in dropped)
    logger.info(f"Untied: {layers} layers run once in place of the loop{without and f', without {without}'}.")
    once = {"layers_per_step": layers, "num_encoder_steps": 1, "num_decoder_steps": 1, "halting": "none"}
    return {name: value for name, value in config.items() if name not in dropped} | once


def fine_tuning_rate(width: int) -> float:
    """A model as wide as BERT loses what it knows at the rate that suits a small one."""
    return 3e-4 if width < _WIDE else 7e-5


def training_arguments(rows: int, given: dict[str, Any]) -> Arguments:
    """The given arguments, over defaults that suit a small model. The schedule follows the number of rows."""
    batch_size = given.get("per_device_train_batch_size", 32)
    defaults = {
        "per_device_train_batch_size": batch_size,
        "per_device_eval_batch_size": 2 * batch_size,
        "learning_rate": 2e-3 if rows < _MANY_ROWS else 1e-3,
        "warmup_steps": 0.1,
        "adam_beta2": 0.98,
        "weight_decay": 0.01,
        "eval_strategy": "steps",
        "predict_with_generate": True,
        "save_total_limit": 1,
        "hub_strategy": "end",
        "use_cpu": not torch.accelerator.is_available(),  # without it, launched CPU processes each train alone
    }
    if best := given.get("metric_for_best_model"):
        defaults["greater_is_better"] = best.removeprefix("eval_") not in LOWER_IS_BETTER
    # Saving follows validating, and to keep the best model Trainer needs the two in step.
    interval = given.get("eval_steps") or (given.get("load_best_model_at_end") and given.get("save_steps"))
    try:
        args = Arguments(**defaults | dict.fromkeys(("eval_steps", "save_steps"), interval or 1) | given)
        # Trainer would refuse these only when the data is ready.
        adam = (args.learning_rate, (args.adam_beta1, args.adam_beta2), args.adam_epsilon, args.weight_decay)
        get_scheduler(
            args.lr_scheduler_type, torch.optim.AdamW([torch.zeros(1)], *adam), 1, 2, args.lr_scheduler_kwargs
        )
    except (ValueError, TypeError) as error:
        raise ValueError(f"The training arguments cannot be used: {gist(error)}.") from error
    # Only now is the number of processes known.
    epoch = math.ceil(rows / (args.train_batch_size * args.gradient_accumulation_steps * args.world_size))
    if args.max_steps < 0 and "num_train_epochs" not in given:
        args.max_steps = min(max(_EPOCHS * epoch, _MIN_STEPS), _MAX_STEPS)
    total = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * epoch)
    interval = interval or min(max(total // 10, min(total, 50)), 2_000)
    for name, steps in (("eval_steps", interval), ("save_steps", interval), ("logging_steps", max(total // 100, 1))):
        if name not in given:
            setattr(args, name, steps)
    return args
