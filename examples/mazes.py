"""Makes mazes, trains a solver on those of 9 by 9 in a few minutes, and tries it on far larger ones."""

import argparse
import csv
import random
from pathlib import Path

Cell = tuple[int, int]


def new_maze(size: int, draw: random.Random) -> tuple[str, str]:
    """A maze of size by size cells, dug depth first as by Bansal et al. 2022, and the same with its only path."""
    rooms = [(row, column) for row in range(0, size, 2) for column in range(0, size, 2)]
    trail = [draw.choice(rooms)]
    came_from: dict[Cell, Cell | None] = {trail[0]: None}
    while trail:
        row, column = trail[-1]
        around = [(row - 2, column), (row + 2, column), (row, column - 2), (row, column + 2)]
        if free := [room for room in around if room not in came_from and min(room) >= 0 and max(room) < size]:
            room = draw.choice(free)
            door = (row + room[0]) // 2, (column + room[1]) // 2
            came_from |= {door: trail[-1], room: door}
            trail.append(room)
        else:
            trail.pop()

    def way_back(cell: Cell | None) -> list[Cell]:
        way = []
        while cell:
            way.append(cell)
            cell = came_from[cell]
        return way

    start, goal = draw.sample(rooms, 2)
    one, other = way_back(start), set(way_back(goal))
    path = {*one} ^ other | {next(cell for cell in one if cell in other)}
    maze, ends = dict.fromkeys(came_from, " "), {start: "S", goal: "G"}
    boards = maze | ends, maze | dict.fromkeys(path, "o") | ends
    return tuple("".join(board.get(divmod(at, size), "#") for at in range(size * size)) for board in boards)


def write_mazes(file: Path, size: int, number: int) -> None:
    draw = random.Random(file.name)  # Each file gets other mazes, and the same ones at every run.
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([("puzzle", "solution"), *(new_maze(size, draw) for _ in range(number))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/mazes"), help="for the mazes, model and picture")
    parser.add_argument("--mazes", type=int, default=100, help="of each size, to test on")
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--sizes", type=int, nargs="+", default=[9, 15, 31], help="odd numbers")
    args = parser.parse_args()

    from transformers_ut.data import read_symbols
    from transformers_ut.plots import plot_thinking
    from transformers_ut.training import evaluate, load_model, train

    args.output.mkdir(parents=True, exist_ok=True)
    write_mazes(file := args.output / "train-9.csv", 9, 50 * args.mazes)
    if not ((folder := args.output / "model") / "config.json").exists():
        # Each cell sees its neighbours, and only the answer passes from step to step.
        settings = {"position_embedding": "neighbours", "input_injection": "answer", "max_steps": args.updates}
        train(
            read_symbols(file)[0], folder, grid_shape=[9, 9], eval_steps=args.updates, logging_strategy="no", **settings
        )

    for size in args.sizes:
        write_mazes(file := args.output / f"test-{size}.csv", size, args.mazes)
        rows, solver = read_symbols(file)[0], load_model(folder, grid_shape=[size, size])
        scores = evaluate(*solver, rows)
        print(f"{size} by {size}: it solves {scores['exact_match']:.0%}, in {scores['mean_steps']:.0f} steps.")
    shown = max(rows.to_list()[:10], key=lambda row: row["solution"].count("o"))
    plot_thinking(*solver, shown["source"], solution=shown["solution"]).save(args.output / "maze.png")
    print(f"{args.output / 'maze.png'} shows it at work.")


if __name__ == "__main__":
    main()
