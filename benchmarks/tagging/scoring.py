"""Runs taggers on the same sorted batches, for their entity F1, their steps and their time."""

import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import DataCollatorForTokenClassification

from transformers_ut.data import read_tagged, tokenize_tagged
from transformers_ut.training.metrics import entity_scores

BATCH = 32
_FREQUENT, _SLOWEST = 5, 12  # A word that occurs this often may be among this many.

Tagger = Callable[..., Any]
Scores = dict[str, Any]


class Sentences:
    """A file's sentences, or one in `every`, in batches from short to long."""

    def __init__(self, path: Path, tokenizer: Any, names: list[str], device: str = "cpu", every: int = 1) -> None:
        data = read_tagged(path)[0].shard(every, 0, contiguous=False)
        rows = tokenize_tagged(data, tokenizer, names).to_list()
        order = sorted(range(len(rows)), key=lambda row: len(rows[row]["input_ids"]))
        collate = DataCollatorForTokenClassification(tokenizer)
        groups = (order[at : at + BATCH] for at in range(0, len(rows), BATCH))
        self.batches = [collate([rows[row] for row in group]).to(device) for group in groups]
        self.firsts = [batch.pop("labels") >= 0 for batch in self.batches]
        self.names, self.words, self.tags = names, data[order]["words"], data[order]["tags"]

    def by_word(self, grids: list[Tensor]) -> list[list[int]]:
        """From a number for each token to that of each word's first token."""
        batches = zip(grids, self.firsts, strict=True)
        return [row[first].tolist() for batch in batches for row, first in zip(*batch, strict=True)]

    def f1(self, logits: list[Tensor]) -> float:
        tags = [[self.names[best] for best in row] for row in self.by_word([each.argmax(-1) for each in logits])]
        return round(100 * entity_scores(tags, self.tags)["entity_f1"], 2)

    def scores(self, outputs: list[Any], depth: int) -> Scores:
        """Stock ALBERT reports no steps, and takes `depth`."""
        steps = [each.ponder_steps[each.ponder_steps > 0] for each in outputs if "ponder_steps" in each]
        mean = torch.cat(steps).float().mean().item() if steps else depth
        return {"f1": self.f1([each.logits for each in outputs]), "mean_steps": round(mean, 2)}

    def effort(self, outputs: list[Any]) -> Scores:
        """The mean steps of each kind of word, and of the frequent words that took longest."""
        kinds, words = defaultdict(list), defaultdict(list)
        for row in zip(self.words, self.tags, self.by_word([each.ponder_steps for each in outputs]), strict=True):
            for word, tag, steps in zip(*row, strict=True):
                kinds[tag.rpartition("-")[2]].append(steps)
                words[word.lower()].append(steps)  # ALBERT reads no case.
        frequent = {word: steps for word, steps in words.items() if len(steps) >= _FREQUENT}
        return {"kinds": dict(_slowest_first(kinds)), "words": dict(_slowest_first(frequent)[:_SLOWEST])}


def _slowest_first(steps: dict[str, list[int]]) -> list[tuple[str, float]]:
    return sorted(((name, round(fmean(each), 2)) for name, each in steps.items()), key=lambda pair: -pair[1])


@torch.inference_mode()
def run(tagger: Tagger, batches: list[Any]) -> list[Any]:
    return [tagger(**batch) for batch in batches]


@torch.inference_mode()
def race(taggers: dict[str, Tagger], batches: list[Any]) -> tuple[dict[str, list[Any]], dict[str, float]]:
    """Each one's outputs and seconds. They take turns at each batch, so a change in the machine's speed hits all."""
    outputs: dict[str, list[Any]] = {name: [] for name in taggers}
    seconds = dict.fromkeys(taggers, 0.0)
    for tagger in taggers.values():
        tagger(**batches[0])  # warms up
    for number, batch in enumerate(batches):
        for name in reversed(taggers) if number % 2 else taggers:
            start = time.perf_counter()
            outputs[name].append(output := taggers[name](**batch))
            output.logits.cpu()  # waits for a GPU
            seconds[name] += time.perf_counter() - start
    return outputs, seconds


def choose(candidates: dict[str, Scores], needed: float) -> str:
    """The one with the fewest steps among those that reach this F1, or else the best."""
    needed = min(needed, max(scores["f1"] for scores in candidates.values()))
    good = [name for name, scores in candidates.items() if scores["f1"] >= needed]
    return min(good, key=lambda name: candidates[name]["mean_steps"])
