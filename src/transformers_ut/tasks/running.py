"""Goes through the runs of a task, and trains and tests those that are not done."""

import logging
import os
from collections.abc import Iterable
from dataclasses import asdict
from operator import itemgetter
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import set_seed

from .. import UniversalTransformerConfig
from ..card import CARD
from ..errors import UsageError
from ..publishing import DRAFT, card_files, publish, writing
from ..training import output as folder
from ..training.callbacks import KeepBest
from ..training.driver import draft, fit
from ..training.settings import Arguments, training_arguments
from . import record
from .presets import TASKS, Run, plan
from .task import Result, Task
from .validation import Validation, outcome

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
        raise UsageError("Nothing to run: `parts`, `models` or `seeds` is empty.")
    kind, output = TASKS[runs[0].task], Path(output).expanduser()
    if kind.needs_data != (data is not None):
        need = "needs its files: set `data`" if kind.needs_data else "generates its data: leave out `data`"
        raise UsageError(f"The task {task} {need}.")
    source = None if data is None else os.path.expanduser(data)

    results, code = (
        [],
        {"preset": Path(preset).stem, **record.software()},
    )  # Before training, which may outlast a commit.
    for run in runs:
        place, work = output / run.folder, kind(run.part, source, **run.options)
        about = {"command": record.command(run, os.fspath(preset), source, settings), **code}
        result = _result(work, run, place, about, validation_only, overwrite)
        results += [result] if result else []
    tested = [result for result in record.results_in(output) if result["task"] == runs[0].task and "test" in result]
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
    main = args.process_index == 0
    with folder.claim(place):
        if (result := record.earlier_result(place, wanted, overwrite)) is None:
            checkpoint = folder.find_checkpoint(place, record.identity(wanted), overwrite)
            set_seed(run.seed)
            task.initialise(model := task.head.kind(config))
            logger.info(f"{run.folder}: {model.num_parameters():,} parameters, {args.max_steps:,} updates.")
            parts = {
                "train_dataset": task.ordered(args.train_batch_size, _rows(args), run.seed),
                "eval_dataset": task.validation,
                "data_collator": task.collate,
                "processing_class": task.tokenizer,
                "passes": lambda batch: [task.embed(model, batch)],
                "score": lambda: {"score": task.validate(model.eval())},
            }
            callbacks = [KeepBest(itemgetter("score")), Validation(task.perfect)]
            trainer = fit(place, record.identity(wanted), checkpoint, model, args, callbacks, **parts)
            result = {**wanted, **about, **record.hardware(args.device), "parameters": model.num_parameters()}
            result |= outcome(trainer.state)
            task.finish(model)
            draft(trainer, place)
            if main:
                record.write_result(place, result)
                publish(place, [record.RESULT])
                folder.write_record(place, record.identity(wanted), finished=True)
        if main and not validation_only and ("test" not in result or result["options"] != wanted["options"]):
            result |= {"options": wanted["options"], "command": about["command"]}
            _test(task, place, result, args.device)
    PartialState().wait_for_everyone()
    return result if main else None


def _arguments(task: Task, run: Run, place: Path) -> Arguments:
    defaults: dict[str, Any] = dict(predict_with_generate=False, prediction_loss_only=True, remove_unused_columns=False)
    if task.orders_rows:
        defaults["train_sampling_strategy"] = "sequential"
    given = {"output_dir": str(place / folder.CHECKPOINTS), "seed": run.seed, "load_best_model_at_end": True}
    args = training_arguments(1, defaults | run.arguments | given)
    args.metric_for_best_model, args.greater_is_better, args.ponder_warmup_steps = (
        "score",
        True,
        run.ponder_warmup_steps,
    )
    return args


def _rows(args: Arguments) -> int:
    return args.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size


def _test(task: Task, place: Path, result: Result, device: Any) -> None:
    """Tests the model as it was saved, which is the one that the card describes."""
    model = task.head.kind.from_pretrained(place).to(device)
    result["test"], result["tested_on"] = task.test(model), record.hardware(device)  # Speeds depend on it.
    pictures = task.draw_model(model, result)
    card = record.model_card(task, result, place.name, list(pictures))
    record.write_result(place, result)
    with writing(place):
        (place / DRAFT / CARD).write_text(card, encoding="utf-8")
        for name, picture in pictures.items():
            picture.save(place / DRAFT / name)
    publish(place, [record.RESULT, *card_files(place)], new_model=False)
