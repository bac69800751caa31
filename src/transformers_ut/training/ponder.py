"""A Trainer callback that logs how long tokens think, and warms the ponder cost up."""

from typing import Any

import torch
from accelerate.utils import reduce
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..checks import IGNORED

_STEPS = ("encoder_ponder_steps", "decoder_ponder_steps", "ponder_steps")
_LOGGED = (*_STEPS, "ponder_loss")


class PonderCallback(TrainerCallback):
    """Adds the mean steps of real tokens and `ponder_loss` to each training log, over all batches and processes.

    Trainer calls the integrations in `report_to` before any other callback. For one to see these values, list it
    after this one instead: `callbacks=[PonderCallback(), TensorBoardCallback()]`.

    Args:
        warmup_steps: The number of updates over which `config.ponder_weight` rises from 0 to its value. It is lowered
            only during a training pass, so evaluation and whatever is saved have the full weight.
    """

    def __init__(self, warmup_steps: int = 0) -> None:
        if isinstance(warmup_steps, bool) or not isinstance(warmup_steps, int) or warmup_steps < 0:
            raise ValueError(f"`warmup_steps` must be an integer of at least 0, got {warmup_steps!r}.")
        self.warmup_steps = warmup_steps
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._passes: list[Tensor] = []  # of each, a sum and a count for everything that is logged
        self._share = 1.0
        self._lowered: tuple[Any, float] | None = None  # the config, and its full weight
        self._threaded = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: nn.Module, **kwargs: Any
    ) -> None:
        if not hasattr(getattr(model, "config", None), "ponder_weight"):
            raise ValueError(f"PonderCallback needs a Universal Transformer, got {type(model).__name__}.")
        self.on_train_end()  # an interrupted run never got there
        self._threaded = args.n_gpu > 1
        # On the outermost module, since PEFT calls the inner model's `forward` past its hooks.
        self._hooks = [
            model.register_forward_pre_hook(self._before_pass),
            model.register_forward_hook(self._after_pass, with_kwargs=True, always_call=True),
        ]

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        self._share = min(1.0, state.global_step / self.warmup_steps) if self.warmup_steps else 1.0

    def on_step_end(self, *_: Any, **kwargs: Any) -> None:
        self._restore_weight()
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
        self._restore_weight()
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._passes = [], []

    @torch.compiler.disable
    def _before_pass(self, model: Any, inputs: Any) -> None:
        if model.training and self._share < 1:
            config, full = self._lowered = self._lowered or (model.config, model.config.ponder_weight)
            config.ponder_weight = full * self._share

    @torch.compiler.disable
    def _after_pass(self, model: Any, args: Any, inputs: dict[str, Any], output: Any = None) -> None:
        if not self._threaded:  # DataParallel's replicas share the config, and another may still need the weight
            self._restore_weight()
        if not model.training or not isinstance(output, dict) or output.get("ponder_loss") is None:
            return
        loss = output["ponder_loss"].detach()
        totals = torch.zeros(len(_LOGGED), 2, device=loss.device)
        for row, name in enumerate(_STEPS):
            if (steps := output.get(name)) is not None:
                totals[row, 0], totals[row, 1] = steps.sum(), steps.count_nonzero()
        count: Tensor | int = 1
        if (labels := inputs.get("labels")) is not None:  # weighted as in the loss, however the batch is split
            count = ((labels[:, 1:] if model.config.is_decoder else labels) != IGNORED).sum()
        totals[-1, 0], totals[-1, 1] = loss.float() * count, count
        self._passes.append(totals.cpu() if self._threaded else totals)

    def _restore_weight(self) -> None:
        if self._lowered:
            config, full = self._lowered
            config.ponder_weight = full
            self._lowered = None
