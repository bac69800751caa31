"""Batches of rows of like length, so that one long row does not make its neighbours as long."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from ..model.validation import IGNORED

_ROW_TOKENS = 512  # a batch has room for this many tokens in each row, and so holds fewer of longer rows
_FREE_PADDING = 32


def by_length(lengths: Sequence[int], batch_size: int, spread: int = 2) -> Iterator[list[int]]:
    """The rows' numbers in batches, from short to long. No row is much over `spread` times as long as the others."""
    batch: list[int] = []
    tokens = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (
            len(batch) == batch_size
            or lengths[row] > spread * tokens / len(batch) + _FREE_PADDING
            or lengths[row] * (len(batch) + 1) > batch_size * _ROW_TOKENS
        ):
            yield batch
            batch, tokens = [], 0
        batch.append(row)
        tokens += lengths[row]
    if batch:
        yield batch


def without_gross_padding(batch: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """A batch that is padded on the right, in parts that add up to the same loss. Most batches stay whole.

    Sorting the training rows would do too, but would change what an update sees.
    """
    by_place = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "initial_state")
    lengths = dict.fromkeys(by_place, batch["attention_mask"].sum(1))
    by_token = (labels := batch["labels"]).dim() == 2 and not labels.is_floating_point()  # and not by class
    if by_token and labels.shape == batch["input_ids"].shape and "decoder_input_ids" not in batch:
        lengths["labels"] = lengths["input_ids"]
    elif by_token:
        lengths["labels"] = lengths["decoder_input_ids"] = (labels != IGNORED).sum(1)
    totals = (lengths["input_ids"] + lengths.get("decoder_input_ids", 0)).tolist()
    parts = list(by_length(totals, batch_size=sum(totals), spread=8))
    if len(parts) == 1:
        yield batch
        return
    for rows in parts:
        yield {
            name: value[rows, : int(lengths[name][rows].max())] if name in lengths else value[rows]
            for name, value in batch.items()
        }
