"""Conversion of a Pillow image of any mode and bit depth to 8-bit RGB."""

from typing import Any

import numpy as np
from PIL import ExifTags, Image

from fastpyr.core.common.arrays import UInt8Array

STRIP_PIXELS = 4_000_000
TIFF_WHITE_IS_ZERO = 0
TIFF_UNSIGNED_INTEGER = (1,)
# Samples of 32 bits have no fixed range, so the smallest of these that fits is assumed.
CONVENTIONAL_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
# Cameras store samples of 10, 12 or 14 bits in 16, and declare the range in MaxSampleValue.
PADDED_WHITE_LEVELS = (1023, 4095, 16383)
MAX_OVERSHOOT = 1.5  # resampling and sharpening push samples beyond white
WHITE_QUANTILE = 0.99
MAX_QUANTILE_SAMPLES = 1_000_000
NO_DATA_THRESHOLD = 1e30  # rasters mark missing samples with the largest float


def convert_to_rgb(image: Image.Image) -> UInt8Array:
    """Return the (height, width, 3) pixels of a loaded image, composited over white."""
    rgb = np.empty((image.height, image.width, 3), np.uint8)
    white_level = _get_white_level(image)
    # In strips, because each step of a conversion makes a copy.
    strip_height = max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, strip_height):
        bottom = min(top + strip_height, image.height)
        strip = image.crop((0, top, image.width, bottom))
        if white_level is None:
            rgb[top:bottom] = _composite_over_white(strip)
        else:
            rgb[top:bottom] = _scale_gray(image, strip, white_level)[..., None]
    return rgb


def rescale_png_transparency(image: Image.Image, bit_depth: int) -> None:
    """Scale a PNG's transparent color to 8 bits, as Pillow scales only its samples."""
    color = image.info["transparency"]
    if image.mode == "L" and color < 2**bit_depth:
        image.info["transparency"] = color * 255 // (2**bit_depth - 1)
    elif image.mode == "RGB" and bit_depth == 16:
        image.info["transparency"] = tuple(sample >> 8 for sample in color)


def _get_tiff_tag(image: Image.Image, tag: int, default: Any) -> Any:
    return getattr(image, "tag_v2", {}).get(tag, default)


def _get_samples(image: Image.Image, part: Image.Image) -> Any:
    """Return the samples of `part` of `image`. Pillow holds unsigned 32-bit ones as signed."""
    samples = np.asarray(part)
    sample_format = _get_tiff_tag(image, ExifTags.Base.SampleFormat, TIFF_UNSIGNED_INTEGER)
    is_unsigned = image.format == "TIFF" and sample_format == TIFF_UNSIGNED_INTEGER
    return samples.view(np.uint32) if image.mode == "I" and is_unsigned else samples


def _get_white_level(image: Image.Image) -> float | None:
    """Return the full-scale value of a gray image of over 8 bits, which `convert` would clip."""
    if image.mode.startswith("I;16"):
        max_sample_value = _get_tiff_tag(image, ExifTags.Base.MaxSampleValue, (0,))[0]
        if max_sample_value in PADDED_WHITE_LEVELS:
            return float(max_sample_value)
        return float(2 ** _get_tiff_tag(image, ExifTags.Base.BitsPerSample, (16,))[0] - 1)
    if image.mode not in ("I", "F"):
        return None
    if image.format == "PPM" and image.mode == "I":
        return 65535
    return estimate_white_level(_get_samples(image, image))


def estimate_white_level(samples: Any) -> float:
    """Return the full-scale value of samples whose type has no fixed range, ignoring outliers."""
    samples = samples[(samples > 0) & (samples < np.float32(NO_DATA_THRESHOLD))]
    if samples.size == 0:
        return 1
    step = 1 + samples.size // MAX_QUANTILE_SAMPLES
    bright = float(np.quantile(samples[::step], WHITE_QUANTILE, method="lower"))
    levels = (level for level in CONVENTIONAL_WHITE_LEVELS if bright <= MAX_OVERSHOOT * level)
    return next(levels, None) or min(float(samples.max()), MAX_OVERSHOOT * bright)


def scale_samples(samples: Any, white_level: float) -> UInt8Array:
    """Map [0, `white_level`] to [0, 255]. Other values are clipped, and NaN is black."""
    clipped = np.nan_to_num(samples.astype(np.float32)).clip(0, white_level)
    scaled: UInt8Array = np.rint(clipped * (255 / white_level)).astype(np.uint8)
    return scaled


def _scale_gray(image: Image.Image, strip: Image.Image, white_level: float) -> UInt8Array:
    samples = _get_samples(image, strip)
    gray = scale_samples(samples, white_level)
    # Pillow inverts WhiteIsZero samples only up to 8 bits.
    if _get_tiff_tag(image, ExifTags.Base.PhotometricInterpretation, None) == TIFF_WHITE_IS_ZERO:
        gray = 255 - gray
    if "transparency" in strip.info:
        gray[samples == strip.info["transparency"]] = 255
    return gray


def _composite_over_white(strip: Image.Image) -> UInt8Array:
    if strip.mode == "La":  # premultiplied gray has no direct conversion to RGBA
        strip = strip.convert("LA")
    if strip.has_transparency_data:
        background = Image.new("RGBA", strip.size, "white")
        strip = Image.alpha_composite(background, strip.convert("RGBA"))
    return np.asarray(strip if strip.mode == "RGB" else strip.convert("RGB"))
