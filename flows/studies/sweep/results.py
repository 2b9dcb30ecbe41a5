"""The result of a sweep: a row for each trial, a summary table, and a plot."""

import json
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fastpyr.flows.plotting.figures import create_figure, escape_math_text
from fastpyr.storage.io.urls import escape_invalid_utf8, redact_url

_DEFAULT_TEXT = "default"


def format_option(name: str, value: Any) -> str:
    """Return an option's value as it is typed on the command line, without credentials."""
    if value is None:
        return _DEFAULT_TEXT
    if name in ("object_size", "window"):
        height, width = value
        return f"{width:g}x{height:g}"
    if isinstance(value, tuple | list):
        return ",".join(format_option(name, item) for item in value)
    return f"{value:g}" if isinstance(value, float) else escape_invalid_utf8(redact_url(str(value)))


@dataclass(frozen=True, repr=False)
class Sweep:
    """The result of `fastpyr.sweep`.

    Attributes
    ----------
    trials : pandas.DataFrame
        A row for each point and seed: the varied options as text, the seed, the metric, the
        number of failed test images, and the paths of the model and its detections.
    varied : list of str
        The names of the varied options.
    metric : {"miss_rate", "ap"}
        The metric's column in `trials`.
    separately : bool
        Whether one option was varied at a time.

    Examples
    --------
    >>> result.table.sort_values("mean")
    >>> result.plot().savefig("sweep.pdf")
    """

    trials: pd.DataFrame
    varied: list[str]
    metric: str
    separately: bool

    @property
    def table(self) -> pd.DataFrame:
        """A row for each point: the metric's mean, standard deviation and range over the seeds."""
        points = self.trials.groupby(self.varied or (lambda _: 0), sort=False)[self.metric]
        table = points.agg(seeds="count", mean="mean", deviation="std", least="min", most="max")
        return table.reset_index(drop=not self.varied)

    def to_dict(self) -> dict[str, Any]:
        """Return both tables as JSON values."""
        return {
            "metric": self.metric,
            "varied": self.varied,
            "failed": int(self.trials["failed"].max()),
            "table": json.loads(self.table.to_json(orient="records")),
            "trials": json.loads(self.trials.to_json(orient="records")),
        }

    def __repr__(self) -> str:
        table = self.table.to_string(index=False, float_format="{:.1%}".format, na_rep="-")
        lines = [f"{self._metric_title}, over seeds", table]
        if failed_count := self.trials["failed"].max():
            lines.append(f"{failed_count:,} test images failed; their objects count as missed.")
        return "\n".join(lines)

    @property
    def _metric_title(self) -> str:
        return "Log-average miss rate" if self.metric == "miss_rate" else "Average precision"

    def plot(self) -> Figure:
        """Return a panel for each varied option. Error bars are one standard deviation."""
        figure, panels = create_figure(1, max(len(self.varied), 1), (3.8, 3.2), sharey=True)
        if self.varied:
            for name, panel in zip(self.varied, panels, strict=True):
                self._plot_option(name, panel)
        else:
            panels[0].plot(self.trials["seed"].astype(str), self.trials[self.metric], "o")
            panels[0].set_xlabel("seed")
        panels[0].set_ylabel(self._metric_title)
        panels[0].yaxis.set_major_formatter(PercentFormatter(1))
        return figure

    def _plot_option(self, name: str, panel: Axes) -> None:
        """Plot the metric against option `name`, with a line for each value of the others."""
        table = self.table.fillna({"deviation": 0})
        other_names = [other_name for other_name in self.varied if other_name != name]
        rows = table[table[name] != _DEFAULT_TEXT] if self.separately else table
        lines = rows.groupby(other_names, sort=False) if other_names else [((), rows)]
        for values, line in lines:
            label = ", ".join(
                f"{other_name} {value}"
                for other_name, value in zip(other_names, values, strict=True)
                if value != _DEFAULT_TEXT
            )
            panel.errorbar(
                line[name].map(escape_math_text),
                line["mean"],
                line["deviation"],
                marker="o",
                capsize=3,
                label=escape_math_text(label),
            )
        if self.separately:
            panel.axhline(table["mean"][0], color="C1", linestyle="--", label=_DEFAULT_TEXT)
        if self.separately or other_names:
            panel.legend(fontsize="small", frameon=False)
        panel.set_xlabel(name)
