"""Makes Sudoku puzzles, trains a solver on them in about five minutes, and solves the puzzles that you type."""

import argparse
import itertools
import math
import random
import sys
from pathlib import Path

SHAPE = (3, 3, 3, 3)  # band, row in the band, stack, column in the stack
CLUES = (26, 36)  # about as many as in a newspaper


def peers_in(shape: tuple[int, ...]) -> list[list[int]]:
    """For each cell, those that must differ from it. With two axes there are no boxes, as in a Latin square."""
    cells = list(itertools.product(*map(range, shape)))
    units = [(0, 1), (2, 3), (0, 2)] if len(shape) == 4 else [(0,), (1,)]
    return [
        [at for at, b in enumerate(cells) if a != b and any(all(a[axis] == b[axis] for axis in unit) for unit in units)]
        for a in cells
    ]


def complete(board: list[int], peers: list[list[int]], banned: tuple[int, int] | None = None) -> list[int] | None:
    """A random solution by backtracking, if there is one. 0 is an empty cell, and `banned` is a cell and a digit."""
    digits = set(range(1, math.isqrt(len(board)) + 1))
    free = {at: digits - {board[peer] for peer in peers[at]} for at, digit in enumerate(board) if not digit}
    if banned:
        free[banned[0]].discard(banned[1])

    def search(free: dict[int, set[int]]) -> dict[int, int] | None:
        if not free:
            return {}
        at = min(free, key=lambda cell: len(free[cell]))
        for digit in random.sample(sorted(free[at]), len(free[at])):
            rest = free | {peer: free[peer] - {digit} for peer in peers[at] if peer in free}
            del rest[at]
            if (found := search(rest)) is not None:
                return found | {at: digit}
        return None

    found = search(free)
    return None if found is None else [digit or found[at] for at, digit in enumerate(board)]


def new_puzzle(peers: list[list[int]], clues: int = 0) -> tuple[str, str]:
    """A puzzle and its only solution. Clues are taken away until that many are left, or no more can go."""
    solution = complete([0] * len(peers), peers)
    puzzle = list(solution)
    for at in random.sample(range(len(peers)), len(peers)):
        puzzle[at] = 0
        if complete(puzzle, peers, banned=(at, solution[at])):
            puzzle[at] = solution[at]
        if len(puzzle) - puzzle.count(0) == clues:
            break
    return "".join(map(str, puzzle)).replace("0", "."), "".join(map(str, solution))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/sudoku-example"), help="a later run reuses its model")
    parser.add_argument("--puzzles", type=int, default=2000)
    parser.add_argument("--updates", type=int, default=1500)
    args = parser.parse_args()

    from datasets import Dataset

    from transformers_ut.training import generate, load_model, train

    peers = peers_in(SHAPE)
    if not (args.output / "config.json").exists():
        print(f"Making {args.puzzles} puzzles.", file=sys.stderr)
        random.seed(0)
        puzzles, solutions = zip(*(new_puzzle(peers, random.randint(*CLUES)) for _ in range(args.puzzles)), strict=True)
        rows, held = Dataset.from_dict({"source": puzzles, "solution": solutions}), math.ceil(args.puzzles / 10)
        # A Sudoku stays one when its digits are renamed, which makes many puzzles of each.
        settings = {"grid_shape": SHAPE, "permute_symbols": True, "hidden_size": 64, "max_steps": args.updates}
        results = train(rows.skip(held), args.output, validation=rows.take(held), logging_strategy="no", **settings)
        print(f"It solves {results['exact_match']:.0%} of {held} new puzzles.")

    model, tokenizer = load_model(args.output)
    print("Type a puzzle, on one line or several, with . or 0 for an empty cell. Ctrl-D ends.", file=sys.stderr)
    typed = ""
    for line in sys.stdin:
        typed += "".join(character for character in line if character in ".0123456789")
        if len(typed) < len(peers):
            continue
        if len(typed) > len(peers):
            print(f"That is {len(typed)} cells, not {len(peers)}. Type it again.", file=sys.stderr)
        else:
            (answer,) = generate(model, tokenizer, [typed])
            print("\n".join(" ".join(answer[at : at + 9]) for at in range(0, 81, 9)))
            keeps_clues = all(clue in (".", "0", digit) for clue, digit in zip(typed, answer, strict=True))
            keeps_rules = all(answer[at] != answer[peer] for at in range(len(peers)) for peer in peers[at])
            print("Solved." if keeps_clues and keeps_rules else "Not solved: this breaks a rule or changes a clue.")
        typed = ""
    if typed:
        sys.exit(f"The last puzzle has only {len(typed)} cells.")


if __name__ == "__main__":
    main()
