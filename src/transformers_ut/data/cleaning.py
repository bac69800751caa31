"""Cells to the rows of a data set. What looks the same becomes the same, and every row is accounted for."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import DataError, count
from .boards import symbol_rows
from .labels import marked
from .layouts import JOINER, LABELLED, SYMBOLS, TAGGED, TEXTS
from .request import Request, Rows
from .symbols import check_row
from .text import MAX_ROW_CHARACTERS, too_long

# Kept, since they may be meant, but reported, since a spreadsheet hides them and a model does not ignore them.
_ODD = re.compile("[\x00-\x08\x0a-\x1f\x7f-\xa0\u200b\u202f\ufeff\ufffd\ud800-\udfff\uff10-\uff19]")
_ODD_NAMES = {"\n": "a line break", "\ufffd": "the mark of a lost character"}
_ODD_NAMES |= dict.fromkeys("\xa0\u202f", "a no-break space")
_ODD_NAMES |= dict.fromkeys(map(chr, range(0xFF10, 0xFF1A)), "a full-width digit")
_PRINTED_LIST = re.compile(r"""\[['"].*['"]\]""", re.DOTALL)  # what pandas and `datasets` put in a CSV file


def clean(rows: Rows, request: Request, origin: str) -> Iterator[dict[str, Any]]:
    report, layout, wants_pairs = request.report, request.layout, request.wants_pairs
    source, target = layout.columns
    odd_rows: Counter[str] = Counter()
    first_odd: dict[str, str] = {}
    has_text = False
    for place, cells in symbol_rows(rows, request, origin) if layout is SYMBOLS else rows:
        row: list[Any]
        if layout is TAGGED:
            row = _sentence(cells, request, f"{origin}, {place}")
            text = " ".join(item for items in row for item in items)
        else:
            if names := request.label_columns:
                cells = [*cells[: -len(names)], marked(names, cells[-len(names) :], f"{origin}, {place}")]
            parts = _texts(cells, strip=layout is not SYMBOLS)
            sources = parts[: len(parts) - wants_pairs]
            row = [_joined(sources), *parts[len(sources) :]]
            text = "".join(row)
        if len(text) > MAX_ROW_CHARACTERS:
            raise too_long(f"{origin}, {place}")
        if (wants_pairs or layout is TEXTS) and not all(row):
            report._skip(f"no {target}" if row[0] else f"no {source}" if row[-1] else "empty", place)
            continue
        if layout is SYMBOLS and row[0]:
            check_row(list(map(str, row)), request.grid_shape, f"{origin}, {place}")
        if odd := _ODD.findall(text):
            if any(unicodedata.category(character) == "Cs" for character in odd):
                raise DataError(f"{origin}, {place}: an escape such as \\ud83d is half a character. Mend or remove it.")
            for name in sorted({_ODD_NAMES.get(character, "an invisible character") for character in odd}):
                odd_rows[name] += 1
                first_odd.setdefault(name, place)
        has_text = has_text or bool(row[0])
        report.rows += 1
        named = dict(zip(layout.columns, row, strict=False))
        yield {"pair": sources, **named} if layout is LABELLED and len(sources) == 2 else named

    if not has_text:
        wanted = layout.noun if wants_pairs or layout is TEXTS else "inputs"
        skips = "".join(f"; {count(number, 'row')} skipped: {reason}" for reason, number in report.skipped.items())
        columns = " and ".join(f"their {name}" for name in layout.columns[: len(request.columns)])
        raise DataError(f"{origin}: found no {wanted}{skips}. Add rows with {columns}.")
    for name, number in odd_rows.items():
        report._note(f"Kept {count(number, 'row')} with {name} (first at {first_odd[name]}).")


def _texts(cells: Sequence[Any], strip: bool) -> list[str]:
    if isinstance(cells[-1], list):  # labels are all text until the last row shows what they are
        cells = [*cells[:-1], json.dumps(cells[-1], ensure_ascii=False)]
    return [unicodedata.normalize("NFC", cell.strip() if strip else cell) for cell in cells]


def _joined(parts: list[str]) -> str:
    """An empty part before the last keeps its place."""
    last = max((index for index, part in enumerate(parts) if part), default=0)
    return JOINER.join(parts[: last + 1]).strip() if last else parts[0]


def _sentence(cells: Sequence[str | list[str]], request: Request, place: str) -> list[list[str]]:
    if isinstance(cells[0], str) and _PRINTED_LIST.fullmatch(cells[0].strip()):
        raise DataError(f"{place}: the words are a list printed as text. Save the data as JSON Lines or Parquet.")
    row = [
        [unicodedata.normalize("NFC", item.strip() or item) for item in (c.split() if isinstance(c, str) else c)]
        for c in cells
    ]
    if not request.wants_pairs or not all(map(any, row)):
        return [items if any(items) else [] for items in row]
    words, tags = row
    if len(words) != len(tags) or not all(tags):
        raise DataError(
            f"{place}: {count(len(words), 'word')} but {count(sum(map(bool, tags)), 'tag')}. Give each word one tag."
        )
    # IOB1 marks a beginning only where two entities touch. One scheme lets files of either kind share their labels.
    for index, tag in enumerate(tags):
        if tag.startswith("I-") and (index == 0 or tags[index - 1] not in (tag, f"B{tag[1:]}")):
            tags[index] = f"B{tag[1:]}"
            request.report._note("Turned I- into B- where an entity begins, so that the tags are IOB2.")
    return row
