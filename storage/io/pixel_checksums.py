"""Checksums of an image's pixels, which are independent of the file that they are in.

A checksum covers what its job decoded: the full RGB image, or the half-size planes.
"""

import zlib

import numpy as np

from fastpyr.core.imaging.image_source import ImageSource
from fastpyr.storage.io.refs import Pixels

_ROW_STEP = 4
_BAND_ROWS = 128 * _ROW_STEP


def compute_pixel_checksum(image: Pixels) -> int:
    if isinstance(image, ImageSource):
        values, (_, width) = image.get_planes(2)
        image = values[:, :, :width]
    checksum = 0
    for top in range(0, len(image), _BAND_ROWS):  # a huge image is never copied whole
        band = np.ascontiguousarray(image[top : top + _BAND_ROWS : _ROW_STEP])
        checksum = zlib.crc32(band.data, checksum)
    return checksum


def matches_checksum(image: Pixels, checksum: int, reads_planes: bool = False) -> bool:
    """Return whether either form of `image` has `checksum`. The form in use is tried first."""
    if not isinstance(image, ImageSource):
        return compute_pixel_checksum(image) == checksum
    if reads_planes and compute_pixel_checksum(image) == checksum:
        return True
    forms: list[Pixels] = [image.get_rgb(), image]
    return checksum in map(compute_pixel_checksum, forms)
