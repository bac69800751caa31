"""`distill`: from a fine-tuned encoder and texts to a calibrated model that halts, taught by the encoder's answers."""

import logging
import math
import os
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import PreTrainedModel, TrainerState

from .. import UniversalTransformerConfig
from ..card import CARD, trained_card
from ..convert import ENCODER_TYPES
from ..convert.families import as_universal
from ..convert.weights import blank, build
from ..data.labels import SINGLE
from ..errors import UsageError, count, listed
from ..inference.calibration import calibrate, time_heads, with_rule
from ..inference.evaluation import evaluate
from ..inference.heads import Classifier, Head, Tagger
from ..inference.heads.labels import names_of
from ..inference.loading import head_in, open_model, open_to_run, saved_config, saved_labels
from ..inference.settings import check_parts
from ..model.parts.halting import Confidence
from ..publishing import CHECKPOINTS, Files
from .checkpoints import describe
from .models import own_weights
from .rows import split
from .runner import run
from .settings import Arguments, fine_tuning_rate, sort_settings, training_arguments
from .teaching import TaughtTrainer, lessons

MAX_DROP = 0.03
_HELD_OUT_SHARE, _MAX_EPOCHS = 0.25, 3
_HALTING = {"halting_in_training": True, "halting_patience": 1, "halting_dropout": 0.1}
# For each head: its config fields, how many rows it holds out, its batch size and its updates.
_RECIPES: dict[type[Head], tuple[dict[str, Any], int, int, int]] = {
    Tagger: ({"halting_neighbours": 1}, 500, 8, 700),
    Classifier: ({"halted_keys": "last"}, 1000, 16, 600),  # A row halts as a whole, so no token reads a halted one.
}
_FIELDS = {"halting", "num_encoder_steps", "halting_threshold", "halted_keys", *Confidence.settings}
_OF_VALIDATING = ("eval_strategy", "eval_steps", "load_best_model_at_end", "metric_for_best_model")

logger = logging.getLogger(__name__)


def distill(
    source: str | os.PathLike[str],
    rows: Dataset,
    output: str | os.PathLike[str],
    *,
    max_drop: float = MAX_DROP,
    validation: Dataset | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> dict[str, Any] | None:
    """Teach a tagger or classifier to halt, and save it calibrated. The same call resumes a stopped run.

    Args:
        source: A fine-tuned model that `from_bert` or `from_albert` takes, or one of ours.
        rows: Texts like those that the model will get, as `read_inputs` gives them.
        max_drop: How much agreement with the source may be lost. If the rows are labelled, as `read_tagged` and
            `read_labelled` give them, it counts in the head's score. The labels serve for nothing else.
        validation: Rows to calibrate on. By default a quarter of `rows`, up to 500 sentences or 1,000 texts.
        settings: Fields of `Seq2SeqTrainingArguments`, `num_encoder_steps`, and the confidence rule's settings.
            With `halting="none"`, the source is cut to `num_encoder_steps` and taught in the same way.

    Returns:
        What `evaluate` gives for the validation rows, with the `source_score`, the `speed` over the source's, and the
        `cut_score` of the same weights at the `cut_depth` that is as quick. Other processes than the main one get None.
    """
    output = Path(output).expanduser()
    whole = [rows] if validation is None else [rows, validation]
    return run(DistillJob(os.fspath(source), whole, output, max_drop, settings), output, overwrite)


def head_to_distill(source: str) -> tuple[type[Head], list[str]]:
    """The source's head and labels."""
    head, labels = head_in(source, ENCODER_TYPES), saved_labels(saved_config(source, ENCODER_TYPES))
    if issubclass(head, Classifier) and (labels.num_labels == 1 or labels.problem_type not in (None, SINGLE)):
        kind = "one score, as a reranker does" if labels.num_labels == 1 else "a score for each of several labels"
        raise UsageError(
            f"{source} gives {kind}. A model halts when it is sure of one class among several, and a score does not "
            "say how sure it is. 'transformers-ut convert' takes it as it is."
        )
    if head not in _RECIPES:
        raise UsageError(f"Only a tagger or a classifier can be distilled, and {source} is a {head.title}.")
    return head, names_of(labels)


def unknown_labels(rows: Dataset, head: type[Head], names: list[str]) -> list[str]:
    found = rows[head.columns[1]]
    return sorted({*map(str, (tag for tags in found for tag in tags) if head is Tagger else found)} - {*names})


class DistillJob:
    def __init__(
        self, source: str, whole: list[Dataset], output: Path, max_drop: float, settings: dict[str, Any]
    ) -> None:
        self.source, self.output, self.max_drop = source, output, max_drop
        self.head, names = head_to_distill(source)
        self.config, self.given = sort_settings(settings)
        if fixed := self.config.keys() - _FIELDS:
            raise UsageError(f"`{min(fixed)}` cannot be set: a distilled model keeps its source's.")
        if unused := self.given.keys() & {*_OF_VALIDATING, *self.head.unused}:
            raise UsageError(f"`{min(unused)}` does not apply: distilling keeps its last model, and scores only that.")
        if (rule := self.config.setdefault("halting", "confidence")) not in ("confidence", "none"):
            raise UsageError(f"`halting` must be 'confidence', or 'none' for a cut model, got {rule!r}.")
        if not 0 < max_drop < 1:
            raise UsageError(f"`max_drop` must be above 0 and below 1, where 0.01 is one point, got {max_drop}.")

        texts, labels = self.head.columns
        if not all(texts in (getattr(rows, "column_names", None) or ()) for rows in whole):
            raise UsageError(f"Pass a data set with the column {texts!r}, as `read_inputs` gives it.")
        self.is_labelled = labels in whole[-1].column_names
        if self.is_labelled and (unknown := unknown_labels(whole[-1], self.head, names)):
            raise UsageError(f"The data has the labels {listed(unknown)}, but {source} gives {listed(names)}.")
        whole = [rows.filter(bool, input_columns=texts) for rows in whole]
        if not all(whole):
            raise UsageError("All the texts are empty.")
        self.data, self.origin = split(*whole, most=_RECIPES[self.head][1], share=_HELD_OUT_SHARE)
        if len(self.data[1]) < (needed := math.ceil(3 / max_drop)):  # as `calibrate` would say, after training
            raise UsageError(
                f"{count(len(self.data[1]), 'row')} {self.origin} cannot show a drop of {max_drop:g}, which takes "
                f"{needed:,}. Give more texts, further ones as `validation`, or a larger `max_drop`."
            )
        self.args = self._arguments()
        self.identity = {
            "the training data": self.data[0]._fingerprint,
            "the number of processes": self.args.world_size,
            **describe(source=source, **self.config, **self.given),
        }

    def _arguments(self, **chosen: Any) -> Arguments:
        *_, batch_size, updates = _RECIPES[self.head]
        chosen |= {"per_device_train_batch_size": batch_size, "eval_strategy": "no"}
        chosen |= {"output_dir": str(self.output / CHECKPOINTS), "hub_model_id": self.output.resolve().name}
        args = training_arguments(len(self.data[0]), chosen | {"num_train_epochs": _MAX_EPOCHS} | self.given)
        if args.updates <= updates or "num_train_epochs" in self.given:
            return args
        return training_arguments(len(self.data[0]), chosen | {"max_steps": updates} | self.given)

    def model(self, checkpoint: Path | None) -> PreTrainedModel:
        with as_universal(self.source) as name:
            teacher, self.tokenizer = open_model(name, {})
            self.teacher = own_weights(teacher).to(self.args.device)
        steps = self.config.get("num_encoder_steps", teacher.config.num_encoder_steps)
        if steps > teacher.config.num_encoder_steps:
            raise UsageError(f"`num_encoder_steps` must be at most the source's {teacher.config.num_encoder_steps}.")
        recipe = _HALTING | _RECIPES[self.head][0] if self.config["halting"] == "confidence" else {}
        changes = recipe | self.config | {"num_blocks": min(teacher.config.num_blocks, steps)}
        config = UniversalTransformerConfig(**teacher.config.to_dict() | changes)
        check_parts(config, self.config)
        weights = teacher.state_dict()
        return build(type(teacher), config, {name: weights[name].clone() for name in blank(type(teacher), config)})

    def trainer(self, model: PreTrainedModel, checkpoint: Path | None) -> TaughtTrainer:
        head, tokenizer = self.head, self.tokenizer
        self.args = args = self._arguments(learning_rate=fine_tuning_rate(model.config.hidden_size))
        self.source_head = head(self.teacher, tokenizer, args.per_device_eval_batch_size)
        self.source_head.tokenizer.padding_side = "right"  # of its own copy
        if self.is_labelled:
            self.source_score = head.merit(self.source_head.evaluate(self.data[1]))
        else:
            answers = [each.tags if head is Tagger else each.text for each in self.source_head.answers(self.data[1])]
            self.data[1], self.source_score = self.data[1].add_column(head.columns[1], answers), 1.0
            if len({str(label) for each in answers for label in (each if head is Tagger else [each])}) == 1:
                raise UsageError("The source gives all these texts one answer. Give texts like those it was made for.")
        training = lessons(self.source_head, self.data[0])
        self.source_head.warn()
        seen = min(
            args.updates * args.train_batch_size * args.gradient_accumulation_steps * args.world_size, len(training)
        )
        logger.info(
            f"Teaching it the source's answers to {seen:,} of {count(len(training), head.row)}, in {args.updates:,} "
            f"updates. Calibrating on {count(len(self.data[1]), 'row')} {self.origin}."
        )
        parts = {"train_dataset": training, "eval_dataset": training.take(1), "processing_class": tokenizer}
        trainer = TaughtTrainer(
            model, args, self.teacher, data_collator=head.collator(self.source_head.tokenizer, model), **parts
        )
        if checkpoint is None:
            trainer.fit_head()
        return trainer

    def score(self, saved: Path, state: TrainerState) -> tuple[dict[str, Any], Files]:
        head, rows, options = self.head, self.data[1], {"batch_size": self.args.per_device_eval_batch_size}
        try:
            sweep = calibrate(
                saved, rows, self.max_drop, baseline=self.source_score, device=self.args.device, **options
            )
        except UsageError as error:
            raise UsageError(f"{error} With that change, the same command goes on from the trained model.") from error
        chosen = next(result for result in sweep if result["chosen"])
        results = {name: chosen[name] for name in ("rows", *head.scores, "mean_steps") if name in chosen}

        model, tokenizer = open_to_run(saved, {}, self.args.device)
        before, after = time_heads([self.source_head, head(model, tokenizer, **options)], rows)
        speed, depth = before["ms_per_row"] / after["ms_per_row"], model.config.num_encoder_steps
        if halts := model.config.learns_to_halt:
            depth = min(math.ceil(self.teacher.config.num_encoder_steps / speed), depth)
        cut = (
            evaluate(with_rule(model, "none"), tokenizer, rows, num_encoder_steps=depth, **options) if halts else chosen
        )
        results |= {"source_score": self.source_score, "speed": speed, "cut_depth": depth, "cut_score": head.merit(cut)}
        logger.info((summary := self._summary(results, halts)).replace("`", ""))

        against = "" if self.is_labelled else ", against the source's own answers"
        shown = {name: getattr(model.config, name) for name in ("halting", "num_encoder_steps")} | self.config
        run = {
            "rows": count(len(self.data[0]), head.row),
            "updates": state.global_step,
            "origin": self.origin + against,
        }
        run |= {"start_from": self.source, "settings": shown | describe(**self.given), "curves": False}
        scores = {name: value for name, value in results.items() if name in chosen}
        return results, {CARD: f"{trained_card(self.args.hub_model_id, model, head, scores, run)}\n{summary}\n"}

    def _summary(self, results: dict[str, Any], halts: bool) -> str:
        lost, cut = (self.source_score - score for score in (self.head.merit(results), results["cut_score"]))
        what = "of its score" if self.is_labelled else "of agreement with it"
        said = f"It ran at {results['speed']:.1f} times the source's speed, and lost {lost:.3f} {what}."
        depth, steps = results["cut_depth"], count(results["cut_depth"], "step")
        if self.config["halting"] == "none":
            return f"{said} It is cut to {steps}."
        if not halts:
            return f"{said} A cut model is as good as one that halts, so it is saved with a fixed {steps}."
        said += f" Cut to {steps}, which is about as quick, it loses {cut:.3f}."
        advice = f" So a cut model is as good: `--halting none --num-encoder-steps {depth}` distills one."
        return said + advice * (cut <= lost)
