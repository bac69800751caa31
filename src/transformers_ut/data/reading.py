"""From a user's file to a memory-mapped `Dataset`: a reader for each head, and one for inputs alone."""

import os
import zlib
from collections.abc import Iterator
from typing import Any, Literal

import pyarrow as pa
from datasets import Dataset

from ..errors import DataError, gist
from .cleaning import clean
from .formats import open_rows
from .layouts import LABELLED, PAIRS, TAGGED, TEXTS
from .report import Report
from .request import Columns, Request
from .store import store

_Name = str | os.PathLike[str]
_LAYOUTS = {"pairs": PAIRS, "labelled": LABELLED, "tagged": TAGGED, "texts": TEXTS}


def read_pairs(
    data: _Name,
    targets: _Name | None = None,
    *,
    source_column: Columns = None,
    target_column: str | int | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    subset: str | None = None,
    split: str | None = None,
) -> tuple[Dataset, Report]:
    """Read pairs of texts into the string columns `source` and `target`. A row that lacks either is skipped.

    Args:
        data: A CSV, TSV, JSON Lines, JSON or Parquet file, a data set's folder, or its name on the Hub.
        targets: A text file whose lines answer the lines of `data`.
        source_column, target_column: A column's name, or its number from 1. A source can span several: give a
            list, or names with commas between them. Its parts are joined with " | ".
        header: Whether a CSV or TSV file has a row of column names.
        delimiter: What stands between its cells: a character, a longer mark such as " => ", "tab", "space" (the
            first on each line) or "none".
        encoding: The encoding of a text file. This and the options above are worked out unless given.
        subset, split: The part of a data set to read. The default split is "train".

    Raises:
        DataError: The data is missing, empty, malformed, ambiguous or past a limit.
    """
    request = Request(PAIRS, {"source": source_column, "target": target_column}, header, delimiter, encoding)
    return _read(data, targets, subset, split, request)


def read_labelled(
    data: _Name,
    targets: _Name | None = None,
    *,
    source_column: Columns = None,
    target_column: str | int | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    subset: str | None = None,
    split: str | None = None,
) -> tuple[Dataset, Report]:
    """Read texts and their classes into the string columns `source` and `label`. The options are `read_pairs`'s."""
    request = Request(LABELLED, {"source": source_column, "target": target_column}, header, delimiter, encoding)
    return _read(data, targets, subset, split, request)


def read_tagged(
    data: _Name,
    targets: _Name | None = None,
    *,
    source_column: str | int | None = None,
    target_column: str | int | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    subset: str | None = None,
    split: str | None = None,
) -> tuple[Dataset, Report]:
    """Read sentences into `words` and `tags`, two lists of strings of one length. IOB1 tags become IOB2.

    A text file has CoNLL's layout, with the word in the first column and the tag in the last unless others are chosen.
    Elsewhere a row is a sentence, with lists or with spaces between the items. The options are `read_pairs`'s.
    """
    request = Request(TAGGED, {"source": source_column, "target": target_column}, header, delimiter, encoding)
    return _read(data, targets, subset, split, request)


def read_texts(
    data: _Name,
    *,
    source_column: Columns = None,
    paragraphs: bool | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    subset: str | None = None,
    split: str | None = None,
) -> tuple[Dataset, Report]:
    """Read texts for a causal model into the string column `source`. Empty ones are skipped.

    In plain text, a text is a line or, with `paragraphs`, all the lines up to a blank one. Unless told, a file with
    blank lines all through it is read by paragraphs. The other options are `read_pairs`'s.
    """
    request = Request(TEXTS, {"source": source_column}, header, delimiter, encoding, paragraphs)
    return _read(data, None, subset, split, request)


def read_inputs(
    data: _Name,
    *,
    like: Literal["pairs", "labelled", "tagged", "texts"] = "pairs",
    source_column: Columns = None,
    header: bool | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    subset: str | None = None,
    split: str | None = None,
) -> tuple[Dataset, Report]:
    """Read texts into the string column `source`, from a file of one text a line or from what another reader reads.

    `like` names that reader, so that the same columns are chosen; "tagged" gives `words` in place of `source`.
    An empty text is kept, so that outputs line up with inputs.
    """
    if like not in _LAYOUTS:
        raise DataError(f"{like!r} is not a kind of data. Choose from {', '.join(_LAYOUTS)}.")
    layout = PAIRS if like == "texts" else _LAYOUTS[like]  # a prompt is a line, even an empty one
    return _read(data, None, subset, split, Request(layout, {"source": source_column}, header, delimiter, encoding))


def _read(
    data: _Name, targets: _Name | None, subset: str | None, split: str | None, request: Request
) -> tuple[Dataset, Report]:
    name, targets_name = os.fspath(data), None if targets is None else os.fspath(targets)
    origin = name if targets is None else f"{name} and {targets_name}"

    def rows() -> Iterator[list[Any]]:
        try:
            yield from clean(open_rows(name, targets_name, subset, split, request), request, origin)
        except UnicodeError as error:
            cause = gist(error)
            if isinstance(error, UnicodeDecodeError):  # its position counts from a buffer's start, not the file's
                near = error.object[max(0, error.start - 20) : error.end + 20].decode(error.encoding, "replace")
                cause = f"not {error.encoding} near {near!r}"
            raise DataError(
                f"{origin}: cannot decode the text ({cause}). Save it as UTF-8, or set `encoding`."
            ) from error
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"{origin}: cannot read ({gist(error)}). Check that it is whole and readable.") from error

    cell = pa.list_(pa.string()) if request.layout is TAGGED else pa.string()
    schema = pa.schema([(column, cell) for column in request.layout.columns[: len(request.columns)]])
    return store(rows(), schema), request.report
