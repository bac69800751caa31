"""The values of flags, the flags in a YAML file, and the files of `--import`."""

import importlib.util
import json
import re
import sys
import unicodedata
from argparse import ArgumentTypeError
from importlib.machinery import SourceFileLoader
from pathlib import Path

imported: set[Path] = set()


def boolean(value: str) -> bool:
    if value.lower() not in ("true", "yes", "false", "no"):
        raise ArgumentTypeError(f"must be true or false, got {value!r}")
    return value.lower() in ("true", "yes")


def positive(value: str) -> int:
    if not value.isdecimal() or int(value) < 1:
        raise ArgumentTypeError(f"must be an integer of at least 1, got {value!r}")
    return int(value)


def natural(value: str) -> int:
    if not value.isdecimal():
        raise ArgumentTypeError(f"must be an integer of at least 0, got {value!r}")
    return int(value)


def threshold(value: str) -> float:
    if not 0 < float(value) <= 1:
        raise ArgumentTypeError(f"must be above 0 and at most 1, got {value}")
    return float(value)


def temperature(value: str) -> float:
    if not 0 < float(value) < float("inf"):
        raise ArgumentTypeError(f"must be a number above 0, got {value}")
    return float(value)


def picture(value: str) -> Path:
    path = Path(value).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".html"):
        raise ArgumentTypeError(f"must end in .png, .svg or .html, got {value!r}")
    if not path.parent.is_dir():
        raise ArgumentTypeError(f"there is no folder {path.parent}")
    return path


def text(value: str) -> str:
    """Trimmed and composed, as the texts that the model was trained on."""
    if any(unicodedata.category(character) == "Cs" for character in value):  # how Python keeps undecodable bytes
        raise ArgumentTypeError("is not UTF-8 text")
    return unicodedata.normalize("NFC", value.strip())


def flags_in_file(path: str) -> list[str]:
    """A YAML file of names and values, as the flags that say the same."""
    import yaml

    try:
        content = Path(path).expanduser().read_bytes()
        # YAML would read `no` as false and `007` as 7, so plain values stay text, as flags are.
        plain, typed = yaml.load(content, yaml.BaseLoader), yaml.safe_load(content)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}. Check the path.") from error
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(plain, dict):
        raise ValueError(f"{path} must hold lines such as 'learning_rate: 0.001'.")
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
    """Runs a file as a module, in which saving can find the source of its parts. It hides no other module."""
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise ValueError(f"{file}: no such file to import. Check the path.")
    name = re.sub(r"\W", "_", path.stem)
    while (taken := sys.modules.get(name)) or importlib.util.find_spec(name):
        origin = getattr(taken, "__file__", None) if taken else getattr(importlib.util.find_spec(name), "origin", None)
        if origin and Path(origin).resolve() == path:
            break
        name += "_"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    imported.add(path)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(sys.modules[name])
