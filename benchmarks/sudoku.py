"""How a Sudoku solver's steps follow the clues, and what halting saves. Times are those of the CPU, on one thread."""

import argparse
import random
import time
from typing import Any

import torch
from datasets import Dataset

from transformers_ut.data import read_symbols
from transformers_ut.training import evaluate, load_model

MORE_CLUES = (17, 8, 0)


def easier(rows: Dataset, more: int) -> Dataset:
    """The same puzzles, each with `more` cells given away."""
    draw, puzzles = random.Random(0), []
    for puzzle, solution in zip(rows["source"], rows["solution"], strict=True):
        given = draw.sample([at for at, cell in enumerate(puzzle) if cell in ".0"], more)
        puzzles.append("".join(solution[at] if at in given else cell for at, cell in enumerate(puzzle)))
    return Dataset.from_dict({"source": puzzles, "solution": rows["solution"][:]})


def line(name: str, loaded: Any, rows: Dataset) -> str:
    start = time.process_time()
    scores = evaluate(*loaded, rows)
    return f"| {name} | {scores['exact_match']:.3f} | {scores['mean_steps']:.1f} | {time.process_time() - start:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sudoku", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", help="a file of puzzles and their solutions")
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows, halting = read_symbols(args.data)[0], load_model(args.model, device="cpu")
    print("| puzzles | solved | mean steps | seconds |\n|---|--:|--:|--:|")
    for more in MORE_CLUES:
        print(line(f"{more} more clues", halting, easier(rows, more)), flush=True)
    print(line("0 more clues, without halting", load_model(args.model, device="cpu", halting="none"), rows))


if __name__ == "__main__":
    main()
