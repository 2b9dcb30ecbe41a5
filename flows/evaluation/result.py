"""The return values of `evaluate`, as numbers, text and a plot."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isfinite
from statistics import fmean
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from fastpyr.core.common.arrays import Float64Array
from fastpyr.core.metrics.curves import Curve
from fastpyr.storage.io.urls import escape_invalid_utf8
lazy from fastpyr.flows.evaluation.plots import plot_curves

METRIC_TITLES = {
    "miss_rate": "log-average miss rate",
    "ap_11_point": "11-point AP",
    "ap_all_point": "all-point AP",
    "ap_coco": "COCO AP",
    "ap_coco_50": "COCO AP50",
    "ap_coco_75": "COCO AP75",
}
CONFIDENCE_LEVEL = 0.95


@dataclass(frozen=True)
class OperatingPoint:
    """The lowest threshold that does not exceed a requested rate of false positives."""

    threshold: float  # scores above it are kept
    fppi: float  # false positives per image
    recall: float


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassEvaluation:
    """The metrics of the detections that have one label."""

    label: str
    class_name: str  # in the labels
    metrics: dict[str, float]  # fractions, by the keys of METRIC_TITLES
    detection_count: int
    ignored_count: int  # objects and regions
    aspect: float | None  # to which the labels were reshaped
    curve: Curve = field(repr=False)
    bootstrap_samples: Float64Array = field(repr=False)  # of the primary metric
    operating_point: OperatingPoint | None = None

    def get_details(self) -> dict[str, Any]:
        """Return the counts and the operating point, as JSON values."""
        details: dict[str, Any] = {
            "label": self.class_name,
            "objects": self.curve.object_count,
            "ignored": self.ignored_count,
            "detections": self.detection_count,
        }
        if point := self.operating_point:
            details["threshold"] = point.threshold if isfinite(point.threshold) else "none"
            details["fppi"] = point.fppi
            details["recall"] = point.recall
        return details | {"aspect": self.aspect}


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The metrics of one result. With several classes, they are the means over the classes.

    Attributes
    ----------
    miss_rate, ap
        The metric that was requested, as a fraction. The other one is None.
    images, failed_images
        The number of labelled images, and of those that the detector could not read.

    Examples
    --------
    >>> evaluation = fastpyr.evaluate("out", "labels.json", fppi=0.1)
    >>> evaluation.miss_rate, evaluation["threshold"]
    """

    result: str
    primary_metric: str  # a key of METRIC_TITLES
    images: int
    failed_images: int
    classes: Sequence[ClassEvaluation]

    @property
    def metric(self) -> str:
        return "miss_rate" if self.primary_metric == "miss_rate" else "ap"

    @property
    def miss_rate(self) -> float | None:
        return self._average_metrics(self.classes).get("miss_rate")

    @property
    def ap(self) -> float | None:
        return self._average_metrics(self.classes).get("ap")

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `fastpyr evaluate --json` prints."""
        summary = self._average_metrics(self.classes)
        summary |= {"result": self.result, "images": self.images}
        summary["failed_images"] = self.failed_images
        if len(self.classes) == 1:
            return summary | self.classes[0].get_details()
        summary["labels"] = {
            entry.label: self._average_metrics([entry]) | entry.get_details()
            for entry in self.classes
        }
        return summary

    def plot(self) -> Figure:
        """Return a Matplotlib figure with the curve of each class."""
        return Comparison([self]).plot()

    def __repr__(self) -> str:
        lines = [f"{escape_invalid_utf8(self.result)}: {self.images:,} labelled images"]
        for entry in self.classes:
            reshaping = f", reshaped to aspect {entry.aspect:.3g}" if entry.aspect else ""
            lines += [
                f"  {entry.label}: {self._format_metrics([entry])}",
                f"    {entry.detection_count:,} detections; {entry.curve.object_count:,} objects"
                f"{reshaping}; {entry.ignored_count:,} ignored",
            ]
            if point := entry.operating_point:
                lines.append(
                    f"    --threshold {entry.get_details()['threshold']} finds {point.recall:.2%} "
                    f"of them, with {point.fppi:.3g} false positives per image"
                )
        if len(self.classes) > 1 and self._average_metrics(self.classes)[self.metric] is not None:
            lines.append(f"  mean of {len(self.classes)}: {self._format_metrics(self.classes)}")
        return "\n".join(lines)

    def _average_metrics(self, classes: Sequence[ClassEvaluation]) -> dict[str, Any]:
        if len({entry.class_name for entry in classes}) < len(classes):
            return {self.metric: None}  # several models of one class have no mean
        means = {key: fmean(entry.metrics[key] for entry in classes) for key in classes[0].metrics}
        metrics: dict[str, Any] = {self.metric: means[self.primary_metric], **means}
        samples = np.mean([entry.bootstrap_samples for entry in classes], axis=0)
        if len(samples):
            quantiles = [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2]
            metrics["interval"] = np.nanquantile(samples, quantiles).tolist()
        return metrics

    def _format_metrics(self, classes: Sequence[ClassEvaluation]) -> str:
        metrics = self._average_metrics(classes)
        text = f"{METRIC_TITLES[self.primary_metric]} {metrics[self.primary_metric]:.2%}"
        if "interval" in metrics:
            low, high = metrics["interval"]
            text += f" ({CONFIDENCE_LEVEL:.0%} interval {low:.2%} to {high:.2%})"
        other_keys = [key for key in classes[0].metrics if key != self.primary_metric]
        return ", ".join(
            [text, *(f"{METRIC_TITLES[key]} {metrics[key]:.2%}" for key in other_keys)]
        )


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The evaluations of several results against the same labels, indexed like the results.

    Examples
    --------
    >>> comparison = fastpyr.evaluate(["old", "new"], "labels.json")
    >>> comparison[1].miss_rate < comparison[0].miss_rate
    """

    evaluations: Sequence[Evaluation]

    def __getitem__(self, index: int) -> Evaluation:
        return self.evaluations[index]

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `fastpyr evaluate --json` prints."""
        return {"results": [evaluation.to_dict() for evaluation in self.evaluations]}

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.evaluations))

    def plot(self) -> Figure:
        """Return a Matplotlib figure with the curves of all results."""
        metric = self.evaluations[0].primary_metric
        result_names = _shorten_paths([evaluation.result for evaluation in self.evaluations])
        curves = []
        for result_name, evaluation in zip(result_names, self.evaluations, strict=True):
            for entry in evaluation.classes:
                name = entry.label
                if len(result_names) > 1:
                    name = f"{result_name}: {name}" if len(evaluation.classes) > 1 else result_name
                curves.append((f"{entry.metrics[metric]:.1%}  {name}", entry.curve))
        return plot_curves(curves, METRIC_TITLES[metric], metric == "miss_rate")


def _shorten_paths(paths: Sequence[str]) -> list[str]:
    """Return the shortest suffixes that distinguish the paths."""
    components = [path.split("/") for path in paths]
    for count in range(1, max(map(len, components))):
        suffixes = ["/".join(parts[-count:]) for parts in components]
        if len(set(suffixes)) == len(set(paths)):
            return suffixes
    return list(paths)
