"""Data sets of texts to data sets of token ids and labels, for each head."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from ..errors import DataError, count, listed
from .labels import MULTI, SINGLE, problem_type
from .pairs import as_input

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
    _check_room(tokenizer, max_source_length, "max_source_length")
    _check_room(tokenizer, max_target_length, "max_target_length")
    tokenizer = copy.deepcopy(tokenizer)  # truncating is a setting that sticks, and would be saved with the model

    def encode(batch: _Batch) -> _Batch:
        rows: _Batch = {}
        rows["input_ids"], rows["cut"] = _ids_of(tokenizer, batch["source"], max_source_length, "text")
        if "target" in batch:
            rows["labels"], cut = _ids_of(tokenizer, batch["target"], max_target_length, "text_target")
            rows["cut"] = list(map(max, rows["cut"], cut))
        return rows

    return _counting_cuts(encoded(dataset, encode))


def label_names(*datasets: Dataset) -> list[str]:
    """The labels or tags that occur in any of the data sets, in the order of their ids: "O" first, numbers by value."""
    names: set[str] = set()
    for dataset in datasets:
        column = "tags" if "tags" in dataset.column_names else "label"
        require(dataset, column)
        if pa.types.is_floating((cells := dataset.with_format("arrow")[column][:]).type):
            return ["score"]
        names.update(pc.unique(pc.list_flatten(cells) if pa.types.is_nested(cells.type) else cells).to_pylist())
    if len(names) > MAX_LABELS:
        raise DataError(f"The data is past the limit of {MAX_LABELS:,} labels. Check `target_column`.")
    if len(names) < 2:
        raise DataError(f"Every label is {min(names, default='')!r}. Add rows with another, or check `target_column`.")
    return sorted(names, key=lambda name: (name != "O", int(name) if re.fullmatch(r"-?\d{1,18}", name) else 0, name))


def tokenize_labelled(
    dataset: Dataset,
    tokenizer: "PreTrainedTokenizerBase",
    labels: Sequence[str],
    *,
    max_length: int | None = None,
    config: Any = None,
) -> tuple[Dataset, int]:
    """As `tokenize_pairs`, but `label`, if it is there, becomes `labels`.

    A class gives its index in the names given, a list gives 0.0 or 1.0 for each name, and a score stays as it is.
    A `pair` gets the tokenizer's own form, unless the model's `config` says to join it.
    """
    require(dataset, "source")
    _check_room(tokenizer, max_length, "max_source_length", pair="pair" in dataset.column_names)
    tokenizer, ids = copy.deepcopy(tokenizer), {name: index for index, name in enumerate(labels)}
    kind = problem_type(dataset) if "label" in dataset.column_names else None

    def encode(batch: _Batch) -> _Batch:
        texts = [as_input(text, config, tokenizer) for text in batch.get("pair", batch["source"])]
        rows = tokens_of(tokenizer, texts, max_length)
        if kind == MULTI:
            marked = (set(_label_ids(names, ids)) for names in batch["label"])
            rows["labels"] = [[float(label in wanted) for label in range(len(ids))] for wanted in marked]
        elif kind:
            rows["labels"] = _label_ids(batch["label"], ids) if kind == SINGLE else batch["label"]
        return rows

    return _counting_cuts(encoded(dataset, encode))


def tokenize_tagged(dataset: Dataset, tokenizer: "PreTrainedTokenizerBase", labels: Sequence[str]) -> Dataset:
    """Turn `words` into `input_ids` and `attention_mask`, and `tags` into `labels`. Nothing is cut.

    The first token of each word has the index of its tag, or 0 if there are no tags, and all others have -100.
    The words are tokenized as one text with spaces, which is what the model gets from a pipeline.
    """
    require(dataset, "words")
    tokenizer, ids = copy.deepcopy(tokenizer), {name: index for index, name in enumerate(labels)}

    def encode(batch: _Batch) -> _Batch:
        rows: _Batch = {"input_ids": [], "labels": []}
        for row, words in enumerate(batch["words"]):
            input_ids, starts = first_tokens(tokenizer, words)
            tags = _label_ids(batch["tags"][row], ids) if "tags" in batch else [0] * len(words)
            at = dict(zip(starts, tags, strict=True))
            rows["input_ids"].append(input_ids)
            rows["labels"].append([at.get(index, IGNORED) for index in range(len(input_ids))])
        return rows

    return encoded(dataset, encode)


def tokenize_texts(dataset: Dataset, tokenizer: "PreTrainedTokenizerBase", *, max_length: int = 512) -> Dataset:
    """Turn `source` into `input_ids`, `attention_mask` and `labels`, from the start token to the end token.

    Takes a tokenizer from `causal_tokenizer`. A text past `max_length` goes on in further rows, each beginning with the
    last token of the one before, so that every token is predicted exactly once.
    """
    require(dataset, "source")
    if not leaves_open(tokenizer):
        raise DataError("This tokenizer would end every prompt. Pass it through causal_tokenizer first.")
    tokenizer = copy.deepcopy(tokenizer)

    def encode(batch: _Batch) -> _Batch:
        rows = [row["input_ids"] for ids in text_ids(tokenizer, batch) for row in packed([(ids, ids)], max_length)]
        return {"input_ids": rows, "labels": rows}

    return encoded(dataset, encode)


def text_ids(tokenizer: "PreTrainedTokenizerBase", batch: _Batch) -> list[list[int]]:
    """Each `source` with the end token, unless it `goes_on` in another."""
    texts, options = batch["source"], {"return_attention_mask": False, "verbose": False}
    rows = [ids for at in range(0, len(texts), 1000) for ids in tokenizer(texts[at : at + 1000], **options).input_ids]
    goes_on = batch.get("goes_on", [False] * len(rows))
    return [ids if on else [*ids, tokenizer.eos_token_id] for ids, on in zip(rows, goes_on, strict=True)]


def packed(documents: Iterable[tuple[list[int], list[int]]], length: int, divides: bool = True) -> Iterator[_Batch]:
    """Rows of `input_ids`, `labels` and `position_ids`, whose restarts keep the documents apart.

    A document that does not fit begins the next row, if this one is nearly full or nothing `divides`. Otherwise it goes
    on there from its last token, so that each label is predicted once.
    """
    if length < 2:
        raise DataError(f"A length of {length} leaves nothing to predict. Set it to 2 or more.")
    slack = max(length // 25, 1) if divides else length - 1
    row: _Batch = defaultdict(list)
    for ids, labels in documents:
        start = 0
        while start < len(ids) - 1:
            room = length - len(row["input_ids"])
            if room <= slack and room < len(ids) - start:
                yield dict(row)
                row, room = defaultdict(list), length
            end = min(start + room, len(ids))
            row["input_ids"] += ids[start:end]
            row["labels"] += [IGNORED, *labels[start + 1 : end]]
            row["position_ids"] += range(end - start)
            start = end - 1
    if row:
        yield dict(row)


def leaves_open(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Whether it appends nothing, so that a text can be continued."""
    return not tokenizer("a", return_special_tokens_mask=True).special_tokens_mask[-1]


def check_lengths(encoded: Dataset, tokenizer: "PreTrainedTokenizerBase", limit: int = MAX_ROW_TOKENS) -> None:
    """Refuse a tokenized data set that has a row of more than `limit` tokens: attention grows with their square."""
    for column in ("input_ids", "labels"):
        if hasattr(encoded.features.get(column), "feature"):
            rows = encoded.with_format("arrow")[column][:]
            if (row := pc.index(pc.greater(pc.list_value_length(rows), limit), True).as_py()) >= 0:
                ids = rows[row].as_py()
                start = tokenizer.decode(ids[:40], skip_special_tokens=True)[:40]
                raise DataError(
                    f"Row {row + 1:,} ({start!r}...) has {count(len(ids), 'token')}, past the limit of {limit:,}. "
                    "Split or remove it."
                )


def require(dataset: Dataset, column: str) -> None:
    if column not in dataset.column_names or not len(dataset):
        raise DataError(f"The data set has nothing in a column named {column!r}. Use this package's reader for it.")


def encoded(dataset: Dataset, encode: Callable[[_Batch], _Batch]) -> Dataset:
    """The columns that `encode` makes of each batch, and `attention_mask`."""

    def masked(batch: _Batch) -> _Batch:
        ids = (rows := encode(batch))["input_ids"]
        return {"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids], **rows}

    return dataset.map(masked, batched=True, remove_columns=dataset.column_names, desc="Tokenizing")


def tokens_of(
    tokenizer: "PreTrainedTokenizerBase", texts: list[Any], limit: int | None, argument: str = "text", **options: Any
) -> _Batch:
    """What the tokenizer gives for texts or pairs, and whether each was `cut`. It cuts, as it knows what to keep."""
    options |= {"return_attention_mask": False, "verbose": False}
    rows = dict(tokenizer(**{argument: texts}, **options))
    cut = [limit is not None and len(ids) > limit for ids in rows["input_ids"]]
    for row in compress(range(len(texts)), cut):
        for name, (values,) in tokenizer(
            **{argument: [texts[row]]}, truncation=True, max_length=limit, **options
        ).items():
            rows[name][row] = values
    return {**rows, "cut": cut}


def _check_room(tokenizer: "PreTrainedTokenizerBase", limit: int | None, name: str, pair: bool = False) -> None:
    if limit is not None and limit <= (added := tokenizer.num_special_tokens_to_add(pair)):
        raise DataError(f"A length of {limit} leaves no room for text. Set `{name}` above {added}.")


def _counting_cuts(rows: Dataset) -> tuple[Dataset, int]:
    return rows.remove_columns("cut"), pc.sum(rows.data.column("cut")).as_py()


def _label_ids(names: Sequence[str], ids: dict[str, int]) -> list[int]:
    try:
        return [ids[name] for name in names]
    except KeyError as error:
        known = listed(list(ids))
        raise DataError(f"The label {error} is not one of the model's: {known}. Mend or remove its rows.") from None


def first_tokens(tokenizer: "PreTrainedTokenizerBase", words: list[str]) -> tuple[list[int], list[int]]:
    """The ids of a sentence, and the index of each word's first token."""
    if not tokenizer.is_fast:
        raise DataError("Tagging needs a fast tokenizer, which knows where tokens lie. Choose another or train one.")
    tokens = tokenizer(" ".join(words), return_offsets_mapping=True, verbose=False)
    spans = iter(enumerate(tokens.offset_mapping))  # special tokens span nothing
    starts, position = [], 0
    for number, word in enumerate(words):
        index, (begin, _) = next((item for item in spans if item[1][1] > position), (-1, (0, 0)))
        if index < 0 or begin >= position + len(word):
            if word == "?":
                raise DataError(f"The tokenizer has no token of its own for a word of {' '.join(words)[:60]!r}.")
            # BERT's drops invisible characters, but the word still needs a token to carry its tag.
            kept = [word if tokenizer.tokenize(word) else "?" for word in words]
            return first_tokens(tokenizer, [*kept[:number], "?", *kept[number + 1 :]])
        starts.append(index)
        position += len(word) + 1
    return tokens.input_ids, starts


def _ids_of(
    tokenizer: "PreTrainedTokenizerBase", texts: list[str], limit: int | None, argument: str
) -> tuple[list[list[int]], list[bool]]:
    """An end token inside a label would teach stopping, so a text that spells it, or padding, is only text."""
    rows = tokens_of(tokenizer, texts, limit, argument)
    marks, unknown = {tokenizer.eos_token_id, tokenizer.pad_token_id}, tokenizer.unk_token_id
    spellings = [token for token in (tokenizer.eos_token, tokenizer.pad_token) if token]
    for row, text in enumerate(texts):
        if any(spelling in text for spelling in spellings):
            spelt = tokens_of(tokenizer, [text], limit, argument, split_special_tokens=True)
            (ids,), (rows["cut"][row],) = spelt["input_ids"], spelt["cut"]
            if unknown is not None:  # T5's vocabulary matches these spellings whatever it is told
                ids[:-1] = [unknown if token in marks else token for token in ids[:-1]]
            rows["input_ids"][row] = ids
    return rows["input_ids"], rows["cut"]
