"""Scores a model on validation data while it trains, so that Trainer keeps the best checkpoint."""

import time
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from .task import Task

CHOICE = "eval_choice"


class Validation(TrainerCallback):
    """Its notes go into Trainer's log history, which is saved with each checkpoint and so outlives a stop."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._start = time.monotonic()

    def on_train_begin(self, args: Any, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        self._start = time.monotonic() - _seconds(state)

    def on_log(self, args: Any, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        state.log_history[-1]["seconds"] = time.monotonic() - self._start

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if state.global_step >= state.max_steps:
            control.should_evaluate = control.should_save = True

    def on_evaluate(
        self, args: Any, state: TrainerState, control: TrainerControl, model: Any, metrics: dict[str, float], **_: Any
    ) -> None:
        score = state.log_history[-1]["validation"] = self.task.validate(model.eval())
        control.should_save = True
        # Of equal scores the later wins: it has trained for longer.
        metrics["eval_score"], metrics[CHOICE] = score, score + 1e-12 * state.global_step
        control.should_training_stop |= score == self.task.perfect

    def outcome(self, state: TrainerState) -> dict[str, Any]:
        scores = {log["step"]: log["validation"] for log in state.log_history if "validation" in log}
        return {
            "seconds": round(_seconds(state), 1),
            "updates": state.global_step,
            "chosen_update": state.best_global_step,
            "validation": scores[state.best_global_step],
            "validation_by_update": {str(step): round(score, 4) for step, score in scores.items()},
        }


def _seconds(state: TrainerState) -> float:
    return max((log.get("seconds", 0.0) for log in state.log_history), default=0.0)
