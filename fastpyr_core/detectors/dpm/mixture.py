"""A part model's components in the array form that kernels read.

Positions are in a level's own cells, so a window that overhangs the top or left has a negative
one. The root at (y, x) anchors a part at 2 * (y, x) + 1 + its anchor, an octave finer. The 1 is
there because both levels omit their outer ring of cells.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from fastpyr.core.boxes.detections import WINDOW_X
from fastpyr.core.common.arrays import Float32Array, Int32Array
from fastpyr.core.detectors.dpm.cascade import DpmCascade
from fastpyr.core.detectors.dpm.components import MAX_DISPLACEMENT, PART_SIZE, Component
from fastpyr.core.detectors.dpm.filters import QuantizedFilters
from fastpyr.core.kernels.compilation import inline_function

# A root is a level, y, x and component. A window adds each part's displacement along each axis.
WINDOW_COMPONENT = WINDOW_X + 1
ROOT_COLUMN_COUNT = WINDOW_COMPONENT + 1

DISPLACEMENT_COUNT = 2 * MAX_DISPLACEMENT + 1

# The rows of a component's limits on a root's position p, along each axis.
_MIN_POSITION = 0  # p >= this
_MAX_ROOT_OVERHANG = 1  # p <= this + the size of the root level
_MAX_PART_OVERHANG = 2  # 2 * p <= this + the size of the part level


class Mixture(NamedTuple):
    filters: QuantizedFilters  # for each component: its parts, its root, then its proxy filter
    anchors: Int32Array  # (component, part, axis)
    costs: Float32Array  # (component, part, axis, displacement)
    biases: Float32Array  # (component, octave)
    position_limits: Int32Array  # (component, 3, axis)
    remaining_fractions: Float32Array  # (component, stage); see `DpmCascade`
    stage_thresholds: Float32Array  # (component, stage)

    @classmethod
    def from_components(cls, components: Sequence[Component], cascade_threshold: float) -> Self:
        cascades = [
            DpmCascade.from_component(component, cascade_threshold) for component in components
        ]
        filters = [
            weights
            for component, cascade in zip(components, cascades, strict=True)
            for weights in (*component.parts, component.root, cascade.proxy_filter)
        ]
        return cls(
            QuantizedFilters.from_filters(filters),
            np.array([component.anchors for component in components]),
            np.array([component.compute_deformation_costs() for component in components]),
            np.array([component.biases for component in components]),
            _compute_position_limits(components),
            np.array([cascade.remaining_fractions for cascade in cascades], np.float32),
            np.array([cascade.stage_thresholds for cascade in cascades], np.float32),
        )


def _compute_position_limits(components: Sequence[Component]) -> Int32Array:
    """voc-release5 pads levels by the largest root, and keeps roots and anchors inside that."""
    shapes = np.array([component.shape for component in components])
    padding = shapes.max(axis=0) + 1
    min_filter_shape = np.minimum(shapes.min(axis=0), PART_SIZE)
    limits = np.empty((len(components), 3, 2), np.int32)
    limits[:, _MIN_POSITION] = -padding
    limits[:, _MAX_ROOT_OVERHANG] = padding - shapes
    limits[:, _MAX_PART_OVERHANG] = 4 * padding  # not binding where there are no parts
    for index, component in enumerate(components):
        anchors = component.anchors
        if len(anchors):
            max_anchor_shift = (padding + 1 + anchors.min(axis=0)) // 2
            limits[index, _MIN_POSITION] = -np.minimum(padding, max_anchor_shift)
            limits[index, _MAX_PART_OVERHANG] = padding - min_filter_shape - 1 - anchors.max(axis=0)
    return limits


@inline_function
def get_position_range(
    mixture: Mixture, component: int, axis: int, root_level_size: int, part_level_size: int
) -> tuple[int, int]:
    """Return the start and stop of the root positions that a component allows along `axis`."""
    limits = mixture.position_limits[component]
    max_by_root = root_level_size + limits[_MAX_ROOT_OVERHANG, axis]
    max_by_parts = (part_level_size + limits[_MAX_PART_OVERHANG, axis]) >> 1
    return limits[_MIN_POSITION, axis], min(max_by_root, max_by_parts) + 1


@inline_function
def get_part_count(mixture: Mixture) -> int:
    return int(mixture.anchors.shape[1])


@inline_function
def get_filter_index(mixture: Mixture, component: int, part: int) -> int:
    """Return a part's index in `mixture.filters`. The root and the proxy follow the last part."""
    return component * (get_part_count(mixture) + 2) + part


@inline_function
def get_first_part_position(
    mixture: Mixture, component: int, part: int, axis: int, root_position: int
) -> int:
    """Return a part's position along `axis` at its most negative displacement."""
    return int(2 * root_position + 1 + mixture.anchors[component, part, axis] - MAX_DISPLACEMENT)
