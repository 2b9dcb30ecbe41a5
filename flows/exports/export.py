"""`fastpyr export`: a result or a model in another tool's format."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from math import inf, isnan
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from fastpyr.core.common.arrays import Size
from fastpyr.errors import InputError
from fastpyr.flows.evaluation.ground_truth import match_labels, pair_classes
from fastpyr.storage.exports.directories import write_voc, write_yolo, write_yolo_images
from fastpyr.storage.exports.tables import (
    CocoIds,
    write_coco_dataset,
    write_coco_results,
    write_csv,
    write_mot,
)
from fastpyr.storage.exports.targets import stage_export
from fastpyr.storage.exports.text import ExportBatch
from fastpyr.storage.io.outputs import resolve_output
from fastpyr.storage.io.urls import Location, escape_invalid_utf8, redact_url
from fastpyr.storage.labels.labels import Labels
from fastpyr.storage.labels.names import format_truncated_list
from fastpyr.storage.labels.read import read_labels
from fastpyr.storage.results.detection_sets import (
    convert_to_batch,
    encode_names,
    get_detection_set,
    iterate_image_sizes,
)
from fastpyr.storage.results.detections import Results
from fastpyr.storage.results.table_results import DetectionSource, TableResults, open_results
lazy from fastpyr.core.detectors.base import Detector
lazy from fastpyr.flows.exports.images import encode_result_images
lazy from fastpyr.storage.exports.toolbox import write_toolbox_model
lazy from fastpyr.storage.models.files import load_model

logger = logging.getLogger(__name__)

FORMATS_BY_SUFFIX = {".json": "coco", ".csv": "csv", ".txt": "mot", ".mat": "mat"}
FORMATS = ("coco", "csv", "mot", "yolo", "voc", "mat")


@dataclass(frozen=True, repr=False)
class Exported:
    """What `export` wrote. It can be used as the path of the output.

    Attributes
    ----------
    output, format
        The path or URL, and the name of its format.
    detections
        The number of boxes, or None for a model.
    """

    output: str
    format: str
    detections: int | None = None

    def __fspath__(self) -> str:
        return self.output

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `fastpyr export --json` prints."""
        return {"output": self.output, "format": self.format, "detections": self.detections}

    def __repr__(self) -> str:
        content = "a model" if self.detections is None else f"{self.detections:,} detections"
        return f"{escape_invalid_utf8(self.output)}: {content}, as {self.format}"


@dataclass
class _Selection:
    """The detections to export. Iteration yields one batch per shard and counts the boxes."""

    results: Results
    threshold: float
    labels: Collection[str]
    images: dict[str, int] | None = None  # None selects all
    box_count: int = 0

    def __iter__(self) -> Iterator[ExportBatch]:
        label_codes = dict.fromkeys(self.labels, 0)
        shards = zip(
            self.results.iterate_tables("images"), self.results.iterate_tables(), strict=True
        )
        for image_table, detection_table in shards:
            batch = convert_to_batch(detection_table)
            is_selected = batch.scores > np.float64(self.threshold)
            is_selected &= encode_names(batch.label, label_codes) >= 0
            if self.images is not None:
                is_selected &= encode_names(batch.image, self.images) >= 0
            if not is_selected.all():
                batch = convert_to_batch(detection_table.filter(is_selected))
            self.box_count += len(batch.scores)
            sizes = {name: size for name, size in iterate_image_sizes(image_table) if size}
            yield ExportBatch(sizes, batch)

    def iterate_sizes(self) -> Iterator[tuple[str, Size]]:
        for table in self.results.iterate_tables("images"):
            yield from ((name, size) for name, size in iterate_image_sizes(table) if size)


def export(
    source: DetectionSource | Detector,
    output: Location,
    *,
    format: str | None = None,
    labels: Location | Labels | None = None,
    label: str | None = None,
    threshold: float | None = None,
    scores: bool = True,
    copy_images: bool = True,
    overwrite: bool = False,
) -> Exported:
    """Write detections, or a model, in another tool's format.

    Parameters
    ----------
    source
        An output of `detect`, or a DataFrame or Parquet file of detections; for the format "mat",
        an ACF model.
    output
        The path or URL of a file, or of a new or empty directory.
    format
        One of "coco", "csv", "mot", "yolo", "voc" and "mat". By default, the extension of
        `output` decides.
    labels
        COCO labels whose ids a list of COCO results takes. Without them, a COCO export is a
        whole data set.
    label
        Export only this class.
    threshold
        Export only scores above this.
    scores
        If false, omit the scores, so that training tools load the boxes as labels.
    copy_images
        If false, a YOLO data set without scores omits its images. Other exports have none.
    overwrite
        Replace an existing file.

    Returns
    -------
    Exported
        The output, its format and the number of boxes.

    Examples
    --------
    >>> fastpyr.export("out", "detections.csv")
    >>> fastpyr.export("out", "dataset", format="yolo", threshold=50, scores=False)
    """
    url = resolve_output(output)
    suffix = PurePath(url).suffix.lower()
    format = _resolve_format(format, suffix)
    if labels is not None and format != "coco":
        raise InputError(f"--labels gives the ids of a COCO export; the format {format} has none")
    if not scores and (labels is not None or format == "mat"):
        raise InputError("--no-scores applies neither to a model nor to COCO results for --labels")
    if threshold is not None and isnan(threshold):
        raise InputError(f"threshold must be a number; got {threshold!r}")
    is_directory = format in ("yolo", "voc") or (format == "mot" and not suffix)
    inputs = [source if isinstance(source, str | os.PathLike) else None, labels]
    staging = stage_export(url, is_directory=is_directory, overwrite=overwrite, inputs=inputs)
    if format == "mat":
        if label is not None:
            raise InputError(f"a toolbox model has no label; got {label!r}")
        model = load_model(source).configured(threshold=threshold)
        if len(model.class_detectors) > 1:
            raise InputError(f"a toolbox model has one class; got {model.label}")
        with staging as path:
            write_toolbox_model(model, path)
        return Exported(redact_url(url), format)

    selection = _select_detections(source, threshold, label if labels is None else None)
    if format == "mot" and len(selection.labels) > 1:
        raise InputError(
            "MOT has no classes; "
            f"choose one of {format_truncated_list(selection.labels)} with --label"
        )
    if labels is None and format in ("coco", "yolo", "voc"):
        _check_sizes(selection.results, format)
    with staging as path:
        if labels is None:
            _write_detections(selection, path, format, is_directory, scores)
        else:
            _write_coco_results(selection, path, read_labels(labels), label)
        if format == "yolo" and copy_images and not scores:
            names = [name for name, _ in selection.iterate_sizes()]
            write_yolo_images(encode_result_images(selection.results.url, names), path)
    return Exported(redact_url(url), format, selection.box_count)


def _resolve_format(format: str | None, suffix: str) -> str:
    if format is None and suffix not in FORMATS_BY_SUFFIX:
        raise InputError(
            f"output must end in {', '.join(FORMATS_BY_SUFFIX)}, unless --format names one of "
            f"{', '.join(FORMATS)}; got {suffix!r}"
        )
    if format is not None and format not in FORMATS:
        raise InputError(f"format must be one of {', '.join(FORMATS)}; got {format!r}")
    return format or FORMATS_BY_SUFFIX[suffix]


def _select_detections(
    source: DetectionSource | Detector, threshold: float | None, label: str | None
) -> _Selection:
    if isinstance(source, Detector):
        raise InputError("a model can be exported only in the format mat")
    results = open_results(source)
    labels = list(results.aspects)
    if label is not None and label not in labels:
        raise InputError(
            f"there are no detections of {label!r}, only of {format_truncated_list(labels)}"
        )
    min_score = -inf if threshold is None else threshold
    return _Selection(results, min_score, labels if label is None else [label])


def _check_sizes(results: Results, format: str) -> None:
    """Raise InputError if a table has detections in an image whose size is unknown."""
    if isinstance(results, TableResults) and (failures := results.summary["failures"]):
        name, cause = next(iter(failures.items()))
        raise InputError(
            f"the format {format} needs the size of {name!r} ({cause}); take the table from "
            "open_result, or give it a column of paths"
        )


def _write_detections(
    selection: _Selection, path: Path, format: str, is_directory: bool, has_scores: bool
) -> None:
    match format:
        case "csv":
            write_csv(selection, path, has_scores)
        case "mot":
            names: Iterable[str] = (name for name, _ in selection.iterate_sizes())
            if isinstance(selection.results, TableResults):
                names = selection.results.image_names
            write_mot(selection, path, names, is_directory=is_directory, has_scores=has_scores)
        case "yolo":
            write_yolo(selection, path, list(selection.labels), has_scores)
        case "voc":
            write_voc(selection, path, has_scores)
        case "coco":
            logger.info("Writing a whole data set. For results to score, give --labels.")
            sizes = dict(selection.iterate_sizes())
            write_coco_dataset(selection, path, sizes, selection.labels, has_scores)


def _write_coco_results(
    selection: _Selection, path: Path, labels: Labels, label: str | None
) -> None:
    if labels.format != "COCO":
        raise InputError(f"{labels.path} holds {labels.format} labels, which have no COCO ids")
    detections = get_detection_set(selection.results)
    labels = match_labels(detections, labels)
    classes = pair_classes(detections, labels, label)
    if len(set(classes.values())) < len(classes):
        raise InputError(
            f"some of {format_truncated_list(classes)} are one class; choose one with --label"
        )
    selection.labels = classes
    selection.images = dict.fromkeys(labels.image_ids, 0)
    class_ids = {name: labels.class_ids[class_name] for name, class_name in classes.items()}
    write_coco_results(selection, path, CocoIds(labels.image_ids, class_ids))
