"""`detect --region`: detection inside a mask."""

import hashlib
import os
from collections.abc import Callable, Iterator
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastpyr.core.boxes.detections import Detections, merge_detections
from fastpyr.core.common.arrays import Array, Size
from fastpyr.core.imaging.image_source import get_image_size
from fastpyr.core.imaging.views import CroppedImage
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.errors import InputError
from fastpyr.storage.io.images import ImageError, read_image
from fastpyr.storage.io.refs import ImageData, Pixels
from fastpyr.storage.io.urls import Location, redact_url

MIN_MARGIN = 32  # pixels of context around a part of the mask
MARGIN_FRACTION = 1 / 8  # of the part's height, since taller objects need more context
ALIGNMENT = 16  # pixels; a crop's cells then coincide with the whole image's in the finest octaves


class _Rectangle(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def area(self) -> int:
        return (self.bottom - self.top) * (self.right - self.left)


@dataclass(frozen=True, eq=False)
class Region:
    """A mask of the images' size. A box is kept if its center is in the mask."""

    mask: Array  # of bool

    def get_settings(self) -> dict[str, Any]:
        height, width = self.mask.shape
        digest = hashlib.sha256(np.packbits(self.mask).tobytes()).hexdigest()[:16]
        return {"region": f"{width}x{height}-{digest}"}

    def detect(
        self, image: ImageData, detect_image: Callable[[ImageData], list[Detections]]
    ) -> list[Detections]:
        """Return each model's detections in the region. Only the pixels near it are searched."""
        if isinstance(image, Pyramid):  # a stored pyramid cannot be cropped
            self._check_size(image.size)
            bounds = _Rectangle(0, 0, *image.size)
            return [self._select_inside(group, bounds) for group in detect_image(image)]
        self._check_size(get_image_size(image))
        groups_by_part = []
        for part, crop in self._crops:
            groups = detect_image(_crop_image(image, crop))
            groups_by_part.append(
                [self._select_inside(_translate(group, crop), part) for group in groups]
            )
        return list(map(_concatenate, zip(*groups_by_part, strict=True)))

    def _check_size(self, size: Size) -> None:
        if size != self.mask.shape:
            height, width = self.mask.shape
            raise ImageError(
                f"the region mask is {width}x{height}, but the image is {size[1]}x{size[0]}; "
                "they must have the same size"
            )

    @cached_property
    def _crops(self) -> list[tuple[_Rectangle, _Rectangle]]:
        """Disjoint rectangles that cover the mask, each with the rectangle to search for it."""
        height, width = self.mask.shape
        whole = _find_bounds(self.mask, _Rectangle(0, 0, height, width))
        alternatives = [
            [(part, _add_margin(part, (height, width))) for part in parts]
            for parts in ([whole], _split_at_gaps(self.mask, whole))
        ]
        return min(alternatives, key=lambda crops: sum(crop.area for _, crop in crops))

    def _select_inside(self, detections: Detections, part: _Rectangle) -> Detections:
        height, width = self.mask.shape
        centers = detections.boxes[:, :2] + detections.boxes[:, 2:] / 2
        x, y = centers.clip(0, [width - 1, height - 1]).astype(int).T
        is_in_part = (part.top <= y) & (y < part.bottom) & (part.left <= x) & (x < part.right)
        return detections[is_in_part & self.mask[y, x]]


def load_region(region: Location | Array) -> Region:
    """Return the region of a mask image, or of an array whose nonzero values are inside."""
    if isinstance(region, str | os.PathLike):
        name = f"region {redact_url(os.fspath(region))}"
        try:
            brightness = read_image(region).max(axis=2)
        except (InputError, OSError) as error:
            raise InputError(f"cannot read the {name}: {error}") from None
        # Relative to the maximum, for masks of 0 and 1; above 0, for JPEG noise.
        mask = brightness > brightness.max() // 2
    else:
        name = "region"
        mask = np.asarray(region) != 0
        if mask.ndim != 2:
            raise InputError(f"region must be a path or a 2-D array; got shape {mask.shape}")
    if not mask.any():
        raise InputError(f"{name} is empty; it must be white (nonzero) where to detect")
    return Region(mask)


def _find_bounds(mask: Array, within: _Rectangle) -> _Rectangle:
    rows = np.flatnonzero(mask[within.slices].any(axis=1)) + within.top
    columns = np.flatnonzero(mask[within.slices].any(axis=0)) + within.left
    return _Rectangle(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)


def _split_at_gaps(mask: Array, bounds: _Rectangle) -> Iterator[_Rectangle]:
    """Yield the bounds of the parts that bands of empty rows or columns separate."""
    for axis, origin, start, stop in (
        (1, bounds.top, "top", "bottom"),
        (0, bounds.left, "left", "right"),
    ):
        indices = np.flatnonzero(mask[bounds.slices].any(axis=axis)) + origin
        gaps = np.flatnonzero(np.diff(indices) > 2 * MIN_MARGIN)
        if len(gaps):
            for run in np.split(indices, gaps + 1):
                band = bounds._replace(**{start: int(run[0]), stop: int(run[-1]) + 1})
                yield from _split_at_gaps(mask, _find_bounds(mask, band))
            return
    yield bounds


def _add_margin(part: _Rectangle, size: Size) -> _Rectangle:
    margin = max(MIN_MARGIN, round((part.bottom - part.top) * MARGIN_FRACTION))
    return _Rectangle(
        top=max(0, part.top - margin) // ALIGNMENT * ALIGNMENT,
        left=max(0, part.left - margin) // ALIGNMENT * ALIGNMENT,
        bottom=min(size[0], part.bottom + margin),
        right=min(size[1], part.right + margin),
    )


def _crop_image(image: Pixels, crop: _Rectangle) -> Pixels:
    if isinstance(image, np.ndarray):
        return np.ascontiguousarray(image[crop.slices])
    size = crop.bottom - crop.top, crop.right - crop.left
    return CroppedImage(image, crop.top, crop.left, size)


def _translate(detections: Detections, crop: _Rectangle) -> Detections:
    offset = np.array([crop.left, crop.top, 0, 0])
    parts = None if detections.parts is None else detections.parts + offset
    return replace(detections, boxes=detections.boxes + offset, parts=parts)


def _concatenate(groups: tuple[Detections, ...]) -> Detections:
    """Return one model's detections from several crops, by descending score."""
    nonempty_groups = [group for group in groups if len(group)] or [groups[0]]
    if len(nonempty_groups) == 1:
        return nonempty_groups[0]
    return replace(merge_detections(nonempty_groups), label=groups[0].label)
