"""What every reader of a format is given, what it gives back, and what it tells the user."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import DataError, count
from .layouts import LABELLED, TAGGED, Layout

FIRST_SPACE, WHOLE_LINES = "space", "none"  # delimiters that are given by name

Columns = str | int | Sequence[str | int] | None
# Each row is its place in the data, such as "line 3", and its cells: those of the source, then those of the target if
# one is wanted. A cell is a text ("" if there is none), or a list of words, tags or labels.
Rows = Iterator[tuple[str, Sequence[Any]]]


@dataclass
class Report:
    """The number of `rows` kept, the number `skipped` for each reason, and `notes` on guesses. Print it for users."""

    rows: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    _first_skipped: dict[str, str] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __str__(self) -> str:
        skips = [
            f"Skipped {count(number, 'row')}: {reason} (first at {self._first_skipped.get(reason)})."
            for reason, number in self.skipped.items()
        ]
        return "\n".join([*[f"Read {count(self.rows, 'row')}."] * bool(self.rows), *skips, *self.notes])

    def _skip(self, reason: str, place: str, rows: int = 1) -> None:
        self.skipped[reason] += rows
        self._first_skipped.setdefault(reason, place)

    def _note(self, note: str) -> None:
        if note not in self.notes:  # the files of one data set would each repeat it
            self.notes.append(note)


@dataclass
class Request:
    """The caller's choices, where `None` means "find out", and what readers find out."""

    layout: Layout
    columns: dict[str, Columns]  # by role: "source" and, unless only inputs are wanted, "target"
    paragraphs: bool | None = None
    problem_type: str | None = None
    grid_shape: Sequence[int] | None = None
    header: bool | None = None
    delimiter: str | None = None
    encoding: str | None = None
    subset: str | None = None
    split: str | None = None
    label_columns: Sequence[str] = ()  # their names, where each label has a column
    chats: bool = False  # whether the texts are whole chats, as JSON
    report: Report = field(default_factory=Report)

    def __post_init__(self) -> None:
        if self.delimiter:  # a real tab is hard to type in a shell
            named = {"tab": "\t", r"\t": "\t", FIRST_SPACE: FIRST_SPACE, WHOLE_LINES: WHOLE_LINES}
            self.delimiter = named.get(self.delimiter.lower(), self.delimiter)
        if self.delimiter is not None and (not self.delimiter or set(self.delimiter) & set('"\r\n')):
            raise DataError(f"{self.delimiter!r} cannot be a delimiter. Give one such as ';', ' => ', tab or space.")
        if self.grid_shape is not None and not all(type(size) is int and size > 0 for size in self.grid_shape):
            raise DataError(f"`grid_shape` must be sizes, such as 3,3,3,3 for Sudoku, got {self.grid_shape!r}.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError as error:
            raise DataError(f"{self.encoding!r} is not an encoding. Give one such as utf-8 or cp1251.") from error

    def note_unused(self, what: str, *options: str) -> None:
        """Not a refusal, since one set of options serves a run's training and validation data alike."""
        if given := [f"`{option}`" for option in options if getattr(self, option) is not None]:
            self.report._note(f"There is no need to set {' or '.join(given)}: {what} has none.")

    @property
    def wants_pairs(self) -> bool:
        return "target" in self.columns

    @property
    def list_cells(self) -> int:
        """How many cells at the end of a row may be lists: words and tags, or labels."""
        return len(self.columns) if self.layout is TAGGED else int(self.layout is LABELLED and self.wants_pairs)
