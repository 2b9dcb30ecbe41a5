"""Copies of a result's images, for an export that another tool trains on."""

from collections.abc import Iterator, Sequence
from io import BytesIO

from PIL import Image

from fastpyr.errors import InputError
from fastpyr.flows.engine.recorded_images import resolve_recorded_images
from fastpyr.storage.io import files, jpeg
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import is_http_url
from fastpyr.storage.sources.reading import read_images

JPEG_QUALITY = 95
JPEG_SUFFIXES = (".jpg", ".jpeg")


def encode_result_images(output: str, names: Sequence[str]) -> Iterator[tuple[str, str, bytes]]:
    """Yield the name, file extension and content of each image, as JPEG or PNG.

    They are never links: Ultralytics overwrites a JPEG that has data after its end marker.
    """
    refs_to_decode = []
    for ref in resolve_recorded_images(output, names).values():
        if content := _read_jpeg_file(ref):
            yield ref.name, ".jpg", content
        else:
            refs_to_decode.append(ref)
    for ref, pixels in zip(refs_to_decode, read_images(refs_to_decode), strict=True):
        if isinstance(pixels, ImageError):
            raise InputError(
                f"cannot copy the image {ref.name!r}: {pixels}; "
                "--no-copy-images exports only the labels"
            )
        image = Image.fromarray(pixels)  # type: ignore[arg-type]
        buffer = BytesIO()
        if ref.name.lower().endswith(".png"):
            image.save(buffer, "PNG", compress_level=1)
            yield ref.name, ".png", buffer.getvalue()
        else:
            image.save(buffer, "JPEG", quality=JPEG_QUALITY)
            yield ref.name, ".jpg", buffer.getvalue()


def _read_jpeg_file(ref: ImageRef) -> bytes | None:
    """Return the content of a JPEG file that is known to be unchanged, or None."""
    # Only the pixels of an HTTP image show whether it has changed.
    if ref.kind != "image" or ref.error or ref.checksum is not None or is_http_url(ref.url):
        return None
    if not ref.url.lower().endswith(JPEG_SUFFIXES):
        return None
    try:
        content = files.read_bytes(ref.url)
    except OSError:  # reported when the image is decoded
        return None
    return content if content.startswith(jpeg.SIGNATURE) else None
