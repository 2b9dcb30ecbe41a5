"""TIFF layouts that Pillow cannot decode, such as 10 or 14 bits and floating-point color."""

from typing import IO, Any

import numpy as np
import tifffile
from PIL import ExifTags, Image

from fastpyr.core.common.arrays import Size, UInt8Array
from fastpyr.storage.io.image_samples import convert_to_rgb, estimate_white_level, scale_samples

MAX_DECODED_BYTES = 2 << 30
MAX_FIXED_RANGE_BITS = 16
COLOR_SAMPLE_COUNTS = {
    tifffile.PHOTOMETRIC.MINISWHITE: 1,
    tifffile.PHOTOMETRIC.MINISBLACK: 1,
    tifffile.PHOTOMETRIC.RGB: 3,
}


class TiffImage:
    """The first page of a TIFF file. Unsupported and truncated files raise ValueError."""

    def __init__(self, file: IO[bytes]) -> None:
        file.seek(0)
        try:
            self._page: Any = tifffile.TiffFile(file, name="image").pages.first
        except IndexError:
            raise ValueError("the TIFF is truncated: it has no image directory") from None
        self.stored_size: Size = self._page.imagelength, self._page.imagewidth
        self.orientation = int(self._page.tags.valueof(ExifTags.Base.Orientation, 1))

    def decode_pixels(self) -> UInt8Array:
        """Return the RGB pixels, composited over white, without applying the orientation."""
        page = self._page
        self._validate_layout()
        # The axes are planes, depth, height, width and interleaved samples.
        samples = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        samples = np.moveaxis(samples, 0, -1).reshape(*self.stored_size, -1)
        color_count = COLOR_SAMPLE_COUNTS[page.photometric]
        pixels = self._scale_to_bytes(samples[..., :color_count])
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            pixels = 255 - pixels
        pixels = np.broadcast_to(pixels, (*self.stored_size, 3))
        if not any(page.extrasamples[:1]):  # an unspecified extra sample is not alpha
            return pixels.copy()
        alpha = self._scale_to_bytes(samples[..., color_count])
        mode = "RGBa" if page.extrasamples[0] == tifffile.EXTRASAMPLE.ASSOCALPHA else "RGBA"
        content = np.dstack([pixels, alpha]).tobytes()
        return convert_to_rgb(Image.frombytes(mode, self.stored_size[::-1], content))

    def _validate_layout(self) -> None:
        page = self._page
        if page.photometric not in COLOR_SAMPLE_COUNTS or page.dtype is None:
            raise ValueError(
                f"a TIFF of photometric interpretation {int(page.photometric)} "
                f"and bit depth {page.bitspersample} is not supported"
            )
        if page.nbytes > MAX_DECODED_BYTES:
            raise ValueError(
                f"{page.nbytes:,} bytes of samples is over the limit of {MAX_DECODED_BYTES:,}"
            )
        segments = zip(page.dataoffsets, page.databytecounts, strict=True)
        if max(map(sum, segments), default=0) > page.parent.filehandle.size:
            raise ValueError("the TIFF is truncated: premature end of its data")

    def _scale_to_bytes(self, samples: Any) -> UInt8Array:
        bit_depth = self._page.bitspersample
        if samples.dtype.kind == "u" and bit_depth <= MAX_FIXED_RANGE_BITS:
            return scale_samples(samples, 2**bit_depth - 1)
        return scale_samples(samples, estimate_white_level(samples))
