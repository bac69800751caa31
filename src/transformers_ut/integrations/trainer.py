"""Gets the ponder cost into the loss of trainers that compute their own, and says when it is left out."""

import sys
import warnings
from collections.abc import Callable
from functools import partial, wraps
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..configuration_universal_transformer import UniversalTransformerConfig
from ..errors import UsageError
from ..model.validation import is_exporting
from .compat import outside_graphs

Forward = Callable[..., Any]


class _ModelsOwnLoss:
    """Trainer's label smoother, for a model that has smoothed its loss already."""

    def __init__(self, stock: Any) -> None:
        self.stock, self.epsilon = stock, stock.epsilon

    def __call__(self, outputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        own = torch.is_grad_enabled() and "loss" in outputs
        return outputs["loss"] if own else self.stock(outputs, *args, **kwargs)


@outside_graphs("Under `label_smoothing_factor`, Trainer keeps the labels from the model.")
def _labels_to_smooth(model: nn.Module) -> dict[str, Any]:
    """The labels and the factor, if the stock Trainer is about to compute a smoothed loss from this model's logits.

    That loss would lack the ponder cost, and Trainer has no hook for it. So the model computes the loss, and Trainer's
    smoother is told to hand that on.
    """
    stock = sys.modules.get("transformers.trainer")
    frame: FrameType | None = sys._getframe()
    while stock is not None and frame is not None:
        if frame.f_code is stock.Trainer.compute_loss.__code__:
            trainer, labels = frame.f_locals["self"], frame.f_locals.get("labels")
            trained = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
            trained = trained.get_base_model() if hasattr(trained, "peft_config") and trained is not model else trained
            # A module around the model may go on to change the logits, and then Trainer's own loss is what is meant.
            if labels is None or trainer.compute_loss_func is not None or trained is not model:
                return {}
            if not isinstance(trainer.label_smoother, _ModelsOwnLoss):
                trainer.label_smoother = _ModelsOwnLoss(trainer.label_smoother)
            return {"labels": labels, "label_smoothing": trainer.label_smoother.epsilon}
        frame = frame.f_back
    return {}


def head_for_trainers(forward: Forward) -> Forward:
    """Takes over Trainer's label smoothing, and gives TRL the ponder cost as `aux_loss`."""

    @wraps(forward)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        withheld = "num_items_in_batch" in kwargs and kwargs.get("labels") is None
        if withheld and type(self).forward.__module__ == forward.__module__:  # A subclass too may change the logits.
            kwargs |= _labels_to_smooth(self)
        output = forward(self, *args, **kwargs)
        if hasattr(output, "aux_loss") and kwargs.get("output_router_logits", self.config.output_router_logits):
            output.aux_loss = output.ponder_loss * self.model.ponder_share
        return output

    return wrapped


def base_for_trainers(forward: Forward) -> Forward:
    """Gives TRL the ponder cost as `router_logits`, and checks that the caller's loss can train all of the model."""

    @wraps(forward)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        for_trl = kwargs.pop("output_router_logits", self.config.output_router_logits)
        output = forward(self, *args, **kwargs)
        steps = [
            output[name] for name in ("ponder_steps", "encoder_ponder_steps", "decoder_ponder_steps") if name in output
        ]
        if self.training and torch.is_grad_enabled() and not is_exporting():
            if not (kwargs.get("has_labels") or kwargs.get("output_steps")):
                _check_without_labels(self, output, in_trainer=for_trl or kwargs.get("num_items_in_batch") is not None)
            if not torch.compiler.is_compiling():
                self.latest_steps = steps
                if self.config.ponder_weight and output.ponder_cost.requires_grad:
                    arrived: list[Tensor] = []
                    for name in output.keys() & {"ponder_cost", "label_cost"}:
                        output[name].register_hook(arrived.append)
                    output.last_hidden_state.register_hook(partial(_notice_missing_cost, self, arrived))
        if for_trl and output.ponder_cost.any():  # A rule without a cost adds nothing.
            output.router_logits = router_logits(output.ponder_loss * self.ponder_share, steps[-1].numel())
        return output

    return wrapped


def parameters_at_work(model: Any, once: int) -> int:
    """The weights that a token passed in the latest training pass, where `once` counts each once."""
    base = model.base_model
    loops = [getattr(base, name).recurrence for name in ("encoder", "decoder") if name in base._modules]
    for loop, steps in zip(loops, getattr(base, "latest_steps", None) or [None] * 2, strict=False):
        cap = model.config.num_decoder_steps if loop.causal else model.config.num_encoder_steps
        mean = cap if steps is None else steps.sum().item() / max(steps.count_nonzero().item(), 1)
        looped = sum(getattr(weight, "ds_numel", weight.numel()) for weight in loop.layers.parameters())
        once += round((mean / model.config.num_blocks - 1) * looped)
    return once


def is_counting_flops(frame: FrameType) -> bool:
    """Trainer's `total_flos` comes from a model's number of parameters, and has no hook for weights that run again."""
    stock = sys.modules.get("transformers.trainer")
    return stock is not None and frame.f_code is stock.Trainer.floating_point_ops.__code__


def router_logits(cost: Tensor, places: int) -> tuple[Tensor, ...]:
    """The logits of a router whose load-balancing loss is `cost`, or 1.01 with the gradient of `cost` if that is less.

    TRL adds `router_aux_loss_coef` times that loss, but computes it itself from the base model's `router_logits`. With
    one expert for each token, it is the number of experts times the probability of the one that all tokens choose.
    """
    cost = cost + (1.01 - cost.detach()).clamp(min=0)
    experts = int(cost.detach()) + 2
    first = cost.view(1) / experts
    return (torch.cat((first, ((1 - first) / (experts - 1)).expand(experts - 1))).log().expand(places, -1),)


def _notice_missing_cost(model: Any, cost_gradients: list[Tensor], gradient: Tensor) -> None:
    """A hook on the output. The cost is made after it, so a backward pass that reaches both gets there first."""
    if not (cost_gradients or getattr(model, "told_of_missing_cost", False)):
        model.told_of_missing_cost = True
        warnings.warn(
            "This loss leaves out the ponder cost, so nothing teaches tokens to halt early. Use the model's own "
            "`loss`, or add `model.config.ponder_weight * outputs.ponder_loss` to yours: in `compute_loss_func`, "
            "or for TRL's RewardTrainer in a subclass's `compute_loss`. With `ponder_weight=0` no cost is meant.",
            stacklevel=1,
        )


def _check_without_labels(model: Any, output: Any, in_trainer: bool) -> None:
    config = model.config
    rule = (model.decoder if "decoder" in model._modules else model.encoder).recurrence.halting
    if config.loss_at_every_step or output.loss_weights is not None:
        _report_missing_labels(
            "`loss_at_every_step`" if config.loss_at_every_step else f"`halting={config.halting!r}`", in_trainer
        )
    elif rule.cost_by_token and any(weight.requires_grad for weight in rule.parameters()):
        advice = " To train the rest alone, freeze the weights that have `halting` in their names."
        _report_missing_labels(f"`halting={config.halting!r}`", in_trainer, advice)


@outside_graphs("A loss at every step needs `labels`.")
def _report_missing_labels(setting: str, in_trainer: bool, advice: str = "") -> None:
    message = (
        f"{setting} trains on every step's logits, but the model got no `labels`. Let the model compute the loss, as "
        f"the stock Trainer does, or pass `output_steps=True` and score `step_logits`.{advice}"
    )
    if in_trainer:
        raise UsageError(message)
    warnings.warn(message, stacklevel=2)


def register_with_trainers() -> None:
    name = UniversalTransformerConfig.model_type
    # When it evaluates under `label_smoothing_factor`, Trainer shifts the labels only for the classes on this list.
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault(name, "UniversalTransformerForCausalLM")
    try:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as lora_targets
    except ImportError:
        return
    lora_targets.setdefault(name, ["q_proj", "v_proj"])
