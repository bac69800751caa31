"""`train`: the job of learning a user's rows, with the head that their columns choose."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
from datasets import Dataset
from transformers import PreTrainedModel, TrainerCallback, TrainerState

from ..card import CARD, CURVES, trained_card
from ..configuration_universal_transformer import check_count
from ..errors import UsageError, count
from ..inference.batches import without_gross_padding
from ..inference.evaluation import evaluate, spread
from ..inference.heads import Head, head_for
from ..inference.heads.base import Lengths
from ..inference.loading import load_model, open_model
from ..publishing import CHECKPOINTS, RUN_RECORD, Files, read_json
from .callbacks import KeepBest
from .carry import CarryingTrainer, take_recipe
from .checkpoints import describe
from .models import new_model, own_weights, prepare_generation, trained_model
from .rows import CUT, split, tokenize
from .runner import kept_update, run
from .settings import Arguments, bfloat16_pays, fine_tuning_rate, sort_settings, training_arguments
from .trainer import CheckedTrainer

_CARD_CONFIG = ("hidden_size", "num_encoder_steps", "num_decoder_steps", "halting", "ponder_weight")
_CARD_ARGUMENTS = ("per_device_train_batch_size", "learning_rate", "bf16", "seed")
_ROWS_IF_DEEP = 250

logger = logging.getLogger(__name__)


def train(
    pairs: Dataset,
    output: str | os.PathLike[str],
    *,
    validation: Dataset | None = None,
    start_from: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    untied: bool = False,
    tokenizer: str | os.PathLike[str] | None = None,
    max_source_length: int | None = None,
    max_target_length: int | None = None,
    ponder_warmup_steps: int = 0,
    overwrite: bool = False,
    curves: bool = False,
    callbacks: Sequence[TrainerCallback] = (),
    **settings: Any,
) -> dict[str, Any] | None:
    """Train a model, and save the best that it was with its tokenizer and card. The same call resumes a stopped run.

    Args:
        pairs: The data, whose columns choose the head: `read_pairs` gives those for a text-to-text model,
            `read_labelled` for a classifier, `read_tagged` for a tagger, `read_symbols` for a model of symbols
            and `read_texts` for a causal model.
        output: A new or empty folder.
        validation: Rows to score on, less those whose source is in `pairs`. By default 5% of `pairs`, up to 1,000.
        start_from: A model of any head to fine-tune, as a folder or a name on the Hub.
        trust_remote_code: Whether to run the file of a user's own parts that `start_from` carries.
        untied: Whether each step gets layers of its own, as a baseline for the looped model.
        tokenizer: "characters", "words" or "subwords" to learn one, or the name of a pretrained one.
        max_source_length, max_target_length: Longer texts are cut to this many tokens, by default 512. A causal
            model's go on in a further row. Unless they are given, a text of over 8,192 tokens is refused.
        ponder_warmup_steps: The number of updates over which the ponder weight rises from 0.
        overwrite: Whether to replace the model in `output`. It stays until the new one is whole.
        curves: Whether to draw the learning curves for the card.
        callbacks: Further callbacks for Trainer.
        settings: Fields of `UniversalTransformerConfig` and of `Seq2SeqTrainingArguments`; `optim` may be "muon".
            Unless `bf16` or `fp16` is given, training uses bfloat16 where that is quicker.
            A model of symbols also takes `steps_per_update`, `carry_updates`, `carry_pool`, `reveal` and
            `permute_symbols`.

    Returns:
        What `evaluate` gives for the validation rows. Among several processes, all but the main one get None.
    """
    output, head = Path(output).expanduser(), head_for(pairs)
    if start_from is not None and (untied or tokenizer is not None):
        raise UsageError(
            f"A trained model keeps its layers and tokens. Leave out `{'untied' if untied else 'tokenizer'}`."
        )
    if start_from is None and trust_remote_code:
        raise UsageError("`trust_remote_code` applies only to the model of `start_from`.")
    whole = [pairs] if validation is None else [pairs, validation]
    lengths = {"max_source_length": max_source_length, "max_target_length": max_target_length}
    start = (start_from, trust_remote_code, tokenizer, untied)
    job = UserJob(head, whole, output, *start, lengths, ponder_warmup_steps, curves, callbacks, settings)
    return run(job, output, overwrite)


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
        self.data, self.origin = split(*self.whole)

        cuts = {name: self.lengths[name] or CUT for name in head.lengths} | ({"untied": True} if self.untied else {})
        self.chosen = describe(**self.config, **self.given, **own, **cuts, ponder_warmup_steps=self.warmup)
        self.args = self._arguments(len(self.data[0]))
        self.identity = {
            "the training data": self.data[0]._fingerprint,
            "the validation data": self.data[1]._fingerprint,
            "the number of processes": self.args.world_size,
            **describe(start_from=self.start_from, tokenizer=self.tokenizer),
            **self.chosen,
        }

    def model(self, checkpoint: Path | None) -> PreTrainedModel:
        if checkpoint:  # not `start_from`, which may be the folder that this run has replaced
            model, self.tokenizer = open_model(checkpoint, {}, self.trusted)
            own_weights(model)
        elif self.start_from is not None:
            model, self.tokenizer = trained_model(self.head, self.data, self.start_from, self.config, self.trusted)
        else:
            model, self.tokenizer = new_model(self.head, self.data, self.tokenizer, self.config, self.untied)
        model.config.use_cache = self.config.get("use_cache", True)  # a checkpoint has it turned off
        if self.warmup and not model.config.learns_to_halt:
            logger.warning(f"`ponder_warmup_steps` has no effect, as `halting` is {model.config.halting!r}.")
        return model

    def trainer(self, model: PreTrainedModel, checkpoint: Path | None) -> CheckedTrainer:
        head, config = self.head, model.config
        tokenizer, (training, validation) = tokenize(head, self.whole, self.data, self.tokenizer, config, self.lengths)
        chosen = {} if self.start_from is None else {"learning_rate": fine_tuning_rate(config.hidden_size)}
        chosen["bf16"] = self._wants_bfloat16(config, training, checkpoint)
        self.args = args = self._arguments(len(training), **chosen)  # long texts have become several rows
        if config.is_decoder:  # Trainer would do it, with a warning
            config.bos_token_id = model.generation_config.bos_token_id = tokenizer.bos_token_id
        if model.can_generate():
            prepare_generation(model, training, args.generation_max_length, args.generation_num_beams)
        logger.info(
            f"Training {model.num_parameters():,} parameters on {count(len(self.data[0]), 'row')}, with "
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
        if self.recipe:
            return CarryingTrainer(model, args, recipe=self.recipe, rows=self.data[0], **parts)
        return CheckedTrainer(model, args, **parts)

    def score(self, saved: Path, state: TrainerState) -> tuple[dict[str, Any], Files]:
        head, args = self.head, self.args
        model, tokenizer = load_model(saved, device=args.device, trust_remote_code=self.trusted)
        results = evaluate(model, tokenizer, self.data[1], batch_size=args.per_device_eval_batch_size)
        shown = {name: getattr(model.config, name) for name in _CARD_CONFIG if name not in head.unused}
        shown |= {name: getattr(args, name) for name in _CARD_ARGUMENTS} | self.chosen
        pictures = _curves(state) if self.curves else {}
        trained = {"rows": len(self.data[0]), "updates": kept_update(args, state), "origin": self.origin}
        trained |= {"start_from": self.identity["start_from"], "settings": shown, "curves": bool(pictures)}
        return results, {CARD: trained_card(args.hub_model_id, model, head, results, trained), **pictures}

    def _arguments(self, rows: int, **chosen: Any) -> Arguments:
        defaults: dict[str, Any] = {"ponder_warmup_steps": self.warmup, **self.head.arguments, **chosen}
        defaults |= {"output_dir": str(self.output / CHECKPOINTS), "hub_model_id": self.output.resolve().name}
        if "num_train_epochs" in self.given:
            defaults.pop("max_steps", None)
        return training_arguments(rows, defaults | self.given)

    def _wants_bfloat16(self, config: Any, rows: Dataset, checkpoint: Path | None) -> bool:
        if checkpoint:
            return read_json(self.output / RUN_RECORD).get("bf16", False)
        # A launcher may have set the precision too. A regression's scores need more than three digits.
        if "fp16" in self.given or self.args.mixed_precision != "no" or config.problem_type == "regression":
            return False
        length = pc.mean(pc.list_value_length(rows.data.column("input_ids"))).as_py()
        tokens = length * min(self.args.per_device_train_batch_size, len(rows))
        return bfloat16_pays(self.args.device, config.hidden_size, tokens)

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
