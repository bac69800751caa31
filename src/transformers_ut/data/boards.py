"""Rows of symbols as people write them: with spaces for cells, a board over several lines, or a puzzle unsolved."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice

from ..errors import DataError
from .layouts import SYMBOLS
from .request import Request, Rows
from .symbols import RULE, SAMPLE_ROWS, SEPARATORS, filled_in

_WITHOUT_SEPARATORS = str.maketrans("", "", SEPARATORS)
_Block = list[tuple[str, Sequence[str]]]


def symbol_rows(rows: Rows, request: Request, origin: str) -> Rows:
    """Each stage judges the file by its first rows, and treats all alike."""
    return _solved(_joined(_closed_up(_trimmed(rows), request), request, origin), request)


def rows_and_columns(grid_shape: Sequence[int]) -> tuple[int, int]:
    """Of the board as it is written: the later half of the grid's axes run across."""
    across = math.prod(grid_shape[-max(len(grid_shape) // 2, 1) :])
    return math.prod(grid_shape) // across, across


def typed_boards(lines: Iterable[str], cells_in: Callable[[str], int], grid_shape: Sequence[int]) -> Iterator[str]:
    """Joins the lines that are each one row of a board. A board that is broken off stays short, and so is refused."""
    (height, width), has_boards = rows_and_columns(grid_shape), False
    board: list[str] = []
    for line in lines:
        if (cells := cells_in(line)) == width:
            board, has_boards = [*board, line], height > 1
        if board and (len(board) == height or cells not in (0, width)):
            yield "".join(board)
            board = []
        if cells != width and (cells or not (has_boards or line)):
            yield line
    if board:
        yield "".join(board)


def _trimmed(rows: Rows) -> Rows:
    """Spaces at a row's ends are cells if spaces stand inside rows too, or if they make all rows equally long."""
    rows = ((place, [cell.strip("\r\n") for cell in cells]) for place, cells in rows)
    sample = list(islice(rows, SAMPLE_ROWS))
    texts = [cell for _, cells in sample for cell in cells if cell]
    pads = len(set(map(len, texts))) == 1 < len({len(text.strip()) for text in texts})
    are_cells = pads or any(" " in text.strip() for text in texts)
    for place, cells in chain(sample, rows):
        if not are_cells:
            cells = [cell.strip() for cell in cells]
        elif len(cells[-1]) == len(cells[0]) + 1:  # as after a comma
            cells = [cells[0], cells[-1].removeprefix(" ")]
        yield place, cells


def _closed_up(rows: Rows, request: Request) -> Rows:
    """Spaces, commas and bars stand between cells if a row fits the grid, or its width, only without them."""
    sample, fitting = list(islice(rows, SAMPLE_ROWS)), _fitting(request)
    are_cells = any(len(text) in fitting and set(text) & set(SEPARATORS) for _, cells in sample for text in cells)

    def closed_up(text: str) -> str:
        bare = re.sub(RULE, "", text, flags=re.MULTILINE).translate(_WITHOUT_SEPARATORS)
        return bare if len(text) not in fitting and len(bare) in (0, *fitting) else text

    for place, cells in chain(sample, rows):
        yield place, list(map(closed_up, cells)) if fitting and not are_cells else cells


def _fitting(request: Request) -> tuple[int, ...]:
    """The lengths of a board and of one of its lines."""
    return (math.prod(request.grid_shape), rows_and_columns(request.grid_shape)[1]) if request.grid_shape else ()


def cells_in_columns(sample: list[list[str]], request: Request) -> int | None:
    """If a table has a column for each cell, how many make a puzzle or one of its lines. Its solution may follow."""
    if request.layout is not SYMBOLS or any(request.columns.values()) or len(set(map(len, sample))) > 1:
        return None
    if any(len(cell.strip()) != 1 for cells in sample[1:] or sample for cell in cells):
        return None
    sides = (2,) if request.wants_pairs else (1, 2)
    return next((size for size in _fitting(request) for n in sides if n * size == len(sample[0]) > 2), None)


def _joined(rows: Rows, request: Request, origin: str) -> Rows:
    """Lines between blank ones are one board if they fill the grid or, without one, a square."""

    def blocks(rows: Rows) -> Iterator[_Block]:
        filled = enumerate(row for row in rows if any(row[1]))
        runs = groupby(filled, lambda item: int(item[1][0].split()[-1]) - item[0])  # places that follow each other
        block: _Block = []
        for _, run in runs:  # A gap may also part the bands of one board.
            block += [row for _, row in islice(run, SAMPLE_ROWS)]
            if sum(len(cells[0]) for _, cells in block) >= math.prod(request.grid_shape or ()):
                yield block
                block = []
        yield from filter(None, [block])

    def is_board(block: _Block) -> bool:
        height, (width, *others) = len(block), {len(cell) for _, cells in block for cell in cells}
        return height > 1 and not others and height * width == math.prod(request.grid_shape or (width, width))

    sample = list(islice(rows, SAMPLE_ROWS))
    first, rows = list(blocks(iter(sample))), chain(sample, rows)
    if 2 * sum(map(is_board, first)) <= len(first) or (len(first) == 1 and not request.grid_shape):
        heights = [len(block) for block in first[: -1 if len(sample) == SAMPLE_ROWS else None]]
        if len(heights) > 1 and not request.grid_shape and min(heights) == max(heights) > 1:
            raise DataError(
                f"{origin} has a blank line after every {heights[0]} lines, which may be one board. "
                "Set `grid_shape`, or remove the blank lines."
            )
        yield from rows
        return
    request.report._note("Took the lines up to each blank one as one board.")
    for block in blocks(rows):
        if not is_board(block):
            raise DataError(f"{origin}, {block[0][0]}: the lines up to the next blank one are no whole board.")
        yield block[0][0], ["".join(lines) for lines in zip(*(cells for _, cells in block), strict=True)]


def _solved(rows: Rows, request: Request) -> Rows:
    """Where nearly all solutions keep the clues and fill in every empty cell, one that has empty cells is none."""
    sample = list(islice(rows, SAMPLE_ROWS))
    pairs = [cells for _, cells in sample if len(cells) == 2 and len(cells[0]) == len(cells[1])]
    seen = Counter(symbol for _, solution in pairs for symbol in set(solution))
    changed = {a for pair in pairs for a, b in zip(*pair, strict=True) if a != b}
    rare = {symbol for symbol, number in seen.items() if number <= max(len(pairs) / 10, len(pairs) > 2)}
    empty = filled_in(pairs, changed, seen.keys() - rare)
    for place, row in chain(sample, rows):
        if not empty.isdisjoint(row[-1]):
            request.report._skip("not solved", place)
        else:
            yield place, row
