"""What lets a layer be the unit that is sharded over processes, or placed on a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..errors import UsageError
from ..model.layer import Layer, Layers
from ..model.packing import Gathered, Tokens
from ..model.parts.positions import Coordinates
from ..model.parts.registry import Part
from .compat import outside_graphs

# The methods besides `forward` that use the weights of a layer or of its attention.
_ENTRIES = ("halted_key_values", "source_key_values")


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP or ZeRO-3 gathers its weights from all ranks, which must then call it equally often."""
    if not (dist.is_available() and dist.is_initialized()):
        return False
    return hasattr(module, "_is_fsdp_managed_module") or hasattr(next(module.parameters(), None), "ds_id")


def shards_gradients(loop: nn.Module) -> bool:
    """ZeRO-2 reduces gradients in the order in which they arrive, which is alike only if ranks run the same blocks."""
    if not (loop.training and dist.is_available() and dist.is_initialized()):
        return False
    return any(hasattr(weight, "_hp_mapping") for weight in loop.parameters())


def class_of(module: object) -> type:
    """The class as it was written. FSDP gives each of its units a subclass."""
    mixin, *others = type(module).__bases__
    return others[0] if mixin.__name__ == "FSDPModule" else type(module)


@dataclass(eq=False)
class InLockstep(Gathered):
    """Ranks agree at each step on whether any token halts, and any runs on. A rank with none takes part anyway."""

    in_lockstep = True

    def _split(self, halts: Tensor) -> tuple[Tokens | None, Tokens | None]:
        leaving, staying = super()._split(halts)
        dist.all_reduce(anywhere := torch.stack((halts.sum(), (~halts).sum())))
        some_leave, some_stay = anywhere.tolist()
        return (leaving, staying) if some_leave and some_stay else (None, self) if some_stay else (self, None)


def _lay_out_in_lockstep(states: Tensor, padding_mask: Tensor | None, lengths: list[int] | None) -> Tokens:
    batch, length, _ = states.shape
    is_token = states.new_ones(batch, length, dtype=torch.bool) if padding_mask is None else padding_mask
    return InLockstep(batch, length, index=is_token.flatten().nonzero().flatten())


@outside_graphs("Sharded layers need the ranks to agree.")
def sharded_pass(loop: Any, cap: int, device: torch.device) -> dict[str, Any]:
    """Makes a sharded loop ready for a pass, and gives that pass's settings."""
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, register_fsdp_forward_method

    for module in loop.modules():
        if isinstance(module, FullyShardedDataParallel):
            raise UsageError("FSDP version 1 cannot shard the loop's layers. Use version 2, or wrap `Recurrence`.")
        if not isinstance(module, FSDPModule):
            continue
        for name in _ENTRIES:
            if hasattr(module, name) and name not in vars(module):
                register_fsdp_forward_method(module, name)  # type: ignore[arg-type]
        if isinstance(module, Coordinates | Part | Layers):  # A policy by size may wrap these, which are never called.
            module.set_reshard_after_forward(False, recurse=False)
            module.unshard()
    if loop.halting.sets_depth:
        dist.all_reduce(deepest := torch.tensor(cap, device=device), dist.ReduceOp.MAX)
        cap = int(deepest)
    return {"cap": cap, "lay_out": _lay_out_in_lockstep}


def return_results_to_callers(model: nn.Module) -> None:
    """Under a device map, a layer, part or weight leaves its result on its own device, and a loop needs it back."""
    for module in model.modules():
        hook = getattr(module, "_hf_hook", None)
        if isinstance(module, Layer | Part) or not any(isinstance(inner, Layer) for inner in module.modules()):
            for each in getattr(hook, "hooks", [hook]):
                if hasattr(each, "io_same_device"):
                    each.io_same_device = True  # type: ignore[union-attr]


@outside_graphs("Each pass draws another depth.")
def on_all_ranks(device: torch.device, draw: Callable[..., list[int]], *arguments: Any) -> list[int]:
    """The first process's draw. With depths of their own, all would wait for the deepest."""
    drawn = draw(*arguments)
    if not (dist.is_available() and dist.is_initialized()):
        return drawn
    dist.broadcast(shared := torch.tensor(drawn, device=device), 0)
    return shared.tolist()


def refuse_redrawn_dropout(unit: Any) -> None:
    """Under FSDP2, Accelerate checkpoints a unit without its random state, which makes the gradient wrong."""
    if getattr(unit.checkpoint_fn, "keywords", {}).get("preserve_rng_state") is not False:
        return
    draws_state = hasattr(unit, "injection") and unit.config.state_init == "random"
    if draws_state or any(isinstance(module, nn.Dropout) and module.p for module in unit.modules()):
        raise UsageError(
            "The `activation_checkpointing` of FSDP's config draws dropout anew in the backward pass, and a random "
            "first state too, so the gradient would be wrong. Use the training argument of that name."
        )
