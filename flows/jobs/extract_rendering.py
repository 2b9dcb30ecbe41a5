"""Crops and drawings of boxes."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import simplejpeg
from PIL import Image, ImageDraw, ImageFont

from fastpyr.core.common.arrays import UInt8Array
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.results.extracts import Box

JPEG_QUALITY = 95
# Bright enough for black text, and distinct under the common color vision deficiencies.
LABEL_COLORS = ("#f0e442", "#56b4e9", "#e69f00", "#2fd6a3", "#f08ac8", "#ffffff")
PIXELS_PER_LINE_WIDTH = 320  # of the image's longer side
FONT_SIZE_PER_LINE_WIDTH = 6
MIN_FONT_SIZE = 11
MAX_CAPTION_LABEL_LENGTH = 60


def encode_jpeg(rgb: UInt8Array) -> bytes:
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(rgb), JPEG_QUALITY))


def crop_box(rgb: UInt8Array, box: Box) -> UInt8Array:
    """Return the part of the box that is inside the image, rounded to whole pixels."""
    left = round(box.x)
    top = round(box.y)
    right = max(round(box.x + box.width), left + 1)
    bottom = max(round(box.y + box.height), top + 1)
    crop = rgb[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
    if not crop.size:
        height, width, _ = rgb.shape
        raise ImageError(f"the box at ({left}, {top}) is outside the {width}x{height} image")
    return crop


def draw_boxes(rgb: UInt8Array, boxes: Sequence[Box], labels: Sequence[str]) -> UInt8Array:
    """Return a copy with each box and its caption; the first box is on top."""
    if not boxes:
        return rgb
    image = Image.fromarray(rgb)
    canvas = ImageDraw.Draw(image)
    line_width = max(2, round(max(image.size) / PIXELS_PER_LINE_WIDTH))
    font = _load_font(max(MIN_FONT_SIZE, line_width * FONT_SIZE_PER_LINE_WIDTH))
    for box in reversed(boxes):
        color = LABEL_COLORS[labels.index(box.label) % len(LABEL_COLORS)]
        corners = [box.x, box.y, box.x + box.width - 1, box.y + box.height - 1]
        left, top, right, bottom = np.clip(corners, 0, np.subtract(image.size * 2, 1)).round()
        canvas.rectangle((left, top, max(left, right), max(top, bottom)), None, color, line_width)
        caption = f" {_format_caption(box)} "
        _, _, caption_width, caption_height = font.getbbox(caption)
        caption_height += line_width
        left = max(0, min(left, image.width - caption_width))
        top = max(0, top - caption_height)
        canvas.rectangle((left, top, left + caption_width, top + caption_height), color)
        canvas.text((left, top), caption, "black", font)
    return np.asarray(image)


def _format_caption(box: Box) -> str:
    confidence = f"{box.score:.3g}" if box.probability is None else f"{box.probability:.0%}"
    return " ".join([*box.label[:MAX_CAPTION_LABEL_LENGTH].split(), confidence])


@lru_cache(maxsize=16)
def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)
