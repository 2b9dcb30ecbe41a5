"""Paths and URLs of label files."""

import io
import json
import os
import posixpath
from collections.abc import Iterable, Iterator
from typing import IO
from urllib.parse import quote, unquote

from fastpyr.storage.io import files, urls
from fastpyr.storage.io.local_paths import join_paths, to_forward_slashes
from fastpyr.storage.io.retries import call_with_retry

HEAD_BYTES = 65536
HIDDEN_PREFIXES = (".", "__MACOSX", "~$")


class LabelPath:
    """A local path or a URL. `str()` omits credentials. A remote file is fetched once."""

    __slots__ = ("_content", "is_remote", "text", "url")

    def __init__(self, url: str) -> None:
        self.url = url
        self.is_remote = urls.is_remote(url)
        self.text = normalize_location(url) if self.is_remote else url
        self._content: bytes | None = None

    def __str__(self) -> str:
        return urls.escape_invalid_utf8(self.text)

    def __truediv__(self, name: str) -> LabelPath:
        """Resolve a relative path, an absolute path or a URL against this directory."""
        if urls.is_remote(name):
            return LabelPath(name)
        name = name.replace("\\", "/")
        if not self.is_remote:
            return LabelPath(join_paths(self.url, name))
        scheme, _, address = self.url.partition("://")
        if urls.is_http_url(self.url):
            address = address.partition("?")[0]
            name = quote(name)
        host, _, directory = address.partition("/")
        path = posixpath.normpath(posixpath.join("/", directory, name))
        return LabelPath(f"{scheme}://{host}{path}".removesuffix("/"))

    @property
    def parent(self) -> LabelPath:
        return self / ".."

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0] or self.name

    @property
    def suffix(self) -> str:
        """The extension in lower case."""
        return self.name.removeprefix(self.stem).lower()

    def get_relative_name(self, directory: LabelPath) -> str:
        """Return the path below `directory`, or the whole path if it is outside `directory`."""
        return f"{self.text}/".removeprefix(f"{directory.text}/").removesuffix("/")

    def is_file(self) -> bool:
        if not self.is_remote:
            return os.path.isfile(self.url)  # noqa: PTH113 (a Path costs more than the call)
        metadata = files.read_file_metadata(self.url)
        return metadata is not None and metadata["type"] != "directory"

    def is_readable(self) -> bool:
        try:
            return self.is_file()
        except PermissionError:  # credentials may be limited to the data set's prefix
            return False

    def is_directory(self) -> bool:
        if not self.is_remote:
            return os.path.isdir(self.url)  # noqa: PTH112
        if urls.is_http_url(self.url):
            # A web server reports every resource as a file, and a directory has an index page.
            return not self.suffix and bool(self._list_web_directory())
        metadata = files.read_file_metadata(self.url)
        return metadata is not None and metadata["type"] == "directory"

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.read_bytes()) if self.is_remote else files.open_file(self.url)

    def read_bytes(self) -> bytes:
        if not self.is_remote:
            with open(self.url, "rb", buffering=0) as file:  # noqa: PTH123
                return file.readall()
        if self._content is None:
            self._content = files.read_bytes(self.url)
        return self._content

    def read_text(self, errors: str = "strict") -> str:
        """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
        content = self.read_bytes()
        return content.decode(json.detect_encoding(content), errors)

    def read_head(self) -> str:
        """Return the first `HEAD_BYTES` as text, without leading whitespace."""
        with self.open() as file:
            content = file.read(HEAD_BYTES)
        return content.decode(json.detect_encoding(content), errors="replace").lstrip()

    def list_files(self, suffixes: tuple[str, ...], *, recursive: bool = True) -> list[LabelPath]:
        """Return the files below this directory that have one of `suffixes` and are not hidden."""
        if not self.is_directory():
            return []
        paths = self._walk_remote(recursive) if self.is_remote else self._walk_local(recursive)
        return [path for path in paths if path.text.lower().endswith(suffixes)]

    def _walk_local(self, recursive: bool) -> Iterator[LabelPath]:
        visited = set()
        for directory, subdirectories, names in os.walk(self.url, True, _raise_error, True):
            visited.add(os.path.realpath(directory))
            subdirectories[:] = [
                name
                for name in sorted(subdirectories)
                if recursive
                and not name.startswith(HIDDEN_PREFIXES)
                and os.path.realpath(f"{directory}/{name}") not in visited
            ]
            for name in sorted(names):
                if not name.startswith(HIDDEN_PREFIXES):
                    yield LabelPath(to_forward_slashes(f"{directory}/{name}"))

    def _walk_remote(self, recursive: bool) -> Iterator[LabelPath]:
        if urls.is_http_url(self.url):
            names = self._list_web_directory()
        else:
            names = sorted(files.list_directory(self.url, recursive=recursive))
        for name in names:
            if any(part.startswith(HIDDEN_PREFIXES) for part in name.split("/")):
                continue
            if not name.endswith("/"):
                yield self / name
            elif recursive:
                yield from (self / name)._walk_remote(recursive)

    def _list_web_directory(self) -> list[str]:
        """Return the names that the index page links to. Those of directories end in a slash."""
        directory_url = f"{(self / '.').url}/"
        filesystem, path = files.get_filesystem(directory_url)
        try:
            links = call_with_retry(directory_url, lambda: filesystem.ls(path, detail=False))
        except FileNotFoundError:
            return []
        names = {unquote(link.removeprefix(directory_url)) for link in links if "?" not in link}
        return sorted(name for name in names if name.strip("/") and "://" not in name)


def normalize_location(url: str) -> str:
    """Return a path or URL without credentials, percent-encoding or a trailing slash."""
    text = urls.redact_url(url).removesuffix("/")
    return unquote(text) if urls.is_http_url(url) else text


def prefetch_files(paths: Iterable[LabelPath]) -> None:
    """Fetch the remote files concurrently, so that readers do not wait for each in turn."""
    for _ in files.map_concurrently(
        LabelPath.read_bytes, (path for path in paths if path.is_remote)
    ):
        pass


def _raise_error(error: OSError) -> None:
    raise error
