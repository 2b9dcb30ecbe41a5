"""Containers that are single files, such as archives and videos, and their nesting.

A reference into a nested container has the kinds joined by slashes, as in "zip/video". Its location
is the length of the outer location, then the outer location, then the inner one.
"""

import posixpath
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from io import BytesIO
from typing import IO, Any, ClassVar, NamedTuple

from fastpyr.core.common.arrays import Size
from fastpyr.core.imaging.image_source import get_image_size
from fastpyr.storage.io import images
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.io.refs import Container, ImageRef, Pixels, RequiredLevels, TableRow, is_hidden
from fastpyr.storage.io.urls import escape_invalid_utf8, redact_url
from fastpyr.storage.sources.base import (
    ContainerReader,
    ListingContext,
    capture_error,
    find_file_reader,
    get_reader,
    make_failed_ref,
)
from fastpyr.storage.sources.file_views import open_with_retry

type MemberLocation = tuple[Any, ...]  # JSON scalars, stored in `ImageRef`

MAX_NESTING_DEPTH = 3  # containers around an image
MAX_IDLE_CONTAINERS = 8
IDLE_TIMEOUT = 5.0  # seconds


class Member(NamedTuple):
    name: str
    location: MemberLocation
    row: TableRow | None = None  # if the container is a table


class ContainerFile(ABC):
    """An open container file. A subclass defines a format."""

    kind: ClassVar[str]
    suffixes: ClassVar[frozenset[str]]
    uses_every: ClassVar[bool] = False
    has_file_members: ClassVar[bool] = True  # if False, every member is an image

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def is_unrelated(self, extension: str) -> bool:
        """Return whether the file is of another type that shares `extension` with this format."""
        return False

    @abstractmethod
    def list_members(self, every: int) -> Iterator[Member]:
        """Yield the members. If the file is damaged, raise after yielding the readable ones."""

    @abstractmethod
    def read_image(self, location: MemberLocation) -> Pixels: ...

    def read_size(self, location: MemberLocation) -> Size:
        return get_image_size(self.read_image(location))

    def open_member(self, location: MemberLocation) -> AbstractContextManager[IO[bytes]]:
        """Open a member that is itself a container, as a seekable file."""
        raise ImageError(f"a container inside a {self.kind} file cannot be read")

    def close(self) -> None:  # noqa: B027 (most formats hold nothing besides `file`)
        """Release resources other than `file`, which the caller closes."""


class Archive(ContainerFile):
    """A container whose members are encoded files."""

    @abstractmethod
    def read_member(self, location: MemberLocation) -> bytes: ...

    def read_image(self, location: MemberLocation) -> Pixels:
        return images.open_image(self.read_member(location))

    def read_size(self, location: MemberLocation) -> Size:
        return images.read_image_size(BytesIO(self.read_member(location)))


class _Entry(NamedTuple):
    """A listed image or error, relative to one container."""

    name: str
    kind: str
    location: MemberLocation = ()
    error: str | None = None
    row: TableRow | None = None


class ContainerFileReader(ContainerReader):
    """The `ContainerReader` of a `ContainerFile` subclass."""

    def __init__(self, file_format: type[ContainerFile]) -> None:
        self.file_format = file_format
        self.kind = file_format.kind
        self.suffixes = file_format.suffixes
        self.uses_every = file_format.uses_every

    def matches_content(self, url: str) -> bool:
        def has_members() -> bool:
            with open_with_retry(url) as file, closing(self.file_format(file)) as opened:
                return next(opened.list_members(1), None) is not None

        return capture_error(has_members) is True

    def list_images(self, container: Container, context: ListingContext) -> list[ImageRef]:
        name = redact_url(container.url)
        entries, error = self._list_entries(open_with_retry(container.url), name, context, depth=1)
        count = len(entries) + (error is not None)
        prefix, url, key = container.prefix, container.url, container.key
        refs = [
            ImageRef(
                prefix + entry.name,
                url,
                entry.kind,
                entry.location,
                key,
                count,
                error=entry.error,
                row=entry.row or container.row,
            )
            for entry in entries
        ]
        if error is not None:
            refs.append(make_failed_ref(container, error)._replace(file_image_count=count))
        return refs

    def _list_entries(
        self,
        opening: AbstractContextManager[IO[bytes]],
        name: str,
        context: ListingContext,
        depth: int,
    ) -> tuple[list[_Entry], str | None]:
        """Return a file's entries, and the error that ended the listing, if any."""
        entries: dict[str, _Entry] = {}  # of two members with one name, the later counts

        def collect_entries() -> None:
            with opening as file, closing(self.file_format(file)) as opened:
                if opened.is_unrelated(_get_extension(name)):
                    context.skipped[_get_extension(name)] += 1
                    return
                for member in opened.list_members(context.every):
                    context.heartbeat()
                    for entry in self._expand_member(opened, member, context, depth):
                        entries[entry.name] = entry

        error = capture_error(collect_entries)
        if error is None:
            return list(entries.values()), None
        if not entries:
            return [], str(error)
        cause = f"cannot read this {self.kind} file beyond its first {len(entries):,} images"
        return list(entries.values()), f"{cause}: {error}"

    def _expand_member(
        self, opened: ContainerFile, member: Member, context: ListingContext, depth: int
    ) -> Iterator[_Entry]:
        name = escape_invalid_utf8(member.name)
        if not opened.has_file_members:
            yield _Entry(name, self.kind, member.location, row=member.row)
            return
        if is_hidden(name):
            return
        reader = find_file_reader(name)
        if _get_extension(name) in images.SUFFIXES:
            yield _Entry(name, self.kind, member.location)
        elif not isinstance(reader, ContainerFileReader):
            context.skipped[_get_extension(name)] += 1
        elif depth == MAX_NESTING_DEPTH:
            cause = f"containers are nested deeper than the limit of {MAX_NESTING_DEPTH}"
            yield _Entry(name, self.kind, error=cause)
        else:
            opening = _open_member(opened, member.location)
            entries, error = reader._list_entries(opening, name, context, depth + 1)
            for entry in entries:
                location = len(member.location), *member.location, *entry.location
                kind = f"{self.kind}/{entry.kind}"
                yield _Entry(f"{name}/{entry.name}", kind, location, entry.error)
            if error is not None:
                yield _Entry(name, self.kind, error=error)

    def read_images(
        self, refs: Sequence[ImageRef], required_levels: RequiredLevels
    ) -> Iterator[Pixels | ImageError]:
        return self._map_members(refs, lambda opened, location: opened.read_image(location))

    def read_sizes(self, refs: Sequence[ImageRef]) -> Iterator[Size | ImageError]:
        return self._map_members(refs, lambda opened, location: opened.read_size(location))

    def read_contents(self, refs: Sequence[ImageRef]) -> Iterator[bytes | ImageError | None]:
        def read_content(opened: ContainerFile, location: MemberLocation) -> bytes | None:
            return opened.read_member(location) if isinstance(opened, Archive) else None

        return self._map_members(refs, read_content)

    def _map_members[T](
        self, refs: Sequence[ImageRef], read: Callable[[ContainerFile, MemberLocation], T]
    ) -> Iterator[T | ImageError]:
        def read_ref(root: _OpenContainer, ref: ImageRef) -> T:
            return read(*root.resolve_location(ref.kind, ref.location))

        with ExitStack() as stack:
            root = capture_error(stack.enter_context, _borrow_container(self.file_format, refs[0]))
            for ref in refs:
                yield root if isinstance(root, ImageError) else capture_error(read_ref, root, ref)


def _get_extension(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


@contextmanager
def _open_member(opened: ContainerFile, location: MemberLocation) -> Iterator[IO[bytes]]:
    """Defer `open_member`, so that its errors are attributed to the member."""
    with opened.open_member(location) as file:
        yield file


class _OpenContainer:
    """An open container file, with the nested container that was read last."""

    def __init__(
        self, file_format: type[ContainerFile], opening: AbstractContextManager[IO[bytes]]
    ) -> None:
        with ExitStack() as stack:
            self._opened = stack.enter_context(closing(file_format(stack.enter_context(opening))))
            self._resources = stack.pop_all()
        self._child: _OpenContainer | None = None
        self._child_location: MemberLocation = ()

    def resolve_location(
        self, kind: str, location: MemberLocation
    ) -> tuple[ContainerFile, MemberLocation]:
        """Return the innermost container of a reference, and the location in it."""
        _, _, inner_kind = kind.partition("/")
        if not inner_kind:
            return self._opened, location
        split = 1 + location[0]
        if self._child is None or self._child_location != location[1:split]:
            self._close_child()
            reader = get_reader(inner_kind)
            assert isinstance(reader, ContainerFileReader)
            self._child_location = location[1:split]
            opening = self._opened.open_member(self._child_location)
            self._child = _OpenContainer(reader.file_format, opening)
        return self._child.resolve_location(inner_kind, location[split:])

    def _close_child(self) -> None:
        if self._child is not None:
            self._child.close()
            self._child = None

    def close(self) -> None:
        self._close_child()
        self._resources.close()


_idle_containers: dict[tuple[str, str], tuple[_OpenContainer, threading.Timer]] = {}
_idle_lock = threading.RLock()  # the garbage collector may return a container at any point
# If only an abandoned reader referenced its container, the garbage collector would close the
# container's file while the reader's finalizer returned it to the idle containers.
_borrowed_containers: set[_OpenContainer] = set()


@contextmanager
def _borrow_container(file_format: type[ContainerFile], ref: ImageRef) -> Iterator[_OpenContainer]:
    """Open the reference's container, and keep it open for `IDLE_TIMEOUT` seconds after use.

    A compressed tar or a video may be readable only from its start. The next shard then continues
    at the position where this one stopped.
    """
    key = ref.url, ref.key
    with _idle_lock:
        container, timer = _idle_containers.pop(key, (None, None))
    if timer is not None:
        timer.cancel()
    if container is None:
        container = _OpenContainer(file_format, open_with_retry(ref.url))
    _borrowed_containers.add(container)
    is_reusable = True
    try:
        yield container
    except OSError:
        is_reusable = False  # a decoder may have stopped within a read
        raise
    finally:
        _borrowed_containers.remove(container)
        # No timer thread can start at shutdown.
        if is_reusable and not sys.is_finalizing():
            _keep_idle_container(key, container)
        else:
            container.close()


def _keep_idle_container(key: tuple[str, str], container: _OpenContainer) -> None:
    timer = threading.Timer(IDLE_TIMEOUT, _close_idle_container, [key])
    timer.daemon = True
    with _idle_lock:
        _close_idle_container(key)  # another thread opened the same file
        _idle_containers[key] = container, timer
        for oldest_key in list(_idle_containers)[:-MAX_IDLE_CONTAINERS]:
            _close_idle_container(oldest_key)
    timer.start()


def _close_idle_container(key: tuple[str, str]) -> None:
    with _idle_lock:
        container, timer = _idle_containers.pop(key, (None, None))
    if container is not None and timer is not None:
        timer.cancel()
        container.close()
