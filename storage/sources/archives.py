"""Tar and zip files. Members are listed once and then read by offset: no name becomes a path."""

import bz2
import gzip
import io
import lzma
import posixpath
import re
import shutil
import struct
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

from fastpyr.storage.io import images
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.sources.container_files import Archive, Member, MemberLocation
from fastpyr.storage.sources.file_views import FileView

DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {  # by the first three bytes of the file
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
    b"\x28\xb5\x2f": zstd.open,
}
MAX_UNPACKED_BYTES = 8 << 30  # for a compressed member that is itself a container
TAR_END_MARKERS = bytes(tarfile.BLOCKSIZE), bytes(2 * tarfile.BLOCKSIZE)
ZIP_LOCAL_HEADER = struct.Struct("<4s2xHH4xIIIHH")
ZIP_LOCAL_SIGNATURE = b"PK\x03\x04"
ZIP_DATA_DESCRIPTOR = re.compile(rb"PK\x07\x08(.{12})", re.DOTALL)
ZIP_DATA_DESCRIPTOR_SIZE = 16
ZIP_FLAG_ENCRYPTED = 0x1
ZIP_FLAG_DATA_DESCRIPTOR = 0x8
ZIP_FLAG_UTF8 = 0x800


class TarArchive(Archive):
    """A plain or compressed tar. A member's location is (offset, length) in the plain stream."""

    kind = "tar"
    suffixes = frozenset(
        {".tar", ".tgz", ".tbz2", ".txz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst"}
    )

    def __init__(self, file: IO[bytes]) -> None:
        open_compressed = DECOMPRESSORS.get(file.read(3))
        file.seek(0)
        self._is_compressed = open_compressed is not None
        super().__init__(open_compressed(file) if open_compressed else file)

    def list_members(self, every: int) -> Iterator[Member]:
        locations: dict[str, tuple[int, int]] = {}  # the possible targets of links
        with tarfile.open(fileobj=self.file, mode="r:", encoding="utf-8") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                if member.isdir():
                    continue
                name = _normalize_name(member.name)
                location = member.offset_data, member.size
                if member.islnk() or member.issym():
                    directory = posixpath.dirname(name) if member.issym() else ""
                    target = posixpath.normpath(posixpath.join(directory, member.linkname))
                    location = locations.get(target, location)
                locations[name] = location
                yield Member(name, location)
            # tarfile treats a damaged or missing header as the end, which must be zero blocks.
            self.file.seek(tar.offset)
            if self.file.read(2 * tarfile.BLOCKSIZE) not in TAR_END_MARKERS:
                raise ImageError(f"no valid tar header at byte {tar.offset:,}")

    def read_member(self, location: MemberLocation) -> bytes:
        offset, length = location
        images.check_file_size(length)
        self.file.seek(offset)
        data = self.file.read(length)
        if len(data) < length:
            raise ImageError("the archive ends within this image")
        return data

    @contextmanager
    def open_member(self, location: MemberLocation) -> Iterator[IO[bytes]]:
        offset, length = location
        member = io.BufferedReader(FileView(self.file, offset, length))
        if self._is_compressed:
            with _unpack_to_temporary_file(member, length) as file:
                yield file
        else:
            yield member


class _ZipLocation(NamedTuple):
    header_offset: int
    compressed_size: int
    file_size: int
    crc: int


class _ZipHeader(NamedTuple):
    signature: bytes
    flags: int
    method: int
    crc: int
    compressed_size: int
    file_size: int
    name_length: int
    extra_length: int


class ZipArchive(Archive):
    """A zip file. A member's location has the fields of `_ZipLocation`."""

    kind = "zip"
    suffixes = frozenset({".zip"})

    def list_members(self, every: int) -> Iterator[Member]:
        try:
            directory = zipfile.ZipFile(self.file).infolist()
        except zipfile.BadZipFile:
            yield from self._scan_local_headers()
            raise
        for info in directory:
            name = info.filename if info.flag_bits & ZIP_FLAG_UTF8 else _recode_name(info.filename)
            if not name.endswith(("/", "\\")):
                location = info.header_offset, info.compress_size, info.file_size, info.CRC
                yield Member(_normalize_name(name), location)

    def _scan_local_headers(self) -> Iterator[Member]:
        """Yield the members of a zip file that has lost its central directory."""
        offset = 0
        while header := self._read_header(offset):
            name = _recode_name(self.file.read(header.name_length).decode("cp437"))
            start = offset + ZIP_LOCAL_HEADER.size + header.name_length + header.extra_length
            end = start + header.compressed_size
            location = offset, header.compressed_size, header.file_size, header.crc
            if header.flags & ZIP_FLAG_DATA_DESCRIPTOR:
                if (descriptor := self._find_data_descriptor(start)) is None:
                    return
                crc, compressed_size, file_size = descriptor
                end = start + compressed_size + ZIP_DATA_DESCRIPTOR_SIZE
                location = offset, compressed_size, file_size, crc
            if not name.endswith(("/", "\\")):
                yield Member(_normalize_name(name), location)
            offset = end

    def _read_header(self, offset: int) -> _ZipHeader | None:
        self.file.seek(offset)
        data = self.file.read(ZIP_LOCAL_HEADER.size)
        if len(data) < ZIP_LOCAL_HEADER.size or not data.startswith(ZIP_LOCAL_SIGNATURE):
            return None
        return _ZipHeader(*ZIP_LOCAL_HEADER.unpack(data))

    def _find_data_descriptor(self, start: int) -> tuple[int, int, int] | None:
        """Return (crc, compressed size, file size) of the streamed member at offset `start`."""
        offset = self.file.seek(start)
        while len(block := self.file.read(1 << 16)) >= ZIP_DATA_DESCRIPTOR_SIZE:
            for match in ZIP_DATA_DESCRIPTOR.finditer(block):
                crc, compressed_size, file_size = struct.unpack("<III", match[1])
                if compressed_size == offset + match.start() - start:
                    return crc, compressed_size, file_size
            offset = self.file.seek(offset + len(block) - ZIP_DATA_DESCRIPTOR_SIZE + 1)
        return None

    def _seek_member_data(self, member: _ZipLocation) -> zipfile.ZipInfo:
        """Move to the member's data without `ZipFile`, which would read the whole directory."""
        header = self._read_header(member.header_offset)
        if header is None:
            raise ImageError(f"no valid zip header at byte {member.header_offset:,}")
        if header.flags & ZIP_FLAG_ENCRYPTED:
            raise ImageError("the archive is encrypted")
        self.file.seek(header.name_length + header.extra_length, io.SEEK_CUR)
        info = zipfile.ZipInfo()
        info.compress_type = header.method
        info.compress_size = member.compressed_size
        info.file_size = member.file_size
        info.CRC = member.crc
        return info

    def read_member(self, location: MemberLocation) -> bytes:
        member = _ZipLocation(*location)
        images.check_file_size(member.file_size)
        info = self._seek_member_data(member)
        return zipfile.ZipExtFile(self.file, "r", info).read(member.file_size)

    @contextmanager
    def open_member(self, location: MemberLocation) -> Iterator[IO[bytes]]:
        info = self._seek_member_data(_ZipLocation(*location))
        if info.compress_type == zipfile.ZIP_STORED:
            yield io.BufferedReader(FileView(self.file, self.file.tell(), info.file_size))
        else:
            member = zipfile.ZipExtFile(self.file, "r", info)
            with _unpack_to_temporary_file(member, info.file_size) as file:
                yield file


@contextmanager
def _unpack_to_temporary_file(member: io.BufferedIOBase, length: int) -> Iterator[IO[bytes]]:
    """Copy a compressed member, in which each backward seek would restart decompression."""
    if length > MAX_UNPACKED_BYTES:
        raise ImageError(
            f"{length:,} bytes is over the limit of {MAX_UNPACKED_BYTES:,} for a compressed "
            "archive or video in an archive; extract it first"
        )
    with tempfile.TemporaryFile() as file:
        shutil.copyfileobj(member, file)
        file.seek(0)
        yield file


def _normalize_name(name: str) -> str:
    return name.replace("\\", "/").lstrip("/").removeprefix("./")


def _recode_name(name: str) -> str:
    """Undo decoding as code page 437: macOS and Info-ZIP write UTF-8 without setting the flag."""
    with suppress(UnicodeError):
        return name.encode("cp437").decode()
    return name
