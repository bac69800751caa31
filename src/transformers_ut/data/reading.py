"""From a user's file to a memory-mapped `Dataset`: a reader for each head, and one for inputs alone."""

import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypedDict, Unpack

from datasets import Dataset

from ..errors import DataError, gist
from .chat import with_texts
from .cleaning import clean
from .corpus import Opener, Texts, files_of, going_on, openers, passage_size, passages, stream
from .formats import open_rows
from .labels import PROBLEM_TYPES, parse_labels
from .layouts import LABELLED, PAIRS, SYMBOLS, TAGGED, TEXTS, Layout
from .request import Columns, Report, Request
from .store import store

_Name = str | os.PathLike[str]
_Read = tuple[Dataset, Report]


class Options(TypedDict, total=False):
    """What every reader takes. All but the last two are worked out from the file unless they are given."""

    source_column: Columns  # a name, a number from 1, or several, whose cells are joined with " | "
    header: bool | None  # whether a table has a row of column names
    delimiter: str | None  # a character, a mark such as " => ", "tab", "space" (the first on each line) or "none"
    encoding: str | None
    subset: str | None  # of a data set
    split: str | None  # of a data set: "train" by default


class PairOptions(Options, total=False):
    target_column: Columns


def read_pairs(data: _Name, targets: _Name | None = None, **options: Unpack[PairOptions]) -> _Read:
    """Read pairs of texts into the string columns `source` and `target`. A row that lacks either is skipped.

    Args:
        data: A CSV, TSV, JSON Lines, JSON or Parquet file, a data set's folder, or its name on the Hub.
        targets: A text file whose lines answer the lines of `data`.
        options: `source_column`, `target_column`, `header`, `delimiter`, `encoding`, `subset` and `split`.

    Raises:
        DataError: The data is missing, empty, malformed, ambiguous or past a limit.
    """
    return _read(data, targets, _request(PairOptions, PAIRS, options))


def read_labelled(
    data: _Name, targets: _Name | None = None, *, problem_type: str | None = None, **options: Unpack[PairOptions]
) -> _Read:
    """Read texts into `source`, and into `label` a class (a string), several labels (a list) or a score (a float).

    The labels show which it is, unless `problem_type` says so. The other options are `read_pairs`'s.
    A source of two columns is also kept apart, as the list `pair`.
    """
    if problem_type not in (None, *PROBLEM_TYPES):
        raise DataError(f"`problem_type` must be one of {', '.join(PROBLEM_TYPES)}, got {problem_type!r}.")
    request = _request(PairOptions, LABELLED, options, problem_type=problem_type)
    rows, report = _read(data, targets, request)
    return parse_labels(rows, request.problem_type, report), report


def read_tagged(data: _Name, targets: _Name | None = None, **options: Unpack[PairOptions]) -> _Read:
    """Read sentences into `words` and `tags`, two lists of strings of one length. IOB1 tags become IOB2.

    A row is a word, as in CoNLL, or a sentence with lists or spaced items. The options are `read_pairs`'s.
    """
    return _read(data, targets, _request(PairOptions, TAGGED, options))


def read_symbols(
    data: _Name,
    targets: _Name | None = None,
    *,
    grid_shape: Sequence[int] | None = None,
    **options: Unpack[PairOptions],
) -> _Read:
    """Read pairs of equally long strings into `source` and `solution`. The other options are `read_pairs`'s.

    A row whose strings differ in length, or do not fill `grid_shape`, is refused with its line.
    """
    return _read(data, targets, _request(PairOptions, SYMBOLS, options, grid_shape=grid_shape))


def read_texts(
    data: _Name,
    *more: _Name,
    paragraphs: bool | None = None,
    running_text: bool = False,
    streaming: bool = False,
    **options: Unpack[Options],
) -> _Read:
    """Read texts for a causal model into the string column `source`. Empty ones are skipped.

    Chats also get the column `chat`, for a chat template.

    Args:
        data, more: Files, globs such as "books/**/*.txt", or data sets.
        paragraphs: Whether a text in a plain file is all the lines up to a blank one, and not a line. Unless told, a
            file with blank lines all through it is read by paragraphs.
        running_text: Whether a file's lines are one text. It comes in passages, and all but its last are marked in the
            column `goes_on`.
        streaming: Whether to give an `IterableDataset`, which reads the files as it is iterated.
    """
    if running_text and paragraphs:
        raise DataError("Set `running_text` or `paragraphs`, not both.")
    request = _request(Options, TEXTS, options, paragraphs=False if running_text else paragraphs)
    names, kinds = files_of((data, *more), request.report), set()
    size = running_text and passage_size(names)

    def read(name: str, opener: Opener, request: Request) -> Texts:
        request.chats = False
        with _reading(name):
            rows = opener(request)
            yield from going_on(clean(passages(rows, size), request, name)) if size else clean(rows, request, name)
        if running_text:  # both go without saying
            request.report.notes = [
                note for note in request.report.notes if not re.search("`paragraphs`|line break", note)
            ]
        kinds.add(request.chats)
        if request.chats and running_text:
            raise DataError(f"{name} holds chats. Leave out `running_text`.")
        if len(kinds) > 1:
            raise DataError(f"Of {names[0]} and {name}, only one holds chats. Train on them one after the other.")

    if streaming:
        return stream(names, request, read), request.report
    parts = ((name, each) for name in names for each in openers(name, request, by_file=running_text))
    rows = store(text for part in parts for text in read(*part, request))
    return with_texts(rows) if request.chats else rows, request.report


def read_inputs(
    data: _Name,
    *,
    like: Literal["pairs", "labelled", "tagged", "symbols", "texts"] = "pairs",
    grid_shape: Sequence[int] | None = None,
    **options: Unpack[Options],
) -> _Read:
    """Read texts into the string column `source`, from a file of one text a line or from what another reader reads.

    `like` names that reader, so that the same columns are chosen; "tagged" gives `words` in place of `source`.
    An empty text is kept, so that outputs line up with inputs. `grid_shape` is as for `read_symbols`.
    """
    layouts = {"pairs": PAIRS, "labelled": LABELLED, "tagged": TAGGED, "symbols": SYMBOLS, "texts": PAIRS}
    if like not in layouts:
        raise DataError(f"{like!r} is not a kind of data. Choose from {', '.join(layouts)}.")
    return _read(data, None, _request(Options, layouts[like], options, grid_shape=grid_shape))


def _request(known: type, layout: Layout, options: Any, **own: Any) -> Request:
    if unknown := options.keys() - known.__annotations__:
        raise TypeError(f"This reader has no option `{min(unknown)}`.")
    roles = ("source", "target") if known is PairOptions else ("source",)
    return Request(layout, {role: options.pop(f"{role}_column", None) for role in roles}, **options, **own)


def _read(data: _Name, targets: _Name | None, request: Request) -> _Read:
    name, targets_name = os.fspath(data), None if targets is None else os.fspath(targets)
    origin = name if targets is None else f"{name} and {targets_name}"

    def rows() -> Iterator[dict[str, Any]]:
        with _reading(origin):
            yield from clean(open_rows(name, targets_name, request), request, origin)

    return store(rows()), request.report


@contextmanager
def _reading(origin: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        cause = gist(error)
        if isinstance(error, UnicodeDecodeError):  # its position counts from a buffer's start, not the file's
            near = error.object[max(0, error.start - 20) : error.end + 20].decode("utf-8", "replace")
            cause = f"not {error.encoding} near {near!r}"
        raise DataError(f"{origin}: cannot decode it ({cause}). Save it as UTF-8, or set `encoding`.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{origin}: cannot read ({gist(error)}). Check that it is whole and readable.") from error
