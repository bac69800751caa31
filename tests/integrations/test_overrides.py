"""A private method of Transformers can be renamed in any release, and our override of it would then do nothing."""

import importlib
import inspect
import pkgutil
import sys
from functools import wraps
from pathlib import Path

import pytest
from transformers import pipeline

import transformers_ut
from tests import tiny
from tests.data.conftest import cache  # noqa: F401
from tests.training.conftest import TINY, pairs
from transformers_ut.training import train

ROOT = Path(transformers_ut.__file__).parent
FOLDERS = ("integrations", "training")


def overrides():
    """The private methods of our subclasses of the library's classes that our own source never calls on an object."""
    source = "".join(path.read_text() for path in ROOT.rglob("*.py"))
    names = [f"transformers_ut.{folder}.{m.name}" for folder in FOLDERS for m in pkgutil.iter_modules([ROOT / folder])]
    names += [f"transformers_ut.{kind}_universal_transformer" for kind in ("configuration", "modeling")]
    for module in map(importlib.import_module, names):
        for _, kind in inspect.getmembers(module, inspect.isclass):
            bases = [base for base in kind.__mro__ if base.__module__.startswith("transformers.")]
            if kind.__module__ != module.__name__ or not bases:
                continue
            for name, method in vars(kind).items():
                if inspect.isfunction(method) and name.startswith("_") and not name.endswith("__"):
                    is_ours = source.count(f".{name}") > source.count(f"super().{name}")
                    if not is_ours or any(hasattr(base, name) for base in bases):
                        yield kind, name


@pytest.mark.slow
def test_the_library_calls_every_private_override(monkeypatch, tmp_path, hub):
    waiting = set(overrides())
    assert len(waiting) > 10

    def watched(kind, name):
        @wraps(method := vars(kind)[name])
        def wrapper(*args, **kwargs):
            if sys._getframe(1).f_globals["__name__"].startswith("transformers."):
                waiting.discard((kind, name))
            return method(*args, **kwargs)

        return wrapper

    for kind, name in waiting:
        monkeypatch.setattr(kind, name, watched(kind, name))
    train(pairs(), tmp_path, validation=pairs(), **TINY, eval_steps=2, save_steps=2)
    pipeline("text2text-generation", model=str(tmp_path))("one", max_new_tokens=3, num_beams=2)
    model = tiny.model(transformers_ut.UniversalTransformerForCausalLM)
    model.generate(**tiny.inputs([3]), max_new_tokens=3, assistant_early_exit=1)
    model.gradient_checkpointing_enable()
    model.save_pretrained(tmp_path / "pushed", push_to_hub=True, repo_id="me/model")
    assert not waiting
