"""Files of equally long strings, and their tokens."""

import json

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from transformers_ut.data import DataError, read_inputs, read_symbols
from transformers_ut.data.boards import typed_boards
from transformers_ut.data.symbols import empty_cells, spell_cells, symbol_ids, symbol_tokenizer

ROWS = [("0102", "2112"), ("0020", "1221"), ("1000", "1221"), ("0001", "2111")]
LINES = "".join(f"{source},{solution}\n" for source, solution in ROWS)


def rows(*pairs):
    return Dataset.from_dict(dict(zip(("source", "solution"), zip(*pairs, strict=True), strict=True)))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("a.csv", header + LINES) for header in ("", "puzzle,solution\n", "quizzes,solutions\n", "Rätsel,Lösung\n")),
        ("a.csv", "x,y\n" + LINES),
        ("a.csv", "\ufeffSolution;Puzzle\r\n" + "".join(f"{b};{a}\r\n" for a, b in ROWS)),
        ("a.csv", "id,puzzle,solution,clues\n" + "".join(f"{n},{a},{b},2\n" for n, (a, b) in enumerate(ROWS))),
        ("a.csv", "source,question,answer,rating\n" + "".join(f"web,{a},{b},7\n" for a, b in ROWS)),
        ("a.csv", "puzzle, solution\n" + LINES.replace(",", ", ").replace("\n", " \n", 1)),
        ("a.csv", "".join(f'"{a}", "{b}"\n' for a, b in ROWS)),
        ("a.txt", LINES.replace(",", "\t")),
        ("a.jsonl", "".join(json.dumps({"board": a, "solved": b}) + "\n" for a, b in ROWS)),
    ],
)
def test_the_usual_files_give_the_same_rows(tmp_path, name, text):
    (path := tmp_path / name).write_bytes(text.encode())
    assert read_symbols(path, grid_shape=[2, 2])[0].to_list() == rows(*ROWS).to_list()


@pytest.mark.parametrize(
    ("row", "shape", "message"),
    [
        ("010,211", [2, 2], "line 6: '010' has 3 characters, but a grid of 2,2 has 4 cells"),
        ("0102,211", [2, 2], "line 6: the source has 4 characters and its solution 3"),
        ("102,2112", None, "line 6: the source has 3 characters and its solution 4"),
        ("0102,2112", ["2x2"], "`grid_shape` must be sizes"),
    ],
)
def test_a_row_that_does_not_fit_is_refused_with_its_line(tmp_path, row, shape, message):
    (path := tmp_path / "a.csv").write_text(f"puzzle,solution\n{LINES}{row}\n")
    with pytest.raises(DataError, match=message):
        read_symbols(path, grid_shape=shape)


@settings(max_examples=30, derandomize=True)
@given(st.lists(st.text(" #", min_size=4, max_size=4), max_size=4), st.sampled_from([",", "\t", ", "]))
def test_a_space_is_a_cell_at_the_ends_too(save, walls, mark):
    mazes = [(f"{each[:2]}S G{each[2:]}", f"{each[:2]}SoG{each[2:]}") for each in ("    ", *walls)]
    path = save("".join(f"{a}{mark}{b}\n" for a, b in [("puzzle", "solution"), *mazes]))
    assert read_symbols(path)[0].to_list() == rows(*mazes).to_list()
    lines = save("".join(f"{maze}\r\n" for maze, _ in mazes), "a.txt")
    assert read_inputs(lines, like="symbols")[0]["source"] == [maze for maze, _ in mazes]


def over_lines(boards, width):
    return "\n".join("".join(f"{b[at : at + width]}\n" for at in range(0, len(b), width)) for b in boards)


def test_boards_over_several_lines_are_read_whole(save):
    puzzles, solutions = zip(*ROWS, strict=True)
    files = save(over_lines(puzzles, 2), "a.txt"), save(over_lines(solutions, 2), "b.txt")
    beside = save("\n".join(f"{a[:2]}\t{b[:2]}\n{a[2:]}\t{b[2:]}\n" for a, b in ROWS), "a.tsv")
    assert read_symbols(*files)[0].to_list() == read_symbols(beside)[0].to_list() == rows(*ROWS).to_list()
    assert read_inputs(files[0], like="symbols")[0]["source"] == list(puzzles)
    assert read_inputs(save("01\n02\n", "a.txt"), like="symbols", grid_shape=[2, 2])[0]["source"] == ["0102"]
    with pytest.raises(DataError, match=r"line 13: .* no whole board"):
        read_inputs(save(over_lines([*puzzles, "01"], 2), "a.txt"), like="symbols")


@pytest.mark.parametrize("boards", [2, 3])
def test_a_board_that_is_not_square_needs_its_shape(save, boards):
    path = save(over_lines(["123456"] * boards, 3), "a.txt")
    with pytest.raises(DataError, match="after every 2 lines, which may be one board"):
        read_inputs(path, like="symbols")
    assert read_inputs(path, like="symbols", grid_shape=[2, 3])[0]["source"] == ["123456"] * boards
    assert len(read_inputs(path, like="symbols", grid_shape=[3])[0].filter(lambda row: row["source"])) == 2 * boards


@pytest.mark.parametrize("unsolved", ["0102", "2102", ".1.2"])
def test_an_unsolved_row_is_skipped(save, unsolved):
    found, report = read_symbols(save(f"puzzle,solution\n{LINES}0102,{unsolved}\n"))
    assert found.to_list() == rows(*ROWS).to_list()
    assert "Skipped 1 row: not solved (first at line 6)" in str(report)


def test_a_mark_that_many_solutions_keep_is_a_label(save):
    assert len(read_symbols(save(f"puzzle,solution\n{LINES}0102,2102\n0020,0221\n"))[0]) == 6


def test_inputs_alone_are_checked_too(tmp_path):
    (path := tmp_path / "a.txt").write_text("0102\n\n010\n")
    assert read_inputs(path, like="symbols")[0]["source"] == ["0102", "", "010"]
    with pytest.raises(DataError, match="line 3: '010' has 3"):
        read_inputs(path, like="symbols", grid_shape=[4])


@pytest.mark.parametrize(
    ("pairs", "empty"),
    [
        ([("1.", "12")], ".0"),
        ([("10", "12"), (".1", "21")], ".0"),
        ([("1_", "12")], "._0"),
        ([("0.", "01")], "."),  # 0 is a symbol of the solutions
        ([("0.1", "aba")], ""),  # 0 is a clue, as in Slitherlink
        ([("1.", "21")], ""),  # the clue is not kept
        ([("()", "11")], ""),
    ],
)
def test_only_what_solutions_fill_in_is_an_empty_cell(pairs, empty):
    assert empty_cells(rows(*pairs)) == set(empty)
    spell_cells(tokenizer := symbol_tokenizer(rows(*pairs)), rows(*pairs), fills_grid=True)
    characters = {*empty, *"".join(map("".join, pairs))}
    (ids,) = symbol_ids(tokenizer, ["".join(characters)])
    assert tokenizer.unk_token_id not in ids
    assert len(set(ids)) == len(characters - set(empty)) + bool(empty)


PUZZLE, SOLUTION = "1.3..4.22.4..3.1", "1234341221434321"
LINES_OF = {
    "plain": lambda cells: [cells],
    "spaces": lambda cells: [" ".join(cells)],
    "commas": lambda cells: [",".join(cells)],
    "both": lambda cells: [", ".join(cells)],
    "lines": lambda cells: [cells[at : at + 4] for at in (0, 4, 8, 12)],
    "lines with commas": lambda cells: [",".join(line) for line in LINES_OF["lines"](cells)],
    "bands": lambda cells: [*LINES_OF["lines"](cells)[:2], "", *LINES_OF["lines"](cells)[2:]],
    "boxes": lambda cells: [
        "{} {} | {} {}".format(*line) if line else "----+----" for line in LINES_OF["bands"](cells)
    ],
}


def solvers_tokenizer(*pairs, fills_grid=True):
    spell_cells(tokenizer := symbol_tokenizer(rows(*pairs)), rows(*pairs), fills_grid)
    return tokenizer


@pytest.mark.parametrize("form", LINES_OF)
def test_a_board_is_read_however_it_is_written(save, form):
    shape, tokenizer = [2, 2, 2, 2], solvers_tokenizer((PUZZLE, SOLUTION))
    puzzle, solution = ("\n".join(LINES_OF[form](cells)) + "\n" for cells in (PUZZLE, SOLUTION))
    gap = "\n" * (puzzle.count("\n") > 1)
    for name in ("a.txt", "a.csv")[: 1 + ("," in puzzle)]:
        found = read_inputs(save(gap.join([puzzle] * 3), name), like="symbols", grid_shape=shape)[0]
        assert found["source"] == [PUZZLE] * 3
    files = save(gap.join([puzzle] * 3), "a.txt"), save(gap.join([solution] * 3), "b.txt")
    assert read_symbols(*files, grid_shape=shape)[0].to_list() == rows(*[(PUZZLE, SOLUTION)] * 3).to_list()
    typed = typed_boards(gap.join([puzzle] * 3).splitlines(), lambda text: len(tokenizer.tokenize(text)), shape)
    assert [tokenizer.tokenize(board) for board in (puzzle, *typed)] == [list(PUZZLE)] * 4


@pytest.mark.parametrize("header", ["", ",".join(f"c{at}" for at in range(32)) + "\n"])
def test_a_table_may_have_a_column_for_each_cell(save, header):
    path = save(header + (",".join(PUZZLE + SOLUTION) + "\n") * 3)
    assert read_symbols(path, grid_shape=[4, 4])[0].to_list() == rows(*[(PUZZLE, SOLUTION)] * 3).to_list()
    assert read_inputs(path, like="symbols", grid_shape=[4, 4])[0]["source"] == [PUZZLE] * 3


def test_a_typed_board_that_is_broken_off_stays_short():
    lines = ["12", "1234", "", "34", "12", "56"]
    assert list(typed_boards(lines, len, [2, 2])) == ["12", "1234", "3412", "56"]
    assert list(typed_boards(["1234", "", "123"], len, [2, 2])) == ["1234", "", "123"]


def test_a_mark_is_an_empty_cell_or_a_separator_only_where_it_is_no_symbol():
    assert solvers_tokenizer((PUZZLE, SOLUTION)).tokenize("1-_xX0.") == list("1......")
    assert solvers_tokenizer(("x.-", "xo-")).tokenize("x-_ 0") == list("x-..")
    assert solvers_tokenizer(("S #G", "So#G"), ("SG  ", "SG  ")).tokenize(" #\n-, ") == [" ", "#", "<unk>", " "]
    assert solvers_tokenizer((PUZZLE, SOLUTION), fills_grid=False).tokenize("1 -") == ["1", "<unk>", "."]
