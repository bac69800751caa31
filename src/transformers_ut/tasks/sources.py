"""Finds a task's data: the publisher's files in a folder, or a data set on the Hub."""

from pathlib import Path
from typing import Any

import datasets

from ..data import DataError
from ..data.report import gist


def is_dataset(data: str) -> bool:
    """Whether `data` is a name on the Hub, or a downloaded copy of one, and not a folder of the publisher's files."""
    path = Path(data)
    if path.is_file():
        raise DataError(f"{data} is a file. Unpack it, and give its folder as `data`.")
    if not path.exists() and (path.is_absolute() or data.startswith(".") or len(path.parts) > 2):
        raise DataError(f"{data}: no such folder. Check the path.")
    return not path.exists() or any(path.rglob("*.parquet"))


def dataset(data: str, subset: str | None, split: str, *columns: str) -> Any:
    try:
        rows = datasets.load_dataset(data, subset, split=split)
    except Exception as error:  # the Hub client, the network and the builders share no base class
        raise DataError(
            f"{data} is not a folder of this task's files, nor a data set that loads: {gist(error)}."
        ) from error
    if missing := [name for name in columns if name not in rows.column_names]:
        raise DataError(f"{data} has no column {missing[0]!r}, only {', '.join(rows.column_names)}.")
    return rows


def search(data: str, pattern: str) -> Path | None:
    """The file at any depth in the folder, since archives unpack into folders of their own."""
    return min(Path(data).rglob(pattern), key=lambda path: (len(path.parts), path), default=None)


def find(data: str, pattern: str) -> Path:
    if (path := search(data, pattern)) is None:
        raise DataError(f"{data} holds no {pattern}. Give the folder with this task's unpacked files as `data`.")
    return path


def lines(path: Path) -> list[str]:
    """The lines that hold text."""
    try:
        found = [line.strip() for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8, as the published file is.") from error
    if not found:
        raise DataError(f"{path} is empty.")
    return found
