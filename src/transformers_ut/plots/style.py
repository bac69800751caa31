"""The look that all figures share. It holds only while one is drawn or saved, whatever the caller's settings."""

import logging
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager

INK, MUTED, FAINT = "#1f2933", "#66727f", "#e4e7eb"
BLUE, ORANGE = "#2166ac", "#d9620f"
BLUES = LinearSegmentedColormap.from_list("blues", ["#f7fbff", "#6baed6", "#08306b"]).with_extremes(bad=FAINT)
ORANGES = LinearSegmentedColormap.from_list("oranges", ["#fff5eb", "#fd9a4c", "#8c2d04"])

# Matplotlib's own font lacks Chinese, Japanese and Korean. These fill in where they are installed.
_SPARE_FONTS = ("Noto Sans CJK JP", "Noto Sans CJK SC", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic")
_INSTALLED = [name for name in _SPARE_FONTS if name in fontManager.get_font_names()]
TOKEN_FONT = ["monospace", "DejaVu Sans", *_INSTALLED]

_SETTINGS: Any = {
    "text.parse_math": False,  # `$x$` is a token like any other.
    "svg.fonttype": "none",
    "svg.hashsalt": "transformers-ut",  # The same picture gives the same file.
    "image.composite_image": False,
    "font.family": ["sans-serif", *_INSTALLED],
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.monospace": ["DejaVu Sans Mono", "Menlo", "Consolas"],
    "font.size": 9,
    "text.color": INK,
    "figure.constrained_layout.h_pad": 0.12,
    "figure.constrained_layout.w_pad": 0.12,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.labelcolor": MUTED,
    "axes.edgecolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "grid.color": FAINT,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "legend.frameon": False,
}

logger = logging.getLogger(__name__)


@contextmanager
def styled(own_fonts: bool = False) -> Iterator[None]:
    """Applies the look. Without `own_fonts` the viewer draws the text, so a glyph that is missing here is no fault."""
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing")
        warnings.filterwarnings("ignore", "Matplotlib currently does not support")
        yield
    others = [warning for warning in caught if not str(warning.message).startswith("Glyph ")]
    for warning in others:
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
    if own_fonts and len(others) < len(caught):
        logger.warning(
            "Some characters are drawn as boxes, as no font here has them. Save as .svg or .html, which use the "
            "viewer's fonts. For Chinese, Japanese or Korean in a PNG, install Noto Sans CJK and delete "
            f"matplotlib's fontlist file in {matplotlib.get_cachedir()}."
        )


def sheet() -> Axes:
    """A blank figure to draw on in inches, from the top left. Much faster than an `Axes` for every panel."""
    axes = Figure().add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    axes.set_autoscale_on(False)
    return axes


def cut(axes: Axes, width: float, height: float) -> Figure:
    """Gives a sheet its size, once the drawing has shown how much it needs."""
    axes.set(xlim=(0, width), ylim=(height, 0))
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.set_size_inches(width, height)
    return figure


def heading(axes: Axes, x: float, y: float, title: str, note: str) -> None:
    axes.text(x, y + 0.15, title, size=11, weight="bold")
    axes.text(x, y + 0.35, note, color=MUTED)


def token_width(label: str, points: float) -> float:
    """The inches that a label takes in `TOKEN_FONT`."""
    cells = sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in label)
    return cells * 0.602 * points / 72
