"""The marker structure of JPEG files, from which missing data is detected.

libjpeg fills missing data with gray, and reports only the first of a file's warnings, if any.
"""

import re
from collections.abc import Iterator
from itertools import cycle
from typing import NamedTuple

SIGNATURE = b"\xff\xd8\xff"
END_OF_IMAGE = b"\xff\xd9"
APP1 = 0xE1  # holds EXIF data
START_OF_SCAN = 0xDA
SEQUENTIAL_FRAMES = (0xC0, 0xC1, 0xC9)
PROGRESSIVE_FRAMES = (0xC2, 0xCA)
ARITHMETIC_FRAMES = (0xC9, 0xCA)
COEFFICIENT_COUNT = 64
RESTART_MARKERS = [bytes([0xFF, 0xD0 + index]) for index in range(8)]
FILLER = bytes(range(0x25, 0xFF, 7))  # arbitrary entropy-coded data with no marker
_SEGMENT_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_RESTART_MARKER = re.compile(rb"\xff+[\xd0-\xd7]")


class Segment(NamedTuple):
    marker: int
    start: int  # of the marker
    end: int  # of the payload; a scan's entropy-coded data follows

    def get_payload(self, data: bytes) -> bytes:
        return data[self.start + 4 : self.end]


class Header(NamedTuple):
    has_exif: bool
    is_single_scan: bool


def iterate_segments(data: bytes) -> Iterator[Segment]:
    """Yield the marker segments of the first image, up to and including its end marker."""
    offset = 2
    while match := _SEGMENT_MARKER.search(data, offset):
        start = match.start()
        if match[0] == END_OF_IMAGE:
            yield Segment(data[start + 1], start, start + 2)
            return
        offset = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        yield Segment(data[start + 1], start, offset)


def parse_header(data: bytes) -> Header:
    """Read the segments before the first scan."""
    has_exif = False
    component_count = b""
    for segment in iterate_segments(data):
        if segment.marker == APP1:
            has_exif = True
        elif segment.marker in SEQUENTIAL_FRAMES:
            component_count = segment.get_payload(data)[5:6]
        elif segment.marker == START_OF_SCAN:
            return Header(has_exif, segment.get_payload(data)[:1] == component_count)
    return Header(has_exif, is_single_scan=False)


def has_all_scans(data: bytes) -> bool:
    """Return whether the scans give every coefficient of every component its last bit."""
    missing: set[tuple[int, int]] = set()
    is_progressive = False
    for segment in iterate_segments(data):
        if segment.marker in SEQUENTIAL_FRAMES + PROGRESSIVE_FRAMES:
            is_progressive = segment.marker in PROGRESSIVE_FRAMES
            components = segment.get_payload(data)[6::3]
            missing = {(c, index) for c in components for index in range(COEFFICIENT_COUNT)}
        elif segment.marker == START_OF_SCAN and segment.end <= len(data):
            payload = segment.get_payload(data)
            first, last, bit_range = payload[-3:] if is_progressive else (0, COEFFICIENT_COUNT, 0)
            if bit_range & 0x0F == 0:
                components = payload[1:-3:2]
                missing -= {(c, index) for c in components for index in range(first, last + 1)}
    return not missing


def is_arithmetic_coded(data: bytes) -> bool:
    return any(segment.marker in ARITHMETIC_FRAMES for segment in iterate_segments(data))


def ensure_end_marker(data: bytes) -> bytes:
    """Return `data` with an end marker appended, if its first image has none."""
    has_marker = any(segment.marker == END_OF_IMAGE[1] for segment in iterate_segments(data))
    return data if has_marker else data.removesuffix(b"\xff") + END_OF_IMAGE


def pad_scans(data: bytes) -> bytes:
    """Return `data` with filler after each restart interval and each scan.

    A decoder skips the filler of a complete file. Where data is missing it decodes the filler
    instead, so the pixels differ from those of `data`.
    """
    parts = [data[:2]]
    previous = None
    for segment in iterate_segments(data):
        if previous is not None and previous.marker == START_OF_SCAN:
            parts += _pad_scan(data[previous.end : segment.start])
        parts.append(data[segment.start : segment.end])
        previous = segment
    return b"".join(parts)


def _pad_scan(scan: bytes) -> Iterator[bytes]:
    # An interrupted download into a preallocated file leaves zeros, which decode without error.
    scan = scan[: len(scan.rstrip(b"\0")) + 4].rstrip(b"\xff")
    # Renumbering the markers exposes a lost interval, and one more exposes a missing last one.
    intervals = [*_RESTART_MARKER.split(scan), b""]
    for interval, marker in zip(intervals, cycle(RESTART_MARKERS), strict=False):
        yield interval + FILLER + marker
