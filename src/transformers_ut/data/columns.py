"""Which columns hold the source and the target, whatever the format."""

import re
import unicodedata
from collections.abc import Sequence

from .report import DataError
from .request import Request

_USUAL_PAIRS = [
    ("source", "target"),
    ("src", "tgt"),
    ("src", "trg"),
    ("input", "output"),
    ("inputs", "targets"),
    ("inputs", "outputs"),
    ("source_text", "target_text"),
    ("input_text", "target_text"),
    ("input_text", "output_text"),
    ("question", "answer"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("text", "summary"),
]
_USUAL = {"source": {source for source, _ in _USUAL_PAIRS}, "target": {target for _, target in _USUAL_PAIRS}}
_ROW_LABEL = re.compile(r"|#|id|idx|index|unnamed:_\d+|_*index_level_\d+_*")


def fold(name: object) -> str:
    """A name without what people vary: letter case, outer spaces, and space, hyphen or underscore."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", str(name)).strip().casefold())


def is_row_label(name: str) -> bool:
    return _ROW_LABEL.fullmatch(fold(name)) is not None


def names_the_columns(row: Sequence[str], request: Request) -> bool:
    """Whether a row is surely a header: it has the names that were asked for, or the usual ones."""
    names = {fold(cell) for cell in row}
    asked = {fold(name) for name in request.columns.values() if name is not None and not str(name).isdecimal()}
    if asked:
        return asked <= names
    return all(names & _USUAL[role] for role in request.columns)


def choose_columns(names: Sequence[str], request: Request, origin: object) -> list[int]:
    """The index of each wanted column. A nested field is named by its path, as in `translation.en`."""
    chosen = {role: _find(name, names, origin) for role, name in request.columns.items() if name is not None}
    if len(set(chosen.values())) < len(chosen):
        raise DataError(f"{origin}: source_column and target_column are the same column. Choose two.")
    if len(chosen) < len(request.columns):
        chosen = _complete(chosen, names, request, origin)
    return [chosen[role] for role in request.columns]


def _find(wanted: str | int, names: Sequence[str], origin: object) -> int:
    for found in (
        [index for index, name in enumerate(names) if name == wanted],
        [index for index, name in enumerate(names) if fold(name) == fold(wanted)],
        [index for index, name in enumerate(names) if fold(name).endswith(f".{fold(wanted)}")],
        [index for index in range(len(names)) if str(index + 1) == str(wanted)],
    ):
        if len(found) > 1:
            raise DataError(f"{origin} has {len(found)} columns named {wanted!r}. Choose one by its number, from 1.")
        if found:
            return found[0]
    raise DataError(f"{origin} has no column {wanted!r}. Choose from {_listed(names)}.")


def _complete(chosen: dict[str, int], names: Sequence[str], request: Request, origin: object) -> dict[str, int]:
    """Fill the roles that the caller left open: by their usual names, or else with the only columns left."""
    free = {index: fold(name) for index, name in enumerate(names) if index not in chosen.values()}
    free = {index: name for index, name in free.items() if name.startswith("translation.")} or free
    # A whole pair outranks a lone usual name: beside input and output, "source" says where the row came from.
    paired = {name for pair in _USUAL_PAIRS if set(pair) <= set(free.values()) for name in pair}
    options = " and ".join(f"{role}_column" for role in request.columns if role not in chosen)
    unclear = DataError(f"{origin}: cannot tell which columns to read among {_listed(names)}. Set {options}.")

    for role in request.columns.keys() - chosen.keys():
        found = [index for index, name in free.items() if name in (_USUAL[role] & paired or _USUAL[role])]
        if len(found) > 1:
            raise unclear
        if found:
            chosen = chosen | {role: found[0]}
    open_roles = [role for role in request.columns if role not in chosen]
    if not open_roles:
        return chosen

    left = [index for index, name in free.items() if index not in chosen.values() and not is_row_label(name)]
    if not request.wants_pairs:  # a file of pairs serves as inputs too
        left = [index for index in left if free[index] not in _USUAL["target"]]
        left = left[:1] if len(left) == 2 else left
    if len(names) == 1 and request.wants_pairs:
        raise DataError(f"{origin} has only one column. Add the other, or give a file of targets.")
    if len(left) != len(open_roles):
        raise unclear
    chosen = chosen | dict(zip(open_roles, left, strict=True))
    if len(names) > 1 and list(names) != ["1", "2"]:
        taken = " and ".join(f"{names[chosen[role]]!r} as the {role}" for role in request.columns)
        request.report._note(f"Took column {taken}. To change that, set {options}.")
    return chosen


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "")
