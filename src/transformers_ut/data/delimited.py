"""CSV, TSV, and lines that some other mark splits."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, pairwise

from ..errors import DataError
from .boards import cells_in_columns
from .columns import choose_columns, names_the_columns, note_left_out
from .header import Record, find_start
from .layouts import SYMBOLS
from .request import FIRST_SPACE, WHOLE_LINES, Request, Rows
from .separators import COMMENT, ONE_COLUMN, find_delimiter, no_separator, quotes_are_text
from .text import MAX_ROW_CHARACTERS, SAMPLE_ROWS, TextFile, too_long

_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_TOTAL = re.compile(r"\s*(grand total|total|sum):?\t\W*\d[\W\d]*", re.IGNORECASE)  # the word, and only numbers


def delimited_rows(file: TextFile, request: Request) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    report = request.report
    hint = _EXCEL_HINT.match(file.read(100))
    delimiter = request.delimiter or (hint[1] if hint else find_delimiter(file, request))
    quoted = len(delimiter) == 1 and not quotes_are_text(file, delimiter, request)
    read = partial(_quoted_records, spaces_count=request.layout is SYMBOLS) if quoted else _plain_records
    records = _filled(read(file, delimiter, 2 if hint else 1), delimiter, request)
    sample = list(islice(records, SAMPLE_ROWS))
    if not sample:
        return
    if size := cells_in_columns([cells for _, cells in sample], request):
        report._note("Took each column as one cell.")
        has_header = any(len(cell.strip()) != 1 for cell in sample[0][1]) if request.header is None else request.header
        for line, cells in chain(sample[has_header:], records):
            text = "".join(cell.strip() for cell in cells)
            yield (
                f"line {line}",
                [text[:size], text[size:]] if request.wants_pairs else [text[: size + len(text) % size]],
            )
        return
    if request.wants_pairs and all(len(cells) == 1 for _, cells in sample):
        raise no_separator(file, request, repr(delimiter))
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

    for (line, cells), (following, _) in pairwise(chain(sample, records, [(0, [])])):
        if line < start:
            report._skip("above the table", f"line {line}")
        elif has_header and cells == first:
            if line > start:
                report._skip("the header again", f"line {line}")
        elif not following and len(body) > 1 and _TOTAL.fullmatch("\t".join(cells)):
            report._skip("a spreadsheet's total", f"line {line}")
        elif len(cells) > len(names) and "".join(cells[named_width:]).strip():
            mend = "Put double quotes around" if quoted else "Mend or remove"
            raise DataError(
                f"{file}, line {line}: {len(cells)} cells where line {start} has {len(names)}. "
                f"{mend} text that holds {delimiter!r}."
            )
        else:
            yield f"line {line}", [cells[index] if index < len(cells) else "" for index in indices]
            for index in unread:
                if index not in left_out and index < len(cells) and cells[index].strip():
                    left_out[index] = cells[index].strip()
    advice = ""
    if not request.wants_pairs and request.columns["source"] is None and not names_the_columns(names, request):
        advice = f" To read whole lines, set `delimiter` to {WHOLE_LINES}."
    note_left_out(((names[index] or str(index + 1), cell) for index, cell in sorted(left_out.items())), request, advice)


def _filled(records: Iterator[Record], delimiter: str, request: Request) -> Iterator[Record]:
    """Without empty rows, or the comments that open a lexicon, which spaces would split like any other line."""
    in_preface = len(delimiter) > 1 and delimiter != WHOLE_LINES
    for line, cells in records:
        if not "".join(cells).strip():
            request.report._skip("empty", f"line {line}")
        elif in_preface := in_preface and bool(COMMENT.match(f"{cells[0]} ")):
            request.report._skip("a comment", f"line {line}")
        else:
            yield line, cells


def _plain_records(file: TextFile, delimiter: str, first_line: int) -> Iterator[Record]:
    for line, text in islice(enumerate(file.lines(), 1), first_line - 1, None):
        text = text.removesuffix("\n")
        if delimiter in (WHOLE_LINES, ONE_COLUMN):
            yield line, [text]
        else:
            yield line, text.split(maxsplit=1) if delimiter == FIRST_SPACE else text.split(delimiter)


def _quoted_records(file: TextFile, delimiter: str, first_line: int, spaces_count: bool) -> Iterator[Record]:
    lines = (text.replace(f'{delimiter} "', f'{delimiter}"') if spaces_count else text for text in file.lines())
    rest = islice(lines, first_line - 1, None)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=not spaces_count, strict=True)
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{file}, line {line}, where a quotation mark opens a cell") from error
        raise DataError(
            f"{file}, line {line}: a quotation mark opens a cell but does not close it ({error}). "
            'Put the whole cell in quotes and double those inside it: "say ""hi""".'
        ) from error
