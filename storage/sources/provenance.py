"""Where an image came from, in the terms of the user's own data."""

from collections.abc import Sequence
from functools import cache, lru_cache

from fastpyr.storage.io.refs import Container, ImageRef, TableRow
from fastpyr.storage.io.urls import redact_url, to_absolute_url
from fastpyr.storage.sources import identity
from fastpyr.storage.sources.discovery import FileState, stat_file
from fastpyr.storage.sources.formats import find_file_reader, get_reader
from fastpyr.storage.sources.inline_images import INLINE
from fastpyr.storage.sources.parquet_images import ParquetImages
from fastpyr.storage.sources.reading import list_container
from fastpyr.storage.sources.video_frames import get_frame_info


def get_paths(refs: Sequence[ImageRef]) -> list[str | None]:
    """Return the path of each image, or of its video, without credentials.

    A file keeps the spelling of its table, manifest or argument; any other is absolute. An archive
    counts as a directory. An image that was given in memory may have no path.
    """
    file_names: dict[str, str] = {}  # by key, since all members of a container share it
    paths = []
    for listed_ref in refs:
        ref = get_reader(listed_ref.kind).get_original_ref(listed_ref)
        row_path = None if ref.row is None else ref.row.path
        if ref.kind == INLINE or (row_path and ref.kind == ParquetImages.kind):
            paths.append(row_path)
            continue
        path = row_path or redact_url(ref.url)
        if identity.is_container_member(ref):
            if ref.key not in file_names:
                file_names[ref.key] = identity.get_file_name(ref, None)
            member_name = _get_member_name(ref, file_names[ref.key])
            if get_frame_info(ref) is not None:
                member_name = member_name.rpartition("/")[0]
            if member_name:
                path = f"{path}/{member_name}"
        paths.append(path)
    return paths


def _get_member_name(ref: ImageRef, file_name: str) -> str:
    """Return an image's name inside its container; empty for the container's own failed row."""
    return ref.name[len(file_name) + 1 :] if file_name else ref.name


def find_refs_by_path(
    names: Sequence[str], paths: Sequence[str | None], frames: Sequence[int | None]
) -> list[ImageRef]:
    """Return a reference to each image, from its name and the path and frame that a result gave."""
    list_members = lru_cache(maxsize=16)(_list_members)

    @cache
    def get_container_key(url: str) -> str | None:
        if find_file_reader(url) is None:
            return None
        file = stat_file("", url)
        return f"{file.byte_count} {file.version}" if file.state is FileState.PRESENT else None

    def find_ref(name: str, path: str | None, frame: int | None) -> ImageRef:
        if path is None:
            return ImageRef(name, "", error="its row has no path")
        url = to_absolute_url(path)
        components = (url if frame is None else f"{url}/{frame:06}").split("/")
        for count in range(2, len(components)):
            container_url = "/".join(components[:count])
            if key := get_container_key(container_url):
                missing_ref = ImageRef(name, url, error="its container has no such image")
                members = list_members(container_url, key)
                return members.get("/".join(components[count:]), missing_ref)._replace(name=name)
        file = stat_file(name, url)
        return ImageRef(
            name, url, key=identity.compute_key(name, file, "image", 1), row=TableRow(path)
        )

    return list(map(find_ref, names, paths, frames, strict=True))


def restore_frame_location(ref: ImageRef) -> ImageRef:
    """Give a frame that format version 1 recorded its time, if its video is still readable."""
    frame = get_frame_info(ref)
    if frame is None or frame.time is not None or not identity.is_container_member(ref):
        return ref
    member_name = _get_member_name(ref, identity.get_file_name(ref, None))
    members = _list_last_members(ref.url, ref.key)
    return ref._replace(location=members.get(member_name, ref).location)


def _list_members(url: str, key: str) -> dict[str, ImageRef]:
    reader = find_file_reader(url)
    refs = list_container(Container("", url, reader.kind, key, 0)) if reader else []
    return {ref.name: ref for ref in refs}


_list_last_members = lru_cache(maxsize=1)(_list_members)
