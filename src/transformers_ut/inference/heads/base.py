"""What a head tells training, and the loop in which all heads run on texts."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import datasets
import torch
from datasets import Dataset
from tqdm.auto import tqdm
from transformers import DataCollatorForSeq2Seq, PreTrainedModel, PreTrainedTokenizerBase
from transformers.generation import BaseStreamer
from transformers.tokenization_utils_base import LARGE_INTEGER

from ...configuration_universal_transformer import check_count
from ...data.token_ids import MAX_ROW_TOKENS
from ...data.tokenization import keep_first_space, trim_offsets
from ...errors import UsageError, count
from ..batches import by_length
from ..metrics import LOWER_IS_BETTER

_SORTED_BATCHES = 32
_NOTES = {
    "cut": ("input", "Cut {} to {limit:,} tokens."),
    "unknown": ("input", "{} had characters or words that the tokenizer does not know."),
    "unfinished": ("output", "{} reached the length limit. To allow more, set `max_new_tokens`."),
    "full": ("output", "{} ended at the last position that the model has."),
    "new labels": ("label", "The data has {} that the model does not know, and so never gets right."),
}

Lengths = dict[str, int | None]  # `max_source_length` and `max_target_length`

logger = logging.getLogger(__name__)


class Output(NamedTuple):
    text: str
    steps: dict[str, list[int]]  # of each token, for each stack
    tags: Sequence[str] = ()  # or labels
    halted: bool | None = None  # whether all tokens stopped before the cap, in an encoder that can halt
    confidence: float | None = None  # the probability of its least likely label


class _Streamer(BaseStreamer):
    def __init__(self, show: Callable[[list[int]], None]) -> None:
        self.show = show
        self.new: list[int] | None = None

    def put(self, value: torch.Tensor) -> None:
        self.new = [] if self.new is None else self.new + value.flatten().tolist()  # the prompt comes first
        self.show(self.new)

    def end(self) -> None:
        pass


class Head:
    """The class says how to train one kind of model. An instance runs a model of that kind, with fixed options."""

    name: ClassVar[str]
    kind: ClassVar[type[PreTrainedModel]]
    columns: ClassVar[tuple[str, ...]]  # of its data, the input's first
    reader: ClassVar[str]
    scores: ClassVar[tuple[str, ...]]  # the chief one first
    lengths: ClassVar[tuple[str, ...]] = ("max_source_length",)
    unused: ClassVar[tuple[str, ...]] = ()  # settings that it would ignore
    arguments: ClassVar[dict[str, Any]] = {}  # for Trainer, where its defaults differ from the other heads'
    exits_early: ClassVar[bool] = False  # whether a trained model that gains the confidence rule gets that recipe
    decodes_in_pieces: ClassVar[bool] = False  # whether its stock pipeline decodes parts of a text, and joins them
    # For the model card:
    pipeline: ClassVar[str]
    title: ClassVar[str]
    row: ClassVar[str]
    call: ClassVar[str] = '"your text"'

    @classmethod
    def check(cls, rows: Dataset) -> None:
        if not set(cls.columns) <= set(getattr(rows, "column_names", None) or ()) or not len(rows):
            names = ("column " if len(cls.columns) == 1 else "columns ") + " and ".join(map(repr, cls.columns))
            raise UsageError(f"Pass a data set with rows in the {names}, as `{cls.reader}` gives it.")

    @classmethod
    def depths(cls) -> list[str]:
        """The settings for the steps of its stacks."""
        return [name for name in ("num_encoder_steps", "num_decoder_steps") if name not in cls.unused]

    @classmethod
    def defaults(cls, given: dict[str, Any], untied: bool) -> dict[str, Any]:
        """The config fields of a new model, where they differ from the other heads'."""
        return {}

    @classmethod
    def new_tokenizer(cls, rows: Dataset) -> PreTrainedTokenizerBase | None:
        """Its tokenizer, if the user has no choice."""
        return None

    @classmethod
    def spell(cls, tokenizer: PreTrainedTokenizerBase, rows: Dataset, config: dict[str, Any]) -> None:
        """Teaches a tokenizer the other ways to write these rows, before it gains the tokens that it lacks."""

    @classmethod
    def adapt(cls, tokenizer: PreTrainedTokenizerBase, limit: int) -> PreTrainedTokenizerBase:
        """The tokenizer to train with and to save. It carries the `limit` on a row to scoring and to pipelines."""
        tokenizer.model_max_length, tokenizer.truncation_side, tokenizer.padding_side = limit, "right", "right"
        keep_first_space(tokenizer, cls.decodes_in_pieces)
        if "tags" in cls.columns:
            trim_offsets(tokenizer)
        return tokenizer

    @classmethod
    def configure(cls, data: list[Dataset], earlier: Any) -> dict[str, Any]:
        """The config fields that follow from the data. `earlier` is the config of a start with this very head."""
        return {}

    @classmethod
    def initialize(cls, model: PreTrainedModel, rows: Dataset) -> None:
        """Fits a new output layer to the training rows."""

    @classmethod
    def encode(cls, rows: Dataset, tokenizer: Any, config: Any, lengths: Lengths) -> tuple[Dataset, int]:
        """Token ids and labels, and the number of rows that were cut."""
        raise NotImplementedError

    @classmethod
    def merit(cls, results: dict[str, Any]) -> float:
        """What the best of a run's checkpoints has most of."""
        name = next(name for name in (*cls.scores, "loss") if name in results)
        return -results[name] if name in LOWER_IS_BETTER else results[name]

    @classmethod
    def collator(cls, tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> Any:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.padding_side = "right"
        return DataCollatorForSeq2Seq(tokenizer, model)

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, batch_size: int, **options: Any
    ) -> None:
        check_count("batch_size", batch_size)
        if options.get("num_return_sequences", 1) != 1:
            raise UsageError("Each text gets one output here. For `num_return_sequences`, use the pipeline.")
        self.model, self.batch_size, self.options = model.eval(), batch_size, options
        self.tokenizer = copy.deepcopy(tokenizer)  # truncating is a setting that sticks
        if tokenizer.model_max_length > LARGE_INTEGER:  # none is set, and attention over a huge row would never end
            self.tokenizer.model_max_length = MAX_ROW_TOKENS
        self.tokenizer.model_max_length = within_positions(model.config, self.tokenizer.model_max_length)
        self.notes: Counter[str] = Counter()
        self.watcher: Callable[[str], None] | None = None  # is shown a lone row's output as it grows

    def read(self, texts: list[Any]) -> list[dict[str, Any] | None]:
        """For each text, its `input_ids` and whatever else `run` needs; or None if it is to get no output."""
        rows = self.tokenizer(texts, verbose=False).input_ids
        for row, text in enumerate(texts):
            if len(rows[row]) > self.tokenizer.model_max_length:
                rows[row] = self.tokenizer(text, truncation=True).input_ids
                self.notes["cut"] += 1
        return [{"input_ids": ids, "text": text} if text else None for text, ids in zip(texts, rows, strict=True)]

    def run(self, batch: list[dict[str, Any]]) -> list[Output]:
        raise NotImplementedError

    def evaluate(self, rows: Dataset) -> dict[str, Any]:
        """The `scores`, and the mean steps of a token."""
        raise NotImplementedError

    def outputs(self, texts: Iterable[Any]) -> Iterator[Output]:
        """An output for each text, in order, with only a few batches in memory."""
        stream = iter(texts)
        while chunk := list(islice(stream, self.batch_size * _SORTED_BATCHES)):
            rows = {number: row for number, row in enumerate(self.read(chunk)) if row}
            self.notes["unknown"] += sum(self.tokenizer.unk_token_id in row["input_ids"] for row in rows.values())
            made = self.run_in_batches(rows)
            yield from (made.get(number, Output("", {})) for number in range(len(chunk)))

    def run_in_batches(self, rows: dict[int, dict[str, Any]]) -> dict[int, Output]:
        numbers = list(rows)
        made: dict[int, Output] = {}
        for batch in by_length([len(row["input_ids"]) for row in rows.values()], self.batch_size):
            chosen = [numbers[at] for at in batch]
            made.update(zip(chosen, self.run([rows[number] for number in chosen]), strict=True))
        return made

    def answers(self, rows: Dataset) -> list[Output]:
        return list(tqdm(self.outputs(rows[self.columns[0]]), "Scoring", len(rows), leave=False, disable=None))

    def padded(self, batch: list[dict[str, Any]], side: str = "right") -> dict[str, torch.Tensor]:
        ids = {"input_ids": [row["input_ids"] for row in batch]}
        inputs = self.tokenizer.pad(ids, padding_side=side, return_attention_mask=True, return_tensors="pt")
        return dict(inputs.to(self.model.device))

    def setting(self, name: str) -> Any:
        """The value that `generate` will use."""
        return self.options.get(name, getattr(self.model.generation_config, name, None))

    def ends(self) -> list[int]:
        end = self.setting("eos_token_id")
        return torch.tensor(self.tokenizer.eos_token_id if end is None else end).flatten().tolist()

    def streaming(self, text_of: Callable[[list[int]], str]) -> dict[str, Any]:
        """The options that let the `watcher` see the output. Among beams, none is the output until the end."""
        if not (watcher := self.watcher) or (self.setting("num_beams") or 1) > 1:
            return {}
        return {"streamer": _Streamer(lambda new: watcher(text_of(new)))}

    def refuse(self, names: Iterable[str]) -> None:
        for name in names:
            if self.options.get(name) is not None:
                raise UsageError(f"`{name}` does not apply to a {self.title}.")

    def warn(self) -> None:
        """Logs what was lost on the way."""
        for note, (noun, message) in _NOTES.items():
            if self.notes[note]:
                logger.warning(message.format(count(self.notes[note], noun), limit=self.tokenizer.model_max_length))


def within_positions(config: Any, length: int) -> int:
    learned = getattr(config, "position_embedding", None) == "learned"
    return min(length, config.max_position_embeddings) if learned else length


def mean_steps(outputs: list[Output], *stacks: str) -> float:
    real = [steps for output in outputs for stack in stacks for steps in output.steps.get(stack, ()) if steps]
    return sum(real) / max(len(real), 1)


def decode(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@contextmanager
def no_bars() -> Iterator[None]:
    """For tokenizing a few rows at a time, where each would leave a finished bar behind."""
    shown = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            datasets.enable_progress_bars()
