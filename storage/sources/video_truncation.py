"""Detection of truncated video files, which FFmpeg reads to their end without an error.

Each check compares the lengths that the container declares with the length of the file, so edit
lists, fragments and variable frame rates do not affect it.
"""

import os
import struct
from collections.abc import Callable
from typing import IO

ISO_MEDIA_BOXES = (b"moov", b"moof", b"mdat")  # cameras append other data that is not a box
RIFF_UNKNOWN_SIZE = 0xFFFFFFFF
TS_SYNC_BYTE = 0x47
TS_PACKET_SIZES = (188, 204)  # the 192-byte packets of M2TS also end in a plain packet
PS_START_CODE = b"\0\0\1"
PS_PACK_HEADER = b"\0\0\1\xba"
PS_END_CODE = b"\0\0\1\xb9"
PS_TAIL_SIZE = 1 << 17
OGG_MAX_PAGE_SIZE = 65_307
OGG_PAGE_HEADER = struct.Struct("<5xB20xB")  # flags, segment count
OGG_FLAG_END_OF_STREAM = 0x4
FLV_TAG_TYPES = (8, 9, 18)  # audio, video, script
FLV_TAG_HEADER_SIZE = 11
MXF_FOOTER_KEY = bytes.fromhex("060e2b34020501010d0102010104")


def is_truncated(file: IO[bytes], demuxer: str) -> bool:
    """Return whether a file in FFmpeg's format `demuxer` declares data beyond its end."""
    check = TRUNCATION_CHECKS.get(demuxer)
    return check is not None and check(file, file.seek(0, os.SEEK_END))


def _read_at(file: IO[bytes], offset: int, length: int) -> bytes:
    file.seek(max(0, offset))
    return file.read(length)


def _is_iso_media_truncated(file: IO[bytes], file_size: int) -> bool:
    offset = 0
    box_type = b""
    while len(header := _read_at(file, offset, 16)) >= 8:
        box_size, box_type = struct.unpack_from(">I4s", header)
        if box_size == 1:  # a 64-bit size follows
            box_size = int.from_bytes(header[8:]) if len(header) == 16 else file_size
        if box_size < 8:  # 0 extends to the end of the file
            return False
        offset += box_size
    return box_type == b"moof" or (offset > file_size and box_type in ISO_MEDIA_BOXES)


def _is_matroska_truncated(file: IO[bytes], file_size: int) -> bool:
    offset = 0
    while offset < file_size:
        header = _read_at(file, offset, 12)
        id_length = 9 - header[0].bit_length()
        if id_length > 4:  # padding, not an element
            return False
        if len(header) <= id_length:
            return True
        size_length = 9 - header[id_length].bit_length()
        unknown_size = (1 << 7 * size_length) - 1
        size = int.from_bytes(header[id_length : id_length + size_length]) & unknown_size
        # A live recording leaves sizes unknown; the children of such an element follow directly.
        offset += id_length + size_length + (0 if size == unknown_size else size)
        if header.startswith(b"\x18\x53\x80\x67") and size != unknown_size:  # the whole Segment
            break
    return offset > file_size


def _is_riff_truncated(file: IO[bytes], file_size: int) -> bool:
    offset = 0
    while (header := _read_at(file, offset, 8)).startswith(b"RIFF"):
        size = int.from_bytes(header[4:], "little")
        if size == RIFF_UNKNOWN_SIZE:
            return False
        if offset + 8 + size > file_size:
            return True
        offset += 8 + size + size % 2
    return False


def _is_asf_truncated(file: IO[bytes], file_size: int) -> bool:
    # Each object is a 16-byte GUID and a size. The data object follows the header object.
    header_size = int.from_bytes(_read_at(file, 16, 8), "little")
    data_size = int.from_bytes(_read_at(file, min(header_size, file_size) + 16, 8), "little")
    return header_size + data_size > file_size


def _is_transport_stream_truncated(file: IO[bytes], file_size: int) -> bool:
    last_packets = (_read_at(file, file_size - size, size) for size in TS_PACKET_SIZES)
    return not any(packet[0] == TS_SYNC_BYTE or not any(packet) for packet in last_packets)


def _is_program_stream_truncated(file: IO[bytes], file_size: int) -> bool:
    tail = _read_at(file, file_size - PS_TAIL_SIZE, PS_TAIL_SIZE).removesuffix(PS_END_CODE)
    offset = tail.rfind(PS_PACK_HEADER)
    if offset < 0:
        return False
    header = tail[offset : offset + 14].ljust(14, b"\0")
    is_mpeg2 = header[4] >> 6 == 1
    offset += 14 + (header[13] & 0x7) if is_mpeg2 else 12  # MPEG-2 adds stuffing bytes
    while tail.startswith(PS_START_CODE, offset) and not tail.startswith(PS_END_CODE, offset):
        offset += 6 + int.from_bytes(tail[offset + 4 : offset + 6])
    return offset > len(tail)


def _is_ogg_truncated(file: IO[bytes], file_size: int) -> bool:
    tail = _read_at(file, file_size - OGG_MAX_PAGE_SIZE, OGG_MAX_PAGE_SIZE)
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < OGG_PAGE_HEADER.size:
        return True
    flags, segment_count = OGG_PAGE_HEADER.unpack_from(page)
    header_size = OGG_PAGE_HEADER.size + segment_count
    page_size = header_size + sum(page[OGG_PAGE_HEADER.size : header_size])
    return len(page) < page_size or not flags & OGG_FLAG_END_OF_STREAM


def _is_flv_truncated(file: IO[bytes], file_size: int) -> bool:
    # Every tag is followed by its own size.
    tag_size = int.from_bytes(_read_at(file, file_size - 4, 4))
    tag = _read_at(file, file_size - 4 - tag_size, 4)
    return tag[0] not in FLV_TAG_TYPES or int.from_bytes(tag[1:]) + FLV_TAG_HEADER_SIZE != tag_size


def _is_mxf_truncated(file: IO[bytes], file_size: int) -> bool:
    # Each item is a 16-byte key, a BER length and a value.
    offset = 0
    while len(header := _read_at(file, offset, 25)) > 16:
        if header.startswith(MXF_FOOTER_KEY) or header[:4] != MXF_FOOTER_KEY[:4]:
            return False
        length_size = header[16] - 0x80 if header[16] >= 0x80 else 0
        length = int.from_bytes(header[17 : 17 + length_size]) if length_size else header[16]
        offset += 17 + length_size + length
    return True


TRUNCATION_CHECKS: dict[str, Callable[[IO[bytes], int], bool]] = {
    "asf": _is_asf_truncated,
    "avi": _is_riff_truncated,
    "flv": _is_flv_truncated,
    "matroska": _is_matroska_truncated,
    "mov": _is_iso_media_truncated,
    "mpeg": _is_program_stream_truncated,
    "mpegts": _is_transport_stream_truncated,
    "mxf": _is_mxf_truncated,
    "ogg": _is_ogg_truncated,
}
