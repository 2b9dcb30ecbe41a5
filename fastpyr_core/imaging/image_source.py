"""An image whose pixels are produced on demand, at the reduction that a model reads."""

from abc import ABC, abstractmethod

import numpy as np

from fastpyr.core.common.arrays import Size, UInt8Array
lazy from fastpyr.core.imaging.planes import Planes, convert_rgb_to_planes, halve_planes
lazy from fastpyr.core.imaging.rgb import halve_rgb, validate_rgb


class ImageSource(ABC):
    """The pixels of one image of `size`, at reductions that are powers of two.

    The result for a reduction has `get_reduced_size(size, reduction)` pixels, and is computed
    once. It never depends on what else was requested, so a pyramid level has the same bytes in
    every job. For that reason decoders supply only reductions 1 and 2, and the others are halvings.
    """

    def __init__(self, size: Size) -> None:
        self.size = size
        self._rgb: dict[int, UInt8Array] = {}
        self._planes: dict[int, Planes] = {}

    @abstractmethod
    def _compute_rgb(self, reduction: int) -> UInt8Array:
        """Return the RGB pixels. Above reduction 1, `_halve_finer_rgb` is always an option."""

    def _compute_planes(self, reduction: int) -> Planes:
        if reduction > 2:
            return halve_planes(self.get_planes(reduction // 2))
        return convert_rgb_to_planes(self.get_rgb(), reduction)

    def _halve_finer_rgb(self, reduction: int) -> UInt8Array:
        rgb = self.get_rgb(reduction // 2)
        for axis in 0, 1:
            if rgb.shape[axis] == 1:  # a side of 1 pixel stays 1
                rgb = np.repeat(rgb, 2, axis)
        return halve_rgb(rgb).copy()

    def decode_reduced(self) -> None:  # noqa: B027 (an optional hook)
        """Raise the decoder's error, if any. An image that cannot fail later does nothing."""

    def get_rgb(self, reduction: int = 1) -> UInt8Array:
        if reduction not in self._rgb:
            self._rgb[reduction] = self._compute_rgb(reduction)
        return self._rgb[reduction]

    def get_planes(self, reduction: int) -> Planes:
        if reduction not in self._planes:
            self._planes[reduction] = self._compute_planes(reduction)
        return self._planes[reduction]


class RgbImage(ImageSource):
    """An image that is already decoded. The array is not copied."""

    def __init__(self, rgb: UInt8Array) -> None:
        super().__init__(validate_rgb(rgb).shape[:2])
        self._full_rgb = rgb

    def _compute_rgb(self, reduction: int) -> UInt8Array:
        return self._full_rgb if reduction == 1 else self._halve_finer_rgb(reduction)


def get_image_size(image: UInt8Array | ImageSource) -> Size:
    return image.size if isinstance(image, ImageSource) else image.shape[:2]


def prepare_image(image: UInt8Array | ImageSource, reads_planes: bool) -> UInt8Array | ImageSource:
    """Decode `image` for a pyramid, so that corrupt data fails it even if it has no level.

    Unless the pyramid `reads_planes`, the result is the RGB array, from which a rescorer then
    takes every reduction.
    """
    if not isinstance(image, ImageSource):
        return image
    if not reads_planes:
        return image.get_rgb()
    image.decode_reduced()
    return image


def to_image_source(image: UInt8Array | ImageSource) -> ImageSource:
    return image if isinstance(image, ImageSource) else RgbImage(image)
