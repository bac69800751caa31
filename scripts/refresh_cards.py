"""Gives every model in model_cards/ today's code, so that it opens with `trust_remote_code=True`.

The cards link to one copy in model_cards/_code. Run this after changing the model's source or adding a card.
"""

import json
from pathlib import Path

from transformers_ut.model.shipping import AUTO_MAP, shipped_code

CARDS = Path(__file__).parents[1] / "model_cards"
SHARED = "_code"


def refresh(cards: Path) -> None:
    (cards / SHARED).mkdir(exist_ok=True)
    for name, code in shipped_code().items():
        (cards / SHARED / name).write_bytes(code)
    for config in cards.glob("*/config.json"):
        settings = {**json.loads(config.read_text()), "auto_map": AUTO_MAP}
        config.write_text(json.dumps(dict(sorted(settings.items())), indent=2) + "\n")
        for name in shipped_code():
            config.with_name(name).unlink(missing_ok=True)
            config.with_name(name).symlink_to(Path("..", SHARED, name))


if __name__ == "__main__":
    refresh(CARDS)
