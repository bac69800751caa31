"""Writes the folder of an export: the graphs, the tokenizer, the script and what that must know."""

import json
import logging
import math
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from .. import publishing
from ..configuration_universal_transformer import CALL_SETTINGS, UniversalTransformerConfig
from ..data.pairs import PAIRS_TASK, takes_pairs
from ..data.token_ids import MAX_ROW_TOKENS, leaves_open
from ..errors import UsageError
from ..inference.heads import Classifier, Seq2Seq, head_of
from ..inference.heads.base import within_positions
from ..inference.heads.labels import names_of
from ..inference.heads.symbols import grid_of
from ..inference.loading import open_model
from ..inference.settings import check_parts, part_settings
from ..integrations.compat import generation_arguments
from ..integrations.graph_loop import HAS_LOOPS
from . import run
from .check import check
from .graphs import graphs_of, progress, to_onnx
from .int8 import sample, to_8_bits
from .passes import tidy

# The generation settings that `run.py` follows, or that cannot change a greedy result.
_SERVED = re.compile(
    "(max|output|return|cache|num_assistant|assistant)?_.*|(bos|eos|pad|decoder_start)_token_id"
    "|transformers_version|use_cache"
)
_SEARCH = ("num_beams", "length_penalty", "early_stopping")

logger = logging.getLogger(__name__)


def export(
    name: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    int8: bool = False,
    texts: Iterable[Any] | None = None,
    trust_remote_code: bool = False,
    **config: Any,
) -> None:
    """Export a saved model to an empty folder. Nothing is written unless the graphs give the model's results.

    Args:
        int8: Whether to quantize the dense layers' weights, which is quicker. Layers stay in float32 where 8 bits
            would cost more than 1% of the answers. If that is nearly all of them, the export is refused.
        texts: Inputs like those that the model will get, on which `int8` is judged. By default, English sentences.
        trust_remote_code: Whether to run the file of a user's own parts that the model carries.
        config: Config fields to change, such as `num_encoder_steps`.
    """
    if texts is not None and not int8:
        raise UsageError("`texts` serve only to judge `int8`.")
    folder, texts = Path(output).expanduser(), None if texts is None else sample(texts)
    with publishing.claim(folder):
        publishing.check_empty(folder)
        model, tokenizer = _open(name, config, trust_remote_code)
        (folder / publishing.DRAFT).mkdir(parents=True)
        write(model, tokenizer, folder / publishing.DRAFT)
        if int8:
            to_8_bits(folder / publishing.DRAFT, model, tokenizer, texts)
        publishing.publish(folder)
    logger.info(f"Saved the export in {output}.")


def _open(name: str | os.PathLike[str], changes: dict[str, Any], trust_remote_code: bool) -> tuple[Any, Any]:
    # The steps and the threshold are set afterwards, as a call would: a learned table keeps its size.
    fields = {field: value for field, value in changes.items() if field not in CALL_SETTINGS}
    model, tokenizer = open_model(name, fields, trust_remote_code, new_parts=False)
    config = model.config
    if unknown := fields.keys() - UniversalTransformerConfig.__annotations__.keys() - part_settings().keys():
        raise UsageError(f"`{min(unknown)}` is not a field of the config.")
    check_parts(config, fields)
    for setting in CALL_SETTINGS:
        if setting in changes and (reason := config.idle_settings().get(setting)):
            raise UsageError(f"`{setting}` has no effect {reason}.")
        # `generate` prefers the generation config's value to the config's.
        value = changes.get(setting, getattr(getattr(model, "generation_config", None), setting, None))
        if value is not None:
            setattr(config, setting, value)
    return model, tokenizer


def write(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, folder: Path) -> None:
    """The model is changed on the way: to float32, to attention that is written out, and in whether it loops."""
    if not HAS_LOOPS:
        raise UsageError(f"Exporting needs torch 2.13 or later, for the loop. This is {torch.__version__}.")
    model.float().eval().set_attn_implementation("eager")
    graphs = graphs_of(model)
    settings = {"graphs": [graph.file for graph in graphs], **_model_settings(model)}
    settings |= {"head": None} if tokenizer is None else _head_settings(model, tokenizer)
    for graph in graphs:
        program = to_onnx(graph)
        tidy(program.model)
        with publishing.writing(folder):
            program.save(folder / graph.file)
    with publishing.writing(folder):
        (folder / run.SETTINGS).write_text(json.dumps(settings, indent=2) + "\n")
        shutil.copyfile(run.__file__, folder / "run.py")
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
    with progress("Checking the graphs against the model"):
        check(model, folder)
    logger.info("In ONNX Runtime, the graphs give the model's outputs and steps.")


def _model_settings(model: Any) -> dict[str, Any]:
    config, generation = model.config, getattr(model, "generation_config", None) or model.config
    ends, shape = generation.eos_token_id, grid_of(config)
    start = getattr(generation, "decoder_start_token_id", None)
    learned = config.max_position_embeddings if config.position_embedding == "learned" else None
    return {
        "is_decoder": bool(config.is_decoder and not config.is_encoder_decoder),
        "halting_threshold": config.halting_threshold,
        "decoder_start_token_id": generation.bos_token_id if start is None else start,
        "eos_token_ids": ends if isinstance(ends, list) else [ends] * (ends is not None),
        "grid_cells": shape and math.prod(shape),
        "max_positions": math.prod(shape) if shape else learned,
    }


def _head_settings(model: Any, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    head: Any = None
    with suppress(UsageError):
        head = head_of(model)(model, tokenizer, batch_size=1)
    if head is None:
        logger.info("The model has no head that gives texts, labels or tags, so call its graph from your own code.")
        return {"head": None}
    if not tokenizer.is_fast:
        raise UsageError("The script of an export needs a fast tokenizer, which this model does not have.")
    limit = head.tokenizer.model_max_length if head.lengths else within_positions(model.config, MAX_ROW_TOKENS)
    settings = {"head": head.name, "max_input_tokens": limit}
    settings |= {name: getattr(tokenizer, name) for name in ("truncation_side", "split_special_tokens", "unk_token_id")}
    if isinstance(head, Classifier):
        settings |= {
            "problem_type": head.problem_type,
            "pairs": getattr(model.config, "finetuning_task", None) == PAIRS_TASK,
            "has_pair_form": takes_pairs(model.config, tokenizer),
            "token_types": "token_type_ids" in tokenizer.model_input_names,
        }
    if head.name == "symbols":
        settings["max_steps"] = model.config.num_encoder_steps if model.config.learns_to_halt else None
    if not model.can_generate():
        return settings | {"labels": names_of(model.config)}

    if isinstance(head, Seq2Seq):
        generation, settings["prefix"] = generation_arguments(head.generator, {})[1], head.generator.prefix or ""
    else:
        generation = model.generation_config.to_diff_dict()
        settings |= {"leaves_open": leaves_open(tokenizer), "tokenizer_eos_token_id": tokenizer.eos_token_id}
        settings["around_message"] = _around_message(tokenizer)
    plain = GenerationConfig._get_default_generation_params()
    changed = {name: value for name, value in generation.items() if value not in (None, plain.get(name))}
    if names := [name for name in changed if not _SERVED.fullmatch(name) and name not in (*_SEARCH, *CALL_SETTINGS)]:
        logger.warning(f"run.py has no sampling and no penalties. It does not follow the saved {', '.join(names)}.")
    settings |= {name: changed.get(name, plain[name]) for name in _SEARCH}
    return settings | {name: generation.get(name) for name in ("max_new_tokens", "max_length")}


def _around_message(tokenizer: PreTrainedTokenizerBase) -> list[str] | None:
    """What the chat template writes before and after a user's message, so that the script needs no Jinja."""
    message = 'A "message" <&>\nin two lines'  # which a template that escapes its messages would change
    if tokenizer.chat_template:
        with suppress(TemplateError):
            chat = [{"role": "user", "content": message}]
            parts = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True).split(message)
            return parts if len(parts) == 2 else None
    return None
