"""An experiment's data and its test. What kind of model learns it is told by one of `train`'s heads."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..card import pipeline_usage
from ..data import train_tokenizer
from ..inference.heads import Head
from ..plots import Picture

Row = dict[str, Any]
Result = dict[str, Any]  # what `result.json` holds

BATCH = 100


def new_tokenizer(texts: list[str], tokens: Any, vocab_size: int | None = None) -> PreTrainedTokenizerBase:
    return train_tokenizer(Dataset.from_dict({"source": texts}), tokens, vocab_size)


@dataclass
class Task:
    """One part of an experiment. A subclass's own fields are settings, which a preset or a flag may change."""

    part: str
    data: str  # empty if it is generated

    head: ClassVar[type[Head]]
    parts: ClassVar[tuple[str, ...]]
    needs_data: ClassVar[bool] = True
    perfect: ClassVar[float | None] = None  # The validation score at which training stops early.
    test_only: ClassVar[tuple[str, ...]] = ()  # Settings whose change needs a new test, but no new training.
    licence: ClassVar[str] = "apache-2.0"
    validated_by: ClassVar[str]
    summary: ClassVar[Any]  # For the model card: what the model does, where the data is from, and what it cannot do.
    call: ClassVar[Any]  # The arguments that the card's example gives to the pipeline.

    def __post_init__(self) -> None:
        self.tokenizer: PreTrainedTokenizerBase
        self.training: Sequence[Row]
        self.validation: Sequence[Row]
        self.tests: dict[Any, Any] = {}  # The test sets that were read from files.

    def load(self, rows: int, seed: int) -> dict[str, Any]:
        """Sets `tokenizer`, `training` and `validation`, and returns the config fields that follow from them.

        Generated data has `rows` training rows. Only they depend on `seed`.
        """
        raise NotImplementedError

    def encode(self, row: Row) -> Mapping[str, Any]:
        """Its token ids and its labels."""
        raise NotImplementedError

    def collate(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        return dict(self._collator(list(map(self.encode, rows))))

    @cached_property
    def _collator(self) -> Any:
        return self.head.collator(self.tokenizer, None)

    def lengths(self) -> list[int]:
        """Of the training rows, if they are to be batched with rows of like length."""
        return []

    def validate(self, model: PreTrainedModel) -> float:
        """The score by which checkpoints and seeds are chosen. Higher is better."""
        raise NotImplementedError

    def test(self, model: PreTrainedModel) -> dict[str, Any]:
        """Numbers, which become the columns of a table, and any details beside them."""
        raise NotImplementedError

    def fingerprint(self) -> str | None:
        """Tells one set of files from another, by the vocabulary, and each split's size and a thousand of its rows."""
        if not self.needs_data:
            return None
        splits = (self.training, self.validation, *self.tests.values())
        sample = [[len(rows), *(rows[at] for at in range(0, len(rows), len(rows) // 1000 + 1))] for rows in splits]
        text = json.dumps([self.tokenizer.get_vocab(), sample], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def initialise(self, model: PreTrainedModel) -> None:
        """Changes a new model's weights before training."""

    def saved_settings(self) -> dict[str, Any]:
        """Config fields in which the saved model differs from the one in training."""
        return {}

    def embed(self, model: PreTrainedModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """The model's arguments for what `collate` gave."""
        return batch

    def usage(self, name: str) -> str:
        """Python that uses the model, for its card."""
        return pipeline_usage(self.head.pipeline, name, self.call)

    def draw_model(self, model: PreTrainedModel, result: Result) -> dict[str, Picture]:
        """Pictures of one trained model, by file name."""
        return {}

    @classmethod
    def draw_results(cls, results: list[Result]) -> dict[str, Picture]:
        """Pictures that compare tested runs, all seeds included, by file name."""
        return {}

    def passes(self, model: Any, rows: Sequence[Row], **options: Any) -> Iterator[tuple[dict[str, Tensor], Any]]:
        """Each batch of the rows, in order, with the model's output."""
        for start in range(0, len(rows), BATCH):
            batch = {name: value.to(model.device) for name, value in self.collate(rows[start : start + BATCH]).items()}
            with torch.no_grad():
                output = model(**self.embed(model, batch), **options)
            yield batch, output

    def mean_steps(self, model: PreTrainedModel, rows: Sequence[Row]) -> float:
        """Over the tokens of all stacks. A decoder reads the right answer."""
        config, total, tokens = model.config, 0, 0
        if config.halting == "none" and config.num_encoder_steps == config.num_decoder_steps:
            return float(config.num_encoder_steps)
        for _, output in self.passes(model, rows):
            for steps in (value for name, value in output.items() if name.endswith("ponder_steps")):
                total, tokens = total + int(steps.sum()), tokens + int(steps.count_nonzero())
        return total / tokens
