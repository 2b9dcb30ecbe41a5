"""The elements of a report, and their rendering as one HTML page."""

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Self

import jinja2
import numpy as np
from matplotlib.figure import Figure

from fastpyr.core.common.arrays import Array
from fastpyr.flows.plotting.figures import create_figure, encode_figure, escape_math_text
from fastpyr.storage.io.urls import escape_invalid_utf8

MAX_TABLE_ROWS = 50
MAX_HISTOGRAMS = 10
MAX_OVERLAYS = 100  # of one kind on one image
MAX_CELL_LENGTH = 300
HISTOGRAM_BIN_COUNT = 50
SCRIPT_FILES = ("page.js", "review.js")
LABEL_COLOR_COUNT = 10  # as in page.css


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    omitted_row_count: int = 0

    @classmethod
    def from_rows(cls, header: Sequence[str], rows: Iterable[Sequence[object]], total: int) -> Self:
        """Keep the first `MAX_TABLE_ROWS` of `total` rows."""
        first_rows = list(islice(rows, MAX_TABLE_ROWS))
        return cls(header, first_rows, total - len(first_rows))


@dataclass(frozen=True)
class Plot:
    title: str
    url: str

    @classmethod
    def from_figure(cls, title: str, figure: Figure) -> Self:
        return cls(title, encode_data_url(encode_figure(figure), "png"))


@dataclass(frozen=True)
class Overlay:
    """A box drawn on an image. The slider hides those with a lower score."""

    box: Sequence[float]
    style: str  # a class of page.css
    title: str = ""  # the tooltip
    score: float | None = None
    text: str = ""  # drawn inside the box


@dataclass(frozen=True)
class Tile:
    """An image, or a crop of one, with overlays."""

    name: str
    caption: str
    view: Sequence[float]  # x, y, width, height
    overlays: Sequence[Overlay]
    url: str | None = None
    error: str | None = None  # why `url` is None


@dataclass(frozen=True)
class Section:
    title: str
    note: str = ""
    table: Table | None = None
    plots: Sequence[Plot] = ()
    scenes: Sequence[Tile] = ()
    crops: Sequence[Tile] = ()
    initial_threshold: float = -np.inf  # of the slider
    legend: Mapping[str, str] = frozendict()  # the style of each overlay title
    review: Mapping[str, Any] | None = None  # the JSON data of review.js

    @property
    def scores(self) -> list[float]:
        overlays = (overlay for scene in self.scenes for overlay in scene.overlays)
        return [overlay.score for overlay in overlays if overlay.score is not None]


@dataclass(frozen=True)
class Page:
    metrics: Mapping[str, object]  # shown in the header
    sections: Sequence[Section] = field(repr=False)

    def render_html(self, kind: str, name: str, details: str) -> str:
        loader = jinja2.PackageLoader(__package__, ".")
        environment = jinja2.Environment(
            loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
        )
        environment.filters["format_cell"] = format_cell
        script = "".join(loader.get_source(environment, file)[0] for file in SCRIPT_FILES)
        return environment.get_template("page.html").render(
            page=self,
            kind=kind,
            name=name,
            details=details,
            script=script,
            digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            style=loader.get_source(environment, "page.css")[0],
        )


def encode_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def get_label_style(label_index: int) -> str:
    return f"label-{label_index % LABEL_COLOR_COUNT}"


def format_cell(value: Any) -> str:
    """Format a value as text of bounded length."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4g}"
    text = "" if value is None else escape_invalid_utf8(str(value))
    if len(text) <= MAX_CELL_LENGTH:
        return text
    return f"{text[: MAX_CELL_LENGTH // 2]}…{text[-MAX_CELL_LENGTH // 2 :]}"


def plot_histograms(values: Mapping[str, Array], x_label: str, y_label: str) -> Plot:
    """Draw a histogram for each of the labels that have the most values."""
    figure, (axes,) = create_figure(size=(6, 3))
    labels = sorted(values, key=lambda label: -len(values[label]))[:MAX_HISTOGRAMS]
    histograms = (
        np.histogram(values[label].astype(float), HISTOGRAM_BIN_COUNT) for label in labels
    )
    artists = [axes.stairs(counts, edges) for counts, edges in histograms]
    axes.set(xlabel=x_label, ylabel=y_label, yscale="log", ylim=(0.7, None))
    axes.legend(
        artists, [escape_math_text(format_cell(label)) for label in labels], fontsize="small"
    )
    return Plot.from_figure(f"Histogram of {x_label}", figure)
