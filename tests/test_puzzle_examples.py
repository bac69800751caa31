"""The examples that make puzzles, and the one that solves a typed one."""

import io
import random
import runpy

import pytest

from tests.processes import ROOT
from tests.test_scripts import run  # noqa: F401

EXAMPLE = ROOT / "examples/sudoku.py"


def test_a_made_puzzle_has_just_one_solution():
    example = runpy.run_path(str(EXAMPLE))
    peers = example["peers_in"]((2, 2, 2, 2))
    assert peers[5] == [0, 1, 4, 6, 7, 9, 13]
    boards = [""]
    for at in range(16):
        boards = [b + d for b in boards for d in "1234" if all(b[peer] != d for peer in peers[at] if peer < at)]
    assert len(boards) == 288
    random.seed(0)
    for puzzle, solution in (example["new_puzzle"](peers) for _ in range(20)):
        assert puzzle.count(".") >= 10
        assert [b for b in boards if all(c in (".", d) for c, d in zip(puzzle, b, strict=True))] == [solution]


@pytest.mark.parametrize("size", [3, 9, 15])
def test_a_made_maze_is_a_tree_and_its_path_joins_the_ends(size):
    new_maze, draw = runpy.run_path(str(ROOT / "examples/mazes.py"))["new_maze"], random.Random(0)

    def degrees(board, symbols):
        cells = {divmod(at, size) for at, symbol in enumerate(board) if symbol in symbols}
        around = {(r, c): cells & {(r - 1, c), (r + 1, c), (r, c - 1), (r, c + 1)} for r, c in cells}
        reached = {min(cells)}
        for _ in cells:
            reached |= {other for cell in reached for other in around[cell]}
        assert reached == cells
        return [(board[r * size + c], len(others)) for (r, c), others in around.items()]

    for maze, solution in (new_maze(size, draw) for _ in range(10)):
        assert solution.replace("o", " ") == maze and len(maze) == size * size
        tree = degrees(maze, " SG")
        assert sum(degree for _, degree in tree) == 2 * (len(tree) - 1)
        assert set(degrees(solution, "oSG")) == {("S", 1), ("G", 1), ("o", 2)}


@pytest.mark.slow
def test_the_example_reads_a_typed_board_and_admits_a_wrong_answer(run, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("sys.stdin", io.StringIO("1 2 3 | . . . | 0 0 0\n------\n" * 9))
    *_, last_row, verdict = run(EXAMPLE, "--output", tmp_path, "--puzzles", 3, "--updates", 1).splitlines()
    assert len(last_row.split()) == 9
    assert verdict.startswith("Not solved")
