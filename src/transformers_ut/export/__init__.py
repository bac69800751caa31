"""ONNX graphs of a model, with a real loop in them, and a script that runs them without torch."""

try:
    import onnxscript  # noqa: F401  (which torch would ask for only after tracing)

    from .folder import export
except ModuleNotFoundError as error:
    raise ImportError(f"Exporting needs {error.name}. In the clone, run: pip install '.[export]'") from error

__all__ = ["export"]
