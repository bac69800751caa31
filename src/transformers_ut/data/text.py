"""Text files in the encodings that people save them in, read a line at a time."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import groupby, islice, zip_longest
from pathlib import Path
from typing import IO, cast

from ..errors import DataError, count
from .request import Request, Rows

MAX_ROW_CHARACTERS = 1_000_000

_CHUNK = 1 << 20
_BYTE_ORDER_MARKS = {  # UTF-32 first: its little-endian mark starts with that of UTF-16
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# What other code pages look like when read as Windows-1252. Statistical detectors need far more text than a
# table with a few accents has, and then name a wrong code page with confidence.
_GARBLED = re.compile(
    r"[^\x00-\x7f\xa0\xab\xbb\u2013\u2014\u2018\u2019\u201c-\u201e\u2026]{5}"  # Cyrillic, Chinese: runs of accents
    r"|[A-Za-z][\xa3\xa5\xaf\xb3\xb9\xbe\xbf\u0160\u017d\u0178][a-z]"  # Polish, Mac Roman: signs inside a word
    r"|\ufffd"  # a byte that Windows-1252 does not define
)


class TextFile:
    """A file of text, gzipped or not, whose encoding is settled once and that can be read many times."""

    def __init__(self, path: Path, request: Request) -> None:
        self.path = path
        self.suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        self.encoding = request.encoding or self._marked_encoding() or self._unmarked_encoding(request)

    def __str__(self) -> str:
        return str(self.path)

    def read(self, size: int) -> str:
        with self._open_text() as stream:
            return stream.read(size).removeprefix("\ufeff")

    def lines(self, newline: str | None = None) -> Iterator[str]:
        """The lines with their ends, which by default are all turned into a line feed."""
        with self._open_text(newline) as stream:
            for number, line in enumerate(iter(partial(stream.readline, MAX_ROW_CHARACTERS + 2), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS + 1:
                    raise too_long(f"{self}, line {number}")
                yield line.removeprefix("\ufeff")  # on any line, since people join files with `cat`

    def plain_lines(self) -> Iterator[str]:
        """The lines as `wc -l` counts them: a stray carriage return must not shift a corpus against its twin."""
        with self._open_text(newline="") as stream:
            return self.lines("\n" if "\n" in stream.read(_CHUNK) else None)

    def _open_text(self, newline: str | None = None) -> io.TextIOWrapper:
        return io.TextIOWrapper(open_bytes(self.path), self.encoding, newline=newline)

    def _marked_encoding(self) -> str | None:
        """The encoding that a byte-order mark gives away, or the zero bytes of UTF-16 without one."""
        with open_bytes(self.path) as stream:
            head = stream.read(4096)
        for mark, encoding in _BYTE_ORDER_MARKS.items():
            if head.startswith(mark):
                return encoding
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if max(even, odd) > max(len(head) / 20, 10 * min(even, odd), 3):
            return "utf-16-be" if even > odd else "utf-16-le"
        if len(re.findall(rb"[\x00-\x08\x0e-\x1a]", head)) > max(len(head) / 20, 3):
            raise DataError(f"{self} is not a text file. Give CSV, TSV, JSON Lines, JSON, Parquet or plain text.")
        return None

    def _unmarked_encoding(self, request: Request) -> str:
        """UTF-8 if the whole file is, since its first accent may be on the last line; or else Windows-1252."""
        try:
            for _ in codecs.iterdecode(self._chunks(), "utf-8"):
                pass
            return "utf-8"
        except UnicodeDecodeError:
            pass
        self.encoding = "latin-1"  # gives each line's bytes back
        example, utf8_line, other_line = "", 0, 0
        for number, line in enumerate(self.lines(), 1):
            if line.isascii():
                continue
            raw = line.encode("latin-1")
            if raw.decode("utf-8", "ignore").encode() == raw:
                utf8_line = utf8_line or number
            elif _GARBLED.search(text := raw.decode("cp1252", "replace")):
                raise DataError(
                    f"{self}, line {number}: the text is neither UTF-8 nor Windows-1252. "
                    "Save the file as UTF-8, or set encoding, such as cp1251 or shift_jis."
                )
            elif not other_line:
                other_line, example = number, next((word for word in text.split() if not word.isascii()), text)
            if utf8_line and other_line:
                raise DataError(
                    f"{self} mixes encodings: line {utf8_line} is UTF-8 and line {other_line} is not. "
                    "Save all of it as UTF-8, or set encoding."
                )
        request.report._note(f"Read {self} as Windows-1252. If {example[:40]!r} looks wrong, set encoding.")
        return "cp1252"

    def _chunks(self) -> Iterator[bytes]:
        with open_bytes(self.path) as stream:
            yield from iter(partial(stream.read, _CHUNK), b"")


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as stream:
        zipped = stream.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def too_long(place: str) -> DataError:
    return DataError(f"{place}: the row is past the limit of {MAX_ROW_CHARACTERS:,} characters. Split or remove it.")


def line_rows(file: TextFile) -> Rows:
    for number, line in enumerate(file.plain_lines(), 1):
        yield f"line {number}", [line]


def text_rows(file: TextFile, request: Request) -> Rows:
    """Lines or paragraphs. A stray blank line in a list does not make it two paragraphs."""
    paragraphs = request.paragraphs
    if paragraphs is None:
        runs = [len(list(run)) for filled, run in groupby(islice(file.plain_lines(), 2000), _is_filled) if filled]
        paragraphs = len(runs) > 2 and len(runs) < sum(runs) < 30 * len(runs)
        if len(runs) > 1 and sum(runs) > len(runs):
            unit, other = ("paragraph", "false") if paragraphs else ("line", "true")
            request.report._note(f"Took each {unit} as a text. If that is wrong, set paragraphs to {other}.")
    if not paragraphs:
        yield from line_rows(file)
        return
    for filled, run in groupby(enumerate(file.plain_lines(), 1), lambda item: _is_filled(item[1])):
        if filled:
            first, line = next(run)
            lines, size = [line.rstrip()], len(line)
            for _, line in run:
                lines.append(line.rstrip())
                if (size := size + len(line)) > MAX_ROW_CHARACTERS + 1:
                    raise too_long(f"{file}, the paragraph at line {first}")
            yield f"line {first}", ["\n".join(lines)]


def _is_filled(line: str) -> bool:
    return bool(line.strip())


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
