"""Puts another head on a trained model, keeping every weight that has a place under it."""

import logging
from typing import Any

from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .. import UniversalTransformerConfig
from .heads import Head

_OF_A_HEAD = ("architectures", "id2label", "label2id", "problem_type")

logger = logging.getLogger(__name__)


def with_head(
    head: type[Head], data: list[Dataset], old: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, given: Any
) -> PreTrainedModel:
    """The model itself, if it has this head and these labels. A stack that it lacks starts as a copy of its other."""
    fields = head.configure(data, old.config if type(old) is head.kind else None)
    if type(old) is head.kind and fields.get("id2label", old.config.id2label) == old.config.id2label:
        old.config.update(fields)
        return old

    config = {name: value for name, value in old.config.to_dict().items() if name not in _OF_A_HEAD}
    if not old.config.is_encoder_decoder:
        depth = config["num_decoder_steps" if old.config.is_decoder else "num_encoder_steps"]
        config |= {"num_encoder_steps": depth, "num_decoder_steps": depth, **given}
        config |= {"eos_token_id": tokenizer.eos_token_id, "decoder_start_token_id": tokenizer.pad_token_id}
        config["pad_token_id"] = tokenizer.pad_token_id
    if old.config.is_decoder and tokenizer("").input_ids == [tokenizer.bos_token_id]:  # made to leave a prompt open
        tokenizer.add_bos_token, tokenizer.add_eos_token = tokenizer.bos_token != tokenizer.eos_token, True
    if config.get("embedding_size") not in (
        None,
        config["hidden_size"],
    ):  # as in ALBERT: too narrow for an output layer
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
