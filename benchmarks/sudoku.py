"""What a Sudoku solver does with each number of clues, and with a clue that is wrong."""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from matplotlib.figure import Figure

from transformers_ut.data import read_symbols
from transformers_ut.plots.style import BLUE, ORANGE, styled
from transformers_ut.training import evaluate, load_model

Results = dict[int, dict[str, Any]]  # by the number of clues


def with_clues(rows: Dataset, clues: int, number: int, spoilt: bool = False) -> Dataset:
    """Some of the puzzles, with cells given away. A `spoilt` one has one wrong clue among those, and so no solution."""
    draw, puzzles = random.Random(clues), []
    rows = rows.select(draw.sample(range(len(rows)), min(number, len(rows))))
    for puzzle, solution in zip(rows["source"], rows["solution"], strict=True):
        empty = [at for at, cell in enumerate(puzzle) if cell in ".0"]
        given = {at: solution[at] for at in draw.sample(empty, max(clues - len(puzzle) + len(empty), spoilt))}
        if spoilt:
            wrong = next(iter(given))
            given[wrong] = draw.choice(sorted(set(solution) - {solution[wrong]}))
        puzzles.append("".join(given.get(at, cell) for at, cell in enumerate(puzzle)))
    return Dataset.from_dict({"source": puzzles, "solution": rows["solution"][:]})


def draw(results: Results, file: Path) -> None:
    with styled():
        figure = Figure((6.4, 3.6), layout="constrained")
        solved, steps = figure.subplots(2, sharex=True)
        solved.plot(list(results), [each["exact_match"] for each in results.values()], color=BLUE)
        steps.plot(list(results), [each["mean_steps"] for each in results.values()], color=ORANGE)
        solved.set(ylabel="share solved", ylim=(min(solved.get_ylim()[0], 0.95), 1.003))
        steps.set(xlabel="clues", ylabel="mean steps", ylim=(0, None))
        figure.savefig(file, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sudoku", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", help="a file of puzzles with 17 clues, and their solutions")
    parser.add_argument("--puzzles", type=int, default=250, help="for each number of clues")
    parser.add_argument("--clues", type=int, nargs="*", default=range(17, 81))
    parser.add_argument(
        "--spoilt", type=int, nargs="*", default=(18, 25, 35, 45, 55, 65, 75, 81), help="clues, of which one is wrong"
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="for a model with a part of one's own")
    parser.add_argument("--plot", type=Path, help="a picture of the share that is solved, against the clues")
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows, solver = (
        read_symbols(args.data)[0],
        load_model(args.model, device="cpu", trust_remote_code=args.trust_remote_code),
    )

    results: Results = {}
    print("| clues | solved | halted | right if halted | mean steps |\n|--:|--:|--:|--:|--:|")
    for clues in args.clues:
        each = results[clues] = evaluate(*solver, with_clues(rows, clues, args.puzzles))
        shares = (f"{each[name] or 0:.3f}" for name in ("exact_match", "halted", "right_if_halted"))
        print("|", " | ".join([str(clues), *shares, f"{each['mean_steps']:.1f}"]), "|", flush=True)
    if args.plot:
        draw(results, args.plot)
    print("\n| clues, of which one is wrong | puzzles | halted |\n|--:|--:|--:|")
    for clues in args.spoilt:
        each = evaluate(*solver, with_clues(rows, clues, args.puzzles, spoilt=True))
        print(f"| {clues} | {each['rows']} | {round(each['halted'] * each['rows'])} |", flush=True)


if __name__ == "__main__":
    main()
