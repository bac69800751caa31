"""Finds a mistyped flag or path before torch is imported, which takes seconds. The library checks all the rest."""

import ast
import glob
from argparse import Namespace
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from ..errors import UsageError, gist

_OURS = ("configuration_*.py", "model/parts/*.py", "training/*.py")


def setting_names(of_tasks: bool) -> set[str]:
    """All that `train` or `reproduce` could take, and a few more, read from the text of the classes that have them."""
    package, transformers = Path(__file__).parents[1], find_spec("transformers")
    assert transformers and transformers.origin
    files = [file for pattern in (*_OURS, *["tasks/*.py"] * of_tasks) for file in package.glob(pattern)]
    files += Path(transformers.origin).parent.glob("training_args*.py")
    return {"max_new_tokens", *(name for file in files for name in _declared(file))}


def _declared(file: Path) -> Iterator[str]:
    """The fields of a file's classes, and the keys of their dicts, such as a part's `settings`."""
    for owner in ast.parse(file.read_bytes()).body:
        for node in owner.body if isinstance(owner, ast.ClassDef) else ():
            if isinstance(node, ast.AnnAssign):
                yield ast.unparse(node.target)
            if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
                yield from (str(key.value) for key in node.value.keys if isinstance(key, ast.Constant))


def check_paths(args: Namespace) -> None:
    given = vars(args)
    for model in filter(None, map(given.get, ("model", "start_from", "source"))):
        _check_model(model)
    if given.get("opens_model"):  # `train` and `preview` read their data before anything else
        for file in (*given.get("data", ()), given.get("input")):
            if file not in (None, "-"):
                _check_data(file)


def _check_model(name: str) -> None:
    """That there is such a folder, or such a name on the Hub."""
    if (path := Path(name).expanduser()).is_file():
        raise UsageError(f"{name} is a file. Give the model's folder.")
    if path.exists():
        return
    if path.is_absolute() or name.startswith(".") or len(path.parts) > 2:
        raise UsageError(f"{name}: no such folder. Check the path.")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HFValidationError

    try:
        hf_hub_download(name, "config.json")
    except (OSError, HFValidationError) as error:
        raise UsageError(f"{name} is not a folder, nor a model on the Hub that loads: {gist(error)}.") from error


def _check_data(name: str) -> None:
    """That there is such a file or folder, unless it may be a glob or the name of a data set on the Hub."""
    if glob.has_magic(name):
        return
    path = Path(name).expanduser()
    if not path.exists() and (len(path.parts) != 2 or path.is_absolute() or path.suffix[1:].isalpha()):
        raise UsageError(f"{path}: no such file. Check the path, or give a data set on the Hub as owner/name.")
