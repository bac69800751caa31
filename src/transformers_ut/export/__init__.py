"""ONNX graphs of a model, with a real loop in them, and a script that runs them without torch."""

from .folder import export

__all__ = ["export"]
