"""Data augmentation: horizontal flips, color jitter and truncation by the image border."""

from dataclasses import replace
from math import prod

import numpy as np

from fastpyr.core.channels.ycbcr_kernel import BIN_COUNT
from fastpyr.core.common.arrays import Float64Array, UInt8Array
from fastpyr.core.trees.ensemble import TreeEnsemble

_LOG2_COLOR_CAST_STD = 0.25
_LOG2_EXPOSURE_STD = 0.35  # of the gain, and of the gamma
_CONTEXT_FRACTION = 1.0  # margin around a box, over the square root of its area
_TRUNCATION_PROBABILITY = 0.06  # for each side of a box


def mirror_image(rgb: UInt8Array, boxes: Float64Array) -> tuple[UInt8Array, Float64Array]:
    """Return the image and its boxes, flipped horizontally."""
    flipped_boxes = boxes.copy()
    flipped_boxes[:, 0] = rgb.shape[1] - boxes[:, 0] - boxes[:, 2]
    # Copy whole pixels: NumPy copies a reversed view of bytes 10 times slower.
    pixels = np.ascontiguousarray(rgb).view("V3")[:, ::-1]
    return np.ascontiguousarray(pixels).view(np.uint8), flipped_boxes


def add_mirrored_trees(trees: TreeEnsemble, feature_shape: tuple[int, int, int]) -> TreeEnsemble:
    """Return trees that give the mean of a window's score and of its mirror image's.

    The features are the cells of `acf-ycbcr` channels, whose orientations start at 0 degrees.
    """
    channel_order = np.arange(feature_shape[0])
    channel_order[1 - BIN_COUNT :] = channel_order[:-BIN_COUNT:-1].copy()  # d becomes 180 - d
    features = np.arange(prod(feature_shape), dtype=np.int32).reshape(feature_shape)
    mirrored_features = features[channel_order, :, ::-1].ravel()
    halved = replace(trees, leaf_values=trees.leaf_values / 2)
    mirrored = replace(halved, features=mirrored_features[trees.features])
    return TreeEnsemble.concatenate([halved, mirrored])


def jitter_colors(rgb: UInt8Array, rng: np.random.Generator) -> UInt8Array:
    """Return the image with a random color cast, exposure and gamma."""
    gains = 2 ** (rng.normal(0, _LOG2_COLOR_CAST_STD, 3) + rng.normal(0, _LOG2_EXPOSURE_STD))
    gamma = 2 ** rng.normal(0, _LOG2_EXPOSURE_STD)
    tone_curve = np.linspace(0, 1, 256) ** gamma
    lookup_tables = np.rint(255 * np.minimum(np.outer(gains, tone_curve), 1)).astype(np.uint8)
    planes = [table.take(rgb[..., plane]) for plane, table in enumerate(lookup_tables)]
    return np.stack(planes, axis=-1)


def crop_around_box(
    rgb: UInt8Array, box: Float64Array, overhang: float, rng: np.random.Generator
) -> tuple[UInt8Array, Float64Array]:
    """Return a crop around `box`, and the box in the crop's coordinates.

    With a positive `overhang`, each side of the crop may truncate the box.
    """
    truncated_margins = rng.uniform(-1.3 * overhang, 0.5 * overhang, 4)
    probability = _TRUNCATION_PROBABILITY if overhang else 0.0
    margins = np.where(rng.random(4) < probability, truncated_margins, _CONTEXT_FRACTION)
    margins = np.maximum(margins * np.sqrt(box[2] * box[3]), -0.4 * box[[2, 3, 2, 3]])
    start = np.clip(box[:2] - margins[:2], 0, np.subtract(rgb.shape[1::-1], 1)).astype(int)
    stop = np.maximum(np.ceil(box[:2] + box[2:] + margins[2:]).astype(int), start + 1)
    return rgb[start[1] : stop[1], start[0] : stop[0]], box - (*start, 0, 0)
