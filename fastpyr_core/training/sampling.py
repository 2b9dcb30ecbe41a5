"""Training windows, extracted from the same kind of pyramid that detection scans.

Mined negatives have the slight blur of approximated levels. Positives from exact channels would
not, and the trees would learn that difference instead of the object.
"""

from dataclasses import replace
from math import log2

import numpy as np

from fastpyr.core.boxes.detections import Detections
from fastpyr.core.common.arrays import Float64Array, Int32Array, UInt8Array
from fastpyr.core.detectors.boosted.window import Window
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.power_law import SCALES_PER_OCTAVE, ScaleResponse, measure_response
from fastpyr.core.pyramid.spec import LevelRange, PyramidSpec

_BORDER_CELLS = 6  # around a window, so that its cells are computed from real neighbors
_MAX_SHIFT_CELLS = 0.5  # the largest offset between an object and the nearest window


def jitter_box(
    box: Float64Array, window: Window, spec: PyramidSpec, rng: np.random.Generator
) -> Float64Array:
    """Return `box`, shifted and rescaled by up to half a step of the scan."""
    cell_side = box[3] / window.object_size[0] * spec.schedule.cell
    shift = rng.uniform(-_MAX_SHIFT_CELLS, _MAX_SHIFT_CELLS, 2) * cell_side
    center = box[:2] + box[2:] / 2 + shift
    sides = box[2:] * 2 ** (rng.uniform(-0.5, 0.5) / spec.schedule.per_octave)
    return np.concatenate([center - sides / 2, sides])


def _crop_window(
    rgb: UInt8Array, box: Float64Array, window: Window, spec: PyramidSpec, scale: float
) -> tuple[UInt8Array, Float64Array]:
    """Return a crop whose cell grid at `scale` centers a window on `box`, and the box in it."""
    cell_counts = np.array(window.shape[::-1]) + 2 * _BORDER_CELLS
    sides = cell_counts * spec.schedule.cell / scale
    corner = box[:2] + box[2:] / 2 - sides / 2
    # At the image border the crop loses whole cells, which keeps its grid aligned.
    cell_side = spec.schedule.cell / scale
    clipped_cell_counts = np.floor(np.maximum(-corner, 0) / cell_side + 0.5)
    left, top = np.rint(np.maximum(corner + clipped_cell_counts * cell_side, 0)).astype(int)
    right, bottom = np.rint(corner + sides).astype(int)
    return rgb[top:bottom, left:right], box - [left, top, 0, 0]


def extract_window(
    rgb: UInt8Array, box: Float64Array, window: Window, spec: PyramidSpec
) -> UInt8Array:
    """Return the cells of the window that best matches `box`, which has the window's aspect."""
    level_index = round(spec.schedule.per_octave * log2(box[3] / window.object_size[0]))
    crop, box = _crop_window(rgb, box, window, spec, spec.schedule.get_nominal_scale(level_index))
    pyramid = Pyramid.from_image(crop, spec, LevelRange(level_index, level_index, (0.01, 0.01)))
    # A truncated object may need more padding than the scan has.
    padded_window = replace(window, pad=(window.shape[0] - 1, window.shape[1] - 1))
    location = padded_window.find_nearest_windows(box[None], pyramid.levels[0], pyramid.size)
    cells: UInt8Array = padded_window.extract_cells(pyramid, location)[0]
    return cells


def measure_object_response(
    rgb: UInt8Array, box: Float64Array, window: Window, spec: PyramidSpec
) -> ScaleResponse:
    """Return the channel means around `box` over two octaves, from the scale that detects it."""
    scale = window.object_size[0] / box[3]
    crop, _ = _crop_window(rgb, box, window, spec, scale)
    first_index = max(round(-SCALES_PER_OCTAVE * log2(scale)), 0)
    level_indices = range(first_index, first_index + 2 * SCALES_PER_OCTAVE + 1, 2)
    scales, means = measure_response(crop, spec.channels, spec.schedule.cell, level_indices)
    return ScaleResponse(scales / scales[0], means)


def sample_random_windows(
    pyramid: Pyramid, window: Window, span: LevelRange, count: int, rng: np.random.Generator
) -> Detections:
    """Return up to `count` distinct windows, drawn uniformly over the levels."""
    levels = pyramid.spec.get_levels(pyramid.size, span)
    position_counts = np.reshape([level.shape for level in levels], (-1, 2)) + 1
    position_counts += 2 * np.array(window.pad) - window.shape
    usable_rows = np.flatnonzero((position_counts > 0).all(axis=1))
    windows: Int32Array = np.empty((0, 3), np.int32)
    if len(usable_rows):
        rows = rng.choice(usable_rows, count)
        level_indices = np.array([level.index for level in levels])[rows]
        samples = np.column_stack([level_indices, rng.integers(position_counts[rows])])
        windows = rng.permutation(np.unique(samples, axis=0)).astype(np.int32)
    boxes = window.compute_boxes(windows, levels, pyramid.size)
    return Detections("", boxes, np.zeros(len(windows), np.float32), windows)
