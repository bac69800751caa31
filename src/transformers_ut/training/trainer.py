"""The stock Trainer, with the checks and callbacks that every run gets."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HTTPError
from torch import Tensor
from transformers import PreTrainedModel, ProgressCallback, Seq2SeqTrainer, TrainerCallback
from transformers.integrations import get_reporting_integration_callbacks

from ..errors import UsageError, gist
from ..publishing import writing
from . import checkpoints
from .callbacks import Progress, SaveOnSignal
from .muon import Muon
from .ponder import PonderCallback
from .settings import Arguments

logger = logging.getLogger(__name__)


class CheckedTrainer(Seq2SeqTrainer):
    """Stops at the first number that is not finite, which the stock one leaves out of its log and trains on.

    `passes` turns a batch into the model's arguments, for one pass or several. `score` gives a validation's metrics.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        args: Arguments,
        callbacks: Sequence[TrainerCallback],
        passes: Callable[[Any], Iterable[Any]],
        score: Callable[[], dict[str, Any]],
        **data: Any,
    ) -> None:
        self.passes, self.score, self.use_cache = passes, score, model.config.use_cache
        callbacks = [PonderCallback(args.ponder_warmup_steps), *callbacks]
        optimizer = Muon(model, args) if args.muon else None
        try:
            super().__init__(model, args, callbacks=callbacks, optimizers=(optimizer, None), **data)
        except (ValueError, ImportError, RuntimeError, OSError, HTTPError) as error:  # of its integrations and the Hub
            raise UsageError(f"Training cannot start: {gist(error)}.") from error
        for integration in get_reporting_integration_callbacks(args.report_to):
            self.add_callback(self.pop_callback(integration))  # behind the ponder callback, to see its values

    def fit(self, checkpoint: Path | None) -> None:
        """Train, from the checkpoint if there is one, and end with the model that is to be saved."""
        if state := checkpoint and checkpoints.read_state(checkpoint):
            logger.info(f"Resuming from step {state.global_step:,} of {state.max_steps:,}.")
        if state and state.stateful_callbacks["TrainerControl"]["args"]["should_training_stop"]:  # `train` would go on
            self.state, best = state, self.args.load_best_model_at_end and state.best_model_checkpoint
            self.model.load_state_dict(type(self.model).from_pretrained(best or checkpoint).state_dict())
        else:
            with closing(Progress()) as progress, SaveOnSignal(self.args) as saver:
                if self.pop_callback(ProgressCallback):
                    self.add_callback(progress)
                self.add_callback(saver)
                self.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        if not self.state.global_step:
            raise UsageError("Training made no update, as the rows fill no batch. Leave out `dataloader_drop_last`.")
        # No training step has met the weights of the last update.
        batch = next(iter(self.get_eval_dataloader()))
        self.check("the validation loss", self.prediction_step(self.model.eval(), batch, prediction_loss_only=True)[0])
        self.model.config.use_cache = self.use_cache  # Trainer turned it off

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
                checkpoints.write_checksums(checkpoint)
        if self.control.should_training_stop:
            # Trainer would now keep the best checkpoint alone, and a rerun after a kill would train on from there.
            self.args.save_total_limit = None
