"""The parts of `benchmarks.jobs` that compare a job with decoding, and with a released checkout."""

import shutil
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import simplejpeg

from benchmarks.checkouts import build_command, time_command
from benchmarks.common import list_photos, load_photos, print_table
from benchmarks.latency_server import LATENCY_SECONDS
from benchmarks.processes import measure_command
from tests.helpers.servers import find_free_ports, run_process, wait_for_port
from tests.helpers.sources import write_directory, write_tar

RELEASED_MODEL = "pedestrian-fast"
TAR_IMAGE_COUNT = 1000
VIDEO_FRAME_COUNT = 250


def measure_job(source, *arguments, checkout=None, workers=2):
    with TemporaryDirectory() as output:
        job_arguments = ["detect", source, "-o", output, "--workers", workers, *arguments]
        return time_command(job_arguments, checkout)


def warm_up(directory, model, *arguments, checkout=None):
    """Compile the kernels: on some photos, and on a video if `directory` has one."""
    photos = {path.name: path.read_bytes() for path in list_photos()[:8]}
    source = write_directory(directory / "warmup", photos)
    for video in directory.glob("*.mp4"):
        arguments += video, "--every", VIDEO_FRAME_COUNT
    measure_job(source, "--model", model, *arguments, checkout=checkout)


def measure_jpeg_decoding(contents):
    """Return libjpeg-turbo's CPU seconds for an image, from memory into a reused RGB buffer."""
    buffer = np.ones(max(simplejpeg.decode_jpeg(content).size for content in contents), np.uint8)
    start = time.process_time()
    for content in contents:
        simplejpeg.decode_jpeg(content, buffer=buffer)
    return (time.process_time() - start) / len(contents)


def compare_jobs(title, source, count, measure_floor, options, *arguments):
    """Print the CPU time an image of decoding and of each job. Decoding is timed around each."""
    jobs = {f"`{options.model}`": (options.model, None)}
    if options.released:
        jobs[f"released `{RELEASED_MODEL}`"] = RELEASED_MODEL, options.released
    floors = [measure_floor()]
    costs = {}
    for name, (model, checkout) in jobs.items():
        warm_up(source.parent, model, *arguments, checkout=checkout)
        cost = measure_job(source, "--model", model, *arguments, checkout=checkout)
        costs[name] = cost.cpu_seconds / count
        floors.append(measure_floor())
    floor = np.mean(floors)
    rows = [
        [name, f"{1e3 * seconds:.2f}", f"{seconds / floor:.2f}"]
        for name, seconds in ({"full decode": floor} | costs).items()
    ]
    print_table([f"{count:,} {title}", "CPU ms an image", "times the decode"], rows)


def write_hard_links(directory, contents, count, suffix):
    """Write `count` files, which repeat `contents`."""
    names = [f"{index:06}{suffix}" for index in range(count)]
    write_directory(directory, dict(zip(names, contents, strict=False)))
    for index in range(len(contents), count):
        (directory / names[index]).hardlink_to(directory / names[index % len(contents)])
    return directory


def read_vga_photos():
    return [path.read_bytes() for path in list_photos()]


def write_tars(directory, photos, count):
    members = islice(cycle(photos), TAR_IMAGE_COUNT)
    tar = write_tar(directory / "tar", {f"{n:04}.jpg": data for n, data in enumerate(members)})
    tar_count = count // TAR_IMAGE_COUNT
    return write_hard_links(directory / "tars", [tar.read_bytes()], tar_count, ".tar")


def scale_count(count, options, step=1):
    return max(round(count * options.scale / step), 1) * step


def benchmark_tars(directory, options):
    count = scale_count(20_000, options, TAR_IMAGE_COUNT)
    photos = read_vga_photos()
    source = write_tars(directory, photos, count)
    title = "640x480 JPEGs in tars"
    compare_jobs(title, source, count, lambda: measure_jpeg_decoding(photos * 4), options)


def benchmark_loose_files(directory, options):
    count = scale_count(40_000, options)
    crops = [np.ascontiguousarray(photo[160:320, 256:384]) for photo in load_photos()]
    contents = [simplejpeg.encode_jpeg(crop, colorsubsampling="420") for crop in crops]
    source = write_hard_links(directory / "crops", contents, count, ".jpg")
    title = "loose 128x160 JPEGs"
    compare_jobs(title, source, count, lambda: measure_jpeg_decoding(contents * 20), options)


def benchmark_large_photos(directory, options):
    """The photos are mosaics of INRIA's, so that they have detail at full resolution."""
    count = scale_count(1000, options)
    tiles = cycle(load_photos())
    contents = []
    for _ in range(4):
        mosaic = np.vstack([np.hstack(list(islice(tiles, 7))) for _ in range(7)])
        pixels = np.ascontiguousarray(mosaic[5:3005, 3:4003])  # off the tiles' own JPEG blocks
        contents.append(simplejpeg.encode_jpeg(pixels, 90, colorsubsampling="420"))
    source = write_hard_links(directory / "photos", contents, count, ".jpg")
    title = f"12-megapixel JPEGs of {np.mean(list(map(len, contents))) / 1e6:.1f} MB"
    arguments = "--min-height", 400
    compare_jobs(
        title, source, count, lambda: measure_jpeg_decoding(contents * 3), options, *arguments
    )


def benchmark_cache_memory(directory, options):
    side_count = round(25.5 * options.scale**0.5)
    pixels = np.tile(load_photos(count=1)[0], (side_count, side_count - 1, 1))
    path = directory / "huge.jpg"
    path.write_bytes(simplejpeg.encode_jpeg(pixels, colorsubsampling="420"))
    jobs = [("", "pedestrian", None), ("", options.model, None)]
    if options.released:
        jobs.append(("released ", "pedestrian", options.released))
    rows = []
    for prefix, model, checkout in jobs:
        arguments = "cache", path, "-o", directory / "store", "--model", model
        cost = measure_command(*build_command(arguments, checkout))
        shutil.rmtree(directory / "store")
        rows.append([f"{prefix}`{model}`", f"{cost.peak_bytes / 1e9:.2f}"])
    print_table([f"`cache` of a {pixels.size / 3e6:.0f}-megapixel JPEG", "peak GB"], rows)


def benchmark_video(directory, options):
    count = scale_count(5000, options, VIDEO_FRAME_COUNT)
    path = directory / "video.mp4"
    scenes = load_photos("street-1080p", None)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "veryfast"}, width=1280, height=720)
        for index in range(VIDEO_FRAME_COUNT):  # pans over each scene for 2 seconds
            view = scenes[index // 50][index : index + 720, 2 * index : 2 * index + 1280]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(view.copy(), "rgb24")))
        container.mux(stream.encode())

    def measure_video_decoding():
        start = time.process_time()
        with av.open(path) as container:
            container.streams.video[0].codec_context.thread_count = 1
            frame_count = sum(1 for _ in container.decode(video=0))
        return (time.process_time() - start) / frame_count

    video_count = count // VIDEO_FRAME_COUNT
    source = write_hard_links(directory / "videos", [path.read_bytes()], video_count, ".mp4")
    compare_jobs("frames of 720p H.264", source, count, measure_video_decoding, options)


def benchmark_latency(directory, options):
    """The job has one worker, which leaves a core for the server."""
    count = scale_count(5000, options, TAR_IMAGE_COUNT)
    photos = read_vga_photos()
    sources = {
        "loose files": write_hard_links(directory / "loose", photos, count, ".jpg"),
        "tars": write_tars(directory, photos, count),
    }
    warm_up(directory, options.model)
    [port] = find_free_ports(1)
    rows = []
    server = Path(__file__).with_name("latency_server.py")
    with run_process(sys.executable, "-P", server, directory, port):
        wait_for_port(port)
        for name, source in sources.items():
            paths = sorted(source.iterdir())
            urls = (f"http://127.0.0.1:{port}/{source.name}/{path.name}" for path in paths)
            costs = []
            for locations in map(str, paths), urls:
                manifest = directory / "manifest.txt"
                manifest.write_text("\n".join(locations))
                costs.append(measure_job(manifest, "--model", options.model, workers=1))
            local, remote = costs
            rates = [f"{count / cost.seconds:.0f}" for cost in costs]
            ratios = local.seconds / remote.seconds, remote.cpu_seconds / local.cpu_seconds
            rows.append([name, *rates, f"{ratios[0]:.0%}", f"{ratios[1]:.2f}"])
    header = [f"{count:,} 640x480 JPEGs", "local, images/s"]
    header += [f"HTTP with {1e3 * LATENCY_SECONDS:.0f} ms", "share of local", "CPU, times local"]
    print_table(header, rows)
