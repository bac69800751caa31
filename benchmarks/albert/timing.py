"""Times models on the same batches."""

import time
from collections.abc import Callable
from typing import Any

import torch

Model = Callable[..., Any]


@torch.inference_mode()
def race(models: dict[str, Model], batches: list[Any]) -> tuple[dict[str, list[Any]], dict[str, float]]:
    """Each one's outputs and seconds. They take turns at each batch, so a change in the machine's speed hits all."""
    outputs: dict[str, list[Any]] = {name: [] for name in models}
    seconds = dict.fromkeys(models, 0.0)
    for model in models.values():
        model(**batches[0])  # warms up
    for number, batch in enumerate(batches):
        for name in reversed(models) if number % 2 else models:
            start = time.perf_counter()
            outputs[name].append(output := models[name](**batch))
            output.logits.cpu()  # waits for a GPU
            seconds[name] += time.perf_counter() - start
    return outputs, seconds
