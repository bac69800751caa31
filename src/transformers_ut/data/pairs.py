"""Pairs of texts for a classifier, such as a premise and its hypothesis."""

from collections.abc import Sequence
from typing import Any

from ..errors import DataError
from .layouts import JOINER

PAIRS_TASK = "pairs"  # the `finetuning_task` of a classifier that was trained on them

Text = str | Sequence[str]  # one text, or a pair


def split_pair(text: str) -> tuple[str, str]:
    """A pair as it is typed: `a | b`. The first bar separates."""
    first, _, second = text.partition(JOINER)
    return first.strip(), second.strip()


def takes_pairs(config: Any, tokenizer: Any) -> bool:
    """Whether a pair gets the tokenizer's own form. Some, such as GPT-2's, would put nothing between its texts."""
    separates = tokenizer.num_special_tokens_to_add(pair=True) > tokenizer.num_special_tokens_to_add()
    return separates and not getattr(config, "join_pairs", False)


def as_input(text: Text, config: Any, tokenizer: Any) -> str | tuple[str, str]:
    """What to give the tokenizer. A bar in a text separates only for a model that was trained on pairs."""
    if isinstance(text, str):
        if getattr(config, "finetuning_task", None) != PAIRS_TASK or not takes_pairs(config, tokenizer):
            return text
        text = split_pair(text)
    if not isinstance(text, list | tuple) or [type(part) for part in text] != [str, str]:
        raise DataError(f"An input is one string or a pair of two, got {text!r:.60}.")
    if not text[1]:
        return text[0]
    return (text[0], text[1]) if takes_pairs(config, tokenizer) else JOINER.join(text).strip()
