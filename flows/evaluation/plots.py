"""Miss-rate and precision-recall curves."""

import io
from collections.abc import Sequence
from typing import Final

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastpyr.core.metrics.curves import Curve
from fastpyr.flows.plotting.figures import create_figure, escape_math_text, get_figure_format
from fastpyr.storage.io import files, outputs
from fastpyr.storage.io.urls import Location, escape_invalid_utf8

COLOR_COUNT = 10  # in Matplotlib's default cycle
LINE_STYLES: Final = ("-", "--", ":")
MISS_RATE_TICKS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1)
MARKER = "Curves of fastpyr evaluate"  # the title in a plot's metadata
MAX_PLOT_BYTES = 1 << 24


def plot_curves(curves: Sequence[tuple[str, Curve]], title: str, is_miss_rate: bool) -> Figure:
    """Draw the named curves on one pair of axes."""
    figure, (axes,) = create_figure(size=(6, 4.5))
    draw_curve = _draw_miss_rate if is_miss_rate else _draw_precision
    for index, (_, curve) in enumerate(curves):
        draw_curve(axes, curve)
        axes.lines[-1].set_linestyle(LINE_STYLES[index // COLOR_COUNT % len(LINE_STYLES)])
    names = [escape_math_text(escape_invalid_utf8(name)) for name, _ in curves]
    font_size = "small" if len(names) <= 8 else "xx-small"
    axes.legend(axes.lines, names, title=title, loc="lower left", fontsize=font_size)
    axes.grid(which="both", alpha=0.25)
    return figure


def _draw_miss_rate(axes: Axes, curve: Curve) -> None:
    fppi = np.logspace(-3, 1, 801)
    axes.loglog(fppi, np.maximum(curve.compute_miss_rates(fppi), 1e-4), drawstyle="steps-post")
    min_miss_rate = min(np.asarray(line.get_ydata()).min() for line in axes.lines)
    ticks = [tick for tick in MISS_RATE_TICKS if tick >= min_miss_rate / 2]
    axes.set_yticks(ticks, [f"{tick:.0%}" for tick in ticks])
    axes.set_yticks([], minor=True)
    axes.set(xlim=(1e-3, 10), ylim=(max(min_miss_rate / 2, 0.005), 1.02))
    axes.set(xlabel="false positives per image", ylabel="miss rate")


def _draw_precision(axes: Axes, curve: Curve) -> None:
    recalls = np.linspace(0, 1, 1001)
    axes.plot(recalls, curve.interpolate_precisions(recalls), drawstyle="steps-pre")
    axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel="recall", ylabel="precision")


def check_plot_output(location: Location, overwrite: bool) -> None:
    get_figure_format(
        outputs.check_output_file(location, overwrite=overwrite, is_replaceable=_is_plot)
    )


def save_plot(figure: Figure, location: Location, overwrite: bool) -> None:
    """Write a new file or replace an earlier plot; replace any other file only with `overwrite`."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=get_figure_format(location), metadata={"Title": MARKER})
    with outputs.claim_output_file(location, overwrite=overwrite, is_replaceable=_is_plot) as file:
        file.write(buffer.getvalue())


def _is_plot(url: str) -> bool:
    with files.open_file(url) as file:
        return MARKER.encode() in file.read(MAX_PLOT_BYTES)
