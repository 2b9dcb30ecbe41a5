"""The reader of images that a table in memory holds, as encoded files or as pixels."""

import hashlib
from collections.abc import Iterator, Sequence
from io import BytesIO

import numpy as np

from fastpyr.core.common.arrays import Size, UInt8Array
from fastpyr.core.imaging.rgb import validate_rgb
from fastpyr.storage.io import images
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.io.refs import Container, ImageRef, Pixels, RequiredLevels, TableRow
from fastpyr.storage.sources.base import ContainerReader, ListingContext, capture_error

INLINE = "inline"
URL_PREFIX = "inline:"  # neither a path, which is absolute, nor a URL that can be opened


def compute_content_digest(row: TableRow) -> str:
    """Return the version of a row's image, which takes the place of a modification time."""
    content = row.content
    digest = hashlib.blake2b(digest_size=12)
    if isinstance(content, np.ndarray):
        digest.update(f"{content.shape} {content.dtype}".encode())
        content = content.tobytes()
    digest.update(content or b"")
    return digest.hexdigest()


class InlineImageReader(ContainerReader):
    """Reads references that carry their image in `row.content`."""

    kind = INLINE

    def list_images(self, container: Container, context: ListingContext) -> list[ImageRef]:
        return [ImageRef(container.prefix[:-1], container.url, self.kind, row=container.row)]

    def read_images(
        self, refs: Sequence[ImageRef], required_levels: RequiredLevels
    ) -> Iterator[Pixels | ImageError]:
        return (capture_error(_read_image, ref) for ref in refs)

    def read_sizes(self, refs: Sequence[ImageRef]) -> Iterator[Size | ImageError]:
        return (capture_error(_read_size, ref) for ref in refs)

    def read_contents(self, refs: Sequence[ImageRef]) -> Iterator[bytes | ImageError | None]:
        contents = (capture_error(_get_content, ref) for ref in refs)
        return (None if isinstance(content, np.ndarray) else content for content in contents)


def _get_content(ref: ImageRef) -> bytes | UInt8Array:
    if ref.row is None:
        raise ImageError("the job was given this image in memory, so it cannot be read again")
    if ref.row.content is None:
        raise ImageError("its row has neither a path nor an image")
    return ref.row.content


def _read_image(ref: ImageRef) -> Pixels:
    content = _get_content(ref)
    return images.open_image(content) if isinstance(content, bytes) else validate_rgb(content)


def _read_size(ref: ImageRef) -> Size:
    content = _get_content(ref)
    if isinstance(content, bytes):
        return images.read_image_size(BytesIO(content))
    height, width, _ = validate_rgb(content).shape
    return height, width
