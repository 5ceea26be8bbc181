"""A figure that needs no display, and leaves matplotlib's settings as they were."""

import io
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from hookfit import UsageError
from hookfit.toolkit import replace_file

INK, FAINT_INK, GRID = "#24292f", "#6e7781", "#e6e9ed"

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.color": INK,
    "text.parse_math": False,  # A key may hold a dollar sign.
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.labelcolor": FAINT_INK,
    "axes.edgecolor": "#c4cad1",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "legend.frameon": False,
    "legend.handlelength": 1.8,
}


def own_style() -> AbstractContextManager[None]:
    return matplotlib.style.context(["default", _STYLE])


class Picture(Figure):
    """A Figure that a notebook shows without pyplot."""

    def render(self, format: str = "png") -> bytes:
        file = io.BytesIO()
        with own_style():
            self.savefig(file, format=format)
        return file.getvalue()

    @property
    def shown_width(self) -> int:
        """The width in a notebook, in pixels. The image has more, for high-resolution screens."""
        return round(self.get_figwidth() * 90)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.render(), {"width": self.shown_width}


def format_of(path: Path) -> str:
    format = path.suffix[1:].lower()
    if format not in FigureCanvasAgg.get_supported_filetypes():
        raise UsageError(f"{str(path)!r} is not a picture's name. End it in .png, .svg or .pdf.")
    return format


def save(path: Path, content: bytes) -> None:
    """Replace the file atomically, so that a viewer never sees half a picture."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_file(path) as temporary:
        temporary.write_bytes(content)
