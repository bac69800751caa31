"""What separates the cells of a text file, and whether its quotation marks enclose cells or are text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from itertools import dropwhile

from ..errors import DataError
from .columns import names_the_columns
from .header import has_header_word, looks_like_header
from .request import WHOLE_LINES, Request
from .text import TextFile

DELIMITERS = "\t,;|"
ONE_COLUMN = "\x1f"  # `csv` needs some delimiter to undo the quoting
COMMENT = re.compile(r"(;;;|#|//)\s")

_CELL = r'(?:"(?:[^"]|"")*+"|[^"\t]*+)'
_WELL_QUOTED_TSV = re.compile(rf"{_CELL}(?:\t{_CELL})*+\n?")


def find_delimiter(file: TextFile, request: Request) -> str:
    """The separator that reveals a known header, or else the one that splits the rows most evenly."""
    lines = file.sample()
    for delimiter in DELIMITERS:
        if any(len(row) > 1 and names_the_columns(row, request) for row in _split(lines, delimiter)[:20]):
            return delimiter
    if not lines or (not request.wants_pairs and names_the_columns(lines[:1], request)):
        return ONE_COLUMN

    lines = list(dropwhile(COMMENT.match, lines)) or lines
    tables = {delimiter: _split(lines, delimiter) for delimiter in DELIMITERS}
    if all("\t" in line for line in lines[1:]):  # whatever its quotation marks would join
        tables["\t"] = [line.split("\t") for line in lines]
    # The file may be one column of prose, whose commas split some rows but not all.
    share = 0.5 if request.wants_pairs else 0.9
    scores = {mark: _evenness(rows) for mark, rows in tables.items() if _widths(rows).total() > share * len(rows)}
    if not request.wants_pairs and request.columns["source"] is None:
        for mark in [mark for mark in ",;" if mark in scores and _is_punctuation(mark, lines, tables[mark])]:
            del scores[mark]
            if not scores:
                request.report._note(
                    f"Kept each {mark!r} as text. If it separates columns, set `delimiter` to {mark!r}."
                )
    if not scores:
        if request.wants_pairs:
            raise no_separator(file, request, "a tab, a comma, a semicolon and a bar")
        return ONE_COLUMN
    best = max(scores.values())
    if "\t" in scores and scores["\t"][0] == best[0]:  # prose has commas, but seldom a tab on every line
        return "\t"
    if scores.get(";") == (best[0], False) and not re.search(r"\D,|,\D", "".join(lines)):  # decimal commas
        return ";"
    winners = [delimiter for delimiter, score in scores.items() if score == best]
    if len(winners) > 1:
        raise DataError(f"{file}: both {winners[0]!r} and {winners[1]!r} could separate the columns. Set `delimiter`.")
    return winners[0]


def no_separator(file: TextFile, request: Request, tried: str) -> DataError:
    """The refusal of pairs in one column, with the delimiter that would split them if there is one."""
    lines = [line.strip() for line in dropwhile(COMMENT.match, file.sample())]
    signs = [f" {word} " for word in "".join(lines[:1]).split()[1:50] if not word.isalnum()]
    marks = [mark for mark in [*DELIMITERS, *signs, "  "] if all(line.count(mark) == 1 for line in lines)]
    if lines and marks:
        mend = f"Set `delimiter` to {'tab' if marks[0] == chr(9) else repr(marks[0])} to split each line there"
    elif sum(" " in line for line in lines) > len(lines) / 2:
        mend = "Set `delimiter` to space to split each line after its first word"
    else:
        mend = "Set `delimiter` to what stands between them"
    target = request.layout.columns[1]
    return DataError(
        f"{file}: found no separator between a source and its {target} (tried {tried}). "
        f"{mend}, or give the {target}s in a second file."
    )


def quotes_are_text(file: TextFile, delimiter: str, request: Request) -> bool:
    """Spreadsheets quote cells. Scripts that write tabs, and people who type a list, do not."""
    if delimiter not in ("\t", ONE_COLUMN) or not any('"' in line for line in file.lines()):
        return False
    try:
        joined = ""
        for row in csv.reader(file.lines(), delimiter=delimiter, skipinitialspace=True, strict=True):
            if len(row) == 1 and "\n" in row[0]:
                joined = joined or row[0]
        is_text = _has_stray_quotes(file) if delimiter == "\t" else _is_speech(joined, file, request)
    except csv.Error:
        is_text = True
    if is_text:
        request.report._note(f"Kept the quotation marks in {file} as text, since they do not enclose whole cells.")
    elif joined or file.suffix != ".csv":
        mend = f" To read each line as it is, set `delimiter` to {WHOLE_LINES}." * (delimiter == ONE_COLUMN)
        request.report._note(f"Took quotation marks around a cell of {file} as quoting, not as text.{mend}")
    return is_text


def _has_stray_quotes(file: TextFile) -> bool:
    """Quotation marks where no spreadsheet puts them, on lines that each have all the tabs of a row."""
    tabs = next((line.count("\t") for line in file.lines() if "\t" in line.strip()), 0)
    return {line.count("\t") for line in file.lines() if '"' in line and not _WELL_QUOTED_TSV.fullmatch(line)} == {tabs}


def _is_speech(joined: str, file: TextFile, request: Request) -> bool:
    """Whether lines between quotation marks are someone's words, and not one cell of a spreadsheet's column."""
    if not joined or request.header or names_the_columns([next(file.lines())], request):
        return False
    return file.suffix != ".csv" or joined[0] == joined[-1] == " "


def _is_punctuation(mark: str, lines: list[str], rows: list[list[str]]) -> bool:
    """Whether a mark that splits nearly every line of inputs belongs to their text, as in "Friday, 9 June"."""
    records = [(number, row) for number, row in enumerate(rows) if len(row) > 1]
    if all(len(cell.split()) < 3 for cell in records[0][1]) and looks_like_header(records[0], records[1:]):
        return False
    is_named = any(len(row[0].split()) == 1 and has_header_word(row[0]) for row in rows[: records[0][0]])
    text = "".join(lines)
    if is_named:  # one name stands for one column, so "1,200" is a number
        text = re.sub(r"(?<=\d),(?=\d{1,3}(?![\d/-]))", "", text)
    if re.search(rf'{mark}\S|"{mark}|{mark} "[^"]*"$|[.?!]{mark} [A-Z]', text, re.MULTILINE):
        return False
    return is_named or any(" " in cell.strip() for _, row in records for cell in row)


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
