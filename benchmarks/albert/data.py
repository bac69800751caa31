"""Tagged sentences and labelled texts: how stock ALBERT trains on them, and how any model is scored on them."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from datasets import Dataset
from torch import Tensor

from transformers_ut.data import read_labelled, read_tagged, tokenize_labelled, tokenize_tagged
from transformers_ut.inference.metrics import entity_scores
from transformers_ut.training.rows import CUT

_FREQUENT, _SLOWEST = 5, 12  # A word that occurs this often may be among this many.


class Texts:
    """A file's rows, or one in `every`, in batches from short to long."""

    metric, batch_sizes = "accuracy", (32, 1)
    stock: Any = transformers.AlbertForSequenceClassification
    collator: Any = transformers.DataCollatorWithPadding

    @staticmethod
    def read(path: Path) -> Dataset:
        return read_labelled(path)[0]

    @staticmethod
    def encode(rows: Dataset, tokenizer: Any, names: list[str]) -> Dataset:
        return tokenize_labelled(rows, tokenizer, names, max_length=CUT)[0]

    def __init__(
        self, path: Path, tokenizer: Any, names: list[str], batch_size: int = 32, device: str = "cpu", every: int = 1
    ) -> None:
        data = self.read(path).shard(every, 0, contiguous=False)
        rows, collate = self.encode(data, tokenizer, names).to_list(), self.collator(tokenizer)
        order = sorted(range(len(rows)), key=lambda row: len(rows[row]["input_ids"]))
        groups = (order[at : at + batch_size] for at in range(0, len(rows), batch_size))
        self.batches = [collate([rows[row] for row in group]).to(device) for group in groups]
        self.labels = [batch.pop("labels") for batch in self.batches]
        self.names, self.rows = names, data.select(order)

    def score(self, logits: list[Tensor]) -> float:
        return (torch.cat(logits).argmax(-1) == torch.cat(self.labels)).double().mean().item()

    def scores(self, outputs: list[Any]) -> dict[str, float]:
        """The score in points, and the mean steps of a model that reports them."""
        steps = [each.ponder_steps[each.ponder_steps > 0] for each in outputs if "ponder_steps" in each]
        mean = {"mean_steps": round(torch.cat(steps).float().mean().item(), 2)} if steps else {}
        return {"score": round(100 * self.score([each.logits for each in outputs]), 2), **mean}

    def effort(self, outputs: list[Any]) -> dict[str, dict[str, float]]:
        """Mean steps by kind of word. A classifier's words all take their row's."""
        return {}


class Sentences(Texts):
    metric, batch_sizes = "entity F1", (32,)
    stock, collator = transformers.AlbertForTokenClassification, transformers.DataCollatorForTokenClassification
    encode = staticmethod(tokenize_tagged)

    @staticmethod
    def read(path: Path) -> Dataset:
        return read_tagged(path)[0]

    def by_word(self, grids: list[Tensor]) -> list[list[int]]:
        """From a number for each token to that of each word's first token."""
        batches = zip(grids, self.labels, strict=True)
        return [row[labels >= 0].tolist() for batch in batches for row, labels in zip(*batch, strict=True)]

    def score(self, logits: list[Tensor]) -> float:
        tags = [[self.names[best] for best in row] for row in self.by_word([each.argmax(-1) for each in logits])]
        return entity_scores(tags, self.rows["tags"][:])["entity_f1"]

    def effort(self, outputs: list[Any]) -> dict[str, dict[str, float]]:
        kinds, words = defaultdict(list), defaultdict(list)
        taken = self.by_word([each.ponder_steps for each in outputs])
        for row in zip(self.rows["words"], self.rows["tags"], taken, strict=True):
            for word, tag, steps in zip(*row, strict=True):
                kinds[tag.rpartition("-")[2]].append(steps)
                words[word.lower()].append(steps)  # ALBERT reads no case.
        frequent = {word: steps for word, steps in words.items() if len(steps) >= _FREQUENT}
        return {
            "Words by their true tag": dict(_slowest_first(kinds)),
            "Slowest frequent words": dict(_slowest_first(frequent)[:_SLOWEST]),
        }


def _slowest_first(steps: dict[str, list[int]]) -> list[tuple[str, float]]:
    return sorted(((name, round(fmean(each), 2)) for name, each in steps.items()), key=lambda pair: -pair[1])
