"""Finds a task's data: the publisher's files in a folder or an archive, or a data set on the Hub."""

import tarfile
import zlib
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HTTPError

from ..data.text import open_bytes
from ..errors import DataError, gist

_PARQUET_BRANCH = "refs/convert/parquet"
_DAMAGED = (OSError, EOFError, zlib.error, tarfile.TarError)


def is_dataset(data: str) -> bool:
    """Whether `data` is a name on the Hub, or a downloaded copy of one, and not the publisher's files."""
    path = Path(data)
    if path.exists():
        return path.is_dir() and any(path.rglob("*.parquet"))
    if path.is_absolute() or data.startswith(".") or len(path.parts) > 2 or {".tar", ".tgz"} & set(path.suffixes):
        raise DataError(f"{data}: no such folder or archive. Check the path, or download it first.")
    return True


def dataset(data: str, subset: str | None, split: str, *columns: str) -> Any:
    try:
        rows = _load(data, subset, split)
    except (OSError, ValueError, RuntimeError, HTTPError, datasets.exceptions.DatasetsError) as error:
        raise DataError(
            f"{data} is not a folder of this task's files, nor a data set that loads: {gist(error)}."
        ) from error
    if missing := [name for name in columns if name not in rows.column_names]:
        raise DataError(f"{data} has no column {missing[0]!r}, only {', '.join(rows.column_names)}.")
    return rows


def _load(name: str, subset: str | None, split: str) -> Any:
    """`datasets` no longer runs loading scripts, but the Hub keeps what such a script made, as Parquet."""
    try:
        return datasets.load_dataset(name, subset, split=split)
    except RuntimeError as error:
        if "scripts are no longer supported" not in str(error):
            raise
    pattern = f"{subset or '*'}/{split}/*.parquet"
    folder = snapshot_download(name, repo_type="dataset", revision=_PARQUET_BRANCH, allow_patterns=pattern)
    if not (files := sorted(map(str, Path(folder).glob(pattern)))):
        raise FileNotFoundError(f"its Parquet copy has no {pattern}. Give the publisher's archive as `data`")
    return datasets.Dataset.from_parquet(files)


def search(data: str | Path, pattern: str) -> Path | None:
    """The file at any depth, since archives unpack into folders of their own. It may still be gzipped, or a tar."""
    root = _folder(Path(data))
    for ending in ("", ".gz", ".tar"):
        if found := min(root.rglob(pattern + ending), key=lambda path: (len(path.parts), path), default=None):
            return _folder(found) if ending == ".tar" else found
    return None


def find(data: str | Path, pattern: str) -> Path:
    if (path := search(data, pattern)) is None:
        raise DataError(f"{data} holds no {pattern}. Give this task's archive, or the folder of its files, as `data`.")
    return path


def _folder(path: Path) -> Path:
    return Path(_unpacked(path.resolve(), path.stat().st_mtime_ns).name) if path.is_file() else path


@cache
def _unpacked(archive: Path, version: int) -> TemporaryDirectory[str]:
    """The cache keeps the folder until the process ends, so all runs of a command share it."""
    folder = TemporaryDirectory()
    try:
        with tarfile.open(archive) as files:
            files.extractall(folder.name, filter="data")
    except _DAMAGED as error:
        folder.cleanup()
        cause = "it is not a whole tar archive" if isinstance(error, tarfile.ReadError) else gist(error)
        raise DataError(f"{archive} does not unpack: {cause}. Download it again, or give a folder.") from error
    return folder


def lines(path: Path) -> list[str]:
    """The lines that hold text."""
    try:
        with open_bytes(path) as stream:
            text = stream.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8, as the published file is.") from error
    except _DAMAGED as error:
        raise DataError(f"{path} cannot be read: {gist(error)}.") from error
    if not (found := [line.strip() for line in text.split("\n") if line.strip()]):
        raise DataError(f"{path} is empty.")
    return found
