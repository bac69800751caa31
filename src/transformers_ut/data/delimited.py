"""CSV and TSV. The `csv` module parses; this file works out the separator and the quoting."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from ..errors import DataError
from .columns import choose_columns, names_the_columns, note_left_out
from .header import Record, find_start
from .request import Request, Rows
from .text import MAX_ROW_CHARACTERS, TextFile

_SAMPLE_ROWS = 200
_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\x1f"  # for a table of one column
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_CELL = r'(?:"(?:[^"]|"")*+"|[^"\t]*+)'
_WELL_QUOTED_TSV = re.compile(rf"{_CELL}(?:\t{_CELL})*+\n?")


def delimited_rows(file: TextFile, request: Request) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    report = request.report
    hint = _EXCEL_HINT.match(file.read(100))
    delimiter = request.delimiter or (hint[1] if hint else _find_delimiter(file, request))
    quoted = not (delimiter == "\t" and _quotes_are_text(file))
    if not quoted:
        report._note(f"Kept the quotation marks in {file} as text, since they do not enclose whole cells.")

    records = _filled_records(file, delimiter, quoted, request, first_line=2 if hint else 1)
    sample = list(islice(records, _SAMPLE_ROWS))
    if not sample:
        return
    (start, first), has_header = find_start(sample, request)
    body = [cells for line, cells in sample if line >= start + has_header]
    if has_header:
        names = [cell.strip() for cell in first]
    else:
        names = [str(i + 1) if any("".join(row[i : i + 1]).strip() for row in body) else "" for i in range(len(first))]
    indices = choose_columns(names, request, file, body)
    unread = [index for index in range(len(names)) if index not in indices]
    left_out: dict[int, str] = {}
    named_width = max((index + 1 for index, name in enumerate(names) if name), default=0)

    for line, cells in chain(sample, records):
        if line < start:
            report._skip("above the table", f"line {line}")
        elif has_header and cells == first:
            if line > start:
                report._skip("the header again", f"line {line}")
        elif len(cells) > len(names) and "".join(cells[named_width:]).strip():
            raise DataError(
                f"{file}, line {line}: {len(cells)} cells where line {start} has {len(names)}. "
                f"Put double quotes around text that holds {delimiter!r}."
            )
        else:
            yield f"line {line}", [cells[index] if index < len(cells) else "" for index in indices]
            for index in unread:
                if index not in left_out and index < len(cells) and cells[index].strip():
                    left_out[index] = cells[index].strip()
    note_left_out(((names[index] or str(index + 1), cell) for index, cell in sorted(left_out.items())), request)


def _filled_records(
    file: TextFile, delimiter: str, quoted: bool, request: Request, first_line: int
) -> Iterator[Record]:
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    lines = islice(file.lines(), first_line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
    line = first_line
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            else:
                request.report._skip("empty", f"line {line}")
            line = first_line + reader.line_num
    except csv.Error as error:
        raise DataError(
            f"{file}, line {line}: a quotation mark opens a cell but does not close it ({error}). "
            'Put the whole cell in quotes and double those inside it: "say ""hi""".'
        ) from error


def _find_delimiter(file: TextFile, request: Request) -> str:
    """The separator that reveals a known header, or else the one that splits the rows most evenly."""
    lines = list(islice(filter(str.strip, file.lines()), _SAMPLE_ROWS))
    tables = {delimiter: _split(lines, delimiter) for delimiter in _DELIMITERS}
    for delimiter, rows in tables.items():
        if any(len(row) > 1 and names_the_columns(row, request) for row in rows[:20]):
            return delimiter
    if not request.wants_pairs and lines and names_the_columns(lines[:1], request):
        return _NO_DELIMITER

    # The file may be one column of prose, whose commas split some rows but not all.
    share = 0.5 if request.wants_pairs else 0.9
    scores = {mark: _evenness(rows) for mark, rows in tables.items() if _widths(rows).total() > share * len(rows)}
    if not scores:
        return _NO_DELIMITER
    best = max(scores.values())
    if "\t" in scores and scores["\t"][0] == best[0]:  # prose has commas, but seldom a tab on every line
        return "\t"
    winners = [delimiter for delimiter, score in scores.items() if score == best]
    if len(winners) > 1:
        raise DataError(f"{file}: both {winners[0]!r} and {winners[1]!r} could separate the columns. Set delimiter.")
    return winners[0]


def _split(lines: Iterable[str], delimiter: str) -> list[list[str]]:
    try:
        return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a quote that never closes: the strict pass will name its line
        return [line.split(delimiter) for line in lines]


def _evenness(rows: list[list[str]]) -> tuple[float, bool]:
    """The share of rows that have the commonest width above one, and whether that width is a pair."""
    width, number = _widths(rows).most_common(1)[0]
    return number / len(rows), width == 2


def _widths(rows: list[list[str]]) -> Counter[int]:
    return Counter(len(row) for row in rows if len(row) > 1)


def _quotes_are_text(file: TextFile) -> bool:
    """Spreadsheets quote the cells of a TSV file, and scripts do not.

    A script's file has the same number of tabs on every line, and quotation marks where no spreadsheet puts them.
    """
    tabs, stray = 0, False
    for line in filter(str.strip, file.lines()):
        tabs = tabs or line.count("\t")
        if line.count("\t") != tabs or (not tabs and line.count('"') % 2):  # a quoted cell runs over lines
            return False
        stray = stray or (tabs > 0 and '"' in line and not _WELL_QUOTED_TSV.fullmatch(line))
    return stray
