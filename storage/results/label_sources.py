"""All that a `labels` argument may name: label files, outputs of `detect`, and review files."""

import os
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastpyr.core.boxes.detections import BOX_COLUMNS
from fastpyr.errors import InputError
from fastpyr.storage.io.urls import Location, to_absolute_url
from fastpyr.storage.jobs.journal import JobJournal
from fastpyr.storage.labels.builder import BOX, Column, LabelsBuilder
from fastpyr.storage.labels.formats import LABEL_SUFFIXES
from fastpyr.storage.labels.labels import Labels
from fastpyr.storage.labels.paths import LabelPath
from fastpyr.storage.labels.read import read_labels
from fastpyr.storage.labels.reviews import Review, is_review_file, read_marks
from fastpyr.storage.results.detection_sets import encode_names, get_detection_set
from fastpyr.storage.results.detections import Results

type LabelSource = Location | Labels

_MIN_OBJECT_PROBABILITY = 0.5  # in a result without a threshold
_MIN_IGNORED_PROBABILITY = 0.2  # a weaker detection is background


class LabelSources(NamedTuple):
    label_sets: list[Labels]  # each labels its images completely
    review: Review  # only adds boxes


def load_label_sources(sources: LabelSource | Iterable[LabelSource]) -> LabelSources:
    """Read one or several sources, and separate the review files from the others."""
    label_sets = []
    marks = []
    for source in [sources] if isinstance(sources, str | os.PathLike | Labels) else sources:
        path = _get_path(source)
        if path is not None and is_review_file(path):
            marks += read_marks(path)
        else:
            label_sets.append(load_labels(source))
    return LabelSources(label_sets, Review(tuple(marks)))


def load_labels(source: LabelSource) -> Labels:
    """Read complete labels: what `read_labels` reads, or an output of `detect`."""
    path = _get_path(source)
    if path is None or (path.suffix in LABEL_SUFFIXES and path.is_file()):
        return read_labels(source)
    if path.is_directory() and (header := JobJournal(path.url).read_header()):
        return _convert_result(path, is_thresholded=_has_threshold(header["settings"]))
    return read_labels(source)


def _get_path(source: LabelSource) -> LabelPath | None:
    if isinstance(source, Labels) or not os.fspath(source):
        return None
    return LabelPath(to_absolute_url(source))


def _has_threshold(settings: dict[str, object]) -> bool:
    return settings.get("threshold") != "none" or bool(settings.get("min_probability"))


def _convert_result(path: LabelPath, is_thresholded: bool) -> Labels:
    """Return each detection as an object. Images that failed are unlabeled."""
    results = Results(path.url)
    builder = LabelsBuilder(path, "detection {}")
    builder.begin_file(path)
    class_indices = {label: builder.add_class(label) for label in results.aspects}
    sizes = get_detection_set(results).images
    image_indices = {name: builder.add_image(name, *size) for name, size in sizes.items() if size}
    row_count = 0
    for table in results.iterate_tables("detections"):
        rows = np.zeros((len(table), len(Column)))
        for column, name, codes in (
            (Column.IMAGE, "image", image_indices),
            (Column.CATEGORY, "label", class_indices),
        ):
            rows[:, column] = encode_names(table[name].combine_chunks().dictionary_encode(), codes)
        rows[:, BOX] = np.column_stack([table[name].to_numpy() for name in BOX_COLUMNS])
        rows[:, Column.VISIBILITY] = np.nan
        rows[:, Column.LINE] = np.arange(len(table)) + row_count
        row_count += len(table)
        if not is_thresholded and len(table):
            if "probability" not in table.column_names or table["probability"].null_count:
                raise InputError(
                    f"{path} was made with --threshold none and has no probabilities, so its weak "
                    "detections would count as objects; detect with a threshold to make labels"
                )
            probabilities = table["probability"].to_numpy()
            rows[:, Column.IGNORE] = probabilities < _MIN_OBJECT_PROBABILITY
            rows = rows[probabilities >= _MIN_IGNORED_PROBABILITY]
        builder.add_rows(rows)
    return builder.build(path, "result").validate()
