"""`distill`: from a fine-tuned encoder and texts to a calibrated model that halts, taught by the encoder's answers."""

import logging
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from datasets import Dataset
from transformers import PreTrainedModel, TrainerState

from .. import UniversalTransformerConfig
from ..card import CARD, trained_card
from ..convert import ENCODER_TYPES
from ..convert.families import as_universal
from ..convert.licence import licence_files
from ..convert.weights import blank, build
from ..data.labels import SINGLE
from ..errors import UsageError, count, listed
from ..inference.budget import Budget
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
from .teaching import DistillationTrainer, encode_texts, interpolate

_MAX_DROP, _OF_HALTING = 0.05, 0.005  # without a `max_drop`: in all, and from the taught model with all its steps
_HELD_OUT_SHARE, _MAX_EPOCHS = 0.25, 3
_TIED_DEPTH, _TIED_RATE = 2 / 3, 0.5  # A shared block learns to halt sooner with fewer steps and gentler updates.
_WORTHWHILE = 1.1  # times the source's speed
_HALTING = {"halting": "confidence", "halting_in_training": True, "halting_patience": 1, "halting_dropout": 0.1}
_FIELDS = {"halting", "num_encoder_steps", "halting_threshold", "halted_keys", *Confidence.settings}
_OF_VALIDATING = ("eval_strategy", "eval_steps", "load_best_model_at_end", "metric_for_best_model")

logger = logging.getLogger(__name__)


class _Recipe(NamedTuple):
    config: dict[str, Any]
    held_out: int
    per_device_train_batch_size: int
    updates: int
    temperature: float = 1.0  # Below 1, a model learns to be sure even where its source hedges, and so can halt there.
    source_share: float = 0.0  # of the weights that are saved


_RECIPES: dict[type[Head], _Recipe] = {
    Tagger: _Recipe({"halting_neighbours": 1}, 500, 8, 700, temperature=0.3, source_share=0.5),
    # A row halts as a whole, so no token reads a halted one.
    Classifier: _Recipe({"halted_keys": "last"}, 1000, 16, 400),
}


def distill(
    source: str | os.PathLike[str],
    rows: Dataset,
    output: str | os.PathLike[str],
    *,
    max_drop: float | None = None,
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
            By default it is 0.005 more than the taught model loses with all its steps, and at most 0.05.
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


def labels_in(rows: Dataset, head: type[Head]) -> set[str]:
    found = rows[head.columns[1]]
    return set(map(str, (tag for tags in found for tag in tags) if head is Tagger else found))


class DistillJob:
    def __init__(
        self, source: str, whole: list[Dataset], output: Path, max_drop: float | None, settings: dict[str, Any]
    ) -> None:
        self.source, self.output, self.max_drop = source, output, max_drop
        max_drop = _MAX_DROP if max_drop is None else max_drop
        self.head, names = head_to_distill(source)
        self.recipe = _RECIPES[self.head]
        self.config, self.given = sort_settings(settings)
        if fixed := self.config.keys() - _FIELDS:
            raise UsageError(f"`{min(fixed)}` cannot be set: a distilled model keeps its source's.")
        if unused := self.given.keys() & {*_OF_VALIDATING, *self.head.unused}:
            raise UsageError(f"`{min(unused)}` does not apply: distilling keeps its last model, and scores only that.")
        if (rule := self.config.get("halting", "confidence")) not in ("confidence", "none"):
            raise UsageError(f"`halting` must be 'confidence', or 'none' for a cut model, got {rule!r}.")
        self.halts = rule == "confidence"
        if not self.halts and "num_encoder_steps" not in self.config:
            raise UsageError("A cut model needs its depth. Give `num_encoder_steps`.")
        if not 0 < max_drop < 1:
            raise UsageError(f"`max_drop` must be above 0 and below 1, where 0.01 is one point, got {max_drop}.")

        texts, labels = self.head.columns
        if not all(texts in (getattr(rows, "column_names", None) or ()) for rows in whole):
            raise UsageError(f"Pass a data set with the column {texts!r}, as `read_inputs` gives it.")
        self.is_labelled = labels in whole[-1].column_names
        if self.is_labelled and (unknown := sorted(labels_in(whole[-1], self.head) - {*names})):
            raise UsageError(f"The data has the labels {listed(unknown)}, but {source} gives {listed(names)}.")
        # By accuracy, a model that had lost a rare class would still agree with its source.
        metric = "f1" if self.head is Classifier and not self.is_labelled else None
        self.budget = Budget(max_drop, metric, self.head.merit)
        whole = [rows.filter(bool, input_columns=texts) for rows in whole]
        if not all(whole):
            raise UsageError("All the texts are empty.")
        self.data, self.origin = split(*whole, most=self.recipe.held_out, share=_HELD_OUT_SHARE)
        distinct, needed = len(set(map(str, self.data[1][texts]))), math.ceil(3 / max_drop)
        if distinct < needed:  # as `calibrate` would say, after training
            raise UsageError(
                f"{count(distinct, 'different text')} {self.origin} cannot show a drop of {max_drop:g}, which takes "
                f"{needed:,}. Give more texts, further ones as `validation`, or a larger `max_drop`."
            )
        self.args = self._arguments()
        self.identity = {
            "the training data": self.data[0]._fingerprint,
            "the number of processes": self.args.world_size,
            **describe(source=source, **self.config | {"halting": rule}, **self.given),
        }

    def _arguments(self, **chosen: Any) -> Arguments:
        batch_size, updates = self.recipe.per_device_train_batch_size, self.recipe.updates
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
        depth = teacher.config.num_encoder_steps
        self.is_tied = self.halts and teacher.config.num_blocks < depth
        steps = self.config.get("num_encoder_steps", math.ceil(_TIED_DEPTH * depth) if self.is_tied else depth)
        if steps > depth:
            raise UsageError(f"`num_encoder_steps` must be at most the source's {depth}.")
        if self.halts and steps == 1:
            raise UsageError(f"With one step, {self.source} has none to skip.")
        recipe = _HALTING | self.recipe.config if self.halts else {}
        changes = recipe | self.config
        changes |= {"num_encoder_steps": steps, "num_blocks": min(teacher.config.num_blocks, steps)}
        if teacher.config.step_embedding == "learned":  # Its table keeps its rows.
            changes["max_extra_steps"] = teacher.config.max_extra_steps + depth - steps
        config = UniversalTransformerConfig(**teacher.config.to_dict() | changes)
        check_parts(config, self.config)
        weights = teacher.state_dict()
        return build(type(teacher), config, {name: weights[name].clone() for name in blank(type(teacher), config)})

    def trainer(self, model: PreTrainedModel, checkpoint: Path | None) -> DistillationTrainer:
        rate = fine_tuning_rate(model.config.hidden_size) * (_TIED_RATE if self.is_tied else 1)
        self.args = args = self._arguments(learning_rate=rate)
        self.source_head = head = self.head(self.teacher, self.tokenizer, args.per_device_eval_batch_size)
        head.tokenizer.padding_side = "right"  # of its own copy
        training = encode_texts(head, self.data[0])
        self._ask_the_source()
        head.warn()
        seen = args.updates * args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        logger.info(
            f"Teaching it the source's answers to {min(seen, len(training)):,} of {count(len(training), head.row)}, in "
            f"{args.updates:,} updates. Calibrating on {count(len(self.data[1]), 'row')} {self.origin}, by "
            f"{'their labels' if self.is_labelled else 'agreement with the source'}."
        )
        parts = {"train_dataset": training, "eval_dataset": training.take(1), "processing_class": self.tokenizer}
        parts["data_collator"] = head.collator(head.tokenizer, model)
        trainer = DistillationTrainer(model, args, self.teacher, self.recipe.temperature, **parts)
        if checkpoint is None:
            trainer.fit_head()
        return trainer

    def _ask_the_source(self) -> None:
        """Gives the validation rows the source's answers, unless they have labels, and finds the score to keep."""
        head, rows = self.source_head, self.data[1]
        if tags := isinstance(head, Tagger):  # It cannot score a part of a sentence.
            lengths = map(len, head.tokenizer(list(map(" ".join, rows["words"])), verbose=False).input_ids)
            rows = rows.select([at for at, length in enumerate(lengths) if length <= head.tokenizer.model_max_length])
            if left_out := len(self.data[1]) - len(rows):
                logger.warning(f"Left out {count(left_out, 'sentence')}, too long for the source, from calibrating.")
        if self.is_labelled:
            source_score = self.budget.worth(head.evaluate(rows))
        else:
            answers = [each.tags if tags else each.text for each in head.answers(rows)]
            rows, source_score = rows.add_column(head.columns[1], answers), 1.0
        if len(labels_in(rows, self.head)) < 2:
            who = "The data" if self.is_labelled else "The source"
            raise UsageError(f"{who} gives all the rows for calibrating one answer. Give more varied texts.")
        if source_score <= self.budget.max_drop:
            raise UsageError(f"The source scores {source_score:.3g} on these labels. Check them, or leave them out.")
        self.data[1], self.budget.baseline = rows, source_score

    def score(self, saved: Path, state: TrainerState) -> tuple[dict[str, Any], Files]:
        head, rows, budget, device = self.head, self.data[1], self.budget, self.args.device
        options: dict[str, Any] = {"batch_size": self.args.per_device_eval_batch_size}
        if self.halts and self.recipe.source_share:
            taught = own_weights(open_model(saved, {})[0])  # Unlike the trainer's, it is never sharded.
            interpolate(taught, self.teacher, self.recipe.source_share).save_pretrained(saved)
        try:
            if self.halts:  # A cut model has learnt one depth only.
                self._calibrate(saved, device=device, **options)
            model, tokenizer = open_to_run(saved, {}, device)
            budget.allows([scores := evaluate(model, tokenizer, rows, **options)])
        except UsageError as error:
            raise UsageError(f"{error} Run again with a larger `max_drop`: the training is kept.") from error

        before, after = time_heads([self.source_head, head(model, tokenizer, **options)], rows)
        speed, depth, cut = before["ms_per_row"] / after["ms_per_row"], model.config.num_encoder_steps, scores
        if model.config.learns_to_halt:
            depth = min(max(round(self.teacher.config.num_encoder_steps / speed), 1), depth)
            cut = evaluate(with_rule(model, "none"), tokenizer, rows, num_encoder_steps=depth, **options)
        results = scores | {"source_score": budget.baseline, "speed": speed}
        results |= {"cut_depth": depth, "cut_score": budget.worth(cut)}
        logger.info((summary := self._summary(results, model.config.learns_to_halt)).replace("`", ""))

        shown = self.config | {name: getattr(model.config, name) for name in ("halting", "num_encoder_steps")}
        origin = self.origin + ("" if self.is_labelled else ", against the source's own answers")
        run = {"rows": count(len(self.data[0]), head.row), "updates": state.global_step, "origin": origin}
        run |= {"start_from": self.source, "settings": shown | describe(**self.given), "curves": False}
        card = trained_card(self.args.hub_model_id, model, head, scores, run, chosen="threshold")
        return results, {**licence_files(os.path.expanduser(self.source)), CARD: f"{card}\n{summary}\n"}

    def _calibrate(self, saved: Path, device: Any, **options: Any) -> None:
        """Training by itself costs some agreement, in near ties. By default, halting may cost only a little more.

        Nor does the threshold then fall below that of training. On texts that the source knows, any looks harmless.
        """
        rows, budget = self.data[1], self.budget
        assert budget.baseline is not None
        baseline, max_drop = budget.baseline, budget.max_drop
        if self.max_drop is None:
            model, tokenizer = open_to_run(saved, {}, device)
            whole = evaluate(with_rule(model, "none"), tokenizer, rows, **options)
            budget.allows([whole])  # Here, so that a refusal counts from the source.
            options["least_threshold"] = model.config.halting_threshold
            max_drop = max(_OF_HALTING, 4 / len(rows))  # Fewer rows could not show it.
            baseline = max(min(budget.worth(whole), baseline), baseline - budget.max_drop + max_drop)
        calibrate(saved, rows, max_drop, metric=budget.metric, baseline=baseline, device=device, **options)

    def _summary(self, results: dict[str, Any], halts: bool) -> str:
        score, depth, steps = self.budget.worth(results), results["cut_depth"], count(results["cut_depth"], "step")
        source = f"the source scores {results['source_score']:.3f}" if self.is_labelled else "1 is full agreement"
        said = f"It ran at {results['speed']:.1f} times the source's speed, and scores {score:.3f}, where {source}."
        if results["speed"] < _WORTHWHILE:
            return f"{said} That gains next to nothing: keep the source, or allow a larger drop."
        if not self.halts:
            return f"{said} It is cut to {steps}."
        if not halts:
            return (
                f"{said} Within the allowed drop a cut model is as quick as one that halts, so it has a fixed {steps}."
            )
        said += f" Cut to {steps}, which is about as quick, it scores {results['cut_score']:.3f}."
        advice = f" So a cut model is as good: `--halting none --num-encoder-steps {depth}` distills one."
        return said + advice * (results["cut_score"] >= score)
