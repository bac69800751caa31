"""Texts through the pipeline, in batches of like length."""

import copy
import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, pipeline
from transformers.tokenization_utils_base import LARGE_INTEGER

from ..configuration_universal_transformer import check_count
from ..data.report import count

MAX_INPUT_TOKENS = 4096  # unless the tokenizer has a limit: attention over a stray huge row would never end
_SORTED_BATCHES = 32

logger = logging.getLogger(__name__)


def generate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    texts: Iterable[str],
    *,
    batch_size: int = 32,
    **generate_kwargs: Any,
) -> Iterator[str]:
    """Yield an output for each text, in order, holding only a few batches in memory. An empty text gives an empty one.

    Further keywords go to `model.generate`. Inputs and outputs that were cut are counted in a logged warning.
    """
    if isinstance(texts, str):
        raise TypeError("Pass a list of texts, not one text.")
    return (result["generated_text"] for result in results(model, tokenizer, texts, batch_size, **generate_kwargs))


def results(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Iterable[str], batch_size: int, **options: Any
) -> Iterator[dict[str, Any]]:
    """The pipeline's result for each text."""
    check_count("batch_size", batch_size)
    if options.get("num_return_sequences", 1) != 1:
        raise ValueError("Each text gets one output here. For `num_return_sequences`, use the pipeline.")
    tokenizer = copy.deepcopy(tokenizer)  # truncating is a setting that sticks
    if tokenizer.model_max_length > LARGE_INTEGER:
        tokenizer.model_max_length = MAX_INPUT_TOKENS
    run = pipeline("universal-transformer", model=model.eval(), tokenizer=tokenizer, device=model.device)
    ends = torch.tensor(options.get("eos_token_id", model.generation_config.eos_token_id or tokenizer.eos_token_id))
    cut = unknown = unfinished = 0

    stream = iter(texts)
    while chunk := list(islice(stream, batch_size * _SORTED_BATCHES)):
        ids = tokenizer(chunk, verbose=False).input_ids
        cut += sum(len(row) > tokenizer.model_max_length for row in ids)
        unknown += sum(tokenizer.unk_token_id in row for row in ids)
        order = sorted((row for row, text in enumerate(chunk) if text), key=lambda row: len(ids[row]))
        run.call_count = 0  # or it advises batching, which this is
        made = run(
            [chunk[row] for row in order], batch_size=batch_size, truncation=True, return_tensors=True, **options
        )
        for result in made:
            output = result.pop("generated_token_ids")
            unfinished += output[-1] not in ends
            result["generated_text"] = decode(tokenizer, output.tolist())
        by_row = dict(zip(order, made, strict=True))
        yield from (by_row.get(row, {"generated_text": ""}) for row in range(len(chunk)))

    if cut:
        logger.warning(f"Cut {count(cut, 'input')} to {tokenizer.model_max_length:,} tokens.")
    if unknown:
        logger.warning(f"{count(unknown, 'input')} had characters or words that the tokenizer does not know.")
    if unfinished:
        logger.warning(f"{count(unfinished, 'output')} reached the length limit. To allow more, set `max_new_tokens`.")


def decode(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
