"""Compares exported graphs with their model, at other sizes and thresholds than they were traced with."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import UsageError
from ..model.outputs import CACHE
from .graphs import results
from .run import Model, Values

_LENGTHS = ([1], [5], [2, 9, 1, 9, 4], [23, 17])
_NEW_TOKENS = 4
_TOLERANCE = 1e-3
_NOISE = 1e-5  # somewhat more than float32's rounding adds up to


class Call(NamedTuple):
    """One run of the last graph."""

    arguments: dict[str, Tensor]  # for the model
    outputs: Values


def check(model: Any, folder: Path) -> None:
    """Raises unless the graphs give each row the model's steps, and its outputs to within the tolerance."""
    compared = 0
    for calls in _cases(model, folder):
        expected = _replay(model, calls)
        agrees = _agreeing(expected, [call.outputs for call in calls])
        wrong = ~agrees
        # A token may be a hair from the threshold, and a long loop can be chaotic. Then the model itself is unsteady.
        for noise in (_NOISE, -_NOISE) if wrong.any() else ():
            wrong &= _agreeing(expected, _replay(model, calls, noise))
        if wrong.any():
            shape = tuple(calls[0].arguments["input_ids"].shape)
            raise UsageError(
                f"The exported graph does not give the model's results for inputs of shape {shape}, so it is not "
                "saved. If the model has a part of your own, that must not branch on a tensor's size or value."
            )
        compared += agrees.sum()
    if not compared:
        raise UsageError("The model's results change with rounding, so no export can be checked. Lower its steps.")


def _cases(model: Any, folder: Path) -> Iterator[list[Call]]:
    config, runner, random = model.config, Model(folder), np.random.default_rng(0)
    decodes = config.is_encoder_decoder or config.is_decoder
    places = runner.settings["max_positions"] or sys.maxsize
    fills_grid = runner.settings["head"] == "symbols" and runner.settings["grid_cells"]  # It refuses other lengths.
    count = min(_NEW_TOKENS, places) if decodes else 1
    for runner.threshold in (config.halting_threshold, 0.4) if config.learns_to_halt else (config.halting_threshold,):
        for lengths in ([places], [places] * 2) if fills_grid else _LENGTHS:
            longest = places - (count - 1) * config.is_decoder
            rows = [random.integers(config.vocab_size, size=min(n, longest)).tolist() for n in lengths]
            values = runner.start(rows)
            source, calls = _padded(rows) if config.is_encoder_decoder else {}, []
            for _ in range(count):
                outputs = runner.step(values)
                names = ["input_ids"] + ["attention_mask"] * (not source)
                names += ["halting_threshold"] * config.learns_to_halt
                arguments = {name: torch.from_numpy(values[name]) for name in names if name in values}
                if source:
                    arguments |= {"decoder_input_ids": arguments["input_ids"], **source}
                calls.append(Call(arguments, outputs))
                values = runner.following(values, outputs, random.integers(config.vocab_size, size=len(rows)))
            yield calls


def _padded(rows: list[list[int]]) -> dict[str, Tensor]:
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, -1)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


@torch.no_grad()
def _replay(model: Any, calls: list[Call], noise: float = 0.0) -> list[Values]:
    """What the model makes of the same calls, with its embeddings off by a share of `noise`."""

    def disturb(_: Any, __: Any, x: Tensor) -> Tensor:
        return x * (1 + noise * torch.randn(x.shape, generator=torch.Generator().manual_seed(0)))

    made: list[Values] = []
    cache: dict[str, Any] = {"use_cache": True} if len(calls) > 1 else {}
    with model.get_input_embeddings().register_forward_hook(disturb):
        for call in calls:
            output = model(**call.arguments, **cache)
            cache = cache and {CACHE: output[CACHE]}
            found = {name: value.numpy() for name, value in results(output).items()}
            made.append(found | {"logits": found["logits"][:, -1:]} if model.can_generate() else found)
    return made


def _agreeing(expected: list[Values], found: list[Values]) -> np.ndarray:
    """For each row, whether all of its outputs are the same."""
    each = []
    for wanted, outputs in zip(expected, found, strict=True):
        for name, value in wanted.items():
            if outputs[name].shape != value.shape:
                raise UsageError(f"The exported graph's {name} has the shape {outputs[name].shape}, not {value.shape}.")
            close = np.isclose(outputs[name], value, _TOLERANCE * (value.dtype.kind == "f"), _TOLERANCE)
            each.append(close.reshape(len(value), -1).all(1))
    return np.all(each, axis=0)
