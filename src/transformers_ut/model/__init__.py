"""The mathematics. Start at `recurrence.py`, which has the loop.

These files import only torch, Transformers, the config and each other, as `from .file import name`. Saving joins them
and `integrations` into a checkpoint's one modeling file, so no two of them define the same top-level name.
"""
