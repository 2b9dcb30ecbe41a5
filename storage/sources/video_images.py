"""A decoded video frame as a player displays it, converted only to what a model reads."""

import math
import struct
from typing import Any

import numpy as np
from PIL import Image
lazy from av.sidedata.sidedata import SideDataContainer
lazy from av.video.reformatter import ColorRange

from fastpyr.core.common.arrays import UInt8Array
from fastpyr.core.imaging.image_source import ImageSource, RgbImage
from fastpyr.core.imaging.views import orient_image
lazy from fastpyr.core.imaging.planes import Planes
lazy from fastpyr.core.imaging.yuv import MIN_YUV_SIDE, halve_yuv420

MAX_IGNORED_ROTATION = 1.0  # degrees from a right angle
# By FFmpeg's AVColorSpace: BT709, UNSPECIFIED (as its RGB conversion takes it), BT470BG, SMPTE170M.
_COLOR_MATRICES = {1: "BT.709", 2: "BT.601", 5: "BT.601", 6: "BT.601"}
# The EXIF orientation, by whether the rows and then the columns are reversed.
_ORIENTATIONS = ((1, 2), (4, 3))
_TRANSPOSED_ORIENTATIONS = ((5, 6), (8, 7))


class _FrameImage(ImageSource):
    """A frame that is resampled to `width`, so that its pixels are square."""

    def __init__(self, frame: Any, width: int, reformatter: Any) -> None:
        super().__init__((frame.height, width))
        self._frame = frame
        self._reformatter = reformatter

    def _compute_rgb(self, reduction: int) -> UInt8Array:
        if reduction > 1:
            return self._halve_finer_rgb(reduction)
        width = self.size[1]
        interpolation = "BILINEAR" if width == self._frame.width else "BICUBIC"
        frame = self._reformatter.reformat(
            self._frame, width=width, format="rgb24", interpolation=interpolation, threads=1
        )
        return np.ascontiguousarray(frame.to_ndarray())

    def _compute_planes(self, reduction: int) -> Planes:
        frame = self._frame
        pixel_format = frame.format.name
        matrix = _COLOR_MATRICES.get(frame.colorspace)
        is_yuv420 = pixel_format in ("yuv420p", "yuvj420p") and min(self.size) >= MIN_YUV_SIDE
        if reduction != 2 or not is_yuv420 or matrix is None or frame.width != self.size[1]:
            return super()._compute_planes(reduction)
        is_full_range = pixel_format == "yuvj420p" or frame.color_range == ColorRange.JPEG
        luma, blue, red = map(_view_plane, frame.planes)
        return halve_yuv420(luma, blue, red, matrix, is_full_range)


def _view_plane(plane: Any) -> UInt8Array:
    shape = plane.height, plane.width
    return np.ndarray(shape, np.uint8, plane, strides=(plane.line_size, 1))


def open_frame(frame: Any, width: int, reformatter: Any) -> ImageSource:
    """Return `frame`, resampled to `width` and with its display matrix applied."""
    image = _FrameImage(frame, width, reformatter)
    # `frame.side_data` would make a reference cycle, and so keep every frame in memory.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    return image if matrix is None else _apply_display_matrix(image, bytes(matrix))


def _apply_display_matrix(image: ImageSource, matrix: bytes) -> ImageSource:
    """Apply the reflection and rotation of x' = a x + c y, y' = b x + d y.

    FFmpeg reports the matrix's scale as the sample aspect ratio.
    """
    a, b, _, c, d = struct.unpack_from("5i", matrix)
    orientations = _ORIENTATIONS
    if abs(b) > abs(a):
        orientations = _TRANSPOSED_ORIENTATIONS
        a, b, c, d = c, d, a, b
    image = orient_image(image, orientations[d < 0][a < 0])
    clockwise_degrees = math.degrees(math.atan2(-b if a < 0 else b, abs(a)))
    if abs(clockwise_degrees) <= MAX_IGNORED_ROTATION:
        return image
    rotated = Image.fromarray(image.get_rgb()).rotate(-clockwise_degrees, Image.Resampling.BICUBIC)
    return RgbImage(np.array(rotated))
