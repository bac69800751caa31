"""What reading tells the user when it can go on."""

from collections import Counter
from dataclasses import dataclass, field

from ..errors import count


@dataclass
class Report:
    """What was read. `str(report)` is the text to show to the user.

    Attributes:
        rows: The number of rows kept.
        skipped: The number of rows left out, by reason.
        notes: A sentence for each guess that was made and each oddity that was kept.
    """

    rows: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    _first_skipped: dict[str, str] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __str__(self) -> str:
        skips = [
            f"Skipped {count(number, 'row')}: {reason} (first at {self._first_skipped.get(reason)})."
            for reason, number in self.skipped.items()
        ]
        return "\n".join([f"Read {count(self.rows, 'row')}.", *skips, *self.notes])

    def _skip(self, reason: str, place: str) -> None:
        self.skipped[reason] += 1
        self._first_skipped.setdefault(reason, place)

    def _note(self, note: str) -> None:
        if note not in self.notes:  # the files of one data set would each repeat it
            self.notes.append(note)
