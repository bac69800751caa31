"""CoNLL's layout: a word on each line, beside its tags, and a blank line between sentences."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile, islice, pairwise
from operator import not_
from typing import Any

from ..errors import DataError, count
from .columns import choose_columns, fold, names_the_columns, note_left_out, shown
from .delimited import delimited_rows
from .layouts import TAGGED
from .request import FIRST_SPACE, WHOLE_LINES, Request, Rows
from .text import TextFile, blocks, line_rows

_SAMPLE_LINES = 1000
_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_COMMENT = re.compile(r"# ?[\w. ]+ = |# new(doc|par)\b|# id [\w-]{8}")
_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")
_CONLLU = ["ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC"]
_CONLLU_COLUMNS = {"source": "FORM", "target": "UPOS"}
_DOCUMENT_MARK = "-DOCSTART-"
_ENTITY_TAG = re.compile(r"[OBI]|[BIESLU]-\S+")
_WORD_NAMES = {*TAGGED.usual_names("source"), "form"}
_NAME = re.compile(r"[\w #]+")
_SENTENCE_ID = re.compile(r"sent(ence)?_?(#|id|idx|no|num|number)?")


def tagged_rows(file: TextFile, request: Request) -> Rows:
    """The sentences of a text file, which has a word on each line or else a sentence."""
    if request.delimiter == WHOLE_LINES:
        return delimited_rows(file, request)
    lines = [line for line in islice(file.lines(), _SAMPLE_LINES) if not _COMMENT.match(line)]
    filled = [line for line in lines if line.strip() and not line.startswith(_DOCUMENT_MARK)]
    marks = "\t;," if file.suffix == ".csv" else "\t"
    found = (mark for mark in marks if sum(mark in line.strip() for line in filled) > len(filled) / 2)
    delimiter = " " if request.delimiter == FIRST_SPACE else request.delimiter or next(found, " ")
    sample = [cells for line in filled if (cells := _split(line, delimiter))]
    if not sample:
        return iter(())
    width, number = Counter(map(len, sample)).most_common(1)[0]

    # A sentence has spaced words and spaced tags. Where no tags are wanted, an id or a label may stand beside it.
    spaced = [[" " in cell for cell in cells] for cells in sample]
    sentences = sum(all(row[-2:]) if request.wants_pairs else any(row) for row in spaced)
    if delimiter != " " and sentences > len(sample) / 3:
        return delimited_rows(file, replace(request, delimiter=delimiter))
    has_gaps = [] in dropwhile(not_, reversed([_split(line, delimiter) for line in dropwhile(str.isspace, lines)]))
    if not request.wants_pairs and request.columns["source"] is None and not request.delimiter:
        is_even = number > 0.9 * len(sample) and (has_gaps or delimiter != " ")
        if not is_even and file.suffix not in _SUFFIXES:
            request.report._note("Took each line as a sentence, with spaces between its words.")
            return delimited_rows(file, request) if file.suffix in (".csv", ".tsv") else line_rows(file)
        request.report._note("Took each line as a word, with blank lines between sentences.")
    if width == 1 and request.wants_pairs:
        raise DataError(f"{file} has no tags. Give each word a line, with a space or a tab and then its tag.")
    return _sentences(file, delimiter, [cells for cells in sample if len(cells) == width], has_gaps, request)


def _sentences(file: TextFile, delimiter: str, sample: list[list[str]], has_gaps: bool, request: Request) -> Rows:
    width, report = len(sample[0]), request.report
    is_conllu = width == len(_CONLLU) and all(_CONLLU_ID.fullmatch(cells[0]) for cells in sample)
    header = sample[0] if request.header else None
    if request.header is None and not is_conllu and _is_header(sample, request):
        header = sample[0]
        report._note(f"Took {' '.join(header)[:60]!r} as column names. If that is wrong, set `header` to false.")
    body = sample[bool(header) :] or sample
    names = header or (_CONLLU if is_conllu else [str(number + 1) for number in range(width)])
    if not (header and names_the_columns(header, request)):
        given = {role: asked for role, asked in request.columns.items() if asked is not None}
        found = _CONLLU_COLUMNS if is_conllu else _find_columns(names, body, given, request, file)
        request = replace(request, columns={role: given.get(role, found.get(role)) for role in request.columns})
    indices = choose_columns(names, request, file, body)
    unread = [index for index in range(width) if index not in indices]
    taken = " and ".join(f"{role} from column {names[at]}" for role, at in zip(TAGGED.columns, indices, strict=False))
    note_left_out(((names[index], body[0][index]) for index in unread), request, f" Took the {taken}.")
    if 2 * sum(" " in cells[indices[0]] for cells in body) > len(body):
        raise DataError(f"{file} has whole texts, each with one label. Give a tag for each word, or use a classifier.")
    ids = [index for index in unread if _SENTENCE_ID.fullmatch(fold(names[index]))]
    if not ids and not has_gaps:
        ids = [index for index in unread if index < indices[0] and _has_runs([cells[index] for cells in body])][-1:]
    if ids:
        report._note(f"Began a sentence at each new value of column {names[ids[0]]!r}.")

    def words() -> Rows:
        sentence = ""
        for number, line in enumerate(file.lines(), 1):
            place, cells = f"line {number}", _split(line, delimiter)
            if cells[:1] == [_DOCUMENT_MARK] or line.startswith(_DOCUMENT_MARK):
                report._skip("the start of a document", place)
                yield place, []
            elif _COMMENT.match(line) or (line.startswith("# ") and len(cells) != width):
                report._skip("a comment", place)
            elif cells and len(cells) != width:
                raise DataError(
                    f"{file}, {place}: {count(len(cells), 'cell')} where most lines have {width}. Give each word "
                    "a line with all its tags, and use tabs between them if a word holds a space."
                )
            elif cells and is_conllu and not cells[0].isdecimal():
                report._skip("a contraction or an empty node, not a word", place)
            elif ids and not cells:  # a stray empty row, unless the next word has an id
                sentence = ""
            elif cells != header:
                if ids and cells[ids[0]] not in ("", sentence):  # some name it only beside its first word
                    sentence = cells[ids[0]]
                    yield place, []
                yield place, cells and [cells[index] for index in indices]

    return blocks(words(), file)


def _is_header(sample: list[list[str]], request: Request) -> bool:
    """The usual names; or cells unlike those below, where one names the words or stands above entity tags."""
    first, *body = sample
    if names_the_columns(first, request):
        return True
    columns = list(zip(*body, strict=True))
    if not columns or any(map(_ENTITY_TAG.fullmatch, first)):
        return False
    if words := [at for at, name in enumerate(first) if fold(name) in _WORD_NAMES]:
        return all(name not in columns[at] for at, name in enumerate(first) if at not in words)
    return all(map(_NAME.fullmatch, first)) and any(all(map(_ENTITY_TAG.fullmatch, column)) for column in columns)


def _find_columns(
    names: list[str], body: list[list[str]], given: dict[str, Any], request: Request, file: TextFile
) -> dict[str, Any]:
    """The words' column and the tags', by what they hold."""
    fixed = {
        role: choose_columns(names, replace(request, columns={"source": at}), file)[0] for role, at in given.items()
    }
    columns = {at: column for at, column in enumerate(zip(*body, strict=True)) if at != fixed.get("target")}
    entities = [
        at for at, cells in columns.items() if sum(map(bool, map(_ENTITY_TAG.fullmatch, cells))) > 0.9 * len(body)
    ]

    def is_id(at: int) -> bool:  # of a word, or of the sentence or document that it is in
        is_named = _SENTENCE_ID.fullmatch(fold(names[at])) is not None
        return len(names) > 2 and (is_named or all(map(str.isdecimal, columns[at])) or _has_runs(columns[at]))

    named = [at for at in columns if fold(names[at]) in _WORD_NAMES]
    plain = [at for at in columns if at not in entities and not is_id(at)]
    words = fixed.get("source", [*named, *plain, *columns, 0][0])
    if "target" in fixed or not request.wants_pairs:
        return {"source": words + 1}

    if tags := [at for at in entities if at != words]:
        # Noun phrases are marked like entities. Of nested entities, the outer ones come first.
        first = min(tags, key=lambda at: (not {"B-NP", "I-NP"}.isdisjoint(columns[at]), set(columns[at]) == {"O"}))
        return {"source": words + 1, "target": first + 1}
    others = [at for at in columns if at != words]
    others = [at for at in others if at > words or not is_id(at)] or others
    if len(others) > 1:  # lemmas and placeholders are no tags
        echoes = {at: sum(row[at].casefold() == row[words].casefold() for row in body) for at in others}
        others = [at for at in others if len(set(columns[at])) > 1 and echoes[at] < len(body) / 3] or others
    if len(others) > 1:
        cells = shown([(names[at], columns[at][0]) for at in others])
        raise DataError(f"{file}: cannot tell which column holds the tags among {cells}. Set `target_column`.")
    found = columns[others[0]]
    if len(set(found)) > 0.9 * len(found) and (len(found) >= 15 or min(map(len, found)) > 30):
        raise DataError(
            f"{file}: column {shown([(names[others[0]], found[-1])])} holds no tags: its cells do not repeat. "
            "To tag each symbol, put spaces between the symbols and between their tags. Or read the file as pairs."
        )
    return {"source": words + 1, "target": others[0] + 1}


def _has_runs(cells: Sequence[str]) -> bool:
    return sum(cell in ("", before) for before, cell in pairwise(cells)) > len(cells) / 2


def _split(line: str, delimiter: str) -> list[str]:
    """The cells of a line, less the empty ones at its end. Only CSV has quoting: elsewhere `"` is a word."""
    if delimiter == " ":
        return re.findall(r"[^ \t\n]+", line) if line.strip() else []
    cells = next(csv.reader([line], delimiter=delimiter)) if delimiter in (",", ";") else line.split(delimiter)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells
