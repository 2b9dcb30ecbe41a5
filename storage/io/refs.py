"""Small, picklable references to images and to the files that contain many."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fastpyr.core.common.arrays import Size, UInt8Array
from fastpyr.core.imaging.image_source import ImageSource
lazy from fastpyr.core.pyramid.build import Pyramid
lazy from fastpyr.core.pyramid.spec import LevelRange, PyramidSpec

type Pixels = UInt8Array | ImageSource
type ImageData = Pixels | Pyramid
type RequiredLevels = Sequence[tuple[PyramidSpec, LevelRange]]  # the levels that a job reads

STORE_KIND = "store"
SYSTEM_DIRECTORY_NAMES = frozenset(
    {"__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information"}
)


class TableRow(NamedTuple):
    """What the user's table, manifest or argument says of a file. The journal never stores it."""

    path: str | None  # as the user spelled it, without credentials
    schema: Any = None  # the Arrow schema of the table's own columns, if it has any
    values: tuple[Any, ...] = ()  # of those columns
    content: bytes | UInt8Array | None = None  # the image, if the table holds it in memory


class ImageRef(NamedTuple):
    """The location of an image. Workers read it; the driver never does."""

    name: str
    url: str  # of its file, archive, video or store
    kind: str = "image"  # of its `ContainerReader`
    location: tuple[Any, ...] = ()  # its location in the container, as JSON scalars
    key: str = ""  # changes when the file does
    file_image_count: int = 1  # the number of images that share the key
    size: Size | None = None
    error: str | None = None  # the cause, if it is already known to fail
    checksum: int | None = None  # of the pixels that an earlier read gave; a later one must match
    origin_url: str | None = None  # for an image in a store, the whole URL of its pixels
    row: TableRow | None = None

    @property
    def is_stored(self) -> bool:
        """Whether the image is a pyramid in a store."""
        return self.kind == STORE_KIND


class Container(NamedTuple):
    """An archive or a video, whose images a worker has yet to list."""

    prefix: str  # of its images' names: empty, or ending in a slash
    url: str
    kind: str
    key: str
    byte_count: int
    row: TableRow | None = None


def is_hidden(path: str) -> bool:
    """Return whether a path is, or is inside, a hidden or system file such as `._a.jpg`."""
    return any(
        (name.startswith(".") and name not in (".", "..")) or name in SYSTEM_DIRECTORY_NAMES
        for name in path.split("/")
    )
