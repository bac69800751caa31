"""What every reader of a format is given, and what it gives back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .report import Report

# Each row is its place in the data, such as "line 3", and one text for each wanted column ("" if it has none).
Rows = Iterator[tuple[str, Sequence[str]]]


@dataclass(frozen=True)
class Request:
    """The caller's choices, where `None` means "find out", and the report that readers add to."""

    columns: dict[str, str | int | None]  # by role: "source" and, for pairs, "target"
    header: bool | None
    delimiter: str | None
    encoding: str | None
    report: Report = field(default_factory=Report)

    @property
    def wants_pairs(self) -> bool:
        return "target" in self.columns
