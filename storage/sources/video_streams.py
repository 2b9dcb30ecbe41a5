"""The video stream of a file, opened through PyAV."""

from collections.abc import Iterator
from functools import cache
from typing import IO, Any

lazy import av

from fastpyr.core.imaging.image_source import ImageSource
from fastpyr.storage.io.images import ImageError, check_pixel_count
from fastpyr.storage.sources.video_fields import join_field_pairs
from fastpyr.storage.sources.video_images import open_frame

# Through these demuxers, a file's content would make FFmpeg open other files, hosts or devices.
INDIRECT_DEMUXERS = frozenset(
    {"concat", "dash", "hls", "imf", "rtp", "rtsp", "sap", "sdp", "vobsub", "webm_dash_manifest"}
    | {"avisynth", "vapoursynth", "lavfi"}
)
# These render text or a still image as a video stream.
NON_VIDEO_DEMUXERS = frozenset(
    {"adf", "bin", "idf", "tty", "xbin", "fits", "ico", "image2", "image2pipe", "jpeg_mpf"}
)


@cache
def _get_demuxer_whitelist() -> str:
    names = {alias for name in av.formats_available for alias in name.split(",")}
    allowed = names - INDIRECT_DEMUXERS - NON_VIDEO_DEMUXERS
    # Raw MJPEG is probed as jpeg_pipe.
    return ",".join(name for name in allowed if not name.endswith("_pipe") or name == "jpeg_pipe")


class VideoStream:
    """The first video stream of `file`, positioned at its start."""

    def __init__(self, file: IO[bytes]) -> None:
        try:
            options = {"format_whitelist": _get_demuxer_whitelist(), "protocol_whitelist": "none"}
        except ImportError as error:
            raise ImageError("video needs `pip install 'fastpyr[video]'`") from error
        file.seek(0)
        self.container: Any = av.open(file, "r", container_options=options)
        try:
            self.stream = self._select_stream()
        except ImageError:
            self.close()
            raise
        self.decoder = self.stream.codec_context
        self.decoder.thread_count = 1
        self.demuxer: str = self.container.format.name.partition(",")[0]
        # A frame's own reformatter would build its tables, and start threads, for every frame.
        self._reformatter: Any = av.video.reformatter.VideoReformatter()
        self._initial_aspect = self.decoder.sample_aspect_ratio
        self._declared_aspect = self.stream.sample_aspect_ratio

    def _select_stream(self) -> Any:
        for stream in self.container.streams.video:
            if not stream.disposition & av.stream.Disposition.attached_pic:
                if stream.codec_context is None:
                    raise ImageError("FFmpeg has no decoder for this video's codec")
                check_pixel_count(stream.codec_context.height, stream.codec_context.width)
                return stream
        raise NoVideoStreamError("the file has no video stream")

    def read_packets(self) -> Iterator[Any]:
        """Yield a packet for each frame from the current position, and no empty flush packet."""
        packets = (packet for packet in self.container.demux(self.stream) if packet.size)
        if self.decoder.name == "h264":
            return join_field_pairs(packets, self.decoder.extradata or b"")
        return packets

    def decode_packet(self, packet: Any) -> list[Any] | None:
        """Return the frames that `packet` releases, or None if it is corrupt. None flushes."""
        try:
            return self.stream.decode(packet)  # type: ignore[no-any-return]
        except av.FFmpegError:
            return None

    def render_frame(self, frame: Any) -> ImageSource:
        """Return `frame` with square pixels and its display matrix applied."""
        aspect = self.decoder.sample_aspect_ratio
        if aspect == self._initial_aspect:  # the container's value overrides the bitstream's
            aspect = self._declared_aspect
        width = max(1, round(frame.width * float(aspect or 1)))
        check_pixel_count(frame.height, width)
        return open_frame(frame, width, self._reformatter)

    def close(self) -> None:
        self.container.close()


class NoVideoStreamError(ImageError):
    """The file is a valid media file, such as an audio track, but has no video."""
