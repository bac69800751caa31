"""What every reader of a format is given, and what it gives back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import DataError
from .layouts import Layout
from .report import Report

FIRST_SPACE, WHOLE_LINES = "space", "none"  # delimiters that are given by name

Columns = str | int | Sequence[str | int] | None
# Each row is its place in the data, such as "line 3", and its cells: those of the source, then the target if one is
# wanted. A cell is a text ("" if there is none) or, for a tagger, a list of texts.
Rows = Iterator[tuple[str, Sequence[Any]]]


@dataclass
class Request:
    """The caller's choices, where `None` means "find out", and the report that readers add to."""

    layout: Layout
    columns: dict[str, Columns]  # by role: "source" and, unless only inputs are wanted, "target"
    header: bool | None
    delimiter: str | None
    encoding: str | None
    paragraphs: bool | None = None
    report: Report = field(default_factory=Report)

    def __post_init__(self) -> None:
        if self.delimiter and self.delimiter.lower() in ("tab", FIRST_SPACE, WHOLE_LINES):
            self.delimiter = self.delimiter.lower()
        if self.delimiter in ("tab", r"\t"):  # a real tab is hard to type in a shell
            self.delimiter = "\t"
        if self.delimiter is not None and (not self.delimiter or set(self.delimiter) & set('"\r\n')):
            raise DataError(f"{self.delimiter!r} cannot be a delimiter. Give one such as ';', ' => ', tab or space.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError as error:
            raise DataError(
                f"{self.encoding!r} is not an encoding. Give one such as utf-8, cp1251 or shift_jis."
            ) from error

    def note_unused(self, what: str, *options: str) -> None:
        """Not a refusal, since one set of options serves a run's training and validation data alike."""
        if given := [f"`{option}`" for option in options if getattr(self, option) is not None]:
            self.report._note(f"There is no need to set {' or '.join(given)}: {what} has none.")

    @property
    def wants_pairs(self) -> bool:
        return "target" in self.columns
