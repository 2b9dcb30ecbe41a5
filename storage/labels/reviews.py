"""Review files: the crops of a mined set that a user marked as objects or as ignored.

A review is partial. It adds boxes to images, and says nothing about the rest of those images.
"""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.common.arrays import Array, Float64Array
from fastpyr.storage.io.formats import check_format_version, translate_format_errors
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import is_http_url, is_remote
from fastpyr.storage.labels.layout import get_image_locations
from fastpyr.storage.labels.names import fold_class_name, format_truncated_list
from fastpyr.storage.labels.paths import LabelPath
lazy from fastpyr.core.boxes.geometry import compute_iou

logger = logging.getLogger(__name__)

FORMAT = "fastpyr-review"
VERSION = 1
_FORMAT_ENTRY = re.compile(rf'"format"\s*:\s*"{FORMAT}"')
_DUPLICATE_IOU = 0.5


class Mark(NamedTuple):
    image: str  # its name in the mined set
    location: str  # as `get_image_locations` gives it
    label: str
    box: tuple[float, ...]  # x, y, width, height
    is_object: bool  # else the box is ignored


@dataclass(frozen=True)
class Review:
    """The marks of any number of review files. Of two marks on one object, the later applies."""

    marks: tuple[Mark, ...] = ()

    def __len__(self) -> int:
        return len(self.marks)

    def select_marks(self, label: str) -> list[Mark]:
        key = fold_class_name(label)
        return [mark for mark in self.marks if fold_class_name(mark.label) == key]

    def match_classes(self, labels: Sequence[str]) -> Review:
        """Return the marks for a job on the classes `labels`, and log those of other classes.

        If the job and the review have one class each, they are taken to be the same.
        """
        keys = set(map(fold_class_name, labels))
        marked_labels = {fold_class_name(mark.label): mark.label for mark in self.marks}
        other_labels = [label for key, label in marked_labels.items() if key not in keys]
        if not other_labels:
            return self
        if len(labels) == len(marked_labels) == 1:
            logger.warning("Taking the review marks of %r for %r.", other_labels[0], labels[0])
            return Review(tuple(mark._replace(label=labels[0]) for mark in self.marks))
        logger.warning("Leaving out the review marks of %s.", format_truncated_list(other_labels))
        return self

    def add_marks(
        self, label: str, refs: Sequence[ImageRef], annotations: Sequence[Annotations]
    ) -> list[Annotations]:
        """Return the `annotations` of each of `refs`, with the marks of the class appended.

        A mark on an object that is already labeled is left out. Marks on other images are logged.
        """
        marks = self.select_marks(label)
        marks_by_image = _match_marks(marks, refs)
        matched = {mark for group in marks_by_image.values() for mark in group}
        if unmatched := [mark.location for mark in marks if mark not in matched]:
            logger.warning(
                "%d review marks of %r are on images that are not among these inputs: %s",
                len(unmatched),
                label,
                format_truncated_list(dict.fromkeys(unmatched)),
            )
        result = list(annotations)
        for index, image_marks in marks_by_image.items():
            for mark in reversed(image_marks):
                result[index] = _append_mark(result[index], mark)
        return result

    def find_marked_boxes(
        self,
        label: str,
        refs: Mapping[str, ImageRef],
        image_names: Array,
        boxes: Float64Array,
        min_iou: float,
    ) -> Array:
        """Return a mask of the `boxes` that overlap a mark. `refs` maps each of `image_names`."""
        names = list(refs)
        marks_by_image = _match_marks(self.select_marks(label), list(refs.values()))
        marked_boxes = {
            names[index]: np.array([mark.box for mark in marks])
            for index, marks in marks_by_image.items()
        }
        is_marked = np.zeros(len(boxes), bool)
        for row, name in enumerate(image_names.tolist()):
            if name in marked_boxes:
                is_marked[row] = compute_iou(boxes[[row]], marked_boxes[name]).max() >= min_iou
        return is_marked


def _append_mark(annotations: Annotations, mark: Mark) -> Annotations:
    box = np.array([mark.box])
    if (compute_iou(box, annotations.boxes[~annotations.region]) >= _DUPLICATE_IOU).any():
        return annotations
    return Annotations(
        np.vstack([annotations.boxes, box]),
        np.append(annotations.ignore, not mark.is_object),
        np.append(annotations.region, False),
    )


def _match_marks(marks: Sequence[Mark], refs: Sequence[ImageRef]) -> dict[int, list[Mark]]:
    """Group the marks by index into `refs`. Names alone do not match: sources often share them."""
    if not marks:
        return {}
    # Names need not be unique among several sources.
    locations = [get_image_locations([ref])[ref.name] for ref in refs]
    indices_by_location = defaultdict(list)
    indices_by_file_name = defaultdict(list)
    for index, location in enumerate(locations):
        indices_by_location[location].append(index)
        indices_by_file_name[location.rpartition("/")[2]].append(index)
    marks_by_image = defaultdict(list)
    for mark in marks:
        indices = indices_by_location.get(mark.location, [])
        if is_http_url(mark.location) and len(indices) > 1:  # the URLs differ in their queries
            indices = [index for index in indices if refs[index].name == mark.image]
        elif not indices and _is_moved(mark.location):
            # The image's name, below a directory with the name of its source.
            parts = mark.location.split("/")[-mark.image.count("/") - 2 :]
            suffix = "/" + "/".join(parts)
            candidates = indices_by_file_name.get(parts[-1], [])
            indices = [index for index in candidates if locations[index].endswith(suffix)]
            if len({locations[index] for index in indices}) > 1:
                continue
        for index in indices:
            marks_by_image[index].append(mark)
    return marks_by_image


def _is_moved(location: str) -> bool:
    """Return whether a local image file, or the archive or video that held it, is gone."""
    path = Path(location)
    return not is_remote(location) and not any(file.is_file() for file in (path, *path.parents))


def is_review_file(path: LabelPath) -> bool:
    return path.is_file() and _FORMAT_ENTRY.search(path.read_head()) is not None


def read_marks(path: LabelPath) -> list[Mark]:
    with translate_format_errors(str(path), "a review file"):
        record = json.loads(path.read_text())
        check_format_version(record, path.url, VERSION, FORMAT)
        return [_parse_mark(entry) for entry in record["marks"]]


def _parse_mark(entry: Mapping[str, Any]) -> Mark:
    for key in "image", "location", "label":
        if not isinstance(entry[key], str):
            raise TypeError(f"{key} must be a string; got {entry[key]!r}")
    if entry["mark"] not in ("object", "ignore"):
        raise ValueError(f"mark must be object or ignore; got {entry['mark']!r}")
    box = tuple(map(float, entry["box"]))
    if len(box) != 4 or not np.isfinite(box).all() or min(box[2:]) <= 0:
        raise ValueError(f"box must be x, y and a positive width and height; got {box}")
    return Mark(entry["image"], entry["location"], entry["label"], box, entry["mark"] == "object")
