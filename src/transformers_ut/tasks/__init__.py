"""The paper's experiments, a module each."""

from .running import reproduce

__all__ = ["reproduce"]
