"""Writes the model cards of `train`, `reproduce` and `convert`, from what each knows of its model."""

from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from .integrations.model_card import code_span, fence

CARD, CURVES, TAG = "README.md", "learning-curves.png", "universal-transformer"
PAPER = "[Universal Transformer](https://arxiv.org/abs/1807.03819)"
_LABELS = {"bleu": "BLEU", "chrf": "chrF", "cer": "character error rate", "wer": "word error rate", "f1": "F1"}
_LABELS |= {"rmse": "root mean squared error", "mae": "mean absolute error"}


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
