"""A converted model's card, which names its source and that model's licence."""

import logging
import shlex
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load
from transformers import PreTrainedModel

from ..card import CARD, PAPER, code_block, write_card
from ..errors import count, gist
from ..integrations.model_card import code_span
from .source import find_file

_TERMS = ("license", "license_name", "license_link")
_LICENCE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md")
_PIPELINES = {
    "MaskedLM": "fill-mask",
    "SequenceClassification": "text-classification",
    "TokenClassification": "token-classification",
    "QuestionAnswering": "question-answering",
    "CausalLM": "text-generation",
}

logger = logging.getLogger(__name__)


def origin_of(source: str) -> dict[str, Any]:
    """The source's name, without the path of a folder, and the terms that its card states."""
    metadata: dict[str, Any] = {}
    try:
        if path := find_file(source, CARD):
            metadata = metadata_load(path) or {}
    except Exception as error:  # the Hub client and the YAML parser share no base class
        logger.warning(f"The card of {source} cannot be read: {gist(error)}.")
    terms = {name: metadata[name] for name in _TERMS if isinstance(metadata.get(name), str | list)}
    return {"name": Path(source).resolve().name if Path(source).is_dir() else source, **terms}


def card_files(
    source: str, origin: dict[str, Any], name: str, model: PreTrainedModel, options: dict[str, Any], tokenizer: Any
) -> dict[str, bytes]:
    """The card, and the source's licence files, which a copy of its weights must carry."""
    files = {file: Path(path).read_bytes() for file in _LICENCE_FILES if (path := find_file(source, file))}
    head = type(model).__name__.partition("TransformerFor")[2]
    auto = f"AutoModelFor{head}" if head else "AutoModel"
    opened = {"model": auto} | ({} if tokenizer is None else {"tokenizer": "AutoTokenizer"})
    calls = [f"{part} = {kind}.from_pretrained({name!r}, trust_remote_code=True)" for part, kind in opened.items()]
    flags = "".join(f" --{option.replace('_', '-')} {value}" for option, value in options.items())
    summary = (
        f"{code_span(origin['name'])} as a {PAPER} with {model.num_parameters():,} parameters. {_shape(model.config)} "
        f"{_likeness(model.config, options)} After `import transformers_ut`, it opens without `trust_remote_code`."
    )
    usage = "\n".join([f"from transformers import {', '.join(opened.values())}", "", *calls])
    credit = [
        f"The weights are those of {code_span(origin['name'])}, whose credit, training data and limits apply. "
        + _licence(origin, list(files))
        + " The two Python files are part of transformers-ut, under Apache-2.0. This command rebuilds the model:",
        code_block("sh", shlex.join(["transformers-ut", "convert", origin["name"], "--output", name]) + flags),
    ]
    metadata = {term: origin[term] for term in _TERMS if term in origin}
    metadata |= {"base_model": None if Path(source).is_dir() else source, "pipeline_tag": _PIPELINES.get(head)}
    card = write_card(name, summary, usage, {"Source and licence": credit}, pipeline=_PIPELINES.get(head), **metadata)
    return files | {CARD: card.encode()}


def _shape(config: Any) -> str:
    steps = config.num_decoder_steps if config.is_decoder or config.is_encoder_decoder else config.num_encoder_steps
    most = "" if config.halting == "none" else "at most "
    ends = (("after", "first", config.num_prelude_layers), ("before", "last", config.num_coda_layers))
    parts = [f"A block of {count(config.layers_per_step, 'layer')} runs for {most}{count(steps, 'step')}"]
    parts += [f"{when} the source's {which} {count(number, 'layer')}" for when, which, number in ends if number]
    return ", ".join(parts) + "."


def _likeness(config: Any, options: dict[str, Any]) -> str:
    steps = max(config.num_decoder_steps, config.num_encoder_steps * config.is_encoder_decoder)
    if "layers_per_step" in options and steps > 1:
        return "It is folded from more layers than it holds, and needs fine-tuning before use."
    if options.get("halting", "none") != "none":
        return "It needs fine-tuning before it halts well."
    return "It computes what the source does."


def _licence(origin: dict[str, Any], files: list[str]) -> str:
    see = f" See {', '.join(f'[{file}]({file})' for file in files)}." if files else ""
    if (licence := origin.get("license_name") or origin.get("license")) is None:
        return f"No card of the source named a licence.{see}"
    names = licence if isinstance(licence, list) else [licence]
    return f"They stay under its licence, {', '.join(code_span(str(each)) for each in names)}.{see}"
