"""Goes through the runs of a task, and trains and tests those that are not done."""

import json
import logging
import os
from collections.abc import Iterable
from dataclasses import asdict
from operator import itemgetter
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, TrainerState
from transformers.utils import CONFIG_NAME

from .. import UniversalTransformerConfig, publishing
from ..card import CARD, RESULT, task_card
from ..errors import UsageError
from ..publishing import CHECKPOINTS, Files, publish
from ..training import checkpoints, runner
from ..training.callbacks import KeepBest
from ..training.settings import applicable, training_arguments, trial_config
from ..training.trainer import CheckedTrainer
from . import record
from .presets import TASKS, Run, plan
from .rows import OnDemand, batched
from .task import Result, Task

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
    kind, output = TASKS[runs[0].task], Path(output).expanduser()
    if kind.needs_data != (data is not None):
        need = "needs its files: set `data`" if kind.needs_data else "generates its data: leave out `data`"
        raise UsageError(f"The task {task} {need}.")
    source = None if data is None else os.path.expanduser(data)

    results: list[Result] = []
    code = {"preset": Path(preset).stem, **record.software()}  # training may outlast a commit
    for run in runs:
        about = {"command": record.command(run, os.fspath(preset), source, settings), **code}
        job = TaskJob(kind(run.part, source or "", **run.options), run, output / run.folder, about, not validation_only)
        results += filter(None, [job.result(overwrite)])
    tested = [result for result in record.results_in(output) if result["task"] == runs[0].task and "test" in result]
    if results and tested:
        with publishing.claim(output, wait=True):  # other seeds may be running into the same folder
            publish(output, kind.draw_results(tested), new_model=False)
    return results


class TaskJob:
    """One run of a task, for the runner."""

    def __init__(self, task: Task, run: Run, place: Path, about: dict[str, Any], tests: bool) -> None:
        self.task, self.run, self.place, self.about, self.tests = task, run, place, about, tests
        defaults = dict(predict_with_generate=False, prediction_loss_only=True, remove_unused_columns=False)
        fixed = {"output_dir": str(place / CHECKPOINTS), "seed": run.seed, "load_best_model_at_end": True}
        fixed["ponder_warmup_steps"] = run.ponder_warmup_steps
        self.args = args = training_arguments(1, defaults | run.arguments | fixed)
        self.rows = args.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        self.config = UniversalTransformerConfig(**applicable(task.head, run.config), **task.load(self.rows, run.seed))
        self.wanted = checkpoints.describe(**asdict(run), processes=args.world_size, data=task.fingerprint())
        self.identity = record.identity(self.wanted)

    def result(self, overwrite: bool) -> Result | None:
        """A run that has finished is not trained again, and is tested only if that has changed."""
        with checkpoints.claim(self.place):
            if result := record.earlier_result(self.place, self.wanted, overwrite):
                if self.args.process_index:
                    return None
                if self.tests and ("test" not in result or result["options"] != self.wanted["options"]):
                    result |= {"options": self.wanted["options"], "command": self.about["command"]}
                    publish(self.place, self._report(self.place, result), new_model=False)
                return result
        return runner.run(self, self.place, overwrite)

    def model(self, checkpoint: Path | None) -> PreTrainedModel:
        self.task.initialise(model := self.task.head.kind(self.config))
        self.about |= {**record.hardware(self.args.device), "parameters": model.num_parameters()}
        logger.info(f"{self.run.folder}: {model.num_parameters():,} parameters, {self.args.max_steps:,} updates.")
        for message in trial_config(self.task.head, self.run.config).without_effect(self.run.config):
            logger.info(message)
        return model

    def trainer(self, model: PreTrainedModel, checkpoint: Path | None) -> CheckedTrainer:
        task, rows = self.task, self.task.training
        if lengths := task.lengths():
            rows = batched(rows, lengths, self.args.train_batch_size, self.rows, self.run.seed)
        if isinstance(rows, OnDemand) and "train_sampling_strategy" not in self.run.arguments:
            self.args.train_sampling_strategy = "sequential"  # they come in an order of their own
        return CheckedTrainer(
            model,
            self.args,
            [KeepBest(itemgetter("score"), task.perfect), record.Clock()],
            passes=lambda batch: [task.embed(model, batch)],
            score=lambda: {"score": task.validate(model.eval())},
            train_dataset=rows,
            eval_dataset=task.validation,
            data_collator=task.collate,
            processing_class=task.tokenizer,
        )

    def score(self, saved: Path, state: TrainerState) -> tuple[Result, Files]:
        if changes := self.task.saved_settings():
            publishing.write_json(saved / CONFIG_NAME, publishing.read_json(saved / CONFIG_NAME) | changes)
        result = {**self.wanted, **self.about, **record.outcome(state)}
        return result, self._report(saved, result)

    def _report(self, saved: Path, result: Result) -> Files:
        """Adds the test to the result, unless the test data is to be left alone."""
        files: Files = {}
        if self.tests:
            model = self.task.head.kind.from_pretrained(saved).to(self.args.device)
            result["test"], result["tested_on"] = self.task.test(model), record.hardware(model.device)
            files = self.task.draw_model(model, result)
            files = files | {CARD: task_card(self.task, result, self.place.name, list(files))}
        return files | {RESULT: json.dumps(result, indent=1) + "\n"}
