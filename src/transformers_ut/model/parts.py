"""The three things that a user can swap by name: what they have in common, and how they are registered."""

from typing import Any

from torch import nn

from ..configuration_universal_transformer import PARTS, UniversalTransformerConfig


class Part(nn.Module):
    """A halting rule, a transition or a position embedding."""

    settings: dict[str, Any] = {}  # Config fields of its own, with their defaults. They are saved with the model.

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        """Raises `ValueError` for a config that this part cannot serve."""


def register_part(field: str, interface: type[Part], name: str, cls: type[Part]) -> None:
    if not isinstance(name, str) or not name:
        raise ValueError(f"The name of a {interface.__name__} must be a string, got {name!r}.")
    if not (isinstance(cls, type) and issubclass(cls, interface)):
        raise TypeError(f"{name!r} must be a subclass of {interface.__name__}, got {cls!r}.")
    if clashes := [setting for setting in cls.settings if hasattr(UniversalTransformerConfig, setting)]:
        raise ValueError(f"The config has a `{clashes[0]}` already, so {cls.__name__} cannot have it as a setting.")
    # A class may be defined anew, as when a notebook's cell runs again. Another class would change saved models.
    taken = PARTS[field].get(name, cls)
    if taken.__qualname__ != cls.__qualname__:
        raise ValueError(f"`{field}={name!r}` is {taken.__name__} already. Choose another name.")
    PARTS[field][name] = cls
