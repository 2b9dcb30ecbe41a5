"""Field-coded H.264, as 1080i camcorders write it.

FFmpeg's parser gives each field a packet, and its decoder returns one frame for each pair of them.
PyAV exposes no packet's picture structure, so it is read from the slice header (H.264, 7.3).
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

lazy import av

NAL_TYPE_MASK = 0x1F
NAL_REFERENCE_MASK = 0x60
SLICE_NAL_TYPES = (1, 5)
SPS_NAL_TYPE = 7
MAX_HEADER_BYTES = 1024
HIGH_PROFILES = frozenset({44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244})
CHROMA_444 = 3
AVCC_VERSION = b"\1"  # the first byte of extradata where NAL units have length prefixes
AVCC_SPS_OFFSET = 8
START_CODE = re.compile(b"\0\0\1")


class _BitReader:
    """Reads the start of a NAL unit's payload. Raises ValueError beyond its end."""

    def __init__(self, unit: bytes) -> None:
        payload = unit[1:].replace(b"\0\0\3", b"\0\0")
        self._value = int.from_bytes(payload)
        self._remaining = 8 * len(payload)

    def read_bits(self, count: int) -> int:
        self._remaining -= count
        bits = self._value >> self._remaining
        self._value -= bits << self._remaining
        return bits

    def read_golomb(self) -> int:
        zero_count = self._remaining - self._value.bit_length()
        return self.read_bits(2 * zero_count + 1) - 1

    def skip_golomb(self, count: int) -> None:
        for _ in range(count):
            self.read_golomb()


class _SequenceParameters(NamedTuple):
    color_plane_bits: int
    frame_number_bits: int
    allows_fields: bool


class _Field(NamedTuple):
    frame_number: int
    is_reference: bool
    is_bottom: bool


def join_field_pairs(packets: Iterator[Any], extradata: bytes) -> Iterator[Any]:
    """Return the packets of an H.264 stream, with one packet for each frame."""
    parser = _FieldParser(extradata)
    return _join_pairs(packets, parser) if parser.allows_fields else packets


def _join_pairs(packets: Iterator[Any], parser: _FieldParser) -> Iterator[Any]:
    first_packet = None
    expected_field = None
    for packet in packets:
        field = parser.parse_lone_field(bytes(packet))
        if first_packet is not None:
            # PyAV cannot set the discard flag, and discarded packets are not counted anyway.
            is_pair = field == expected_field and not (
                first_packet.is_discard and packet.is_discard
            )
            yield _join_packets(first_packet, packet) if is_pair else first_packet
            first_packet = None
            if is_pair:
                continue
        if field is None:
            yield packet
        else:
            first_packet = packet
            expected_field = field._replace(is_bottom=not field.is_bottom)
    if first_packet is not None:
        yield first_packet


def _join_packets(first: Any, second: Any) -> Any:
    packet: Any = av.Packet(bytes(first) + bytes(second))
    packet.stream = first.stream
    packet.time_base = first.time_base
    packet.pts = first.pts
    packet.dts = first.dts
    packet.duration = (first.duration or 0) + (second.duration or 0)
    packet.is_keyframe = first.is_keyframe
    packet.is_corrupt = first.is_corrupt or second.is_corrupt
    return packet


class _FieldParser:
    def __init__(self, extradata: bytes) -> None:
        self._parameters = _SequenceParameters(0, 0, allows_fields=False)
        self._length_bytes = 0  # 0 where NAL units have start codes
        if extradata.startswith(AVCC_VERSION) and len(extradata) > AVCC_SPS_OFFSET:
            self.parse_lone_field(START_CODE.pattern + extradata[AVCC_SPS_OFFSET:])
            self._length_bytes = (extradata[4] & 0x3) + 1
        else:
            self.parse_lone_field(extradata)

    @property
    def allows_fields(self) -> bool:
        return self._parameters.allows_fields

    def parse_lone_field(self, data: bytes) -> _Field | None:
        """Return the field in a packet; None if it has a frame, both fields, or is corrupt."""
        fields = set()
        try:
            for unit in filter(None, self._iterate_units(data)):
                if unit[0] & NAL_TYPE_MASK == SPS_NAL_TYPE:
                    self._parameters = _parse_sequence_parameters(_BitReader(unit))
                elif unit[0] & NAL_TYPE_MASK in SLICE_NAL_TYPES:
                    fields.add(self._parse_slice_header(unit))
        except ValueError:
            return None
        return fields.pop() if len(fields) == 1 else None

    def _iterate_units(self, data: bytes) -> Iterator[bytes]:
        """Yield the start of each NAL unit."""
        if not self._length_bytes:
            for match in START_CODE.finditer(data):
                yield data[match.end() : match.end() + MAX_HEADER_BYTES]
            return
        offset = 0
        while offset < len(data):
            start = offset + self._length_bytes
            offset = start + int.from_bytes(data[offset:start])
            yield data[start : min(offset, start + MAX_HEADER_BYTES)]

    def _parse_slice_header(self, unit: bytes) -> _Field | None:
        reader = _BitReader(unit)
        reader.skip_golomb(3)  # first_mb_in_slice, slice_type, pic_parameter_set_id
        reader.read_bits(self._parameters.color_plane_bits)
        frame_number = reader.read_bits(self._parameters.frame_number_bits)
        if not (self.allows_fields and reader.read_bits(1)):  # field_pic_flag
            return None
        return _Field(frame_number, bool(unit[0] & NAL_REFERENCE_MASK), bool(reader.read_bits(1)))


def _parse_sequence_parameters(reader: _BitReader) -> _SequenceParameters:
    profile = reader.read_bits(8)
    reader.read_bits(16)  # constraint flags, level_idc
    reader.read_golomb()  # seq_parameter_set_id
    color_plane_bits = 0
    if profile in HIGH_PROFILES:
        chroma_format = reader.read_golomb()
        if chroma_format == CHROMA_444 and reader.read_bits(1):  # separate_colour_plane_flag
            color_plane_bits = 2
        reader.skip_golomb(2)  # bit depths
        reader.read_bits(1)  # qpprime_y_zero_transform_bypass_flag
        if reader.read_bits(1):
            _skip_scaling_lists(reader, 12 if chroma_format == CHROMA_444 else 8)
    frame_number_bits = reader.read_golomb() + 4
    order_count_type = reader.read_golomb()
    if order_count_type == 0:
        reader.read_golomb()  # log2_max_pic_order_cnt_lsb_minus4
    elif order_count_type == 1:
        reader.read_bits(1)  # delta_pic_order_always_zero_flag
        reader.skip_golomb(2)  # offsets of non-reference pictures and of bottom fields
        reader.skip_golomb(reader.read_golomb())  # offset_for_ref_frame
    reader.read_golomb()  # max_num_ref_frames
    reader.read_bits(1)  # gaps_in_frame_num_value_allowed_flag
    reader.skip_golomb(2)  # width, height
    has_only_frames = reader.read_bits(1)
    return _SequenceParameters(color_plane_bits, frame_number_bits, not has_only_frames)


def _skip_scaling_lists(reader: _BitReader, list_count: int) -> None:
    for list_index in range(list_count):
        if not reader.read_bits(1):
            continue
        scale = 8
        for _ in range(16 if list_index < 6 else 64):
            code = reader.read_golomb()
            delta = (code + 1) // 2 if code % 2 else -code // 2
            scale = (scale + delta) % 256
            if scale == 0:  # the remaining entries repeat the last one
                break
