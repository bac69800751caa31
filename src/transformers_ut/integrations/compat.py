"""What differs between the releases of Transformers and torch that we support."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import modeling_utils, pipelines
from transformers.utils.deprecation import deprecate_kwarg

from ..errors import UsageError
from ..model.outputs import CACHE


def require_transformers(oldest: tuple[int, int], purpose: str) -> None:
    if tuple(map(int, (version := transformers.__version__).split(".")[:2])) < oldest:
        raise UsageError(f"{purpose} needs Transformers {oldest[0]}.{oldest[1]} or later, but {version} is installed.")


def warns_of_old_cache_name(forward: Any) -> Any:
    """As Transformers' own models do, on the releases that have renamed `past_key_values`."""
    return deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")(forward) if CACHE == "cache" else forward


def generation_arguments(pipeline: Any, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a pipeline passes to `generate`, and all the settings that result."""
    if hasattr(pipeline, "_prepare_generate_kwargs"):
        arguments = pipeline._prepare_generate_kwargs(given)
        return arguments, pipeline._get_set_generation_params(arguments)
    arguments = {"generation_config": pipeline.generation_config, **given}
    return arguments, {
        **pipeline.generation_config.to_diff_dict(),
        **arguments["generation_config"].to_diff_dict(),
        **given,
    }


def _keep_last(states: Tensor, kept: int | Tensor) -> Tensor:
    return states[:, -kept:] if isinstance(kept, int) else states[:, kept]


slice_logits_to_keep = getattr(modeling_utils, "slice_logits_to_keep", _keep_last)
REMOVED_TASKS: dict[str, Any] = getattr(pipelines, "REMOVED_TASKS", {})


def outside_graphs(reason: str) -> Callable[..., Any]:
    explains = "reason" in signature(torch.compiler.disable).parameters
    return partial(torch.compiler.disable, reason=reason) if explains else torch.compiler.disable


# Without it, the oneDNN kernel stays off.
cpu_capabilities: Callable[[], Any] = getattr(torch.cpu, "get_capabilities", dict)
