"""What every plot function returns: something to save, or to show in a notebook."""

import base64
import html
import io
import os
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from ..errors import UsageError
from .style import styled

_SUFFIXES = (".png", ".svg", ".html")
_DPI, _DPI_IF_LARGE, _LARGE_INCHES = 150, 100, 14


class Picture:
    """A figure, and for some pictures an interactive page. The last value of a notebook cell, it shows itself.

    Attributes:
        figure: The matplotlib figure behind the PNG and the SVG. It is not registered with `pyplot`.
    """

    def __init__(
        self, figure: Figure, title: str, page: Callable[[], str] | None = None, show_page: bool = False
    ) -> None:
        self.figure, self._title, self._page, self._show_page = figure, title, page, show_page

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.png`, an `.svg` or a self-contained `.html` file, and any folder it needs."""
        path = Path(path).expanduser()
        suffix = path.suffix.lower()
        if suffix not in _SUFFIXES:
            raise UsageError(f"Cannot tell the format of {str(path)!r}. End its name in .png, .svg or .html.")
        content = self._html().encode() if suffix == ".html" else self._render(suffix[1:])
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except OSError as error:
            raise UsageError(f"Cannot write {str(path)!r}: {error.strerror}.") from error

    def __repr__(self) -> str:
        return f"<Picture: {self._title}>"

    def _repr_png_(self) -> bytes:
        return self._render("png")

    def _repr_html_(self) -> str:
        # A frame or an image is a document of its own, so the ids, styles and scripts of two pictures cannot meet.
        if not self._show_page:
            return self._image()
        return (
            f'<iframe title="{html.escape(self._title)}" style="width: 100%; height: 40em; border: 0" '
            f'srcdoc="{html.escape(self._html())}"></iframe>'
        )

    def _html(self) -> str:
        if self._page is not None:
            return self._page()
        head = f'<meta charset="utf-8"><title>{html.escape(self._title)}</title>'
        return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>{self._image()}</body></html>\n'

    def _image(self) -> str:
        source = "data:image/svg+xml;base64," + base64.b64encode(self._render("svg")).decode()
        return f'<img alt="{html.escape(self._title)}" style="max-width: 100%" src="{source}">'

    def _render(self, extension: str) -> bytes:
        buffer = io.BytesIO()
        dpi = _DPI_IF_LARGE if max(self.figure.get_size_inches()) > _LARGE_INCHES else _DPI
        with styled(own_fonts=extension == "png"):
            self.figure.savefig(buffer, format=extension, dpi=dpi, metadata={"Date": None})
        return buffer.getvalue()
