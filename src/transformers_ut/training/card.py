"""The model card: how to use a model, what it scored and how it was trained."""

from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCardData
from transformers import PreTrainedModel

from ..errors import count
from ..integrations.model_card import code_span, credit, fence
from .heads import head_of
from .ownership import CURVES, TAG

_LABELS = {
    "bleu": "BLEU",
    "chrf": "chrF",
    "cer": "character error rate",
    "wer": "word error rate",
    "f1": "F1, mean over labels",
    "entity_f1": "entity F1",
    "encoder_ponder_steps": "mean encoder steps",
    "decoder_ponder_steps": "mean decoder steps",
}


def model_card(
    name: str,
    model: PreTrainedModel,
    results: dict[str, Any],
    *,
    rows: int,
    steps: int,
    held_out: bool,
    start_from: str | None,
    settings: dict[str, Any],
    curves: bool,
) -> str:
    """The text of `README.md`. It quotes no row of the data, which may be private while the card is not."""
    origin = "held out from the training data" if held_out else "from a separate validation set"
    on_hub = start_from is not None and not Path(start_from).expanduser().exists()
    base = start_from if start_from is None or on_hub else Path(start_from).resolve().name
    head = head_of(model)
    scores = {key: value for key, value in results.items() if isinstance(value, float)}
    metadata = ModelCardData(
        model_name=name,
        library_name="transformers",
        tags=[TAG, head.pipeline],
        base_model=start_from if on_hub else None,
        eval_results=[EvalResult(head.pipeline, *["validation"] * 2, key, round(scores[key], 4)) for key in scores],
    )
    call = f'pipeline("{head.pipeline}", model={name!r})({head.call})'
    table = [
        f"| {_LABELS.get(key, key.replace('_', ' '))} | {value:.{2 if key in ('bleu', 'chrf') else 3}f} |"
        for key, value in scores.items()
    ]
    signatures = [
        f"{_LABELS[key]} {code_span(results[f'{key}_signature'])}" for key in ("bleu", "chrf") if key in scores
    ]
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {code_span(name)}",
        f"A {head.title}: a [Universal Transformer](https://arxiv.org/abs/1807.03819) with {model.num_parameters():,} "
        f"parameters, {f'fine-tuned from {code_span(base)}' if base else 'trained from scratch'} "
        f"on {count(rows, head.row)} for {steps:,} updates.",
        code_block("python", f"import transformers_ut\nfrom transformers import pipeline\n\n{call}"),
        *credit(model.config),
        "## Results",
        f"Measured on {count(results['rows'], head.row)} {origin}. Text unlike them may score far lower.",
        "\n".join(["| metric | value |", "|---|---|", *table]),
        *([f"sacreBLEU signatures: {', '.join(signatures)}."] if signatures else []),
        *([f"![Learning curves]({CURVES})"] if curves else []),
        "## Settings",
        code_block("yaml", yaml.safe_dump(settings, allow_unicode=True, sort_keys=False).strip()),
    ]
    return "\n\n".join(sections) + "\n"


def code_block(language: str, text: str) -> str:
    ticks = fence(text, 3)
    return f"{ticks}{language}\n{text}\n{ticks}"
