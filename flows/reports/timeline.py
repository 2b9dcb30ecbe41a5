"""The plot of detections over time, for a result with video frames."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MultipleLocator

from fastpyr.flows.plotting.figures import create_figure, escape_math_text
from fastpyr.flows.reports.page import MAX_HISTOGRAMS, Plot, Section, format_cell
from fastpyr.storage.results.detections import Results

MAX_PLOTTED_VIDEOS = 8
MAX_BIN_COUNT = 200
# Tick spacings that are round in hours, minutes and seconds.
TICK_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400)
MAX_TICK_COUNT = 10


def build_timeline_sections(results: Results) -> list[Section]:
    """Return a section with a plot for each of the busiest videos; none if there is no video."""
    counts = count_detections(results)
    if counts is None:
        return []
    totals = counts.sum(axis=1).groupby("video").sum()
    plots = [
        Plot.from_figure(f"Detections over time in {video}", _plot_video(video, counts.loc[video]))
        for video in totals.nlargest(MAX_PLOTTED_VIDEOS).index
    ]
    note = f"The mean for each frame, in up to {MAX_BIN_COUNT} intervals."
    if len(totals) > len(plots):
        note += f" These are the {len(plots)} of {len(totals):,} videos with the most detections."
    return [Section("Detections over time", note, plots=plots)]


def count_detections(results: Results) -> pd.DataFrame | None:
    """Return a row for each (video, time) that was searched, and a column for each label."""
    frame_tables = []
    for table in results.iterate_tables("images"):
        if "time" in table.column_names and table["time"].null_count < len(table):
            frames = table.select(["image", "video", "time", "error"]).to_pandas()
            frame_tables.append(frames[frames["time"].notna() & frames["error"].isna()])
    if not sum(map(len, frame_tables)):
        return None
    frames = pd.concat(frame_tables)
    grouped_tables = (
        table.group_by(["image", "label"]).aggregate([([], "count_all")]).to_pandas()
        for table in results.iterate_tables("detections", ["image", "label"])
    )
    counts = pd.concat(grouped_tables).pivot_table("count_all", "image", "label", aggfunc="sum")
    counts = counts.reindex(index=frames["image"], columns=list(results.aspects)).fillna(0)
    return counts.set_axis(pd.MultiIndex.from_frame(frames[["video", "time"]])).sort_index()


def _plot_video(video: str, counts: pd.DataFrame) -> Figure:
    """Plot the rows of `counts`, which are indexed by time, in bins of equally many frames."""
    times = counts.index.to_numpy()
    bin_size = -(-len(times) // MAX_BIN_COUNT)
    means = counts.groupby(np.arange(len(times)) // bin_size).mean()
    last_duration = times[-1] - times[-2] if len(times) > 1 else 1
    edges = np.append(times[::bin_size], times[-1] + last_duration)
    labels = counts.sum().nlargest(MAX_HISTOGRAMS).index
    figure, (axes,) = create_figure(size=(9, 2.6))
    artists = [axes.stairs(means[label], edges, baseline=None) for label in labels]
    axes.legend(
        artists, [escape_math_text(format_cell(label)) for label in labels], fontsize="small"
    )
    axes.set(title=escape_math_text(format_cell(video)), ylabel="detections in a frame")
    axes.set(xlabel="time (seconds)", ylim=(0, None))
    duration = edges[-1] - edges[0]
    if duration > 2 * 60:
        spacings = (step for step in TICK_SECONDS if duration / step <= MAX_TICK_COUNT)
        axes.xaxis.set_major_locator(MultipleLocator(next(spacings, duration / MAX_TICK_COUNT)))
        axes.xaxis.set_major_formatter(FuncFormatter(_format_time))
        axes.set(xlabel="time (h:mm:ss)")
    return figure


def _format_time(seconds: float, _tick_index: int) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
