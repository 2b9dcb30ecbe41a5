"""The object sizes that a fixed camera or microscope shows, and a penalty for boxes of others."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf, isfinite
from typing import Any, Self

import numpy as np

from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.geometry import HEIGHT, Y, compute_areas
from fastpyr.core.common.arrays import Float64Array, Size
from fastpyr.errors import InputError

_MIN_BOX_COUNT = 30
_TAIL_FRACTION = 0.02  # of the labeled boxes, below and again above the usual range
_MIN_SIZE_STD = 0.1  # relative; a detector's boxes vary this much on one object
_MAX_PERSPECTIVE_STD_RATIO = 0.7  # of the sizes' deviation with a slope to that without
# In standard deviations of the scores: for each one of the sizes, and in all.
_PENALTY_RATE = 2.0
_MAX_PENALTY = 3.0


@dataclass(frozen=True)
class SizePrior:
    """A box's size, the root of its area, is expected to be `intercept + slope * bottom`.

    The slope models objects on a ground plane. Images of another size are from another camera, so
    the prior does not apply to them.
    """

    image_size: Size
    intercept: float
    slope: float
    min_ratio: float  # the usual range of a size over the expected one
    max_ratio: float
    ratio_std: float

    def __post_init__(self) -> None:
        has_valid_ratios = 0 < self.min_ratio <= self.max_ratio < inf and 0 < self.ratio_std < inf
        if not (has_valid_ratios and isfinite(self.intercept) and isfinite(self.slope)):
            raise InputError(f"a size prior must be finite, with positive ratios; got {self}")

    def penalize(self, detections: Detections, image_size: Size, score_std: float) -> Detections:
        """Lower the scores of the boxes outside the usual range, and sort again."""
        if image_size != self.image_size:
            return detections
        ratios = _compute_size_ratios(detections.boxes, self.intercept, self.slope)
        excess = np.maximum(ratios / self.max_ratio, self.min_ratio / ratios) - 1
        penalties = np.clip(_PENALTY_RATE * excess / self.ratio_std, 0, _MAX_PENALTY)
        scores = (detections.scores - score_std * penalties).astype(np.float32)
        return replace(detections, scores=scores).sort_by_score()

    def to_dict(self) -> dict[str, Any]:
        return {
            "image_size": list(self.image_size),
            "line": [self.intercept, self.slope],
            "ratios": [self.min_ratio, self.max_ratio],
            "ratio_std": self.ratio_std,
        }

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        height, width = record["image_size"]
        intercept, slope = record["line"]
        min_ratio, max_ratio = record["ratios"]
        return cls((height, width), intercept, slope, min_ratio, max_ratio, record["ratio_std"])


def fit_size_prior(boxes: Float64Array, image_size: Size) -> SizePrior | None:
    """Return the prior of labeled `boxes` on images of `image_size`; None if they are too few."""
    if len(boxes) < _MIN_BOX_COUNT:
        return None
    sizes = _compute_sizes(boxes)
    flat = _build_prior(boxes, image_size, float(np.median(sizes)), 0.0)
    # A line through the medians of the outer thirds resists outliers.
    bottoms = boxes[:, Y] + boxes[:, HEIGHT]
    far_rows, _, near_rows = np.array_split(np.argsort(bottoms, kind="stable"), 3)
    size_rise, bottom_rise = (
        float(np.median(values[near_rows]) - np.median(values[far_rows]))
        for values in (sizes, bottoms)
    )
    if min(size_rise, bottom_rise) <= 0:
        return flat
    slope = size_rise / bottom_rise
    sloped = _build_prior(boxes, image_size, float(np.median(sizes - slope * bottoms)), slope)
    return sloped if sloped.ratio_std < _MAX_PERSPECTIVE_STD_RATIO * flat.ratio_std else flat


def _build_prior(
    boxes: Float64Array, image_size: Size, intercept: float, slope: float
) -> SizePrior:
    ratios = _compute_size_ratios(boxes, intercept, slope)
    fractions = [_TAIL_FRACTION, 0.16, 0.84, 1 - _TAIL_FRACTION]
    min_ratio, low, high, max_ratio = np.quantile(ratios, fractions).tolist()
    ratio_std = max((high - low) / (high + low), _MIN_SIZE_STD)
    return SizePrior(image_size, intercept, slope, min_ratio, max_ratio, ratio_std)


def _compute_sizes(boxes: Float64Array) -> Float64Array:
    return np.sqrt(np.maximum(compute_areas(boxes), 1))


def _compute_size_ratios(boxes: Float64Array, intercept: float, slope: float) -> Float64Array:
    expected_sizes = np.maximum(intercept + slope * (boxes[:, Y] + boxes[:, HEIGHT]), 1)
    return _compute_sizes(boxes) / expected_sizes
