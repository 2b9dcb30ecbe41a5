"""The identity of a file: its location, which never changes, and its key, which has its version.

Both are stored, so neither contains a credential. An HTTP URL is represented by its redacted form
and an address digest.
"""

import re
from collections.abc import Iterable

from fastpyr.storage.io import files
from fastpyr.storage.io.local_paths import join_paths, resolve_links
from fastpyr.storage.io.refs import ImageRef, TableRow
from fastpyr.storage.io.urls import escape_invalid_utf8, is_remote, redact_url
from fastpyr.storage.sources.discovery import File
from fastpyr.storage.sources.formats import get_reader

# Parameters of signed URLs (S3, CloudFront, Google Cloud, Azure), which expire and are renewed.
_SIGNING_PARAMETER = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|googleaccessid|key-pair-id|policy"
    r"|signature|sig|expires|token|access_token)=",
    re.IGNORECASE,
)
_AZURE_SIGNING_PARAMETER = re.compile(r"(s[etpvr]|spr|sk[a-z]+)=")
_NAME_SUFFIX = re.compile(r"~[0-9a-f]{8}$")


def compute_key(name: str, file: File, kind: str, every: int, address_digest: str = "") -> str:
    """Return the key of a file. Format version 1 has the same, without the address digest."""
    parts = [name, redact_url(file.url), file.byte_count, file.version]
    reader = get_reader(kind)
    if reader.suffixes:
        parts.append(every if reader.uses_every else 1)
    key = files.compute_digest(*parts)
    return f"{key}-{address_digest}" if address_digest else key


def add_columns_digest(key: str, row: TableRow | None) -> str:
    """Return a key that also changes with the own columns of a table's `row`."""
    if row is None or row.schema is None:
        return key
    file_digest, separator, address_digest = key.partition("-")
    columns_digest = files.compute_digest(row.schema.names, row.values)[:16]
    return f"{file_digest}.{columns_digest}{separator}{address_digest}"


def remove_columns_digest(key: str) -> str:
    digests, separator, address_digest = key.partition("-")
    return digests.partition(".")[0] + separator + address_digest


def get_address_digest(key: str) -> str:
    """Return the address digest in a key; empty for other than HTTP, and in format version 1."""
    return key.partition("-")[2]


def compute_address_digest(url: str) -> str:
    """Return a digest of an HTTP URL that survives the renewal of its signature."""
    address, _, query = url.partition("#")[0].partition("?")
    parameters = query.split("&")
    if any(parameter.startswith("sig=") for parameter in parameters):
        parameters = [text for text in parameters if not _AZURE_SIGNING_PARAMETER.match(text)]
    parameters = [text for text in parameters if text and not _SIGNING_PARAMETER.match(text)]
    return files.compute_digest(redact_url(address), *parameters)[:16]


def compute_exact_address_digest(url: str) -> str:
    """Return a digest of a whole URL, for two that differ only in their signing parameters."""
    return files.compute_digest("exact", url)[:16]


def add_name_suffix(name: str, url: str) -> str:
    """Return the name for the file at `url` when another file has `name`."""
    return f"{name or get_base_name(url)}~{files.compute_digest(url)[:8]}"


def get_name_suffix(name: str) -> str:
    """Return what `add_name_suffix` added to `name`, if anything."""
    match = _NAME_SUFFIX.search(name)
    return match[0] if match else ""


def get_base_name(url: str) -> str:
    return escape_invalid_utf8(redact_url(url)).rpartition("/")[2]


def is_container_member(ref: ImageRef) -> bool:
    """Return whether `ref` is in a container file, and so shares its key with other images."""
    return bool(get_reader(ref.kind).suffixes)


def get_file_name(ref: ImageRef, unprefixed_url: str | None) -> str:
    """Return the name in the key of `ref`: its container's, or else its own.

    `unprefixed_url` is the job's first source, which adds nothing to the names of its images.
    """
    if not is_container_member(ref):
        return ref.name
    base_name = get_base_name(ref.url)
    components = ref.name.split("/")
    candidates = [
        "/".join(components[: index + 1])
        for index, component in enumerate(components)
        if _NAME_SUFFIX.sub("", component) == base_name
    ]
    if ref.url == unprefixed_url:
        candidates = [name for name in candidates if get_name_suffix(name)]
    if not candidates:
        return ""
    url = escape_invalid_utf8(ref.url)
    return next((name for name in reversed(candidates) if url.endswith(name)), candidates[0])


class Locator:
    """Maps all spellings of a path through the sources' directories to one location."""

    def __init__(self, directories: Iterable[str] = ()) -> None:
        local_directories = (path for path in set(directories) if not is_remote(path))
        real_paths = {path: resolve_links(path) for path in local_directories if path}
        self._aliases = {path: real for path, real in real_paths.items() if path != real}

    def compute_location(self, url: str, address_digest: str = "") -> str:
        if is_remote(url):
            return f"{redact_url(url)}#{address_digest}"
        path = join_paths(url) if "/." in url else url
        parent = path
        while self._aliases and parent:
            if parent in self._aliases:
                return self._aliases[parent] + path[len(parent) :]
            parent = parent.rpartition("/")[0]
        return path
