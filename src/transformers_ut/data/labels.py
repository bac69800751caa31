"""What a classifier's labels are: a class for each text, several labels, or a score."""

import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from ..errors import DataError, listed
from .request import Report

PROBLEM_TYPES = SINGLE, MULTI, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
FASTTEXT = "__label__"

_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes", "x"), True) | dict.fromkeys(("0", "0.0", "false", "no", ""), False)
_NUMBER = re.compile(r"[-+]?(\d{1,30}(\.\d*)?|\.\d+)([eE](-\d+|\+?0?\d))?")
_DECIMAL_COMMA, _THOUSANDS = re.compile(r"-?\d+(,\d+)?"), re.compile(r"-?(0|[1-9]\d{0,2}(,\d{3})*)(\.\d+)?")
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?[\d.]++""")
_LIST = re.compile(rf"\[(?:\s*+(?:{_ITEM.pattern}),?)*+\s*\]")  # as JSON, Python or NumPy prints one


def problem_type(rows: Dataset) -> str:
    """Transformers' name for what the `label` column holds."""
    kind = rows.features.arrow_schema.field("label").type
    return REGRESSION if pa.types.is_floating(kind) else MULTI if pa.types.is_nested(kind) else SINGLE


def parse_labels(rows: Dataset, kind: str | None, report: Report) -> Dataset:
    """Turn the labels, as they were typed, into those of a problem type. Without one, they show which it is."""
    column = rows.with_format("arrow")["label"][:]
    cells = pc.unique(column).to_pylist()
    lists = _lists(cells, asked=kind == MULTI)
    if kind is None:
        kind = _guess(cells, lists, len(rows))
        if kind != SINGLE or (len(cells) > 10 and all(map(_NUMBER.fullmatch, cells))):
            what = {SINGLE: "classes", MULTI: "lists of labels", REGRESSION: "scores"}[kind]
            report._note(f"Took labels such as {listed(cells[:3])} as {what}. If that is wrong, set `problem_type`.")
    if kind == SINGLE:
        values = pa.array([items[0] if len(items) == 1 else cell for cell, items in zip(cells, lists, strict=True)])
    else:
        values = pa.array(lists, pa.list_(pa.string())) if kind == MULTI else pa.array(_scores(cells))
    labels = values.take(pc.index_in(column, pa.array(cells)))
    return rows.remove_columns("label").add_column("label", labels, new_fingerprint=f"{rows._fingerprint[:32]}-{kind}")


def marked(names: Sequence[str], cells: Sequence[Any], place: str) -> list[str]:
    """The names of the columns that mark a row as theirs."""
    flags = [_FLAGS.get(str(cell).strip().casefold()) for cell in cells]
    if None in flags:
        name, cell = names[flags.index(None)], cells[flags.index(None)]
        raise DataError(
            f"{place}: column {name!r} holds {cell[:40]!r}. Where `target_column` names several, each must hold 0 or 1."
        )
    return [name for name, flag in zip(names, flags, strict=True) if flag]


def _guess(cells: list[str], lists: list[list[str]], rows: int) -> str:
    commas = [cell for cell in cells if "," in cell]
    if commas and (all(map(_DECIMAL_COMMA.fullmatch, cells)) or all(map(_THOUSANDS.fullmatch, cells))):
        raise DataError(
            f"The label {commas[0]!r} could be a number or a list. Set `problem_type` to {REGRESSION} or {MULTI}."
        )
    names = {name for items in lists for name in items}
    numbers = [float(name) for name in names if _NUMBER.fullmatch(name)]
    is_numeric = 2 * len(numbers) > len(names)  # so that a stray "NA" is refused, and does not make classes of scores
    has_fractions = is_numeric and not all(number.is_integer() for number in numbers)
    if any(len(items) != 1 for items in lists):
        if has_fractions:
            raise DataError(f"The labels look like several scores a row. Keep one, or set `problem_type` to {MULTI}.")
        return MULTI
    # Whole numbers that seldom repeat and leave gaps are amounts, such as prices.
    are_amounts = is_numeric and len(numbers) > max(20, rows / 2) and max(numbers) - min(numbers) > 2 * len(numbers)
    return REGRESSION if has_fractions or are_amounts else SINGLE


def _lists(cells: list[str], asked: bool) -> list[list[str]]:
    """The labels in each distinct cell."""
    if any(cell.startswith(FASTTEXT) for cell in cells):
        return [_names([part.strip(",;| ") for part in cell.split(FASTTEXT)]) for cell in cells]
    if any(map(_LIST.fullmatch, cells)):
        lists = [list(map(_unquoted, _ITEM.findall(cell))) if _LIST.fullmatch(cell) else [cell] for cell in cells]
        width = len(lists[0])
        if width > 1 and all(len(items) == width and _FLAGS.keys() >= set(items) for items in lists):
            return [marked([str(place) for place in range(width)], items, "") for items in lists]
        return list(map(_names, lists))
    mark = next((mark for mark in "|;," if any(mark in cell for cell in cells)), " ")
    lists = [_names(cell.split(mark)) for cell in cells]
    # A class's name may hold a comma or a space too. Labels that combine are fewer than their combinations.
    names = {name for items in lists for name in items}
    stands_alone = not {name for items in lists if len(items) > 1 for name in items}.isdisjoint(cells)
    if mark == " ":
        combine = (stands_alone and 2 * len(names) <= len(cells)) or (asked and len(names) <= len(cells))
    else:
        combine = asked or stands_alone or len(names) < len(cells)
    return lists if combine else [[cell] for cell in cells]


def _names(parts: list[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, parts))))


def _unquoted(item: str) -> str:
    text = item[1:-1] if item[0] in "'\"" else item
    text = text.encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # JSON writes an emoji as two escapes


def _scores(cells: list[str]) -> list[float]:
    if all(map(_DECIMAL_COMMA.fullmatch, cells)) and not all(map(_THOUSANDS.fullmatch, cells)):
        cells = [cell.replace(",", ".") for cell in cells]
    for cell in cells:
        if not _NUMBER.fullmatch(cell):
            raise DataError(
                f"The label {cell[:40]!r} is not a score such as 1200.5. Mend or remove its rows, or for classes set "
                f"`problem_type` to {SINGLE}."
            )
    return list(map(float, cells))
