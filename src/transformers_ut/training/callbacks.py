"""What a run adds to Trainer: a readable bar, the choice of the best model, and a Ctrl-C that loses nothing."""

import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, Self

from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

_SHOWN = ("loss", "exact_match", "chrf", "accuracy", "micro_f1", "f1", "entity_f1", "rmse", "perplexity", "score")


class Progress(ProgressCallback):
    """The stock bar with the loss beside it, and a line for each validation in place of one for each log."""

    def close(self) -> None:
        """A run that fails leaves its bars open, and its error would be written into one."""
        for bar in (self.prediction_bar, self.training_bar):
            if bar is not None:
                bar.close()

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        if sys.stderr.isatty():  # a second bar fills a log file with cursor moves
            super().on_prediction_step(*args, **kwargs)

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: Any, **_: Any) -> None:
        if self.training_bar is not None and "loss" in logs:
            steps = "+".join(f"{value:.1f}" for name, value in logs.items() if name.endswith("ponder_steps"))
            self.training_bar.set_postfix_str(f"loss {logs['loss']:.3f}, ponder steps {steps}", refresh=False)

    def on_evaluate(self, args: Any, state: TrainerState, control: TrainerControl, metrics: Any, **_: Any) -> None:
        super().on_evaluate(args, state, control)
        if self.training_bar is not None:
            names = [name for name in _SHOWN if f"eval_{name}" in metrics]
            scores = ", ".join(f"{name} {metrics[f'eval_{name}']:.3f}" for name in names)
            self.training_bar.write(f"Validation at step {state.global_step:,}: {scores}", file=sys.stderr)


class KeepBest(TrainerCallback):
    """Saves at each validation and validates the last update, so that Trainer can choose among them all."""

    def __init__(self, merit: Callable[[dict[str, Any]], float], perfect: float | None = None) -> None:
        self.merit, self.perfect = merit, perfect

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        control.should_evaluate |= state.global_step >= state.max_steps

    def on_evaluate(self, args: Any, state: TrainerState, control: TrainerControl, metrics: Any, **_: Any) -> None:
        metrics["eval_merit"] = self.merit({name.removeprefix("eval_"): value for name, value in metrics.items()})
        if metrics["eval_" + args.metric_for_best_model.removeprefix("eval_")] == state.best_metric:
            state.best_global_step = state.global_step  # of equals, the one that has trained for longer
        control.should_save = True
        control.should_training_stop |= metrics["eval_merit"] == self.perfect


class SaveOnSignal(TrainerCallback):
    """Inside `with`, Ctrl-C or SIGTERM saves after the current step, then raises `KeyboardInterrupt`.

    A second signal stops at once. So does the first among several processes, which would not agree on the step.
    """

    def __init__(self, args: TrainingArguments) -> None:
        self._active = args.world_size == 1 and threading.current_thread() is threading.main_thread()
        self._previous: dict[signal.Signals, Any] = {}
        self._asked = False

    def __enter__(self) -> Self:
        if self._active:
            self._previous = {number: signal.signal(number, self._ask) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *error: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self._asked and error[0] is None:  # after the last save
            raise KeyboardInterrupt

    def _ask(self, *_: Any) -> None:
        if self._asked:
            raise KeyboardInterrupt
        self._asked = True

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._asked:
            control.should_save = True

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._asked:
            raise KeyboardInterrupt
