"""From a user's rows to a saved and scored model, with its card."""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset
from huggingface_hub import HfApi
from transformers import Trainer, TrainerCallback, set_seed

from ..card import CARD, CURVES
from ..errors import UsageError, count, gist
from ..inference.batches import without_gross_padding
from ..inference.evaluation import evaluate
from ..inference.heads import Head, head_for
from ..inference.loading import load_model, open_model
from . import output as folder
from . import preparation
from .callbacks import KeepBest
from .card import model_card
from .driver import draft, fit
from .settings import Arguments, fine_tuning_rate, sort_settings, training_arguments
from .transfer import own_weights, trained_model

_CARD_CONFIG = ("hidden_size", "num_encoder_steps", "num_decoder_steps", "halting", "ponder_weight")
_CARD_ARGUMENTS = ("per_device_train_batch_size", "learning_rate", "seed")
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
            A model of symbols also takes `steps_per_update`, `carry_updates`, `carry_pool`, `reveal` and
            `permute_symbols`.

    Returns:
        What `evaluate` gives for the validation rows. Among several processes, all but the main one get None.
    """
    output, head = Path(output).expanduser(), head_for(pairs)
    own = preparation.take_recipe(head, settings)
    recipe = head.recipe and head.recipe(**own)
    config, arguments = sort_settings(settings)
    lengths = {"max_source_length": max_source_length, "max_target_length": max_target_length}
    preparation.check_settings(
        head, lengths, config | arguments | ({} if tokenizer is None else {"tokenizer": tokenizer})
    )
    if start_from is not None and (untied or tokenizer is not None):
        raise UsageError(
            f"A trained model keeps its layers and tokens. Leave out `{'untied' if untied else 'tokenizer'}`."
        )
    if untied and (looped := own.keys() & {"steps_per_update", "carry_updates", "carry_pool"}):
        raise UsageError(f"`{min(looped)}` does not apply to `untied` layers, which run once.")
    if start_from is None and trust_remote_code:
        raise UsageError("`trust_remote_code` applies only to the model of `start_from`.")
    whole = [pairs] if validation is None else [pairs, validation]
    head.check(whole[-1])
    data, origin = preparation.split(pairs, validation)

    chosen = {name: lengths[name] or preparation.CUT for name in head.lengths} | ({"untied": True} if untied else {})
    chosen = folder.describe(**config, **arguments, **own, **chosen, ponder_warmup_steps=ponder_warmup_steps)
    places = {"output_dir": str(output / folder.CHECKPOINTS), "hub_model_id": output.resolve().name}
    arguments = {**places, **arguments, "ponder_warmup_steps": ponder_warmup_steps}
    args = _arguments(head, len(data[0]), arguments)
    origins = folder.describe(start_from=start_from, tokenizer=tokenizer)
    prints = {"the training data": data[0]._fingerprint, "the validation data": data[1]._fingerprint}
    run = {**prints, "the number of processes": args.world_size, **origins, **chosen}

    with folder.claim(output):
        checkpoint = folder.find_checkpoint(output, run, overwrite, *[CURVES] * curves)
        set_seed(args.seed)
        if checkpoint:  # not `start_from`, which may be the folder that this run has replaced
            model, vocabulary = open_model(checkpoint, {}, trust_remote_code)
            own_weights(model)
        elif start_from is not None:
            model, vocabulary = trained_model(head, data, start_from, config, trust_remote_code=trust_remote_code)
        else:
            model, vocabulary = preparation.new_model(head, data, tokenizer, config, untied)
        model.config.use_cache = config.get("use_cache", True)  # a checkpoint has it turned off
        if ponder_warmup_steps and not model.config.learns_to_halt:
            logger.warning(f"`ponder_warmup_steps` has no effect, as `halting` is {model.config.halting!r}.")
        vocabulary, encoded = preparation.tokenize(head, whole, data, vocabulary, model.config, lengths)
        if len(encoded[0]) != len(data[0]):  # long texts have become several rows
            args = _arguments(head, len(encoded[0]), arguments)
        if start_from is not None and "learning_rate" not in arguments:
            args.learning_rate = fine_tuning_rate(model.config.hidden_size)
        if model.config.is_decoder:  # Trainer would do it, with a warning
            model.config.bos_token_id = model.generation_config.bos_token_id = vocabulary.bos_token_id
        if model.can_generate():
            preparation.prepare_generation(model, encoded[0], args.generation_max_length, args.generation_num_beams)

        logger.info(
            f"Training {model.num_parameters():,} parameters on {count(len(data[0]), 'row')}, with {len(vocabulary):,} "
            f"tokens. Validating on {count(len(data[1]), 'row')} {origin}."
        )
        parts = _parts(head, model, vocabulary, encoded, data[1], args, recipe)
        parts |= head.trainer_parts(model, vocabulary, data[0], recipe)
        callbacks = [KeepBest(head.merit), *callbacks] if args.load_best_model_at_end else callbacks
        trainer, push = fit(output, run, checkpoint, model, args, callbacks, **parts), args.push_to_hub
        drafted = draft(trainer, output)
        if not trainer.is_world_process_zero():
            return None
        # The card reports the model as it was saved.
        model, vocabulary = load_model(drafted, device=args.device, trust_remote_code=trust_remote_code)
        results = evaluate(model, vocabulary, data[1], batch_size=args.per_device_eval_batch_size)

        shown = {name: getattr(model.config, name) for name in _CARD_CONFIG if name not in head.unused}
        shown |= {name: getattr(args, name) for name in _CARD_ARGUMENTS}
        kept = (args.load_best_model_at_end and trainer.state.best_global_step) or trainer.state.global_step
        about = {"rows": len(data[0]), "steps": kept, "origin": origin}
        about |= {"start_from": origins["start_from"], "settings": shown | chosen}
        with folder.writing(output):
            drawn = curves and _draw(trainer, drafted / CURVES)
            card = model_card(trainer.hub_model_id or output.resolve().name, model, results, curves=drawn, **about)
            (drafted / CARD).write_text(card, encoding="utf-8")
        files = folder.publish(output)
        logger.info(f"Saved the model of update {kept:,} in {output}.")
        if push:
            _push(trainer, output, files)
        folder.write_record(output, run, finished=True)  # last, so that the same call tries a failed push again
    return results


def _arguments(head: type[Head], rows: int, given: dict[str, Any]) -> Arguments:
    """A run that validates and saves keeps its best model. It keeps its last checkpoint too, to resume from."""
    defaults = dict(head.arguments)
    if "num_train_epochs" in given:
        defaults.pop("max_steps", None)
    args = training_arguments(rows, {"save_total_limit": 2} | defaults | given)
    if given.get("load_best_model_at_end", True) and "no" not in (args.eval_strategy, args.save_strategy):
        args.load_best_model_at_end = True
        if not given.get("metric_for_best_model"):
            args.metric_for_best_model, args.greater_is_better = "merit", True
    return args


def _parts(
    head: type[Head],
    model: Any,
    tokenizer: Any,
    encoded: list[Dataset],
    validation: Dataset,
    args: Arguments,
    recipe: Any,
) -> dict[str, Any]:
    options = {}
    if recipe:  # All rows at the full cap would take longer than the training between two validations.
        validation = validation.select(range(0, len(validation), math.ceil(len(validation) / _ROWS_IF_DEEP)))
        options = {"num_encoder_steps": recipe.steps(model.config) * recipe.turns(model.config)}

    def score() -> dict[str, Any]:
        results = {}
        if args.predict_with_generate or not model.config.is_encoder_decoder:
            results = head(model, tokenizer, args.per_device_eval_batch_size, **options).evaluate(validation)
        if (best := (args.metric_for_best_model or "loss").removeprefix("eval_")) not in ("loss", "merit", *results):
            raise UsageError(f"This run does not score {best}. Choose another `metric_for_best_model`.")
        return {name: results[name] for name in head.scores if name in results}

    return {
        "train_dataset": encoded[0],
        "eval_dataset": encoded[1],
        "data_collator": head.collator(tokenizer, model),
        "processing_class": tokenizer,
        "score": score,
        # Processes wait for each other at every pass, so all must make the same number.
        "passes": without_gross_padding if args.world_size == 1 else lambda batch: [batch],
    }


def _draw(trainer: Trainer, path: Path) -> bool:
    from ..plots import plot_learning_curves  # matplotlib takes a second to load

    try:
        picture = plot_learning_curves(trainer.state.log_history)
    except ValueError as error:  # as when nothing was logged, which must not cost the model
        logger.warning(f"Drew no learning curves: {str(error).replace('`log_history`', 'the log')}")
        return False
    picture.save(path)
    return True


def _push(trainer: Trainer, output: Path, files: list[str]) -> None:
    """Upload the model's own files, and nothing else that the folder may hold."""
    try:
        commit = HfApi().upload_folder(
            repo_id=trainer.hub_model_id, folder_path=output, allow_patterns=files, revision=trainer.args.hub_revision
        )
    except Exception as error:  # the Hub client and the network share no base class
        raise OSError(f"The model is in {output}, but its upload failed: {gist(error)}. Run again to retry.") from error
    logger.info(f"Pushed it to {commit.repo_url}.")
