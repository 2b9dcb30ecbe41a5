"""Oriented and cropped views of an `ImageSource`, which touch only the reduction that is read."""

from abc import abstractmethod

import numpy as np

from fastpyr.core.common.arrays import Array, Size, UInt8Array
from fastpyr.core.imaging.image_source import ImageSource
lazy from fastpyr.core.imaging.planes import Planes, allocate_planes, get_reduced_size

TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
_PIXEL_DTYPE = np.dtype("V3")


def orient_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation in TRANSPOSING_ORIENTATIONS else size


def orient_rgb(rgb: UInt8Array, orientation: int) -> UInt8Array:
    """Return contiguous pixels with an EXIF `orientation`, from 1 to 8, applied."""
    return _copy_pixels(_orient_axes(rgb, orientation))


def _orient_axes(pixels: Array, orientation: int) -> Array:
    if orientation in TRANSPOSING_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::row_step, ::column_step]


def _copy_pixels(rgb: UInt8Array) -> UInt8Array:
    if rgb.strides[2] == 1 and rgb.strides[1] != 3:  # NumPy would run a loop for each pixel
        return np.ascontiguousarray(rgb.view(_PIXEL_DTYPE)).view(np.uint8)
    return np.ascontiguousarray(rgb)


class _ImageView(ImageSource):
    def __init__(self, source: ImageSource, size: Size) -> None:
        super().__init__(size)
        self._source = source

    @abstractmethod
    def _select_pixels(self, pixels: UInt8Array, reduction: int) -> UInt8Array:
        """Return a view of the source's `pixels`, whose first axes are row and column."""

    def decode_reduced(self) -> None:
        self._source.decode_reduced()

    def _compute_rgb(self, reduction: int) -> UInt8Array:
        return _copy_pixels(self._select_pixels(self._source.get_rgb(reduction), reduction))

    def _compute_planes(self, reduction: int) -> Planes:
        values, (_, source_width) = self._source.get_planes(reduction)
        planes = allocate_planes(get_reduced_size(self.size, reduction))
        for plane in range(3):
            pixels = self._select_pixels(values[:, plane, :source_width], reduction)
            planes.values[:, plane, : planes.size[1]] = pixels
        return planes


class _OrientedImage(_ImageView):
    """A reduction omits incomplete blocks, so mirroring may shift it by part of its own pixel."""

    def __init__(self, source: ImageSource, orientation: int) -> None:
        super().__init__(source, orient_size(source.size, orientation))
        self._orientation = orientation

    def _select_pixels(self, pixels: UInt8Array, reduction: int) -> UInt8Array:
        return _orient_axes(pixels, self._orientation)


def orient_image(source: ImageSource, orientation: int) -> ImageSource:
    """Return `source` with an EXIF `orientation`, from 1 to 8, applied."""
    return source if orientation == 1 else _OrientedImage(source, orientation)


class CroppedImage(_ImageView):
    """A rectangle of `source`. At a reduction, its corner is rounded down to a whole pixel."""

    def __init__(self, source: ImageSource, top: int, left: int, size: Size) -> None:
        super().__init__(source, size)
        self._top = top
        self._left = left

    def _select_pixels(self, pixels: UInt8Array, reduction: int) -> UInt8Array:
        height, width = get_reduced_size(self.size, reduction)
        top = min(self._top // reduction, pixels.shape[0] - height)
        left = min(self._left // reduction, pixels.shape[1] - width)
        return pixels[top : top + height, left : left + width]
