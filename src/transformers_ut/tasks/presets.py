"""Turns a task's name, a preset and the user's settings into the runs to make."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import yaml

from ..errors import UsageError
from ..inference.settings import check_parts, convert
from ..training.settings import sort_settings, trial_config
from .agreement import Agreement
from .algorithmic import Algorithmic
from .babi import Babi
from .execution import Execution
from .lambada import Lambada
from .links import Links
from .neural_gpu import NeuralGpu
from .parity import Parity
from .task import Task
from .translation import Translation

TASKS: dict[str, type[Task]] = {
    "algorithmic": Algorithmic,
    "neural-gpu": NeuralGpu,
    "parity": Parity,
    "links": Links,
    "babi": Babi,
    "agreement": Agreement,
    "lambada": Lambada,
    "translation": Translation,
    "learning-to-execute": Execution,
}
_FOLDER = Path(__file__).with_name("configs")
_FIXED = {"push_to_hub", "eval_strategy", "save_strategy", "load_best_model_at_end", "metric_for_best_model"}
_SECTIONS = {"settings": dict, "parts": dict, "models": dict, "seeds": list}


@dataclass(frozen=True)
class Run:
    """One model, trained with one seed on one part of a task."""

    task: str
    part: str
    model: str
    seed: int
    options: dict[str, Any]
    config: dict[str, Any]
    arguments: dict[str, Any]
    ponder_warmup_steps: int

    @property
    def folder(self) -> Path:
        return Path(*([] if self.part == self.task else [self.part]), f"{self.model}-seed{self.seed}")


def plan(
    task: str,
    preset: str,
    parts: Iterable[str] | None,
    models: Iterable[str] | None,
    seeds: Iterable[int] | None,
    given: dict[str, Any],
) -> list[Run]:
    """Later settings win: the preset's, the part's, the model's, the user's. All are checked before any run starts."""
    if task in Algorithmic.parts:
        task, parts = "algorithmic", parts or [task]
    if task not in TASKS:
        raise UsageError(f"There is no task {task!r}. Choose from {', '.join([*Algorithmic.parts, *TASKS])}.")
    if "seed" in given:
        raise UsageError("A task can run with several seeds. Set `seeds`.")
    found = _read(task, preset)
    each_part = {name: own or {} for name, own in (found.get("parts") or {task: None}).items()}
    each_model = {name: own or {} for name, own in found["models"].items()}
    _chosen("part", each_part, TASKS[task].parts)
    runs = [
        _run(task, part, model, seed, found["settings"] | each_part.get(part, {}) | each_model[model] | given)
        for seed in dict.fromkeys(found.get("seeds", [0]) if seeds is None else seeds)
        for part in _chosen("part", each_part if parts is None else parts, TASKS[task].parts)
        for model in _chosen("model", models, each_model)
    ]
    if not runs:
        raise UsageError("Nothing to run: `parts`, `models` or `seeds` is empty.")
    # A setting may apply to some of the models only.
    configs = [trial_config(TASKS[task].head, run.config) for run in runs]
    check_parts(configs[0], {name: given[name] for name in given if all(c.without_effect([name]) for c in configs)})
    return runs


def _read(task: str, preset: str) -> dict[str, Any]:
    built_in = {path.stem.removeprefix(f"{task}-"): path for path in sorted(_FOLDER.glob(f"{task}-*.yaml"))}
    path = built_in.get(preset, Path(preset).expanduser())
    if not path.is_file():
        raise UsageError(f"{task} has no preset {preset!r}. Choose from {', '.join(built_in)}, or give a YAML file.")
    try:
        found = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {error}") from error
    if not (
        isinstance(found, dict)
        and all(isinstance(value, _SECTIONS.get(name, ())) for name, value in found.items())
        and found.get("models")
        and all(isinstance(each, dict | None) for name in ("models", "parts") for each in found.get(name, {}).values())
    ):
        raise UsageError(f"{path} must map 'models', and may map 'parts', to their settings; and list 'seeds'.")
    return {"settings": {}, **found}


def _chosen(kind: str, names: Iterable[str] | None, known: Iterable[str]) -> list[str]:
    names = [names] if isinstance(names, str) else list(dict.fromkeys(known if names is None else names))
    for name in names:
        if name not in known:
            raise UsageError(f"There is no {kind} {name!r}. Choose from {', '.join(map(str, known))}.")
    return names


def _run(task: str, part: str, model: str, seed: int, settings: dict[str, Any]) -> Run:
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise UsageError(f"`seeds` must be integers from 0 to 2**32 - 1, got {seed!r}.")
    options = {}
    for field in fields(TASKS[task])[len(fields(Task)) :]:
        value = options[field.name] = convert(field.name, settings.pop(field.name, field.default), field.type)
        if field.type is int and value < 1:
            raise UsageError(f"`{field.name}` must be at least 1, got {value}.")
        if field.type is float and not 0 <= value <= 1:  # Each is a share.
            raise UsageError(f"`{field.name}` must be from 0 to 1, got {value}.")
    warmup = convert("ponder_warmup_steps", settings.pop("ponder_warmup_steps", 0), int)
    if warmup < 0:
        raise UsageError(f"`ponder_warmup_steps` must be at least 0, got {warmup}.")
    config, arguments = sort_settings(settings)
    if fixed := arguments.keys() & _FIXED:
        raise UsageError(
            f"`{fixed.pop()}` cannot be set for a task, whose runs are chosen on validation data and stay local."
        )
    if "vocab_size" in config:
        raise UsageError("`vocab_size` cannot be set: this task's data decides it.")
    if arguments.get("max_steps", 0) < 1:
        raise UsageError("A task's budget is a number of updates. Set `max_steps`.")
    return Run(task, part, str(model), seed, options, config, arguments, warmup)
