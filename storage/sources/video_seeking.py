"""Access to a video's frames by timestamp or by index. Both decode forward wherever they can."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import IO, Any

lazy import av

from fastpyr.core.imaging.image_source import ImageSource
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.sources.video_streams import VideoStream

SEEK_MARGINS = (0, 1, 30)  # seconds; some demuxers land after the requested keyframe
MAX_REORDER_DISTANCE = 32  # packets


class FrameCursor:
    """A decoding position in a video file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._video = VideoStream(file)
        self._is_at_start = True
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None
        self._time: int | None = None  # of the last request by timestamp
        self._index: int | None = None  # of the last request by index

    def read_by_time(self, time: int, key_time: int | None) -> ImageSource:
        """Return the frame with timestamp `time`, whose keyframe has timestamp `key_time`."""
        if self._time is None or time < self._time or self._is_before(key_time):
            self._frames = self._decode_packets(self._seek_keyframe(key_time))
            self._frame = next(self._frames, None)
            self._index = None
        self._time = time
        while self._frame is not None and self._frame.pts < time:
            self._frame = next(self._frames, None)
        if self._frame is None or self._frame.pts != time:
            raise ImageError("this frame cannot be decoded")
        return self._video.render_frame(self._frame)

    def read_by_index(self, index: int) -> ImageSource:
        """Return frame `index` in display order, where undecodable frames count too."""
        if self._index is None or index < self._index:
            self._rewind()
            self._frames = self._decode_with_gaps()
            self._index = -1
            self._time = None
        while self._index < index:
            self._frame = next(self._frames, None)
            self._index += 1
        if self._frame is None:
            raise ImageError("this frame cannot be decoded")
        return self._video.render_frame(self._frame)

    def close(self) -> None:
        self._video.close()

    def _is_before(self, key_time: int | None) -> bool:
        """Return whether seeking to `key_time` would skip frames."""
        if self._frame is None or key_time is None:
            return False
        return bool(self._frame.pts + (self._frame.duration or 1) < key_time)

    def _rewind(self) -> None:
        """Reopen the file, because not every demuxer can seek."""
        if not self._is_at_start:
            self._video.close()
            self._video = VideoStream(self._file)
        self._is_at_start = False

    def _seek_keyframe(self, key_time: int | None) -> Iterator[Any]:
        """Return the packets from the keyframe at `key_time`; for None, from the start."""
        if key_time is not None:
            self._is_at_start = False
            stream = self._video.stream
            for margin in SEEK_MARGINS:
                with suppress(av.FFmpegError):
                    target = key_time - int(margin / stream.time_base)
                    self._video.container.seek(target, stream=stream)
                    if packets := self._skip_to_keyframe(key_time):
                        return packets
        self._rewind()
        if key_time is None:
            return self._video.read_packets()
        return self._skip_to_keyframe(key_time) or iter(())

    def _skip_to_keyframe(self, key_time: int) -> Iterator[Any] | None:
        packets = self._video.read_packets()
        for packet in packets:
            if packet.pts == key_time:
                return chain([packet], packets)
            if packet.is_keyframe and packet.pts is not None and packet.pts > key_time:
                break
        return None

    def _decode_packets(self, packets: Iterator[Any]) -> Iterator[Any]:
        for packet in chain(_stop_at_demuxer_error(packets), [None]):
            for frame in self._video.decode_packet(packet) or ():
                if frame.pts is not None:
                    yield frame

    def _decode_with_gaps(self) -> Iterator[Any]:
        """Yield one frame for each packet, or None where it is lost, so that no index shifts."""
        pending: deque[int] = deque()  # the packets whose frames the decoder has not released
        packets = chain(_stop_at_demuxer_error(self._video.read_packets()), [None])
        for packet_index, packet in enumerate(packets):
            is_displayed = packet is not None and not packet.is_discard
            if packet is not None:
                packet.pts = packet.dts = packet_index  # the decoder copies it to the frame
            frames = self._video.decode_packet(packet)
            if is_displayed and frames is None:
                yield None
            elif is_displayed:
                pending.append(packet_index)
            for frame in frames or ():
                if frame.pts in pending:
                    pending.remove(frame.pts)
                    # Only a B-frame is displayed before the frames of earlier packets.
                    is_b_frame = frame.pict_type == av.video.frame.PictureType.B
                    distance = MAX_REORDER_DISTANCE if is_b_frame else 0
                    while pending and pending[0] < frame.pts - distance:
                        pending.popleft()
                        yield None
                yield frame


def _stop_at_demuxer_error(packets: Iterator[Any]) -> Iterator[Any]:
    """End the packets at an error, which listing has already reported."""
    with suppress(av.InvalidDataError):
        yield from packets
