"""The picture of what a model does with one text."""

from typing import Any, Literal

from ..errors import UsageError
from .attention import draw_attention
from .board import draw_board, write_board_page
from .maze import draw_maze
from .page import write_page
from .picture import Picture
from .ponder import draw_ponder
from .style import styled
from .trace import Board
from .watching import watch


def plot_thinking(
    model: Any,
    tokenizer: Any,
    text: str | tuple[str, str],
    *,
    kind: Literal["ponder", "attention"] | None = None,
    solution: str | None = None,
    **generate_kwargs: Any,
) -> Picture:
    """Runs a Universal Transformer on a text, and draws how long each token thought or where it looked.

    Args:
        model: The sequence-to-sequence model, the causal language model, or one with an encoder alone.
        tokenizer: The model's tokenizer.
        text: One input, which for a classifier may be a pair of texts.
        kind: What the PNG, the SVG and a notebook show: each token's steps, or the attention of each step and head.
            With None they show the steps, but a notebook shows the HTML page, which always has both. A model
            that labels the cells of a grid then shows its board instead, with the step at which each cell settled.
            A board with walls of `#` is drawn as a maze, at four of its steps.
        solution: For a board, the right answer. The cells that differ from it are marked.
        **generate_kwargs: For `generate`. Models that write no text take the step count and `halting_threshold`.
    """
    if kind not in (None, "ponder", "attention"):
        raise UsageError(f"`kind` must be 'ponder', 'attention' or None, got {kind!r}.")
    trace = watch(model, tokenizer, text, generate_kwargs, kind is None, solution)
    with styled():
        if isinstance(trace, Board):
            drawn = draw_maze(trace) if trace.is_maze else draw_board(trace)
            return Picture(drawn, "When each cell settled", lambda: write_board_page(trace), show_page=True)
        figure = draw_attention(trace.require_attentions()) if kind == "attention" else draw_ponder(trace.sides)
    title = "Attention at each step and head" if kind == "attention" else "Steps for each token"
    return Picture(figure, title, lambda: write_page(trace), show_page=kind is None and bool(trace.attentions))
