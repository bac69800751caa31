"""Trains and tests the runs of a task, and resumes them where they stopped."""

import logging
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import ProgressCallback, Trainer, set_seed
from transformers.trainer import TRAINING_ARGS_NAME

from .. import UniversalTransformerConfig
from ..training import PonderCallback
from ..training import output as folder
from ..training.callbacks import Progress
from ..training.settings import training_arguments
from ..training.trainer import fit
from .card import model_card
from .muon import MUON, Muon
from .presets import TASKS, Run, plan
from .record import best_seeds, command, earlier_result, hardware, identity, results_in, software, write_result
from .task import Result, Task
from .validation import CHOICE, Validation

_CARD = "README.md"

logger = logging.getLogger(__name__)


def reproduce(
    task: str,
    output: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    preset: str | os.PathLike[str] = "cpu",
    parts: Iterable[str] | None = None,
    models: Iterable[str] | None = None,
    seeds: Iterable[int] | None = None,
    validation_only: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Run one of the paper's experiments. The same call resumes it, and skips the runs that have finished.

    Args:
        task: Its name, such as "copy" or "babi".
        output: The folder for the runs. Each leaves a model, its card and `result.json` in a folder of its own.
        data: The publisher's archive or its folder, or a data set's name on the Hub. Generated tasks need none.
        preset: "cpu", "paper", or a YAML file like theirs.
        parts, models, seeds: Which to run, by default the preset's. Any of the task's parts and any seed may be given.
        validation_only: Leaves the test data alone, for trying settings. A later call without it only tests.
        overwrite: Whether to replace runs that had other settings.
        settings: The task's own settings, config fields and training arguments, for every run.

    Returns:
        Each run's result. Among several processes, all but the main one get none.
    """
    runs = plan(task, os.fspath(preset), parts, models, seeds, settings)
    if not runs:
        raise ValueError("Nothing to run: `parts`, `models` or `seeds` is empty.")
    kind, output = TASKS[runs[0].task], Path(output).expanduser()
    if kind.needs_data != (data is not None):
        need = "needs its files: set `data`" if kind.needs_data else "generates its data: leave out `data`"
        raise ValueError(f"The task {task} {need}.")
    source = None if data is None else os.path.expanduser(data)

    results, code = [], {"preset": Path(preset).stem, **software()}  # Before training, which may outlast a commit.
    for run in runs:
        place, work = output / run.folder, kind(run.part, source, **run.options)
        about = {"command": command(run, os.fspath(preset), source, settings), **code}
        result = _result(work, run, place, about, validation_only, overwrite)
        results += [result] if result else []
    tested = best_seeds(result for result in results_in(output) if result["task"] == runs[0].task and "test" in result)
    if results and tested:
        for name, picture in kind.draw_results(tested).items():
            picture.save(output / name)
    return results


def _result(
    task: Task, run: Run, place: Path, about: dict[str, Any], validation_only: bool, overwrite: bool
) -> Result | None:
    args = _arguments(task, run, place)
    config = UniversalTransformerConfig(**run.config, **task.load(_rows(args), run.seed))
    wanted = folder.describe(**asdict(run), processes=args.world_size, data=task.fingerprint())
    result = earlier_result(place, wanted, overwrite)
    main = args.process_index == 0

    if result is None:
        checkpoint = folder.find_checkpoint(place, identity(wanted), overwrite)
        folder.begin(place, identity(wanted), checkpoint)
        result = {**wanted, **about, **hardware(args.device), **_train(task, run, config, args, checkpoint, place)}
        if main:
            write_result(place / folder.DRAFT, result)
            (place / _CARD).unlink(missing_ok=True)  # of a model that this one replaces
            folder.publish(place)
            folder.finish(place, identity(wanted))
    if main and not validation_only and ("test" not in result or result["options"] != wanted["options"]):
        result |= {"options": wanted["options"], "command": about["command"]}
        _test(task, place, result, args.device)
    PartialState().wait_for_everyone()
    return result if main else None


def _arguments(task: Task, run: Run, place: Path) -> Any:
    defaults: dict[str, Any] = dict(predict_with_generate=False, prediction_loss_only=True, remove_unused_columns=False)
    if task.orders_rows:
        defaults["train_sampling_strategy"] = "sequential"
    given = {"output_dir": str(place / folder.CHECKPOINTS), "seed": run.seed, "load_best_model_at_end": True}
    known = {name: value for name, value in run.arguments.items() if (name, value) != ("optim", MUON)}
    args = training_arguments(1, False, defaults | known | given)
    args.metric_for_best_model, args.greater_is_better = CHOICE, True
    return args


def _rows(args: Any) -> int:
    return args.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size


def _train(
    task: Task, run: Run, config: UniversalTransformerConfig, args: Any, checkpoint: Path | None, place: Path
) -> dict[str, Any]:
    set_seed(run.seed)
    model = task.head(config)
    task.initialise(model)
    task.attach(model)
    logger.info(f"{run.folder}: {model.num_parameters():,} parameters, {args.max_steps:,} updates.")
    validation = Validation(task)
    callbacks = [PonderCallback(run.ponder_warmup_steps), validation]
    rows = task.ordered(args.train_batch_size, _rows(args), run.seed)
    optimizers = (Muon(model, args) if run.arguments.get("optim") == MUON else None, None)
    trainer = Trainer(
        model, args, task.collate, rows, task.validation, task.tokenizer, callbacks=callbacks, optimizers=optimizers
    )
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(Progress)
    fit(trainer, checkpoint)

    model.config.use_cache = True  # Trainer turned it off.
    trainer.save_model(str(place / folder.DRAFT))
    (place / folder.DRAFT / TRAINING_ARGS_NAME).unlink(missing_ok=True)  # a pickle, with this machine's paths
    return {"parameters": model.num_parameters(), **validation.outcome(trainer.state)}


def _test(task: Task, place: Path, result: Result, device: Any) -> None:
    """Tests the model as it was saved, which is the one that the card describes."""
    model = task.head.from_pretrained(place).to(device)
    task.attach(model)
    result["test"], result["tested_on"] = task.test(model), hardware(device)  # Speeds depend on it.
    for name, picture in task.draw_model(model, result).items():
        picture.save(place / name)
    (place / _CARD).write_text(model_card(task, result, place.name), encoding="utf-8")
    write_result(place, result)
