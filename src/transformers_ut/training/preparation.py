"""From rows to what Trainer takes: a validation split, a model with its tokenizer, and token ids."""

import copy
import hashlib
import logging
import os
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .. import UniversalTransformerConfig
from ..configuration_universal_transformer import check_count
from ..data import check_lengths, load_tokenizer, train_tokenizer
from ..data.token_ids import MAX_ROW_TOKENS
from ..errors import UsageError, count
from ..inference.heads import HEADS, Head
from ..inference.heads.base import Lengths, within_positions
from ..inference.settings import check_parts, convert
from .settings import default_config, untie
from .transfer import grow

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


def hold_out(rows: Dataset) -> tuple[Dataset, Dataset]:
    """Training and validation rows. A hash of the source decides, so repeats of one text stay on the same side."""
    _, groups, sizes = np.unique(_hashes(rows), return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        raise UsageError("All rows have the same source, so none can be held out. Add rows, or give `validation` data.")
    room, held = min(max(round(_HELD_OUT_SHARE * len(rows)), 1), _MAX_HELD_OUT), np.zeros(len(sizes), bool)
    for group in np.flatnonzero(sizes <= room):
        if sizes[group] <= room:
            held[group], room = True, room - sizes[group]
    smallest = np.where(held, len(rows), sizes).argmin()
    held[smallest] = not held.any() or sizes[smallest] < 2 * room  # if it comes closer to the share
    return rows.select(np.flatnonzero(~held[groups])), rows.select(np.flatnonzero(held[groups]))


def split(rows: Dataset, validation: Dataset | None) -> tuple[list[Dataset], str]:
    """The rows to train on and those to score on, with a phrase for where the latter come from."""
    if validation is None:
        return list(hold_out(rows)), "held out from the training data"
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


def new_model(
    head: type[Head], data: list[Dataset], tokenizer: Any, config: dict[str, Any], untied: bool = False
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """An untrained model. `vocab_size` is the most tokens to learn, and the model takes as many as there are."""
    config = default_config(len(data[0]), head.defaults(config, untied) | config, untied)
    check_parts(UniversalTransformerConfig(**config), config)  # a wrong value should not wait for the tokenizer
    config = untie(config, head.depths()) if untied else config
    size = config.pop("vocab_size", None)
    if tokenizer is None:
        tokenizer = head.new_tokenizer(data[0]) or train_tokenizer(data[0], default_tokenizer(data[0]), size)
    elif tokenizer in ("characters", "words", "subwords"):
        tokenizer = train_tokenizer(data[0], tokenizer, size)
    else:
        tokenizer = load_tokenizer(tokenizer) if isinstance(tokenizer, str | os.PathLike) else copy.deepcopy(tokenizer)
        grow(tokenizer, data[0], size)
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = {"vocab_size": len(tokenizer), "decoder_start_token_id": tokenizer.pad_token_id, **ids, **config}
    model = head.kind(UniversalTransformerConfig(**config, **head.configure(data, None)))
    head.initialize(model, data[0])
    return model, tokenizer


def take_recipe(head: type[Head], settings: dict[str, Any]) -> dict[str, Any]:
    """Takes the settings that are the head's own out of `settings`."""
    own = {}
    for owner in HEADS.values():
        for field in fields(owner.recipe) if owner.recipe else ():
            if field.name in settings and owner is not head:
                raise UsageError(f"`{field.name}` applies only if `head` is {owner.name!r}.")
            if field.name in settings:
                own[field.name] = convert(field.name, settings.pop(field.name), field.type)
    return own


def check_settings(head: type[Head], lengths: Lengths, settings: dict[str, Any]) -> None:
    """Refuses what this head would ignore, or could not do."""
    given = {name: length for name, length in lengths.items() if length is not None}
    if unused := [name for name in given if name not in head.lengths] + [n for n in head.unused if n in settings]:
        name = "max_new_tokens" if unused[0] == "generation_max_length" else unused[0]
        raise UsageError(f"`{name}` does not apply to a {head.title}.")
    for name, length in given.items():
        check_count(name, length)
    scores = ("loss", *head.scores)
    if (best := settings.get("metric_for_best_model")) and best.removeprefix("eval_") not in scores:
        raise UsageError(f"`metric_for_best_model` must be one of {', '.join(scores)}, got {best!r}.")


def tokenize(
    head: type[Head], whole: list[Dataset], data: list[Dataset], tokenizer: Any, config: Any, given: Lengths
) -> tuple[PreTrainedTokenizerBase, list[Dataset]]:
    """The head's tokenizer, and the ids of the training and validation `data`. `whole` is it before any split."""
    lengths: Lengths = {name: within_positions(config, length or CUT) for name, length in given.items()}
    # A row past the limit is more likely a mistake than a text to cut, unless the caller has said where to cut.
    limit = MAX_ROW_TOKENS if head.lengths else within_positions(config, MAX_ROW_TOKENS)
    tokenizer = head.adapt(
        tokenizer, within_positions(config, given["max_source_length"] or CUT) if head.lengths else limit
    )
    for rows in whole:
        if any(4 * len(text) + 2 > limit for text in _texts(rows)):  # no character takes over 4 tokens
            check_lengths(head.encode(rows, tokenizer, config, given)[0], tokenizer, limit)
    roles = zip(("training", "validation"), data, strict=True)
    return tokenizer, [_encode(head, role, rows, tokenizer, config, lengths) for role, rows in roles]


def _encode(head: type[Head], role: str, rows: Dataset, tokenizer: Any, config: Any, lengths: Lengths) -> Dataset:
    """The token ids, with a warning for each kind of row that lost something on the way."""
    encoded, cut = head.encode(rows, tokenizer, config, lengths)
    if cut:
        limits = " or ".join(f"`{name}` ({lengths[name]:,} tokens)" for name in head.lengths)
        logger.warning(f"Cut {count(cut, role + ' row')} to {limits}.")
    columns = ["input_ids", "labels"] if "target" in head.columns else ["input_ids"]
    unknown = sum(
        any(tokenizer.unk_token_id in ids for ids in row)
        for batch in encoded.select_columns(columns).iter(1000)
        for row in zip(*batch.values(), strict=True)
    )
    if unknown and tokenizer.unk_token_id != tokenizer.eos_token_id:
        logger.warning(f"{count(unknown, role + ' row')} had characters or words that the tokenizer does not know.")
    return encoded


def prepare_generation(model: PreTrainedModel, encoded: Dataset, length: int | None, beams: int | None) -> None:
    """By default an output may be twice as long as the longest target, or as long as a causal model's longest row."""
    generation = model.generation_config
    longest = pc.max(pc.list_value_length(encoded.data.column("labels"))).as_py()
    earlier = generation.max_new_tokens + 1 if generation.max_new_tokens else generation.max_length or 0
    length = length or within_positions(model.config, max((1 + model.config.is_encoder_decoder) * longest + 1, earlier))
    generation.max_length, generation.max_new_tokens = None, max(length - 1, 1)
    generation.num_beams, generation.use_cache = beams or generation.num_beams, model.config.use_cache
