"""A grid model's board, and its page in a real browser."""

import html
import json
import re
import subprocess

import pytest
import torch

from tests import tiny
from tests.plots.helpers import HOSTILE, page_data, saved, svg_texts, word_tokenizer
from tests.plots.test_page import CHROMIUM, FLAGS
from transformers_ut import UniversalTransformerForTokenClassification
from transformers_ut.plots import plot_thinking
from transformers_ut.plots.board import write_board_page
from transformers_ut.plots.maze import draw_maze
from transformers_ut.plots.trace import Board

VISITOR = """<pre></pre><script>
const seen = [];
for (let step = 0; step <= slider.max; step++) {
  slider.value = step;
  slider.dispatchEvent(new Event("input"));
  seen.push([...document.querySelectorAll("td")].map((cell) => [cell.textContent, !cell.classList.contains("guess")]));
}
document.querySelector("pre").textContent = JSON.stringify(seen);
</script>"""
NAMES = HOSTILE[:4]
TEXT = " ".join([*NAMES, ".", "."] * 2)


@pytest.fixture(scope="module")
def solver():
    settings = {"position_embedding": "grid", "halting": "none", "id2label": dict(enumerate(NAMES))}
    return tiny.model(UniversalTransformerForTokenClassification, **settings), word_tokenizer([*NAMES, "."])


def test_each_cell_has_its_answer_and_is_darker_the_later_it_settled(solver, tmp_path):
    model, tokenizer = solver
    ids = torch.tensor([tokenizer(TEXT).input_ids])
    guesses = torch.cat([model(ids, num_encoder_steps=cap).logits.argmax(-1) for cap in range(1, 6)])
    settled = [next(s for s in range(1, 6) if (cell[s - 1 :] == cell[-1]).all()) for cell in guesses.T]
    answer = [NAMES[label] for label in guesses[-1]]

    picture = plot_thinking(model, tokenizer, TEXT)
    assert [text for text in svg_texts(saved(picture, tmp_path / "a.svg")) if text in NAMES] == answer
    assert [cell["settled"] for cell in page_data(saved(picture, tmp_path / "a.html"))["cells"]] == settled
    light = [sum(cell.get_facecolor()[:3]) for cell in picture.figure.axes[0].patches]
    given = [before == after for before, after in zip(TEXT.split(), answer, strict=True)]
    assert [each == 3 for each in light] == given
    shades = sorted({(step, each) for step, each in zip(settled, light, strict=True) if each < 3})
    assert len(shades) > 2
    assert [each for _, each in shades] == sorted({each for _, each in shades}, reverse=True)


@pytest.mark.parametrize(
    ("shape", "size", "box"),
    [([3, 2, 2, 3], (6, 6), (2, 3)), ([4, 5], (4, 5), (4, 5)), ([2, 3, 4], (6, 4), (3, 4)), ([7], (1, 7), (1, 7))],
)
def test_the_layout_of_a_shape(shape, size, box):
    board = Board(shape, [], [], [], 1)
    assert (board.size, board.box) == (size, box)


def test_what_cannot_be_drawn_is_refused(solver, monkeypatch):
    monkeypatch.setattr("transformers_ut.plots.watching.MAX_GUESSES", 1000)
    with pytest.raises(ValueError, match="has 2 tokens, but the model's grid has 12 cells"):
        plot_thinking(*solver, ". .")
    with pytest.raises(ValueError, match="Lower `num_encoder_steps`"):
        plot_thinking(*solver, TEXT, num_encoder_steps=100_000)


def test_wrong_cells_are_marked(solver, tmp_path):
    answer = [text for text in svg_texts(saved(plot_thinking(*solver, TEXT), tmp_path / "a.svg")) if text in NAMES]
    for at in (2, 7):
        answer[at] = NAMES[NAMES.index(answer[at]) - 1]
    picture = plot_thinking(*solver, TEXT, solution=" ".join(answer))
    page = page_data(saved(picture, tmp_path / "a.html"))
    assert [at for at, cell in enumerate(page["cells"]) if cell["wrong"]] == [2, 7]
    assert "2 wrong cells" in page["summary"]
    assert sum(not patch.get_fill() for patch in picture.figure.axes[0].patches) == 2
    with pytest.raises(ValueError, match="The solution has 1 tokens, but the model's grid has 12"):
        plot_thinking(*solver, TEXT, solution=".")
    with pytest.raises(ValueError, match="`solution` applies only to the board"):
        plot_thinking(*solver, TEXT, solution=TEXT, kind="ponder")


def test_a_maze_shows_its_walls_and_its_path_at_several_steps():
    names, maze = list(" #GSo"), "S   # G   # "
    guesses = [[names.index(cell) for cell in guess] for guess in ("Sooo#oGo  # ", "Soo #oGo  # ")]
    board = Board([4, 3], names, [guesses[0]] * 7 + guesses[1:], list(maze), 8, True, [9])
    first, *_, last = panels = [image.get_array().reshape(12, 3).tolist() for image in draw_maze(board).axes[0].images]
    wall, path, free, end = last[4], last[1], last[3], last[0]
    assert len(panels) == 4 and len({*map(tuple, (wall, path, free, end))}) == 4
    assert last == [{"#": wall, "o": path, " ": free}.get(cell, end) for cell in "Soo #oGo  # "]
    assert first[3] == path
    assert board.summary == "never halted in 8 steps; 1 wrong cell"


@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")
def test_the_slider_fills_the_board_in(tmp_path):
    a, b = names = ["</script>", "<img/onerror=f()>"]
    board = Board([3], names, [[0, 1, 1], [0, 1, 0], [0, 1, 1]], [a, ".", "."], 9)
    (page := tmp_path / "board.html").write_text(write_board_page(board) + VISITOR)
    command = [CHROMIUM, *FLAGS.split(), f"--user-data-dir={tmp_path}", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert json.loads(html.unescape(re.search("<pre>(.*?)</pre>", shown)[1])) == [
        [[a, True], ["", False], ["", False]],
        [[a, True], [b, True], [b, False]],
        [[a, True], [b, True], [a, False]],
        [[a, True], [b, True], [b, True]],
    ]
