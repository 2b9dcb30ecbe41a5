"""A model's default threshold and quality, from its detections on the validation set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, inf
from typing import NamedTuple, Self

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.common.arrays import Array, Float64Array
from fastpyr.core.detectors.probability import ProbabilityCalibration, fit_probability_calibration
from fastpyr.core.metrics.curves import find_score_threshold
from fastpyr.core.metrics.matching import FALSE_POSITIVE, TRUE_POSITIVE, Matches, match_images
from fastpyr.core.training.window_selection import is_misplaced

_MATCH_IOU = 0.5
_MAX_BACKGROUND_WEIGHT = 10.0
_THRESHOLD_GRID_SIZE = 400


class ValidationMetrics(NamedTuple):
    average_precision: float
    precision: float  # at the threshold, as is the recall
    recall: float
    object_count: int


@dataclass(frozen=True, eq=False)
class ValidationResult:
    """A model's detections on the validation images, matched to their labels.

    Negatives come only from the images of `background_mask`. The others may hold unlabeled
    objects, so their false positives are estimated: they count only where they lie on a labeled
    object, and those of the background are repeated to stand for all images.
    """

    matches: Matches
    background_mask: Array
    scores: Float64Array  # of the detections that count, in descending order
    is_correct: Array

    @classmethod
    def from_detections(
        cls,
        detections: Sequence[Detections],
        annotations: Sequence[Annotations],
        background_mask: Array,
    ) -> Self:
        """Match the detections. Each argument has one entry per image."""
        if not background_mask.any():
            background_mask = np.ones(len(detections), bool)
        matches = match_images(detections, annotations)
        ranked = matches.detections
        is_on_object = np.zeros(len(ranked), bool)
        rows_by_image = np.split(
            np.argsort(ranked.image_indices, kind="stable"),
            np.cumsum(list(map(len, detections)))[:-1],
        )
        for rows, image_annotations in zip(rows_by_image, annotations, strict=True):
            is_on_object[rows] = is_misplaced(ranked.boxes[rows], image_annotations, _MATCH_IOU)
        is_correct = matches.outcomes == TRUE_POSITIVE
        is_false = matches.outcomes == FALSE_POSITIVE
        is_background = is_false & ~is_on_object & background_mask[ranked.image_indices]
        weight = min(1 / background_mask.mean(), _MAX_BACKGROUND_WEIGHT)
        counts = np.diff(np.rint(weight * is_background.cumsum()), prepend=0).astype(int)
        counts += is_correct | (is_false & is_on_object)
        return cls(
            matches, background_mask, ranked.scores.repeat(counts), is_correct.repeat(counts)
        )

    @property
    def object_count(self) -> int:
        return len(self.matches.ground_truth.annotations.target_boxes)

    def choose_threshold(self, false_per_image: float | None) -> float:
        """Return the lowest threshold with at most `false_per_image`; for None, that of best F1.

        The result is -inf if the detections are too few to need a threshold.
        """
        if false_per_image is None:
            return self._maximize_f1()
        is_counted = self.background_mask[self.matches.detections.image_indices]
        matches = replace(
            self.matches, outcomes=np.where(is_counted, self.matches.outcomes, TRUE_POSITIVE)
        )
        return find_score_threshold(matches, false_per_image * self.background_mask.mean())

    def _maximize_f1(self) -> float:
        """Return the threshold with the highest F1, where each score is slightly blurred.

        The blur keeps single detections from deciding, and centers the threshold in a gap.
        """
        true_scores = self.scores[self.is_correct]
        if not len(true_scores):
            return float(self.scores.max(initial=-inf))
        score_std = true_scores.std() or self.scores.std() or 1.0
        bandwidth = score_std / len(true_scores) ** (1 / 3)

        def compute_f1(threshold: float) -> float:
            # An algebraic sigmoid gives the same bytes on every CPU, and never saturates.
            margins = (self.scores - threshold) / bandwidth
            weights = 0.5 + 0.5 * margins / np.sqrt(1 + margins * margins)
            return float(2 * weights[self.is_correct].sum() / (weights.sum() + self.object_count))

        thresholds = np.linspace(
            true_scores[-1] - 2 * score_std, true_scores[0], _THRESHOLD_GRID_SIZE
        )
        return float(max(thresholds, key=compute_f1))

    def find_recall_threshold(self, fraction: float) -> float:
        """Return the highest threshold that keeps `fraction` of the true positives."""
        true_scores = self.scores[self.is_correct]
        kept_count = ceil(fraction * len(true_scores))
        return float(np.nextafter(true_scores[kept_count - 1], -inf)) if kept_count else inf

    @property
    def average_precision(self) -> float:
        """The area under the precision envelope, over all recall values."""
        precisions = self.is_correct.cumsum() / np.arange(1, len(self.scores) + 1)
        envelope = np.maximum.accumulate(precisions[::-1])[::-1]
        return float(envelope[self.is_correct].sum()) / max(self.object_count, 1)

    def compute_metrics(self, threshold: float) -> ValidationMetrics:
        """Return the average precision, and precision and recall above `threshold`."""
        reported = self.is_correct[self.scores > threshold]
        return ValidationMetrics(
            average_precision=self.average_precision,
            precision=int(reported.sum()) / max(len(reported), 1),
            recall=int(reported.sum()) / max(self.object_count, 1),
            object_count=self.object_count,
        )

    def fit_calibration(self) -> ProbabilityCalibration | None:
        return fit_probability_calibration(self.scores, self.is_correct)
