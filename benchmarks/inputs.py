"""Image collections for whole jobs, and the time to decode them.

They are made from street frames and test photos, on which no setting was chosen.
"""

import io
import tarfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import cycle, islice

import av
import numpy as np
import simplejpeg
from PIL import Image

from benchmarks.common import list_photos, load_photos
from tests.helpers.sources import encode_image, write_tar

WORKERS = 2
MAX_DISTINCT_IMAGES = 200
FILES_PER_WORKER = 2  # tars or videos


@cache
def load_frames():
    return load_photos("street-1080p", None)


def encode_jpeg(image):
    return simplejpeg.encode_jpeg(np.ascontiguousarray(image), 90, colorsubsampling="420")


def crop_frames(count):
    """Return distinct 640x480 crops."""
    size = (min(count, MAX_DISTINCT_IMAGES), 2)
    corners = np.random.default_rng(0).integers((600, 1280), size=size)
    return [frame[y : y + 480, x : x + 640] for frame, (y, x) in zip(cycle(load_frames()), corners)]


def write_files(directory, contents, count, suffix):
    """Write `count` files, which repeat `contents` as hard links."""
    paths = [directory / f"{index:06}{suffix}" for index in range(count)]
    for index, path in enumerate(paths):
        if index < len(contents):
            path.write_bytes(contents[index])
        else:
            path.hardlink_to(paths[index % len(contents)])


def write_tars(directory, contents, count):
    tar_count = min(FILES_PER_WORKER * WORKERS, count)
    members = enumerate(islice(cycle(contents), count))
    names = [(f"{index:06}.jpg", content) for index, content in members]
    for index in range(tar_count):
        write_tar(directory / f"{index}.tar", dict(names[index::tar_count]))


def write_street_tars(directory, count):
    write_tars(directory, list(map(encode_jpeg, crop_frames(count))), count)


def write_small_tars(directory, count):
    write_tars(directory, [encode_jpeg(crop[::2, ::2]) for crop in crop_frames(count)], count)


def write_voc_tars(directory, count):
    paths = list_photos("voc2007/test/images", None)[:count]
    write_tars(directory, [path.read_bytes() for path in paths], count)


def write_jpegs(directory, count):
    write_files(directory, list(map(encode_jpeg, crop_frames(count))), count, ".jpg")


def write_pngs(directory, count):
    write_files(directory, list(map(encode_image, crop_frames(min(count, 20)))), count, ".png")


def write_mosaics(directory, count):
    write_files(directory, [encode_jpeg(np.tile(load_frames()[0], (5, 5, 1)))], count, ".jpg")


def write_videos(directory, count):
    """Write 720p videos that pan over each frame for 2 seconds."""
    video_count = min(FILES_PER_WORKER * WORKERS, count)
    with av.open(video := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 25, {"preset": "veryfast"}, width=1280, height=720)
        for index in range(count // video_count):
            top, left = index % 360, 2 * index % 640
            view = load_frames()[index // 50 % 8][top : top + 720, left : left + 1280]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(view.copy(), "rgb24")))
        container.mux(stream.encode())
    write_files(directory, [video.getvalue()], video_count, ".mp4")


def decode_file(path):
    if path.suffix == ".tar":
        with tarfile.open(path) as tar:
            for member in tar:
                simplejpeg.decode_jpeg(tar.extractfile(member).read())
    elif path.suffix == ".mp4":
        with av.open(path) as container:
            container.streams.video[0].codec_context.thread_count = 1
            for _ in container.decode(video=0):
                pass
    elif path.suffix == ".png":
        np.asarray(Image.open(path))
    else:
        simplejpeg.decode_jpeg(path.read_bytes())


@cache
def measure_decoding(directory):
    """Return the floor: the seconds in which running processes decode a directory in full."""
    paths = sorted(directory.iterdir())
    with ProcessPoolExecutor(WORKERS) as pool:
        list(pool.map(decode_file, paths[:WORKERS]))
        start = time.perf_counter()
        list(pool.map(decode_file, paths, chunksize=len(paths) // 40 + 1))
        return time.perf_counter() - start
