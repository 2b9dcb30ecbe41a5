"""From the `source` argument to checked sources, each with a prefix for its images' names."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from copy import replace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from fastpyr.errors import InputError
from fastpyr.storage.io import files
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import (
    Location,
    escape_invalid_utf8,
    is_http_url,
    is_remote,
    redact_url,
    to_absolute_url,
)
from fastpyr.storage.sources.discovery import get_extension
from fastpyr.storage.sources.formats import (
    detect_file_kind,
    find_directory_reader,
    get_file_kind,
    get_reader,
)
from fastpyr.storage.sources.manifests import is_manifest_directory
from fastpyr.storage.sources.parquet_images import ParquetImages, has_image_bytes
from fastpyr.storage.sources.tables import Table, open_table

# An iterable is a collection of locations or references, or any table that `open_table` takes.
type Sources = Location | Iterable[Any]

# These kinds are stored in job records. All others are those of a `ContainerReader`.
DIRECTORY = "folder"
PATTERN = "pattern"
MANIFEST = "manifest"
IMAGE = "image"
TABLE = "table"
TABLE_ROOT = "<table>"

MAX_STREAM_SOURCES = 50_000  # a longer list is streamed as a table, without a check of each item

_PARQUET_KINDS = (ParquetImages.kind, DIRECTORY)


@dataclass(frozen=True)
class Source:
    """A path or URL that the user named, or a table in memory."""

    root: str  # for a pattern, the directory before its first wildcard
    kind: str
    pattern: str = ""
    prefix: str = ""  # of its images' names: empty, or ending in a slash
    is_missing: bool = False  # an earlier run read it, and it is no longer there
    spelling: str = field(default="", compare=False)  # the argument, if it is a relative path
    table: Table | None = field(default=None, compare=False)

    @classmethod
    def from_record(cls, record: Mapping[str, str]) -> Self:
        return cls(record["root"], record["kind"], record["pattern"], record["prefix"])

    def to_record(self) -> dict[str, str]:
        """Return the source as JSON, without credentials."""
        root = redact_url(self.root)
        pattern = self.pattern and redact_url(f"{self.root}/{self.pattern}")[len(root) + 1 :]
        return {"root": root, "kind": self.kind, "pattern": pattern, "prefix": self.prefix}

    @property
    def url(self) -> str:
        return f"{self.root}/{self.pattern}" if self.pattern else self.root

    @property
    def display_name(self) -> str:
        return escape_invalid_utf8(redact_url(self.url))


def is_directory_container(source: Source) -> bool:
    """Return whether one reader lists and reads the whole directory, as for a pyramid store."""
    if source.kind in (DIRECTORY, PATTERN, MANIFEST, IMAGE, TABLE):
        return False
    return not get_reader(source.kind).suffixes


def collect_locations(source: Any, is_streaming: bool = False) -> list[Any]:
    """Return the paths, URLs or references in a `source` argument, or else its one `Table`.

    An iterator is consumed, so that it can be listed again, unless `is_streaming`.
    """
    if isinstance(source, str | bytes | os.PathLike | Table):
        source = [source]
    if isinstance(source, Iterator) and not is_streaming:
        return [open_table(list(source))]
    if not isinstance(source, list | tuple | Set):
        if not isinstance(source, Iterable) and not hasattr(source, "columns"):
            raise InputError(
                f"source must be a path, a URL or a collection of them; got {source!r}"
            )
        return [open_table(source)]
    if is_streaming and len(source) > MAX_STREAM_SOURCES:
        return [open_table(source)]
    locations = [
        item if isinstance(item, ImageRef | Table) else _decode_location(item) for item in source
    ]
    if not locations or not all(locations):
        raise InputError("no source was given")
    # The iteration order of a set differs between processes.
    return sorted(locations) if isinstance(source, set | frozenset) else locations


def _decode_location(item: object) -> str:
    if not isinstance(item, str | bytes | os.PathLike):
        raise InputError(f"source must contain only paths and URLs; got a {type(item).__name__}")
    return str(os.fsdecode(item))


def resolve_sources(
    locations: Sequence[Any], skipped: Counter[str], recorded: Sequence[Source] = ()
) -> list[Source]:
    """Classify each location. It must exist, unless it is among the `recorded` sources."""
    if isinstance(locations[0], Table):
        return [Source(TABLE_ROOT, TABLE, table=locations[0])]
    spellings = {to_absolute_url(location): os.fspath(location) for location in locations}
    recorded_by_url = {source.url: source for source in recorded}
    sources = []
    for url, spelling in spellings.items():
        source = _classify_source(url)
        earlier = recorded_by_url.get(redact_url(url))
        # A local pattern's root is its deepest existing directory, so it differs if that is gone.
        if earlier is not None and (source is None or redact_url(source.root) != earlier.root):
            source = replace(earlier, is_missing=True)
        if source is None:
            raise InputError(f"{escape_invalid_utf8(redact_url(url))} does not exist")
        if earlier is not None and earlier.kind == MANIFEST and source.kind in _PARQUET_KINDS:
            source = replace(source, kind=MANIFEST)  # format version 1 ignored a column of images
        sources.append(source if spelling == url else replace(source, spelling=spelling))
    if all(source.is_missing for source in sources):
        raise InputError(f"{sources[0].display_name} does not exist")
    return _drop_label_files(sources, skipped)


def _classify_source(url: str) -> Source | None:
    """Return the source at `url`, with an empty kind if its suffix is unknown."""
    wildcard = re.search(r"\{" if is_http_url(url) else r"[*?\[{]", url)
    metadata = None if wildcard and is_http_url(url) else files.read_file_metadata(url)
    if metadata is None:
        return None if wildcard is None else _split_pattern(url, wildcard.start())
    if metadata["type"] != "directory" and not os.path.isdir(url):  # noqa: PTH112 (may be a URL)
        if get_extension(redact_url(url)) == ".parquet" and has_image_bytes(url):
            return Source(url, ParquetImages.kind)
        return Source(url, get_file_kind(redact_url(url)) or "")
    if reader := find_directory_reader(url):
        return Source(url, reader.kind)
    return Source(url, MANIFEST if is_manifest_directory(url) else DIRECTORY)


def _split_pattern(url: str, wildcard_offset: int) -> Source:
    if is_http_url(url):  # the root must not end inside the query
        root = url[:wildcard_offset].partition("?")[0].rpartition("/")[0]
    elif is_remote(url):
        root = url[:wildcard_offset].rpartition("/")[0]
    else:  # an existing directory may have brackets in its name
        directory = next(parent for parent in Path(url).parents if parent.is_dir())
        root = directory.as_posix().rstrip("/")
    return Source(root, PATTERN, url[len(root) + 1 :])


def _drop_label_files(sources: Sequence[Source], skipped: Counter[str]) -> list[Source]:
    """Drop the label files that a shell lists with the images when it expands `photos/*`."""
    image_directories = {_get_parent(source.root) for source in sources if source.kind == IMAGE}
    kept_sources = []
    for source in sources:
        if source.kind in (MANIFEST, "") and _get_parent(source.root) in image_directories:
            skipped[get_extension(redact_url(source.root))] += 1
        elif kind := source.kind or detect_file_kind(source.root):
            kept_sources.append(replace(source, kind=kind))
        else:
            raise InputError(
                f"no images in {source.display_name}: it is not an image, archive, video "
                "or manifest"
            )
    return kept_sources


def _get_parent(url: str) -> str:
    return url.rpartition("/")[0]


def assign_prefixes(
    sources: Sequence[Source], recorded: Sequence[Source] = (), reserved: Collection[str] = ()
) -> list[Source]:
    """Return the sources with prefixes. Those that are `recorded` keep theirs.

    `reserved` has the first components of the recorded names, which a new prefix must avoid.
    """
    if sources[0].kind == TABLE:  # its names are whole paths
        return list(sources)
    if not recorded and len({source.root for source in sources}) == 1 and sources[0].kind != IMAGE:
        return list(sources)
    prefixes = {source.root: source.prefix for source in recorded}
    used_prefixes = set(prefixes.values())
    new_roots = {redact_url(source.root) for source in sources} - prefixes.keys()
    components = {root: escape_invalid_utf8(root).split("/") for root in sorted(new_roots)}

    def make_prefix(root: str, depth: int) -> str:
        return "/".join([*filter(None, components[root][-depth:]), ""])

    # As many trailing components as it takes to distinguish the new sources.
    distinct_count = len(set(map(tuple, components.values())))
    min_depth = 1
    while len({tuple(parts[-min_depth:]) for parts in components.values()}) < distinct_count:
        min_depth += 1
    for root, parts in components.items():
        candidates = (make_prefix(root, depth) for depth in range(min_depth, len(parts) + 2))
        prefixes[root] = next(
            (
                prefix
                for prefix in candidates
                if prefix not in used_prefixes and prefix.partition("/")[0] not in reserved
            ),
            f"{parts[-1]}~{files.compute_digest(root)[:8]}/",
        )
        used_prefixes.add(prefixes[root])
    return [replace(source, prefix=prefixes[redact_url(source.root)]) for source in sources]


def get_unprefixed_url(sources: Sequence[Source]) -> str | None:
    """Return the root of the source whose images' names have no prefix, if there is one."""
    return next((redact_url(source.root) for source in sources if not source.prefix), None)
