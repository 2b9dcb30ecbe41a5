"""Decoding of image files to RGB arrays, as a viewer displays them."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import IO

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError
lazy from PIL import TiffImagePlugin
lazy from pillow_heif import HeifImageFile

from fastpyr.core.common.arrays import Size, UInt8Array
from fastpyr.core.imaging.image_source import ImageSource, prepare_image, to_image_source
from fastpyr.core.imaging.views import orient_image, orient_rgb, orient_size
from fastpyr.errors import InputError
from fastpyr.storage.io import jpeg, png
from fastpyr.storage.io.files import open_file, read_bytes
from fastpyr.storage.io.image_samples import convert_to_rgb, rescale_png_transparency
from fastpyr.storage.io.retries import StorageUnavailableError, format_error
from fastpyr.storage.io.urls import Location, is_http_url, redact_url, to_absolute_url
lazy from fastpyr.core.imaging.planes import Planes, convert_rgb_to_planes
lazy from fastpyr.storage.io.tiff import TiffImage

MAX_PIXELS = 400_000_000
MAX_FILE_BYTES = 2 << 30
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"}
    | {".jp2", ".j2k", ".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif", ".hif"}
)
# The content selects the format, but only among these: Pillow would pass EPS to Ghostscript.
PRELOADED_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM")
OTHER_FORMATS = ("TIFF", "WEBP", "JPEG2000", "AVIF")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
HEIF_SIGNATURE = re.compile(rb"....ftyp(hei[cmsx]|hev[cmsx]|m[is]f1)", re.DOTALL)
MIN_SCALED_JPEG_SIDE = 16  # below it, another scale of libjpeg may give the same size as 1/2
JPEG_TRUNCATED = "the JPEG is truncated or corrupt: premature end of its data"
_pillow_limit_lock = threading.Lock()


class ImageError(InputError):
    """One image cannot be read. A job marks it as failed and continues."""


class _UnsupportedTiffError(ImageError):
    """Pillow does not know the layout of a TIFF's samples."""


def read_image(source: Location | bytes) -> UInt8Array:
    """Read an image file, with exactly the pixels that a job sees.

    The EXIF orientation is applied, transparency is composited over white, and samples of over
    8 bits are scaled.

    Parameters
    ----------
    source : str, path or bytes
        The file's path or URL, or its content.

    Returns
    -------
    numpy.ndarray
        RGB pixels of shape (height, width, 3) and type uint8.

    Raises
    ------
    InputError
        If the file is missing, truncated, over a size limit, or not an image.

    Examples
    --------
    >>> rgb = fastpyr.read_image("street.jpg")
    >>> detections = fastpyr.load_model("pedestrian").detect(rgb)
    """
    return to_image_source(load_image(source, reads_planes=False)).get_rgb()


def load_image(source: Location | bytes, reads_planes: bool) -> UInt8Array | ImageSource:
    """Return an image file as a job passes it to a pyramid."""
    if isinstance(source, bytes):
        return prepare_image(open_image(source), reads_planes)
    url = to_absolute_url(source)
    try:
        return load_image(read_bytes(url), reads_planes)
    except (ImageError, OSError) as error:
        raise ImageError(f"cannot read {redact_url(url)}: {format_error(error)}") from error


def decode_image(data: bytes) -> UInt8Array:
    """Return the RGB pixels of an encoded image."""
    return to_image_source(open_image(data)).get_rgb()


def open_image(data: bytes) -> UInt8Array | ImageSource:
    """Decode an image, or return a source if its format has a decoder for reduced sizes."""
    with _translate_decoder_errors():
        if data.startswith(jpeg.SIGNATURE):
            return _open_jpeg(data)
        if data.startswith(png.SIGNATURE):
            return _decode_with_pillow(png.strip_metadata(data))
        try:
            return _decode_with_pillow(data)
        except _UnsupportedTiffError as error:
            tiff = _open_with_tifffile(BytesIO(data), error)
        return orient_rgb(tiff.decode_pixels(), tiff.orientation)


def read_image_size(file: IO[bytes]) -> Size:
    """Return the (height, width) of the decoded image, from the header alone."""
    with _translate_decoder_errors():
        try:
            image = _parse_header(file)
            height, width = image.height, image.width
            orientation = _get_orientation(image)
        except _UnsupportedTiffError as error:
            tiff = _open_with_tifffile(file, error)
            height, width = tiff.stored_size
            orientation = tiff.orientation
        return orient_size((height, width), orientation)


def read_image_size_from_url(url: str) -> Size:
    """Return the (height, width) of the image at `url`."""
    if is_http_url(url):  # a web server need not support range requests
        return read_image_size(BytesIO(read_bytes(url)))
    with open_file(url, 1 << 16) as file:
        file.read(1)  # fetch the header now, and not while `_pillow_limit_lock` is held
        return read_image_size(file)


def check_pixel_count(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ImageError(f"{width}x{height} is over the limit of {MAX_PIXELS:,} pixels")


def check_file_size(length: int) -> None:
    if length > MAX_FILE_BYTES:
        raise ImageError(f"{length:,} bytes is over the limit of {MAX_FILE_BYTES:,} for an image")


@contextmanager
def _translate_decoder_errors() -> Iterator[None]:
    try:
        yield
    except ImageError, StorageUnavailableError:
        raise
    except Exception as error:  # decoders report corrupt data with exceptions of every type
        raise ImageError(format_error(error)) from error


@contextmanager
def _override_pillow_limit(max_pixels: int | None) -> Iterator[None]:
    """Replace Pillow's limit, which is global, and restore it for the host program."""
    with _pillow_limit_lock:
        original_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = max_pixels
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = original_limit


def _parse_header(file: IO[bytes]) -> Image.Image:
    """Parse the header, and check the image's size against `MAX_PIXELS`."""
    file.seek(0)
    signature = file.read(12)
    file.seek(0)
    with _override_pillow_limit(None):
        try:
            image = _open_with_pillow(file)
        except UnidentifiedImageError:
            image = _open_unidentified(file, signature)
        except ValueError:
            if not signature.startswith(png.SIGNATURE):
                raise
            file.seek(0)
            image = _open_with_pillow(BytesIO(png.strip_metadata(file.read())))
    check_pixel_count(image.height, image.width)
    return image


def _open_with_pillow(file: IO[bytes]) -> Image.Image:
    Image.preinit()
    try:
        return Image.open(file, formats=PRELOADED_FORMATS)
    except UnidentifiedImageError:
        Image.init()
        return Image.open(file, formats=[name for name in OTHER_FORMATS if name in Image.OPEN])


def _open_unidentified(file: IO[bytes], signature: bytes) -> Image.Image:
    """Open a HEIC file; for any other that Pillow does not identify, raise the cause."""
    if not signature:
        raise ImageError("the file is empty")
    if signature.startswith(TIFF_SIGNATURES):
        return _open_rare_tiff(file)
    if not HEIF_SIGNATURE.match(signature):
        raise ImageError("not an image, or of a format that Pillow cannot read")
    file.seek(0)
    try:
        return HeifImageFile(file)  # type: ignore[no-untyped-call]
    except ImportError as error:
        raise ImageError("HEIC needs `pip install 'fastpyr[heic]'`") from error
    except SyntaxError as error:
        raise ImageError(f"cannot parse this HEIC file: {format_error(error)}") from error


def _open_rare_tiff(file: IO[bytes]) -> Image.Image:
    """Open a gray TIFF that Pillow can unpack, but that its table of layouts lacks."""
    layouts = {}
    for byte_order, raw_mode in (b"II", "I;32"), (b"MM", "I;32B"):
        for photometric in 0, 1:
            layouts[byte_order, photometric, (1,), 1, (12,), ()] = "I;16", "I;12"
            layouts[byte_order, photometric, (1,), 1, (32,), ()] = "I", raw_mode
    original_layouts = TiffImagePlugin.OPEN_INFO
    TiffImagePlugin.OPEN_INFO = layouts | original_layouts
    try:
        return Image.open(file, formats=["TIFF"])
    except UnidentifiedImageError as error:
        cause = "the TIFF is truncated, or has an uncommon bit depth or sample format"
        raise _UnsupportedTiffError(cause) from error
    finally:
        TiffImagePlugin.OPEN_INFO = original_layouts


def _open_with_tifffile(file: IO[bytes], pillow_error: ImageError) -> TiffImage:
    try:
        tiff = TiffImage(file)
    except ImportError as error:
        message = f"{pillow_error}, which needs `pip install 'fastpyr[tiff]'`"
        raise ImageError(message) from error
    check_pixel_count(*tiff.stored_size)
    return tiff


def _get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that the decoder does not apply itself."""
    # Pillow orients a TIFF itself, and would decode a whole PNG to look for trailing EXIF data.
    if image.format == "TIFF" or not image.info.get("exif"):
        return 1
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except SyntaxError, ValueError, TypeError, OSError:  # viewers ignore corrupt EXIF data
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _open_jpeg(data: bytes) -> UInt8Array | ImageSource:
    header = jpeg.parse_header(data)
    if not header.is_single_scan and not jpeg.has_all_scans(data):
        raise ImageError(JPEG_TRUNCATED)
    try:
        height, width, color_space, _ = simplejpeg.decode_jpeg_header(data)
    except ValueError, KeyError:
        return _decode_irregular_jpeg(data)
    check_pixel_count(height, width)
    if color_space in ("CMYK", "YCCK"):
        # The strict decoder checks that it is complete; only Pillow knows if inks are inverted.
        is_regular = _decode_regular_jpeg(data, "CMYK") is not None
        return _decode_with_pillow(data) if is_regular else _decode_irregular_jpeg(data)
    orientation = _get_orientation(_parse_header(BytesIO(data))) if header.has_exif else 1
    return orient_image(_JpegImage(data, (height, width)), orientation)


class _JpegImage(ImageSource):
    """A JPEG as it is stored. Reduction 2 comes from a scaled inverse DCT.

    Its planes are converted back from RGB, which at that size costs less than any decoder that
    offers YCbCr loses to simplejpeg.
    """

    def __init__(self, data: bytes, size: Size) -> None:
        super().__init__(size)
        self._data = data

    def decode_reduced(self) -> None:
        self.get_rgb(2)

    def _compute_rgb(self, reduction: int) -> UInt8Array:
        height, width = self.size
        with _translate_decoder_errors():
            if reduction == 1:
                rgb = _decode_regular_jpeg(self._data, "RGB")
                return _decode_irregular_jpeg(self._data, is_oriented=False) if rgb is None else rgb
            if reduction == 2 and min(height, width) >= MIN_SCALED_JPEG_SIDE:
                rgb = _decode_regular_jpeg(self._data, "RGB", (height + 1) // 2, (width + 1) // 2)
                if rgb is not None:
                    return np.ascontiguousarray(rgb[: height // 2, : width // 2])
        return self._halve_finer_rgb(reduction)

    def _compute_planes(self, reduction: int) -> Planes:
        if reduction in (2, 4):
            return convert_rgb_to_planes(self.get_rgb(2), reduction // 2)
        return super()._compute_planes(reduction)


def _decode_regular_jpeg(
    data: bytes, color_space: str, min_height: int = 0, min_width: int = 0
) -> UInt8Array | None:
    """Decode with simplejpeg, which gives Pillow's pixels at twice its speed; None if it cannot."""
    try:
        pixels: UInt8Array = simplejpeg.decode_jpeg(
            data, color_space, min_height=min_height, min_width=min_width, strict=True
        )
    except (ValueError, KeyError) as error:
        if "premature end of data segment" in str(error):
            raise ImageError(JPEG_TRUNCATED) from error
        return None
    return pixels


def _decode_irregular_jpeg(data: bytes, is_oriented: bool = True) -> UInt8Array:
    """Decode a JPEG that the strict decoder rejects, unless some of its data is missing."""
    terminated = jpeg.ensure_end_marker(data)
    if jpeg.is_arithmetic_coded(data):  # its decoder reads past the data even if complete
        return _decode_with_pillow(data, is_oriented)
    rgb = _decode_with_pillow(terminated, is_oriented)
    if not np.array_equal(rgb, _decode_with_pillow(jpeg.pad_scans(terminated), is_oriented)):
        raise ImageError(JPEG_TRUNCATED)
    return rgb


def _decode_with_pillow(data: bytes, is_oriented: bool = True) -> UInt8Array:
    image = _parse_header(BytesIO(data))
    orientation = _get_orientation(image) if is_oriented else 1
    if image.height * image.width > (Image.MAX_IMAGE_PIXELS or MAX_PIXELS):
        with _override_pillow_limit(MAX_PIXELS):
            image.load()
    image.load()
    if image.format == "PNG" and "transparency" in image.info:
        rescale_png_transparency(image, data[png.BIT_DEPTH_OFFSET])
    rgb = convert_to_rgb(image)
    image.close()
    return orient_rgb(rgb, orientation)
