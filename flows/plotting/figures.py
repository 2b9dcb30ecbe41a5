"""Creating and saving figures, without pyplot's global state or a display."""

import io
from os import PathLike, fspath
from pathlib import PurePath
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastpyr.errors import InputError
from fastpyr.storage.io.files import write_bytes

FORMATS = ("png", "svg", "pdf")


def create_figure(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (5.5, 4), **options: Any
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its panels by row. `size` is one panel's width and height in inches."""
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), dpi=110, layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **options).flat)


def escape_math_text(text: str) -> str:
    """Escape dollar signs, between which Matplotlib would parse users' text as a formula."""
    return text.replace("$", r"\$")


def encode_figure(figure: Figure, format: str = "png") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=format)
    return buffer.getvalue()


def get_figure_format(path: str | PathLike[str]) -> str:
    """Return the format named by the extension of `path`."""
    format = PurePath(path).suffix.lower().removeprefix(".")
    if format not in FORMATS:
        raise InputError(f"{fspath(path)}: the name of a plot must end in .png, .svg or .pdf")
    return format


def save_figure(figure: Figure, path: str | PathLike[str]) -> None:
    write_bytes(fspath(path), encode_figure(figure, get_figure_format(path)))
