"""Pairs or inputs, from a user's file to a memory-mapped `Dataset`."""

import os
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator

from datasets import Dataset

from .formats import open_rows
from .report import DataError, Report, count, gist
from .request import Request, Rows
from .store import store
from .text import MAX_ROW_CHARACTERS, too_long

# Kept, since they may be meant, but reported, since a spreadsheet hides them and a model does not ignore them.
_ODD = re.compile("[\x00-\x08\x0a-\x1f\x7f-\xa0\u200b\u202f\ufeff\ufffd\ud800-\udfff]")
_ODD_NAMES = {
    "\n": "a line break",
    "\xa0": "a no-break space",
    "\u202f": "a no-break space",
    "\ufffd": "the mark of a lost character",
}


def read_pairs(
    data: str | os.PathLike[str],
    targets: str | os.PathLike[str] | None = None,
    *,
    source_column: str | int | None = None,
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
        source_column, target_column: A column's name, or its number from 1.
        header: Whether a CSV or TSV file has a row of column names.
        delimiter: The character between its cells.
        encoding: The encoding of a text file. This and the options above are worked out unless given.
        subset, split: The part of a data set to read. The default split is "train".

    Raises:
        DataError: The data is missing, empty, malformed, ambiguous or past a limit.
    """
    request = _request({"source": source_column, "target": target_column}, header, delimiter, encoding)
    return _read(os.fspath(data), None if targets is None else os.fspath(targets), subset, split, request)


def read_inputs(
    data: str | os.PathLike[str],
    *,
    source_column: str | int | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    subset: str | None = None,
    split: str | None = None,
) -> tuple[Dataset, Report]:
    """Read texts into the string column `source`, from what `read_pairs` reads or from a file of one text a line.

    An empty text is kept, so that outputs line up with inputs.
    """
    return _read(os.fspath(data), None, subset, split, _request({"source": source_column}, header, delimiter, encoding))


def _request(
    columns: dict[str, str | int | None], header: bool | None, delimiter: str | None, encoding: str | None
) -> Request:
    delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter  # a real tab is hard to type in a shell
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise DataError(f"{delimiter!r} cannot be a delimiter. Give one character, such as ';', or 'tab'.")
    try:
        "".encode(encoding or "utf-8")
    except LookupError as error:
        raise DataError(f"{encoding!r} is not an encoding. Give one such as utf-8, cp1251 or shift_jis.") from error
    return Request(columns, header, delimiter, encoding)


def _read(
    data: str, targets: str | None, subset: str | None, split: str | None, request: Request
) -> tuple[Dataset, Report]:
    origin = data if targets is None else f"{data} and {targets}"

    def rows() -> Iterator[list[str]]:
        try:
            yield from _clean(open_rows(data, targets, subset, split, request), request, origin)
        except UnicodeError as error:
            raise DataError(
                f"{origin}: cannot decode the text ({gist(error)}). Save it as UTF-8, or set encoding."
            ) from error
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"{origin}: cannot read ({gist(error)}). Check that it is whole and readable.") from error

    return store(rows(), list(request.columns)), request.report


def _clean(rows: Rows, request: Request, origin: str) -> Iterator[list[str]]:
    """Trim and compose the texts, so that what looks the same is the same, and account for every row."""
    report = request.report
    odd_rows: Counter[str] = Counter()
    first_odd: dict[str, str] = {}
    has_text = False
    for place, cells in rows:
        if sum(map(len, cells)) > MAX_ROW_CHARACTERS + len(cells):  # each may still have its line end
            raise too_long(f"{origin}, {place}")
        texts = [unicodedata.normalize("NFC", cell.strip()) for cell in cells]
        if request.wants_pairs and not all(texts):
            report._skip("no target" if texts[0] else "no source" if texts[1] else "empty", place)
            continue
        if odd := _ODD.findall("".join(texts)):
            if any(unicodedata.category(character) == "Cs" for character in odd):
                raise DataError(f"{origin}, {place}: an escape such as \\ud83d is half a character. Mend or remove it.")
            for name in sorted({_ODD_NAMES.get(character, "an invisible character") for character in odd}):
                odd_rows[name] += 1
                first_odd.setdefault(name, place)
        has_text = has_text or bool(texts[0])
        report.rows += 1
        yield texts

    if not has_text:
        wanted = "pairs" if request.wants_pairs else "inputs"
        skips = "".join(f"; {count(number, 'row')} skipped: {reason}" for reason, number in report.skipped.items())
        raise DataError(f"{origin}: found no {wanted}{skips}. Add rows with a {' and a '.join(request.columns)}.")
    for name, number in odd_rows.items():
        report._note(f"Kept {count(number, 'row')} with {name} (first at {first_odd[name]}).")
