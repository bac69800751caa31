"""The job of a causal model: texts packed into full rows, either all before training or as it goes."""

import hashlib
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pyarrow.compute as pc
from accelerate import PartialState
from accelerate.utils import gather_object
from datasets import Dataset, Features, IterableDataset, List, Value
from filelock import FileLock

from ..data.token_ids import packed, text_ids
from ..errors import UsageError, count
from ..inference.heads.causal import are_chats
from ..publishing import TOKENS
from .rows import split, warn_of_unknown
from .settings import BATCH_SIZE, EPOCHS, MIN_STEPS
from .trainer import CheckedTrainer
from .user_job import UserJob

Text = dict[str, Any]  # its `source`, and perhaps whether it `goes_on`

_WINDOW = 4_000_000  # characters that are tokenized and packed at a time
_LANES = 8  # places in a stream that fill a window together, so that it mixes files
_HELD_OUT = 500_000  # characters
_FEW_UPDATES = 100
_BATCH = "per_device_train_batch_size"
_PACKED = Features(dict.fromkeys(("input_ids", "labels", "position_ids"), List(Value("int32"))))

logger = logging.getLogger(__name__)


@dataclass
class CorpusJob(UserJob):
    packing: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.packing is not False:
            self.identity["packing"] = self.packing or "auto"

    def split(self) -> tuple[list[Dataset], str]:
        return split(*self.whole, most=_texts_in(self.whole[0], _HELD_OUT))

    def training_rows(self, config: Any) -> tuple[Dataset, dict[str, Any]]:
        """Chats are not packed unasked, and nor are texts if the given epochs would then be a handful of updates."""
        texts, chats = self.data[0], are_chats(self.data[0], self.tokenizer)
        if self.packing is False or (chats and not self.packing):
            return super().training_rows(config)
        rows = self._packed(super().training_rows(config)[0] if chats else texts, chats)
        chosen = self.batch(rows)
        before, after = self.arguments(len(texts)).updates, (args := self.arguments(len(rows), **chosen)).updates
        if not self.packing and after < min(_FEW_UPDATES, before / 2):
            logger.info(
                f"Did not pack the texts, as that would leave {count(after, 'update')}. To do so, set `packing`."
            )
            return super().training_rows(config)
        self.chosen |= {"packing": True}
        logger.info(
            f"Packed {count(len(texts), 'text')} into {count(len(rows), 'row')} of up to "
            f"{self.tokenizer.model_max_length:,} tokens, for {count(after, 'update')} of "
            f"{count(args.per_device_train_batch_size, 'row')} on each device."
        )
        return rows, chosen

    def batch(self, rows: Dataset, endless: bool = False) -> dict[str, Any]:
        """Rows for as many texts as an unpacked batch has. A new model gets more, if enough updates remain."""
        same = math.ceil(BATCH_SIZE * len(rows) / len(self.data[0]))
        more = 0 if self.start_from else BATCH_SIZE if endless else EPOCHS * len(rows) // MIN_STEPS
        sizes = {_BATCH: min(max(same, more), BATCH_SIZE), "per_device_eval_batch_size": 2 * BATCH_SIZE}
        return {} if _BATCH in self.given or self.packing is False else sizes

    def _packed(self, texts: Dataset, chats: bool) -> Dataset:
        """Kept beside the checkpoints until the run ends, for a resume and for the other processes."""
        tokenizer, length, seed = self.tokenizer, self.tokenizer.model_max_length, self.args.order_seed

        def pack(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
            ids = batch["input_ids"] if chats else text_ids(tokenizer, batch)
            rows = list(packed(zip(ids, batch.get("labels", ids), strict=True), length, divides=not chats))
            return {name: [row[name] for row in rows] for name in _PACKED}

        made_of = texts._fingerprint, length, seed, sorted(tokenizer.get_vocab().items()), tokenizer("a b").input_ids
        file = self.output / TOKENS / f"{hashlib.sha256(repr(made_of).encode()).hexdigest()[:32]}.arrow"
        with FileLock(file.with_name("lock")):
            if not file.exists():
                options = {"batch_size": _texts_in(self.data[0], _WINDOW), "features": _PACKED, "desc": "Packing"}
                texts = texts.shuffle(seed, keep_in_memory=True)  # or a row would hold neighbours of a sorted file
                texts.map(pack, batched=True, remove_columns=texts.column_names, cache_file_name=str(file), **options)
        return Dataset.from_file(str(file))


@dataclass
class StreamJob(CorpusJob):
    """The first window of the stream gives the tokenizer, the defaults and the texts that are held out."""

    def __post_init__(self) -> None:
        self.stream = self.whole[0]
        by_epochs = "num_train_epochs" in self.settings or "epoch" in self.settings.values()
        if by_epochs or "max_steps" not in self.settings:
            raise UsageError("A stream's length is unknown. With `streaming`, give `max_steps` and no epochs.")
        if unused := [name for name in self.settings if name.startswith(("dataloader_", "train_sampling", "ignore_d"))]:
            raise UsageError(f"`{unused[0]}` does not apply to `streaming`.")
        self.whole = list(map(_beginning, self.whole, (_WINDOW, _HELD_OUT)))
        if set(self.whole[0].column_names) - {"goes_on"} != {"source"}:
            raise UsageError("Pass a stream with texts in its only column, 'source', as `read_texts` gives it.")
        if self.tokenizer is None and self.start_from is None:
            self.tokenizer = "subwords"  # which can spell what comes later
        super().__post_init__()
        self.identity["the number of streamed files"] = self.stream.num_shards

    def training_rows(self, config: Any) -> tuple[Dataset, dict[str, Any]]:
        rows = Dataset.from_list(self._rows(self.data[0].to_list()), _PACKED)
        return rows, self.batch(rows, endless=True)

    def learnt(self, noun: str) -> str:
        return "a stream of texts"

    def new_trainer(self, *args: Any, **parts: Any) -> CheckedTrainer:
        self.args.ignore_data_skip = True  # Trainer would tokenize all that the run has seen again
        return StreamTrainer(*args, rows=self.rows_from, **parts)

    def rows_from(self, place: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Rows without end, the same in all processes. `place` is kept at the next one."""
        held_out = {*self.data[1]["source"]} - {*self.data[0]["source"]}
        while True:
            for texts, lanes in windows(self.stream, _WINDOW, place["lanes"]):
                random = np.random.default_rng([self.args.order_seed, place["window"]])
                random.shuffle(kept := [text for text in texts if text["source"] not in held_out])
                random.shuffle(rows := self._rows(kept))
                if place["window"]:
                    warn_of_unknown(self.head, "streamed", rows, self.tokenizer)
                for row in rows[place["row"] :]:
                    place |= {"lanes": lanes, "row": place["row"] + 1}
                    yield row
                place |= {"window": place["window"] + 1, "row": 0}
            place["lanes"] = ()

    def _rows(self, texts: list[Text]) -> list[Any]:
        """Each process tokenizes its share."""
        processes, length = PartialState(), self.tokenizer.model_max_length
        size = math.ceil(len(texts) / processes.num_processes)
        own = texts[size * processes.process_index :][:size]
        columns = {name: [text[name] for text in own] for name in self.data[0].column_names}
        documents = [(ids, ids) for ids in gather_object(text_ids(self.tokenizer, columns))]
        groups = ([each] for each in documents) if self.packing is False else [documents]
        return [row for group in groups for row in packed(group, length)]


class StreamTrainer(CheckedTrainer):
    """Its loader reads no further than the update, so a checkpoint knows the next row."""

    def __init__(self, *args: Any, rows: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rows, self.carried = rows, {"window": 0, "lanes": (), "row": 0}

    def get_train_dataloader(self) -> Any:
        args, rows = self.args, self.rows(self.carried)
        while True:
            update = list(islice(rows, args.train_batch_size * args.world_size))
            yield self.data_collator(update[args.process_index :: args.world_size])


def windows(stream: IterableDataset, characters: int, states: Any = ()) -> Iterator[tuple[list[Text], Any]]:
    """The texts of one epoch, a window at a time, each with the `states` from which it is read again.

    The stream's own shuffling would lose its buffer at a resume.
    """
    number = min(stream.num_shards, _LANES)
    lanes = [stream.shard(number, at) for at in range(number)]
    for lane, state in zip(lanes, states, strict=False):
        lane.load_state_dict(state)
    readers = list(map(iter, lanes))
    while texts := [text for reader in readers for text in _take(reader, characters // number)]:
        yield texts, states
        states = [lane.state_dict() for lane in lanes]


def _beginning(rows: Dataset | IterableDataset, characters: int) -> Dataset:
    return Dataset.from_list(next(windows(rows, characters), ([],))[0]) if isinstance(rows, IterableDataset) else rows


def _take(texts: Iterator[Text], characters: int) -> Iterator[Text]:
    while characters > 0 and (text := next(texts, None)):
        yield text
        characters -= len(text.get("source", "")) + 1


def _texts_in(rows: Dataset, characters: int) -> int:
    """How many have about so many characters."""
    return math.ceil(characters / (pc.mean(pc.binary_length(rows.data.column("source"))).as_py() + 1))
