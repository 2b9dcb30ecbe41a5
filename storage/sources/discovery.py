"""Discovery of files in directories, by pattern and by name, with their sizes and versions."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from fnmatch import fnmatchcase
from itertools import batched
from stat import S_ISDIR
from typing import Any, NamedTuple, Self

import bracex

from fastpyr.errors import InputError
from fastpyr.storage.io import files
from fastpyr.storage.io.refs import TableRow, is_hidden
from fastpyr.storage.io.urls import escape_invalid_utf8, is_http_url, is_remote, redact_url
from fastpyr.storage.sources.formats import find_file_reader, get_file_kind
from fastpyr.storage.sources.inline_images import URL_PREFIX, compute_content_digest
from fastpyr.storage.sources.parquet_images import has_image_bytes
from fastpyr.storage.sources.signatures import format_local_status

MAX_BRACE_EXPANSIONS = 1_000_000
STAT_BATCH_SIZE = 256
ZARR_METADATA_NAME = "zarr.json"
JOB_DIRECTORY_NAME = "_job"
_WILDCARD = re.compile(r"[*?\[]")


class FileState(Enum):
    PRESENT = auto()
    DIRECTORY = auto()
    MISSING = auto()  # the storage reports that it does not exist
    UNAVAILABLE = auto()  # it may exist, but could not be examined


class File(NamedTuple):
    name: str
    url: str
    byte_count: int = 0
    version: str = ""  # the modification time or ETag
    status: str = ""  # `Signature.status` of a local file
    state: FileState = FileState.PRESENT
    row: TableRow | None = None


def stat_file(name: str, url: str) -> File:
    """Return a file's size, version and state. An HTTP image is assumed to be present."""
    try:
        if not is_remote(url):
            return _stat_local_file(name, url)
        if is_http_url(url) and find_file_reader(redact_url(url)) is None:
            return File(name, url)  # a request for each image would make the driver a bottleneck
        metadata = files.read_file_metadata(url)
    except FileNotFoundError, NotADirectoryError:
        metadata = None
    except OSError, ValueError:
        return File(name, url, state=FileState.UNAVAILABLE)
    if metadata is None:
        return File(name, url, state=FileState.MISSING)
    return _parse_remote_metadata(name, url, metadata)


def _stat_entry(entry: tuple[str, str, TableRow | None]) -> File:
    name, url, row = entry
    if row is not None and url.startswith(URL_PREFIX):
        return File(name, url, version=compute_content_digest(row), row=row)
    return stat_file(name, url)._replace(row=row)


def _stat_local_file(name: str, url: str) -> File:
    result = os.stat(url)  # noqa: PTH116 (called for each of millions of files)
    if S_ISDIR(result.st_mode):
        return File(name, url, state=FileState.DIRECTORY)
    return File(name, url, result.st_size, str(result.st_mtime_ns), format_local_status(result))


def _parse_remote_metadata(name: str, url: str, metadata: Mapping[str, Any]) -> File:
    if metadata.get("type") == "directory":
        return File(name, url, state=FileState.DIRECTORY)
    version_keys = ("ETag", "etag", "mtime", "created")
    version = next((metadata[key] for key in version_keys if key in metadata), "")
    return File(name, url, metadata.get("size") or 0, str(version))


def expand_braces(pattern: str) -> list[str]:
    try:
        return bracex.expand(pattern, limit=MAX_BRACE_EXPANSIONS)
    except (bracex.ExpansionLimitException, RecursionError) as error:
        raise InputError(
            f"the source pattern expands to over {MAX_BRACE_EXPANSIONS:,} paths"
        ) from error


@dataclass(eq=False)
class _PatternNode:
    """A trie of glob patterns by path component, so literal components cost one lookup."""

    literals: dict[str, _PatternNode] = field(default_factory=dict)
    wildcards: dict[str, _PatternNode] = field(default_factory=dict)
    is_recursive: bool = False  # reached by `**`, so it matches further components too
    is_terminal: bool = False

    @classmethod
    def from_patterns(cls, patterns: Iterable[str]) -> Self:
        root = cls()
        for pattern in patterns:
            node: _PatternNode = root
            for component in filter(None, pattern.split("/")):
                children = node.wildcards if _WILDCARD.search(component) else node.literals
                node = children.setdefault(component, cls(is_recursive=component == "**"))
            node.is_terminal = True
        return root

    def match_component(self, component: str) -> Iterator[_PatternNode]:
        """Yield the nodes that follow this one after `component`."""
        # A directory that matches is taken whole, as if a shell had expanded the pattern.
        if self.is_terminal or self.is_recursive:
            yield self
        if component in self.literals:
            yield self.literals[component]
        for wildcard, child in self.wildcards.items():
            if child.is_recursive:
                yield from child.match_component(component)
            elif fnmatchcase(component, wildcard):
                yield child


type _Patterns = Sequence[_PatternNode] | None  # None matches every path


def _match_component(patterns: _Patterns, component: str) -> _Patterns:
    """Return the patterns for the paths below `component`; None if it matches whole."""
    if patterns is None:
        return None
    nodes = dict.fromkeys(node for parent in patterns for node in parent.match_component(component))
    return None if any(node.is_terminal for node in nodes) else list(nodes)


class FileFinder:
    """Finds images and containers, and counts all other files in `skipped`, by extension."""

    def __init__(self, skipped: Counter[str]) -> None:
        self.skipped = skipped

    def match_pattern(self, root: str, pattern: str) -> Iterator[File]:
        patterns = expand_braces(pattern)
        if is_http_url(root) or not _WILDCARD.search(pattern):
            name_offset = len(redact_url(root)) + 1
            urls = (f"{root}/{path}" for path in patterns)
            return self.stat_files((redact_url(url)[name_offset:], url, None) for url in urls)
        return self._walk(root, "", [_PatternNode.from_patterns(patterns)])

    def stat_files(self, entries: Iterable[tuple[str, str, TableRow | None]]) -> Iterator[File]:
        """Yield the file of each name, URL and row, even if missing; for a directory, its files."""
        for batch in batched(entries, STAT_BATCH_SIZE, strict=False):
            map_batch: Callable[..., Iterator[File]] = map
            if any(_needs_request(url) for _, url, _ in batch):
                map_batch = files.map_concurrently
            for file in map_batch(_stat_entry, batch):
                if file.state is not FileState.DIRECTORY:
                    yield file
                    continue
                for member in self.walk_directory(file.url, f"{file.name}/"):
                    if file.row is None:
                        yield member
                    else:
                        path = str(file.row.path).rstrip("/") + member.name[len(file.name) :]
                        yield member._replace(row=file.row._replace(path=path))

    def walk_directory(self, directory: str, prefix: str = "") -> Iterator[File]:
        """Yield the files below `directory` by name. Follow symbolic links, but not in cycles."""
        return self._walk(directory, prefix, None)

    def _walk(self, directory: str, prefix: str, patterns: _Patterns) -> Iterator[File]:
        if is_remote(directory):
            return self._walk_remote(directory, prefix, patterns)
        return self._walk_local(directory, prefix, patterns, frozenset(), is_in_output=False)

    def _walk_local(
        self,
        directory: str,
        prefix: str,
        patterns: _Patterns,
        ancestors: frozenset[str],
        is_in_output: bool,
    ) -> Iterator[File]:
        real_path = os.path.realpath(directory)
        if real_path in ancestors:
            return
        try:
            with os.scandir(f"{directory}/") as entries:
                names = sorted(map(_get_entry_name, entries))
        except OSError:
            if not prefix:
                raise
            yield File(prefix, directory, state=FileState.UNAVAILABLE)
            return
        if is_in_output and ZARR_METADATA_NAME in names:
            return  # a store has thousands of groups and arrays
        # Images beside an output's files are still found; its own files are not reported.
        is_in_output = is_in_output or f"{JOB_DIRECTORY_NAME}/" in names
        for name in names:
            component = name.removesuffix("/")
            remaining_patterns = _match_component(patterns, component)
            url = f"{directory}/{component}"
            if component == name:
                if remaining_patterns is None and self._accept_file(name, url, is_in_output):
                    yield stat_file(prefix + name, url)
            elif remaining_patterns != [] and self._accept_directory(component):
                yield from self._walk_local(
                    url, prefix + name, remaining_patterns, ancestors | {real_path}, is_in_output
                )

    def _walk_remote(self, directory: str, prefix: str, patterns: _Patterns) -> Iterator[File]:
        for metadata in files.iterate_directory(directory):
            name = metadata["name"].rpartition("/")[2]
            # A key may contain "//", which a pattern matches as one slash.
            remaining_patterns = _match_component(patterns, name) if name else patterns
            url = f"{directory}/{name}"
            if metadata["type"] != "directory":
                if remaining_patterns is None and self._accept_file(name, url):
                    yield _parse_remote_metadata(prefix + name, url, metadata)
            elif remaining_patterns != [] and self._accept_directory(name):
                if name.endswith(".zarr"):  # each of its groups would cost a request
                    self.skipped[".zarr"] += 1
                else:
                    yield from self._walk_remote(url, f"{prefix}{name}/", remaining_patterns)

    def _accept_file(self, name: str, url: str, is_in_output: bool = False) -> bool:
        if name.startswith("."):
            category = "hidden files"
        elif get_file_kind(name) in (None, "manifest"):
            category = get_extension(name)
            if category == ".parquet" and not is_in_output and has_image_bytes(url):
                return True
        else:
            return True
        if not is_in_output:
            self.skipped[category] += 1
        return False

    def _accept_directory(self, name: str) -> bool:
        if is_hidden(name):
            self.skipped["hidden directories"] += 1
            return False
        return True


def _needs_request(url: str) -> bool:
    if is_http_url(url):
        return find_file_reader(redact_url(url)) is not None
    return is_remote(url)


def _get_entry_name(entry: os.DirEntry[str]) -> str:
    """Return the name of a directory entry, with a trailing slash for a directory."""
    try:
        return f"{entry.name}/" if entry.is_dir() else entry.name
    except OSError:  # such as a stale mount; scanning it reports it as unavailable
        return f"{entry.name}/"


def get_extension(name: str) -> str:
    return escape_invalid_utf8(os.path.splitext(name)[1].lower())  # noqa: PTH122 (may be a URL)
