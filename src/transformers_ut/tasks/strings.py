"""What the generated text-to-text tasks share: characters in, and freely generated characters out."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel

from ..inference.heads import Seq2Seq
from ..inference.heads.base import decode
from ..inference.metrics import ExactMatch, TokenAccuracy
from .task import BATCH, Row, Task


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

    def encode(self, row: Row) -> Row:
        return dict(self.tokenizer(row["source"], text_target=row["target"]))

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

    @property
    def call(self) -> str:
        text = self.training[-1]["source"]
        return f"{text!r}, max_new_tokens={self.longest_output(text)}"
