"""Text files, read a line at a time."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby, islice, zip_longest
from pathlib import Path
from typing import IO, cast

import chardet

from ..errors import DataError, count
from .request import Request, Rows

MAX_ROW_CHARACTERS = 1_000_000
SAMPLE_ROWS = 200
FASTTEXT_LABEL = re.compile(r"(?<!\S)(__label__\S+)\s*")

_CHUNK = 1 << 20
_SAMPLE_BYTES = 20_000


class TextFile:
    """A file of text, gzipped or not, whose encoding is settled once and that can be read many times."""

    def __init__(self, path: Path, request: Request) -> None:
        self.path = path
        self.suffix = suffix_of(path)
        self.encoding = request.encoding or _encoding(path, request)

    def __str__(self) -> str:
        return str(self.path)

    def read(self, size: int) -> str:
        with self._open_text() as stream:
            return stream.read(size).removeprefix("\ufeff")

    def lines(self, newline: str | None = None) -> Iterator[str]:
        """The lines with their ends, which by default are all turned into a line feed."""
        with self._open_text(newline) as stream:
            for number, line in enumerate(iter(partial(stream.readline, MAX_ROW_CHARACTERS + 2), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS and len(line.rstrip("\r\n")) > MAX_ROW_CHARACTERS:
                    raise too_long(f"{self}, line {number}")
                yield line.removeprefix("\ufeff")  # on any line, since people join files with `cat`

    def sample(self) -> list[str]:
        """The first lines that hold something, by which the file is judged."""
        return list(islice(filter(str.strip, self.lines()), SAMPLE_ROWS))

    def plain_lines(self) -> Iterator[str]:
        """The lines as `wc -l` counts them: a stray carriage return must not shift a corpus against its twin."""
        with self._open_text(newline="") as stream:
            return self.lines("\n" if "\n" in stream.read(_CHUNK) else None)

    def _open_text(self, newline: str | None = None) -> io.TextIOWrapper:
        return io.TextIOWrapper(open_bytes(self.path), self.encoding, newline=newline)


def lines_of(stream: IO[bytes], name: str) -> Iterator[str]:
    """The lines of a UTF-8 stream that can be read only once, without their ends. Each comes as soon as it is there."""
    most = 4 * MAX_ROW_CHARACTERS + 8  # bytes
    for number, raw in enumerate(iter(partial(stream.readline, most), b""), 1):
        if len(raw) == most:
            raise too_long(f"{name}, line {number}")
        try:
            line = raw.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError as error:
            raise DataError(f"Line {number} of {name} is not UTF-8. Give a file, whose encoding is found.") from error
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(f"{name}, line {number}")
        yield line


def _encoding(path: Path, request: Request) -> str:
    """Told from the first line that is more than ASCII, which may be the file's last, and what follows it."""
    with open_bytes(path) as stream:
        lines = iter(partial(stream.readline, _CHUNK), b"")
        line = next((line for line in lines if not line.isascii() or 0 in line), b"")
        sample = line + stream.read(_SAMPLE_BYTES) + stream.readline(_CHUNK)
    with suppress(UnicodeDecodeError):  # text that is UTF-8 needs no guess; UTF-16 has zero bytes
        if "\0" not in codecs.getincrementaldecoder("utf-8")().decode(line):
            return "utf-8"
    if not (name := chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]):
        raise DataError(f"{path} does not look like text. Save it as UTF-8, or set `encoding`.")
    if not name.lower().startswith("utf"):
        word = next((word for word in line.decode(name, "replace").split() if not word.isascii()), "")
        request.report._note(f"Read {path} as {name.lower()}. If {word[:40]!r} looks wrong, set `encoding`.")
    return name


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as stream:
        zipped = stream.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def too_long(place: str) -> DataError:
    return DataError(f"{place}: the row is past the limit of {MAX_ROW_CHARACTERS:,} characters. Split or remove it.")


def line_rows(file: TextFile) -> Rows:
    for number, line in enumerate(file.plain_lines(), 1):
        yield f"line {number}", [line]


def fasttext_rows(file: TextFile, request: Request) -> Rows:
    for place, (line,) in line_rows(file):
        text, labels = FASTTEXT_LABEL.sub("", line), " ".join(FASTTEXT_LABEL.findall(line))
        yield place, [text, labels][: len(request.columns)]


def text_rows(file: TextFile, request: Request) -> Rows:
    """Lines or paragraphs. A stray blank line in a list does not make it two paragraphs."""
    paragraphs = request.paragraphs
    if paragraphs is None:
        runs = [len(list(run)) for blank, run in groupby(islice(file.plain_lines(), 2000), str.isspace) if not blank]
        paragraphs = len(runs) > 2 and len(runs) < sum(runs) < 30 * len(runs)
        if len(runs) > 1 and sum(runs) > len(runs):
            unit, other = ("paragraph", "false") if paragraphs else ("line", "true")
            request.report._note(f"Took each {unit} as a text. If that is wrong, set `paragraphs` to {other}.")
    if not paragraphs:
        return line_rows(file)
    lines = ((place, [line.rstrip()] if line.strip() else []) for place, (line,) in line_rows(file))
    return ((place, ["\n".join(block)]) for place, (block,) in blocks(lines, file))


def blocks(lines: Rows, file: TextFile) -> Rows:
    """The lines between those without cells become one row, with a list for each column."""
    for is_filled, run in groupby(lines, lambda line: bool(line[1])):
        if is_filled:
            (place, first), size = next(run), 0
            block = [first]
            for _, cells in run:
                block.append(cells)
                if (size := size + len(cells[0]) + 1) > MAX_ROW_CHARACTERS:
                    raise too_long(f"{file}, {place}, with no blank line after it")
            yield place, list(map(list, zip(*block, strict=True)))


def aligned_rows(sources: TextFile, targets: TextFile) -> Rows:
    """Line n of one file with line n of the other. Blank lines at the very end do not count as a mismatch."""
    for number, (source, target) in enumerate(zip_longest(sources.plain_lines(), targets.plain_lines()), 1):
        if source is not None and target is not None:
            yield f"line {number}", [source, target]
        elif (source or target or "").strip():
            source_lines, target_lines = (sum(1 for _ in file.plain_lines()) for file in (sources, targets))
            raise DataError(
                f"{sources} has {count(source_lines, 'line')} but {targets} has {target_lines:,}. "
                "Aligned files need one line each for every pair."
            )
