"""What a language model's texts need beyond other rows: many files, running text, and reading as training goes."""

import glob
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets

from ..errors import DataError, count, gist
from .arrow import dataset_rows
from .formats import open_rows
from .request import Report, Request, Rows

Opener = Callable[[Request], Rows]
Texts = Iterator[dict[str, Any]]

_PASSAGE = 4_000, 32_000  # characters, which fill a row of the default length twice, and one of the longest once

logger = logging.getLogger(__name__)


def files_of(names: Iterable[Any], report: Report) -> list[str]:
    """Each name, or in order the files that it matches as a glob."""
    found: list[str] = []
    for name in map(os.path.expanduser, names):
        if os.path.exists(name) or not glob.has_magic(name):
            found.append(name)
        elif matches := sorted(filter(os.path.isfile, glob.glob(name, recursive=True))):
            found += matches
        else:
            raise DataError(f"{name} matches no file. Check the pattern.")
    filled = [name for name in found if not os.path.isfile(name) or os.path.getsize(name)] or found
    if len(filled) < len(found):
        report._note(f"Left out {count(len(found) - len(filled), 'empty file')}.")
    return filled


def passage_size(names: list[str]) -> float:
    """Passages are what is shuffled and held out, so a small corpus needs short ones."""
    files = [file for path in map(Path, names) for file in (path, *path.rglob("*")) if file.is_file()]
    total = sum(file.stat().st_size for file in files) or math.inf
    return min(max(total / 20, _PASSAGE[0]), total / 4, _PASSAGE[1])


def passages(lines: Rows, size: float) -> Rows:
    held: list[str] = []
    first, length = "", 0
    for place, cells in lines:
        if length >= size and cells[0].strip():
            yield first, ["\n".join(held)]
            held, length = [], 0
        first = first if held else place
        held.append(" ".join(cells).rstrip())
        length += len(held[-1]) + 1
    yield first, ["\n".join(held)]


def going_on(texts: Texts) -> Texts:
    """Marks the passages that are not the end of their text."""
    before = next(texts)
    for text in texts:
        yield {"source": before["source"] + "\n", "goes_on": True}
        before = text
    yield before | {"goes_on": False}


def stream(names: list[str], request: Request, read: Callable[[str, Opener, Request], Texts]) -> Any:
    """An iterable data set with a shard for each file. A file's report is logged when it has been read."""
    shards = [(name, opener) for name in names for opener in openers(name, request, by_file=True)]
    reported: set[int] = set()

    def texts(numbers: list[int]) -> Texts:
        for number in numbers:
            own = replace(request, report=Report())
            for text in read(*shards[number], own):
                if own.chats:
                    raise DataError(f"{shards[number][0]} holds chats, which are read whole. Leave out `streaming`.")
                yield text
            if number not in reported and (own.report.skipped or own.report.notes):
                logger.info(f"{shards[number][0]}: {own.report}")
            reported.add(number)

    next(read(*shards[0], first := replace(request, report=Report())))  # for its guesses and mistakes, at once
    request.report.notes += [f"Streaming from {count(len(shards), 'file')}.", *first.report.notes]
    return datasets.IterableDataset.from_generator(texts, gen_kwargs={"numbers": list(range(len(shards)))})


def openers(name: str, request: Request, by_file: bool) -> list[Opener]:
    """One for all of a data set, or one for each of its files, which are then fetched as they are read."""
    path, opener = Path(name), partial(open_rows, name, None)
    if not by_file or path.is_file() or any(path.glob("**/state.json")):  # `save_to_disk`'s files are only mapped
        return [opener]
    if not path.is_dir() and (len(path.parts) != 2 or path.suffix[1:].isalpha()):
        opener(request)  # says what is wrong with the name
    request.note_unused("a streamed data set", "header", "delimiter", "encoding", "paragraphs")
    source = str(path.absolute()) if path.is_dir() else name
    try:
        whole = datasets.load_dataset(source, request.subset, split=request.split or "train", streaming=True)
        whole = whole._resolve_features()
    except Exception as error:  # the Hub client, the network and the builders share no base class
        raise DataError(f"{name} is not a data set that streams: {gist(error)}. Check `subset` and `split`.") from error
    return [partial(dataset_rows, whole.shard(whole.num_shards, at), origin=name) for at in range(whole.num_shards)]
