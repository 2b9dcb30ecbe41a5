"""Whole jobs through the command line, beside their floors.

python -m benchmarks.jobs [tars] [video] [large] [loose] [latency] [memory] [--released CHECKOUT]
python -m benchmarks.jobs [start] [photos] [million] [runner]
"""

import argparse
import gc
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import simplejpeg

import fastpyr
from benchmarks import job_floors
from benchmarks.checkouts import parse_checkout
from benchmarks.common import ACF_INRIA, list_photos, load_photos, print_table
from benchmarks.processes import FASTPYR, measure_command
from fastpyr.cli.main import GC_THRESHOLD
from fastpyr.cluster.runner import connect
from fastpyr.flows.engine.progress import MAX_SHARD_SECONDS
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.jobs.journal import JobJournal, Shard
from tests.helpers.sources import write_tar

WORKERS = 2
CROPS_PER_TAR = 10_000


def run_detect(source, output, *options):
    arguments = source, "-o", output, "--model", ACF_INRIA, "--workers", WORKERS, *options
    return measure_command(FASTPYR, "detect", *arguments, output=output)


def benchmark_startup(directory):
    photo = list_photos()[0]
    calls = {
        "`--help`": lambda: measure_command(FASTPYR, "--help"),
        "one photo, `.mat` model": lambda: run_detect(photo, directory / "one", "--overwrite"),
        "288 photos, 2 workers": lambda: run_detect(
            photo.parent, directory / "many", "--overwrite"
        ),
    }
    rows = [[name, f"{min(call()[0] for _ in range(3)):.2f}"] for name, call in calls.items()]
    print_table(["start to exit", "seconds"], rows)


def measure_loop_rate(function, paths):
    start = time.perf_counter()
    for path in islice(cycle(paths), 1500):
        function(simplejpeg.decode_jpeg(path.read_bytes()))
    return 1500 / (time.perf_counter() - start)


def benchmark_photos(directory, count=50_000):
    paths = list_photos()
    links = directory / "links"
    links.mkdir()
    for index, path in enumerate(islice(cycle(paths), count)):
        (links / f"{index:06}.jpg").symlink_to(path)
    model = fastpyr.load_model(ACF_INRIA, calibration=0.01)
    model.detect(load_photos(count=1)[0])
    initial_loop_rate = measure_loop_rate(model.detect, paths)
    job_rate = count / run_detect(links, directory / "photos", "--calibration", 0.01)[0]
    loop_rate = (initial_loop_rate + measure_loop_rate(model.detect, paths)) / 2
    print_table(
        ["640x480 JPEGs", "bare loop, images/s", "job, images/s", "share of twice the loop"],
        [
            [
                f"{count:,}",
                f"{loop_rate:.0f}",
                f"{job_rate:.0f}",
                f"{job_rate / (WORKERS * loop_rate):.0%}",
            ]
        ],
    )


def write_crops_tar(path):
    """Write a tar of distinct 160x128 crops of real photos."""
    rng = np.random.default_rng(0)
    contents = {}
    for index, photo in enumerate(islice(cycle(load_photos(count=50)), CROPS_PER_TAR)):
        top, left = rng.integers(480 - 160), rng.integers(640 - 128)
        crop = np.ascontiguousarray(photo[top : top + 160, left : left + 128])
        contents[f"{index:05}.jpg"] = simplejpeg.encode_jpeg(crop, colorsubsampling="420")
    return write_tar(path, contents)


def benchmark_million_images(directory):
    shard = write_crops_tar(directory / "crops")
    rows = []
    for count in 100_000, 1_000_000:
        source, output = directory / f"{count}", directory / f"{count}-out"
        source.mkdir()
        for index in range(count // CROPS_PER_TAR):
            (source / f"{index:03}.tar").hardlink_to(shard)
        seconds, _, peak, first_commit = run_detect(source, output)
        rerun_seconds = run_detect(source, output)[0]
        rows.append(
            [
                *(
                    f"{count:,}",
                    f"{seconds:.1f}",
                    f"{1e3 * seconds / count:.3f}",
                    f"{first_commit:.1f}",
                ),
                *(f"{peak / 1e6:.0f}", f"{rerun_seconds:.1f} ({rerun_seconds / seconds:.1%})"),
            ]
        )
    header = "seconds", "ms an image", "first commit, s", "driver and scheduler, MB", "repeat, s"
    print_table(["crops", *header], rows)


def benchmark_runner(directory, shards=2000):
    """Print the rate of empty shards, with the driver, scheduler and workers on this machine."""

    def do_nothing(shard, heartbeat):
        return None

    gc.set_threshold(GC_THRESHOLD)  # as the command line does
    rows = []
    with connect(workers=WORKERS) as runner:
        runner.scale_out()
        list(runner.run(do_nothing, range(50)))
        start = time.perf_counter()
        list(runner.run(do_nothing, range(shards)))
        rows.append(["the runner alone", shards / (time.perf_counter() - start)])
        plan = JobJournal(directory / "plan")
        for size in 100, 3000:
            refs = [
                ImageRef(f"{index:09}.jpg", "/a.tar", "tar", (index << 16, 60_000), "k" * 24, size)
                for index in range(size)
            ]
            planned = (Shard(f"{size}-{index}", refs) for index in range(shards // 4))
            start = time.perf_counter()
            list(runner.run(do_nothing, planned, record_shards=plan.write_shards))
            rows.append(
                [
                    f"with a plan record of {size:,} images",
                    shards // 4 / (time.perf_counter() - start),
                ]
            )
    print_table(
        [
            "shards that take no time",
            "shards/s",
            f"cores kept busy by {MAX_SHARD_SECONDS:.0f} s shards",
        ],
        [[name, f"{rate:.0f}", f"{rate * MAX_SHARD_SECONDS:,.0f}"] for name, rate in rows],
    )


def main():
    scaled_parts = {
        "tars": job_floors.benchmark_tars,
        "video": job_floors.benchmark_video,
        "large": job_floors.benchmark_large_photos,
        "loose": job_floors.benchmark_loose_files,
        "latency": job_floors.benchmark_latency,
        "memory": job_floors.benchmark_cache_memory,
    }
    parts = {
        "start": benchmark_startup,
        "photos": benchmark_photos,
        "million": benchmark_million_images,
        "runner": benchmark_runner,
    }
    names = [*scaled_parts, *parts]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=names, help="all by default")
    group = parser.add_argument_group(f"options of {', '.join(scaled_parts)}")
    group.add_argument("--model", default="pedestrian-fast-v2")
    group.add_argument("--scale", type=float, default=1.0, help="multiplies the number of images")
    group.add_argument("--released", type=parse_checkout, help="a checkout to compare with")
    options = parser.parse_args()
    for name in options.parts or names:
        with TemporaryDirectory() as directory:
            if name in scaled_parts:
                scaled_parts[name](Path(directory), options)
            else:
                parts[name](Path(directory))


if __name__ == "__main__":
    main()
