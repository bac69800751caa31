"""The loss that every head shares: the labels' loss plus the ponder cost, both divided by the number of labels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..configuration_universal_transformer import UniversalTransformerConfig
from .trainers import Update
from .validation import IGNORED, Ids, check_shape, inspect_inputs

SINGLE_LABEL = "single_label_classification"


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)


def check_labels(labels: Tensor, classes_name: str, classes: int) -> None:
    inspect_inputs(Ids("labels", labels, classes_name, classes, ignored=True))


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The loss of each label, and 0 where it is ignored."""
    logits = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    flat = labels.flatten().to(logits.device, torch.int64)
    losses = F.cross_entropy(logits, flat, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing)
    return losses.view(labels.shape)


def row_labels(config: UniversalTransformerConfig, labels: Tensor, batch: int) -> Tensor:
    """A sequence classifier's labels as (batch, 1 or classes). The first ones decide an unset `problem_type`."""
    if config.problem_type is None:
        single = not labels.is_floating_point() and labels.numel() == batch
        kind = SINGLE_LABEL if single else "multi_label_classification"
        config.problem_type = "regression" if config.num_labels == 1 else kind
    labels = labels[:, None] if labels.dim() == 1 else labels
    check_shape("labels", labels, batch, 1 if config.problem_type == SINGLE_LABEL else config.num_labels)
    if config.problem_type == SINGLE_LABEL:
        check_labels(labels, "num_labels", config.num_labels)
    return labels


def row_losses(config: UniversalTransformerConfig, logits: Tensor, labels: Tensor) -> Tensor:
    if config.problem_type == SINGLE_LABEL:
        return cross_entropy(logits, labels, config.label_smoothing)
    measure = F.mse_loss if config.problem_type == "regression" else F.binary_cross_entropy_with_logits
    labels = labels.to(logits.device)
    return measure(logits.float(), labels.float(), reduction="none") * (labels != IGNORED)  # As Trainer counts them.


def predicted_items(items: Tensor | int, counts: Tensor, given: Tensor) -> Tensor:
    """Trainer's count of a causal model's labels, less those that follow padding. `given` is this batch's share."""
    items = torch.as_tensor(items, device=counts.device)
    update = None if torch.compiler.is_compiling() else Update.running()
    if update is None or not update.batches:
        return items * counts.sum() / given.clamp(min=1) + items * (given == 0)
    return items - update.after_padding(counts.device)


def cost_by_labels(body: Any, labelled: Tensor | None) -> Tensor:
    """Each row's ponder cost. A document in a packed row counts once for each label, as in a row of its own."""
    if labelled is None or (excess := body.get("document_excess")) is None:
        return body.ponder_cost
    labelled = labelled.to(excess.device)
    return body.ponder_cost + (excess * labelled).sum(1) / labelled.sum(1).clamp(min=1)


def total_loss(
    summed: Tensor, counts: Tensor, cost: Tensor, ponder_weight: float, items: Tensor | int | None
) -> tuple[Tensor, Tensor]:
    """`loss` and `ponder_loss`, from the labels' summed loss and each row's ponder cost and number of labels.

    Trainer counts only labels across accumulated batches and processes. Weighting each row's cost by its labels lets
    that one count scale both terms, so a batch gives the same update however it is split.
    """
    cost, counts = cost.to(summed.device), counts.to(summed.device)
    summed_cost, count = (cost * counts).sum(), counts.sum()
    items = count if items is None else torch.as_tensor(items, device=summed.device)
    loss = (summed + ponder_weight * summed_cost) / torch.where(items > 0, items, 1)
    return loss, summed_cost / torch.where(count > 0, count, 1)
