"""Gives every model in model_cards/ today's code, so that it opens with `trust_remote_code=True`.

Run this after changing the model's source or adding a card.
"""

import json
from pathlib import Path

from transformers_ut.integrations.remote_code import AUTO_MAP, shipped_code

CARDS = Path(__file__).parents[1] / "model_cards"


def refresh(cards: Path) -> None:
    for config in cards.glob("*/config.json"):
        settings = {**json.loads(config.read_text()), "auto_map": AUTO_MAP}
        config.write_text(json.dumps(dict(sorted(settings.items())), indent=2) + "\n")
        for name, code in shipped_code().items():
            config.with_name(name).unlink(missing_ok=True)
            config.with_name(name).write_bytes(code)


if __name__ == "__main__":
    refresh(CARDS)
