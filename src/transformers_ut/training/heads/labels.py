"""A label for each text, or a tag for each word."""

import logging
from typing import Any

import torch
from datasets import Dataset
from transformers import DataCollatorWithPadding, PreTrainedModel, PreTrainedTokenizerBase

from ... import UniversalTransformerForSequenceClassification, UniversalTransformerForTokenClassification
from ...data import label_names, tokenize_labelled, tokenize_tagged
from ...data.token_ids import MAX_ROW_TOKENS
from ...errors import listed
from ...model.validation import IGNORED
from ..metrics import entity_scores, label_scores, marks_entities
from .base import Head, Lengths, Output, mean_steps, no_bars, within_positions

logger = logging.getLogger(__name__)


def _names(config: Any) -> list[str]:
    return [str(config.id2label[number]) for number in range(config.num_labels)]


def _tag_spaces(row: dict[str, list[int]], spaces: set[int], names: list[str]) -> dict[str, list[int]]:
    """The stock pipeline takes a lone space for a word. It is outside, unless the next word carries an entity on."""
    labels = list(row["labels"])
    for at, (token, following) in enumerate(zip(row["input_ids"], row["labels"][1:], strict=False)):
        if token in spaces and labels[at] == IGNORED and following != IGNORED:
            prefix, _, kind = names[following].partition("-")
            wanted = f"I-{kind}" if prefix in ("I", "E", "L") else "O"
            labels[at] = names.index(wanted) if wanted in names else following
    return {"labels": labels}


class _Labelling(Head):
    unused = ("num_decoder_steps", "generation_max_length", "generation_num_beams", "generation_config")

    @classmethod
    def configure(cls, data: list[Dataset], earlier: Any) -> dict[str, Any]:
        names = label_names(*data)
        logger.info(f"Found {len(names):,} labels: {listed(names)}.")  # so that 'Pos' beside 'pos' is seen
        if earlier is not None and set(names) <= set(_names(earlier)):
            names = _names(earlier)  # so its output layer is kept
        return {"id2label": dict(enumerate(names)), "label2id": {name: number for number, name in enumerate(names)}}

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.refuse(options.keys() - {"num_encoder_steps", "halting_threshold"})
        self.names = _names(self.model.config)
        if len(self.names) < 2 or self.model.config.problem_type not in (None, "single_label_classification"):
            raise ValueError(f"This {self.title} does not choose one label of several. Use it in its pipeline.")

    @torch.no_grad()
    def choose(self, batch: list[dict[str, Any]]) -> list[tuple[Any, list[int]]]:
        """Each row's best ids, and its steps."""
        output = self.model(**self.padded(batch), **self.options)
        return list(zip(output.logits.argmax(-1).tolist(), output.ponder_steps.tolist(), strict=True))


class Classifier(_Labelling):
    name, kind = "classifier", UniversalTransformerForSequenceClassification
    columns, reader, scores = ("source", "label"), "read_labelled", ("accuracy", "f1")
    pipeline, title, row = "text-classification", "classifier", "text"

    @classmethod
    def configure(cls, data: list[Dataset], earlier: Any) -> dict[str, Any]:
        return {**super().configure(data, earlier), "problem_type": "single_label_classification"}

    @classmethod
    def encode(cls, rows: Dataset, tokenizer: Any, config: Any, lengths: Lengths) -> tuple[Dataset, int]:
        return tokenize_labelled(rows, tokenizer, _names(config), max_length=lengths["max_source_length"])

    @classmethod
    def collator(cls, tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> Any:
        return DataCollatorWithPadding(tokenizer)

    def run(self, batch: list[dict[str, Any]]) -> list[Output]:
        return [Output(self.names[best], {"ponder_steps": steps}) for best, steps in self.choose(batch)]

    def evaluate(self, rows: Dataset) -> dict[str, Any]:
        made, labels = self.answers(rows), list(map(str, rows["label"][:]))
        self.notes["new labels"] += len(set(labels) - set(self.names))
        return {
            **label_scores([output.text for output in made], labels),
            "mean_steps": mean_steps(made, "ponder_steps"),
        }


class Tagger(_Labelling):
    name, kind = "tagger", UniversalTransformerForTokenClassification
    columns, reader, lengths = ("words", "tags"), "read_tagged", ()  # a cut would lose tags
    scores = ("entity_f1", "entity_precision", "entity_recall", "accuracy", "f1")
    pipeline, title, row = "token-classification", "tagger", "sentence"
    decodes_in_pieces = True
    call = '"your text", aggregation_strategy="first"'

    @classmethod
    def encode(cls, rows: Dataset, tokenizer: Any, config: Any, lengths: Lengths) -> tuple[Dataset, int]:
        encoded, names = tokenize_tagged(rows, tokenizer, _names(config)), _names(config)
        spaces = {token for piece, token in tokenizer.get_vocab().items() if piece in (" ", "▁", "Ġ")}
        return encoded.map(_tag_spaces, fn_kwargs={"spaces": spaces, "names": names}, desc="Tagging spaces"), 0

    def read(self, texts: list[Any]) -> list[dict[str, Any] | None]:
        sentences = [text.split() if isinstance(text, str) else text for text in texts]
        with no_bars():
            rows = tokenize_tagged(Dataset.from_dict({"words": sentences}), self.tokenizer, self.names).to_list()
        limit = within_positions(self.model.config, MAX_ROW_TOKENS)
        for words, row in zip(sentences, rows, strict=True):
            if (length := len(row["input_ids"])) > limit:
                start = " ".join(words)[:40]
                raise ValueError(
                    f"The sentence {start!r}... has {length:,} tokens, past the limit of {limit:,}. Split it."
                )
        return [row if words else None for words, row in zip(sentences, rows, strict=True)]

    def run(self, batch: list[dict[str, Any]]) -> list[Output]:
        outputs = []
        for row, (best, steps) in zip(batch, self.choose(batch), strict=True):
            tags = [self.names[tag] for tag, label in zip(best, row["labels"], strict=False) if label != IGNORED]
            outputs.append(Output(" ".join(tags), {"ponder_steps": steps}, tags))
        return outputs

    def evaluate(self, rows: Dataset) -> dict[str, Any]:
        made, wanted = self.answers(rows), rows["tags"][:]
        chosen = [list(output.tags) for output in made]
        flat = [[tag for sentence in side for tag in sentence] for side in (chosen, wanted)]
        self.notes["new labels"] += len(set(flat[1]) - set(self.names))
        entities = entity_scores(chosen, wanted) if marks_entities({*self.names, *flat[1]}) else {}
        return {**entities, **label_scores(*flat), "mean_steps": mean_steps(made, "ponder_steps")}
