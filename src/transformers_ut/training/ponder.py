"""A Trainer callback that logs how long tokens think, and warms the ponder cost up."""

import threading
from typing import Any

import torch
from accelerate.utils import reduce
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..errors import UsageError
from ..model.validation import IGNORED

_STEPS = ("encoder_ponder_steps", "decoder_ponder_steps", "ponder_steps")
_LOGGED = (*_STEPS, "ponder_loss")


class PonderCallback(TrainerCallback):
    """Adds the mean steps of real tokens and `ponder_loss` to each training log, over all batches and processes.

    Trainer calls the integrations in `report_to` before any other callback. For one to see these values, list it
    after this one instead: `callbacks=[PonderCallback(), TensorBoardCallback()]`.

    Args:
        warmup_steps: The number of updates over which the ponder cost's weight rises from 0 to `config.ponder_weight`.
            Evaluation and whatever is saved have the full weight.
    """

    def __init__(self, warmup_steps: int = 0) -> None:
        if isinstance(warmup_steps, bool) or not isinstance(warmup_steps, int) or warmup_steps < 0:
            raise UsageError(f"`warmup_steps` must be an integer of at least 0, got {warmup_steps!r}.")
        self.warmup_steps = warmup_steps
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._passes: list[Tensor] = []  # of each, a sum and a count for everything that is logged
        self._current: dict[int, dict[str, Any]] = {}  # what is known of each thread's running pass
        self._body: Any = None
        self._threaded = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: nn.Module, **kwargs: Any
    ) -> None:
        body = next((module for module in model.modules() if "ponder_share" in dir(type(module))), None)
        if body is None:
            raise UsageError(f"PonderCallback needs a Universal Transformer, got {type(model).__name__}.")
        self.on_train_end()  # an interrupted run never got there
        self._body, self._threaded = body, args.n_gpu > 1
        self._hooks = [
            # On the body too, since TRL runs no head, and on the outermost module, since PEFT passes the head's hooks.
            body.register_forward_hook(self._count_steps),
            model.register_forward_pre_hook(self._note_labels, with_kwargs=True),
            model.register_forward_hook(self._count_cost),
        ]

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        self._body.ponder_share = min(1.0, state.global_step / self.warmup_steps) if self.warmup_steps else 1.0

    def on_step_end(self, *_: Any, **kwargs: Any) -> None:
        self._body.ponder_share = 1.0
        self._passes = [torch.stack(self._passes).sum(0)] if self._passes else []

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **kwargs: Any
    ) -> None:
        if not (self._passes and {"loss", "learning_rate"} <= logs.keys()):  # only this log is sure to be on all ranks
            return
        totals = reduce(torch.stack(self._passes).sum(0).to(args.device), "sum").tolist()
        self._passes = []
        means = {name: total / count for name, (total, count) in zip(_LOGGED, totals, strict=True) if count}
        logs.update(means)
        state.log_history[-1].update(means)  # Trainer has already stored a copy

    def on_train_end(self, *_: Any, **kwargs: Any) -> None:
        if self._body is not None:
            self._body.ponder_share = 1.0
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._passes, self._body = [], [], None

    @torch.compiler.disable
    def _note_labels(self, model: Any, args: Any, inputs: dict[str, Any]) -> None:
        count = 1  # The cost is weighted as in the loss, however the batch is split.
        if (labels := inputs.get("labels")) is not None:
            count = ((labels[:, 1:] if self._body.config.is_decoder else labels) != IGNORED).sum()
        self._current[threading.get_ident()] = {"count": count}

    @torch.compiler.disable
    def _count_steps(self, body: Any, args: Any, output: Any) -> None:
        if body.training and isinstance(output, dict):
            self._current.get(threading.get_ident(), {})["cost"] = output["ponder_loss"]
            self._add({name: (output[name].sum(), output[name].count_nonzero()) for name in _STEPS if name in output})

    @torch.compiler.disable
    def _count_cost(self, model: Any, args: Any, output: Any) -> None:
        current = self._current.pop(threading.get_ident())
        cost = output.get("ponder_loss", current.get("cost")) if isinstance(output, dict) else current.get("cost")
        if model.training and cost is not None:
            self._add({"ponder_loss": (cost.detach().float() * current["count"], current["count"])})

    def _add(self, sums: dict[str, tuple[Tensor, Any]]) -> None:
        totals = torch.zeros(len(_LOGGED), 2, device=next(iter(sums.values()))[0].device)
        for name, (total, count) in sums.items():
            totals[_LOGGED.index(name), 0], totals[_LOGGED.index(name), 1] = total, count
        self._passes.append(totals.cpu() if self._threaded else totals)
