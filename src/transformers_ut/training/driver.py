"""The one way to run Trainer, for `train` and `reproduce` alike: from a model and its rows to a drafted checkpoint."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, ProgressCallback, Seq2SeqTrainer, TrainerCallback
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer import TRAINING_ARGS_NAME

from ..errors import UsageError, gist
from ..publishing import DRAFT, writing
from . import output as folder
from .callbacks import Progress, SaveOnSignal
from .muon import Muon
from .ponder import PonderCallback
from .settings import Arguments

Passes = Callable[[Any], Iterable[Any]]

logger = logging.getLogger(__name__)


class CheckedTrainer(Seq2SeqTrainer):
    """Stops at the first number that is not finite, which the stock one leaves out of its log and trains on."""

    passes: Passes
    score: Callable[[], dict[str, Any]]

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        total = 0
        for part in self.passes(inputs):  # each is divided by the whole batch's number of labels
            total = total + super().compute_loss(model, part, **kwargs)
        return (total, {}) if return_outputs else total

    def check(self, what: str, value: Tensor | float) -> None:
        if not math.isfinite(value):
            raise UsageError(
                f"Training has diverged: after update {self.state.global_step:,}, {what} is {float(value)}. "
                f"No model was saved. Lower `learning_rate`, which is {self.args.learning_rate:g}."
            )

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self.check("the loss", loss := super().training_step(*args, **kwargs))
        return loss

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """With every row: dropping the last batch of a small validation set would leave none."""
        drops, self.args.dataloader_drop_last = self.args.dataloader_drop_last, False
        loader = super().get_eval_dataloader(*args, **kwargs)
        self.args.dataloader_drop_last = drops
        return loader

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, **kwargs)
        self.check("the validation loss", output.metrics["eval_loss"])
        output.metrics.update({f"eval_{name}": value for name, value in self.score().items()})
        return output

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """Our own checkpoints lack only tied weights, which Trainer would report as missing."""

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.check("the weights' norm", torch.nn.utils.get_total_norm(self.model.parameters()))
        checkpoint = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        with writing(checkpoint.parents[1]):
            super()._save_checkpoint(*args, **kwargs)
            self.accelerator.wait_for_everyone()  # each process saves its own random state
            if self.args.should_save:
                folder.write_checksums(checkpoint)
        if self.control.should_training_stop:
            # Trainer would now keep the best checkpoint alone, and a rerun after a kill would train on from there.
            self.args.save_total_limit = None


def fit(
    output: Path,
    run: dict[str, Any],
    checkpoint: Path | None,
    model: PreTrainedModel,
    args: Arguments,
    callbacks: Sequence[TrainerCallback],
    passes: Passes,
    score: Callable[[], dict[str, Any]] = dict,
    kind: type[CheckedTrainer] = CheckedTrainer,
    **parts: Any,
) -> Seq2SeqTrainer:
    """Train in a claimed folder, from the checkpoint if there is one. `parts` are the data for this `kind` of Trainer.

    `passes` turns a batch into the model's arguments, for one pass or several. `score` gives the validation's metrics.
    """
    folder.begin(output, run, checkpoint)
    callbacks = [PonderCallback(args.ponder_warmup_steps), *callbacks]
    use_cache, optimizer = model.config.use_cache, Muon(model, args) if args.muon else None
    try:
        trainer = kind(model, args, callbacks=callbacks, optimizers=(optimizer, None), **parts)
    except Exception as error:  # a missing integration, a refused token or no network, with no base class in common
        raise UsageError(f"Training cannot start: {gist(error)}.") from error
    trainer.passes, trainer.score = passes, score
    for integration in get_reporting_integration_callbacks(args.report_to):
        trainer.add_callback(trainer.pop_callback(integration))  # behind the ponder callback, to see its values
    with closing(Progress()) as progress:
        if trainer.pop_callback(ProgressCallback):
            trainer.add_callback(progress)
        _train(trainer, checkpoint)
    if not trainer.state.global_step:
        raise UsageError("Training made no update, as the rows fill no batch. Leave out `dataloader_drop_last`.")
    # No training step has met the weights of the last update.
    batch = next(iter(trainer.get_eval_dataloader()))
    trainer.model.eval()
    trainer.check("the validation loss", trainer.prediction_step(trainer.model, batch, prediction_loss_only=True)[0])
    model.config.use_cache = use_cache  # Trainer turned it off
    return trainer


def draft(trainer: Seq2SeqTrainer, output: Path) -> Path:
    """Save the trained model where `publish` finds it."""
    trainer.args.push_to_hub = False  # Trainer's last push would send a card of its own
    with writing(output):
        trainer.save_model(str(output / DRAFT))
    (output / DRAFT / TRAINING_ARGS_NAME).unlink(missing_ok=True)  # a pickle, with this machine's paths
    return output / DRAFT


def _train(trainer: CheckedTrainer, checkpoint: Path | None) -> None:
    if checkpoint:
        state = folder.read_state(checkpoint)
        logger.info(f"Resuming from step {state.global_step:,} of {state.max_steps:,}.")
        if state.stateful_callbacks["TrainerControl"]["args"]["should_training_stop"]:  # Trainer would go on
            trainer.state = state
            best = trainer.args.load_best_model_at_end and state.best_model_checkpoint
            trainer.model.load_state_dict(type(trainer.model).from_pretrained(best or checkpoint).state_dict())
            return
    with SaveOnSignal(trainer.args) as saver:
        trainer.add_callback(saver)
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
