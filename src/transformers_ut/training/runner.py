"""The one way from data to a saved model, for a user's rows and for the paper's tasks alike."""

import logging
import shutil
from pathlib import Path
from typing import Any, Protocol

from huggingface_hub import HfApi
from huggingface_hub.errors import HTTPError
from transformers import PreTrainedModel, Trainer, TrainerState, set_seed
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.trainer import TRAINING_ARGS_NAME

from ..errors import gist
from ..publishing import DRAFT, TOKENS, Files, publish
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
    with checkpoints.claim(output) as writes:
        checkpoint = checkpoints.find(output, job.identity, overwrite)
        set_seed(job.args.seed)
        unset_hf_deepspeed_config()  # or under ZeRO-3 a model would load in shards, and only with all processes
        trainer = job.trainer(job.model(checkpoint), checkpoint)
        trainer.save_on(writes)

        record = {"run": job.identity, "bf16": trainer.args.bf16}
        checkpoints.begin(output, record, checkpoint, writes)
        trainer.fit(checkpoint, output / DRAFT)
        if not writes:
            return None
        (output / DRAFT / TRAINING_ARGS_NAME).unlink()  # a pickle, with this machine's paths
        results, report = job.score(output / DRAFT, trainer.state)

        files = publish(output, report)
        logger.info(f"Saved the model of update {kept_update(trainer.args, trainer.state):,} in {output}.")
        if trainer.args.push_to_hub and trainer.is_world_process_zero():
            _push(trainer, output, files)
        checkpoints.write_record(output, record, finished=True)  # last, so that the same call tries a failed push again
        shutil.rmtree(output / TOKENS, ignore_errors=True)
    return results if trainer.is_world_process_zero() else None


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
