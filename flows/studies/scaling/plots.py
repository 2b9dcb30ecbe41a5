"""The paper's figures 1, 3, 4 and 5, and the error of levels, from the data set of `scaling`."""

from collections.abc import Iterator
from itertools import batched
from math import ceil
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastpyr.flows.plotting.figures import create_figure

MAX_PLOTTED_CURVES = 20
_PANEL_SIZE = (3.7, 2.8)
# As fractions of a panel. A layout engine would take longer than the drawing.
_LEFT_MARGIN, _RIGHT_MARGIN, _BOTTOM_MARGIN, _TOP_MARGIN = 0.21, 0.03, 0.18, 0.1
_SCALE_AXIS_LABEL = "log2 of the scale"


def _create_grid(row_count: int, column_count: int) -> tuple[Figure, list[Axes]]:
    horizontal_gap, vertical_gap = _LEFT_MARGIN + _RIGHT_MARGIN, _BOTTOM_MARGIN + _TOP_MARGIN
    margins = {
        "left": _LEFT_MARGIN / column_count,
        "right": 1 - _RIGHT_MARGIN / column_count,
        "bottom": _BOTTOM_MARGIN / row_count,
        "top": 1 - _TOP_MARGIN / row_count,
        "wspace": horizontal_gap / (1 - horizontal_gap),
        "hspace": vertical_gap / (1 - vertical_gap),
    }
    figure, axes = create_figure(row_count, column_count, _PANEL_SIZE, gridspec_kw=margins)
    figure.set_layout_engine(None)
    return figure, axes


def _create_panels(dataset: xr.Dataset, per_row: int = 1) -> tuple[Figure, Iterator[Any]]:
    """Return a figure, and each channel's data followed by its panels."""
    names = dataset["channel"].values
    columns = per_row if per_row > 1 else min(3, len(names))
    figure, axes = _create_grid(ceil(len(names) * per_row / columns), columns)
    for unused in axes[len(names) * per_row :]:
        unused.remove()
    for name, panel in zip(np.repeat(names, per_row), axes, strict=False):
        panel.set_title(name, fontsize="medium", y=1)  # a fixed y skips the search for one
    rows = (dataset.sel(channel=name) for name in names)
    return figure, (
        (row, *panels)
        for row, panels in zip(rows, batched(axes, per_row, strict=False), strict=False)
    )


def _label_axes(panel: Axes, x_label: str, y_label: str, legend: bool = True) -> None:
    panel.set(xlabel=x_label, ylabel=y_label)
    if legend:
        panel.legend(fontsize="small", frameon=False)


def plot_ratios(dataset: xr.Dataset) -> Figure:
    """Plot figure 1: the change in a channel's sum when an image is doubled or halved."""
    figure, panels = _create_panels(dataset, per_row=2)
    for row, *pair in panels:
        for panel, name in zip(pair, ("upsampled", "downsampled"), strict=True):
            values = row[f"{name}_ratio"].dropna("sample").values
            median = float(np.median(values))
            label = f"mean {values.mean():.2f}\ndeviation {values.std(ddof=1):.2f}"
            panel.hist(
                values, bins=60, range=(0, 2 * median or 1), histtype="stepfilled", label=label
            )
            _label_axes(panel, f"ratio of sums, {name} 2x", "samples")
    return figure


def plot_power_law(dataset: xr.Dataset) -> Figure:
    """Plot figure 3: the mean ratio against scale, the fitted line, and single images."""
    figure, panels = _create_panels(dataset)
    for row, panel in panels:
        octaves = np.log2(row["true_scale"].values)
        slope = float(row["lambda"])
        curves = row["ratio"].dropna("sample").values
        panel.plot(
            octaves, curves[:: ceil(len(curves) / MAX_PLOTTED_CURVES)].T, color="0.85", lw=0.8
        )
        line = float(row["intercept"]) * np.exp2(-slope * octaves)
        label = f"\N{GREEK SMALL LETTER LAMDA} = {slope:z.3f} [{float(row['fit_error']):.3f}]"
        panel.plot(octaves, line, "C3", label=label if row["holds"] else f"{label}, fails")
        panel.plot(octaves, row["mu"].values, "C0o", markersize=3, label="mean")
        panel.set_yscale("log", base=2)
        panel.set_ylim(min(0.7, max(row["mu"].min(), 1 / 64)), max(2.1, 1.5 * row["mu"].max()))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.invert_xaxis()
        _label_axes(panel, _SCALE_AXIS_LABEL, "ratio of means")
    return figure


def plot_deviation(dataset: xr.Dataset) -> Figure:
    """Plot figure 4: the standard deviation of the ratio over images."""
    figure, (panel,) = create_figure()
    for name in dataset["channel"].values:
        row = dataset.sel(channel=name)
        label = f"{name} [{float(row['sigma'].sel(scale=0.5)):.3f}]"
        panel.plot(np.log2(row["true_scale"]), row["sigma"], ".-", label=label)
    panel.invert_xaxis()
    _label_axes(panel, _SCALE_AXIS_LABEL, "deviation of the ratio [at half scale]")
    return figure


def plot_resampling(dataset: xr.Dataset) -> Figure:
    """Plot figure 5: the ratio at half scale by interpolation method and by window size."""
    figure, panels = _create_panels(dataset, per_row=2)
    for row, *pair in panels:
        for panel, name in zip(pair, ("interpolation", "window"), strict=True):
            bars = row[name].values.astype(str)
            panel.bar(bars, row[f"{name}_mu"], yerr=row[f"{name}_sigma"], capsize=4)
            x_label = "side of the window, px" if name == "window" else name
            _label_axes(panel, x_label, "ratio at half scale", legend=False)
    return figure


def plot_level_errors(dataset: xr.Dataset) -> Figure:
    """Plot the per-cell error of approximated levels against exact ones."""
    figure, panels = _create_panels(dataset)
    for all_levels, panel in panels:
        row = all_levels.dropna("level", subset=["level_error"])  # small windows skip a scale
        panel.plot(row["level"], row["uncorrected_level_error"], "C1.-", label="resampled only")
        panel.plot(row["level"], row["level_error"], "C0.-", label="with the power law")
        panel.plot(row["level"], row["level_bias"], "C0:", label="its bias")
        _label_axes(panel, "level (0 and 8 are computed)", "relative RMS error")
    return figure


PLOTS_BY_FILE_NAME = {
    "ratios.png": plot_ratios,
    "power-law.png": plot_power_law,
    "deviation.png": plot_deviation,
    "resampling.png": plot_resampling,
    "level-errors.png": plot_level_errors,
}
