"""The job of learning a user's rows, with the head that their columns choose."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
from accelerate.utils import gather_object
from datasets import Dataset
from transformers import PreTrainedModel, TrainerCallback, TrainerState

from ..card import CARD, CURVES, trained_card
from ..configuration_universal_transformer import check_count
from ..convert.families import as_universal
from ..errors import UsageError, count
from ..inference.batches import without_gross_padding
from ..inference.evaluation import evaluate, spread
from ..inference.heads import Head
from ..inference.heads.base import Lengths
from ..inference.loading import load_model, open_model
from ..publishing import CHECKPOINTS, RUN_RECORD, Files, read_json
from .callbacks import KeepBest
from .carry import CarryingTrainer, take_recipe
from .checkpoints import describe, differences
from .models import new_model, own_weights, prepare_generation, trained_model
from .rows import CUT, digest, encode, fit_tokenizer, split, warn_of_unknown
from .runner import kept_update
from .settings import Arguments, bfloat16_pays, fine_tuning_rate, sort_settings, training_arguments
from .trainer import CheckedTrainer

_CARD_CONFIG = ("hidden_size", "num_encoder_steps", "num_decoder_steps", "halting", "ponder_weight")
_CARD_ARGUMENTS = ("per_device_train_batch_size", "learning_rate", "bf16", "seed")
_ROWS_IF_DEEP = 250

logger = logging.getLogger(__name__)


@dataclass
class UserJob:
    head: type[Head]
    whole: list[Dataset]  # the rows as they were given, before any split
    output: Path
    start_from: Any
    trusted: bool
    tokenizer: Any  # what was asked for, until the model brings its own
    untied: bool
    lengths: Lengths
    warmup: int
    curves: bool
    callbacks: Sequence[TrainerCallback]
    settings: dict[str, Any]

    def __post_init__(self) -> None:
        head = self.head
        self.recipe, own = take_recipe(head, self.settings, self.untied)
        self.config, self.given = sort_settings(self.settings)
        named = self.config | self.given | ({} if self.tokenizer is None else {"tokenizer": self.tokenizer})
        _check_settings(head, self.lengths, named)
        head.check(self.whole[-1])
        self.data, self.origin = self.split()

        cuts = {name: self.lengths[name] or CUT for name in head.lengths} | ({"untied": True} if self.untied else {})
        self.chosen = describe(**self.config, **self.given, **own, **cuts, ponder_warmup_steps=self.warmup)
        self.args = self.arguments(len(self.data[0]))
        if self.args.world_size > 1:  # each node reads its own copy, and an unequal number of updates would hang
            first, *others = gather_object([{"their data": list(map(digest, self.data)), **self.chosen}])
            if differ := next(filter(None, (differences(first, other) for other in others)), None):
                raise UsageError(f"The nodes differ in {differ}. Give each the same files and the same command.")
        self.identity = {
            "the training data": self.data[0]._fingerprint,
            "the validation data": self.data[1]._fingerprint,
            "the number of processes": self.args.world_size,
            **describe(start_from=self.start_from, tokenizer=self.tokenizer),
            **self.chosen,
        }

    def split(self) -> tuple[list[Dataset], str]:
        return split(*self.whole)

    def model(self, checkpoint: Path | None) -> PreTrainedModel:
        if checkpoint:  # not `start_from`, which may be the folder that this run has replaced
            model, self.tokenizer = open_model(checkpoint, {}, self.trusted)
            own_weights(model)
        elif self.start_from is not None:
            with as_universal(self.start_from) as name:
                model, self.tokenizer = trained_model(self.head, self.data, name, self.config, self.trusted)
        else:
            model, self.tokenizer = new_model(self.head, self.data, self.tokenizer, self.config, self.untied)
        model.config.use_cache = self.config.get("use_cache", True)  # a checkpoint has it turned off
        if self.warmup and not model.config.learns_to_halt:
            logger.warning(f"`ponder_warmup_steps` has no effect, as `halting` is {model.config.halting!r}.")
        return model

    def trainer(self, model: PreTrainedModel, checkpoint: Path | None) -> CheckedTrainer:
        head, config = self.head, model.config
        self.tokenizer = tokenizer = fit_tokenizer(head, self.whole, self.tokenizer, config, self.lengths)
        training, chosen = self.training_rows(config)
        validation = encode(head, "validation", self.data[1], tokenizer, config, self.lengths)
        for role, rows in (("training", training), ("validation", validation)):
            warn_of_unknown(head, role, rows, tokenizer)
        chosen |= {} if self.start_from is None else {"learning_rate": fine_tuning_rate(config.hidden_size)}
        chosen["bf16"] = self._wants_bfloat16(config, training, self.arguments(len(training), **chosen), checkpoint)
        self.args = args = self.arguments(len(training), **chosen)
        if config.is_decoder:  # Trainer would do it, with a warning
            config.bos_token_id = model.generation_config.bos_token_id = tokenizer.bos_token_id
        if model.can_generate():
            prepare_generation(model, training, args.generation_max_length, args.generation_num_beams)
        logger.info(
            f"Training {model.num_parameters():,} parameters on {self.learnt('row')}, with "
            f"{len(tokenizer):,} tokens{', in bfloat16' * args.bf16}. "
            f"Validating on {count(len(self.data[1]), 'row')} {self.origin}."
        )
        parts = {
            "callbacks": [KeepBest(head.merit)] * args.load_best_model_at_end + [*self.callbacks],
            # Processes wait for each other at every pass, so all must make the same number.
            "passes": without_gross_padding if args.world_size == 1 else lambda batch: [batch],
            "score": lambda: self._validate(model, tokenizer),
            "train_dataset": training,
            "eval_dataset": validation,
            "data_collator": head.collator(tokenizer, model),
            "processing_class": tokenizer,
        }
        return self.new_trainer(model, args, **parts)

    def training_rows(self, config: Any) -> tuple[Dataset, dict[str, Any]]:
        """Their token ids, and the training arguments that suit those."""
        return encode(self.head, "training", self.data[0], self.tokenizer, config, self.lengths), {}

    def new_trainer(self, *args: Any, **parts: Any) -> CheckedTrainer:
        if self.recipe:
            return CarryingTrainer(*args, recipe=self.recipe, rows=self.data[0], **parts)
        return CheckedTrainer(*args, **parts)

    def learnt(self, noun: str) -> str:
        return count(len(self.data[0]), noun)

    def score(self, saved: Path, state: TrainerState) -> tuple[dict[str, Any], Files]:
        head, args = self.head, self.args
        model, tokenizer = load_model(saved, device=args.device, trust_remote_code=self.trusted)
        results = evaluate(model, tokenizer, self.data[1], batch_size=args.per_device_eval_batch_size)
        shown = {name: getattr(model.config, name) for name in _CARD_CONFIG if name not in head.unused}
        shown |= {name: getattr(args, name) for name in _CARD_ARGUMENTS} | self.chosen
        pictures = _curves(state) if self.curves else {}
        trained = {"rows": self.learnt(head.row), "updates": kept_update(args, state), "origin": self.origin}
        trained |= {"start_from": self.identity["start_from"], "settings": shown, "curves": bool(pictures)}
        return results, {CARD: trained_card(args.hub_model_id, model, head, results, trained), **pictures}

    def arguments(self, rows: int, **chosen: Any) -> Arguments:
        defaults: dict[str, Any] = {"ponder_warmup_steps": self.warmup, **self.head.arguments, **chosen}
        defaults |= {"output_dir": str(self.output / CHECKPOINTS), "hub_model_id": self.output.resolve().name}
        if "num_train_epochs" in self.given:
            defaults.pop("max_steps", None)
        return training_arguments(rows, defaults | self.given)

    def _wants_bfloat16(self, config: Any, rows: Dataset, args: Arguments, checkpoint: Path | None) -> bool:
        if checkpoint:
            return read_json(self.output / RUN_RECORD).get("bf16", False)
        # A launcher or DeepSpeed's config may have set the precision too. A regression's scores need more digits.
        if (
            "fp16" in self.given
            or args.deepspeed
            or args.mixed_precision != "no"
            or config.problem_type == "regression"
        ):
            return False
        length = pc.mean(pc.list_value_length(rows.data.column("input_ids"))).as_py()
        tokens = length * min(args.per_device_train_batch_size, len(rows))
        return bfloat16_pays(args.device, config.hidden_size, tokens)

    def _validate(self, model: PreTrainedModel, tokenizer: Any) -> dict[str, Any]:
        head, args, rows, options, results = self.head, self.args, self.data[1], {}, {}
        if self.recipe:  # All rows at the full cap would take longer than the training between two validations.
            rows, steps = spread(rows, _ROWS_IF_DEEP), self.recipe.steps(model.config)
            options["num_encoder_steps"] = steps * self.recipe.turns(model.config)
        if args.predict_with_generate or not model.config.is_encoder_decoder:
            results = head(model, tokenizer, args.per_device_eval_batch_size, **options).evaluate(rows)
        if (best := (args.metric_for_best_model or "loss").removeprefix("eval_")) not in ("loss", "merit", *results):
            raise UsageError(f"This run does not score {best}. Choose another `metric_for_best_model`.")
        return {name: results[name] for name in head.scores if name in results}


def _check_settings(head: type[Head], lengths: Lengths, settings: dict[str, Any]) -> None:
    """Refuses what this head would ignore, or could not do."""
    given = {name: length for name, length in lengths.items() if length is not None}
    if unused := [name for name in given if name not in head.lengths] + [n for n in head.unused if n in settings]:
        name = "max_new_tokens" if unused[0] == "generation_max_length" else unused[0]
        raise UsageError(f"`{name}` does not apply to a {head.title}.")
    for name, length in given.items():
        check_count(name, length)
    scores = ("loss", *head.scores)
    if (best := settings.get("metric_for_best_model")) and best.removeprefix("eval_") not in scores:
        raise UsageError(f"`metric_for_best_model` must be one of {', '.join(scores)}, got {best!r}.")


def _curves(state: TrainerState) -> Files:
    from ..plots import plot_learning_curves  # matplotlib takes a second to load

    try:
        return {CURVES: plot_learning_curves(state.log_history)}
    except UsageError as error:  # as when nothing was logged, which must not cost the model
        logger.warning(f"Drew no learning curves: {str(error).replace('`log_history`', 'the log')}")
        return {}
