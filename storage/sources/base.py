"""The `ContainerReader` interface and its registry. `formats.py` registers the built-in readers."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field

from fastpyr.core.common.arrays import Size
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.io.refs import Container, ImageData, ImageRef, RequiredLevels
from fastpyr.storage.io.retries import StorageUnavailableError, format_error
from fastpyr.storage.io.urls import escape_invalid_utf8, redact_url


@dataclass(frozen=True)
class ListingContext:
    """The options and outputs that all containers of one listing share."""

    every: int = 1  # list one video frame in `every`
    required_levels: RequiredLevels = ()
    heartbeat: Callable[[], object] = bool  # called for each member, to signal progress
    skipped: Counter[str] = field(default_factory=Counter)  # ignored members, by extension


class ContainerReader(ABC):
    """Lists and reads the images of one kind of source.

    A format that is a single file implements `container_files.ContainerFile` instead, which is
    simpler, and is wrapped in a `ContainerFileReader`.
    """

    kind: str  # stored in `ImageRef.kind`, so it never changes
    suffixes: frozenset[str] = frozenset()  # lowercase, with the leading dot
    uses_every: bool = False  # whether `every` changes the listing, and so the container's key
    reads_pyramids: bool = False  # whether `read_images` yields pyramids instead of pixels

    def matches_directory(self, url: str) -> bool:
        """Return whether the directory at `url` is a container of this kind."""
        return False

    def matches_content(self, url: str) -> bool:
        """Return whether the file at `url`, whose suffix is unknown, is of this kind."""
        return False

    @abstractmethod
    def list_images(self, container: Container, context: ListingContext) -> Iterable[ImageRef]:
        """Return references to the container's images, in the order that is fastest to read."""

    @abstractmethod
    def read_images(
        self, refs: Sequence[ImageRef], required_levels: RequiredLevels
    ) -> Iterator[ImageData | ImageError]:
        """Yield the pixels, pyramid or error of each reference. All are in one container.

        Pixels are an RGB array, or an `ImageSource` if a reduced size is cheaper to decode.
        """

    @abstractmethod
    def read_sizes(self, refs: Sequence[ImageRef]) -> Iterator[Size | ImageError]:
        """Yield the displayed (height, width) or error of each reference in one container."""

    def read_contents(self, refs: Sequence[ImageRef]) -> Iterator[bytes | ImageError | None]:
        """Yield each image's encoded file; None where it has none, as for a video frame."""
        return (None for _ in refs)

    def get_original_ref(self, ref: ImageRef) -> ImageRef:
        """Return a reference to the pixels of `ref`, which differs from it in a store."""
        return ref


READERS: dict[str, ContainerReader] = {}
READERS_BY_SUFFIX: dict[str, ContainerReader] = {}


def register_reader(reader: ContainerReader) -> None:
    READERS[reader.kind] = reader
    READERS_BY_SUFFIX.update(dict.fromkeys(reader.suffixes, reader))


def get_reader(kind: str) -> ContainerReader:
    """Return the reader for `ImageRef.kind`. For a nested kind such as "zip/video", the outer."""
    return READERS[kind.partition("/")[0]]


def find_file_reader(name: str) -> ContainerReader | None:
    """Return the reader that the suffix of `name` selects; None if it is not a container's."""
    stem, dot, suffix = name.lower().rpartition(".")
    if stem.endswith(".tar") and (reader := READERS_BY_SUFFIX.get(f".tar.{suffix}")):
        return reader
    return READERS_BY_SUFFIX.get(dot + suffix)


def capture_error[*Ts, T](function: Callable[[*Ts], T], *arguments: *Ts) -> T | ImageError:
    """Call `function`, and return any exception that it raises as an `ImageError`."""
    try:
        return function(*arguments)
    except CancelledError, StorageUnavailableError:
        raise
    except Exception as error:  # each format's library has its own exception types
        return ImageError(format_error(error))


def make_failed_ref(container: Container, cause: str) -> ImageRef:
    """Return the reference that reports a container, or its remainder, as unreadable."""
    file_name = escape_invalid_utf8(redact_url(container.url).rpartition("/")[2])
    name = container.prefix[:-1] or file_name
    return ImageRef(
        name, container.url, container.kind, key=container.key, error=cause, row=container.row
    )
