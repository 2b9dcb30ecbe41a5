"""The reader of pyramid stores."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce

from fastpyr.core.common.arrays import Size, UInt8Array
from fastpyr.core.imaging.image_source import get_image_size, prepare_image, to_image_source
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.spec import LevelRange
from fastpyr.storage.io import files
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.io.pixel_checksums import matches_checksum
from fastpyr.storage.io.refs import STORE_KIND, Container, ImageRef, Pixels, RequiredLevels
from fastpyr.storage.io.urls import redact_url
from fastpyr.storage.sources.base import ContainerReader, ListingContext, get_reader
lazy from fastpyr.storage.pyramid_store import catalog
lazy from fastpyr.storage.pyramid_store.blocks import read_pyramids
lazy from fastpyr.storage.pyramid_store.source import get_row, list_store, read_layout


class StoreReader(ContainerReader):
    """Reads cached pyramids in place of pixels."""

    kind = STORE_KIND
    reads_pyramids = True

    def get_original_ref(self, ref: ImageRef) -> ImageRef:
        return catalog.get_original_ref(ref)

    def matches_directory(self, url: str) -> bool:
        return files.exists(f"{url}/zarr.json")

    def list_images(self, container: Container, context: ListingContext) -> Iterator[ImageRef]:
        for ref in list_store(container.url, context.required_levels):
            if container.prefix:
                name = container.prefix + ref.name
                ref = ref._replace(
                    name=name, key=files.compute_digest(name, ref.key), file_image_count=1
                )
            yield ref

    def read_images(
        self, refs: Sequence[ImageRef], required_levels: RequiredLevels
    ) -> Iterator[Pyramid | ImageError]:
        """Yield pyramids with `required_levels`; with all stored levels if that is empty."""
        url = refs[0].url
        layout = read_layout(url)
        level_ranges = [level_range for _, level_range in required_levels] or [layout.level_range]
        pyramids = read_pyramids(
            url, layout, reduce(LevelRange.union, level_ranges), map(get_row, refs)
        )
        for ref, pyramid in zip(refs, pyramids, strict=True):
            if isinstance(pyramid, Pyramid):
                pyramid.fetch_pixels = partial(_read_original_image, ref, layout.spec.reads_planes)
            yield pyramid

    def read_sizes(self, refs: Sequence[ImageRef]) -> Iterator[Size | ImageError]:
        return (ref.size or ImageError("the store has no size for this image") for ref in refs)


def read_original_pixels(ref: ImageRef) -> UInt8Array:
    """Return the RGB image that a stored pyramid was computed from."""
    return to_image_source(_read_original_image(ref, reads_planes=False)).get_rgb()


def _read_original_image(ref: ImageRef, reads_planes: bool) -> Pixels:
    """Return the pixels that a stored pyramid was computed from, if its source is unchanged."""
    original = catalog.get_original_ref(ref)
    (image,) = get_reader(original.kind).read_images([original], ())
    assert not isinstance(image, Pyramid), "a store is never cached from a store"
    try:
        if isinstance(image, ImageError):
            raise image
        has_same_size = get_image_size(image) == ref.size
        if has_same_size and matches_checksum(image, ref.location[-1], reads_planes):
            return prepare_image(image, reads_planes)
        cause = "has changed"
    except ImageError as error:
        cause = f"cannot be read ({error})"
    raise ImageError(
        f"this needs the pixels of {ref.name!r}, and {redact_url(original.url)}, which they were "
        f"cached from, {cause}. Cache the images again, or use a model that needs no pixels, such "
        "as pedestrian-fast"
    )
