"""What the parts that a user can swap have in common, and how they are registered."""

import inspect
import linecache
import os
import re
from typing import Any

from torch import Tensor, nn
from transformers import GenerationConfig
from transformers import initialization as init

from ...configuration_universal_transformer import PARTS, UniversalTransformerConfig
from ...errors import UsageError

# For each of a user's parts: the text of its file when it was registered, and that file's globals.
PART_SOURCES: dict[type, tuple[str, dict[str, Any]]] = {}


class Part(nn.Module):
    """A halting rule, an injection, a transition or a position embedding."""

    settings: dict[str, Any] = {}  # Config fields of its own, with their defaults. They are saved with the model.

    def __init__(self, *arguments: Any) -> None:
        super().__init__()
        self._arguments = arguments

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        """Raises `ValueError` for a config that this part cannot serve."""


def is_built_in(cls: type) -> bool:
    return cls.__module__.rpartition(".")[0] == Part.__module__.rpartition(".")[0]


def is_from_checkpoint(cls: type) -> bool:
    return cls.__module__.startswith("checkpoint_parts_")


def _note_source(cls: type) -> None:
    """A script that `runpy` has run is no module, but its functions know its globals."""
    spaces = [value.__globals__ for value in vars(cls).values() if inspect.isfunction(value)]
    for space in [*spaces, getattr(inspect.getmodule(cls), "__dict__", {})]:
        if os.path.isfile(file := space.get("__file__") or ""):
            linecache.checkcache(file)
            text = "".join(linecache.getlines(file))
            if re.search(rf"^class {re.escape(cls.__qualname__)}\b", text, re.MULTILINE):
                PART_SOURCES[cls] = text, space
                return


def is_same_part(one: type, other: type) -> bool:
    """A user's class may be defined anew, as when a notebook's cell runs again."""
    return one.__qualname__ == other.__qualname__ and is_built_in(one) == is_built_in(other)


def fill_as_written(part: Part) -> None:
    """Gives each tensor that no checkpoint has filled the value that the part's `__init__` makes.

    Transformers initialises layers anew, and to load a model it runs `__init__` without memory.
    """
    fresh = dict(type(part)(*part._arguments).named_modules())
    for path, module in part.named_modules():
        if (written := fresh.get(path)) is None:
            continue
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            init.copy_(tensor, getattr(written, name))
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                vars(module)[name] = getattr(written, name)


def register_part(field: str, interface: type[Part], name: str, cls: type[Part]) -> None:
    if not isinstance(name, str) or not name:
        raise UsageError(f"The name of a {interface.__name__} must be a string, got {name!r}.")
    if not (isinstance(cls, type) and issubclass(cls, interface)):
        raise TypeError(f"{name!r} must be a subclass of {interface.__name__}, got {cls!r}.")
    for owner in (UniversalTransformerConfig, GenerationConfig()):
        if clashes := [setting for setting in cls.settings if hasattr(owner, setting)]:
            kind = "config" if owner is UniversalTransformerConfig else "generation config"
            raise UsageError(f"The {kind} has a `{clashes[0]}` already, so {cls.__name__} cannot have it as a setting.")
    taken = PARTS[field].get(name, cls)
    if not (is_same_part(taken, cls) or is_from_checkpoint(taken)):  # It would change saved models.
        raise UsageError(f"`{field}={name!r}` is {taken.__name__} already. Choose another name.")
    PARTS[field][name] = cls
    if not is_built_in(cls):
        _note_source(cls)
