"""CoNLL's layout: a word on each line, beside its tags, and a blank line between sentences."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice

from ..errors import DataError, count
from .columns import choose_columns, fold, names_the_columns, note_left_out
from .delimited import delimited_rows
from .request import FIRST_SPACE, WHOLE_LINES, Columns, Request, Rows
from .text import MAX_ROW_CHARACTERS, TextFile, line_rows, too_long

_SAMPLE_LINES = 1000
_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_COMMENT = re.compile(r"# ?[\w. ]+ = |# new(doc|par)\b|# id [\w-]{8}")
_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")
_CONLLU = ["ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC"]
_DOCUMENT_MARK = "-DOCSTART-"
_ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
_SENTENCE_ID = re.compile(r"sent(ence)?_?(#|id|idx|no|num|number)?")


def tagged_rows(file: TextFile, request: Request) -> Rows:
    """The sentences of a text file, which has a word on each line or else a sentence."""
    lines = [line for line in islice(file.lines(), _SAMPLE_LINES) if not _COMMENT.match(line)]
    filled = [line for line in lines if line.strip() and not line.startswith(_DOCUMENT_MARK)]
    if not filled:
        return iter(())
    if request.delimiter == WHOLE_LINES:
        return delimited_rows(file, request)
    marks = "\t;," if file.suffix == ".csv" else "\t"
    found = (mark for mark in marks if sum(mark in line.strip() for line in filled) > len(filled) / 2)
    delimiter = " " if request.delimiter == FIRST_SPACE else request.delimiter or next(found, " ")
    sample = [cells for line in filled if (cells := _split(line, delimiter))]
    if not sample:
        return iter(())
    width, number = Counter(map(len, sample)).most_common(1)[0]

    if delimiter != " " and sum(all(" " in cell for cell in cells[-2:]) for cells in sample) > len(sample) / 3:
        return delimited_rows(file, replace(request, delimiter=delimiter))
    if not request.wants_pairs and request.columns["source"] is None and not request.delimiter:
        has_gaps = "\n\n" in re.sub(r"[^\S\n]", "", "".join(lines)).strip()
        is_even = number > 0.9 * len(sample) and (has_gaps or delimiter != " ")
        if not is_even and file.suffix not in _SUFFIXES:
            request.report._note("Took each line as a sentence, with spaces between its words.")
            return delimited_rows(file, request) if file.suffix in (".csv", ".tsv") else line_rows(file)
        request.report._note("Took each line as a word, with blank lines between sentences.")
    if width == 1 and request.wants_pairs:
        raise DataError(f"{file} has no tags. Give each word a line, with a space or a tab and then its tag.")
    return _sentences(file, delimiter, [cells for cells in sample if len(cells) == width], request)


def _sentences(file: TextFile, delimiter: str, sample: list[list[str]], request: Request) -> Rows:
    width, report = len(sample[0]), request.report
    is_conllu = width == len(_CONLLU) and all(_CONLLU_ID.fullmatch(cells[0]) for cells in sample)
    header = sample[0] if request.header else None
    if request.header is None and not is_conllu and names_the_columns(sample[0], request):
        header = sample[0]
        report._note(f"Took {' '.join(header)[:60]!r} as column names. If that is wrong, set `header` to false.")
    body = sample[bool(header) :] or sample
    names = header or (_CONLLU if is_conllu else [str(number + 1) for number in range(width)])
    if not (header and names_the_columns(header, request)):
        is_numbered = width > 2 and all(cells[0].isdecimal() for cells in body)
        usual = {"source": 2 if is_conllu or is_numbered else 1, "target": 4 if is_conllu else width}
        tags_first, tags_last = (all(_ENTITY_TAG.fullmatch(cells[at]) for cells in body) for at in (0, -1))
        if tags_first and not tags_last and width > 1 and not any(request.columns.values()):
            usual = {"source": 2, "target": 1}
            report._note("Took column 2 as the words, since column 1 holds tags.")
        columns: dict[str, Columns] = {
            role: usual[role] if asked is None else asked for role, asked in request.columns.items()
        }
        request = replace(request, columns=columns)
    indices = choose_columns(names, request, file)
    advice = f" The tags are those of column {names[indices[-1]]}: see `target_column`." if request.wants_pairs else ""
    unread = [index for index in range(width) if index not in indices]
    note_left_out(((names[index], body[0][index]) for index in unread), request, advice)
    if ids := [index for index in unread if _SENTENCE_ID.fullmatch(fold(names[index]))]:
        report._note(f"Began a sentence at each new value of column {names[ids[0]]!r}.")

    def words() -> Iterator[tuple[int, list[str]]]:
        sentence = ""
        for number, line in enumerate(file.lines(), 1):
            cells = _split(line, delimiter)
            if cells[:1] == [_DOCUMENT_MARK] or line.startswith(_DOCUMENT_MARK):
                report._skip("the start of a document", f"line {number}")
                yield number, []
            elif _COMMENT.match(line) or (line.startswith("# ") and len(cells) != width):
                report._skip("a comment", f"line {number}")
            elif cells and len(cells) != width:
                raise DataError(
                    f"{file}, line {number}: {count(len(cells), 'cell')} where most lines have {width}. Give each word "
                    "a line with all its tags, and use tabs between them if a word holds a space."
                )
            elif cells and is_conllu and not cells[0].isdecimal():
                report._skip("a contraction or an empty node, not a word", f"line {number}")
            elif cells != header:
                if ids and cells and cells[ids[0]] not in ("", sentence):  # some name it only beside its first word
                    sentence = cells[ids[0]]
                    yield number, []
                yield number, cells

    for is_sentence, group in groupby(words(), lambda word: bool(word[1])):
        if is_sentence:
            sentence, size = [], 0
            for number, cells in group:
                sentence.append((number, [cells[index] for index in indices]))
                if (size := size + len(cells[indices[0]]) + 1) > MAX_ROW_CHARACTERS:
                    raise too_long(f"{file}, line {sentence[0][0]}, with no blank line after it")
            yield f"line {sentence[0][0]}", [list(column) for column in zip(*(c for _, c in sentence), strict=True)]


def _split(line: str, delimiter: str) -> list[str]:
    """The cells of a line, less the empty ones at its end. Only CSV has quoting: elsewhere `"` is a word."""
    if delimiter == " ":
        return re.findall(r"[^ \t\n]+", line) if line.strip() else []
    cells = next(csv.reader([line], delimiter=delimiter)) if delimiter in (",", ";") else line.split(delimiter)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells
