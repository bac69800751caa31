"""Runs a model of any head on texts: its outputs, their scores, and what they cost in steps."""

from collections.abc import Iterable, Iterator
from typing import Any

from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..configuration_universal_transformer import check_count, check_threshold
from .heads import Head, head_of


def generate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    texts: Iterable[str],
    *,
    batch_size: int = 32,
    **generate_kwargs: Any,
) -> Iterator[str]:
    """Yield an output for each text, in order, holding only a few batches in memory.

    That is a text, a label, the words' tags with spaces between them, or the text with its continuation. An empty text
    gives an empty output, except from a causal model. Further keywords go to `model.generate` or, for labels and tags,
    to the model. Inputs and outputs that were cut are counted in a logged warning.
    """
    if isinstance(texts, str):
        raise TypeError("Pass a list of texts, not one text.")
    return _texts(head_of(model)(model, tokenizer, batch_size, **generate_kwargs), texts)


def _texts(head: Head, texts: Iterable[str]) -> Iterator[str]:
    yield from (output.text for output in head.outputs(texts))
    head.warn()


def evaluate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    pairs: Dataset,
    *,
    batch_size: int = 32,
    **generate_kwargs: Any,
) -> dict[str, Any]:
    """Score a model on data of the kind that its head is trained on. Keywords are as for `generate`.

    Returns:
        `rows`, the head's scores, and `mean_steps`, the mean steps of a token. A text-to-text model adds sacreBLEU's
        signatures, `encoder_ponder_steps` and `decoder_ponder_steps`.
    """
    head = head_of(model)(model, tokenizer, batch_size, **generate_kwargs)
    head.check(pairs)
    results = {"rows": len(pairs), **head.evaluate(pairs)}
    head.warn()
    return results


def sweep_threshold(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    pairs: Dataset,
    thresholds: Iterable[float] = (0.1, 0.3, 0.5, 0.7, 0.9, 0.99),
    **options: Any,
) -> list[dict[str, Any]]:
    """Quality against compute: the result of `evaluate` at each `halting_threshold`, with that key added."""
    if not model.config.learns_to_halt:
        raise ValueError(f"This model has no threshold to sweep, as its halting is {model.config.halting!r}.")
    thresholds = list(thresholds)
    for threshold in thresholds:
        check_threshold(threshold)
    return [
        {"halting_threshold": threshold, **evaluate(model, tokenizer, pairs, halting_threshold=threshold, **options)}
        for threshold in thresholds
    ]


def sweep_steps(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, pairs: Dataset, steps: Iterable[int], **options: Any
) -> list[dict[str, Any]]:
    """Quality against depth: the result of `evaluate` with each number of `steps` as the cap, with that key added.

    Both stacks of a text-to-text model get that cap, except one whose own is among the options.
    """
    depths, steps = head_of(model).depths(), list(steps)
    if not (swept := [name for name in depths if name not in options]):
        raise ValueError(f"A sweep sets the steps itself. Leave out `{depths[-1]}`.")
    for cap in steps:
        check_count("steps", cap)
    return [
        {"steps": cap, **evaluate(model, tokenizer, pairs, **dict.fromkeys(swept, cap), **options)} for cap in steps
    ]
