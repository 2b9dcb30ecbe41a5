"""Box voting, and the score penalty for boxes that the image border truncates."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.geometry import HEIGHT, WIDTH, X, Y
from fastpyr.core.boxes.nms import Overlap, exceeds_overlap, find_suppressors
from fastpyr.core.common.arrays import Array, Float32Array, Float64Array, Int32Array, Size
from fastpyr.core.kernels.compilation import kernel

_MIN_VOTER_IOU = 0.4  # with the retained box
_VOTING_RANGE_STDS = 6  # a box's weight falls to 0 this far below the retained box's score
_TOTAL_WEIGHT = 4  # the column after the weighted sums of x, y, width and height

_BORDER_CLEARANCE = 0.1  # required on the left and right, as a fraction of the box's width
_TRUNCATION_PENALTY = 5.0
_MIN_SCORE_FACTOR = 0.1


class NmsSettings(NamedTuple):
    threshold: float
    overlap: Overlap
    voting_std: float = 0.0  # the standard deviation of candidates' scores; 0 disables voting


def suppress_and_vote(candidates: Detections, nms: NmsSettings) -> Detections:
    """Apply NMS, and move each retained box to the weighted mean of the boxes it suppresses."""
    suppressor_rows = find_suppressors(candidates.boxes, nms.threshold, nms.overlap)
    if not nms.voting_std:
        return candidates[(suppressor_rows == np.arange(len(candidates))).nonzero()[0]]
    boxes = np.ascontiguousarray(candidates.boxes)
    sums = np.zeros((len(boxes), _TOTAL_WEIGHT + 1))
    means = np.empty_like(boxes)
    retained = np.empty(len(boxes), np.intp)
    score_range = _VOTING_RANGE_STDS * nms.voting_std
    scores = candidates.scores
    count = _average_boxes(boxes, scores, suppressor_rows, score_range, sums, means, retained)
    rows = retained[:count]
    windows = candidates.windows.take(rows, axis=0)
    return Detections(candidates.label, means[:count].copy(), scores.take(rows), windows)


@kernel
def _average_boxes(
    boxes: Float64Array,
    scores: Float32Array,
    suppressor_rows: Int32Array,
    score_range: float,
    sums: Float64Array,
    means: Float64Array,
    retained: Array,
) -> int:
    """Write the mean and the row of each retained box, and return their count."""
    for row in range(len(boxes)):
        target = suppressor_rows[row]
        if row == target or exceeds_overlap(
            boxes[row], boxes[target], _MIN_VOTER_IOU, Overlap.UNION.value
        ):
            weight = max(1 - (scores[target] - scores[row]) / score_range, 0.0) ** 2
            for column in range(4):
                sums[target, column] += weight * boxes[row, column]
            sums[target, _TOTAL_WEIGHT] += weight
    count = 0
    for row in range(len(boxes)):
        if suppressor_rows[row] == row:
            for column in range(4):
                means[count, column] = sums[row, column] / sums[row, _TOTAL_WEIGHT]
            retained[count] = row
            count += 1
    return count


def penalize_truncated_boxes(detections: Detections, image_size: Size) -> Detections:
    """Multiply each positive score by `max(1 - 5 * outside_fraction, 0.1)`, and sort again.

    A truncated object lacks part of its evidence, and many data sets leave it unlabeled.
    """
    scores = detections.scores.copy()
    if not _apply_penalties(np.ascontiguousarray(detections.boxes), *image_size, scores):
        return detections
    return replace(detections, scores=scores).sort_by_score()


@kernel
def _apply_penalties(
    boxes: Float64Array, image_height: int, image_width: int, scores: Float32Array
) -> bool:
    """Update `scores` in place, and return whether any changed."""
    changed = False
    for row in range(len(boxes)):
        x, y, width, height = boxes[row, X], boxes[row, Y], boxes[row, WIDTH], boxes[row, HEIGHT]
        horizontal_gap = min(x, image_width - x - width) / width
        vertical_gap = min(y, image_height - y - height) / height
        outside_fraction = max(_BORDER_CLEARANCE - horizontal_gap, 0.0) + max(-vertical_gap, 0.0)
        if outside_fraction > 0 and scores[row] > 0:
            scores[row] *= max(1 - _TRUNCATION_PENALTY * outside_fraction, _MIN_SCORE_FACTOR)
            changed = True
    return changed
