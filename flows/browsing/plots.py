"""Figures of levels and pyramids."""

from collections.abc import Sequence
from functools import partial
from math import ceil, sqrt

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastpyr.errors import InputError
from fastpyr.flows.plotting.figures import create_figure, encode_figure, escape_math_text

_FIGURE_WIDTH_INCHES = 11.0
_MAX_COMPARED_CHANNELS = 10


def _create_panels(rows: int, columns: int, level: xr.DataArray) -> tuple[Figure, list[Axes]]:
    width = min(_FIGURE_WIDTH_INCHES / columns, 3.0)
    height = width * min(level.sizes["y"] / level.sizes["x"], 2.5) + 0.3
    figure, panels = create_figure(rows, columns, (width, height))
    for panel in panels:
        panel.set_axis_off()
    # Notebooks draw a figure by themselves only once pyplot is in use.
    figure._repr_png_ = partial(encode_figure, figure)  # type: ignore[attr-defined]
    return figure, panels


def _create_grid(count: int, level: xr.DataArray) -> tuple[Figure, list[Axes]]:
    """Return a figure with at least `count` panels, in rows of about equal length."""
    rows = min(count, max(1, round(sqrt(count * level.sizes["x"] / level.sizes["y"] / 3))))
    return _create_panels(rows, ceil(count / rows), level)


def _format_title(level: xr.DataArray | xr.Dataset) -> str:
    return f"Level {level['level'].item()}, scale {level['scale'].item():.3g}"


def plot_level(level: xr.DataArray) -> Figure:
    """Plot a panel for each channel of a level."""
    figure, panels = _create_grid(level.sizes["channel"], level)
    for panel, plane in zip(panels, level.compute(), strict=False):
        panel.imshow(plane, cmap="viridis", interpolation="nearest")
        panel.set_title(escape_math_text(plane["channel"].item()), fontsize=9)
    method = "computed" if level["computed"] else "approximated"
    figure.suptitle(f"{_format_title(level)}, {method}")
    return figure


def plot_pyramid(levels: Sequence[xr.DataArray], channel: str | None) -> Figure:
    """Plot one channel, by default the first, of each level."""
    names = levels[0]["channel"].values.tolist()
    channel = channel or names[0]
    if channel not in names:
        raise InputError(f"no channel {channel!r}; there are: {', '.join(names)}")
    planes = [level.sel(channel=channel).compute() for level in levels]
    rows, columns = planes[0].shape
    low, high = float(planes[0].min()), float(planes[0].max())
    figure, panels = _create_grid(len(planes), planes[0])
    for panel, plane in zip(panels, planes, strict=False):
        panel.imshow(plane, cmap="viridis", vmin=low, vmax=high, interpolation="nearest")
        panel.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
        weight = "bold" if plane["computed"] else "normal"
        panel.set_title(f"{plane['scale'].item():.3g}", fontsize=9, fontweight=weight, loc="left")
    figure.suptitle(f"{escape_math_text(channel)} by scale; computed levels in bold")
    return figure


def plot_comparison(comparison: xr.Dataset) -> Figure:
    """Plot the approximated and exact channels of a level, and their difference."""
    channel_step = ceil(comparison.sizes["channel"] / _MAX_COMPARED_CHANNELS)
    subset = comparison.isel(channel=slice(None, None, channel_step)).compute()
    count = subset.sizes["channel"]
    figure, panels = _create_panels(3, count, subset["exact"])
    for column in range(count):
        planes = subset.isel(channel=column)
        low, high = float(planes["exact"].min()), float(planes["exact"].max())
        approximated, exact, difference = panels[column::count]
        approximated.imshow(planes["approximated"], vmin=low, vmax=high)
        exact.imshow(planes["exact"], vmin=low, vmax=high)
        difference.imshow(planes["difference"], cmap="RdBu_r", vmin=low - high, vmax=high - low)
        approximated.set_title(escape_math_text(planes["channel"].item()), fontsize=8)
        rms_error = float(np.sqrt((planes["difference"] ** 2).mean()))
        difference.set_title(f"rms {rms_error:.2g}", fontsize=8)
    figure.suptitle(f"{_format_title(comparison)}: approximated, exact, and their difference")
    return figure
