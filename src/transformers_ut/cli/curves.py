"""Leaves a picture of the learning curves beside a trained model."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..training.card import CURVES
from .messages import logger


class DrawCurves(TrainerCallback):
    """A callback, so that the picture is there when the card is written and the model is pushed."""

    def __init__(self, output: str) -> None:
        self.path = Path(output).expanduser() / CURVES

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        from ..plots import plot_learning_curves

        try:
            plot_learning_curves(state.log_history).save(self.path)
        except ValueError as error:  # as when nothing was logged, which must not cost the model
            self.path.unlink(missing_ok=True)
            logger.warning(f"Drew no learning curves: {error}")
