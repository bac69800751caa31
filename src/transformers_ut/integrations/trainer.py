"""Gets the ponder cost into the loss of trainers that compute their own, and says when it is left out."""

import sys
import warnings
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..configuration_universal_transformer import UniversalTransformerConfig
from ..errors import UsageError
from .compat import outside_graphs


class _ModelsOwnLoss:
    """Trainer's label smoother, for a model that has smoothed its loss already."""

    def __init__(self, stock: Any) -> None:
        self.stock, self.epsilon = stock, stock.epsilon

    def __call__(self, outputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        own = torch.is_grad_enabled() and "loss" in outputs
        return outputs["loss"] if own else self.stock(outputs, *args, **kwargs)


@outside_graphs("Under `label_smoothing_factor`, Trainer keeps the labels from the model.")
def labels_to_smooth() -> tuple[Tensor, float] | None:
    """The labels and the factor, if the stock Trainer is about to compute a smoothed loss from the logits alone.

    That loss would lack the ponder cost, and Trainer has no hook for it. So the model computes the loss, and Trainer's
    smoother is told to hand that on.
    """
    stock = sys.modules.get("transformers.trainer")
    frame: FrameType | None = sys._getframe()
    while stock is not None and frame is not None:
        if frame.f_code is stock.Trainer.compute_loss.__code__:
            trainer, labels = frame.f_locals["self"], frame.f_locals.get("labels")
            if labels is None or trainer.compute_loss_func is not None:
                return None
            if not isinstance(trainer.label_smoother, _ModelsOwnLoss):
                trainer.label_smoother = _ModelsOwnLoss(trainer.label_smoother)
            return labels, trainer.label_smoother.epsilon
        frame = frame.f_back
    return None


def router_logits(cost: Tensor, places: int) -> tuple[Tensor, ...]:
    """The logits of a router whose load-balancing loss is `cost`, or 1.01 with the gradient of `cost` if that is less.

    TRL adds `router_aux_loss_coef` times that loss, but computes it itself from the base model's `router_logits`. With
    one expert for each token, it is the number of experts times the probability of the one that all tokens choose.
    """
    cost = cost + (1.01 - cost.detach()).clamp(min=0)
    experts = int(cost.detach()) + 2
    first = cost.view(1) / experts
    return (torch.cat((first, ((1 - first) / (experts - 1)).expand(experts - 1))).log().expand(places, -1),)


class _NoticeMissingCost(torch.autograd.Function):
    """Changes no value and no gradient."""

    @staticmethod
    def forward(ctx: Any, model: Any, count: int, *states_and_costs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.model, ctx.count = model, count
        return tuple(given.clone() for given in states_and_costs)  # Not views, which no one could change in place.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(gradient is None for gradient in gradients[ctx.count :]) and not ctx.model.told_of_missing_cost:
            ctx.model.told_of_missing_cost = True
            warnings.warn(
                "This loss leaves out the ponder cost, so nothing teaches tokens to halt early. Use the model's own "
                "`loss`, or add `model.config.ponder_weight * outputs.ponder_loss` to yours: in `compute_loss_func`, "
                "or for TRL's RewardTrainer in a subclass's `compute_loss`. With `ponder_weight=0` no cost is meant.",
                stacklevel=1,
            )
        return None, None, *gradients


def notice_missing_cost(model: Any, output: Any) -> None:
    """Has the backward pass say, once for a model, that it reached the output but not the ponder cost."""
    if model.told_of_missing_cost or torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return
    names = [name for name in ("last_hidden_state", "ponder_cost", "label_cost") if name in output]
    last, watched = output.last_hidden_state, _NoticeMissingCost.apply(model, 1, *(output[name] for name in names))
    for name, value in zip(names, watched, strict=True):
        output[name] = value
    if output.step_states is not None:
        output.step_states = tuple(watched[0] if states is last else states for states in output.step_states)


@outside_graphs("A loss at every step needs `labels`.")
def report_missing_labels(setting: str, in_trainer: bool) -> None:
    message = (
        f"{setting} trains on every step's logits, but the model got no `labels`. Let the model compute the loss, as "
        "the stock Trainer does, or pass `output_steps=True` and score `step_logits`."
    )
    if in_trainer:
        raise UsageError(message)
    warnings.warn(message, stacklevel=2)


def on_all_ranks(drawn: list[int], device: torch.device) -> list[int]:
    """The first process's draw. With depths of their own, all would wait for the deepest."""
    if not (dist.is_available() and dist.is_initialized()):
        return drawn
    dist.broadcast(shared := torch.tensor(drawn, device=device), 0)
    return shared.tolist()


def refuse_redrawn_dropout(loop: nn.Module) -> None:
    """Under FSDP2, Accelerate checkpoints the loop without its random state, which makes the gradient wrong."""
    if getattr(getattr(loop, "checkpoint_fn", None), "keywords", {}).get("preserve_rng_state") is not False:
        return
    if loop.config.state_init == "random" or any(isinstance(m, nn.Dropout) and m.p for m in loop.modules()):  # type: ignore[union-attr]
        raise UsageError(
            "The `activation_checkpointing` of FSDP's config draws dropout anew in the backward pass, and a random "
            "first state too, so the gradient would be wrong. Use the training argument of that name."
        )


def register_with_trainers() -> None:
    name = UniversalTransformerConfig.model_type
    # When it evaluates under `label_smoothing_factor`, Trainer shifts the labels only for the classes on this list.
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault(name, "UniversalTransformerForCausalLM")
    try:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as lora_targets
    except ImportError:
        return
    lora_targets.setdefault(name, ["q_proj", "v_proj"])
