"""Checks of boxes against their images, which apply to every label format."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, Self

import numpy as np

from fastpyr.core.common.arrays import Array, Float64Array
from fastpyr.errors import InputError
from fastpyr.storage.labels.names import format_truncated_list
from fastpyr.storage.labels.paths import LabelPath

logger = logging.getLogger(__name__)

SIZE_TOLERANCE = 1.0  # pixels
# Pedestrian data sets label people who are leaving the image, but few of their boxes are such.
MAX_OUTSIDE_FRACTION = 0.2
MAX_EXTENT = 1.1  # of the image's side; a box that ends beyond this overflows the image


@dataclass(frozen=True, eq=False)
class BoxOrigins:
    """The file and line of each box, for messages."""

    files: Sequence[LabelPath]
    line_format: str  # such as "line {}" or "annotations[{}]"
    file_indices: Array
    lines: Array

    def __getitem__(self, rows: Array) -> Self:
        return replace(self, file_indices=self.file_indices[rows], lines=self.lines[rows])

    def format_origin(self, row: int) -> str:
        return f"{self.files[self.file_indices[row]]}, {self.line_format.format(self.lines[row])}"

    def reject_first(self, mask: Array, cause: str) -> NoReturn:
        """Raise InputError for the first box that `mask` selects."""
        raise InputError(f"{self.format_origin(int(mask.argmax()))}: {cause}")


def validate_boxes(
    boxes: Float64Array, image_sizes: Float64Array, is_complete: Array, origins: BoxOrigins
) -> Array:
    """Refuse boxes that cannot be in their images' pixels; return a mask of isolated strays.

    `image_sizes` has the height and width for each box, NaN where unknown. `is_complete` selects
    the boxes that are neither ignored nor declared to be partly hidden.
    """
    corners, sides = boxes[:, :2], boxes[:, 2:]
    image_sides = image_sizes[:, ::-1]
    is_subpixel = (sides < 1).all(axis=1)
    if len(boxes) and is_subpixel.all():
        origins.reject_first(is_subpixel, "this box and all others are smaller than one pixel")

    is_image_sized = (np.abs(sides - image_sides) <= SIZE_TOLERANCE).all(axis=1)
    # The box of a cropped positive is its whole image, so it starts at the origin.
    is_offset = (np.abs(corners) > SIZE_TOLERANCE).any(axis=1)
    if is_image_sized.all() and is_offset.any():
        origins.reject_first(
            is_offset,
            "this box and all others have the size of their images; "
            "width and height must be those of the object",
        )

    centers = corners + sides / 2
    is_checked = is_complete & ~np.isnan(image_sides[:, 0])
    is_off_center = is_checked & ((centers < 0) | (centers >= image_sides)).any(axis=1)
    if is_off_center.sum() > MAX_OUTSIDE_FRACTION * is_checked.sum():
        origins.reject_first(
            is_off_center,
            f"{is_off_center.sum():,} of {is_checked.sum():,} boxes are mostly outside their "
            f"images, this one of size {_format_size(image_sizes[is_off_center.argmax()])}; "
            "they are in another convention, or were drawn on resized or rotated copies",
        )

    is_valid_as_corners = (corners < sides) & (sides <= image_sides + SIZE_TOLERANCE)
    is_overflowing = is_checked & (corners + sides > MAX_EXTENT * image_sides).any(axis=1)
    max_overflow_count = max(1, MAX_OUTSIDE_FRACTION * is_checked.sum())
    if is_valid_as_corners[is_checked].all() and is_overflowing.sum() > max_overflow_count:
        origins.reject_first(
            is_overflowing,
            f"{is_overflowing.sum():,} of {is_checked.sum():,} boxes extend outside their images, "
            "but all would fit if width and height were xmax and ymax; convert them to sizes",
        )

    is_stray = is_checked & ((corners + sides < 0) | (corners >= image_sides)).any(axis=1)
    if is_stray.any():
        logger.warning(
            "Ignoring %d boxes that are outside their images; the first is at %s.",
            is_stray.sum(),
            origins.format_origin(int(is_stray.argmax())),
        )
    return np.asarray(is_stray)


def find_resized_images(
    stated_sizes: Float64Array,
    actual_sizes: Float64Array,
    is_scalable: Array,
    names: Sequence[str],
    label_files: Sequence[LabelPath],
) -> Array:
    """Return a mask of the images whose boxes must be rescaled to `actual_sizes`.

    An image with the stated aspect ratio is a resized copy if it `is_scalable`: its boxes are
    known to be in the stated size. Any other difference has several readings and is refused.
    """
    is_different = (np.abs(stated_sizes - actual_sizes) > SIZE_TOLERANCE).any(axis=1)
    scales = (actual_sizes / stated_sizes).mean(axis=1, keepdims=True)
    is_proportional = (np.abs(stated_sizes * scales - actual_sizes) <= SIZE_TOLERANCE).all(axis=1)
    conflicts = np.flatnonzero(is_different & ~(is_proportional & is_scalable)).tolist()
    if len(conflicts):
        first = conflicts[0]
        raise InputError(
            f"{label_files[first]} states the size of {names[first]!r} as "
            f"{_format_size(stated_sizes[first])} pixels, but it is shown as "
            f"{_format_size(actual_sizes[first])}, so its boxes would be misplaced. Correct or "
            f"remove the labels of {len(conflicts)} such images: "
            f"{format_truncated_list(names[image] for image in conflicts)}"
        )
    if is_different.any():
        logger.warning(
            "Rescaling the boxes of %d images that were labelled at another size: %s",
            is_different.sum(),
            format_truncated_list(names[image] for image in np.flatnonzero(is_different).tolist()),
        )
    return np.asarray(is_different)


def _format_size(size: Float64Array) -> str:
    height, width = size
    return f"{width:.0f}x{height:.0f}"
