"""From pairs to what Trainer takes: a validation split, a model with its tokenizer, and token ids."""

import copy
import hashlib
import logging
import os
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .. import UniversalTransformerConfig, UniversalTransformerForSeq2SeqLM
from ..data import load_tokenizer, tokenize_pairs, train_tokenizer
from ..data.report import count
from .loading import load_model
from .settings import default_config, default_tokenizer

_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.05, 1000

logger = logging.getLogger(__name__)


def hold_out(pairs: Dataset) -> tuple[Dataset, Dataset]:
    """Training and validation rows. A hash of the source decides, so repeats of one text stay on the same side."""
    sources = (text for batch in pairs.iter(1000) for text in batch["source"])
    hashes = np.fromiter((hashlib.blake2s(text.encode(), digest_size=8).digest() for text in sources), "S8").view(">u8")
    last = min(max(round(_HELD_OUT_SHARE * len(pairs)), 1), _MAX_HELD_OUT) - 1
    limit = np.partition(hashes, last)[last]
    held = hashes <= limit if limit < hashes.max() else hashes < limit
    if not held.any():
        raise ValueError("All rows have the same source, so none can be held out. Add rows, or give `validation` data.")
    return pairs.select(np.flatnonzero(~held)), pairs.select(np.flatnonzero(held))


def new_model(
    pairs: Dataset, tokenizer: Any, config: dict[str, Any]
) -> tuple[UniversalTransformerForSeq2SeqLM, PreTrainedTokenizerBase]:
    """An untrained model. `vocab_size` is the most tokens to learn, and the model takes as many as there are."""
    tokenizer = default_tokenizer(pairs) if tokenizer is None else tokenizer
    config = default_config(len(pairs), config)
    UniversalTransformerConfig(**config)  # a wrong value should not wait for the tokenizer
    size = config.pop("vocab_size", None)
    if tokenizer in ("characters", "words", "subwords"):
        tokenizer = train_tokenizer(pairs, tokenizer, size)
    elif size is not None:
        raise ValueError("A pretrained tokenizer has its own size. Leave out `vocab_size`.")
    elif isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(tokenizer)
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = {"vocab_size": len(tokenizer), "decoder_start_token_id": tokenizer.pad_token_id, **ids, **config}
    return UniversalTransformerForSeq2SeqLM(UniversalTransformerConfig(**config)), tokenizer


def trained_model(
    name: str | os.PathLike[str], tokenizer: Any, config: dict[str, Any]
) -> tuple[UniversalTransformerForSeq2SeqLM, PreTrainedTokenizerBase]:
    if tokenizer is not None:
        raise ValueError("A trained model keeps its own tokenizer. Leave out `tokenizer`.")
    model, tokenizer = load_model(name, device="cpu", **config)
    # Loaded weights are mapped from a file that the run may replace, and at its offsets sums round differently.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model, tokenizer


def tokenize(role: str, pairs: Dataset, tokenizer: PreTrainedTokenizerBase, lengths: dict[str, int]) -> Dataset:
    """The token ids, with a warning for each kind of row that lost something on the way."""
    encoded, cut = tokenize_pairs(pairs, tokenizer, **lengths)
    if cut:
        limits = " or ".join(f"`{name}` ({limit:,} tokens)" for name, limit in lengths.items())
        logger.warning(f"Cut {count(cut, role + ' row')} to {limits}.")
    unknown = sum(
        tokenizer.unk_token_id in source or tokenizer.unk_token_id in target
        for batch in encoded.select_columns(["input_ids", "labels"]).iter(1000)
        for source, target in zip(batch["input_ids"], batch["labels"], strict=True)
    )
    if unknown:
        logger.warning(f"{count(unknown, role + ' row')} had characters or words that the tokenizer does not know.")
    return encoded


def prepare_generation(model: PreTrainedModel, encoded: Dataset, length: int | None, beams: int | None) -> Any:
    """Set how the model generates in training, and return the generation config to save with it.

    They are two because Seq2SeqTrainer writes defaults into its own, and `generate` warns if it finds both kinds of
    limit. By default an output may be twice as long as the longest target.
    """
    generation = model.generation_config
    longest = pc.max(pc.list_value_length(encoded.data.column("labels"))).as_py()
    earlier = generation.max_new_tokens + 1 if generation.max_new_tokens else generation.max_length or 0
    generation.max_length, generation.max_new_tokens = length or max(2 * longest + 1, earlier), None
    generation.num_beams = beams or generation.num_beams
    saved = copy.deepcopy(generation)
    saved.max_length, saved.max_new_tokens = None, max(generation.max_length - 1, 1)
    return saved
