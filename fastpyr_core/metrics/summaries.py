"""COCO's average precision, and bootstrap samples for confidence intervals."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastpyr.core.common.arrays import Array, Float64Array
from fastpyr.core.metrics.curves import Curve
from fastpyr.core.metrics.matching import (
    GroundTruth,
    Matches,
    MatchingRule,
    RankedDetections,
    match_at_thresholds,
)

# Computed as in pycocotools, so that a recall of exactly 0.07 rounds to the same side.
_COCO_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_COCO_RECALLS = np.linspace(0, 1, 101)
_COCO_MAX_DETECTIONS = 100  # per image


@dataclass(frozen=True, eq=False)
class CocoMatches:
    """The top 100 detections of each image, matched at each of COCO's ten IoU thresholds."""

    by_threshold: list[Matches]

    @classmethod
    def from_detections(cls, detections: RankedDetections, ground_truth: GroundTruth) -> Self:
        is_counted = detections.compute_ranks_in_image() < _COCO_MAX_DETECTIONS
        if not is_counted.all():
            detections = detections[is_counted]
        return cls(
            match_at_thresholds(detections, ground_truth, MatchingRule.COCO, _COCO_IOU_THRESHOLDS)
        )

    def compute_average_precisions(self, weights: Array | None = None) -> Float64Array:
        """Return the average precision at each IoU threshold. Their mean is COCO's AP."""
        curves = (
            Curve.from_matches(matches, weights, split_ties=True) for matches in self.by_threshold
        )
        return np.array([curve.interpolate_precisions(_COCO_RECALLS).mean() for curve in curves])


def iterate_bootstrap_weights(image_count: int, sample_count: int) -> Iterator[Array]:
    """Yield how often each image is drawn in each bootstrap sample. The seed is fixed."""
    rng = np.random.default_rng(0)
    for _ in range(sample_count):
        yield np.bincount(rng.integers(image_count, size=image_count), minlength=image_count)
