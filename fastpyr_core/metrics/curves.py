"""Miss-rate and precision-recall curves, and the metrics that summarize them."""

from dataclasses import dataclass
from math import floor, inf
from typing import Self

import numpy as np

from fastpyr.core.common.arrays import Array, Float64Array, Int32Array
from fastpyr.core.kernels.compilation import allocating_kernel
from fastpyr.core.metrics.matching import FALSE_POSITIVE, TRUE_POSITIVE, Matches

_REFERENCE_RATES = 10 ** np.linspace(-2, 0, 9)  # false positives per image
_ROUNDING_TOLERANCE = 1e-9  # a rate of 0.29 allows 29 false positives in 100 images, not 28.999


@dataclass(frozen=True, eq=False)
class Curve:
    """Cumulative counts of true and false positives, at each score where recall increases."""

    scores: Float64Array
    true_positive_counts: Array
    false_positive_counts: Array
    object_count: int
    image_count: int

    @classmethod
    def from_matches(
        cls, matches: Matches, weights: Array | None = None, split_ties: bool = False
    ) -> Self:
        """Compute the curve. `weights` is the number of times that each image counts.

        No threshold separates equal scores, so they form one point unless `split_ties` is set.
        """
        detections = matches.detections
        ground_truth = matches.ground_truth
        if weights is None:
            weights = np.ones(ground_truth.image_count, np.int64)
        rows, true_counts, false_counts = _accumulate_outcomes(
            detections.image_indices, detections.scores, matches.outcomes, weights, split_ties
        )
        object_count = int(
            weights[ground_truth.image_indices[~ground_truth.annotations.ignore]].sum()
        )
        image_count = int(weights.sum())
        return cls(detections.scores[rows], true_counts, false_counts, object_count, image_count)

    @property
    def recall(self) -> Float64Array:
        return np.asarray(self.true_positive_counts / self.object_count)

    @property
    def precision(self) -> Float64Array:
        return np.asarray(
            self.true_positive_counts / (self.true_positive_counts + self.false_positive_counts)
        )

    @property
    def false_per_image(self) -> Float64Array:
        return np.asarray(self.false_positive_counts / self.image_count)

    def compute_miss_rates(self, rates: Array) -> Float64Array:
        """Return the fraction of objects missed at each rate of false positives per image."""
        max_false_counts = rates * self.image_count + _ROUNDING_TOLERANCE
        indices = np.searchsorted(self.false_positive_counts, max_false_counts, side="right")
        return np.asarray(1 - np.append(0, self.recall)[indices])

    def compute_log_average_miss_rate(self) -> float:
        """Return the geometric mean of the miss rates from 0.01 to 1 false positive per image."""
        miss_rates = np.maximum(self.compute_miss_rates(_REFERENCE_RATES), 1e-10)
        return float(np.exp(np.log(miss_rates).mean()))

    def interpolate_precisions(self, recalls: Array) -> Float64Array:
        """Return the maximum precision at or above each recall; 0 if it is not reached."""
        envelope = np.maximum.accumulate(self.precision[::-1])[::-1]
        return np.asarray(np.append(envelope, 0)[np.searchsorted(self.recall, recalls)])

    def compute_ap_11_point(self) -> float:
        """Return the average precision of VOC 2007."""
        return float(self.interpolate_precisions(np.arange(11) / 10).mean())

    def compute_ap_all_point(self) -> float:
        """Return the average precision of VOC 2010: the area under the precision envelope."""
        return float(
            np.sum(self.interpolate_precisions(self.recall) * np.diff(self.recall, prepend=0))
        )


def find_score_threshold(matches: Matches, false_per_image: float) -> float:
    """Return the lowest threshold with at most this rate of false positives; it may be -inf."""
    max_false_count = floor(
        false_per_image * matches.ground_truth.image_count + _ROUNDING_TOLERANCE
    )
    false_scores = matches.detections.scores[matches.outcomes == FALSE_POSITIVE]
    return float(false_scores[max_false_count]) if max_false_count < len(false_scores) else -inf


@allocating_kernel
def _accumulate_outcomes(
    image_indices: Int32Array,
    scores: Float64Array,
    outcomes: Array,
    weights: Array,
    split_ties: bool,
) -> tuple[Array, Array, Array]:
    """Return the row, true-positive count and false-positive count of each point."""
    capacity = np.count_nonzero(outcomes == TRUE_POSITIVE)
    rows = np.empty(capacity, np.int64)
    true_counts = np.empty(capacity, np.int64)
    false_counts = np.empty(capacity, np.int64)
    point_count = true_count = false_count = previous_true_count = 0
    for row in range(len(scores)):
        weight = weights[image_indices[row]]
        true_count += weight * (outcomes[row] == TRUE_POSITIVE)
        false_count += weight * (outcomes[row] == FALSE_POSITIVE)
        is_tied = not split_ties and row + 1 < len(scores) and scores[row + 1] == scores[row]
        if true_count > previous_true_count and not is_tied:
            rows[point_count] = row
            true_counts[point_count] = true_count
            false_counts[point_count] = false_count
            point_count += 1
            previous_true_count = true_count
    return rows[:point_count], true_counts[:point_count], false_counts[:point_count]
