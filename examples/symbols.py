"""Writes two files for `--head symbols`: latin.csv has Latin squares of 6 by 6, and brackets.csv has strings of 4 to 40
brackets, each labelled with how deep it lies."""

import itertools
import random
from pathlib import Path

from sudoku import new_puzzle, peers_in


def brackets(length: int) -> tuple[str, str]:
    text, depths, depth = "", "", 0
    for left in range(length, 0, -1):
        opens = depth == 0 or (depth < min(left, 9) and random.random() < 0.5)
        text, depths = text + ")("[opens], depths + str(depth + opens)
        depth += 1 if opens else -1
    return text, depths


random.seed(0)
peers = peers_in((6, 6))
files = {
    "latin.csv": [new_puzzle(peers) for _ in range(4000)],
    "brackets.csv": list(dict.fromkeys(brackets(2 * random.randint(2, 20)) for _ in range(6000))),
}
for name, rows in files.items():
    Path(name).write_text("".join(f"{a},{b}\n" for a, b in itertools.chain([("input", "output")], rows)))
