"""`fastpyr evaluate`: score detections against labels."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import Any, Literal, TypedDict, Unpack, overload

lazy import pandas as pd

from fastpyr.errors import InputError
from fastpyr.flows.evaluation.ground_truth import (
    ObjectFilter,
    match_labels,
    pair_classes,
    rank_detections,
)
from fastpyr.flows.evaluation.protocol import EvaluationProtocol
from fastpyr.flows.evaluation.result import Comparison, Evaluation
from fastpyr.storage.io.urls import Location
from fastpyr.storage.labels.labels import Labels
from fastpyr.storage.labels.layout import get_image_locations
from fastpyr.storage.labels.names import clean_name, format_truncated_list, pair_names
from fastpyr.storage.results.detection_sets import DetectionSet, open_detections
from fastpyr.storage.results.label_sources import load_labels
lazy from fastpyr.cluster.runner import connect
lazy from fastpyr.flows.engine.mapping import list_images
lazy from fastpyr.flows.evaluation.plots import check_plot_output, save_plot

logger = logging.getLogger(__name__)

AP_METRICS = {"11-point": "ap_11_point", "all-point": "ap_all_point", "coco": "ap_coco"}


class EvaluationOptions(TypedDict, total=False):
    """The keyword arguments of `evaluate`."""

    label: str | None
    metric: Literal["miss-rate", "ap"] | None
    ap: Literal["11-point", "all-point", "coco"] | None
    aspect: float | Literal["none"] | None
    min_probability: float | None
    min_height: float | None
    max_height: float | None
    min_visibility: float | None
    margin: float | None
    bootstrap: int
    fppi: float | None
    images: Location | None
    plot: Location | None
    overwrite: bool
    client: Any


@overload
def evaluate(
    result: Location | pd.DataFrame, labels: Location | Labels, **options: Unpack[EvaluationOptions]
) -> Evaluation: ...
@overload
def evaluate(
    result: Sequence[Location | pd.DataFrame],
    labels: Location | Labels,
    **options: Unpack[EvaluationOptions],
) -> Comparison: ...
def evaluate(
    result: Location | pd.DataFrame | Sequence[Location | pd.DataFrame],
    labels: Location | Labels,
    *,
    label: str | None = None,
    metric: Literal["miss-rate", "ap"] | None = None,
    ap: Literal["11-point", "all-point", "coco"] | None = None,
    aspect: float | Literal["none"] | None = None,
    min_probability: float | None = None,
    min_height: float | None = None,
    max_height: float | None = None,
    min_visibility: float | None = None,
    margin: float | None = None,
    bootstrap: int = 0,
    fppi: float | None = None,
    images: Location | None = None,
    plot: Location | None = None,
    overwrite: bool = False,
    client: Any = None,
) -> Evaluation | Comparison:
    """Score detections against labels, in this process.

    Parameters
    ----------
    result
        An output of `detect`, or a DataFrame, Parquet file or CSV of detections; or a list of
        them, to compare.
    labels
        The path or URL of a label file, a directory of them, a YOLO data set's YAML, or an output
        of `detect`.
    label
        The class to evaluate. By default, those that the detections and labels share.
    metric
        The log-average miss rate (the default), or average precision.
    ap
        The kind of average precision to report first. It implies ``metric="ap"``.
    aspect
        For the miss rate, the width over height to which labels are reshaped. By default, that
        of the model's boxes.
    min_probability
        Evaluate only the detections with at least this probability.
    min_height, max_height, min_visibility, margin
        Objects outside these limits are ignored. Heights and the margin are in pixels.
    bootstrap
        The number of resamples of the images for a 95% confidence interval.
    fppi
        Report the threshold that gives at most this many false positives per image.
    images
        For a CSV or a table, a source of all images that the detector processed.
    plot
        A PNG, SVG or PDF file for the curves.
    overwrite
        Replace `plot` even if it is not an earlier plot of `evaluate`.
    client
        A Dask client on which to measure `images`.

    Returns
    -------
    Evaluation or Comparison
        The metrics of one result, or those of each result of a list.

    Examples
    --------
    >>> fastpyr.evaluate("out", "labels.json").miss_rate
    >>> fastpyr.evaluate(["old", "new"], "labels.json", ap="coco", plot="curves.png")
    """
    object_filter = ObjectFilter(min_height, max_height, min_visibility, margin)
    protocol = EvaluationProtocol(_get_primary_metric(metric, ap), object_filter, bootstrap, fppi)
    _check_options(protocol, aspect)
    if min_probability is not None and not 0 <= min_probability < 1:
        raise InputError(f"min_probability must be in [0, 1); got {min_probability!r}")
    is_single = isinstance(result, str | os.PathLike) or hasattr(result, "columns")
    locations: list[Any] = [result] if is_single else list(result)  # type: ignore[arg-type]
    if not locations:
        raise InputError("result must name at least one result; got an empty list")
    if plot is not None:
        check_plot_output(plot, overwrite)
    elif overwrite:
        raise InputError("--overwrite applies only to the file of --plot")
    # One reference per result, so that the last result frees the labels before it is scored.
    pending_labels = [load_labels(labels)] * len(locations)
    is_images_used = False

    def evaluate_result(location: Any) -> Evaluation:
        nonlocal is_images_used
        detections = open_detections(location, min_probability)
        if images is not None and not detections.is_complete:
            detections = _add_images(detections, images, client)
            is_images_used = True
        if images is not None and not is_images_used and len(pending_labels) == 1:
            raise InputError("--images applies only to a CSV; an output of `detect` lists its own")
        matched_labels = match_labels(detections, pending_labels.pop())
        return _evaluate_classes(detections, matched_labels, protocol, label, aspect)

    comparison = Comparison([evaluate_result(location) for location in locations])
    if len({evaluation.images for evaluation in comparison.evaluations}) > 1:
        logger.warning("The results cover different images, so their metrics are not comparable.")
    if plot is not None:
        save_plot(comparison.plot(), plot, overwrite)
    return comparison[0] if is_single else comparison


def _evaluate_classes(
    detections: DetectionSet,
    labels: Labels,
    protocol: EvaluationProtocol,
    label: str | None,
    aspect: float | Literal["none"] | None,
) -> Evaluation:
    classes = pair_classes(detections, labels, label)
    evaluations = []
    for name, ranked in zip(classes, rank_detections(detections, labels, [*classes]), strict=True):
        class_aspect = None if aspect == "none" else aspect or detections.aspects.get(name)
        evaluations.append(
            protocol.evaluate_class(ranked, labels, name, classes[name], class_aspect)[0]
        )
    failed_count = len(detections.failed_images.intersection(labels.images))
    return Evaluation(
        detections.name, protocol.primary_metric, len(labels.images), failed_count, evaluations
    )


def _get_primary_metric(metric: str | None, ap: str | None) -> str:
    if metric not in (None, "miss-rate", "ap"):
        raise InputError(f"metric must be 'miss-rate' or 'ap'; got {metric!r}")
    if ap is None:
        return "ap_11_point" if metric == "ap" else "miss_rate"
    if ap not in AP_METRICS:
        raise InputError(f"ap must be one of {', '.join(AP_METRICS)}; got {ap!r}")
    if metric == "miss-rate":
        raise InputError("ap goes with the metric 'ap'; got the metric 'miss-rate'")
    return AP_METRICS[ap]


def _check_options(protocol: EvaluationProtocol, aspect: float | str | None) -> None:
    if aspect is not None and aspect != "none":
        if isinstance(aspect, str) or not 0 < aspect < inf:
            raise InputError(f"aspect must be a positive number or 'none'; got {aspect!r}")
        if protocol.primary_metric != "miss_rate":
            raise InputError(
                f"aspect applies only to the miss rate, since AP reshapes no label; got {aspect!r}"
            )
    if protocol.bootstrap_count < 0:
        raise InputError(f"bootstrap must not be negative; got {protocol.bootstrap_count!r}")
    if not 0 <= (protocol.fppi or 0) < inf:
        raise InputError(f"fppi must be finite and not negative; got {protocol.fppi!r}")


def _add_images(detections: DetectionSet, source: Location, client: Any) -> DetectionSet:
    """Return a CSV's detections as those of a run over all images of `source`."""
    with connect(client=client) as runner:
        refs = list_images(runner, source, with_sizes=True)
    table_names = list(detections.images)
    pairs = pair_names(list(map(clean_name, table_names)), [ref.name for ref in refs])
    if unknown_names := sorted(set(table_names) - {table_names[entry] for entry in pairs.values()}):
        raise InputError(
            f"{detections.name} names images that --images lacks: "
            f"{format_truncated_list(unknown_names)}"
        )
    refs_by_name = {
        table_names[pairs[index]] if index in pairs else ref.name: ref
        for index, ref in enumerate(refs)
    }

    def locate_images() -> dict[str, str]:
        locations = get_image_locations(refs)
        return {name: locations[ref.name] for name, ref in refs_by_name.items()}

    sizes = {name: ref.size for name, ref in refs_by_name.items()}
    return replace(detections, images=sizes, is_complete=True, locator=locate_images)
