"""bAbI: answer a question about a story. Each fact is one vector, so the model attends to facts and ponders on them."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..data import DataError
from ..inference.heads import Classifier
from ..model.validation import IGNORED
from ..plots import Picture
from ..plots.facts import plot_facts
from . import sources
from .matching import start_matching
from .task import Result, Row, Task, new_tokenizer

_PLACES = 16  # The most words in a fact. The last rows of the embedding table are a mask for each place.
SOLVED = 0.05
_LINE = re.compile(r"(\d+) ([^\t]+)(?:\t([^\t]+)\t([\d ]+))?")
_COPIES = 10  # of task 3's small training set, to match the others in size
_NAMES = ("mary john sandra daniel", "bathroom bedroom garden hallway kitchen office", "apple football milk")
Story = list[tuple[str, str | None, list[int]]]  # each line's text, and a question's answer and supporting lines

_USAGE = """import torch
import transformers_ut
from transformers import AutoModelForSequenceClassification, AutoTokenizer

model = AutoModelForSequenceClassification.from_pretrained({name!r})
tokenizer = AutoTokenizer.from_pretrained({name!r})
lines = {lines!r}  # the question, then the facts from last to first
words = tokenizer(lines, add_special_tokens=False, padding=True, return_tensors="pt")
embed = model.get_input_embeddings()
masks = embed(len(tokenizer) + torch.arange(words.input_ids.shape[1]))
facts = (embed(words.input_ids) * masks * words.attention_mask[..., None]).sum(1) / 2
model.config.id2label[model(inputs_embeds=facts[None]).logits.argmax().item()]"""


def questions(number: int, stories: list[Story]) -> list[Row]:
    """A row for each question: it comes first and the facts follow from last to first, so a position is an age."""
    rows = []
    for story in stories:
        facts: dict[int, str] = {}
        for line, (text, answer, supporting) in enumerate(story, 1):
            text = text.lower().strip(" .?")
            if answer is None:
                facts[line] = text
            else:
                places = [at for at, fact in enumerate(reversed(facts), 1) if fact in supporting]
                lines = [text, *reversed(facts.values())]
                rows.append({"task": number, "lines": lines, "answer": answer, "supporting": places})
    return rows


def renamed(row: Row, rng: random.Random) -> Row:
    """The same story, with people, rooms and things each swapped among themselves."""
    kinds = [names.split() for names in _NAMES]
    new = {old: name for kind in kinds for old, name in zip(kind, rng.sample(kind, len(kind)), strict=True)}
    answer, *lines = (" ".join(new.get(word, word) for word in text.split()) for text in (row["answer"], *row["lines"]))
    return row | {"lines": lines, "answer": answer}


@dataclass
class Babi(Task):
    """A part is `qa1` to `qa20`, or `joint` for all at once. With `-1k` after it, it takes the small training set.

    `joint-renamed` fills up task 3's training set, if it is the small one, with copies that have other names.
    """

    facts: int = 1000  # How many of a story's latest facts the model reads.
    matching: float = 0.0  # Above 0 the model starts out matching words, and this is how alike the masks are.

    head = Classifier
    parts = tuple(name + size for size in ("", "-1k") for name in (*(f"qa{n}" for n in range(1, 21)), "joint"))
    parts += ("joint-renamed",)
    summary = (
        "It answers bAbI questions about short stories. It reads each fact as one vector, through `inputs_embeds`. It "
        "knows bAbI's few words, in lower case and without punctuation, and chooses among the answers it has seen. "
        "The data is bAbI v1.2, by Weston et al. 2015 (CC BY 3.0)."
    )
    validated_by = "accuracy on a tenth of the training stories"
    perfect = 1.0

    def load(self, rows: int, seed: int) -> dict[str, Any]:
        name, _, variant = self.part.partition("-")
        training: list[Row] = []
        validation: list[Row] = []
        self.tests, self._sizes = {}, {}
        for number in range(1, 21) if name == "joint" else [int(name.removeprefix("qa"))]:
            folder = "en" if variant == "1k" or not self._has_10k(number) else "en-10k"
            stories, self._sizes[number] = self._read(folder, number, "train"), "1k" if folder == "en" else "10k"
            held = max(len(stories) // 10, 1)
            training += (rows_of_task := questions(number, stories[:-held]))
            if (variant, number, folder) == ("renamed", 3, "en"):
                rng = random.Random(0)
                training += [renamed(row, rng) for row in rows_of_task * (_COPIES - 1)]
            validation += questions(number, stories[-held:])
            self.tests[number] = questions(number, self._read(folder, number, "test"))
            if not (training and validation and self.tests[number]):
                raise DataError(f"Task {number} in {self.data} has too few questions to train, validate and test on.")
        self.training, self.validation = training, sorted(validation, key=lambda row: len(row["lines"]))
        self.tokenizer = new_tokenizer(sorted({line for row in training for line in row["lines"]}), "words")
        self._answers = {answer: at for at, answer in enumerate(sorted({row["answer"] for row in training}))}
        self._ids = cache(self._encode)
        return {"vocab_size": len(self.tokenizer) + _PLACES, "id2label": dict(enumerate(self._answers))}

    def collate(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        stories = [row["lines"][: 1 + self.facts] for row in rows]
        grid = np.zeros((len(rows), max(map(len, stories)), _PLACES), np.int64)
        for at, lines in enumerate(stories):
            grid[at, : len(lines)] = list(map(self._ids, lines))
        ids = torch.from_numpy(grid[:, :, : grid.any((0, 1)).sum()].copy())
        # An answer that training never gave has no class, and counts as an error.
        labels = torch.tensor([self._answers.get(row["answer"], IGNORED) for row in rows])
        return {"input_ids": ids, "attention_mask": (ids[:, :, 0] > 0).long(), "labels": labels}

    def lengths(self) -> list[int]:
        return [len(row["lines"]) for row in self.training]

    def initialise(self, model: PreTrainedModel) -> None:
        if self.matching:
            start_matching(model, model.get_input_embeddings().weight.detach()[-_PLACES:], self.matching)

    def embed(self, model: PreTrainedModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """A fact is the sum of its words' embeddings, each times a learned mask for its place."""
        embed, real = model.get_input_embeddings(), batch["attention_mask"].bool()
        ids = batch["input_ids"][real]  # (facts, words)
        masks = embed(model.config.vocab_size - _PLACES + torch.arange(ids.shape[1], device=ids.device))
        words = embed(ids) * masks * (ids != model.config.pad_token_id)[..., None]
        facts = words.new_zeros(*real.shape, words.shape[-1])
        facts[real] = words.sum(1) / 2  # Four words are as loud as a position.
        return {"inputs_embeds": facts, "attention_mask": batch["attention_mask"], "labels": batch["labels"]}

    def validate(self, model: PreTrainedModel) -> float:
        return 1 - self._error(model, self.validation)

    def test(self, model: PreTrainedModel) -> dict[str, Any]:
        tests = {number: sorted(rows, key=lambda row: len(row["lines"])) for number, rows in self.tests.items()}
        details: list[dict[str, Any]] = [
            {
                "task": n,
                "size": self._sizes[n],
                "error": self._error(model, rows),
                "mean_steps": self.mean_steps(model, rows),
            }
            for n, rows in tests.items()
        ]
        means = {name: fmean(detail[name] for detail in details) for name in ("error", "mean_steps")}
        return {**means, "solved": sum(detail["error"] <= SOLVED for detail in details), "by_task": details}

    def usage(self, name: str) -> str:
        return _USAGE.format(name=name, lines=min(self.validation, key=lambda row: len(row["lines"]))["lines"])

    def draw_model(self, model: PreTrainedModel, result: Result) -> dict[str, Picture]:
        """Attention over the first story of a readable length, for the task with the most supporting facts up to 3."""
        rows = self.tests.get(3) or next(iter(self.tests.values()))
        row = min(rows, key=lambda row: abs(len(row["lines"]) - 11))
        ((_, output),) = self.passes(model, [row], output_attentions=True)
        answer = model.config.id2label[int(output.logits.argmax())]
        weights = torch.stack(output.attentions)[:, 0].float().cpu().numpy()
        steps = output.ponder_steps[0].tolist()
        title = f"{row['lines'][0]}? The model says {answer}; the answer is {row['answer']}."
        return {"attention.png": plot_facts(title, row["lines"], row["supporting"], weights, steps)}

    def _error(self, model: PreTrainedModel, rows: Sequence[Row]) -> float:
        """By name, since a model of all tasks numbers the answers otherwise than one task does."""
        labels = torch.cat([output.logits.argmax(-1) for _, output in self.passes(model, rows)]).tolist()
        return fmean(model.config.id2label[label] != row["answer"] for label, row in zip(labels, rows, strict=True))

    def _encode(self, line: str) -> np.ndarray:
        ids = self.tokenizer(line, add_special_tokens=False).input_ids
        if len(ids) > _PLACES:
            raise DataError(f"A fact may have {_PLACES} words, but this one has {len(ids)}: {line[:80]!r}.")
        return np.array(ids + [0] * (_PLACES - len(ids)))

    def _has_10k(self, number: int) -> bool:
        return sources.is_dataset(self.data) or bool(sources.search(self.data, f"en-10k/qa{number}_*_train.txt"))

    def _read(self, folder: str, number: int, split: str) -> list[Story]:
        if sources.is_dataset(self.data):
            return [
                [(text, answer or None, list(map(int, ids))) for text, answer, ids in zip(*columns, strict=True)]
                for story in sources.dataset(self.data, f"{folder}-qa{number}", split, "story")["story"]
                for columns in [(story["text"], story["answer"], story["supporting_ids"])]
            ]
        stories: list[Story] = []
        for line in sources.lines(path := sources.find(self.data, f"{folder}/qa{number}_*_{split}.txt")):
            if not (match := _LINE.fullmatch(line)) or not (stories or match[1] == "1"):
                raise DataError(f"{path} has a line that is not in bAbI's format: {line[:60]!r}.")
            if match[1] == "1":
                stories.append([])
            stories[-1].append((match[2], match[3], list(map(int, (match[4] or "").split()))))
        return stories
