"""`train`, which chooses the job for a user's rows."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset
from transformers import TrainerCallback

from ..errors import UsageError
from ..inference.heads import Causal, head_for
from .corpus import CorpusJob, StreamJob
from .runner import run
from .user_job import UserJob


def train(
    pairs: Dataset | IterableDataset,
    output: str | os.PathLike[str],
    *,
    validation: Dataset | IterableDataset | None = None,
    start_from: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    untied: bool = False,
    tokenizer: str | os.PathLike[str] | None = None,
    max_source_length: int | None = None,
    max_target_length: int | None = None,
    packing: bool | None = None,
    ponder_warmup_steps: int = 0,
    overwrite: bool = False,
    curves: bool = False,
    callbacks: Sequence[TrainerCallback] = (),
    **settings: Any,
) -> dict[str, Any] | None:
    """Train a model, and save the best that it was with its tokenizer and card. The same call resumes a stopped run.

    Args:
        pairs: The data, whose columns choose the head: `read_pairs` gives those for a text-to-text model,
            `read_labelled` for a classifier, `read_tagged` for a tagger, `read_symbols` for a model of symbols
            and `read_texts` for a causal model. Only texts may be a stream, which needs `max_steps`.
        output: A new or empty folder.
        validation: Rows to score on, less those whose source is in `pairs`. By default 5% of `pairs`, up to 1,000.
            Beside a stream it may be one too, of which the beginning is taken.
        start_from: A model of any head to fine-tune, as a folder or a name on the Hub. One that `from_albert` or
            `from_bert` takes is converted on the way.
        trust_remote_code: Whether to run the file of a user's own parts that `start_from` carries.
        untied: Whether each step gets layers of its own, as a baseline for the looped model.
        tokenizer: "characters", "words" or "subwords" to learn one, or the name of a pretrained one.
        max_source_length, max_target_length: Longer texts are cut to this many tokens, by default 512. A causal
            model's go on in a further row. Unless they are given, a text of over 8,192 tokens is refused.
        packing: Whether a causal model's texts share rows. By default they do, and chats do not.
        ponder_warmup_steps: The number of updates over which the ponder weight rises from 0.
        overwrite: Whether to replace the model in `output`. It stays until the new one is whole.
        curves: Whether to draw the learning curves for the card.
        callbacks: Further callbacks for Trainer.
        settings: Fields of `UniversalTransformerConfig` and of `Seq2SeqTrainingArguments`; `optim` may be "muon".
            Unless `bf16` or `fp16` is given, training uses bfloat16 where that is quicker.
            A model of symbols also takes `steps_per_update`, `carry_updates`, `carry_pool`, `reveal` and
            `permute_symbols`.

    Returns:
        What `evaluate` gives for the validation rows. Among several processes, all but the main one get None.
    """
    streams = isinstance(pairs, IterableDataset)
    output, head = Path(output).expanduser(), Causal if streams else head_for(pairs)
    if packing is not None and head is not Causal:
        raise UsageError(f"`packing` does not apply to a {head.title}.")
    if start_from is not None and (untied or tokenizer is not None):
        raise UsageError(
            f"A trained model keeps its layers and tokens. Leave out `{'untied' if untied else 'tokenizer'}`."
        )
    if start_from is None and trust_remote_code:
        raise UsageError("`trust_remote_code` applies only to the model of `start_from`.")
    whole = [pairs] if validation is None else [pairs, validation]
    lengths = {"max_source_length": max_source_length, "max_target_length": max_target_length}
    start = (start_from, trust_remote_code, tokenizer, untied)
    kind = partial(StreamJob if streams else CorpusJob, packing=packing) if head is Causal else UserJob
    job = kind(head, whole, output, *start, lengths, ponder_warmup_steps, curves, callbacks, settings)
    return run(job, output, overwrite)
