"""The mapping from a detector's scores to probabilities."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import inf, log
from typing import Any, Self

import numpy as np
lazy from scipy.optimize import minimize

from fastpyr.core.common.arrays import Array, Float32Array, Float64Array
from fastpyr.core.kernels.compilation import kernel
from fastpyr.errors import InputError

_MAX_SEGMENTS = 4
_SAMPLES_PER_SEGMENT = 60  # of the rarer outcome
_MIN_LOGIT_STEP = 1e-3  # keeps the mapping invertible
# Platt smooths the targets with a pseudo-count of 1. Beyond a few samples of an outcome, that
# flattens the slope: held-out detections near probability 0.8 were 85 to 93% correct.
_MAX_FULLY_SMOOTHED_COUNT = 5
_MIN_PSEUDO_COUNT = 0.25


@dataclass(frozen=True)
class ProbabilityCalibration:
    """The log-odds that a detection is correct, as an increasing function of its score.

    The function is linear between the knots (`scores`, `logits`), and beyond the outer knots.
    """

    scores: tuple[float, ...]
    logits: tuple[float, ...]

    def __post_init__(self) -> None:
        if not 2 <= len(self.scores) == len(self.logits):
            raise InputError(
                "a probability calibration needs equally many scores and logits, at least 2; "
                f"got {len(self.scores)} and {len(self.logits)}"
            )
        for name, values in ("scores", self.scores), ("logits", self.logits):
            if not (np.isfinite(values).all() and (np.diff(values) > 0).all()):
                raise InputError(
                    f"a probability calibration's {name} must be finite and increase; got {values}"
                )

    def compute_probabilities(self, scores: Array) -> Float32Array:
        logits = self._score_to_logit.evaluate(scores)
        return _compute_sigmoid(logits).astype(np.float32)

    @cached_property
    def _score_to_logit(self) -> _PiecewiseLinear:
        return _PiecewiseLinear(self.scores, self.logits)

    def compute_threshold(self, probability: float) -> float:
        """Return the score that has `probability`, which is in [0, 1)."""
        if probability == 0:
            return -inf
        logit = log(probability / (1 - probability))
        return float(_PiecewiseLinear(self.logits, self.scores).evaluate(np.array([logit]))[0])

    def shift_scores(self, offset: float) -> Self:
        """Return the calibration for scores that are higher by `offset`."""
        return type(self)(tuple(score + offset for score in self.scores), self.logits)

    def to_dict(self) -> dict[str, Any]:
        return {"scores": list(self.scores), "logits": list(self.logits)}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        return cls(tuple(map(float, record["scores"])), tuple(map(float, record["logits"])))


def fit_probability_calibration(scores: Array, is_correct: Array) -> ProbabilityCalibration | None:
    """Fit a calibration to final scores of validation detections, without ignored detections.

    This is Platt scaling, with more segments where there are enough samples. Return None if no
    detection is correct, or if all scores are equal.
    """
    scores = np.asarray(scores, np.float64)
    is_correct = np.asarray(is_correct, bool)
    positive_count = int(is_correct.sum())
    negative_count = len(scores) - positive_count
    if not positive_count or scores.min() == scores.max():
        return None
    # Smoothed targets keep the slope finite if a threshold separates the samples.
    outcome_counts = np.where(is_correct, positive_count, negative_count)
    pseudo_counts = np.clip(_MAX_FULLY_SMOOTHED_COUNT / outcome_counts, _MIN_PSEUDO_COUNT, 1)
    error_rates = pseudo_counts / (outcome_counts + 2 * pseudo_counts)
    targets = np.where(is_correct, 1 - error_rates, error_rates)
    segment_count = min(positive_count, negative_count) // _SAMPLES_PER_SEGMENT
    # Inner knots follow the correct detections, because the others crowd at the lowest scores.
    fractions = np.linspace(0, 1, min(max(segment_count, 1), _MAX_SEGMENTS) + 1)[1:-1] ** 2
    knots = np.unique([scores.min(), *np.quantile(scores[is_correct], fractions), scores.max()])
    # The parameters are the first knot's logit, and the increase along each segment.
    ramps = np.clip((scores[:, None] - knots[:-1]) / np.diff(knots), 0, 1)
    design = np.column_stack([np.ones(len(scores)), ramps])

    def compute_loss(parameters: Float64Array) -> tuple[float, Float64Array]:
        logits = design @ parameters
        loss = (np.logaddexp(0, logits) - targets * logits).sum()
        return loss, design.T @ (_compute_sigmoid(logits) - targets)

    bounds = [(None, None)] + [(_MIN_LOGIT_STEP, None)] * (len(knots) - 1)
    fit = minimize(compute_loss, np.ones(len(knots)), jac=True, method="L-BFGS-B", bounds=bounds)
    return ProbabilityCalibration(tuple(knots.tolist()), tuple(np.cumsum(fit.x).tolist()))


def _compute_sigmoid(logits: Float64Array) -> Float64Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


class _PiecewiseLinear:
    """Interpolates linearly between knots, and extrapolates the outer segments."""

    def __init__(self, knots_x: tuple[float, ...], knots_y: tuple[float, ...]) -> None:
        self._knots = np.array([knots_x, knots_y], np.float64)

    def evaluate(self, values: Array) -> Float64Array:
        results = np.array(values, np.float64, order="C")
        _interpolate_in_place(self._knots, results.ravel())
        return results


@kernel
def _interpolate_in_place(knots: Float64Array, values: Float64Array) -> None:
    xs, ys = knots[0], knots[1]
    for index, value in enumerate(values):
        segment = 0
        while segment < len(xs) - 2 and xs[segment + 1] < value:
            segment += 1
        slope = (ys[segment + 1] - ys[segment]) / (xs[segment + 1] - xs[segment])
        values[index] = ys[segment] + (value - xs[segment]) * slope
