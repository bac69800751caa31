"""Fills `page.html` with a trace. The page's own script does the drawing."""

import base64
import json
from importlib.resources import files
from typing import Any

import numpy as np

from .trace import Attention, Thinking

_FULL = 2**16 - 1


def write_page(trace: Thinking) -> str:
    data = {
        "text": trace.text,
        "answer": trace.answer,
        "sides": [{**vars(side), "summary": side.summary} for side in trace.sides],
        "attentions": [_attention(attention) for attention in trace.require_attentions()],
    }
    return fill("page.html", data)


def fill(template: str, data: dict[str, Any]) -> str:
    # With no `<` left, no token can end the script element or open a comment in it.
    payload = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return files(__package__).joinpath(template).read_text(encoding="utf-8").replace("{{trace}}", payload)


def _attention(attention: Attention) -> dict[str, Any]:
    packed = np.rint(np.nan_to_num(attention.weights).clip(0, 1) * _FULL).astype("<u2")
    return {
        "title": attention.title,
        "summary": attention.summary,
        "queries": attention.queries.tokens,
        "steps": attention.queries.steps,
        "keys": attention.keys,
        "shape": attention.weights.shape,
        "weights": base64.b64encode(packed.tobytes()).decode(),
    }
