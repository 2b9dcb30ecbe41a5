"""What workers do with references: list a container, and read images or their sizes."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby

import numpy as np

from fastpyr.core.common.arrays import Size
from fastpyr.core.imaging.image_source import ImageSource, prepare_image
from fastpyr.storage.io.images import ImageError, open_image
from fastpyr.storage.io.pixel_checksums import compute_pixel_checksum, matches_checksum
from fastpyr.storage.io.refs import Container, ImageData, ImageRef, Pixels, RequiredLevels
from fastpyr.storage.io.urls import is_http_url
from fastpyr.storage.sources.base import ListingContext, capture_error
from fastpyr.storage.sources.formats import get_reader
from fastpyr.storage.sources.image_files import ImageFileReader, read_signed_contents
from fastpyr.storage.sources.signatures import Signature, SignedContent, read_signature_if_possible


def list_container(
    container: Container,
    every: int = 1,
    heartbeat: Callable[[], object] = bool,
    skipped: Counter[str] | None = None,
) -> list[ImageRef]:
    """Return the container's images, and a failed reference for any part that is unreadable.

    `heartbeat` is called for each member. Ignored members are added to `skipped`, by extension.
    """
    context = ListingContext(every, heartbeat=heartbeat)
    refs = list(get_reader(container.kind).list_images(container, context))
    if skipped is not None:
        skipped.update(context.skipped)
    return refs


def read_images(
    refs: Iterable[ImageRef],
    required_levels: RequiredLevels = (),
    reads_planes: bool = False,
    signatures: dict[str, Signature | None] | None = None,
) -> Iterator[ImageData | ImageError]:
    """Yield the pixels of each reference, its pyramid if it is in a store, or its error.

    Pixels are an RGB array; with `reads_planes`, an `ImageSource` where the format has one.
    Each file's signature is added to `signatures` by key. It is taken before the file's content,
    so that any later change invalidates it.
    """
    for group in _group_by_container(refs):
        first_ref = group[0]
        if signatures is not None and not first_ref.error:
            if first_ref.kind == ImageFileReader.kind:
                yield from _read_signed_files(group, reads_planes, signatures)
                continue
            if first_ref.key not in signatures:
                signature = read_signature_if_possible(first_ref.url)
                signatures.update((ref.key, signature) for ref in group)
        images = open_images(group, required_levels)
        yield from map(partial(_prepare_image, reads_planes), group, images, strict=True)


def open_images(
    refs: Iterable[ImageRef], required_levels: RequiredLevels = ()
) -> Iterator[ImageData | ImageError]:
    """Yield each reference's image from its reader: perhaps undecoded, and not verified."""
    for group in _group_by_container(refs):
        if group[0].error:
            yield from [ImageError(group[0].error)] * len(group)
        else:
            yield from get_reader(group[0].kind).read_images(group, required_levels)


def _read_signed_files(
    refs: Sequence[ImageRef], reads_planes: bool, signatures: dict[str, Signature | None]
) -> Iterator[ImageData | ImageError]:
    def open_and_sign(ref: ImageRef, file: SignedContent | ImageError) -> ImageData | ImageError:
        if isinstance(file, ImageError):
            return file
        content, signature = file
        image = _prepare_image(reads_planes, ref, capture_error(open_image, content))
        # A server may give no validator, so later reads of an HTTP image compare its pixels.
        if signature and is_http_url(ref.url) and isinstance(image, np.ndarray | ImageSource):
            signature = Signature(signature.status, compute_pixel_checksum(image))
        signatures.setdefault(ref.key, signature)
        return image

    return map(open_and_sign, refs, read_signed_contents(refs), strict=True)


def _prepare_image(
    reads_planes: bool, ref: ImageRef, image: ImageData | ImageError
) -> ImageData | ImageError:
    def verify_and_decode(pixels: Pixels) -> Pixels:
        if ref.checksum is not None and not matches_checksum(pixels, ref.checksum, reads_planes):
            raise ImageError("the image has changed since it was first read")
        return prepare_image(pixels, reads_planes)

    if isinstance(image, np.ndarray | ImageSource):
        return capture_error(verify_and_decode, image)
    return image


def read_sizes(refs: Iterable[ImageRef]) -> Iterator[Size | ImageError]:
    """Yield the displayed (height, width) of each reference, or its error."""
    for group in _group_by_container(refs):
        if group[0].error:
            yield from [ImageError(group[0].error)] * len(group)
        else:
            yield from get_reader(group[0].kind).read_sizes(group)


def _group_by_container(refs: Iterable[ImageRef]) -> Iterator[list[ImageRef]]:
    """Group consecutive references that are read together: image files, or one container's."""

    def get_group_key(ref: ImageRef) -> tuple[str | None, str | None]:
        return ref.error, None if ref.kind == ImageFileReader.kind else ref.url

    return (list(group) for _, group in groupby(refs, get_group_key))
