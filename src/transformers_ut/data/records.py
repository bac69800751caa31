"""Records, which may be chats: those of JSON Lines, which streams, and of JSON, which is parsed whole."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from ..errors import DataError, listed
from .chat import Number, chat_columns, chat_fields, chat_rows, is_chat
from .columns import choose_columns, note_left_out
from .labels import SINGLE
from .layouts import TAGGED
from .request import Request, Rows
from .text import MAX_ROW_CHARACTERS, SAMPLE_ROWS, TextFile

MAX_JSON_CHARACTERS = 250_000_000

_Records = Iterator[tuple[str, Any]]  # each with its place
# Numbers keep their spelling, so 1.10 is not 1.1. NaN is how pandas writes a missing value.
_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None, strict=False)


def json_rows(file: TextFile, request: Request) -> Rows:
    return record_rows(_lines(file, request) if _is_json_lines(file) else _document(file, request), request, file, {})


def record_rows(values: _Records, request: Request, origin: object, classes: dict[str, dict[str, str]]) -> Rows:
    """`classes` has the names of the labels, for each field that holds their numbers."""
    records = ((place, {"messages": value} if is_chat(value) else value) for place, value in values)
    first = list(islice(records, SAMPLE_ROWS))
    if chat := chat_columns((value for _, value in first if isinstance(value, dict)), request):
        yield from chat_rows(chain(first, records), chat, request)
        return
    sample = [dict(_fields(value)) for _, value in first]
    if not (names := list(dict.fromkeys(chain(*sample)))):
        return
    rows = [list(map(fields.get, names)) for fields in sample]
    wanted = [names[index] for index in choose_columns(names, request, origin, rows)]
    lists = wanted[len(wanted) - request.list_cells :]
    spelling = {wanted[-1]: classes.get(wanted[-1])} if lists and not request.label_columns else {}
    if any(spelling.values()) and not any(isinstance(fields.get(wanted[-1]), list) for fields in sample):
        request.problem_type = request.problem_type or SINGLE
    left_out: dict[str, Any] = {}
    for place, value in chain(first, records):
        fields, at = dict(_fields(value)), f"{origin}, {place}"
        yield place, [_cell(fields.pop(name, None), name, at, name in lists, spelling.get(name)) for name in wanted]
        if len(left_out) <= SAMPLE_ROWS:
            left_out |= {k: v for k, v in fields.items() if (v or v is False) and k not in left_out}
    note_left_out(left_out.items(), request)


def _is_json_lines(file: TextFile) -> bool:
    """Whether a second value follows the first. Extensions do not tell: each form is often given the other's."""
    head = file.read(2 * MAX_ROW_CHARACTERS).strip()
    try:
        return _DECODER.raw_decode(head)[1] < len(head) and head.startswith(("{", "[", '"'))
    except (json.JSONDecodeError, RecursionError):
        return head.startswith('{"') and file.path.suffix.lower() == ".jsonl"


def _lines(file: TextFile, request: Request) -> _Records:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield f"line {number}", _parse(line.rstrip().removesuffix(","), file, number)
        else:
            request.report._skip("empty", f"line {number}")


def _document(file: TextFile, request: Request) -> _Records:
    if len(text := file.read(MAX_JSON_CHARACTERS + 1)) > MAX_JSON_CHARACTERS:
        raise DataError(f"{file} is past JSON's limit of {MAX_JSON_CHARACTERS // 10**6} MB. Save it as JSON Lines.")
    if text.strip():
        for number, value in enumerate(_records_in(_parse(text, file, 1), file, request), 1):
            yield f"record {number}", value


def _parse(text: str, file: TextFile, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        found = error.doc[error.pos :][:20].partition("\n")[0]
        raise DataError(
            f"{file}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg.removesuffix(' at')} at "
            f"{found!r}). Check for a comment, a code fence, a comma after the last item or a cut-off end."
        ) from error
    except RecursionError as error:
        raise DataError(f"{file}, line {first_line}: the JSON is nested too deeply. Use flat records.") from error


def _records_in(document: Any, file: TextFile, request: Request) -> Iterable[Any]:
    """The records of a list, of a list under one key, of a list for each column, or of what pandas writes."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) and not is_chat(document) else [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return (dict(zip(map(str, document["columns"]), row, strict=False)) for row in document["data"])
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if any(map(is_chat, lists.values())):
        return [document]
    if request.layout is TAGGED and any(value and isinstance(value[0], str) for value in lists.values()):
        return [document]
    tables = [key for key, value in lists.items() if value and isinstance(value[0], dict | list)]
    if len(tables) > 1:
        raise DataError(f"{file} holds several lists of records: {', '.join(tables)}. Save each in its own file.")
    if tables:
        if others := [key for key in document if key != tables[0]]:
            request.report._note(f"Read the records under {tables[0][:40]!r}, and left out {listed(others)}.")
        return lists[tables[0]]
    if len(lists) == len(document):
        if len({len(column) for column in lists.values()}) > 1:
            lengths = ", ".join(f"{key} has {len(column):,}" for key, column in lists.items())
            raise DataError(f"{file}: the lists differ in length ({lengths}). Give each one item for every pair.")
        return (dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True))
    if all(isinstance(column, dict) and all(map(str.isdecimal, column)) for column in document.values()):
        rows = dict.fromkeys(chain.from_iterable(document.values()))
        return ({name: column.get(row) for name, column in document.items()} for row in rows)
    return [document]


def _fields(record: Any) -> Iterator[tuple[str, Any]]:
    """A record's values by name. A nested one is named by its path, and a list's items by their numbers."""
    if not isinstance(record, dict):
        yield from ((str(i), item) for i, item in enumerate(record if isinstance(record, list) else [record], 1))
        return
    for name, value in record.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{inner}", item) for inner, item in _fields(value))
        elif is_chat(value):
            yield from chat_fields(name, value).items()
        else:
            yield name, value


def _cell(value: Any, name: str, place: str, may_be_list: bool, spelling: dict[str, str] | None) -> Any:
    if may_be_list and isinstance(value, list):
        return [_cell(item, name, place, False, spelling) for item in value]
    if isinstance(value, list | tuple | dict):
        raise DataError(f"{place}: {name!r} holds several values. Join them into one text.")
    if isinstance(value, bytes):  # how some programs write text to Parquet
        return value.decode()
    text = "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
    return spelling.get(text, text) if spelling else text
