"""Reads a model's `config.json`, or says in one line why it cannot."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from ..errors import UsageError, gist


def read_config(name: str) -> dict[str, Any]:
    """From a folder or the Hub. What can only be a path is never looked up there."""
    path = Path(name)
    if path.is_file():
        raise UsageError(f"{name} is a file. Give the model's folder.")
    if not path.exists() and (path.is_absolute() or name.startswith(".") or len(path.parts) > 2):
        raise UsageError(f"{name}: no such folder. Check the path.")
    try:
        return PreTrainedConfig.get_config_dict(name)[0]
    except Exception as error:  # the Hub client, the network and the parser share no base class
        what = "has a damaged config" if path.is_dir() else "is not a folder, nor a model on the Hub that loads"
        raise UsageError(f"{name} {what}: {gist(error)}.") from error
