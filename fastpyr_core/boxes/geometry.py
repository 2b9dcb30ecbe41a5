"""Arithmetic on boxes, which are rows of x, y, width and height."""

import numpy as np

from fastpyr.core.common.arrays import Float64Array, Size
from fastpyr.core.kernels.compilation import inline_function, kernel

X, Y, WIDTH, HEIGHT = range(4)


@inline_function
def compute_intersection_area(box: Float64Array, other: Float64Array) -> float:
    width = min(box[X] + box[WIDTH], other[X] + other[WIDTH]) - max(box[X], other[X])
    height = min(box[Y] + box[HEIGHT], other[Y] + other[HEIGHT]) - max(box[Y], other[Y])
    return float(max(width, 0.0) * max(height, 0.0))


@inline_function
def compute_overlap(box: Float64Array, other: Float64Array, over_own_area: bool) -> float:
    """Return the intersection over the union, or over the area of `box`; 0 if it is empty."""
    intersection = compute_intersection_area(box, other)
    if not intersection:
        return 0.0
    area = box[WIDTH] * box[HEIGHT]
    if not over_own_area:
        area = area + other[WIDTH] * other[HEIGHT] - intersection
    return float(intersection / area)


def compute_areas(boxes: Float64Array) -> Float64Array:
    return boxes[..., WIDTH] * boxes[..., HEIGHT]


def compute_intersections(first: Float64Array, second: Float64Array) -> Float64Array:
    """Return the intersection area of every pair, as (first, second)."""
    return _compare_pairs(first, second, over_union=False)


def compute_iou(first: Float64Array, second: Float64Array) -> Float64Array:
    """Return the intersection over union of every pair, as (first, second)."""
    return _compare_pairs(first, second, over_union=True)


def _compare_pairs(first: Float64Array, second: Float64Array, over_union: bool) -> Float64Array:
    first, second = (
        np.array(boxes, np.float64, order="C").reshape(len(boxes), 4) for boxes in (first, second)
    )
    values = np.empty((len(first), len(second)))
    _fill_pair_table(first, second, over_union, values)
    return values


@kernel
def _fill_pair_table(
    first: Float64Array, second: Float64Array, over_union: bool, out: Float64Array
) -> None:
    for row, box in enumerate(first):
        for column, other in enumerate(second):
            if over_union:
                out[row, column] = compute_overlap(box, other, False)
            else:
                out[row, column] = compute_intersection_area(box, other)


def set_box_aspect(boxes: Float64Array, aspect: float) -> Float64Array:
    """Return boxes with the same centers and heights, and widths of `aspect` times the height."""
    reshaped = np.array(boxes, float)
    reshaped[:, WIDTH] = aspect * boxes[:, HEIGHT]
    reshaped[:, X] += (boxes[:, WIDTH] - reshaped[:, WIDTH]) / 2
    return reshaped


def reshape_keeping_area(boxes: Float64Array, aspect: float) -> Float64Array:
    """Return boxes with the same centers and areas, whose width over height is `aspect`."""
    sides = np.sqrt(compute_areas(boxes)[:, None] * [aspect, 1 / aspect])
    return np.hstack([boxes[:, :2] + (boxes[:, 2:] - sides) / 2, sides])


def clip_boxes(boxes: Float64Array, image_size: Size) -> Float64Array:
    """Return the part of each box inside the image. A box outside it gets an area of 0."""
    height, width = image_size
    starts = np.clip(boxes[:, :2], 0, (width, height))
    stops = np.clip(boxes[:, :2] + boxes[:, 2:], 0, (width, height))
    return np.hstack([starts, stops - starts])


def encode_box_deltas(boxes: Float64Array, targets: Float64Array) -> Float64Array:
    """Return each target's change of center and of size, as fractions of its box's size."""
    shifts = targets[:, :2] + targets[:, 2:] / 2 - boxes[:, :2] - boxes[:, 2:] / 2
    growths = targets[:, 2:] - boxes[:, 2:]
    return np.asarray(np.hstack([shifts, growths]) / np.tile(boxes[:, 2:], 2))


def apply_box_deltas(boxes: Float64Array, deltas: Float64Array) -> Float64Array:
    """Invert `encode_box_deltas`, with `deltas` clipped to [-0.5, 1]."""
    changes = deltas.clip(-0.5, 1) * np.tile(boxes[:, 2:], 2)
    shifts, growths = changes[:, :2], changes[:, 2:]
    return np.hstack([boxes[:, :2] + shifts - growths / 2, boxes[:, 2:] + growths])
