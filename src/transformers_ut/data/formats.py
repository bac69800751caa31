"""Which reader a name goes to: the file's first bytes decide, then its extension."""

import re
from pathlib import Path

from ..errors import DataError
from .arrow import parquet_rows
from .columns import fold, names_the_columns
from .conll import tagged_rows
from .delimited import delimited_rows
from .hub import hub_rows
from .layouts import LABELLED, TAGGED, TEXTS
from .records import json_rows
from .request import FIRST_SPACE, WHOLE_LINES, Request, Rows
from .separators import DELIMITERS
from .text import FASTTEXT_LABEL, TextFile, aligned_rows, fasttext_rows, line_rows, open_bytes, suffix_of, text_rows

MAX_FILE_BYTES = 100 * 10**9

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)  # to `datasets`, a bare "csv" is the working directory
_EXTENSION = re.compile(r"\.[a-z]+", re.IGNORECASE)
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_WORKBOOK_OR_ARCHIVE = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_PACKED = re.compile(rb"\xfd7zXZ|BZh\d1AY|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar[\0 ]", re.DOTALL)


def open_rows(data: str, targets: str | None, request: Request) -> Rows:
    path = Path(data).expanduser()
    is_hub_name = not path.exists() and _HUB_NAME.fullmatch(data) and not _EXTENSION.fullmatch(path.suffix)
    if targets is None and (is_hub_name or path.is_dir()):
        return hub_rows(str(path.absolute()) if path.is_dir() else data, request)
    _check(path)
    if request.subset or request.split:
        raise DataError(f"{path} is a single file, with no parts. Leave out `subset` and `split`.")
    if targets is None:
        return _file_rows(path, request)
    target_path = Path(targets).expanduser()
    _check(target_path)
    if any(column is not None for column in request.columns.values()):
        raise DataError("Two aligned files have no columns. Leave out `source_column` and `target_column`.")
    request.note_unused("an aligned file", "header", "delimiter")
    return aligned_rows(TextFile(path, request), TextFile(target_path, request))


def _file_rows(path: Path, request: Request) -> Rows:
    suffix = suffix_of(path)
    if suffix == ".parquet" or _magic(path).startswith(b"PAR1"):
        request.note_unused("Parquet", "header", "delimiter", "encoding", "paragraphs")
        return parquet_rows(path, request)
    file = TextFile(path, request)
    head = file.read(4096)
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(head):
        request.note_unused("JSON", "header", "delimiter", "paragraphs")
        return json_rows(file, request)
    if request.layout is TAGGED:
        return tagged_rows(file, request)
    if request.layout is LABELLED and _is_fasttext(file, request):
        request.note_unused("fastText's layout", "header")
        return fasttext_rows(file, request)
    if suffix in (".csv", ".tsv", ".tab") or _is_table(file, request):
        request.note_unused("a table", "paragraphs")
        return delimited_rows(file, request)
    if request.layout is TEXTS:
        return text_rows(file, request)
    if not request.delimiter and any("\t" in line.strip() for line in head.splitlines()):
        request.report._note("Kept the tabs as text. If they separate columns, set `delimiter` to tab.")
    return line_rows(file)


def _is_fasttext(file: TextFile, request: Request) -> bool:
    """Whether labels stand among the words of a line, and not in a cell of a table."""
    labels = FASTTEXT_LABEL.findall(next(filter(str.strip, file.lines()), ""))
    is_table = request.delimiter not in (None, FIRST_SPACE) or any(request.columns.values())
    return bool(labels) and not is_table and not re.search(r"[,;|]", "".join(labels))


def _is_table(file: TextFile, request: Request) -> bool:
    """Whether a file such as `.txt` is more than one input a line. Excel's "Unicode Text" is TSV."""
    if request.wants_pairs or request.header or request.columns["source"] is not None:
        return True
    if request.delimiter:
        return request.delimiter != WHOLE_LINES
    lines = file.sample()
    for mark in DELIMITERS:
        first = "".join(lines[:1]).split(mark)
        is_pair = mark == "\t" or request.layout.usual_names("target") & set(map(fold, first))
        if len(first) > 1 and is_pair and names_the_columns(first, request):
            return True
    return request.layout is not TEXTS and {line.strip().count("\t") for line in lines} == {1}


def _check(path: Path) -> None:
    if not path.exists():
        raise DataError(f"{path}: no such file. Check the path, or give a data set on the Hub as owner/name.")
    if not path.is_file():  # files are read more than once, which a pipe does not allow
        raise DataError(f"{path} is a folder, pipe or device. Give a saved file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(f"{path} is past the limit of {MAX_FILE_BYTES // 10**9} GB for a file. Use a part of it.")
    if not (magic := _magic(path)):
        raise DataError(f"{path} is empty. Save or export it again.")
    if magic.startswith(_WORKBOOK_OR_ARCHIVE):
        raise DataError(f"{path} is a workbook or a zip archive. Save the sheet as CSV UTF-8, or unpack the archive.")
    if _PACKED.match(magic):
        raise DataError(f"{path} is an archive, or is compressed by other means than gzip. Unpack it first.")


def _magic(path: Path) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(512)
