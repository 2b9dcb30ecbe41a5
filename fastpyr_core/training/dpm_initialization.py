"""Initialization of a part model: root shapes, the orientation of each object, part anchors."""

from dataclasses import replace
from math import inf

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import zoom

from fastpyr.core.common.arrays import Array, Float64Array, Size, UInt8Array
from fastpyr.core.detectors.dpm.components import MAX_ROOT_SIDE, PART_SIZE, Component, mirror_cells

MIN_ROOT_AREA = 3000  # pixels
_MAX_ROOT_AREA = 5000
_ORIENTATION_RESTARTS = 25
_ORIENTATION_ITERATIONS = 30
_ANCHOR_RESTARTS = 10
_ANCHOR_MOVES_PER_PART = 5
_PART_FILTER_NORM = 0.1
_INITIAL_QUADRATIC_COST = 0.01


def group_by_aspect(boxes: Float64Array, group_count: int) -> Array:
    """Return each box's index among `group_count` groups of equal size, the widest first."""
    order = np.argsort(boxes[:, 3] / boxes[:, 2], kind="stable")
    return np.asarray(np.argsort(order) * group_count // len(boxes))


def choose_root_shape(boxes: Float64Array, area: float, cell: int) -> Size:
    """Return a shape in cells with the median aspect of `boxes`, and about `area` pixels."""
    area = np.clip(area, MIN_ROOT_AREA, _MAX_ROOT_AREA)
    height_to_width = np.median(boxes[:, 3] / boxes[:, 2])
    sides = np.sqrt([area * height_to_width, area / height_to_width]) / cell
    height, width = np.clip(np.rint(sides), PART_SIZE // 2, MAX_ROOT_SIDE).astype(int).tolist()
    return height, width


def cluster_orientations(cells: UInt8Array, rng: np.random.Generator) -> Array:
    """Return a mask of the examples to flip, from 2-means clustering with mirrored centroids."""
    asymmetries = (cells.astype(float) - mirror_cells(cells)).reshape(len(cells), -1)
    squared_norms = (asymmetries**2).sum(axis=1, keepdims=True)
    signs = rng.choice([-1.0, 1.0], (len(cells), _ORIENTATION_RESTARTS))
    for _ in range(_ORIENTATION_ITERATIONS):
        correlations = asymmetries @ (asymmetries.T @ signs) - squared_norms * signs
        # Update a random subset: simultaneous updates can oscillate.
        is_flipped = (correlations * signs < 0) & (rng.random(signs.shape) < 0.7)
        signs = np.where(is_flipped, -signs, signs)
    best_restart = ((asymmetries.T @ signs) ** 2).sum(axis=0).argmax()
    return np.asarray(signs[:, best_restart] < 0)


def initialize_parts(component: Component, part_count: int, rng: np.random.Generator) -> Component:
    """Return `component` with parts that cover the positive weights of its upsampled root."""
    upsampled_root = zoom(component.root, (1, 2, 2), mode="nearest", grid_mode=True)
    energy = (np.maximum(upsampled_root, 0) ** 2).sum(axis=0)
    anchors = _choose_anchors(energy, part_count, rng)
    parts = np.array([upsampled_root[:, y : y + PART_SIZE, x : x + PART_SIZE] for y, x in anchors])
    norms = np.sqrt((parts**2).sum(axis=(1, 2, 3), keepdims=True))
    return replace(
        component,
        parts=parts * _PART_FILTER_NORM / np.maximum(norms, 1e-9),
        anchors=anchors,
        quadratic_costs=np.full((part_count, 2), _INITIAL_QUADRATIC_COST, np.float32),
        linear_costs=np.zeros((part_count, 2), np.float32),
    )


def _choose_anchors(energy: Array, part_count: int, rng: np.random.Generator) -> Array:
    """Return anchors that minimize the uncovered `energy`: greedy, then by local search."""
    greedy_anchors = np.zeros((part_count, 2), int)
    for part_index in range(part_count):
        greedy_anchors[part_index] = _find_best_anchor(energy, greedy_anchors[:part_index])
    best_anchors = greedy_anchors
    min_uncovered_energy = inf
    for _ in range(_ANCHOR_RESTARTS):
        anchors = greedy_anchors.copy()
        for part_index in rng.integers(part_count, size=_ANCHOR_MOVES_PER_PART * part_count):
            anchors[part_index] = _find_best_anchor(energy, np.delete(anchors, part_index, axis=0))
        uncovered_energy = _zero_covered_cells(energy, anchors).sum()
        if uncovered_energy < min_uncovered_energy:
            best_anchors = anchors
            min_uncovered_energy = uncovered_energy
    return best_anchors


def _find_best_anchor(energy: Array, other_anchors: Array) -> Array:
    # A small weight on covered energy breaks ties when nothing is left to cover.
    weights = _zero_covered_cells(energy, other_anchors) + 1e-6 * energy
    gains = sliding_window_view(weights, (PART_SIZE, PART_SIZE)).sum(axis=(2, 3))
    gains[tuple(other_anchors.T)] = -1
    return np.array(np.unravel_index(gains.argmax(), gains.shape))


def _zero_covered_cells(energy: Array, anchors: Array) -> Array:
    uncovered = energy.copy()
    for y, x in anchors:
        uncovered[y : y + PART_SIZE, x : x + PART_SIZE] = 0
    return uncovered
