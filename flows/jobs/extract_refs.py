"""The references of an `extract` job, each of which holds an `Extraction`, and their reader.

The engine treats each as a file of its own, whose key changes with the image or its boxes.
"""

import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import BytesIO
from itertools import groupby
from typing import Any, NamedTuple

from fastpyr.core.common.arrays import Size
from fastpyr.core.imaging.image_source import to_image_source
from fastpyr.storage.io import files, images, jpeg
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.io.pixel_checksums import matches_checksum
from fastpyr.storage.io.refs import Container, ImageRef, RequiredLevels
from fastpyr.storage.io.urls import redact_url
from fastpyr.storage.results.extracts import (
    JPEG_SUFFIX,
    VIDEO_SUFFIX,
    Box,
    Extraction,
    Product,
    StemAllocator,
    get_image_suffix,
)
from fastpyr.storage.sources.base import (
    ContainerReader,
    ListingContext,
    capture_error,
    get_reader,
    register_reader,
)
from fastpyr.storage.sources.identity import add_name_suffix
from fastpyr.storage.sources.reading import open_images, read_sizes
from fastpyr.storage.sources.video_frames import FrameInfo, get_frame_info


class EncodedImage(NamedTuple):
    """An image's file, which is copied without being decoded."""

    size: Size
    content: bytes


def build_extraction_refs(
    sources: Iterable[ImageRef],
    boxes: Mapping[str, list[Box]],
    product: Product,
    output: str,
    draws_videos: bool,
) -> list[ImageRef]:
    """Return a reference for each of the `sources`. The frames of drawn videos come last."""
    allocator = StemAllocator()
    extractions = []
    frames_by_video: dict[str, list[tuple[FrameInfo, ImageRef]]] = {}
    for source in sources:
        if draws_videos and (frame := get_frame_info(source)):
            frames_by_video.setdefault(frame.video, []).append((frame, source))
        elif source.name in boxes:
            name = _redact_name(source.name)
            stem = allocator.allocate_stem(name, get_image_suffix(name))
            suffix = _get_source_suffix(source) if product is Product.COPY else ""
            extractions.append(
                Extraction(product, stem, suffix or JPEG_SUFFIX, boxes[source.name], source)
            )
    video_allocator = StemAllocator()
    for video, frames in frames_by_video.items():
        name = _redact_name(video)
        stem = video_allocator.allocate_stem(name, posixpath.splitext(name)[1])
        ordered_sources = [source for _, source in sorted(frames, key=lambda item: item[0].frame)]
        extractions += _plan_video(stem, ordered_sources, boxes)
    return [_build_ref(extraction, index, output) for index, extraction in enumerate(extractions)]


def _redact_name(name: str) -> str:
    """Return a name without credentials: a user's table may name its images by signed URLs."""
    redacted_name = redact_url(name)
    return name if redacted_name == name else add_name_suffix(redacted_name, name)


def _get_source_suffix(source: ImageRef) -> str:
    """Return the extension of an image's file, or an empty string if it is not known."""
    url = redact_url(source.url) if source.kind == "image" else ""
    return get_image_suffix(_redact_name(source.name)) or get_image_suffix(url)


def _plan_video(
    stem: str, sources: Sequence[ImageRef], boxes: Mapping[str, list[Box]]
) -> Iterator[Extraction]:
    # A frame's packet depends on the frames before it, so any change redoes the whole video.
    frames = [
        (source.name, source.key, *map(tuple, boxes.get(source.name, ()))) for source in sources
    ]
    version = files.compute_digest(frames)
    for position, source in enumerate(sources):
        frame_boxes = boxes.get(source.name, [])
        yield Extraction(
            Product.VIDEO_FRAME, stem, VIDEO_SUFFIX, frame_boxes, source, version, position
        )


def _build_ref(extraction: Extraction, index: int, output: str) -> ImageRef:
    source = extraction.source
    record = extraction.to_json()
    # With the source's URL in `url`, the engine would redo an image whose file has since changed.
    return ImageRef(
        name=_redact_name(source.name),
        url=output,
        kind=ExtractionReader.kind,
        location=(index, record),
        key=files.compute_digest(source.name, record),
        error=source.error,
        checksum=source.checksum,
        origin_url=source.url,
    )


class ExtractionReader(ContainerReader):
    """Reads the source of each extraction: as a file if it is to be copied, or else as pixels."""

    kind = "extraction"

    def list_images(self, container: Container, context: ListingContext) -> Iterable[ImageRef]:
        return ()

    def read_sizes(self, refs: Sequence[ImageRef]) -> Iterator[Size | ImageError]:
        return read_sizes(Extraction.from_ref(ref).source for ref in refs)

    def read_images(
        self, refs: Sequence[ImageRef], required_levels: RequiredLevels
    ) -> Iterator[Any]:
        extractions = list(map(Extraction.from_ref, refs))
        sources = [extraction.source for extraction in extractions]
        if extractions[0].product is not Product.COPY:
            yield from open_images(sources)
            return
        sources = [
            source._replace(checksum=ref.checksum)
            for source, ref in zip(sources, refs, strict=True)
        ]
        for (is_frame, _), group in groupby(sources, _get_group_key):
            members = list(group)
            if is_frame:
                yield from open_images(members)
                continue
            contents = get_reader(members[0].kind).read_contents(members)
            for source, content in zip(members, contents, strict=True):
                if content is None:
                    yield from open_images([source])
                elif isinstance(content, ImageError):
                    yield content
                else:
                    yield capture_error(_prepare_copy, source, content)


def _get_group_key(source: ImageRef) -> tuple[bool, str | None]:
    return get_frame_info(source) is not None, None if source.kind == "image" else source.url


def _prepare_copy(source: ImageRef, content: bytes) -> Any:
    """Return the file; or its pixels if it is to be named .jpg and has another format."""
    is_named_correctly = _get_source_suffix(source) or content.startswith(jpeg.SIGNATURE)
    if source.checksum is None and is_named_correctly:
        return EncodedImage(images.read_image_size(BytesIO(content)), content)
    image = images.open_image(content)
    if source.checksum is not None and not matches_checksum(image, source.checksum):
        raise ImageError("the image has changed since it was first read")
    rgb = to_image_source(image).get_rgb()
    height, width, _ = rgb.shape
    return EncodedImage((height, width), content) if is_named_correctly else rgb


register_reader(ExtractionReader())
