"""The built-in container formats, and the kind of a file or directory.

To add a format, write its reader in a new module and register it here.
"""

from fastpyr.storage.io import images
from fastpyr.storage.sources.archives import TarArchive, ZipArchive
from fastpyr.storage.sources.base import (
    READERS,
    ContainerReader,
    find_file_reader,
    get_reader,
    register_reader,
)
from fastpyr.storage.sources.container_files import ContainerFileReader
from fastpyr.storage.sources.image_files import ImageFileReader
from fastpyr.storage.sources.inline_images import InlineImageReader
from fastpyr.storage.sources.parquet_images import ParquetImages
from fastpyr.storage.sources.stores import StoreReader
from fastpyr.storage.sources.videos import VideoFile

__all__ = [
    "detect_file_kind",
    "find_directory_reader",
    "find_file_reader",
    "get_file_kind",
    "get_reader",
]

MANIFEST_SUFFIXES = frozenset({".txt", ".lst", ".csv", ".tsv", ".parquet"})

register_reader(ImageFileReader())
register_reader(ContainerFileReader(TarArchive))
register_reader(ContainerFileReader(ZipArchive))
register_reader(ContainerFileReader(VideoFile))
register_reader(ContainerFileReader(ParquetImages))
register_reader(InlineImageReader())
register_reader(StoreReader())


def get_file_kind(name: str) -> str | None:
    """Return "image", "manifest" or a container's kind, by the suffix of `name`; else None."""
    suffix = name[name.rfind(".") :].lower()
    if suffix in images.SUFFIXES:
        return "image"
    if suffix in MANIFEST_SUFFIXES:
        return "manifest"
    reader = find_file_reader(name)
    return reader.kind if reader else None


def detect_file_kind(url: str) -> str | None:
    """Return "image" or a container's kind, by the content of the file at `url`; else None."""
    return next((reader.kind for reader in READERS.values() if reader.matches_content(url)), None)


def find_directory_reader(url: str) -> ContainerReader | None:
    """Return the reader of the directory at `url`; None for an ordinary directory."""
    return next((reader for reader in READERS.values() if reader.matches_directory(url)), None)
