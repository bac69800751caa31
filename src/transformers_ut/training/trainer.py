"""From pairs of texts to a saved, scored model, on the stock `Seq2SeqTrainer`."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset
from huggingface_hub import HfApi
from transformers import (
    DataCollatorForSeq2Seq,
    EvalPrediction,
    PreTrainedTokenizerBase,
    ProgressCallback,
    Seq2SeqTrainer,
    Trainer,
    TrainerCallback,
    TrainerState,
    set_seed,
)
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from ..data.report import count, gist
from . import output as folder
from .callbacks import Progress, SaveOnSignal
from .card import CURVES, model_card
from .evaluation import check_pairs, evaluate, score
from .generation import MAX_INPUT_TOKENS, decode
from .loading import load_model
from .ponder import PonderCallback
from .preparation import hold_out, new_model, prepare_generation, tokenize, trained_model
from .settings import sort_settings, training_arguments

_CARD_CONFIG = ("hidden_size", "num_encoder_steps", "num_decoder_steps", "halting", "ponder_weight")
_CARD_ARGUMENTS = ("per_device_train_batch_size", "learning_rate", "seed")

logger = logging.getLogger(__name__)


def train(
    pairs: Dataset,
    output: str | os.PathLike[str],
    *,
    validation: Dataset | None = None,
    start_from: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    max_source_length: int = 512,
    max_target_length: int = 512,
    ponder_warmup_steps: int = 0,
    overwrite: bool = False,
    callbacks: Sequence[TrainerCallback] = (),
    **settings: Any,
) -> dict[str, Any] | None:
    """Train a text-to-text model, and save it with its tokenizer and model card. The same call resumes a stopped run.

    Args:
        pairs: The columns `source` and `target`, as `read_pairs` gives them.
        output: A new or empty folder.
        validation: Pairs to score on. By default 5% of `pairs`, up to 1,000, are held out.
        start_from: A model to fine-tune, as a folder or a name on the Hub.
        tokenizer: "characters", "words" or "subwords" to learn one, or the name of a pretrained one.
        max_source_length, max_target_length: Longer texts are cut to this many tokens.
        ponder_warmup_steps: The number of updates over which the ponder weight rises from 0.
        overwrite: Whether to replace what `output` holds. A model there stays until the new one is whole.
        callbacks: Further callbacks for Trainer.
        settings: Fields of `UniversalTransformerConfig` and of `Seq2SeqTrainingArguments`.

    Returns:
        What `evaluate` gives for the validation pairs. Among several processes, all but the main one get None.
    """
    output = Path(output).expanduser()
    config, arguments = sort_settings(settings)
    lengths = {"max_source_length": max_source_length, "max_target_length": max_target_length}
    held_out = validation is None
    check_pairs(pairs)
    pairs, validation = hold_out(pairs) if validation is None else (pairs, validation)
    check_pairs(validation)

    places = {"output_dir": str(output / folder.CHECKPOINTS), "hub_model_id": output.resolve().name}
    args = training_arguments(len(pairs), start_from is not None, places | arguments)
    chosen = folder.describe(**config, **arguments, **lengths, ponder_warmup_steps=ponder_warmup_steps)
    origins = folder.describe(start_from=start_from, tokenizer=tokenizer)
    data = {"the training data": pairs._fingerprint, "the validation data": validation._fingerprint}
    run = {**data, "the number of processes": args.world_size, **origins, **chosen}
    checkpoint = folder.find_checkpoint(output, run, overwrite)

    set_seed(args.seed)
    if checkpoint:  # not `start_from`, which may be the folder that this run has begun to replace
        model, vocabulary = trained_model(checkpoint, None, {})
    elif start_from is not None:
        model, vocabulary = trained_model(start_from, tokenizer, config)
    else:
        model, vocabulary = new_model(pairs, tokenizer, config)
    vocabulary.model_max_length = max(max_source_length, MAX_INPUT_TOKENS)
    with args.main_process_first(desc="tokenizing"):
        encoded = (
            tokenize("training", pairs, vocabulary, lengths),
            tokenize("validation", validation, vocabulary, lengths),
        )
    generation = prepare_generation(model, encoded[0], args.generation_max_length, args.generation_num_beams)

    ponder = PonderCallback(ponder_warmup_steps)
    folder.begin(output, run, checkpoint)
    try:
        trainer = _trainer(model, vocabulary, args, *encoded, [ponder, *callbacks])
    except Exception as error:  # a missing integration, a refused token or no network, with no base class in common
        raise ValueError(f"Training cannot start: {gist(error)}.") from error
    logger.info(
        f"Training {model.num_parameters():,} parameters on {count(len(pairs), 'row')}, with {len(vocabulary):,} "
        f"tokens. {'Held out' if held_out else 'Validating on'} {count(len(validation), 'row')}."
    )
    fit(trainer, checkpoint)

    push, args.push_to_hub = args.push_to_hub, False  # Trainer's last push would send a card of its own
    model.generation_config = generation
    model.config.use_cache = generation.use_cache = config.get("use_cache", True)  # Trainer turned it off
    draft = output / folder.DRAFT
    trainer.save_model(str(draft))
    if not trainer.is_world_process_zero():
        return None
    (draft / TRAINING_ARGS_NAME).unlink()  # a pickle, with this machine's paths
    model, vocabulary = load_model(draft, device=args.device)  # the card reports the model as it was saved
    results = evaluate(model, vocabulary, validation, batch_size=args.per_device_eval_batch_size)

    shown = {name: getattr(model.config, name) for name in _CARD_CONFIG}
    shown |= {name: getattr(args, name) for name in _CARD_ARGUMENTS}
    curves = [CURVES] if (output / CURVES).exists() else []
    card = model_card(
        trainer.hub_model_id or output.resolve().name,
        model,
        results,
        rows=len(pairs),
        steps=trainer.state.global_step,
        held_out=held_out,
        start_from=origins["start_from"],
        settings=shown | chosen,
        curves=bool(curves),
    )
    (draft / "README.md").write_text(card, encoding="utf-8")
    files = folder.publish(output)
    logger.info(f"Saved the model in {output}.")
    if push:
        _push(trainer, output, files + curves)
    folder.finish(output, run)  # last, so that the same call tries a failed push again
    return results


def _trainer(
    model: Any, tokenizer: Any, args: Any, training: Dataset, validation: Dataset, callbacks: list[TrainerCallback]
) -> Seq2SeqTrainer:
    trainer = Seq2SeqTrainer(
        model,
        args,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        train_dataset=training,
        eval_dataset=validation,
        processing_class=tokenizer,
        compute_metrics=partial(_metrics, tokenizer) if args.predict_with_generate else None,
        callbacks=callbacks,
    )
    for integration in get_reporting_integration_callbacks(args.report_to):
        trainer.add_callback(trainer.pop_callback(integration))  # behind the ponder callback, to see its values
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(Progress)
    return trainer


def fit(trainer: Trainer, checkpoint: Path | None) -> None:
    """Train, from the checkpoint if there is one, and save on Ctrl-C."""
    if checkpoint:
        state = TrainerState.load_from_json(checkpoint / TRAINER_STATE_NAME)
        logger.info(f"Resuming from step {state.global_step:,} of {state.max_steps:,}.")
        if state.global_step >= state.max_steps:  # Trainer would take one step more
            trainer.state = state
            if trainer.args.load_best_model_at_end and state.best_model_checkpoint:
                best = type(trainer.model).from_pretrained(state.best_model_checkpoint)
                trainer.model.load_state_dict(best.state_dict())
            return
    with SaveOnSignal(trainer.args) as saver:
        trainer.add_callback(saver)
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)


def _metrics(tokenizer: PreTrainedTokenizerBase, prediction: EvalPrediction) -> dict[str, float]:
    outputs, targets = (
        [decode(tokenizer, row[row >= 0].tolist()) for row in rows]
        for rows in (prediction.predictions[:, 1:], prediction.label_ids)
    )
    return {name: value for name, value in score(tokenizer, outputs, targets).items() if not isinstance(value, str)}


def _push(trainer: Seq2SeqTrainer, output: Path, files: list[str]) -> None:
    """Upload the model's own files, and nothing else that the folder may hold."""
    try:
        commit = HfApi().upload_folder(
            repo_id=trainer.hub_model_id, folder_path=output, allow_patterns=files, revision=trainer.args.hub_revision
        )
    except Exception as error:  # the Hub client and the network share no base class
        raise OSError(f"The model is in {output}, but its upload failed: {gist(error)}. Run again to retry.") from error
    logger.info(f"Pushed it to {commit.repo_url}.")
