"""Greedy non-maximum suppression, in near-linear time through a grid of the retained boxes."""

from enum import IntEnum

import numpy as np

from fastpyr.core.boxes.geometry import HEIGHT, WIDTH, X, Y, compute_intersection_area
from fastpyr.core.common.arrays import Float64Array, Int32Array
from fastpyr.core.kernels.compilation import inline_function, kernel

# Each grid cell heads a linked list of the retained boxes on it. These are a node's columns.
_BOX_ROW, _NEXT_NODE = range(2)
_END_OF_LIST = -1


class Overlap(IntEnum):
    """The area by which a box's intersection with a retained box is divided."""

    SMALLER = 0
    OWN = 1
    UNION = 2


def apply_nms(
    boxes: Float64Array, threshold: float, overlap: Overlap = Overlap.SMALLER
) -> Int32Array:
    """Return the retained rows of `boxes`, which are sorted by descending score.

    A suppressed box suppresses no other.
    """
    is_retained = find_suppressors(boxes, threshold, overlap) == np.arange(len(boxes))
    return np.flatnonzero(is_retained).astype(np.int32)


def find_suppressors(
    boxes: Float64Array, threshold: float, overlap: Overlap = Overlap.SMALLER
) -> Int32Array:
    """Return the row of a retained box that suppresses each box, or its own row if none does."""
    boxes = np.ascontiguousarray(boxes, np.float64)
    suppressor_rows = np.empty(len(boxes), np.int32)
    node_capacity = 4 * len(boxes) + 64
    while len(boxes):
        heads = np.empty(3 * len(boxes) + 4, np.int32)
        nodes = np.empty((node_capacity, 2), np.int32)
        if _suppress_on_grid(boxes, threshold, int(overlap), heads, nodes, suppressor_rows):
            break
        node_capacity *= 4
    return suppressor_rows


@inline_function
def exceeds_overlap(box: Float64Array, other: Float64Array, threshold: float, overlap: int) -> bool:
    """Return whether the intersection is above `threshold` times the area that `overlap` names."""
    intersection = compute_intersection_area(box, other)
    area = box[WIDTH] * box[HEIGHT]
    other_area = other[WIDTH] * other[HEIGHT]
    if overlap == Overlap.SMALLER.value:
        area = min(area, other_area)
    elif overlap == Overlap.UNION.value:
        area += other_area - intersection
    return bool(intersection > threshold * area)


@inline_function
def _fit_grid(boxes: Float64Array) -> tuple[float, float, float, int]:
    """Return the left edge, top edge, cell size and column count of a grid that covers `boxes`."""
    left = top = np.inf
    right = bottom = -np.inf
    inverse_size_sum = 0.0
    for row in range(len(boxes)):
        x, y, width, height = boxes[row, X], boxes[row, Y], boxes[row, WIDTH], boxes[row, HEIGHT]
        left, right = min(left, x), max(right, x + width)
        top, bottom = min(top, y), max(bottom, y + height)
        inverse_size_sum += 1 / max(width, height, 1e-6)
    count = len(boxes)
    width, height = right - left, bottom - top
    # The harmonic mean of the box sizes, unless that gives more cells than there are list heads.
    cell_size = max(
        count / inverse_size_sum, (width * height / count) ** 0.5, max(width, height) / count
    )
    return left, top, cell_size, int(width / cell_size) + 1


@kernel
def _suppress_on_grid(
    boxes: Float64Array,
    threshold: float,
    overlap: int,
    heads: Int32Array,
    nodes: Int32Array,
    suppressor_rows: Int32Array,
) -> bool:
    """Fill `suppressor_rows`. Return False if `nodes` is too short."""
    left, top, cell_size, column_count = _fit_grid(boxes)
    heads[:] = _END_OF_LIST
    node_count = 0
    for row in range(len(boxes)):
        box = boxes[row]
        x_start = int((box[X] - left) / cell_size)
        x_stop = int((box[X] + box[WIDTH] - left) / cell_size) + 1
        y_start = int((box[Y] - top) / cell_size)
        y_stop = int((box[Y] + box[HEIGHT] - top) / cell_size) + 1
        suppressor = row
        y = y_start
        while y < y_stop and suppressor == row:
            for x in range(x_start, x_stop):
                node = heads[y * column_count + x]
                while node != _END_OF_LIST and suppressor == row:
                    if exceeds_overlap(box, boxes[nodes[node, _BOX_ROW]], threshold, overlap):
                        suppressor = nodes[node, _BOX_ROW]
                    node = nodes[node, _NEXT_NODE]
            y += 1
        suppressor_rows[row] = suppressor
        if suppressor != row:
            continue
        if node_count + (y_stop - y_start) * (x_stop - x_start) > len(nodes):
            return False
        for y in range(y_start, y_stop):
            for x in range(x_start, x_stop):
                nodes[node_count, _BOX_ROW] = row
                nodes[node_count, _NEXT_NODE] = heads[y * column_count + x]
                heads[y * column_count + x] = node_count
                node_count += 1
    return True
