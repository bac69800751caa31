"""All that differs between the releases of Transformers and torch that we support."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_outputs, modeling_utils, pipelines
from transformers.utils.deprecation import deprecate_kwarg

# Transformers 5.24.1 renamed `past_key_values`. Our arguments and outputs answer to both names on every release.
CACHE = "cache" if "cache" in modeling_outputs.BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"


def either_cache_name(forward: Callable[..., Any]) -> Any:
    # From the release that it names on, the decorator renames without a warning.
    renaming = deprecate_kwarg("past_key_values", "5.40.0" if CACHE == "cache" else "5.0.0", new_name="cache")(forward)
    if CACHE != "cache":  # `generate` looks for the name in the signature.
        *named, further = signature(forward).parameters.values()
        old = further.replace(name=CACHE, kind=further.KEYWORD_ONLY, default=None)
        renaming.__signature__ = signature(forward).replace(parameters=[*named, old, further])
    return renaming


class HasCache:
    if CACHE != "cache":
        cache = property(lambda self: self.past_key_values)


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


# Without the first, the oneDNN kernel stays off. Without the second, a graph has none of the CPU's shortcuts.
cpu_capabilities: Callable[[], Any] = getattr(torch.cpu, "get_capabilities", dict)
is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)
