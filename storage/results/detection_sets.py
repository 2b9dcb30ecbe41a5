"""Detections to be evaluated: an output of `detect`, a table, or a CSV file from any detector."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpyr.core.boxes.detections import BOX_COLUMNS
from fastpyr.core.common.arrays import Array, Float64Array, Size
from fastpyr.errors import InputError
from fastpyr.storage.io.urls import is_http_url, redact_url, to_absolute_url
from fastpyr.storage.labels.layout import Locator, get_image_locations
from fastpyr.storage.labels.names import fold_class_name
from fastpyr.storage.labels.paths import LabelPath
from fastpyr.storage.labels.tables import read_row_batches
from fastpyr.storage.results.detections import Results
from fastpyr.storage.results.table_results import DetectionSource, TableResults, is_detection_table

SIZE_COLUMNS = ("image", "height", "width", "error")


class DetectionBatch(NamedTuple):
    image: Any  # an Arrow dictionary array of names
    label: Any  # likewise; None if the detections have no labels
    scores: Array
    boxes: Float64Array


@dataclass(frozen=True)
class DetectionSet:
    name: str
    images: Mapping[str, Size | None] = field(repr=False)
    is_complete: bool  # `images` includes those without a detection, and has all sizes
    aspects: Mapping[str, float | None]  # for each label, the aspect ratio of its model's boxes
    read_batches: Callable[[], Iterator[DetectionBatch]] = field(repr=False)
    locator: Locator | None = None
    failed_images: frozenset[str] = frozenset()
    is_thresholded: bool = False  # low scores may have been dropped


def open_detections(
    location: DetectionSource, min_probability: float | None = None
) -> DetectionSet:
    if is_detection_table(location):
        return get_detection_set(TableResults(location), min_probability)
    if not isinstance(location, str | os.PathLike):
        raise InputError(f"result must be a path, a URL or a table; got {type(location).__name__}")
    if not os.fspath(location):
        raise InputError("result must be a path or a URL; got an empty string")
    path = LabelPath(to_absolute_url(location))
    is_table = path.suffix in (".csv", ".tsv") or not is_http_url(path.url)
    if is_table and path.is_file():
        if min_probability is not None:
            raise InputError(f"min_probability does not apply to the CSV file {path}")
        return _open_csv(path)
    if not path.is_remote and not path.is_directory():
        if os.path.exists(path.url):  # noqa: PTH110
            raise InputError(f"{path} is not a regular file; a CSV of detections is read twice")
        raise InputError(f"there are no detections at {path}: no such file or directory")
    return get_detection_set(Results(path.url), min_probability)


def get_detection_set(results: Results, min_probability: float | None = None) -> DetectionSet:
    read_batches = partial(read_result_batches, results, min_probability)
    if isinstance(results, TableResults):
        return _get_table_detection_set(results, read_batches)
    images: dict[str, Size | None] = {}
    interned_sizes: dict[Size | None, Size | None] = {}  # a million images have few distinct sizes
    for table in results.iterate_tables("images", SIZE_COLUMNS):
        for name, size in iterate_image_sizes(table):
            images[name] = interned_sizes.setdefault(size, size)
    return DetectionSet(
        name=redact_url(results.url),
        images=images,
        is_complete=True,
        aspects=results.aspects,
        read_batches=read_batches,
        locator=lambda: get_image_locations(results.find_refs(images).values()),
        failed_images=frozenset(name for commit in results.commits for name in commit.failures),
        is_thresholded=results.is_thresholded,
    )


def _get_table_detection_set(
    results: TableResults, read_batches: Callable[[], Iterator[DetectionBatch]]
) -> DetectionSet:
    name = redact_url(results.url)
    if results.base is not None:  # its images without a row were processed too
        base_set = get_detection_set(results.base)
        return replace(base_set, name=name, aspects=results.aspects, read_batches=read_batches)
    images = dict.fromkeys(results.image_names)
    if results.has_labels:
        return DetectionSet(name, images, False, results.aspects, read_batches)
    return DetectionSet(
        name, images, False, {}, lambda: (batch._replace(label=None) for batch in read_batches())
    )


def read_result_batches(
    results: Results, min_probability: float | None = None
) -> Iterator[DetectionBatch]:
    columns = ["image", "label", "score", *BOX_COLUMNS]
    if min_probability is None:
        yield from map(convert_to_batch, results.iterate_tables("detections", columns))
        return
    for table in results.iterate_tables("detections", [*columns, "probability"]):
        if table["probability"].null_count:
            raise InputError(
                f"min_probability needs probabilities, which {redact_url(results.url)} lacks; "
                "detect with a model that has a probability calibration"
            )
        yield convert_to_batch(table.filter(table["probability"].to_numpy() >= min_probability))


def convert_to_batch(table: Any) -> DetectionBatch:
    """Convert a `detections` table of a result."""
    return DetectionBatch(
        table["image"].combine_chunks().dictionary_encode(),
        table["label"].combine_chunks().dictionary_encode(),
        table["score"].to_numpy(),
        np.column_stack([table[name].to_numpy() for name in BOX_COLUMNS]),
    )


def iterate_image_sizes(table: Any) -> Iterator[tuple[str, Size | None]]:
    """Yield the names and sizes in an `images` table of a result; None for a failed image."""
    columns = (table[name].to_pylist() for name in SIZE_COLUMNS)
    for name, height, width, error in zip(*columns, strict=True):
        yield name, (height, width) if error is None else None


def encode_names(names: Any, codes: Mapping[str, int]) -> Array:
    """Return the code of each name of an Arrow dictionary array, or -1 if it has none."""
    table = np.array([codes.get(name, -1) for name in names.dictionary.to_pylist()], np.int32)
    return np.asarray(table[names.indices.to_numpy()])


def _open_csv(path: LabelPath) -> DetectionSet:
    # Reading the file twice costs less than holding its numbers until all names are known.
    images: dict[str, None] = {}
    labels: dict[str, str] = {}  # the first spelling, by folded name
    for rows in read_row_batches(path):
        if "score" not in rows.cells:
            raise InputError(f"{path} has no score column")
        images |= dict.fromkeys(rows.get_names("image").dictionary.to_pylist())
        if "label" in rows.cells:
            for label in filter(None, rows.get_names("label").dictionary.to_pylist()):
                labels.setdefault(fold_class_name(label), label)
    aspects = dict.fromkeys(labels.values())
    return DetectionSet(str(path), images, False, aspects, partial(_read_csv, path, labels))


def _read_csv(path: LabelPath, labels: Mapping[str, str]) -> Iterator[DetectionBatch]:
    max_side = 0.0
    for rows in read_row_batches(path):
        boxes = rows.parse_boxes()
        scores = rows.parse_column("score")
        has_box = ~np.isnan(boxes[:, 0])
        rows.reject_rows(has_box == np.isnan(scores), "a detection needs both a box and a score")
        max_side = boxes[has_box, 2:].max(initial=max_side)
        label_array = None
        if labels:
            rows.reject_rows(has_box & rows.get_empty_mask("label"), "the label is empty")
            names = rows.get_names("label").filter(has_box)
            spellings = [labels.get(fold_class_name(name)) for name in names.dictionary.to_pylist()]
            dictionary = pa.array(spellings, pa.string())
            label_array = pa.DictionaryArray.from_arrays(names.indices, dictionary)
        images = rows.get_names("image").filter(has_box)
        yield DetectionBatch(images, label_array, scores[has_box], boxes[has_box])
    if 0 < max_side < 1:
        raise InputError(f"{path}: all boxes are smaller than one pixel; convert them to pixels")
