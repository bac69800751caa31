"""Reads TensorFlow variables from `weights.npz` or from a checkpoint, without those that only training uses."""

import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import UsageError, count, gist
from .weights import Weights, some

_ARCHIVE = "weights.npz"
_TRAINING_STATE = re.compile(
    r"(training|train_stats|losses_avg)/.*|global_step|beta[12]_power(_\d+)?"
    r"|(current_)?loss_scale|(good|bad)_steps"
    r"|.*/(Adam|AdamW|Adafactor|Adagrad|Momentum|RMSProp)(_\d+)?"
)

logger = logging.getLogger(__name__)


def read_variables(folder: Path, watched: str) -> tuple[Weights, list[np.ndarray]]:
    """The model's variables, and the optimizer's slots for the one named `watched`."""
    path = folder / _ARCHIVE if (folder / _ARCHIVE).exists() else _latest_checkpoint(folder)
    opener = _open_archive if path.name == _ARCHIVE else _open_checkpoint
    try:
        stored, read = opener(path)
        names = {name.removesuffix(":0"): name for name in stored}  # a variable's own name has that ending
        ignored = set(filter(_TRAINING_STATE.fullmatch, names))
        tensors = {name: torch.tensor(read(key)) for name, key in names.items() if name not in ignored}
        slots = [np.asarray(read(names[name])) for name in ignored if f"{watched}/" in name]
    except ImportError:
        raise
    except Exception as error:  # zip files, NumPy and TensorFlow share no base class
        raise UsageError(f"No weights load from {path}: {gist(error)}.") from error
    logger.info(f"Read {count(len(tensors), 'tensor')} from {path}.")
    if ignored:
        logger.info(f"Left out the state of training: {some(ignored, 3)}.")
    return Weights(str(path), {name: tensor.detach for name, tensor in tensors.items()}, torch.float32), slots


def _latest_checkpoint(folder: Path) -> Path:
    """By the step in its name. TensorFlow's own list has the paths of the machine that trained."""
    indexes = sorted(folder.glob("*.index"), key=lambda path: ([*map(int, re.findall(r"\d+", path.name))], path.name))
    if not indexes:
        raise UsageError(f"{folder} has no weights: neither {_ARCHIVE} nor a checkpoint's .index file.")
    return indexes[-1].with_suffix("")


def _open_archive(path: Path) -> tuple[Iterable[str], Callable[[str], Any]]:
    archive = np.load(path, allow_pickle=False)
    return archive.files, archive.__getitem__


def _open_checkpoint(path: Path) -> tuple[Iterable[str], Callable[[str], Any]]:
    try:
        import tensorflow
    except ImportError as error:
        raise ImportError(
            f"Reading {path} needs TensorFlow. Install it, or save the variables by name as {_ARCHIVE} in that folder."
        ) from error
    reader = tensorflow.train.load_checkpoint(str(path))
    return reader.get_variable_to_shape_map(), reader.get_tensor
