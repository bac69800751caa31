"""`--head symbols`, from a file to a board."""

import json

import pytest

from tests.plots.helpers import page_data

pytestmark = pytest.mark.slow

ROWS = "quizzes,solutions\n1000,1221\n0200,1221\n0010,2112\n0002,2112\n"


def test_from_a_file_of_puzzles_to_a_board(command, tmp_path):
    data, bad, model = tmp_path / "a.csv", tmp_path / "bad.csv", tmp_path / "model"
    data.write_text(ROWS)
    bad.write_text(ROWS + "100,122\n")
    train = ["train", "--head", "symbols", "--grid-shape", "2,2", "--output", model, "--train"]
    refusal = "bad.csv, line 6: '100' has 3 characters, but a grid of 2,2 has 4 cells"
    assert refusal in command(*train, bad).err
    small = ["--hidden-size", 32, "--max-steps", 60, "--learning-rate", 0.02, "--permute-symbols", "--reveal", 0.5]
    assert command(*train, data, "--validation", data, *small).status == 0

    assert command("generate", model, "1...", "0002").out == "1221\n2112\n"
    assert command("generate", model, "--input", data).out == "1221\n1221\n2112\n2112\n"
    assert refusal in command("generate", model, "--input", bad).err
    assert refusal in command("evaluate", model, "--data", bad).err
    sweep = json.loads(command("evaluate", model, "--data", data, "--sweep-steps", 1, 8, "--json").out)
    assert [each["steps"] for each in sweep] == [1, 8]
    assert sweep[1]["exact_match"] == 1
    assert command("plot", model, "1...", "--output", tmp_path / "board.html").status == 0
    board = page_data((tmp_path / "board.html").read_text())
    assert [cell["given"] for cell in board["cells"]] == [True, False, False, False]
