"""Which reader a name goes to: the file's first bytes decide, then its extension."""

import re
from pathlib import Path

from ..errors import DataError
from .arrow import parquet_rows
from .columns import names_the_columns
from .conll import tagged_rows
from .delimited import delimited_rows
from .hub import hub_rows
from .layouts import TAGGED, TEXTS
from .records import json_rows
from .request import Request, Rows
from .text import TextFile, aligned_rows, line_rows, open_bytes, text_rows

MAX_FILE_BYTES = 100 * 10**9

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_EXTENSION = re.compile(r"\.[a-z]+", re.IGNORECASE)
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_WORKBOOK_OR_ARCHIVE = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def open_rows(data: str, targets: str | None, subset: str | None, split: str | None, request: Request) -> Rows:
    path = Path(data).expanduser()
    is_hub_name = not path.exists() and _HUB_NAME.fullmatch(data) and not _EXTENSION.fullmatch(path.suffix)
    if targets is None and (is_hub_name or path.is_dir()):
        return hub_rows(str(path) if path.is_dir() else data, subset, split or "train", request)
    _check(path)
    if subset or split:
        raise DataError(f"{path} is a single file, which has no subset or split. Leave them out.")
    if targets is None:
        return _file_rows(path, request)
    target_path = Path(targets).expanduser()
    _check(target_path)
    if any(column is not None for column in request.columns.values()):
        raise DataError("Two aligned files have no columns. Leave out source_column and target_column.")
    return aligned_rows(TextFile(path, request), TextFile(target_path, request))


def _file_rows(path: Path, request: Request) -> Rows:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if _magic(path) == b"PAR1":
        return parquet_rows(path, request)
    if suffix == ".parquet":
        raise DataError(f"{path} is not a Parquet file. Save or download it again.")
    file = TextFile(path, request)
    head = file.read(4096)
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(head):
        return json_rows(file, request)
    if request.layout is TAGGED:
        return tagged_rows(file, request)
    if suffix in (".csv", ".tsv", ".tab") or _is_table(head, request):
        return delimited_rows(file, request)
    return text_rows(file, request) if request.layout is TEXTS else line_rows(file)


def _is_table(head: str, request: Request) -> bool:
    """Whether a file such as `.txt` is more than one input a line. Excel's "Unicode Text" is TSV."""
    if request.wants_pairs or request.delimiter or request.header or request.columns["source"] is not None:
        return True
    first = head.partition("\n")[0].split("\t")
    return len(first) > 1 and names_the_columns(first, request)


def _check(path: Path) -> None:
    if not path.exists():
        raise DataError(f"{path}: no such file. Check the path.")
    if not path.is_file():  # files are read more than once, which a pipe does not allow
        raise DataError(f"{path} is a folder, pipe or device. Give a saved file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(f"{path} is past the limit of {MAX_FILE_BYTES // 10**9} GB for a file. Use a part of it.")
    magic = _magic(path)
    if not magic:
        raise DataError(f"{path} is empty. Save or export it again.")
    if magic in _WORKBOOK_OR_ARCHIVE:
        raise DataError(f"{path} is a workbook or a zip archive. Save the sheet as CSV UTF-8, or unpack the archive.")


def _magic(path: Path) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(4)
