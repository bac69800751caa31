"""What keeps several processes in step."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..errors import UsageError
from .compat import outside_graphs


@outside_graphs("Each pass draws another depth.")
def on_all_ranks(device: torch.device, draw: Callable[..., list[int]], *arguments: Any) -> list[int]:
    """The first process's draw. With depths of their own, all would wait for the deepest."""
    drawn = draw(*arguments)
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
