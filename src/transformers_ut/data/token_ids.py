"""Data sets of texts to data sets of token ids and labels, for each head."""

import copy
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, concatenate_datasets

from ..errors import DataError, count, listed
from .labels import REGRESSION, SINGLE, problem_type

if TYPE_CHECKING:  # Transformers takes seconds to import, and reading a file does not need it
    from transformers import PreTrainedTokenizerBase

MAX_ROW_TOKENS = 8192
MAX_LABELS = 100_000
IGNORED = -100

_Batch = dict[str, list[Any]]


def tokenize_pairs(
    dataset: Dataset,
    tokenizer: "PreTrainedTokenizerBase",
    *,
    max_source_length: int | None = None,
    max_target_length: int | None = None,
) -> tuple[Dataset, int]:
    """Turn `source` into `input_ids` and `attention_mask`, and `target`, if it is there, into `labels`.

    Returns the new data set, and the number of rows that were cut to a maximum length. A length counts the end
    token, which a cut text keeps.
    """
    require(dataset, "source")
    limits = {"source": max_source_length, "target": max_target_length}
    added = tokenizer.num_special_tokens_to_add()
    for role, limit in limits.items():
        if limit is not None and limit <= added:
            raise DataError(f"A length of {limit} leaves no room for text. Set `max_{role}_length` above {added}.")
    tokenizer = copy.deepcopy(tokenizer)  # truncating is a setting that sticks, and would be saved with the model

    def encode(batch: dict[str, list[str]]) -> dict[str, list[Any]]:
        input_ids, cut = _encode(tokenizer, "text", batch["source"], max_source_length)
        encoded = {"input_ids": input_ids, "attention_mask": [[1] * len(ids) for ids in input_ids]}
        if "target" in batch:
            encoded["labels"], cut_targets = _encode(tokenizer, "text_target", batch["target"], max_target_length)
            cut |= cut_targets
        return {**encoded, "truncated": [row in cut for row in range(len(input_ids))]}

    encoded = dataset.map(encode, batched=True, remove_columns=dataset.column_names, desc="Tokenizing")
    return encoded.remove_columns("truncated"), pc.sum(encoded.data.column("truncated")).as_py()


def label_names(*datasets: Dataset) -> list[str]:
    """The labels or tags that occur in any of the data sets, in the order of their ids: "O" first, numbers by value."""
    names: set[str] = set()
    for dataset in datasets:
        column = "tags" if "tags" in dataset.column_names else "label"
        require(dataset, column)
        for table in dataset.select_columns(column).with_format("arrow").iter(10_000):
            if pa.types.is_floating((cells := table[column]).type):
                return ["score"]
            names.update(pc.unique(pc.list_flatten(cells) if pa.types.is_nested(cells.type) else cells).to_pylist())
            if len(names) > MAX_LABELS:
                raise DataError(f"The data is past the limit of {MAX_LABELS:,} labels. Check `target_column`.")
    if len(names) < 2:
        raise DataError(f"Every label is {min(names, default='')!r}. Add rows with another, or check `target_column`.")
    return sorted(names, key=lambda name: (name != "O", int(name) if re.fullmatch(r"-?\d{1,18}", name) else 0, name))


def tokenize_labelled(
    dataset: Dataset, tokenizer: "PreTrainedTokenizerBase", labels: Sequence[str], *, max_length: int | None = None
) -> tuple[Dataset, int]:
    """As `tokenize_pairs`, but `label`, if it is there, becomes `labels`.

    A class gives its index in the names given, a list gives 0.0 or 1.0 for each name, and a score stays as it is.
    """
    require(dataset, "source")
    encoded, truncated = tokenize_pairs(dataset.select_columns("source"), tokenizer, max_source_length=max_length)
    if "label" in dataset.column_names:
        ids = {name: index for index, name in enumerate(labels)}
        if (kind := problem_type(dataset)) == SINGLE:
            return encoded.add_column("labels", _label_ids(dataset["label"][:], ids)), truncated
        if kind == REGRESSION:
            return encoded.add_column("labels", dataset["label"][:]), truncated
        flags = dataset.map(
            _multi_hot, input_columns="label", fn_kwargs={"ids": ids}, remove_columns=dataset.column_names
        )
        encoded = concatenate_datasets([encoded, flags], axis=1)
    return encoded, truncated


def tokenize_tagged(dataset: Dataset, tokenizer: "PreTrainedTokenizerBase", labels: Sequence[str]) -> Dataset:
    """Turn `words` into `input_ids` and `attention_mask`, and `tags` into `labels`. Nothing is cut.

    The first token of each word has the index of its tag, or 0 if there are no tags, and all others have -100.
    The words are tokenized as one text with spaces, which is what the model gets from a pipeline.
    """
    require(dataset, "words")
    if not tokenizer.is_fast:
        raise DataError(
            "Tagging needs a fast tokenizer, which knows where its tokens lie. Choose another or train one."
        )
    tokenizer, ids = copy.deepcopy(tokenizer), {name: index for index, name in enumerate(labels)}

    def encode(batch: _Batch) -> _Batch:
        rows: _Batch = {"input_ids": [], "attention_mask": [], "labels": []}
        for row, words in enumerate(batch["words"]):
            input_ids, starts = _first_tokens(tokenizer, words)
            tags = _label_ids(batch["tags"][row], ids) if "tags" in batch else [0] * len(words)
            at = dict(zip(starts, tags, strict=True))
            rows["input_ids"].append(input_ids)
            rows["attention_mask"].append([1] * len(input_ids))
            rows["labels"].append([at.get(index, IGNORED) for index in range(len(input_ids))])
        return rows

    return dataset.map(encode, batched=True, remove_columns=dataset.column_names, desc="Tokenizing")


def tokenize_texts(dataset: Dataset, tokenizer: "PreTrainedTokenizerBase", *, max_length: int = 512) -> Dataset:
    """Turn `source` into `input_ids`, `attention_mask` and `labels`, from the start token to the end token.

    Takes a tokenizer from `causal_tokenizer`. A text past `max_length` goes on in further rows, each beginning with the
    last token of the one before, so that every token is predicted exactly once.
    """
    require(dataset, "source")
    if max_length < 2:
        raise DataError(f"A length of {max_length} leaves nothing to predict. Set it to 2 or more.")
    if tokenizer("").input_ids != [tokenizer.bos_token_id]:
        raise DataError("This tokenizer would end every prompt. Pass it through causal_tokenizer first.")
    tokenizer = copy.deepcopy(tokenizer)

    def encode(batch: _Batch) -> _Batch:
        texts = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(batch["source"], verbose=False).input_ids]
        rows = [ids[start : start + max_length] for ids in texts for start in range(0, len(ids) - 1, max_length - 1)]
        return {"input_ids": rows, "attention_mask": [[1] * len(ids) for ids in rows], "labels": rows}

    return dataset.map(encode, batched=True, remove_columns=dataset.column_names, desc="Tokenizing")


def check_lengths(encoded: Dataset, tokenizer: "PreTrainedTokenizerBase", limit: int = MAX_ROW_TOKENS) -> None:
    """Refuse a tokenized data set that has a row of more than `limit` tokens: attention grows with their square."""
    for column in ("input_ids", "labels"):
        if hasattr(encoded.features.get(column), "feature"):
            tables = encoded.select_columns(column).with_format("arrow").iter(10_000)
            for number, table in enumerate(tables):
                if (row := pc.index(pc.greater(pc.list_value_length(table[column]), limit), True).as_py()) >= 0:
                    ids = table[column][row].as_py()
                    start = tokenizer.decode(ids[:40], skip_special_tokens=True)[:40]
                    raise DataError(
                        f"Row {number * 10_000 + row + 1:,} ({start!r}...) has {count(len(ids), 'token')}, past the "
                        f"limit of {limit:,}. Split or remove it."
                    )


def require(dataset: Dataset, column: str) -> None:
    if column not in dataset.column_names or not len(dataset):
        raise DataError(f"The data set has nothing in a column named {column!r}. Use this package's reader for it.")


def _multi_hot(names: Sequence[str], ids: dict[str, int]) -> dict[str, Any]:
    flags = np.zeros(len(ids), np.float32)
    flags[_label_ids(names, ids)] = 1
    return {"labels": flags}


def _label_ids(names: Sequence[str], ids: dict[str, int]) -> list[int]:
    try:
        return [ids[name] for name in names]
    except KeyError as error:
        known = listed(list(ids))
        raise DataError(f"The label {error} is not one of the model's: {known}. Mend or remove its rows.") from None


def _first_tokens(tokenizer: "PreTrainedTokenizerBase", words: list[str]) -> tuple[list[int], list[int]]:
    """The ids of a sentence, and the index of each word's first token."""
    encoded = tokenizer(" ".join(words), return_offsets_mapping=True, verbose=False)
    spans = iter(enumerate(encoded.offset_mapping))  # special tokens span nothing
    starts, position = [], 0
    for number, word in enumerate(words):
        index, (begin, _) = next((item for item in spans if item[1][1] > position), (-1, (0, 0)))
        if index < 0 or begin >= position + len(word):
            if word == "?":
                raise DataError(f"The tokenizer has no token of its own for a word of {' '.join(words)[:60]!r}.")
            # BERT's drops invisible characters, but the word still needs a token to carry its tag.
            kept = [word if tokenizer.tokenize(word) else "?" for word in words]
            return _first_tokens(tokenizer, [*kept[:number], "?", *kept[number + 1 :]])
        starts.append(index)
        position += len(word) + 1
    return encoded.input_ids, starts


def _encode(
    tokenizer: "PreTrainedTokenizerBase", argument: str, texts: list[str], limit: int | None
) -> tuple[list[list[int]], set[int]]:
    """The ids of each text, and which texts were cut. The tokenizer does the cutting: it knows what to keep."""
    ids = tokenizer(**{argument: texts}, verbose=False).input_ids
    cut = {row for row in range(len(ids)) if limit is not None and len(ids[row]) > limit}
    for row in cut:
        ids[row] = tokenizer(**{argument: texts[row]}, truncation=True, max_length=limit).input_ids

    # T5's vocabulary matches these spellings whatever it is told, and an end token inside a label teaches stopping.
    marks = {tokenizer.eos_token_id, tokenizer.pad_token_id}
    spellings = [token for token in (tokenizer.eos_token, tokenizer.pad_token) if token and tokenizer.unk_token]
    for row, text in enumerate(texts):
        if any(spelling in text for spelling in spellings):
            ids[row][:-1] = [tokenizer.unk_token_id if token in marks else token for token in ids[row][:-1]]
    return ids, cut
