"""Chat records: the assistant's last turn is the target, and all that comes before it is the source."""

from typing import Any

from .layouts import JOINER

_KEYS = [("role", "content"), ("from", "value")]
_ASSISTANT = {"assistant", "gpt", "model", "bot"}
_ONE_SIDE = {"prompt", "completion"}  # fields that already hold one side of a conversation


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and any(role in value and text in value for role, text in _KEYS)


def chat_fields(name: str, turns: list[Any]) -> dict[str, str]:
    """A conversation as the texts `name.user` and `name.assistant`."""
    said = [_said(turn) for turn in turns if is_turn(turn)]
    if name in _ONE_SIDE:
        return {name: JOINER.join(text for _, text in said if text)}
    answer = said.pop()[1] if said and said[-1][0] in _ASSISTANT else ""
    return {f"{name}.user": JOINER.join(text for _, text in said if text), f"{name}.assistant": answer}


def _said(turn: dict[str, Any]) -> tuple[str, str]:
    role, content = next((turn[role], turn[text]) for role, text in _KEYS if role in turn and text in turn)
    parts = content if isinstance(content, list) else [content]
    # A part that is not text, such as a picture, leaves its type in its place.
    texts = [part.get("text") or f"[{part.get('type')}]" if isinstance(part, dict) else part for part in parts]
    return str(role).casefold(), " ".join(str(text).strip() for text in texts if text)
