"""Rows of symbols as people write them: with spaces for cells, a board over several lines, or a puzzle unsolved."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice

from ..errors import DataError
from .request import Request, Rows
from .symbols import SAMPLE_ROWS, filled_in

_Block = list[tuple[str, Sequence[str]]]


def symbol_rows(rows: Rows, request: Request, origin: str) -> Rows:
    """Each stage judges the file by its first rows, and treats all alike."""
    return _solved(_joined(_trimmed(rows), request, origin), request)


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


def _joined(rows: Rows, request: Request, origin: str) -> Rows:
    """Lines between blank ones are one board if they fill the grid or, without one, a square."""

    def blocks(rows: Rows) -> Iterator[_Block]:
        filled = enumerate(row for row in rows if any(row[1]))
        runs = groupby(filled, lambda item: int(item[1][0].split()[-1]) - item[0])  # places that follow each other
        return ([row for _, row in islice(run, SAMPLE_ROWS)] for _, run in runs)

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
