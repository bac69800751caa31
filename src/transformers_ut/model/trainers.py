"""What the model learns from a Trainer that is running it, which tells a model nothing but a count of labels."""

import sys
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .validation import IGNORED


class Update(NamedTuple):
    """The update that a pass belongs to."""

    trainer: Any
    items: Tensor | int | None  # The labels of all its batches, on all processes.
    batches: list[Any]

    @classmethod
    def running(cls) -> "Update | None":
        """Found among the callers, because subclasses such as TRL's keep the count from the model too."""
        frame: FrameType | None = sys._getframe()
        found = None
        while frame is not None:
            names = frame.f_code.co_varnames
            if found is None and frame.f_code.co_name == "training_step" and "num_items_in_batch" in names:
                if hasattr(trainer := frame.f_locals.get("self"), "current_gradient_accumulation_steps"):
                    found = cls(trainer, frame.f_locals["num_items_in_batch"], [])
            elif found is not None and "batch_samples" in names:
                return found._replace(batches=frame.f_locals["batch_samples"])
            frame = frame.f_back
        return found

    @property
    def _counts_all_processes(self) -> bool:
        return self.trainer.args.average_tokens_across_devices and self.trainer.accelerator.num_processes > 1

    def factor(self, count: Tensor) -> Tensor:
        """By how much the backward pass multiplies a sum over this batch's `count` labels."""
        trainer, accelerator = self.trainer, self.trainer.accelerator
        if trainer.is_deepspeed_enabled and trainer.args.fp16:
            raise ValueError(
                "DeepSpeed hides its loss scale, which the ponder cost needs when the model does not compute the loss. "
                "Train in `bf16`, or set `ponder_weight=0` and add your multiple of `outputs.ponder_loss`."
            )
        if self.items is None or getattr(trainer, "loss_is_scaled_for_ga", None) is False:
            factor = 1 / (count.clamp(min=1) * trainer.current_gradient_accumulation_steps)
        else:
            items = torch.as_tensor(self.items, device=count.device).clamp(min=1)
            factor = (accelerator.num_processes if self._counts_all_processes else 1) / items
        factor = factor / accelerator.gradient_accumulation_steps
        return factor if accelerator.scaler is None else accelerator.scaler.scale(factor)

    def after_padding(self, device: torch.device) -> Tensor:
        """How many of the `items` of a causal model follow padding, so that no token predicts them."""
        count = torch.zeros((), dtype=torch.int64, device=device)
        for batch in self.batches:
            if (mask := batch.get("attention_mask")) is not None and mask.shape == batch["labels"].shape:
                given = batch["shift_labels"][:, :-1] if "shift_labels" in batch else batch["labels"][:, 1:]
                count += ((given != IGNORED) & (mask[:, :-1] == 0)).sum().to(device)
        return self.trainer.accelerator.reduce(count, "sum") if self._counts_all_processes else count
