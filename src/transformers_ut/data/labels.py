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
_NUMBER_OR_LIST = re.compile(r"-?\d+(,\d+|(,\d{3})+)?")
_UNIT = re.compile(r"[$€£¥₹₽₩%]|USD|EUR|GBP|CHF")
# How amounts are written, by the mark before the fraction: 1,443.02 and 1.443,02. Either may group with spaces.
_AMOUNTS = {
    point: re.compile(rf"[-+]?(\d{{1,30}}|[1-9]\d{{0,2}}([{group}'\u2019\s]\d{{3}}){{1,9}})([{point}]\d+)?")
    for point, group in (".,", ",.")
}
_CODE = re.compile(r"\d+(\.(0|[1-9]\d*))*")  # of a section or a version
_NO_LABEL = "-"
_PLAIN = {0xA0: " ", 0x202F: " "} | {code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)}  # no-break, full-width
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?[\d.]++""")
_LIST = re.compile(rf"\[(?:\s*+(?:{_ITEM.pattern}),?)*+\s*\]")  # as JSON, Python or NumPy prints one


def problem_type(rows: Dataset) -> str:
    """Transformers' name for what the `label` column holds."""
    kind = rows.features.arrow_schema.field("label").type
    return REGRESSION if pa.types.is_floating(kind) else MULTI if pa.types.is_nested(kind) else SINGLE


def parse_labels(rows: Dataset, kind: str | None, report: Report) -> Dataset:
    """Turn the labels, as they were typed, into those of a problem type. Without one, they show which it is."""
    rows = rows if kind == MULTI else _labelled(rows, report)
    column = rows.with_format("arrow")["label"][:]
    cells = pc.unique(column).to_pylist()
    numbers = _numbers(cells)
    # Where 1,443.02 is the rule, a comma separates no labels.
    amounts = [cell for cell in numbers if not _NUMBER_OR_LIST.fullmatch(cell)]
    are_amounts = kind != MULTI and amounts and 2 * len(numbers) > len(cells)
    lists = [[cell] for cell in cells] if are_amounts else _lists(cells, asked=kind == MULTI)
    # Two spellings of a name are one. A lone odd one stays, since a model may know it so.
    names = {name for items in lists for name in items}
    lists = [[plain if (plain := name.translate(_PLAIN)) in names else name for name in items] for items in lists]
    if kind is None:
        kind = _guess(cells, lists, len(rows))
        if kind != SINGLE or (len(cells) > 10 and len(numbers) == len(cells)):
            what = {SINGLE: "classes", MULTI: "lists of labels", REGRESSION: "scores"}[kind]
            report._note(f"Took labels such as {listed(cells[:3])} as {what}. If that is wrong, set `problem_type`.")
    if kind == SINGLE:
        classes = [items[0] if len(items) == 1 else cell for cell, items in zip(cells, lists, strict=True)]
        numbers, values = _numbers(classes), pa.array(classes)
        spelling = {number: cell for cell, number in numbers.items()}
        if twins := [(cell, spelling[number]) for cell, number in numbers.items() if spelling[number] != cell]:
            report._note(f"Kept {listed(twins[0])} as two classes. If they are one, write them alike.")
    else:
        values = (
            pa.array(lists, pa.list_(pa.string()))
            if kind == MULTI
            else pa.array([_score(cell, numbers) for cell in cells])
        )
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


def _labelled(rows: Dataset, report: Report) -> Dataset:
    """A dash among numbers, or one that is the rarest among named classes, stands for no label, as in SNLI."""
    column = rows.with_format("arrow")["label"][:]
    counts = {each["values"]: each["counts"] for each in pc.value_counts(column).to_pylist()}
    dashes = counts.pop(_NO_LABEL, 0)
    if not dashes or len(counts) < 2 or not all(any(map(str.isalnum, cell)) for cell in counts):
        return rows
    if dashes > min(counts.values()) and len(_numbers(list(counts))) < len(counts):
        return rows
    report._skip(f"the label is {_NO_LABEL!r}", f"row {pc.index(column, _NO_LABEL).as_py() + 1}", dashes)
    report.rows -= dashes
    return rows.select(pc.indices_nonzero(pc.not_equal(column, _NO_LABEL)).to_numpy())


def _guess(cells: list[str], lists: list[list[str]], rows: int) -> str:
    if all(map(_NUMBER_OR_LIST.fullmatch, cells)) and (commas := [cell for cell in cells if "," in cell]):
        raise DataError(
            f"The label {commas[0]!r} could be a number or a list. Set `problem_type` to {REGRESSION} or {MULTI}."
        )
    names = {name for items in lists for name in items}
    numbers = list(_numbers(sorted(names)).values())
    is_numeric = 2 * len(numbers) > len(names)  # so that a stray "NA" is refused, and does not make classes of scores
    has_fractions = is_numeric and not all(number.is_integer() for number in numbers)
    if any(len(items) != 1 for items in lists):
        if has_fractions:
            raise DataError(f"The labels look like several scores a row. Keep one, or set `problem_type` to {MULTI}.")
        return MULTI
    if all(map(_CODE.fullmatch, cells)) and (twins := [c for c in cells if "." in c and f"{c}0" in names]):
        if 2 * len(cells) <= rows:  # as scores, 1.1 and 1.10 would be one
            return SINGLE
        raise DataError(
            f"The labels {twins[0]!r} and '{twins[0]}0' could be two classes or one score. "
            f"Set `problem_type` to {SINGLE} or {REGRESSION}."
        )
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


def _numbers(cells: list[str]) -> dict[str, float]:
    """The cells that are numbers, in the one way of writing them that suits the most. 1,200 alone suits two."""
    unit = next((found[0] for cell in cells if (found := _UNIT.search(cell))), "")
    bare = {cell: cell.translate(_PLAIN).replace(unit, "", 1).strip() for cell in cells}
    plain = {cell: float(text) for cell, text in bare.items() if _NUMBER.fullmatch(text)}
    first, second = (
        {
            cell: float(re.sub(rf"[^-\d{point}]", "", text).replace(",", "."))
            for cell, text in bare.items()
            if written.fullmatch(text)
        }
        for point, written in _AMOUNTS.items()
    )
    return plain if len(first) == len(second) and first != second else max(plain, first, second, key=len)


def _score(cell: str, numbers: dict[str, float]) -> float:
    if cell not in numbers:
        raise DataError(
            f"The label {cell[:40]!r} is not a score such as 1200.5. Mend or remove its rows, or for classes set "
            f"`problem_type` to {SINGLE}."
        )
    return numbers[cell]
