"""The early-rejection thresholds of a part model, derived from its weights alone.

HOG at one scale resembles pooled HOG an octave finer. So the parts, placed at their anchors and
pooled onto the root, form one small proxy filter, whose response predicts the total score. What
the real parts gain over the proxy is proportional to their norm, by a factor that is similar in
every model.
"""

from typing import NamedTuple, Self

import numpy as np

from fastpyr.core.common.arrays import Float32Array, Float64Array
from fastpyr.core.detectors.dpm.components import CHANNEL_COUNT, PART_SIZE, Component

# Measured without labels, on VOC 2007 training photos; see docs/algorithms.md.
_MEAN_GAIN = 0.5  # as a multiple of the parts' norm
_GAIN_MARGIN = 0.45  # likewise; covers the variation around the mean
_MEAN_CELL = np.repeat([0.09, 0.17, 0.2, 0.0], [18, 9, 4, 1])


class DpmCascade(NamedTuple):
    """The root is evaluated where the proxy's response plus the bias exceeds stage threshold 0.

    Part p is evaluated where the score so far, plus `remaining_fractions[p + 1]` of the proxy's
    estimate for all parts, exceeds `stage_thresholds[p + 1]`.
    """

    proxy_filter: Float32Array
    remaining_fractions: Float64Array
    stage_thresholds: Float64Array

    @classmethod
    def from_component(cls, component: Component, cascade_threshold: float) -> Self:
        """Build a cascade that accepts nearly all windows that score above the threshold."""
        parts = component.parts.astype(float)
        remaining_energies = _sum_remaining_parts((parts**2).sum(axis=(1, 2, 3)))
        total_energy = remaining_energies[0]
        if not total_energy:
            thresholds = np.full_like(remaining_energies, -np.inf)
            return cls(component.root, remaining_energies, thresholds)
        fractions = remaining_energies / total_energy
        gains = _MEAN_GAIN * fractions + _GAIN_MARGIN * np.sqrt(fractions)
        score_allowances = np.sqrt(total_energy) * gains
        mean_responses = _sum_remaining_parts((parts.sum(axis=(2, 3)) * _MEAN_CELL).sum(axis=1))
        mean_errors = mean_responses - fractions * mean_responses[0]
        thresholds = cascade_threshold - score_allowances - mean_errors
        return cls(_build_proxy_filter(component), fractions, thresholds)


def _sum_remaining_parts(values: Float64Array) -> Float64Array:
    """Return the sum over the parts not yet evaluated, before the root and before each part."""
    return np.cumsum(np.r_[0, values][::-1])[::-1]


def _build_proxy_filter(component: Component) -> Float32Array:
    """Add the parts to the root, blurred over 3x3 displacements because they may move."""
    proxy_filter = component.root.astype(float)
    last_cell = np.array(component.shape) - 1
    cells = np.indices((PART_SIZE, PART_SIZE)).reshape(2, -1).T
    displacements = np.indices((3, 3)).reshape(2, -1).T - 1
    for part, anchor in zip(component.parts, component.anchors, strict=True):
        for displacement in displacements:
            y, x = np.clip((cells + anchor + displacement) // 2, 0, last_cell).T
            weight = 0.25 / 2 ** abs(displacement).sum()
            np.add.at(proxy_filter.T, (x, y), weight * part.reshape(CHANNEL_COUNT, -1).T)
    return proxy_filter.astype(np.float32)
