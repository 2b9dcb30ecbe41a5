import io
import struct
from collections import Counter

import av
import numpy as np
import pytest

from fastpyr.errors import InputError
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.sources.formats import detect_file_kind
from fastpyr.storage.sources.reading import read_images, read_sizes
from fastpyr.storage.sources.video_frames import TimeRange, get_frame_info
from tests.helpers.containers import list_refs, read_container
from tests.helpers.field_coding import encode_field_coded_video
from tests.helpers.sources import write_zip
from tests.helpers.videos import decode_video, encode_video, generate_frames

FRAME_COUNT = 30
B_FRAMES = {"bf": "2"}
ENCODINGS = {
    "a.mp4": ("mp4", "libx264", {}),
    "fragmented.mp4": ("mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
    "a.mkv": ("matroska", "libx264", {}),
    "live.mkv": ("matroska", "mjpeg", {"live": "1"}),
    "a.webm": ("webm", "libvpx", {}),
    "a.avi": ("avi", "mpeg4", B_FRAMES),
    "mjpeg.avi": ("avi", "mjpeg", {}),
    "a.ts": ("mpegts", "libx264", {}),
    "a.MTS": ("mpegts", "mpeg2video", {"mpegts_m2ts_mode": "1", **B_FRAMES}),
    "a.mpg": ("mpeg", "mpeg2video", B_FRAMES),
    "a.flv": ("flv", "flv", {}),
    "a.wmv": ("asf", "wmv2", {}),
    "a.mxf": ("mxf", "mpeg2video", B_FRAMES),
    "a.ogv": ("ogg", "libvpx", {}),
    "a.y4m": ("yuv4mpegpipe", "rawvideo", {}),
}


def encode_sample(name, frames=None):
    muxer, codec, options = ENCODINGS[name]
    return encode_video(frames or generate_frames(FRAME_COUNT), muxer, codec, **options)


def move_index_to_front(content, path):
    options = {"movflags": "faststart"}
    with av.open(io.BytesIO(content)) as source, av.open(path, "w", options=options) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            packet.stream = stream
            output.mux([packet] if packet.size else [])
    return path.read_bytes()


def get_times(refs):
    return [get_frame_info(ref).time for ref in refs]


def write_video(directory, name, content):
    (directory / name).write_bytes(content)
    return directory / name


@pytest.mark.parametrize("name", ENCODINGS)
def test_random_access_matches_sequential_decoding(tmp_path, name):
    path = write_video(tmp_path, name, encode_sample(name))
    expected = decode_video(path.read_bytes())
    refs = list_refs(path)
    assert [ref.name for ref in refs] == [f"{index + 1:06}" for index in range(FRAME_COUNT)]
    for selection in slice(None), slice(17, None), slice(None, None, -7):
        assert np.array_equal(list(read_images(refs[selection])), expected[selection])
    assert np.array_equal(list(read_images(list_refs(path, every=7))), expected[::7])
    assert set(read_sizes(refs)) == {(96, 128)}
    assert get_times(refs) == pytest.approx(np.arange(FRAME_COUNT) / 25)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm", "a.ts", "a.flv", "mjpeg.avi"])
def test_times_follow_variable_frame_rate(tmp_path, name):
    muxer, codec, options = ENCODINGS[name]
    ticks = [0, 1, 2, 10, 11, 25, 26, 27, 50, 52, 54, 100]
    content = encode_video(generate_frames(len(ticks)), muxer, codec, ticks=ticks, **options)
    refs = list_refs(write_video(tmp_path, name, content))
    assert get_times(refs) == pytest.approx(np.array(ticks) / 25)
    selected_refs = TimeRange.from_options(1, 2).select(refs)
    assert [get_frame_info(ref).frame for ref in selected_refs] == [6, 7, 8]


def test_frame_info_inside_archive(tmp_path):
    refs = list_refs(write_zip(tmp_path / "all.zip", {"day/a.mp4": encode_sample("a.mp4")}))
    assert get_frame_info(refs[25]) == ("day/a.mp4", 26, 1.0)


@pytest.mark.parametrize(("start", "end"), [(-1, None), (2, 2), (None, 0), ("1", 2), (np.nan, 2)])
def test_invalid_time_range_is_rejected(start, end):
    with pytest.raises(InputError, match=r"(start|end) must"):
        TimeRange.from_options(start, end)


@pytest.mark.parametrize("fields_per_packet", [1, 2])
@pytest.mark.parametrize("muxer", ["mpegts", "mp4", "h264"])
def test_field_pair_is_one_frame(tmp_path, muxer, fields_per_packet):
    content = encode_field_coded_video(18, muxer, fields_per_packet=fields_per_packet)
    expected = decode_video(content)
    refs = list_refs(write_video(tmp_path, "a.MTS", content))
    assert len(refs) == len(expected) == 18
    for selection in slice(None), slice(None, None, -3):
        assert np.array_equal(list(read_images(refs[selection])), expected[selection])
    assert get_times(refs) == pytest.approx(np.arange(18) / 25)


@pytest.mark.parametrize("name", ["a.ts", "a.flv", "a.avi"])
def test_location_without_timestamps_is_read(tmp_path, name):
    """Format version 1 stores may hold such a location for any video."""
    path = write_video(tmp_path, name, encode_sample(name))
    ref = list_refs(path)[20]._replace(location=(20, None, None))
    assert np.array_equal(next(read_images([ref])), decode_video(path.read_bytes())[20])


@pytest.mark.parametrize("name", ENCODINGS)
def test_truncation_is_reported(tmp_path, name):
    content = encode_sample(name)
    if name == "a.mp4":  # otherwise no frame is readable
        content = move_index_to_front(content, tmp_path / "full.mp4")
    images = read_container(write_video(tmp_path, name, content[: len(content) * 3 // 5 | 1]))
    assert "truncated" in str(images[name])
    assert np.array_equal(images["000001"], decode_video(content)[0])


@pytest.mark.parametrize("name", ["mjpeg.avi", "live.mkv", "a.avi", "a.flv", "a.wmv"])
def test_corrupt_packet_fails_one_frame(tmp_path, name):
    content = encode_sample(name)
    with av.open(io.BytesIO(content)) as container:
        packet = [bytes(packet) for packet in container.demux(video=0)][14]
    damaged = content.replace(packet, bytes(len(packet)), 1)
    assert damaged != content
    images = list(read_container(write_video(tmp_path, name, damaged)).values())
    assert [isinstance(image, ImageError) for image in images].count(True) == 1
    assert np.array_equal(images[20:], decode_video(content)[20:])


def test_edit_list_is_not_truncation(tmp_path):
    content = bytearray(encode_sample("a.mp4"))
    offset = content.rindex(b"elst") + 12
    struct.pack_into(">I", content, offset, struct.unpack_from(">I", content, offset)[0] // 2)
    images = read_container(write_video(tmp_path, "a.mp4", content))
    assert np.array_equal(list(images.values()), decode_video(encode_sample("a.mp4"))[:15])


def test_size_change_in_concatenated_stream(tmp_path):
    parts = [encode_sample("a.ts", generate_frames(10, height)) for height in (96, 48)]
    refs = list_refs(write_video(tmp_path, "a.ts", b"".join(parts)))
    expected = [(96, 128)] * 10 + [(48, 128)] * 10
    assert [image.shape[:2] for image in read_images(refs)] == expected
    assert list(read_sizes(refs)) == expected
    assert get_times(refs) == pytest.approx(np.arange(20) / 25)


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize(("hflip", "vflip"), [(False, False), (True, False), (False, True)])
def test_display_matrix_is_applied(tmp_path, degrees, hflip, vflip):
    (frame,) = generate_frames(1)
    display = {"degrees": degrees, "hflip": hflip, "vflip": vflip}
    path = write_video(tmp_path, "a.mov", encode_video([frame], "mov", "png", display=display))
    expected = np.rot90(frame, degrees // 90)[:: -1 if vflip else 1, :: -1 if hflip else 1]
    assert np.array_equal(read_container(path)["000001"], expected)


def test_oblique_rotation_is_applied(tmp_path):
    frame = np.zeros((101, 101, 3), np.uint8)
    frame[49:52, 89:92] = 255  # 40 pixels right of the center
    content = encode_video([frame], "mov", "png", display={"degrees": 30})
    rows, columns = np.nonzero(
        read_container(write_video(tmp_path, "a.mov", content))["000001"][..., 0]
    )
    assert (rows.mean(), columns.mean()) == pytest.approx((50 - 20, 50 + 34.6), abs=1)


@pytest.mark.parametrize(("name", "muxer"), [("a.mp4", "mp4"), ("a.ts", "mpegts")])
@pytest.mark.parametrize(("aspect", "width"), [("2", 256), ("3/4", 96)])
def test_sample_aspect_ratio_is_applied(tmp_path, name, muxer, aspect, width):
    content = encode_video(generate_frames(3), muxer, "libx264", aspect=aspect)
    refs = list_refs(write_video(tmp_path, name, content))
    assert {image.shape for image in read_images(refs)} == {(96, width, 3)}
    assert set(read_sizes(refs)) == {(96, width)}


def test_aspect_ratio_is_applied_before_rotation(tmp_path):
    content = encode_video(generate_frames(1), "mp4", "libx264", aspect=2, display={"degrees": 90})
    assert read_container(write_video(tmp_path, "a.mp4", content))["000001"].shape == (256, 96, 3)


def test_video_is_detected_by_content(tmp_path):
    assert detect_file_kind(str(write_video(tmp_path, "clip", encode_sample("a.flv")))) == "video"
    assert detect_file_kind(str(write_video(tmp_path, "notes", b"some text\n" * 500))) is None


def test_typescript_file_is_skipped(tmp_path):
    skipped = Counter()
    assert list_refs(write_video(tmp_path, "a.ts", b"export {};\n"), skipped=skipped) == []
    assert skipped == {".ts": 1}


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile real.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:1,\nreal.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlist_is_not_followed(tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path, "real.ts", encode_sample("a.ts"))
    [(name, error)] = read_container(write_video(tmp_path, "list.mp4", playlist.encode())).items()
    assert (name, type(error)) == ("list.mp4", ImageError)
