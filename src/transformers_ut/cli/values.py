"""The values of flags, the flags in a YAML file, and the files of `--import`."""

import json
import math
import sys
import unicodedata
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from ..errors import UsageError

AS_TEXT = "\0"  # which no argument can hold; before a dash, it keeps a text from being taken for a flag


def _number(kind: type, accepted: str, holds: Callable[[float], bool]) -> Callable[[str], float]:
    def number(value: str) -> float:
        if not holds(parsed := kind(value)):
            raise ArgumentTypeError(f"must be {accepted}, got {value}")
        return parsed

    number.__name__ = kind.__name__  # for argparse's "invalid int value"
    return number


positive = _number(int, "an integer of at least 1", lambda value: value >= 1)
natural = _number(int, "an integer of at least 0", lambda value: value >= 0)
port = _number(int, "from 1 to 65535", lambda value: 0 < value < 2**16)
threshold = _number(float, "above 0 and at most 1", lambda value: 0 < value <= 1)
temperature = _number(float, "a number above 0", lambda value: 0 < value < math.inf)


def boolean(value: str) -> bool:
    if value.lower() not in ("true", "yes", "false", "no"):
        raise ArgumentTypeError(f"must be true or false, got {value!r}")
    return value.lower() in ("true", "yes")


def picture(value: str) -> Path:
    path = Path(value).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".html"):
        raise ArgumentTypeError(f"must end in .png, .svg or .html, got {value!r}")
    if not path.parent.is_dir():
        raise ArgumentTypeError(f"there is no folder {path.parent}")
    return path


def folder(value: str) -> str:
    if Path(value).expanduser().is_file():
        raise ArgumentTypeError(f"{value} is a file, and must be a folder")
    return value


def text(value: str) -> str:
    """Composed, as the texts that the model was trained on."""
    if any(unicodedata.category(character) == "Cs" for character in value):  # how Python keeps undecodable bytes
        raise ArgumentTypeError("is not UTF-8 text")
    return unicodedata.normalize("NFC", value.removeprefix(AS_TEXT))


def flags_in_file(path: str) -> list[str]:
    """A YAML file of names and values, as the flags that say the same."""
    import yaml

    try:
        content = Path(path).expanduser().read_bytes()
        # YAML would read `no` as false and `007` as 7, so plain values stay text, as flags are.
        plain, typed = yaml.load(content, yaml.BaseLoader), yaml.safe_load(content)
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(plain, dict):
        raise UsageError(f"{path} must hold lines such as 'learning_rate: 0.001'.")
    flags: list[str] = []
    for name, value in plain.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, list) and name == "import":
            flags += [f"{flag}={file}" for file in value]
        elif isinstance(value, list):
            flags += [flag, *map(str, value)] if value else [f"{flag}=[]"]
        elif typed.get(name) is not None:
            flags.append(f"{flag}={json.dumps(typed[name], default=str) if isinstance(value, dict) else value}")
    return flags


def import_file(file: str) -> None:
    """Runs a file as a module. By its name it hides no other."""
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise UsageError(f"{file}: no such file to import. Check the path.")
    module = ModuleType(f"transformers_ut_import_{len(sys.modules)}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
