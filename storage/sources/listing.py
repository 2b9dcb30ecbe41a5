"""From sources to a stream of images and containers, each with a unique name and a key."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fastpyr.storage.io import files, images
from fastpyr.storage.io.refs import Container, ImageRef, RequiredLevels, TableRow
from fastpyr.storage.io.urls import escape_invalid_utf8, is_http_url, redact_url
from fastpyr.storage.sources import identity
from fastpyr.storage.sources.base import ListingContext
from fastpyr.storage.sources.discovery import File, FileFinder, FileState, stat_file
from fastpyr.storage.sources.formats import find_file_reader, get_reader
from fastpyr.storage.sources.inline_images import INLINE, URL_PREFIX
from fastpyr.storage.sources.manifests import read_manifest_rows
from fastpyr.storage.sources.resolution import (
    DIRECTORY,
    IMAGE,
    MANIFEST,
    PATTERN,
    TABLE,
    Source,
    Sources,
    is_directory_container,
)

__all__ = ["Entry", "FileNamer", "ListedFile", "RecordedNames", "Sources", "find_files"]

type Entry = ImageRef | Container

_MULTI_FILE_KINDS = (DIRECTORY, PATTERN, MANIFEST, TABLE)
REPEATED_ROWS = "rows that repeat a path"


class ListedFile(NamedTuple):
    """An image, or a container file whose images a worker has yet to list."""

    name: str
    entry: Entry
    status: str = ""  # `Signature.status` of a local file
    state: FileState = FileState.PRESENT


def find_files(source: Source, skipped: Counter[str]) -> Iterator[File]:
    """Yield the files of a source in a fixed order, with names relative to it."""
    finder = FileFinder(skipped)
    if source.is_missing:
        return iter(())
    if source.kind == DIRECTORY:
        return finder.walk_directory(source.root)
    if source.kind == PATTERN:
        return finder.match_pattern(source.root, source.pattern)
    if source.kind == MANIFEST:
        return finder.stat_files(read_manifest_rows(source.root, skipped))
    if source.table is not None:
        return finder.stat_files(source.table.iterate_entries())
    if is_directory_container(source):
        return iter([File("", source.root, state=FileState.DIRECTORY)])
    row = TableRow(redact_url(source.spelling)) if source.spelling else None
    return iter([stat_file("", source.root)._replace(row=row)])


def get_kind(source: Source, file: File) -> str:
    """Return the kind of the reader for a file of `source`."""
    if source.kind not in _MULTI_FILE_KINDS:
        return source.kind
    if file.url.startswith(URL_PREFIX):
        return INLINE
    reader = find_file_reader(redact_url(file.url))
    return reader.kind if reader else IMAGE


def make_locator(sources: Sequence[Source]) -> identity.Locator:
    if len(sources) == 1:
        return identity.Locator()
    return identity.Locator(
        source.root if source.kind in (DIRECTORY, PATTERN) else source.root.rpartition("/")[0]
        for source in sources
    )


class RecordedNames:
    """The names that earlier runs gave to files. This base class has none."""

    def has_key(self, key: str) -> bool:
        return False

    def has_unsigned_key(self, key: str) -> bool:
        """Return whether `key` is recorded without a signature, as in format version 1."""
        return False

    def find_name(self, location: str) -> str | None:
        return None

    def find_location(self, name: str) -> str | None:
        return None


class FileNamer:
    """Lists each file once, under its recorded name or else a name that no other file has."""

    def __init__(
        self,
        sources: Sequence[Source],
        every: int = 1,
        recorded: RecordedNames | None = None,
        locator: identity.Locator | None = None,
        *,
        keeps_columns: bool = False,
        is_streaming: bool = False,
    ) -> None:
        """With `keeps_columns`, a file's key covers its own columns. A stream lists every row."""
        self.repeated_row_count = 0  # rows whose own columns were dropped
        self._keeps_columns = keeps_columns
        self._every = every
        self._recorded = recorded or RecordedNames()
        self._locator = locator or make_locator(sources)
        # A single directory cannot repeat a file, so it is listed in constant memory.
        self._may_repeat = len(sources) > 1 or sources[0].kind == PATTERN
        if sources[0].kind in (MANIFEST, TABLE) and not is_streaming:
            self._may_repeat = True
        self._url_hashes: dict[int, int] = {}  # by the hash of the location
        self._name_hashes: set[int] = set()

    def name_files(
        self, source: Source, source_files: Iterable[File], required_levels: RequiredLevels = ()
    ) -> Iterator[ListedFile]:
        for file in source_files:
            if file.state is FileState.DIRECTORY:
                yield from self._list_directory_container(source, required_levels)
            elif listed_file := self._name_file(source, file):
                yield listed_file

    def _list_directory_container(
        self, source: Source, required_levels: RequiredLevels
    ) -> Iterator[ListedFile]:
        container = Container(source.prefix, source.root, source.kind, "", 0)
        context = ListingContext(self._every, required_levels)
        location = self._locator.compute_location(source.root)
        for ref in get_reader(source.kind).list_images(container, context):
            name = ref.name
            if not self._recorded.has_key(ref.key) and not self._is_name_free(name, location):
                name = identity.add_name_suffix(name, source.root)
                ref = ref._replace(name=name, key=files.compute_digest(name, ref.key))
            self._reserve_name(name)
            yield ListedFile(name, ref)

    def _name_file(self, source: Source, file: File) -> ListedFile | None:
        """Return the file with its name and key; None if it has been listed already."""
        address_digest = self._choose_address_digest(file.url) if is_http_url(file.url) else ""
        location = self._locator.compute_location(file.url, address_digest)
        if self._may_repeat:
            if hash(location) in self._url_hashes:
                return self._name_repeated_file(source, file)
            self._url_hashes[hash(location)] = hash(file.url)
        kind = get_kind(source, file)
        default_name = escape_invalid_utf8(source.prefix + file.name).rstrip("/")
        name = default_name
        key = self._compute_key(name, source, file, kind, address_digest)
        if not self._recorded.has_key(key):
            name = self._choose_name(default_name, file.url, location)
            if name != default_name:
                key = self._compute_key(name, source, file, kind, address_digest)
            if address_digest:
                version_1_key = identity.remove_columns_digest(key).partition("-")[0]
                key = version_1_key if self._recorded.has_key(version_1_key) else key
        self._reserve_name(name)
        return ListedFile(name, _make_entry(name, file, kind, key), file.status, file.state)

    def _name_repeated_file(self, source: Source, file: File) -> ListedFile | None:
        suffix = f"~{file.version[:8]}"
        # Images in memory may differ although their paths are equal.
        if file.url.startswith(URL_PREFIX) and not file.url.endswith(suffix):
            return self._name_file(
                source, file._replace(name=file.name + suffix, url=file.url + suffix)
            )
        if self._keeps_columns and file.row is not None and file.row.values:
            self.repeated_row_count += 1
        return None

    def _compute_key(
        self, name: str, source: Source, file: File, kind: str, address_digest: str
    ) -> str:
        key = identity.compute_key(name, file, kind, self._every, address_digest)
        if not self._keeps_columns or file.row is None:
            return key
        if source.kind == MANIFEST and self._recorded.has_unsigned_key(key):
            return key  # format version 1 kept no columns, and its results stay valid
        return identity.add_columns_digest(key, file.row)

    def _choose_address_digest(self, url: str) -> str:
        exact_digest = identity.compute_exact_address_digest(url)
        if self._recorded.find_name(self._locator.compute_location(url, exact_digest)) is not None:
            return exact_digest
        digest = identity.compute_address_digest(url)
        location = self._locator.compute_location(url, digest)
        is_taken = self._url_hashes.get(hash(location), hash(url)) != hash(url)
        return exact_digest if is_taken else digest

    def _choose_name(self, default_name: str, url: str, location: str) -> str:
        if (recorded_name := self._recorded.find_name(location)) is not None:
            return recorded_name
        if is_http_url(url):  # format version 1 recorded no address digest
            location = self._locator.compute_location(url)
            suffixed_name = identity.add_name_suffix(default_name, url)
            if self._recorded.find_location(suffixed_name) == location:
                return suffixed_name
        if self._is_name_free(default_name, location):
            return default_name
        return identity.add_name_suffix(default_name, url)

    def _is_name_free(self, name: str, location: str) -> bool:
        if hash(name) in self._name_hashes:
            return False
        return self._recorded.find_location(name) in (None, location)

    def _reserve_name(self, name: str) -> None:
        if self._may_repeat:
            self._name_hashes.add(hash(name))


def _make_entry(name: str, file: File, kind: str, key: str) -> Entry:
    if kind not in (IMAGE, INLINE):
        return Container(f"{name}/" if name else "", file.url, kind, key, file.byte_count, file.row)
    try:
        images.check_file_size(file.byte_count)
    except images.ImageError as error:
        return ImageRef(name, file.url, key=key, error=str(error), row=file.row)
    return ImageRef(name, file.url, kind, key=key, row=file.row)
