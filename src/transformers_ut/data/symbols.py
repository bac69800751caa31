"""Pairs of equally long strings, such as a puzzle and its solution: each character is a token, and has a label."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from datasets import Dataset
from tokenizers import Regex, normalizers

from ..errors import DataError, count
from .token_ids import encoded, require
from .tokenization import train_tokenizer

if TYPE_CHECKING:  # Transformers takes seconds to import, and reading a file does not need it
    from transformers import PreTrainedTokenizerBase

_EMPTY = {".", "0"}
_ALSO_EMPTY, SEPARATORS = {"-", "_", "x", "X"}, " \t\r\n,|"  # where they are no symbols
RULE = r"^[-+=| ]*\+[-+=| ]*$"  # a line between the boxes of a board
SAMPLE_ROWS = 2000
_KEPT_SHARE = 0.99  # of the clues, so that a few mistyped rows do not change how all are trained


def check_row(texts: Sequence[str], grid_shape: Sequence[int] | None, place: str) -> None:
    """`texts` are a source and, if there is one, its solution."""
    size = count(len(texts[0]), "character")
    if grid_shape and len(texts[0]) != (cells := math.prod(grid_shape)):
        shape = ",".join(map(str, grid_shape))
        raise DataError(f"{place}: {texts[0][:20]!r} has {size}, but a grid of {shape} has {cells:,} cells.")
    if len(texts[-1]) != len(texts[0]):
        raise DataError(
            f"{place}: the source has {size} and its solution {len(texts[-1]):,}. They must be equally long."
        )


def alphabet(dataset: Dataset, column: str) -> set[str]:
    require(dataset, column)
    return set().union(*("".join(batch[column]) for batch in dataset.select_columns(column).iter(10_000)))


def empty_cells(dataset: Dataset) -> set[str]:
    """The characters that mark an empty cell, if solutions fill those in and keep the rest. For other rows, none."""
    sample = dataset[:: max(len(dataset) // SAMPLE_ROWS, 1)]
    pairs = zip(sample["source"], sample["solution"], strict=True)
    return filled_in(pairs, alphabet(dataset, "source"), alphabet(dataset, "solution"))


def filled_in(pairs: Iterable[Sequence[str]], given: set[str], solved: set[str]) -> set[str]:
    """As `empty_cells`, from some rows and the alphabets of all the sources and solutions."""
    empty = given - solved
    kept = Counter(a == b for pair in pairs for a, b in zip(*pair, strict=True) if a not in empty)
    fills_in = (len(empty) == 1 or empty == _EMPTY) and kept[True] >= max(_KEPT_SHARE * kept.total(), 1)
    return empty | (_EMPTY - solved) if fills_in else set()


def symbol_tokenizer(dataset: Dataset) -> "PreTrainedTokenizerBase":
    """A token for each character, and one for all that mark an empty cell."""
    empty = sorted(empty_cells(dataset))
    characters = (alphabet(dataset, "source") | alphabet(dataset, "solution") | set(empty)) - set(empty[1:])
    return train_tokenizer(Dataset.from_dict({"source": sorted(characters)}), "characters")


def spell_cells(tokenizer: "PreTrainedTokenizerBase", dataset: Dataset, fills_grid: bool) -> None:
    """Makes it read puzzles as people type them, in a pipeline and an export too.

    Only with a grid does it skip what stands between cells, since only there is a wrong count refused.
    """
    known = set(tokenizer.get_vocab())
    if not (tokenizer.is_fast and all(len(token) == 1 for token in known - set(tokenizer.all_special_tokens))):
        return  # It is a pretrained one.
    empty = empty_cells(dataset)
    symbols = known | (alphabet(dataset, "source") | alphabet(dataset, "solution")) - empty
    steps = [normalizers.Replace(Regex(RULE), "")] if fills_grid and "+" not in symbols else []
    steps += [normalizers.Replace(mark, "") for mark in SEPARATORS if fills_grid and mark not in symbols | empty]
    if empty:
        token = min(empty & known or known & _EMPTY - alphabet(dataset, "solution") or empty)
        steps += [normalizers.Replace(mark, token) for mark in sorted((empty | _ALSO_EMPTY) - symbols - {token})]
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)


def symbol_ids(tokenizer: "PreTrainedTokenizerBase", texts: list[str]) -> list[list[int]]:
    rows = tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
    if any(len(ids) != len(text) for ids, text in zip(rows, texts, strict=True)):
        raise DataError("A model of symbols needs a token for each character, which this tokenizer does not give.")
    return rows


def tokenize_symbols(dataset: Dataset, tokenizer: "PreTrainedTokenizerBase", labels: Sequence[str]) -> Dataset:
    """Turn `source` into `input_ids` and `attention_mask`, and `solution` into `labels`. Nothing is cut."""
    ids = {name: index for index, name in enumerate(labels)}

    def encode(batch: dict[str, list[str]]) -> dict[str, Any]:
        wanted = [[ids[character] for character in text] for text in batch["solution"]]
        return {"input_ids": symbol_ids(tokenizer, batch["source"]), "labels": wanted}

    return encoded(dataset, encode)
