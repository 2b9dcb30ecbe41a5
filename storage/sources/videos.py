"""Video files as containers of frames. A frame's name is its number, counted from 1."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from itertools import pairwise
from typing import IO, Any, NamedTuple

lazy import av

from fastpyr.core.common.arrays import Size
from fastpyr.core.imaging.image_source import ImageSource
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.io.retries import format_error
from fastpyr.storage.sources.container_files import ContainerFile, Member, MemberLocation
from fastpyr.storage.sources.video_seeking import FrameCursor
from fastpyr.storage.sources.video_streams import NoVideoStreamError, VideoStream
from fastpyr.storage.sources.video_truncation import TRUNCATION_CHECKS, is_truncated

TIMESTAMPED_DEMUXERS = ("mov", "matroska", "mpegts", "flv")  # they store every presentation time
FRAME_SEQUENCE_DEMUXERS = ("ivf", "yuv4mpegpipe", "dv")  # the last frame ends the file
MAX_RETAINED_PACKETS = 1000
DEFAULT_FRAME_RATE = 25  # as in FFmpeg, for a bitstream that declares none
# These also belong to TypeScript, Go, Fortran and audio files.
AMBIGUOUS_SUFFIXES = frozenset({".ts", ".mts", ".mod", ".ogg", ".asf", ".rm"})
SUFFIXES = AMBIGUOUS_SUFFIXES | frozenset(
    {".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mj2", ".ismv", ".mkv", ".webm"}
    | {".mpg", ".mpeg", ".mpe", ".mpv", ".m1v", ".m2v", ".m2p", ".vob", ".vro", ".m2ts", ".m2t"}
    | {".tod", ".avi", ".divx", ".flv", ".wmv", ".wtv", ".ogv", ".mxf", ".nut", ".dv", ".rmvb"}
    | {".h264", ".264", ".h265", ".265", ".hevc", ".ivf", ".obu", ".y4m", ".mjpeg", ".mjpg", ".dav"}
)


class _PacketInfo(NamedTuple):
    time: Any  # presentation timestamp, or None
    is_keyframe: bool
    is_discarded: bool  # by an edit list
    decode_time: Any
    duration: int


class FrameLocation(NamedTuple):
    """The stored location of a frame. The timestamps are None where seeking is unreliable."""

    frame_index: int
    time: int | None  # presentation timestamp
    key_time: int | None  # of its keyframe
    seconds: float | None = None  # since the first frame; format version 1 has none


class VideoFile(ContainerFile):
    kind = "video"
    suffixes = SUFFIXES
    uses_every = True
    has_file_members = False

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._cursor: FrameCursor | None = None
        self._keyframe_sizes: dict[int | None, Size] = {}

    def is_unrelated(self, extension: str) -> bool:
        if extension not in AMBIGUOUS_SUFFIXES:
            return False
        self.file.seek(0)
        header = self.file.read(4096)
        if header and b"\0" not in header:  # text
            return True
        try:
            VideoStream(self.file).close()
        except NoVideoStreamError:
            return True
        return False

    def list_members(self, every: int) -> Iterator[Member]:
        """Yield one frame in `every`, from the packets alone."""
        with closing(VideoStream(self.file)) as video:
            packets, error = _scan_packets(video, self.file)
            time_base = video.stream.time_base
            default_duration = 1 / ((video.stream.guessed_rate or DEFAULT_FRAME_RATE) * time_base)
        has_times = _has_reliable_times(packets)
        is_seekable = has_times and video.demuxer in TIMESTAMPED_DEMUXERS
        if has_times:
            packets.sort(key=lambda packet: packet.time)
            times = [packet.time for packet in packets]
        else:
            times = _estimate_times(packets, default_duration)
        index = 0
        key_time = None
        for packet, time in zip(packets, times, strict=True):
            if packet.is_keyframe:
                key_time = packet.time
            if packet.is_discarded:
                continue
            if index == 0:
                first_time = time
            if index % every == 0:
                seconds = float((time - first_time) * time_base.numerator / time_base.denominator)
                timestamps = (time, key_time) if is_seekable else (None, None)
                yield Member(f"{index + 1:06}", (index, *timestamps, seconds))
            index += 1
        if error:
            raise ImageError(error)
        if index == 0:
            raise ImageError("the video has no frames")

    def read_image(self, location: MemberLocation) -> ImageSource:
        frame = FrameLocation(*location)
        if self._cursor is None:
            self._cursor = FrameCursor(self.file)
        if frame.time is None:
            return self._cursor.read_by_index(frame.frame_index)
        return self._cursor.read_by_time(frame.time, frame.key_time)

    def read_size(self, location: MemberLocation) -> Size:
        """Return a frame's size. It changes only at keyframes, so one frame of each is decoded."""
        frame = FrameLocation(*location)
        if frame.time is None:
            return super().read_size(location)
        if frame.key_time not in self._keyframe_sizes:
            self._keyframe_sizes[frame.key_time] = super().read_size(location)
        return self._keyframe_sizes[frame.key_time]

    def close(self) -> None:
        if self._cursor is not None:
            self._cursor.close()


def _has_reliable_times(packets: Sequence[_PacketInfo]) -> bool:
    """Return False for missing or repeated timestamps, as where recordings were concatenated."""
    times = {packet.time for packet in packets} - {None}
    key_times = (packet.time for packet in packets if packet.is_keyframe)
    return len(times) == len(packets) and all(a < b for a, b in pairwise(key_times))


def _estimate_times(packets: Sequence[_PacketInfo], default_duration: Fraction) -> list[Any]:
    """Return increasing times from the decoding timestamps, or from durations where those jump."""
    times: list[Any] = [0]
    for packet, next_packet in pairwise(packets):
        step = 0
        if packet.decode_time is not None and next_packet.decode_time is not None:
            step = next_packet.decode_time - packet.decode_time
        times.append(times[-1] + (step if step > 0 else packet.duration or default_duration))
    return times[: len(packets)]


def _scan_packets(video: VideoStream, file: IO[bytes]) -> tuple[list[_PacketInfo], str | None]:
    """Return the complete packets in decoding order, and the reason if the video ends early."""
    packets: list[_PacketInfo] = []
    last_group: list[Any] = []  # from the last keyframe
    packet = None
    try:
        for packet in video.read_packets():
            packets.append(
                _PacketInfo(
                    packet.pts, packet.is_keyframe, packet.is_discard, packet.dts, packet.duration
                )
            )
            if packet.is_keyframe or len(last_group) == MAX_RETAINED_PACKETS:
                last_group.clear()
            last_group.append(packet)
    except av.FFmpegError as error:
        return packets, f"the video is damaged or truncated: {format_error(error)}"
    if packet is not None and (packet.is_corrupt or _ends_in_partial_frame(video, last_group)):
        return packets[:-1], "the video is truncated within a frame"
    if is_truncated(file, video.demuxer) or _has_missing_packets(video, packet, file):
        return packets, "the video is truncated"
    return packets, None


def _ends_in_partial_frame(video: VideoStream, last_group: Sequence[Any]) -> bool:
    """Decode the last packet, in formats that do not store the length of a frame."""
    has_lengths = video.demuxer in TRUNCATION_CHECKS and video.demuxer not in ("mpeg", "mpegts")
    if has_lengths or not last_group[0].is_keyframe:
        return False
    for packet_index, packet in enumerate(last_group):
        packet.pts = packet.dts = packet_index  # the decoder copies it to the frame
        frames = video.decode_packet(packet)
    if frames is None:
        return True
    frames += video.decode_packet(None) or []
    last_frames = (frame for frame in frames if frame.pts == len(last_group) - 1)
    return any(frame.is_corrupt or frame.decode_error_flags for frame in last_frames)


def _has_missing_packets(video: VideoStream, last_packet: Any, file: IO[bytes]) -> bool:
    """Return whether the index, or a partial frame, points beyond the end of the file."""
    file_size = file.seek(0, os.SEEK_END)
    if video.demuxer == "mov" and len(entries := video.stream.index_entries):
        return bool(entries[-1].pos + entries[-1].size > file_size)
    if video.demuxer in FRAME_SEQUENCE_DEMUXERS and last_packet is not None:
        frame_header_size = 12 if video.demuxer == "ivf" else 0
        return bool(last_packet.pos + frame_header_size + last_packet.size != file_size)
    return False
