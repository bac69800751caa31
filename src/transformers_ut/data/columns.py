"""Which columns hold the source and the target, whatever the format."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import chain, repeat

from ..errors import DataError, listed
from .layouts import JOINER, LABELLED, PAIRS, SYMBOLS, TAGGED, TEXTS
from .request import Columns, Request

_ROW_LABEL = re.compile(r"|#|id|idx|index|unnamed:_\d+|_*index_level_\d+_*")

_Chosen = dict[str, list[int]]  # the columns of each role


def fold(name: object) -> str:
    """A name without what people vary: letter case, outer spaces, and space, hyphen or underscore."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", str(name)).strip().casefold())


def is_row_label(name: str) -> bool:
    return _ROW_LABEL.fullmatch(fold(name)) is not None


def asked_names(row: Sequence[str], request: Request) -> set[str]:
    parts = (fold(part) for wanted in request.columns.values() for part in _parts(wanted, row))
    return {part for part in parts if not part.isdecimal()}


def names_the_columns(row: Sequence[str], request: Request) -> bool:
    """Whether a row has the names that were asked for, or the usual ones."""
    names = {fold(cell) for cell in row}
    if asked := asked_names(row, request):
        return asked <= names
    has_span = any(names.issuperset(span) for span in request.layout.spans)
    return all(names & request.layout.usual_names(role) or (role == "source" and has_span) for role in request.columns)


def choose_columns(
    names: Sequence[str], request: Request, origin: object, sample: Sequence[Sequence[object]] = ()
) -> list[int]:
    """The indices of the source's columns, then the target's. A nested field is named by its path: `translation.en`."""
    chosen = {
        role: [_find(part, names, origin) for part in parts]
        for role, wanted in request.columns.items()
        if (parts := _parts(wanted, names))
    }
    if set(chosen.get("source", ())) & set(chosen.get("target", ())):
        raise DataError(f"{origin}: `source_column` and `target_column` are the same column. Choose two.")
    for role, called in zip(request.columns, request.layout.columns, strict=False):
        if len(chosen.get(role, ())) > 1 and (request.layout in (TAGGED, SYMBOLS) or called == "target"):
            raise DataError(f"{origin}: the {called} must come from one column. Choose one.")
    if len(chosen) < len(request.columns):
        chosen = _complete(chosen, names, request, origin, sample)
    source, target = ([names[index] for index in chosen.get(role, ())] for role in ("source", "target"))
    request.label_columns = target if len(target) > 1 else ()
    if len(source) == 2 and request.layout is LABELLED:
        request.report._note(f"Took columns {listed(source)} as a pair of texts.")
    elif len(source) > 1:
        request.report._note(f"Joined columns {listed(source)} into the source, with {JOINER!r} between them.")
    elif source[0].endswith(".user"):
        request.report._note(
            f"Took the turns before the assistant's last answer as the source, with {JOINER!r} between them."
        )
    return [index for role in request.columns for index in chosen[role]]


def note_left_out(columns: Iterable[tuple[str, object]], request: Request, advice: str = "") -> None:
    """Name the columns that hold something and were not read. Each comes with one of its values."""
    if left_out := list(columns):
        if not advice and request.layout not in (TAGGED, SYMBOLS):
            advice = " To read more, list them in `source_column`, with commas."
        request.report._note(f"Left out column{'s' * (len(left_out) > 1)} {shown(left_out)}.{advice}")


def shown(columns: Sequence[tuple[str, object]]) -> str:
    """Columns' names, each with one of its values."""
    parts = [f"{name if name.isdecimal() else repr(name[:40])} ({str(cell)[:30]!r})" for name, cell in columns[:20]]
    return ", ".join(parts) + ", ..." * (len(columns) > 20)


def _parts(wanted: Columns, names: Sequence[str]) -> Sequence[str | int]:
    if isinstance(wanted, str):  # "1,3" is how a list is typed in a shell
        return [wanted] if fold(wanted) in map(fold, names) else [part.strip() for part in wanted.split(",")]
    return [] if wanted is None else wanted if isinstance(wanted, Sequence) else [wanted]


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
    raise DataError(f"{origin} has no column {wanted!r}. Choose from {listed(names)}.")


def _complete(
    chosen: _Chosen, names: Sequence[str], request: Request, origin: object, sample: Sequence[Sequence[object]]
) -> _Chosen:
    """Fill the roles that the caller left open: by their usual names, or else with the only columns left."""
    layout = request.layout
    free = {index: fold(name) for index, name in enumerate(names) if index not in chain(*chosen.values())}
    free = {index: name for index, name in free.items() if name.startswith("translation.")} or free
    options = " and ".join(f"`{role}_column`" for role in request.columns if role not in chosen)
    examples = shown(list(zip(names, chain(*sample[:1], repeat("")), strict=False)))
    unclear = DataError(f"{origin}: cannot tell which columns to read among {examples}. Set {options}.")

    chosen = _known_record(free, request) | chosen
    # A whole pair outranks a lone usual name: beside input and output, "source" says where the row came from.
    paired = {name for pair in layout.usual if set(pair) <= set(free.values()) for name in pair}
    for role in [role for role in request.columns if role not in chosen]:
        usual = layout.usual_names(role) & paired or layout.usual_names(role)
        found = [index for index, name in free.items() if name in usual and index not in chain(*chosen.values())]
        if len(found) > 1:
            raise unclear
        if found:
            chosen = chosen | {role: found}
    open_roles = [role for role in request.columns if role not in chosen]
    if not open_roles:
        return chosen

    left = [index for index, name in free.items() if index not in chain(*chosen.values()) and not is_row_label(name)]
    if layout is LABELLED and len(left) == 2:  # labels repeat and are short, and as often come first as last
        left.sort(key=lambda index: -len("".join({str(row[index]) for row in sample if index < len(row)})))
    if not request.wants_pairs:  # a file of pairs serves as inputs too
        left = [index for index in left if free[index] not in layout.usual_names("target")]
        left = left[:1] if len(left) == 2 else left
    if len(names) == 1 and request.wants_pairs:
        raise DataError(f"{origin} has only one column, {listed(names)}. Add one with the {layout.columns[1]}.")
    if len(left) != len(open_roles):
        raise unclear
    chosen = chosen | {role: [index] for role, index in zip(open_roles, left, strict=True)}
    if len(names) > 1 and (list(names) != ["1", "2"] or layout is not PAIRS):
        taken = " and ".join(
            f"{listed([names[index] for index in chosen[role]])} as the {called}"
            for role, called in zip(request.columns, layout.columns, strict=False)
        )
        request.report._note(f"Took column {taken}. To change that, set {options}.")
    return chosen


def _known_record(free: dict[int, str], request: Request) -> _Chosen:
    """The columns of a chat record, or of a source that usually spans several, such as an instruction and its input."""
    layout, index = request.layout, {name: index for index, name in free.items()}
    chats = [name.removesuffix("user") for name in index if name.endswith(".user")]
    chats = [name for name in chats if f"{name}assistant" in index]
    if len(chats) == 1 and not names_the_columns(list(index), request):
        user, assistant = index[f"{chats[0]}user"], index[f"{chats[0]}assistant"]
        return {"source": [user, assistant]} if layout is TEXTS else {"source": [user], "target": [assistant]}
    sources = layout.usual_names("source") & index.keys()
    if any(set(pair) <= index.keys() for pair in layout.usual if pair[0] != "source"):
        sources.discard("source")
    for span in layout.spans:
        if sources <= set(span) <= index.keys():
            return {"source": [index[name] for name in span]}
    return {}
