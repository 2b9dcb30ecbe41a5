"""Drawn videos: each shard encodes its frames, and the packets are then copied into MP4 files."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa
lazy import av

from fastpyr.core.common.arrays import UInt8Array
from fastpyr.storage.io import files
from fastpyr.storage.io.urls import is_remote
from fastpyr.storage.jobs.journal import Commit
from fastpyr.storage.results.detections import read_part
from fastpyr.storage.results.extracts import PACKETS_DATASET, Extraction
from fastpyr.storage.sources.video_frames import get_frame_info
from fastpyr.storage.sources.videos import DEFAULT_FRAME_RATE

PACKETS_SCHEMA = pa.schema(
    {
        "image": pa.string(),
        "file": pa.string(),
        "version": pa.string(),
        "position": pa.int64(),
        "time": pa.float64(),
        "width": pa.int32(),
        "height": pa.int32(),
        "keyframe": pa.bool_(),
        "data": pa.large_binary(),
    }
)
TICKS_PER_SECOND = 90_000
# With zero latency there are no B-frames, so each frame gives its own packet at once.
ENCODER_OPTIONS = {"preset": "veryfast", "tune": "zerolatency", "crf": "20", "g": "50"}
COLORSPACE_BT601 = 6  # AVCOL_SPC_SMPTE170M; players assume BT.709 for large untagged frames


class FrameEncoder:
    """Encodes a shard's frames. Each run of consecutive frames starts with a keyframe."""

    def __init__(self) -> None:
        self._rows: list[dict[str, Any]] = []
        self._encoder: Any = None
        self._expected_frame: tuple[Any, ...] = ()

    def add_frame(self, extraction: Extraction, rgb: UInt8Array) -> None:
        (path,) = extraction.list_paths()
        position = extraction.video_position
        if rgb.shape[0] % 2 or rgb.shape[1] % 2:  # 4:2:0 chroma needs even sides
            rgb = np.pad(rgb, [(0, rgb.shape[0] % 2), (0, rgb.shape[1] % 2), (0, 0)], "edge")
        height, width, _ = rgb.shape
        if (path, rgb.shape, position) != self._expected_frame:
            self._encoder = _create_encoder(width, height)
        self._expected_frame = path, rgb.shape, position + 1
        frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
        frame = frame.reformat(format="yuv420p", dst_colorspace="ITU601", threads=1)
        frame.pts = position
        (packet,) = self._encoder.encode(frame)
        info = get_frame_info(extraction.source)
        assert info is not None
        row = {
            "image": extraction.source.name,
            "file": path,
            "version": extraction.video_version,
            "position": position,
            "time": (info.frame - 1) / DEFAULT_FRAME_RATE if info.time is None else info.time,
            "width": width,
            "height": height,
            "keyframe": packet.is_keyframe,
            "data": bytes(packet),
        }
        self._rows.append(row)

    def to_table(self) -> pa.Table:
        return pa.Table.from_pylist(self._rows, PACKETS_SCHEMA)


def _create_encoder(width: int, height: int) -> Any:
    encoder: Any = av.CodecContext.create("libx264", "w")
    encoder.width = width
    encoder.height = height
    encoder.pix_fmt = "yuv420p"
    encoder.colorspace = COLORSPACE_BT601
    encoder.time_base = Fraction(1, DEFAULT_FRAME_RATE)  # real times are set when multiplexing
    encoder.thread_count = 1
    encoder.options = dict(ENCODER_OPTIONS)
    return encoder


class _PacketLocation(NamedTuple):
    position: int
    time: float
    shard_id: str
    row: int


def write_videos(output: str, commits: Sequence[Commit]) -> dict[str, int]:
    """Write each video from its packets, and return the size of each file by path."""
    locations: dict[str, list[_PacketLocation]] = defaultdict(list)  # by version
    latest_versions: dict[str, str] = {}  # by path
    for commit in commits:
        record = commit.value[PACKETS_DATASET]
        if record["rows"]:
            columns = ["file", "version", "position", "time"]
            table = read_part(output, PACKETS_DATASET, commit.id, record, columns)
            for index, row in enumerate(table.to_pylist()):
                latest_versions[row["file"]] = row["version"]
                location = _PacketLocation(row["position"], row["time"], commit.id, index)
                locations[row["version"]].append(location)

    @lru_cache(maxsize=2)
    def read_packets(shard_id: str) -> pa.Table:
        return read_part(output, PACKETS_DATASET, shard_id)

    file_sizes = {}
    for path, version in latest_versions.items():
        ordered = sorted(locations[version])
        rows = (read_packets(item.shard_id).slice(item.row, 1).to_pylist()[0] for item in ordered)
        with _stage_file(f"{output}/{path}") as staged_path:
            _multiplex_packets(staged_path, rows, _compute_ticks(item.time for item in ordered))
            file_sizes[path] = staged_path.stat().st_size
    return file_sizes


def _compute_ticks(times: Iterable[float]) -> list[int]:
    """Return increasing timestamps from 0 for the frames, and one more for the end of the last."""
    ticks: list[int] = []
    for time in times:
        tick = round(time * TICKS_PER_SECOND)
        ticks.append(max(tick, ticks[-1] + 1) if ticks else tick)
    last_duration = TICKS_PER_SECOND // DEFAULT_FRAME_RATE
    if len(ticks) > 1:
        last_duration = ticks[-1] - ticks[-2]
    return [tick - ticks[0] for tick in [*ticks, ticks[-1] + last_duration]]


def _multiplex_packets(path: Path, rows: Iterator[dict[str, Any]], ticks: list[int]) -> None:
    time_base = Fraction(1, TICKS_PER_SECOND)
    stream: Any = None
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        for row, (tick, next_tick) in zip(rows, pairwise(ticks), strict=True):
            if stream is None:
                stream = container.add_mux_stream(
                    "h264", width=row["width"], height=row["height"], time_base=time_base
                )
            packet: Any = av.Packet(row["data"])
            packet.stream = stream
            packet.time_base = time_base
            packet.pts = packet.dts = tick
            packet.duration = next_tick - tick
            packet.is_keyframe = row["keyframe"]
            container.mux(packet)


@contextmanager
def _stage_file(url: str) -> Iterator[Path]:
    """Yield a local path, whose file replaces `url` if the block succeeds."""
    if is_remote(url):
        with tempfile.NamedTemporaryFile(delete_on_close=False) as file:
            file.close()  # Windows cannot open it a second time
            yield Path(file.name)
            files.upload_file(Path(file.name), url)
        return
    staged_path = Path(url).with_name(files.TEMPORARY_PREFIX + uuid4().hex)
    staged_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield staged_path
        staged_path.replace(url)
    finally:
        staged_path.unlink(missing_ok=True)
