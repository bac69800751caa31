"""Sorts a run's settings into config fields and training arguments, and chooses those that were left out."""

import logging
import math
import warnings
from dataclasses import dataclass, fields
from typing import Any

import torch
from transformers import Seq2SeqTrainingArguments, get_scheduler

from .. import UniversalTransformerConfig
from ..configuration_universal_transformer import PARTS, check_count
from ..errors import UsageError, gist
from ..inference.heads import Head
from ..inference.metrics import LOWER_IS_BETTER
from ..inference.settings import convert, split_config
from ..integrations.compat import cpu_capabilities

_ARGUMENTS = {field.name: field.type for field in fields(Seq2SeqTrainingArguments)} | {"fsdp": bool | None}
_REFUSED = {
    "output_dir": "the output folder is given on its own",
    "resume_from_checkpoint": "the same run resumes by itself",
    "save_on_each_node": "a node that cannot see the first one's folder saves in its own by itself",
    "hub_token": "Trainer would save it in every checkpoint. Use HF_TOKEN or 'hf auth login'",
}
_POSITIVE = (
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "num_train_epochs",
    "generation_max_length",
    "generation_num_beams",
)
# What has no meaning for layers that run once.
_OF_A_LOOP = ("halting", "max_extra_steps", "depth_distribution", "backprop_steps", "cache_steps", "num_blocks")

_MANY_ROWS, _WIDE = 10_000, 768
_BFLOAT16_WORK = 2**24  # multiplications in one projection; with fewer, the casts cost more than they save
BATCH_SIZE, EPOCHS, MIN_STEPS, _MAX_STEPS = 32, 20, 1_500, 100_000

logger = logging.getLogger(__name__)


@dataclass
class Arguments(Seq2SeqTrainingArguments):
    """Trainer's arguments, with `optim="muon"` and the warm-up of the ponder weight."""

    ponder_warmup_steps: int = 0

    def __post_init__(self) -> None:
        self.muon: bool = self.optim == "muon"
        self.optim: str = "adamw_torch" if self.muon else self.optim
        self.order_seed = self.seed if self.data_seed is None else self.data_seed
        self.updates = self.max_steps
        super().__post_init__()


def sort_settings(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config fields and the training arguments. A value may be given as text, as it is on a command line."""
    # So that the model computes its own loss, and is saved with it.
    renamed = {"label_smoothing" if name == "label_smoothing_factor" else name: x for name, x in settings.items()}
    config, others = split_config(renamed)
    arguments: dict[str, Any] = {}
    for name, value in others.items():
        if name in _REFUSED:
            raise UsageError(f"`{name}` cannot be set: {_REFUSED[name]}.")
        if name == "max_new_tokens":  # its name in `generate`; Trainer's counts the start token too
            check_count(name, value := convert(name, value, int))
            arguments["generation_max_length"] = value + 1
        elif name in _ARGUMENTS:
            as_it_is = isinstance(value, list) or (value == "none" and "str" in str(_ARGUMENTS[name]))
            arguments[name] = value = value if as_it_is else convert(name, value, _ARGUMENTS[name])
            if value is not None and ((name in _POSITIVE and value <= 0) or (name == "max_steps" and value == 0)):
                raise UsageError(f"`{name}` must be above 0, got {value}.")
        else:
            raise UsageError(f"`{name}` is neither a config field nor a training argument.")
    return config, arguments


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


def trial_config(head: type[Head], settings: dict[str, Any]) -> UniversalTransformerConfig:
    """For asking which settings apply to this head's model. It does not warn of those that do not."""
    encodes, decodes = (name in head.depths() for name in ("num_encoder_steps", "num_decoder_steps"))
    with warnings.catch_warnings(action="ignore"):
        return UniversalTransformerConfig(**settings, is_encoder_decoder=encodes and decodes, is_decoder=not encodes)


def applicable(head: type[Head], settings: dict[str, Any]) -> dict[str, Any]:
    idle = trial_config(head, settings).idle_settings().keys() - PARTS.keys()
    return {name: value for name, value in settings.items() if name not in idle}


def untie(head: type[Head], config: dict[str, Any]) -> dict[str, Any]:
    """The same model with a layer of its own for each step: one long block that runs once."""
    looped = trial_config(head, config)
    steps, *others = {getattr(looped, name) for name in head.depths()}
    if others:
        raise UsageError("With `untied`, `num_encoder_steps` and `num_decoder_steps` must be equal.")
    layers = steps * looped.layers_per_step
    once = {"layers_per_step": layers, "halting": "none", **dict.fromkeys(head.depths(), 1)}
    untied = applicable(head, {name: value for name, value in config.items() if name not in _OF_A_LOOP} | once)
    without = ", ".join(f"`{name}`" for name in config if name in _OF_A_LOOP or name not in untied)
    logger.info(f"Untied: {layers} layers run once in place of the loop{without and f', without {without}'}.")
    return untied


def fine_tuning_rate(width: int) -> float:
    """A model as wide as BERT loses what it knows at the rate that suits a small one."""
    return 3e-4 if width < _WIDE else 7e-5


def bfloat16_pays(device: torch.device, width: int, tokens: float) -> bool:
    """For a batch of so many tokens. Decided by the kind of device, not by a timing, so that two runs round alike."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and cpu_capabilities().get("avx512_bf16", False)
    return native and tokens * width**2 >= _BFLOAT16_WORK


def training_arguments(rows: int, given: dict[str, Any]) -> Arguments:
    """The given arguments, over defaults that suit a small model. The schedule follows the number of rows."""
    batch_size = given.get("per_device_train_batch_size", BATCH_SIZE)
    defaults = {
        "per_device_train_batch_size": batch_size,
        "per_device_eval_batch_size": 2 * batch_size,
        "learning_rate": 2e-3 if rows < _MANY_ROWS else 1e-3,
        "warmup_steps": 0.1,
        "adam_beta2": 0.98,
        "weight_decay": 0.01,
        "eval_strategy": "steps",
        "predict_with_generate": True,
        "save_total_limit": 2,  # the best, and the last to resume from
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
        raise UsageError(f"The training arguments cannot be used: {gist(error)}.") from error
    # Only now is the number of processes known.
    epoch = math.ceil(rows / (args.train_batch_size * args.gradient_accumulation_steps * args.world_size))
    if args.max_steps < 0 and "num_train_epochs" not in given:
        args.max_steps = min(max(EPOCHS * epoch, MIN_STEPS), _MAX_STEPS)
    args.updates = total = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * epoch)
    interval = interval or min(max(total // 10, min(total, 50)), 2_000)
    for name, steps in (("eval_steps", interval), ("save_steps", interval), ("logging_steps", max(total // 100, 1))):
        if name not in given:
            setattr(args, name, steps)
    if given.get("load_best_model_at_end", True) and "no" not in (args.eval_strategy, args.save_strategy):
        args.load_best_model_at_end = True
        if not best:
            args.metric_for_best_model, args.greater_is_better = "merit", True
    return args
