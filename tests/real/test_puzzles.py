"""Trained solvers on the command line: the Sudoku card, and a maze solver that is trained here."""

import json
import random
import runpy

import pytest
from transformers import pipeline

from tests.cli.conftest import command  # noqa: F401
from tests.export.conftest import needs_loops
from tests.processes import ROOT
from transformers_ut.export.run import open_head

pytestmark = pytest.mark.slow

CARD = ROOT / "model_cards/sudoku"
SUDOKU, MAZES = (runpy.run_path(str(ROOT / "examples" / name)) for name in ("sudoku.py", "mazes.py"))


@pytest.fixture(scope="module")
def puzzles():
    random.seed(0)
    return [SUDOKU["new_puzzle"](SUDOKU["peers_in"]((3, 3, 3, 3)), clues) for clues in range(30, 81, 5)]


def records(command, *words, **options):  # noqa: F811
    result = command("generate", *words, "--json", **options)
    return [json.loads(line) for line in result.out.splitlines()], result.err


def test_the_card_solves_easy_puzzles_and_names_the_one_with_two_fives(command, puzzles):  # noqa: F811
    spoilt = "55" + "." * 7 + puzzles[4][0][9:]
    found, said = records(command, CARD, spoilt, *(puzzle for puzzle, _ in puzzles))
    assert [(each["output"], each["halted"]) for each in found[1:]] == [(solution, True) for _, solution in puzzles]
    assert not found[0]["halted"] and found[0]["confidence"] < 0.9 < min(each["confidence"] for each in found[1:])
    assert "Input 1 never halted, so its answer is probably wrong." in said


def test_the_card_reads_a_board_as_people_type_it(command, puzzles):  # noqa: F811
    puzzle, solution = puzzles[0]
    lines = [" ".join(puzzle[at : at + 9]) for at in range(0, 81, 9)]
    forms = [puzzle.replace(".", mark) for mark in "_x-"] + [",".join(puzzle), "\n".join(lines)]
    assert command("generate", CARD, stdin="\n".join(forms).encode()).out.split() == [solution] * 5
    solve = pipeline("token-classification", model=str(CARD))
    assert ["".join(cell["entity"] for cell in cells) for cells in solve(forms)] == [solution] * 5
    with pytest.raises(ValueError, match="A puzzle has 80 cells"):
        solve(puzzle[:80])
    assert "has 72 cells" in command("generate", CARD, stdin="\n".join(lines[:8]).encode()).err


def test_more_tries_solve_more_and_leave_the_halted_rows_alone(command, tmp_path):  # noqa: F811
    random.seed(1)
    made = [SUDOKU["new_puzzle"](SUDOKU["peers_in"]((3, 3, 3, 3))) for _ in range(24)]
    (file := tmp_path / "a.csv").write_text("puzzle,solution\n" + "".join(f"{a},{b}\n" for a, b in made))
    options = CARD, "--input", file, "--num-encoder-steps", 12
    once, again, alone = (
        records(command, *options, "--tries", n, "--batch-size", size)[0] for n, size in ((1, 32), (6, 32), (6, 1))
    )
    assert sum(each["halted"] for each in once) < sum(each["halted"] for each in again)
    assert [(each["output"], each["mean_steps"]) for each in again] == [
        (each["output"], each["mean_steps"]) for each in alone
    ]
    for first, last, (_, solution) in zip(once, again, made, strict=True):
        assert (last["mean_steps"] == first["mean_steps"]) == first["halted"]
        assert last["output"] == solution if last["halted"] else last["mean_steps"] == 6 * 12
    scores = json.loads(command("evaluate", CARD, "--data", file, *options[3:], "--tries", 6, "--json").out)
    assert (scores["halted"], scores["right_if_halted"]) == (sum(each["halted"] for each in again) / 24, 1)


@needs_loops
def test_a_solver_of_small_mazes_solves_large_ones(command, tmp_path):  # noqa: F811
    for size, number in ((7, 1000), (21, 5)):
        MAZES["write_mazes"](tmp_path / f"{size}.csv", size, number)
    model, large = tmp_path / "model", ("--grid-shape", "21,21")
    recipe = "--position-embedding neighbours --input-injection answer --max-steps 700 --eval-steps 700 --carry-pool 64"
    recipe += " --per-device-train-batch-size 16 --learning-rate 6e-3 --head symbols --grid-shape 7,7"
    assert command("train", "--train", tmp_path / "7.csv", "--output", model, *recipe.split()).status == 0
    assert "a grid of 7,7 has 49 cells" in command("evaluate", model, "--data", tmp_path / "21.csv").err
    scores = json.loads(command("evaluate", model, "--data", tmp_path / "21.csv", *large, "--json").out)
    assert scores["exact_match"] >= 0.8 and scores["halted"] >= 0.8 and scores["mean_steps"] > 48

    maze, solution = MAZES["new_maze"](9, random.Random(0))
    other, typed = ("--grid-shape", "9,9", "--num-encoder-steps", 64), [maze[at : at + 9] for at in range(0, 81, 9)]
    (answer,) = command("generate", model, *other, stdin="\n".join(typed).encode()).out.splitlines()
    assert answer.replace("o", " ") == maze and "o" in answer
    assert command("plot", model, maze, *other, "--solution", solution, "--output", tmp_path / "a.png").status == 0
    assert command("export", model, *other, "--output", tmp_path / "graph").status == 0
    assert list(open_head(tmp_path / "graph").outputs([maze], 1)) == [answer]
