"""What the generated text-to-text tasks share: characters in, and freely generated characters out."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..card import pipeline_usage
from ..data import train_tokenizer
from ..inference.heads import Seq2Seq
from ..inference.heads.base import decode
from ..inference.metrics import ExactMatch, TokenAccuracy
from ..model.validation import IGNORED
from .task import BATCH, Row, Task


def character_tokenizer(alphabet: str) -> PreTrainedTokenizerBase:
    return train_tokenizer(Dataset.from_dict({"source": [alphabet]}), "characters")


def collate_pairs(tokenizer: PreTrainedTokenizerBase, rows: Sequence[Row]) -> dict[str, Tensor]:
    """The tokenizer's own padding takes longer than a small model's update on a GPU."""
    sides = (tokenizer([row[side] for row in rows]).input_ids for side in ("source", "target"))
    source, target = (pad_sequence(list(map(torch.tensor, ids)), True, IGNORED) for ids in sides)
    real = source != IGNORED
    return {"input_ids": source.where(real, tokenizer.pad_token_id), "attention_mask": real.long(), "labels": target}


def accuracies(rows: Sequence[Row], outputs: Sequence[str]) -> dict[str, float]:
    """Characters are compared place by place, so one that is missing or surplus is wrong, and shifts the rest."""
    texts = {"predictions": list(outputs), "references": [row["target"] for row in rows]}
    codes = {name: [list(map(ord, text)) for text in column] for name, column in texts.items()}
    return {
        "character_accuracy": TokenAccuracy(keep_in_memory=True).compute(**codes)["token_accuracy"],
        "sequence_accuracy": ExactMatch(keep_in_memory=True).compute(**texts)["exact_match"],
    }


@dataclass
class Strings(Task):
    head = Seq2Seq
    validated_by = "the mean of character and sequence accuracy"
    needs_data = False

    def longest_output(self, source: str) -> int:
        """Where an output that does not end is cut. It is past the end of any right answer."""
        return len(source) + 1

    def collate(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        return collate_pairs(self.tokenizer, rows)

    def write(self, model: PreTrainedModel, rows: Sequence[Row]) -> list[str]:
        """The greedy output for each row."""
        sources = sorted({row["source"] for row in rows}, key=lambda source: (len(source), source))
        outputs = {}
        for start in range(0, len(sources), BATCH):
            batch = sources[start : start + BATCH]
            inputs = self.tokenizer(batch, padding=True, return_tensors="pt").to(model.device)
            written = model.generate(**inputs, max_new_tokens=self.longest_output(batch[-1]), use_cache=True)
            for source, ids in zip(batch, written.tolist(), strict=True):
                outputs[source] = decode(self.tokenizer, ids[1 : 1 + self.longest_output(source)])
        return [outputs[row["source"]] for row in rows]

    def validate(self, model: PreTrainedModel) -> float:
        return sum(accuracies(self.validation, self.write(model, self.validation)).values()) / 2

    def usage(self, name: str) -> str:
        text = self.training[len(self.training) - 1]["source"]
        return pipeline_usage(self.head.pipeline, name, f"{text!r}, max_new_tokens={self.longest_output(text)}")
