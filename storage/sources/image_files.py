"""The reader of image files that are in no container."""

from collections.abc import Iterator, Sequence

from fastpyr.core.common.arrays import Size
from fastpyr.storage.io import files, images
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.io.read_ahead import MAX_PENDING_FILES, download_files
from fastpyr.storage.io.refs import Container, ImageRef, Pixels, RequiredLevels
from fastpyr.storage.io.urls import is_remote
from fastpyr.storage.sources.base import ContainerReader, ListingContext, capture_error
from fastpyr.storage.sources.signatures import SignedContent, read_signed_file, sign_download


class ImageFileReader(ContainerReader):
    """Reads references that each have their own URL."""

    kind = "image"

    def matches_content(self, url: str) -> bool:
        return not isinstance(capture_error(images.read_image_size_from_url, url), ImageError)

    def list_images(self, container: Container, context: ListingContext) -> list[ImageRef]:
        return [ImageRef(container.prefix[:-1], container.url, key=container.key)]

    def read_images(
        self, refs: Sequence[ImageRef], required_levels: RequiredLevels
    ) -> Iterator[Pixels | ImageError]:
        return map(_open_content, self.read_contents(refs))

    def read_sizes(self, refs: Sequence[ImageRef]) -> Iterator[Size | ImageError]:
        def read_size(url: str) -> Size | ImageError:
            return capture_error(images.read_image_size_from_url, url)

        urls = [ref.url for ref in refs]
        if any(map(is_remote, urls)):
            return files.map_concurrently(read_size, urls, MAX_PENDING_FILES)
        return map(read_size, urls)

    def read_contents(self, refs: Sequence[ImageRef]) -> Iterator[bytes | ImageError]:
        return (
            file if isinstance(file, ImageError) else file.content
            for file in read_signed_contents(refs)
        )


def _open_content(content: bytes | ImageError) -> Pixels | ImageError:
    return content if isinstance(content, ImageError) else capture_error(images.open_image, content)


def read_signed_contents(refs: Sequence[ImageRef]) -> Iterator[SignedContent | ImageError]:
    """Yield the file of each reference. Remote files are read ahead of the consumer."""
    downloads = download_files(ref.url for ref in refs if is_remote(ref.url))
    for ref in refs:
        if is_remote(ref.url):
            yield capture_error(sign_download, ref.url, next(downloads))
        else:
            yield capture_error(read_signed_file, ref.url)
