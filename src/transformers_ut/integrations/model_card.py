"""Names a converted model's source and licence on its card, which a push would otherwise leave blank."""

import re
from pathlib import Path
from typing import Any


def fence(text: str, least: int) -> str:
    """More backticks than the text has in a row, so that nothing in it becomes Markdown or HTML."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def code_span(text: str) -> str:
    ticks, text = fence(text, 1), " ".join(text.split())
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def credit(config: Any) -> list[str]:
    """For weights that were converted. What any later training data demands is unknown, so no licence is claimed."""
    if not (source := getattr(config, "converted_from", None)):
        return []
    licence = source.get("license_name") or source.get("license") or []
    names = ", ".join(code_span(str(name)) for name in (licence if isinstance(licence, list) else [licence]))
    return [f"Its weights come from {code_span(source['name'])}" + (f", whose licence is {names}." if names else ".")]


def add_credit(card: Path, config: Any) -> None:
    """Unless the card names the source already."""
    if (lines := credit(config)) and card.is_file():
        text = card.read_text(encoding="utf-8")
        if code_span(config.converted_from["name"]) not in text:
            card.write_text(f"{text}\n\n## Source and licence\n\n{lines[0]}\n", encoding="utf-8")
