"""A class, several labels or a score for each text, or a tag for each word."""

import logging
from collections.abc import Sequence
from operator import eq
from typing import Any, ClassVar

import torch
from datasets import Dataset
from transformers import DataCollatorWithPadding, PreTrainedModel, PreTrainedTokenizerBase

from ... import UniversalTransformerForSequenceClassification, UniversalTransformerForTokenClassification
from ...data import label_names, tokenize_labelled, tokenize_tagged
from ...data.labels import MULTI, REGRESSION, SINGLE, problem_type
from ...data.pairs import PAIRS_TASK, as_input
from ...data.token_ids import MAX_ROW_TOKENS, first_tokens, tokens_of
from ...errors import UsageError, listed
from ...model.validation import IGNORED
from ..metrics import entity_scores, label_scores, marks_entities, multi_label_scores, regression_scores
from .base import Head, Lengths, Output, mean_steps, within_positions

logger = logging.getLogger(__name__)


def names_of(config: Any) -> list[str]:
    return [str(config.id2label[number]) for number in range(config.num_labels)]


def outside_of(names: list[str]) -> int:
    return names.index("O") if "O" in names else 0


def inside_of(names: list[str]) -> list[int]:
    """For each tag, that of the word's later pieces."""
    wanted = (f"I-{name.partition('-')[2]}" for name in names)
    return [names.index(name) if name in names else number for number, name in enumerate(wanted)]


def _tag_spaces(row: dict[str, list[int]], spaces: set[int], names: list[str]) -> dict[str, list[int]]:
    """The stock pipeline takes a lone space for a word. It is outside, unless the next word carries an entity on."""
    labels = list(row["labels"])
    for at, (token, following) in enumerate(zip(row["input_ids"], row["labels"][1:], strict=False)):
        if token in spaces and labels[at] == IGNORED and following != IGNORED:
            prefix, _, kind = names[following].partition("-")
            wanted = f"I-{kind}" if prefix in ("I", "E", "L") else "O"
            labels[at] = names.index(wanted) if wanted in names else following
    return {"labels": labels}


def _tag_the_rest(
    row: dict[str, list[int]], specials: set[int], outside: int, inside: list[int]
) -> dict[str, list[int]]:
    """A token with no target never becomes sure, and so never halts. A word's later pieces are inside its entity."""
    labels, carried = list(row["labels"]), outside
    for at, token in enumerate(row["input_ids"]):
        if labels[at] == IGNORED:
            labels[at] = outside if token in specials else carried
        else:
            carried = inside[labels[at]]
    return {"labels": labels}


class Labelling(Head):
    unused: ClassVar[tuple[str, ...]] = (
        "num_decoder_steps",
        "generation_max_length",
        "generation_num_beams",
        "generation_config",
    )

    @classmethod
    def labels(cls, data: list[Dataset]) -> list[str]:
        return label_names(*data)

    @classmethod
    def configure(cls, data: list[Dataset], earlier: Any) -> dict[str, Any]:
        names = cls.labels(data)
        logger.info(f"Found {len(names):,} labels: {listed(names)}.")  # so that 'Pos' beside 'pos' is seen
        if earlier is not None and set(names) <= set(names_of(earlier)):
            names = names_of(earlier)  # so its output layer is kept
        return {"id2label": dict(enumerate(names)), "label2id": {name: number for number, name in enumerate(names)}}

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.refuse(options.keys() - {"num_encoder_steps", "halting_threshold"})
        self.names = names_of(self.model.config)

    def output(self, text: str, labels: Sequence[str], logits: torch.Tensor, steps: dict[str, list[int]]) -> Output:
        """`logits` are those from which the labels were chosen."""
        config = self.model.config
        cap = self.options.get("num_encoder_steps") or config.num_encoder_steps
        halted = max(steps["ponder_steps"]) < cap if config.learns_to_halt else None
        return Output(text, steps, labels, halted, self.confidence(logits))

    def confidence(self, logits: torch.Tensor) -> float | None:
        return logits.softmax(-1).amax(-1).min().item()

    @torch.no_grad()
    def logits(self, batch: list[dict[str, Any]]) -> list[tuple[torch.Tensor, dict[str, list[int]]]]:
        """Each row's logits, and its steps."""
        output = self.model(**self.padded(batch), **self.options)
        steps = [{"ponder_steps": row} for row in output.ponder_steps.tolist()]
        return list(zip(output.logits.float().cpu(), steps, strict=True))


class Classifier(Labelling):
    name, kind = "classifier", UniversalTransformerForSequenceClassification
    columns, reader = ("source", "label"), "read_labelled"
    scores: ClassVar[tuple[str, ...]] = ("accuracy", "f1")
    pipeline, title, row = "text-classification", "classifier", "text"
    call = '"your text", truncation=True'
    exits_early = True
    problem_type: ClassVar[str] = SINGLE

    @classmethod
    def check(cls, rows: Dataset) -> None:
        super().check(rows)
        if problem_type(rows) != cls.problem_type:
            raise UsageError(
                f"These labels do not suit a {cls.title}. Read them with problem_type={cls.problem_type!r}."
            )

    @classmethod
    def configure(cls, data: list[Dataset], earlier: Any) -> dict[str, Any]:
        task = PAIRS_TASK if "pair" in data[0].column_names else None
        return {**cls.named_labels(data, earlier), "problem_type": cls.problem_type, "finetuning_task": task}

    @classmethod
    def named_labels(cls, data: list[Dataset], earlier: Any) -> dict[str, Any]:
        return super().configure(data, earlier)

    @classmethod
    def adapt(cls, tokenizer: PreTrainedTokenizerBase, limit: int) -> PreTrainedTokenizerBase:
        """ALBERT was pretrained with token types, but its tokenizer gives them only when asked."""
        if any(tokenizer("a", "b", return_token_type_ids=True).token_type_ids):
            names = ["input_ids", "token_type_ids", "attention_mask"]
            tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
        return super().adapt(tokenizer, limit)

    @classmethod
    def encode(cls, rows: Dataset, tokenizer: Any, config: Any, lengths: Lengths) -> tuple[Dataset, int]:
        limit = lengths["max_source_length"]
        return tokenize_labelled(rows, tokenizer, names_of(config), max_length=limit, config=config)

    @classmethod
    def collator(cls, tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> Any:
        return DataCollatorWithPadding(tokenizer)

    def read(self, texts: list[Any]) -> list[dict[str, Any] | None]:
        texts = [as_input(text, self.model.config, self.tokenizer) for text in texts]
        columns = tokens_of(self.tokenizer, texts, self.tokenizer.model_max_length)
        self.notes["cut"] += sum(columns.pop("cut"))
        return [{name: columns[name][row] for name in columns} if text else None for row, text in enumerate(texts)]

    def padded(self, batch: list[dict[str, Any]], side: str = "right") -> dict[str, torch.Tensor]:
        inputs = self.tokenizer.pad(batch, padding_side=side, return_attention_mask=True, return_tensors="pt")
        return dict(inputs.to(self.model.device))

    def answers(self, rows: Dataset) -> list[Output]:
        if "pair" in rows.column_names:
            rows = rows.select_columns("pair").rename_column("pair", "source")
        return super().answers(rows)

    def run(self, batch: list[dict[str, Any]]) -> list[Output]:
        chosen = [(self.choose(logits), logits, steps) for logits, steps in self.logits(batch)]
        return [self.output(", ".join(labels), labels, logits, steps) for labels, logits, steps in chosen]

    def evaluate(self, rows: Dataset) -> dict[str, Any]:
        made = self.answers(rows)
        return {**self.score(made, rows["label"][:]), "mean_steps": mean_steps(made, "ponder_steps")}

    def choose(self, logits: torch.Tensor) -> list[str]:
        return [self.names[int(logits.argmax())]]

    def score(self, made: list[Output], wanted: list[Any]) -> dict[str, float]:
        self.notes["new labels"] += len(set(map(str, wanted)) - set(self.names))
        return label_scores([output.text for output in made], list(map(str, wanted)))


class MultiLabelClassifier(Classifier):
    problem_type, title, scores = MULTI, "multi-label classifier", ("micro_f1", "f1", "exact_match")
    call = f"{Classifier.call}, top_k=None"

    def choose(self, logits: torch.Tensor) -> list[str]:
        return [name for name, logit in zip(self.names, logits.tolist(), strict=True) if logit > 0]

    def confidence(self, logits: torch.Tensor) -> float | None:
        return logits.abs().sigmoid().min().item()

    def score(self, made: list[Output], wanted: list[Any]) -> dict[str, float]:
        wanted = [list(map(str, labels)) for labels in wanted]
        self.notes["new labels"] += len(set().union(*wanted) - set(self.names))
        return multi_label_scores([output.tags for output in made], wanted)


class Regressor(Classifier):
    problem_type, title, scores = REGRESSION, "regression model", ("rmse", "mae", "pearson", "spearman")

    @classmethod
    def named_labels(cls, data: list[Dataset], earlier: Any) -> dict[str, Any]:
        name = names_of(earlier)[0] if earlier is not None and earlier.num_labels == 1 else "score"
        return {"id2label": {0: name}, "label2id": {name: 0}}

    @classmethod
    def initialize(cls, model: PreTrainedModel, rows: Dataset) -> None:
        """At the scores' mean and spread. A weight moves by about the learning rate, so it would never reach prices."""
        scores, layer = torch.tensor(rows["label"][:], dtype=torch.float64), model.classifier
        torch.nn.init.constant_(layer.bias, scores.mean().item())
        torch.nn.init.normal_(layer.weight, std=scores.std(correction=0).item() / layer.in_features**0.5)

    def choose(self, logits: torch.Tensor) -> list[str]:
        return [f"{value:.7g}" for value in logits.tolist()]

    def confidence(self, logits: torch.Tensor) -> float | None:
        return None

    def score(self, made: list[Output], wanted: list[Any]) -> dict[str, float]:
        if len(self.names) > 1:
            raise UsageError(f"This {self.title} gives {len(self.names)} scores for each text, and the data has one.")
        return regression_scores([float(output.text) for output in made], wanted)


def classifier_for(kind: str | None) -> type[Head]:
    return {MULTI: MultiLabelClassifier, REGRESSION: Regressor}.get(kind or SINGLE, Classifier)


class Tagger(Labelling):
    name, kind = "tagger", UniversalTransformerForTokenClassification
    columns, reader, lengths = ("words", "tags"), "read_tagged", ()  # a cut would lose tags
    scores = ("entity_f1", "entity_precision", "entity_recall", "accuracy", "f1", "exact_match")
    pipeline, title, row = "token-classification", "tagger", "sentence"
    decodes_in_pieces, exits_early = True, True
    call = '"your text", aggregation_strategy="first"'

    @classmethod
    def encode(cls, rows: Dataset, tokenizer: Any, config: Any, lengths: Lengths) -> tuple[Dataset, int]:
        encoded, names = tokenize_tagged(rows, tokenizer, names_of(config)), names_of(config)
        spaces = {token for piece, token in tokenizer.get_vocab().items() if piece in (" ", "▁", "Ġ")}
        encoded = encoded.map(_tag_spaces, fn_kwargs={"spaces": spaces, "names": names}, desc="Tagging spaces")
        if config.part("halting").reads_head is not False:
            specials = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
            tags = {"specials": specials, "outside": outside_of(names), "inside": inside_of(names)}
            encoded = encoded.map(_tag_the_rest, fn_kwargs=tags, desc="Tagging")
        return encoded, 0

    def read(self, texts: list[Any]) -> list[dict[str, Any] | None]:
        rows: list[dict[str, Any] | None] = []
        for words in (text.split() if isinstance(text, str) else text for text in texts):
            ids, starts = first_tokens(self.tokenizer, words)
            if len(ids) > (limit := within_positions(self.model.config, MAX_ROW_TOKENS)):
                start = " ".join(words)[:40]
                raise UsageError(
                    f"The sentence {start!r}... has {len(ids):,} tokens, past the limit of {limit:,}. Split it."
                )
            rows.append({"input_ids": ids, "starts": starts} if words else None)
        return rows

    def run(self, batch: list[dict[str, Any]]) -> list[Output]:
        outputs = []
        for row, (logits, steps) in zip(batch, self.logits(batch), strict=True):
            tags = [self.names[tag] for tag in logits[row["starts"]].argmax(-1).tolist()]
            outputs.append(self.output(" ".join(tags), tags, logits[row["starts"]], steps))
        return outputs

    def evaluate(self, rows: Dataset) -> dict[str, Any]:
        made, wanted = self.answers(rows), rows["tags"][:]
        chosen = [list(output.tags) for output in made]
        flat = [[tag for sentence in side for tag in sentence] for side in (chosen, wanted)]
        self.notes["new labels"] += len(set(flat[1]) - set(self.names))
        entities = entity_scores(chosen, wanted) if marks_entities({*self.names, *flat[1]}) else {}
        whole = sum(map(eq, chosen, wanted)) / len(wanted)
        return {**entities, **label_scores(*flat), "exact_match": whole, "mean_steps": mean_steps(made, "ponder_steps")}
