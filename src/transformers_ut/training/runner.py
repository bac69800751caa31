"""The one way from data to a saved model, for a user's rows and for the paper's tasks alike."""

import logging
from pathlib import Path
from typing import Any, Protocol

from huggingface_hub import HfApi
from huggingface_hub.errors import HTTPError
from transformers import PreTrainedModel, Trainer, TrainerState, set_seed
from transformers.trainer import TRAINING_ARGS_NAME

from ..errors import gist
from ..publishing import DRAFT, Files, publish, writing
from . import checkpoints
from .settings import Arguments
from .trainer import CheckedTrainer

logger = logging.getLogger(__name__)


class Job(Protocol):
    """What is to be learnt, with its data read and its settings checked."""

    args: Arguments
    identity: dict[str, Any]  # all that decides the weights, by which a stopped run is known again

    def model(self, checkpoint: Path | None) -> PreTrainedModel:
        """The model to train. Trainer gives it the weights of a `checkpoint`."""

    def trainer(self, model: PreTrainedModel, checkpoint: Path | None) -> CheckedTrainer:
        """With the batches to learn from and the score to validate by."""

    def score(self, saved: Path, state: TrainerState) -> tuple[dict[str, Any], Files]:
        """The results of the model as it was saved, and the files that report them."""


def run(job: Job, output: Path, overwrite: bool) -> dict[str, Any] | None:
    """Start the job or resume it. Among several processes, only the main one gets the results."""
    with checkpoints.claim(output):
        checkpoint = checkpoints.find(output, job.identity, overwrite)
        set_seed(job.args.seed)
        trainer = job.trainer(job.model(checkpoint), checkpoint)

        record = {"run": job.identity, "bf16": trainer.args.bf16}
        checkpoints.begin(output, record, checkpoint)
        trainer.fit(checkpoint)

        push, trainer.args.push_to_hub = trainer.args.push_to_hub, False  # Trainer's push has a card of its own
        with writing(output):
            trainer.save_model(str(output / DRAFT))
        if not trainer.is_world_process_zero():
            return None
        (output / DRAFT / TRAINING_ARGS_NAME).unlink()  # a pickle, with this machine's paths
        results, report = job.score(output / DRAFT, trainer.state)

        files = publish(output, report)
        logger.info(f"Saved the model of update {kept_update(trainer.args, trainer.state):,} in {output}.")
        if push:
            _push(trainer, output, files)
        checkpoints.write_record(output, record, finished=True)  # last, so that the same call tries a failed push again
    return results


def kept_update(args: Arguments, state: TrainerState) -> int:
    return (args.load_best_model_at_end and state.best_global_step) or state.global_step


def _push(trainer: Trainer, output: Path, files: list[str]) -> None:
    """Upload the model's own files, and nothing else that the folder may hold."""
    try:
        commit = HfApi().upload_folder(
            repo_id=trainer.hub_model_id, folder_path=output, allow_patterns=files, revision=trainer.args.hub_revision
        )
    except (HTTPError, OSError, ValueError) as error:
        raise OSError(f"The model is in {output}, but its upload failed: {gist(error)}. Run again to retry.") from error
    logger.info(f"Pushed it to {commit.repo_url}.")
