"""Greedy matching of detections to ground-truth objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.geometry import compute_overlap
from fastpyr.core.common.arrays import Array, Float64Array, Int32Array
from fastpyr.core.kernels.compilation import allocating_kernel, inline_function, kernel

# The outcomes of a detection.
TRUE_POSITIVE = 1
FALSE_POSITIVE = 0
DISCARDED = -1

_UNMATCHED = -1


class MatchingRule(IntEnum):
    """How a detection is matched. Under every rule, detections go by descending score."""

    CALTECH = 0  # to the best unmatched object; else discarded if mostly inside an ignored box
    VOC = 1  # to the best object, matched or not; a second match is a false positive
    COCO = 2  # as CALTECH, but an ignored object that is not a region takes one detection, by IoU


@dataclass(frozen=True, eq=False)
class RankedDetections:
    """The detections of many images, by descending score, then by image."""

    image_indices: Int32Array
    boxes: Float64Array
    scores: Float64Array

    @classmethod
    def sort_in_place(
        cls, image_indices: Int32Array, boxes: Float64Array, scores: Float64Array
    ) -> Self:
        """Sort the arguments in place, one column at a time, because a copy may not fit."""
        order = np.lexsort((image_indices, -scores))
        columns: list[Array] = [image_indices, scores, *boxes.T]
        for column in columns:
            column[:] = column[order]
        return cls(image_indices, boxes, scores)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: slice | Array) -> Self:
        return type(self)(self.image_indices[rows], self.boxes[rows], self.scores[rows])

    def compute_ranks_in_image(self) -> Int32Array:
        """Return the zero-based rank of each detection within its image."""
        ranks: Int32Array = _count_previous_rows(
            self.image_indices, int(self.image_indices.max(initial=0)) + 1
        )
        return ranks


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """The objects of many images. Those of image i are rows `starts[i]` to `starts[i + 1]`."""

    annotations: Annotations
    starts: Array

    @property
    def image_count(self) -> int:
        return len(self.starts) - 1

    @property
    def image_indices(self) -> Array:
        """The image index of each object."""
        return np.repeat(np.arange(self.image_count), np.diff(self.starts))

    def __getitem__(self, image_index: int) -> Annotations:
        return self.annotations[self.starts[image_index] : self.starts[image_index + 1]]


@dataclass(frozen=True, eq=False)
class Matches:
    """The outcome of each detection, and the detection matched to each object."""

    detections: RankedDetections
    ground_truth: GroundTruth
    outcomes: Array  # TRUE_POSITIVE, FALSE_POSITIVE or DISCARDED, for each detection
    matched_rows: Array  # for each object, the row of the detection matched to it, or -1


class _Targets(NamedTuple):
    """The ground truth and the rule, as the kernel reads them."""

    starts: Array
    boxes: Float64Array
    is_ignored: Array
    is_region: Array  # overlaps are over the detection's area, and any number may match
    is_voc: bool


def match_detections(
    detections: RankedDetections,
    ground_truth: GroundTruth,
    rule: MatchingRule = MatchingRule.CALTECH,
) -> Matches:
    """Match detections to the objects that they overlap by at least 0.5."""
    return match_at_thresholds(detections, ground_truth, rule, np.array([0.5]))[0]


def match_at_thresholds(
    detections: RankedDetections,
    ground_truth: GroundTruth,
    rule: MatchingRule,
    min_overlaps: Float64Array,
) -> list[Matches]:
    """Match at each of `min_overlaps` in one pass, because fetching objects dominates the time."""
    image_indices = detections.image_indices
    image_count = ground_truth.image_count
    if len(detections) and not 0 <= image_indices.min() <= image_indices.max() < image_count:
        raise ValueError(
            f"image indices must be in [0, {image_count}); "
            f"got {image_indices.min()} to {image_indices.max()}"
        )
    objects = ground_truth.annotations
    is_region = objects.ignore if rule is MatchingRule.CALTECH else objects.region
    targets = _Targets(
        ground_truth.starts, objects.boxes, objects.ignore, is_region, rule is MatchingRule.VOC
    )
    outcomes = np.empty((len(min_overlaps), len(detections)), np.int8)
    matched_rows = np.full((len(objects), len(min_overlaps)), _UNMATCHED, np.int32)
    _match_greedily(image_indices, detections.boxes, targets, min_overlaps, outcomes, matched_rows)
    return [
        Matches(detections, ground_truth, outcomes[index], matched_rows[:, index])
        for index in range(len(min_overlaps))
    ]


def match_images(
    detections: Sequence[Detections],
    annotations: Sequence[Annotations],
    rule: MatchingRule = MatchingRule.CALTECH,
) -> Matches:
    """Match the detections and annotations of one or more images that are held in memory."""
    if len(detections) != len(annotations):
        raise ValueError(
            "detections and annotations must have equal lengths; "
            f"got {len(detections)} and {len(annotations)}"
        )
    ranked = RankedDetections.sort_in_place(
        np.repeat(np.arange(len(detections), dtype=np.int32), list(map(len, detections))),
        np.concatenate([image.boxes for image in detections], dtype=np.float64),
        np.concatenate([image.scores for image in detections], dtype=np.float64),
    )
    objects = Annotations(
        np.concatenate([image.boxes for image in annotations]),
        np.concatenate([image.ignore for image in annotations]),
        np.concatenate([image.region for image in annotations]),
    )
    return match_detections(
        ranked, GroundTruth(objects, np.cumsum([0, *map(len, annotations)])), rule
    )


@allocating_kernel
def _count_previous_rows(image_indices: Int32Array, image_count: int) -> Int32Array:
    counts = np.zeros(image_count, np.int32)
    ranks = np.empty_like(image_indices)
    for row, image_index in enumerate(image_indices):
        ranks[row] = counts[image_index]
        counts[image_index] += 1
    return ranks


@inline_function
def _find_best_object(
    box: Float64Array,
    targets: _Targets,
    start: int,
    stop: int,
    min_overlap: float,
    matched_rows: Int32Array,
) -> int:
    """Return the object to match to `box`. A preferred object wins, then the larger overlap."""
    best_object = _UNMATCHED
    best_key = (False, 0.0)
    for index in range(start, stop):
        is_region = targets.is_region[index]
        if matched_rows[index] != _UNMATCHED and not (targets.is_voc or is_region):
            continue
        overlap = compute_overlap(box, targets.boxes[index], is_region)
        is_preferred = not (is_region if targets.is_voc else targets.is_ignored[index])
        if overlap >= min_overlap and (is_preferred, overlap) >= best_key:
            best_object = index
            best_key = (is_preferred, overlap)
    return best_object


@kernel
def _match_greedily(
    image_indices: Int32Array,
    boxes: Float64Array,
    targets: _Targets,
    min_overlaps: Float64Array,
    outcomes: Array,
    matched_rows: Int32Array,
) -> None:
    for row, image_index in enumerate(image_indices):
        box = boxes[row]
        start, stop = targets.starts[image_index], targets.starts[image_index + 1]
        max_overlap = 0.0
        for index in range(start, stop):
            overlap = compute_overlap(box, targets.boxes[index], targets.is_region[index])
            max_overlap = max(max_overlap, overlap)
        for step, min_overlap in enumerate(min_overlaps):
            step_rows = matched_rows[:, step]
            best_object = _UNMATCHED
            if max_overlap >= min_overlap:
                best_object = _find_best_object(box, targets, start, stop, min_overlap, step_rows)
            if best_object == _UNMATCHED:
                outcomes[step, row] = FALSE_POSITIVE
                continue
            is_first_match = step_rows[best_object] == _UNMATCHED
            if is_first_match:
                step_rows[best_object] = row
            if targets.is_ignored[best_object]:
                outcomes[step, row] = DISCARDED
            else:
                outcomes[step, row] = TRUE_POSITIVE if is_first_match else FALSE_POSITIVE
