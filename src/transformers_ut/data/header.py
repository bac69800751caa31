"""Where a delimited table starts, below any title, and whether its first row is names or data."""

import re
from collections.abc import Sequence

from .columns import asked_names, fold, is_row_label, names_the_columns
from .request import Request

Record = tuple[int, list[str]]  # the line that a row starts on, and its cells

_MAX_TITLE_ROWS = 20
_NAME = re.compile(r"(#\d* ?)?[^\W\d][\w ./()#%\[\]-]{0,39}(?<!\.)")
_HEADER_WORD = re.compile(
    r"(source|target|src|tgt|input|output|text|sentence|phrase|word|label|question|answer|prompt|date|raw|clean"
    r"|original|translation|normali[sz]ed|before|after|lemma|singular|plural|col|column|field)s?\d*"
    r"|english|german|french|spanish|italian|portuguese|dutch|russian|chinese|japanese|korean|arabic|hindi"
)
_NUMBER = re.compile(r" *[-+]?\d[\d.,]* *")
_JARGON = re.compile(r"source|src|label|_")
_LANGUAGE_CODE = re.compile(r"en|de|fr|es|it|pt|nl|ru|zh|ja|ko|ar|hi|cs|pl|ro|tr|sv|fi")


def find_start(sample: Sequence[Record], request: Request) -> tuple[Record, bool]:
    """The first row of the table, and whether it is a header. The sample has no empty rows."""
    top = sample[:_MAX_TITLE_ROWS]
    if request.header is not False:
        for record in (record for record in top if names_the_columns(record[1], request)):
            if asked_names(record[1], request):
                return record, True
            if not _is_among_data(record, sample):
                if _could_be_data(record, sample):
                    _note_guess(record, True, request)
                return record, True
            request.report._note(
                f"Took line {record[0]} ({_shown(record)}) as data, like the rows above it. "
                "If it holds the column names, give them in `source_column`."
            )
    if request.header is False and not request.wants_pairs:
        return top[0], False

    start = next((record for record in top if _filled(record) > 1), top[0])  # a title fills a single cell
    if request.header is not None:
        return start, request.header
    for record in top:
        is_names = _filled(record) > 1 and all(map(has_header_word, _names(record)))
        if is_names and _after_gap(record, top) and not _is_among_data(record, sample):
            start = record  # what stands above is export details, such as "Exported,2024-01-31"
            break

    is_header = looks_like_header(start, [record for record in sample if record[0] > start[0]])
    _note_guess(start, is_header, request)
    return start, is_header


def _note_guess(record: Record, is_header: bool, request: Request) -> None:
    kind, other = ("column names", "false") if is_header else ("data", "true")
    request.report._note(
        f"Took line {record[0]} ({_shown(record)}) as {kind}. If that is wrong, set `header` to {other}."
    )


def _shown(record: Record) -> str:
    return ", ".join(repr(cell.strip()[:30]) for cell in record[1][:4])


def _is_among_data(record: Record, sample: Sequence[Record]) -> bool:
    """Whether a row of usual names is only one more row: those above it are no title, but like those below."""
    above = [other for other in sample if other[0] < record[0]]
    below = sample[len(above) + 1 :]
    if not above or (_after_gap(record, sample) and below and not _after_gap(below[0], sample)):
        return False
    if _filled(record) == 1:  # one name alone is weak evidence: "question" may be the fifth word of a list
        return True
    if len(above) == 1 and not _could_be_data(record, sample):
        return False
    shapes = {_row_shape(other) for other in [record, *below]}
    alike = [other for other in above if _row_shape(other) in shapes and not all(map(has_header_word, _names(other)))]
    return len(alike) > len(above) / 2


def _could_be_data(record: Record, sample: Sequence[Record]) -> bool:
    """Everyday words, in a table of such words."""
    is_alike = sum(_row_shape(other) == _row_shape(record) for other in sample) > max(1, len(sample) / 2)
    return is_alike and not any(_JARGON.search(fold(name)) for name in _names(record))


def _row_shape(record: Record) -> tuple[tuple[bool, ...], ...]:
    return tuple(_shape(cell) for cell in record[1] if cell.strip())


def looks_like_header(record: Record, body: Sequence[Record]) -> bool:
    """Short names, which stand above numbers, are words that headers use, or are unlike what stands below them."""
    names = _names(record)
    if len(body) > 2 and all(len(name) <= 40 and any(map(str.isalpha, name)) and name[-1] != "." for name in names):
        columns = zip(record[1], *(row for _, row in body), strict=False)
        if any(name.strip() in names and all(map(_NUMBER.fullmatch, cells)) for name, *cells in columns):
            return True
    if not names or not all(_NAME.fullmatch(name) for name in names):
        return False
    if any(map(has_header_word, names)) or all(_LANGUAGE_CODE.fullmatch(fold(name)) for name in names):
        return True
    if len(body) < 2:
        return False
    rows_of_names = sum(all(map(_NAME.fullmatch, _names(row))) for row in body)
    return rows_of_names <= len(body) / 4 or any(
        _shape(cell) not in {_shape(row[index]) for _, row in body if index < len(row)}
        for index, cell in enumerate(record[1])
    )


def _shape(cell: str) -> tuple[bool, ...]:
    cell = cell.strip()
    return bool(_NAME.fullmatch(cell)), " " in cell, "_" in cell, any(map(str.isdigit, cell))


def has_header_word(name: str) -> bool:
    words = fold(name).split("_")
    return len(words) <= 2 and any(_HEADER_WORD.fullmatch(word) for word in words)


def _names(record: Record) -> list[str]:
    return [cell.strip() for cell in record[1] if not is_row_label(cell)]


def _filled(record: Record) -> int:
    return sum(bool(cell.strip()) for cell in record[1])


def _after_gap(record: Record, top: Sequence[Record]) -> bool:
    return all(line != record[0] - 1 for line, _ in top)
