"""What the card of a trained model says. It quotes no row of the data, which may be private while the card is not."""

from pathlib import Path
from typing import Any

import yaml
from transformers import PreTrainedModel

from ..card import CURVES, PAPER, code_block, pipeline_usage, write_card
from ..errors import count
from ..inference.heads import head_of
from ..integrations.model_card import code_span, credit


def model_card(
    name: str,
    model: PreTrainedModel,
    results: dict[str, Any],
    *,
    rows: int,
    steps: int,
    origin: str,
    start_from: str | None,
    settings: dict[str, Any],
    curves: bool,
) -> str:
    head, local = head_of(model), start_from and Path(start_from).expanduser().exists()
    base = Path(start_from).resolve().name if start_from and local else start_from
    start = f"fine-tuned from {code_span(base)}" if base else "trained from scratch"
    summary = f"A {head.title}: a {PAPER} with {model.num_parameters():,} parameters, {start} on "
    summary += " ".join([f"{count(rows, head.row)} for {steps:,} updates.", *credit(model.config)])
    sections = {
        "Results": [
            f"Measured on {count(results['rows'], head.row)} {origin}. By default they also choose the "
            "checkpoint, so test data may score lower, and text unlike them far lower.",
            *(f"{code_span(key)}: {code_span(text)}" for key, text in results.items() if key.endswith("_signature")),
            f"![Learning curves]({CURVES})" if curves else "",
        ],
        "Settings": [code_block("yaml", yaml.safe_dump(settings, allow_unicode=True, sort_keys=False).strip())],
    }
    usage = pipeline_usage(head.pipeline, name, head.call)
    scores = {key: value for key, value in results.items() if isinstance(value, float)}
    return write_card(
        name, summary, usage, sections, pipeline=head.pipeline, scores=scores, base_model=None if local else start_from
    )
