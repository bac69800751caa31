"""The loss that every head shares: the labels' loss plus the ponder cost, both divided by the number of labels."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..configuration_universal_transformer import UniversalTransformerConfig
from .packing import Dense, Packed, Tokens
from .validation import IGNORED, Ids, check_shape, inspect_inputs

SINGLE_LABEL = "single_label_classification"
# More logits than this are made in pieces, so that they are held once. In training, pieces slow the backward pass.
MAX_LOGITS = {False: 2**23, True: 2**26}
_PIECES = 8


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The loss of each label, and 0 where it is ignored."""
    logits = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    flat = labels.flatten().to(logits.device, torch.int64)
    losses = F.cross_entropy(logits, flat, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing)
    return losses.view(labels.shape)


def token_logits_and_losses(
    head: Callable[[Tensor, Tokens], Tensor],
    states: Tensor,
    tokens: Tokens,
    labels: Tensor | None,
    smoothing: float,
    max_at_once: float,
) -> tuple[Tensor, Tensor | None]:
    """For a head with a large vocabulary. Padding costs nothing, and has zero logits."""
    if not isinstance(tokens, Packed) or tokens.index is None:
        logits = head(tokens.pack(states), tokens).to(states.device)
        if isinstance(tokens, Dense) and tokens.mask is not None:
            logits = logits.masked_fill_(~tokens.mask[:, None], 0)
        logits = logits.view(*states.shape[:2], -1)
        return logits, None if labels is None else cross_entropy(logits, labels, smoothing)
    grid: Any = None
    losses = None
    for index in tokens.index.chunk(_PIECES if len(tokens.index) > max_at_once else 1):
        piece = Packed(tokens.batch, tokens.length, index=index)
        logits = head(piece.pack(states), piece).to(states.device)
        if labels is not None:
            losses = piece.unpack(cross_entropy(logits, piece.pack(labels), smoothing), losses)
        grid = piece.unpack(logits) if grid is None else piece.put(grid, logits)
    return grid, losses


def row_labels(config: UniversalTransformerConfig, labels: Tensor, batch: int) -> Tensor:
    """A sequence classifier's labels as (batch, 1 or classes). The first ones decide an unset `problem_type`."""
    if config.problem_type is None:
        single = not labels.is_floating_point() and labels.numel() == batch
        kind = SINGLE_LABEL if single else "multi_label_classification"
        config.problem_type = "regression" if config.num_labels == 1 else kind
    labels = labels[:, None] if labels.dim() == 1 else labels
    check_shape("labels", labels, batch, 1 if config.problem_type == SINGLE_LABEL else config.num_labels)
    if config.problem_type == SINGLE_LABEL:
        inspect_inputs(Ids("labels", labels, "num_labels", config.num_labels, ignored=True))
    return labels


def row_losses(problem_type: str, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    if problem_type == SINGLE_LABEL:
        return cross_entropy(logits, labels, smoothing)
    measure = F.mse_loss if problem_type == "regression" else F.binary_cross_entropy_with_logits
    labels = labels.to(logits.device)
    return measure(logits.float(), labels.float(), reduction="none") * (labels != IGNORED)  # As Trainer counts them.


def total_loss(
    losses: Tensor, labelled: Tensor, costs: Tensor, ponder_weight: float, items: Tensor | int | None
) -> tuple[Tensor, Tensor]:
    """`loss` and `ponder_loss`. Each label brings its loss, and the ponder cost of its row or document.

    Trainer counts only labels across accumulated batches and processes, as `items`. A cost for each label lets that one
    count scale both terms, so a batch gives the same update however it is split.
    """
    labelled = labelled.to(losses.device)
    cost, count = (costs.to(losses.device) * labelled).sum(), labelled.sum()
    items = count if items is None else torch.as_tensor(items, device=losses.device)
    return (losses.sum() + ponder_weight * cost) / torch.where(items > 0, items, 1), cost / count.clamp(min=1)
