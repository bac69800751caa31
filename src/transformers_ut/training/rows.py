"""A user's rows, split for training and validation, and turned into token ids."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np
from datasets import Dataset

from ..data import check_lengths
from ..data.token_ids import MAX_ROW_TOKENS
from ..errors import UsageError, count
from ..inference.heads import Head
from ..inference.heads.base import Lengths, within_positions

_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.05, 1000
_SHORT_TEXT, _SHORT_IF_LABELLED = 40, 15  # characters; the label of a phrase lies in its words
CUT = 512  # tokens

logger = logging.getLogger(__name__)


def _texts(rows: Dataset, *columns: str) -> Iterator[str]:
    for batch in rows.iter(1000):
        for column in filter(batch.__contains__, columns or ("source", "target", "words")):
            yield from map(" ".join, batch[column]) if column == "words" else batch[column]


def _hashes(rows: Dataset) -> np.ndarray:
    digests = (hashlib.blake2s(text.encode(), digest_size=8).digest() for text in _texts(rows, "source", "words"))
    return np.fromiter(digests, "S8").view(">u8").astype(np.uint64)


def digest(rows: Dataset) -> str:
    return hashlib.sha256(_hashes(rows).tobytes()).hexdigest()


def hold_out(rows: Dataset, most: int = _MAX_HELD_OUT, share: float = _HELD_OUT_SHARE) -> tuple[Dataset, Dataset]:
    """Training and validation rows. A hash of the source decides, so repeats of one text stay on the same side."""
    _, groups, sizes = np.unique(_hashes(rows), return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        raise UsageError("All rows have the same source, so none can be held out. Add rows, or give `validation` data.")
    room, held = min(max(round(share * len(rows)), 1), _MAX_HELD_OUT, most), np.zeros(len(sizes), bool)
    for group in np.flatnonzero(sizes <= room):
        if sizes[group] <= room:
            held[group], room = True, room - sizes[group]
    smallest = np.where(held, len(rows), sizes).argmin()
    held[smallest] = not held.any() or sizes[smallest] < 2 * room  # if it comes closer to the share
    return rows.select(np.flatnonzero(~held[groups])), rows.select(np.flatnonzero(held[groups]))


def split(
    rows: Dataset, validation: Dataset | None = None, *, most: int = _MAX_HELD_OUT, share: float = _HELD_OUT_SHARE
) -> tuple[list[Dataset], str]:
    """The rows to train on and those to score on, with a phrase for where the latter come from."""
    if validation is None:
        return list(hold_out(rows, most, share)), "held out from the training data"
    seen = np.isin(_hashes(validation), _hashes(rows))
    if seen.all():  # as to see that a model can learn a few rows by heart
        logger.warning("Every validation source is in the training data, so the scores show only what was memorised.")
        return [rows, validation], "that are also in the training data"
    if seen.any():
        logger.info(f"Left out {count(int(seen.sum()), 'validation row')} whose source is in the training data.")
        validation = validation.select(np.flatnonzero(~seen))
    return [rows, validation], "from a separate validation set"


def default_tokenizer(rows: Dataset) -> Literal["characters", "subwords"]:
    """Characters for short texts, such as dates, names and sums, where a subword would hide what is to be learnt."""
    texts = list(_texts(rows.select(range(0, len(rows), max(1, len(rows) // 1000)))))
    short = _SHORT_IF_LABELLED if {"label", "tags"} & set(rows.column_names) else _SHORT_TEXT
    return "characters" if sum(map(len, texts)) <= short * len(texts) else "subwords"


def fit_tokenizer(head: type[Head], whole: list[Dataset], tokenizer: Any, config: Any, given: Lengths) -> Any:
    """The head's tokenizer, with its limit. `whole` is the training and validation data before any split."""
    # A row past the limit is more likely a mistake than a text to cut, unless the caller has said where to cut.
    limit = MAX_ROW_TOKENS if head.lengths else within_positions(config, MAX_ROW_TOKENS)
    tokenizer = head.adapt(
        tokenizer, within_positions(config, given["max_source_length"] or CUT) if head.lengths else limit
    )
    for rows in () if config.is_decoder else whole:  # a causal model's long texts go on in further rows
        if any(4 * len(text) + 2 > limit for text in _texts(rows)):  # no character takes over 4 tokens
            check_lengths(head.encode(rows, tokenizer, config, given)[0], tokenizer, limit)
    return tokenizer


def encode(head: type[Head], role: str, rows: Dataset, tokenizer: Any, config: Any, given: Lengths) -> Dataset:
    """The token ids, with a warning if rows were cut."""
    lengths: Lengths = {name: within_positions(config, length or CUT) for name, length in given.items()}
    encoded, cut = head.encode(rows, tokenizer, config, lengths)
    if cut:
        limits = " or ".join(f"`{name}` ({lengths[name]:,} tokens)" for name in head.lengths)
        logger.warning(f"Cut {count(cut, role + ' row')} to {limits}.")
    return encoded


def warn_of_unknown(head: type[Head], role: str, rows: Iterable[dict[str, Any]], tokenizer: Any) -> None:
    columns, token = ["input_ids", "labels"] if "target" in head.columns else ["input_ids"], tokenizer.unk_token_id
    if token == tokenizer.eos_token_id or spells_all(tokenizer):
        return
    if unknown := sum(any(token in row[name] for name in columns) for row in rows):
        logger.warning(f"{count(unknown, role + ' row')} had characters or words that the tokenizer does not know.")


def spells_all(tokenizer: Any) -> bool:
    """Whether it is one of bytes, which needs no pass over the data to look for what it does not know."""
    model = tokenizer.is_fast and tokenizer.backend_tokenizer.model
    return getattr(model, "byte_fallback", False) or getattr(model, "unk_token", "") is None
