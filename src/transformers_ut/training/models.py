"""The model for a user's rows: a new one, or a trained one with another head, new tokens and all weights that fit."""

import copy
import logging
import os
from typing import Any

import pyarrow.compute as pc
import torch
from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .. import UniversalTransformerConfig
from ..data import load_tokenizer, train_tokenizer
from ..data.tokenization import grow_vocabulary
from ..errors import UsageError, count
from ..inference.heads import Head, saved_head
from ..inference.heads.base import within_positions
from ..inference.loading import LABELS, open_model, saved_config, saved_labels
from ..inference.settings import check_parts
from .rows import default_tokenizer, spells_all
from .settings import applicable, default_config, trial_config, untie

# The confidence rule's settings for a pretrained block, whose late steps know the most and so count the most.
_EARLY_EXIT = {"halting_in_training": True, "halting_patience": 1, "step_loss_exponent": 2.0}

logger = logging.getLogger(__name__)


def new_model(
    head: type[Head], data: list[Dataset], tokenizer: Any, given: dict[str, Any], untied: bool = False
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """An untrained model. `vocab_size` is the most tokens to learn, and the model takes as many as there are."""
    config = default_config(len(data[0]), head.defaults(given, untied) | given, untied) | head.configure(data, None)
    check_parts(trial_config(head, config), given)  # a wrong value should not wait for the tokenizer
    config = untie(head, applicable(head, config)) if untied else applicable(head, config)
    size = config.pop("vocab_size", None)
    if tokenizer is None:
        tokenizer = head.new_tokenizer(data[0]) or train_tokenizer(data[0], default_tokenizer(data[0]), size)
        head.spell(tokenizer, data[0], config)
    elif tokenizer in ("characters", "words", "subwords"):
        tokenizer = train_tokenizer(data[0], tokenizer, size)
    else:
        tokenizer = load_tokenizer(tokenizer) if isinstance(tokenizer, str | os.PathLike) else copy.deepcopy(tokenizer)
        grow(tokenizer, data[0], size)
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = {"vocab_size": len(tokenizer), "decoder_start_token_id": tokenizer.pad_token_id, **ids, **config}
    model = head.kind(UniversalTransformerConfig(**config))
    head.initialize(model, data[0])
    return model, tokenizer


def trained_model(
    head: type[Head], data: list[Dataset], name: Any, given: dict[str, Any], trust_remote_code: bool = False
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model to fine-tune. It keeps its output layer if it has this head and these labels."""
    saved = saved_config(name)
    trained = saved.get("calibrated_from", {})  # training goes on with the settings that it had
    asked, given = given, trained | given
    if head.exits_early and asked.get("halting") == "confidence" != (saved | trained).get("halting"):
        given = trained | _EARLY_EXIT | asked
    size = given.pop("vocab_size", None)
    earlier = saved_labels(saved)
    fields = head.configure(data, earlier if (same := saved_head(saved) is head) else None)
    keeps = same and fields.get("id2label", earlier.id2label) == earlier.id2label
    # Labels that are about to go must not count against the given settings.
    changes = given | (fields if keeps else dict.fromkeys(LABELS))
    model, tokenizer = open_model(name, changes, trust_remote_code, will_generate=head.kind.can_generate())
    vars(model.config).pop("calibrated_from", None)
    model = own_weights(model) if keeps else _with_head(head, model, tokenizer, given, fields)
    check_parts(model.config, asked)
    if not keeps:
        head.initialize(model, data[0])

    known = len(tokenizer)
    head.spell(tokenizer, data[0], vars(model.config))
    grow(tokenizer, data[0], size)
    if len(tokenizer) > model.config.vocab_size:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    # Like the old rows, and unlike each other. The stock mean would leave the new tokens all but the same.
    for layer in dict.fromkeys(filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))):
        old, new = layer.weight.data[:known], layer.weight.data[known : len(tokenizer)]
        new.copy_(old.mean(0) + old.std(0) * torch.randn_like(new))
    return model, tokenizer


def grow(tokenizer: PreTrainedTokenizerBase, rows: Dataset, vocab_size: int | None) -> None:
    if vocab_size is not None and vocab_size < len(tokenizer):
        raise UsageError(f"The tokenizer has {len(tokenizer):,} tokens already. Raise `vocab_size`, or leave it out.")
    if not spells_all(tokenizer) and (added := grow_vocabulary(tokenizer, rows, vocab_size)):
        logger.info(f"Added {count(added, 'token')} that the tokenizer did not know.")


def own_weights(model: PreTrainedModel) -> PreTrainedModel:
    """Loaded weights are mapped from a file that the run may replace, and half precision would lose small updates."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.float32, copy=True)
    model.config.dtype = torch.float32
    return model.float()


def prepare_generation(model: PreTrainedModel, encoded: Dataset, length: int | None, beams: int | None) -> None:
    """By default an output may be twice as long as the longest target, or as long as a causal model's longest row."""
    generation = model.generation_config
    if "position_ids" in encoded.column_names:  # the longest of the texts that share a row
        longest = pc.max(pc.list_flatten(encoded.data.column("position_ids"))).as_py() + 1
    else:
        longest = pc.max(pc.list_value_length(encoded.data.column("labels"))).as_py()
    earlier = generation.max_new_tokens + 1 if generation.max_new_tokens else generation.max_length or 0
    length = length or within_positions(model.config, max((1 + model.config.is_encoder_decoder) * longest + 1, earlier))
    generation.max_length, generation.max_new_tokens = None, max(length - 1, 1)
    generation.num_beams, generation.use_cache = beams or generation.num_beams, model.config.use_cache


def _with_head(
    head: type[Head], old: PreTrainedModel, tokenizer: Any, given: dict[str, Any], fields: dict[str, Any]
) -> PreTrainedModel:
    """A stack that the old model lacks starts as a copy of its other."""
    config = {
        name: value for name, value in old.config.to_dict().items() if name not in ("architectures", "dtype", *LABELS)
    }
    if not old.config.is_encoder_decoder:
        depth = config["num_decoder_steps" if old.config.is_decoder else "num_encoder_steps"]
        config |= {"num_encoder_steps": depth, "num_decoder_steps": depth, **given}
        config |= {"eos_token_id": tokenizer.eos_token_id, "decoder_start_token_id": tokenizer.pad_token_id}
        config["pad_token_id"] = tokenizer.pad_token_id
    if old.config.is_decoder and tokenizer("").input_ids == [tokenizer.bos_token_id]:  # made to leave a prompt open
        tokenizer.add_bos_token, tokenizer.add_eos_token = tokenizer.bos_token != tokenizer.eos_token, True
    if config.get("embedding_size") not in (None, config["hidden_size"]):  # as in ALBERT: too narrow for the output
        config["tie_word_embeddings"] = False
    new = head.kind(UniversalTransformerConfig.from_dict(config | fields))

    known, weights = old.state_dict(), new.state_dict()
    kept = {}
    for name, weight in weights.items():
        twin = name.replace(*((".encoder.", ".decoder.") if ".encoder." in name else (".decoder.", ".encoder.")))
        sources = (
            known.get(prefix + each.removeprefix("model.")) for each in (name, twin) for prefix in ("model.", "")
        )
        source = next((source for source in sources if source is not None), None)
        if source is not None and source.shape == weight.shape and not name.startswith("classifier."):
            kept[name] = source
    new.load_state_dict(weights | kept)
    fresh = {weight.data_ptr(): weight.numel() for name, weight in weights.items() if name not in kept}
    fresh.pop(new.get_input_embeddings().weight.data_ptr(), None)  # a tied output layer
    logger.info(f"As a {head.title}, it has {sum(fresh.values()):,} new parameters, and keeps the rest.")
    return new
