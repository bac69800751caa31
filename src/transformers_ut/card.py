"""Writes the model cards of `train`, `reproduce` and `convert`."""

import shlex
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCardData
from transformers import PreTrainedModel

from .errors import count
from .integrations.model_card import code_span, credit, fence

CARD, CURVES, RESULT, TAG = "README.md", "learning-curves.png", "result.json", "universal-transformer"
PAPER = "[Universal Transformer](https://arxiv.org/abs/1807.03819)"
_PIPELINES = {
    "MaskedLM": "fill-mask",
    "SequenceClassification": "text-classification",
    "TokenClassification": "token-classification",
    "QuestionAnswering": "question-answering",
    "CausalLM": "text-generation",
}
_LABELS = {"bleu": "BLEU", "chrf": "chrF", "cer": "character error rate", "wer": "word error rate", "f1": "F1"}
_LABELS |= {"rmse": "root mean squared error", "mae": "mean absolute error"}


def trained_card(
    name: str,
    model: PreTrainedModel,
    head: Any,
    results: dict[str, Any],
    run: dict[str, Any],
    chosen: str = "checkpoint",
) -> str:
    """It quotes no row of the data, which may be private while the card is not."""
    local = (source := run["start_from"]) and Path(source).expanduser().exists()
    base = Path(source).resolve().name if local else source
    start = f"fine-tuned from {code_span(base)}" if base else "trained from scratch"
    summary = f"A {head.title}: a {PAPER} with {model.num_parameters():,} parameters, {start} on "
    summary += " ".join([f"{run['rows']} for {run['updates']:,} updates.", *credit(model.config)])
    sections = {
        "Results": [
            f"Measured on {count(results['rows'], head.row)} {run['origin']}. By default they also choose the "
            f"{chosen}, so test data may score lower, and text unlike them far lower.",
            *(f"{code_span(key)}: {code_span(text)}" for key, text in results.items() if key.endswith("_signature")),
            f"![Learning curves]({CURVES})" if run["curves"] else "",
        ],
        "Settings": [code_block("yaml", yaml.safe_dump(run["settings"], allow_unicode=True, sort_keys=False).strip())],
    }
    call, fields = head.call, vars(model.config)
    if fields.get("finetuning_task") == "pairs" and not fields.get("join_pairs"):
        call = call.replace('"your text"', '{"text": "your text", "text_pair": "its pair"}')
    usage, base = pipeline_usage(head.pipeline, name, call), None if local else source
    scores = {key: value for key, value in results.items() if isinstance(value, float)}
    return write_card(name, summary, usage, sections, pipeline=head.pipeline, scores=scores, base_model=base)


def task_card(task: Any, result: dict[str, Any], name: str, pictures: list[str]) -> str:
    """`name` is what the card's example loads the model by."""
    data, test = "-".join(dict.fromkeys([result["task"], result["part"]])), result["test"]
    machines = [f"{code_span(each['hardware'])} (threads: {each['threads']})" for each in (result, result["tested_on"])]
    sections = {
        "Results": [
            *(table(rows) for rows in test.values() if isinstance(rows, list) and len(rows) > 1),
            *(f"![A picture of the results]({picture})" for picture in pictures),
            f"These are scores on the test data. The checkpoint is from update {result['chosen_update']:,} of "
            f"{result['updates']:,}, chosen on validation data by {task.validated_by}.",
        ],
        "Training": [
            code_block("sh", result["command"]),
            f"It took {result['seconds']:,.0f} s on {machines[0]}, and was tested on {machines[1]}. "
            f"`{RESULT}` has all settings.",
        ],
    }
    summary = f"A model of {result['parameters']:,} parameters, from an experiment on the {PAPER}. {task.summary}"
    metadata: dict[str, Any] = {"pipeline": task.head.pipeline, "scored_on": (data, "test"), "license": task.licence}
    return write_card(f"{data}-{result['model']}", summary, task.usage(name), sections, scores=test, **metadata)


def converted_card(
    name: str, model: PreTrainedModel, source: str, options: dict[str, Any], tokenizer: Any, licences: list[str]
) -> str:
    """It names the source and its licence, whose files are `licences`."""
    origin, head = model.config.converted_from, type(model).__name__.partition("TransformerFor")[2]
    auto, pipeline = f"AutoModelFor{head}" if head else "AutoModel", _PIPELINES.get(head)
    opened = {"model": auto} | ({} if tokenizer is None else {"tokenizer": "AutoTokenizer"})
    calls = [f"{part} = {kind}.from_pretrained({name!r}, trust_remote_code=True)" for part, kind in opened.items()]
    flags = "".join(f" --{option.replace('_', '-')} {value}" for option, value in options.items())
    summary = (
        f"{code_span(origin['name'])} as a {PAPER} with {model.num_parameters():,} parameters. {_shape(model.config)} "
        f"{_likeness(model.config, options)} After `import transformers_ut`, it opens without `trust_remote_code`."
    )
    usage = "\n".join([f"from transformers import {', '.join(opened.values())}", "", *calls])
    terms = [
        f"The weights are those of {code_span(origin['name'])}, whose credit, training data and limits apply. "
        + _licence(origin, licences)
        + " The two Python files are part of transformers-ut, under Apache-2.0. This command rebuilds the model:",
        code_block("sh", shlex.join(["transformers-ut", "convert", origin["name"], "--output", name]) + flags),
    ]
    metadata = {term: value for term, value in origin.items() if term != "name"}
    metadata |= {"base_model": None if Path(source).is_dir() else source, "pipeline_tag": pipeline}
    return write_card(name, summary, usage, {"Source and licence": terms}, pipeline=pipeline, **metadata)


def write_card(
    name: str,
    summary: str,
    usage: str,
    sections: dict[str, list[str]],
    *,
    pipeline: str | None,
    scores: dict[str, Any] | None = None,
    scored_on: tuple[str, str] = ("validation", "validation"),
    **metadata: Any,
) -> str:
    """The text of `README.md`.

    Args:
        summary, usage, sections: What the model is, Python that uses it, and the paragraphs under each heading.
        scores: Its numbers go into the metadata, and into a table that opens the section "Results".
        scored_on: The data set and its split.
    """
    numbers = {key: round(value, 4) for key, value in (scores or {}).items() if isinstance(value, int | float)}
    data, split = scored_on
    results = [EvalResult(pipeline or "", data, data, key, numbers[key], dataset_split=split) for key in numbers]
    tags = [TAG, pipeline] if pipeline else [TAG]
    metadata |= {"library_name": "transformers", "tags": tags, "model_name": name, "eval_results": results or None}
    paragraphs = [f"---\n{ModelCardData(**metadata).to_yaml()}\n---", f"# {code_span(name)}", summary]
    paragraphs.append(code_block("python", usage))
    for heading, text in sections.items():
        rows = [{"metric": _label(key), "value": value} for key, value in numbers.items() if heading == "Results"]
        paragraphs += [f"## {heading}", table(rows) if rows else "", *text]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def pipeline_usage(pipeline: str, name: str, arguments: str) -> str:
    call = f'pipeline("{pipeline}", model={name!r})({arguments})'
    return f"import transformers_ut\nfrom transformers import pipeline\n\n{call}"


def code_block(language: str, text: str) -> str:
    ticks = fence(text, 3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def table(rows: list[dict[str, Any]]) -> str:
    keys = [key for key in rows[0] if not key.endswith("_signature")]
    lines = [list(map(_label, keys)), ["---"] * len(keys), *([_cell(row[key]) for key in keys] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _label(key: str) -> str:
    return _LABELS.get(key, key.replace("_", " "))


def _cell(value: Any) -> str:
    return f"{value:,.3f}" if isinstance(value, float) else str(value)


def _shape(config: Any) -> str:
    steps = config.num_decoder_steps if config.is_decoder or config.is_encoder_decoder else config.num_encoder_steps
    most = "" if config.halting == "none" else "at most "
    ends = (("after", "first", config.num_prelude_layers), ("before", "last", config.num_coda_layers))
    parts = [f"A block of {count(config.layers_per_step, 'layer')} runs for {most}{count(steps, 'step')}"]
    if config.num_blocks > 1:
        parts = [f"Each of its {steps} steps has a layer of its own, and a token runs {most or 'all '}{steps}"]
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
