"""Ownership of outputs: where a command may write, and what it may replace or delete.

A command writes only into a new or empty directory, or one that holds its marker file. It deletes
files by exact name, never by pattern. No check in this module modifies an existing output.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from fastpyr.errors import InputError
from fastpyr.storage.io import files
from fastpyr.storage.io.formats import check_format_version
from fastpyr.storage.io.local_paths import strip_file_scheme
from fastpyr.storage.io.locks import LOCK_PREFIX, lock_path
from fastpyr.storage.io.remote_locks import lock_remote_file
from fastpyr.storage.io.urls import (
    Location,
    escape_invalid_utf8,
    is_http_url,
    is_remote,
    redact_url,
    to_absolute_url,
)

# Operating systems create these in directories that their users consider empty.
_SYSTEM_FILE_NAMES = frozenset({"lost+found", ".DS_Store", "desktop.ini", "Thumbs.db"})
_TEMPORARY_NAME = re.compile(re.escape(files.TEMPORARY_PREFIX) + "[0-9a-f]{32}")


def resolve_output(location: Location) -> str:
    """Return the absolute path or URL of an output. Reject an empty path and an HTTP URL."""
    text = os.fspath(location)
    if not strip_file_scheme(text).strip():
        raise InputError(f"output must not be an empty path; got {text!r}")
    url = to_absolute_url(text)
    if is_http_url(url):
        raise InputError(f"output must not be an HTTP URL; got {redact_url(url)}")
    return url


def check_output_directory(location: Location, marker: str) -> str:
    """Return the URL of a directory that is new, is empty, or contains the file `marker`.

    `marker` is the relative path of the first file that the command writes. If it is in a
    subdirectory, that subdirectory alone does not make the output nonempty.
    """
    url = resolve_output(location)
    metadata = files.read_file_metadata(url)
    if metadata is None:
        _check_ancestors(url)
        return url
    if metadata["type"] != "directory":
        raise InputError(f"{redact_url(url)} is a file; the output must be a directory")
    if files.exists(f"{url}/{marker}"):
        return url
    for name in sorted(files.list_directory(url)):
        if name != marker.partition("/")[0] and not is_system_file(name):
            raise InputError(
                f"{redact_url(url)} already holds {escape_invalid_utf8(name)}, which this command "
                "did not write; choose a new or empty directory"
            )
    return url


def is_system_file(path: str) -> bool:
    """Return whether the operating system or a killed write left `path`, rather than a user."""
    name = path.rpartition("/")[2]
    return name in _SYSTEM_FILE_NAMES or name.startswith((files.TEMPORARY_PREFIX, LOCK_PREFIX))


def read_output_record(
    location: Location, marker: str, format_name: str, version: int
) -> tuple[str, dict[str, Any] | None]:
    """Check a directory whose `marker` is a JSON record with a "format" and a "version".

    Return its URL and the record, which is None for a new or empty directory.
    """
    url = check_output_directory(location, marker)
    try:
        record = files.read_json(f"{url}/{marker}")
    except FileNotFoundError:
        return url, None
    if not isinstance(record, dict) or record.get("format") != format_name:
        raise InputError(
            f"{redact_url(url)} already holds {marker}, which this command did not write; "
            "choose a new or empty directory"
        )
    check_format_version(record, f"{url}/{marker}", version)
    return url, record


def _check_ancestors(url: str) -> None:
    if is_remote(url):
        return
    ancestor = next(path for path in [Path(url), *Path(url).parents] if os.path.lexists(path))
    if not ancestor.is_dir():
        raise InputError(f"cannot create {url}: {ancestor} is not a directory")


def delete_files(directory: str, names: Iterable[str]) -> None:
    """Delete the files at these relative paths, then the subdirectories that this empties."""
    paths = [PurePosixPath(name) for name in names]
    for path in paths:
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise InputError(
                f"{redact_url(directory)} is damaged: it records {str(path)!r}, "
                "which is not a file inside it"
            )
    list(files.map_concurrently(files.remove_file, (f"{directory}/{path}" for path in paths)))
    if is_remote(directory):
        return
    subdirectories = {parent for path in paths for parent in path.parents[:-1]}
    for subdirectory in sorted(subdirectories, reverse=True):
        with suppress(OSError):  # it holds other files
            Path(directory, subdirectory).rmdir()


def delete_temporary_files(directory: str) -> None:
    """Delete what atomic writes left below `directory` when their processes were killed."""
    if not is_remote(directory):  # remote writes use no temporary files
        names = files.list_directory(directory, recursive=True)
        delete_files(directory, filter(_is_temporary_file, names))


def _is_temporary_file(name: str) -> bool:
    return _TEMPORARY_NAME.fullmatch(name.rpartition("/")[2]) is not None


def check_output_file(
    location: Location,
    *,
    overwrite: bool = False,
    is_replaceable: Callable[[str], bool] | None = None,
    inputs: Iterable[object] = (),
) -> str:
    """Return the URL of a file that is new or may be replaced.

    An existing file needs `overwrite`, or `is_replaceable(url)` to recognize an earlier output.
    It is never one of the paths among `inputs`.
    """
    url = resolve_output(location)
    name = redact_url(url)
    metadata = files.read_file_metadata(url)
    if metadata is None:
        _check_ancestors(url)
        return url
    if metadata["type"] == "directory":
        raise InputError(f"{name} is a directory; the output must be a file")
    if not is_remote(url) and not Path(url).is_file():
        raise InputError(f"{name} is not a regular file")
    if any(_is_same_file(url, source) for source in inputs):
        raise InputError(f"{name} is an input of this command; choose another output")
    if not overwrite and not (is_replaceable is not None and is_replaceable(url)):
        raise InputError(f"{name} exists; use --overwrite to replace it")
    return url


def _is_same_file(url: str, source: object) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    source_url = to_absolute_url(source)
    with suppress(OSError):  # remote or missing
        return Path(url).samefile(source_url)
    return url == source_url


@dataclass(frozen=True)
class OutputFile:
    """A file that `claim_output_file` reserved."""

    url: str
    version: str | None  # of the file to replace; None if there was none

    def write(self, data: bytes) -> None:
        """Write the file atomically, unless another process wrote it after it was claimed."""
        # A local file has been locked since its claim.
        with lock_remote_file(self.url) if is_remote(self.url) else nullcontext():
            is_changed = _get_version(self.url) not in (self.version, None)
            if is_changed and files.read_bytes(self.url) != data:
                raise InputError(
                    f"another process wrote {redact_url(self.url)} while this command ran; "
                    "choose another output, or run it again with --overwrite"
                )
            files.write_bytes(self.url, data)


def _get_version(url: str) -> str | None:
    metadata = files.read_file_metadata(url)
    if metadata is None:
        return None
    return files.compute_digest(
        metadata["size"], metadata.get("ino"), files.get_version_tag(metadata)
    )


@contextmanager
def claim_output_file(
    location: Location,
    *,
    overwrite: bool = False,
    is_replaceable: Callable[[str], bool] | None = None,
    inputs: Iterable[object] = (),
) -> Iterator[OutputFile]:
    """Reserve a writable file, with the checks of `check_output_file`.

    A second claim of a local file fails at once. On object storage, the second `write` fails.
    """
    url = check_output_file(
        location, overwrite=overwrite, is_replaceable=is_replaceable, inputs=inputs
    )
    output = OutputFile(url, _get_version(url))
    if is_remote(url):
        with lock_remote_file(url):
            pass  # it needs all the permissions that `write` will need
        yield output
    else:
        with lock_path(Path(url)):
            yield output


@contextmanager
def stage_output(
    location: Location,
    *,
    is_directory: bool = False,
    overwrite: bool = False,
    inputs: Iterable[object] = (),
) -> Iterator[Path]:
    """Yield a path to create, which becomes the local output if the block succeeds.

    A directory must be new or empty, whatever `overwrite` is.
    """
    url = resolve_output(location)
    if is_remote(url):
        raise InputError(f"output must be a local file or directory; got {redact_url(url)}")
    if is_directory:
        check_output_directory(url, f"{files.TEMPORARY_PREFIX}{uuid4().hex}")  # no marker exists
    else:
        check_output_file(url, overwrite=overwrite, inputs=inputs)
    path = Path(url)
    # An existing directory may be a mount point, a symbolic link or the working directory.
    is_merged = is_directory and path.is_dir()
    parent = path if is_merged else path.parent
    with (
        lock_path(parent / path.name),
        TemporaryDirectory(prefix=files.TEMPORARY_PREFIX, dir=parent) as staging_directory,
    ):
        staged_path = Path(staging_directory, path.name)
        yield staged_path
        if is_merged:
            for child in staged_path.iterdir():
                child.replace(path / child.name)
            return
        if not is_directory:
            check_output_file(url, overwrite=overwrite)  # it may have appeared since
        staged_path.replace(path)
