"""What a task's run adds to Trainer: a clock, and a stop at a perfect score."""

import time
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState


class Validation(TrainerCallback):
    """The seconds go into Trainer's log history, which is saved with each checkpoint and so outlives a stop."""

    def __init__(self, perfect: float | None) -> None:
        self.perfect = perfect

    def on_train_begin(self, args: Any, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        self._start = time.monotonic() - _seconds(state)

    def on_log(self, args: Any, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        state.log_history[-1]["seconds"] = time.monotonic() - self._start

    def on_evaluate(self, args: Any, state: TrainerState, control: TrainerControl, metrics: Any, **_: Any) -> None:
        control.should_training_stop |= metrics["eval_score"] == self.perfect


def outcome(state: TrainerState) -> dict[str, Any]:
    scores = {str(log["step"]): round(log["eval_score"], 4) for log in state.log_history if "eval_score" in log}
    return {
        "seconds": round(_seconds(state), 1),
        "updates": state.global_step,
        "chosen_update": state.best_global_step,
        "validation": state.best_metric,
        "validation_by_update": scores,
    }


def _seconds(state: TrainerState) -> float:
    return max((log.get("seconds", 0.0) for log in state.log_history), default=0.0)
