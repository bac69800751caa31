"""Runs a model of any head on texts: its outputs, their scores, and what they cost in steps."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..configuration_universal_transformer import check_count, check_threshold
from ..errors import UsageError
from .heads import Head, Symbols, head_of
from .heads.base import Output, mean_steps
from .heads.causal import Causal, Chat
from .heads.labels import Labelling

Result = dict[str, Any]
THRESHOLDS = [0.001, *(hundredths / 100 for hundredths in range(1, 100))]
THRESHOLDS += [*(round(1 - digit / 10**places, places) for places in range(3, 7) for digit in (5, 2, 1)), 1.0]


def generate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    texts: Iterable[str],
    *,
    batch_size: int = 32,
    chat: bool = False,
    **generate_kwargs: Any,
) -> Iterator[str]:
    """Yield an output for each text, in order, holding only a few batches in memory.

    That is a text, a label, the words' tags with spaces between them, or the text with its continuation. An empty text
    gives an empty output, except from a causal model. Further keywords go to `model.generate` or, for labels and tags,
    to the model. Inputs and outputs that were cut are counted in a logged warning.

    With `chat`, each text is a user's message to a model with a chat template, and its output is the answer alone.
    With `tries=N`, a model of symbols runs an input that did not halt again, in another form, up to N times in all.
    A warning names the inputs on which it never halted.
    """
    if isinstance(texts, str):
        raise TypeError("Pass a list of texts, not one text.")
    return (output.text for output in _outputs(new_head(model, tokenizer, batch_size, chat, **generate_kwargs), texts))


def records(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Iterable[str], **options: Any
) -> Iterator[Result]:
    """As `generate`, with each output's `mean_steps`, and for an encoder whether it `halted` and its `confidence`."""
    options |= {"return_ponder_steps": True} if model.can_generate() else {}
    for output in _outputs(head := new_head(model, tokenizer, **options), texts):
        record = {"output": output.text, "mean_steps": mean_steps([output], *output.steps)}
        yield record | (
            {"halted": output.halted, "confidence": output.confidence} if isinstance(head, Labelling) else {}
        )


def stream(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, write: Callable[[str], Any], **options: Any
) -> str:
    """As `generate` for one text, but gives `write` each piece as it comes. Beams and labels come in one piece."""
    head, written = new_head(model, tokenizer, **options), ""

    def show(output: str) -> None:
        nonlocal written
        if output != written and output.startswith(written):
            write(output[len(written) :])
            written = output

    head.watcher = lambda output: show(output.rstrip("\ufffd"))  # a character may take several tokens
    [output] = head.outputs([text])
    show(output.text)
    head.warn()
    return output.text


def _outputs(head: Head, texts: Iterable[str]) -> Iterator[Output]:
    yield from head.outputs(texts)
    head.warn()


def evaluate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    pairs: Dataset,
    *,
    batch_size: int = 32,
    **generate_kwargs: Any,
) -> Result:
    """Score a model on data of the kind that its head is trained on. Keywords are as for `generate`.

    Returns:
        `rows`, the head's scores, and `mean_steps`, the mean steps of a token. A text-to-text model adds sacreBLEU's
        signatures, `encoder_ponder_steps` and `decoder_ponder_steps`.
    """
    return score([new_head(model, tokenizer, batch_size, **generate_kwargs)], pairs)[0]


def sweep_threshold(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    pairs: Dataset,
    thresholds: Iterable[float] | None = None,
    **options: Any,
) -> list[Result]:
    """Quality against compute: the result of `evaluate` at each `halting_threshold`, with that key added.

    By default the thresholds are the model's own and some others, each of which gives another number of steps.
    """
    if not model.config.learns_to_halt:
        raise UsageError(f"This model has no threshold to sweep, as its halting is {model.config.halting!r}.")
    thresholds = distinct_thresholds(model, tokenizer, pairs, **options) if thresholds is None else list(thresholds)
    for threshold in thresholds:
        check_threshold(threshold)
    settings: list[dict[str, Any]] = [options | {"halting_threshold": each} for each in thresholds]
    results = score([new_head(model, tokenizer, **setting) for setting in settings], pairs)
    return [{"halting_threshold": each, **result} for each, result in zip(thresholds, results, strict=True)]


def sweep_steps(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, pairs: Dataset, steps: Iterable[int], **options: Any
) -> list[Result]:
    """Quality against depth: the result of `evaluate` with each number of `steps` as the cap, with that key added.

    Both stacks of a text-to-text model get that cap, except one whose own is among the options.
    """
    depths, steps = head_of(model).depths(), list(steps)
    if not (swept := [name for name in depths if name not in options]):
        raise UsageError(f"A sweep sets the steps itself. Leave out `{depths[-1]}`.")
    for cap in steps:
        check_count("steps", cap)
    settings: list[dict[str, Any]] = [options | dict.fromkeys(swept, cap) for cap in steps]
    results = score([new_head(model, tokenizer, **setting) for setting in settings], pairs)
    return [{"steps": cap, **result} for cap, result in zip(steps, results, strict=True)]


def new_head(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, batch_size: int = 32, chat: bool = False, **options: Any
) -> Head:
    head = head_of(model)
    if chat and head is not Causal:
        raise UsageError(f"`chat` does not apply to a {head.title}.")
    if "tries" in options and head is not Symbols:
        raise UsageError(f"`tries` does not apply to a {head.title}.")
    return (Chat if chat else head)(model, tokenizer, batch_size, **options)


def score(heads: list[Head], rows: Dataset) -> list[Result]:
    """Each head's scores on the same rows. What all of them lose on the way is told once."""
    results = []
    for head in heads:
        head.check(rows)
        results.append({"rows": len(rows), **head.evaluate(rows)})
        heads[0].notes &= head.notes
    if heads:
        heads[0].warn()
    return results


def spread(rows: Dataset, number: int) -> Dataset:
    """At most so many rows, from all over the data."""
    return rows.select(range(0, len(rows), math.ceil(len(rows) / number)))


def call_setting(model: PreTrainedModel, name: str, options: dict[str, Any]) -> Any:
    """The value that `generate` would use."""
    saved = getattr(getattr(model, "generation_config", None), name, None)
    return options.get(name) or saved or getattr(model.config, name)


def distinct_thresholds(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, rows: Dataset, **options: Any
) -> list[float]:
    """Up to a dozen or so thresholds that divide the range of mean steps, as a few rows show it.

    Rules differ too much for one list: with two classes, `confidence` is the same up to 0.5, while `kl` may begin to
    differ at 0.99. All that they share is that a higher threshold gives more steps, and bisection needs no more.
    """
    head_of(model).check(rows)
    sample, own = spread(rows, 32), call_setting(model, "halting_threshold", options)
    options.pop("halting_threshold", None)

    @cache
    def depth(threshold: float) -> float:
        head = new_head(model, tokenizer, halting_threshold=threshold, **options)
        return math.sqrt(head.evaluate(sample)["mean_steps"])  # a step matters more where there are few

    gap = max((depth(THRESHOLDS[-1]) - depth(THRESHOLDS[0])) / 7, 0.02)

    def bisect(span: list[float]) -> list[float]:
        if len(span) == 2 or depth(span[-1]) - depth(span[0]) <= gap:
            return [span[0], span[-1]]
        return bisect(span[: len(span) // 2 + 1]) + bisect(span[len(span) // 2 :])

    kept = [own]
    for threshold in reversed(bisect(THRESHOLDS)):  # of two that cost the same, the higher is the safer
        if all(abs(depth(threshold) - depth(other)) > gap / 2 for other in kept):
            kept.append(threshold)
    return sorted(kept)
