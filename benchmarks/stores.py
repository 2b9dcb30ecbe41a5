"""Stores and mining beside their floors: `python -m benchmarks.stores [cache|browse|mine]`."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import simplejpeg
from PIL import Image

import fastpyr
from benchmarks.common import ACF_INRIA, list_photos, load_photos, measure_hog_unit, print_table
from fastpyr.cluster.runner import connect
from fastpyr.core.pyramid.build import Pyramid

BROWSE_SCRIPT = """
import sys, time
start = time.perf_counter()
from fastpyr import open_pyramids
imported = time.perf_counter()
tree = open_pyramids(sys.argv[1])[sys.argv[2]]
shown = repr(tree), tree.compute()
print(imported - start, time.perf_counter() - imported)
"""


def link_images(directory, originals, count):
    directory.mkdir()
    for index in range(count):
        (directory / f"{index:06}.jpg").symlink_to(originals[index % len(originals)])
    return directory


def get_cpu_seconds():
    """Return the CPU time of this process and its workers."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def time_call(function, *arguments, **options):
    """Return the CPU and wall-clock seconds of a call."""
    start = get_cpu_seconds(), time.perf_counter()
    function(*arguments, **options)
    return np.array([get_cpu_seconds(), time.perf_counter()]) - start


def list_files(directory):
    return [Path(parent, name) for parent, _, names in os.walk(directory) for name in names]


def measure_cache_floor(model, paths, scratch, octaves_only):
    """Return CPU seconds per image to decode, compute the stored levels and write their bytes."""
    seconds = np.zeros(3)
    planes = {}
    with scratch.open("wb", buffering=0) as file:
        for path in paths:
            start = time.process_time()
            rgb = simplejpeg.decode_jpeg(path.read_bytes())
            decoded = time.process_time()
            pyramid = Pyramid.from_image(rgb, model.spec, model.level_range)
            for level in pyramid.levels:
                if not octaves_only:
                    planes[level.index] = pyramid.values(level.index, planes.get(level.index))
                elif level.computed:
                    planes[level.index] = np.ascontiguousarray(pyramid.get_cells(level.index))
            computed = time.process_time()
            for plane in planes.values():
                file.write(plane.data)
            seconds += np.diff([start, decoded, computed, time.process_time()])
    scratch.unlink()
    return seconds / len(paths)


def benchmark_cache(directory, runner, model, count=1500):
    source = link_images(directory / "vga", list_photos(), count)
    job_options = {"model": model, "client": runner, "overwrite": True}
    rows = []
    unit = measure_hog_unit()
    for kind, octaves_only in ("full", False), ("octaves only", True):
        store, warmup_source = (
            directory / "store.zarr",
            link_images(directory / kind, list_photos(), 200),
        )
        fastpyr.cache(warmup_source, store, octaves_only=octaves_only, **job_options)
        fastpyr.detect(store, directory / "out", **job_options)
        parts, writing, reading = np.inf, np.inf, np.inf
        for _ in range(2):  # a virtual machine's first use of a page is slow
            shutil.rmtree(store)
            floor_seconds = measure_cache_floor(
                model, sorted(source.iterdir()), directory / "plain", octaves_only
            )
            parts = np.minimum(parts, floor_seconds)
            cached = time_call(
                fastpyr.cache, source, store, octaves_only=octaves_only, **job_options
            )
            writing = min(writing, cached[0] / count)
            reading = min(
                reading,
                time_call(fastpyr.detect, store, directory / "out", **job_options)[0] / count,
            )
        size = sum(path.stat().st_size for path in list_files(store)) / count
        rows.append(
            [
                *(kind, f"{size / 1e6:.2f} MB", " + ".join(f"{part * 1e3:.2f}" for part in parts)),
                f"{writing * 1e3:.2f} ({writing / parts.sum():.2f}x)",
                f"{reading * 1e3:.2f} (1/{unit / reading:.0f} HOG unit)",
            ]
        )
        shutil.rmtree(store)
    direct = time_call(fastpyr.detect, source, directory / "out", **job_options)[0] / count
    rows.append(["none", "", "", "", f"{direct * 1e3:.2f} (1/{unit / direct:.0f} HOG unit)"])
    print(f"CPU ms for each of {count:,} 640x480 photos; a HOG unit is {unit * 1e3:.0f} ms\n")
    print_table(["store", "size", "decode + pyramid + plain write", "`cache`", "`detect`"], rows)


def benchmark_browse(directory, runner, model, count=100_000):
    rng = np.random.default_rng(0)
    crops = []
    for index, photo in enumerate(load_photos() * 20):
        height, width = rng.integers(100, 200), rng.integers(60, 200)
        top, left = rng.integers(0, 280, 2)
        crop = np.ascontiguousarray(photo[top : top + height, left : left + width])
        crops.append(directory / f"{index}.jpg")
        crops[-1].write_bytes(simplejpeg.encode_jpeg(crop))
    source, store = link_images(directory / "crops", crops, count), directory / "crops.zarr"
    fastpyr.cache(source, store, model=model, client=runner)
    command = [sys.executable, "-c", BROWSE_SCRIPT, store, f"{count * 2 // 3:06}.jpg"]
    runs = [subprocess.check_output(command).split() for _ in range(3)]
    importing, showing = np.array(runs, float).min(axis=0)
    print(f"{count:,} crops, 60x100 to 200x200, in {len(fastpyr.info(store)['buckets'])} buckets\n")
    print_table(
        ["files", "imports", "open, find one image, read all its levels"],
        [[f"{len(list_files(store)):,}", f"{importing:.2f} s", f"{showing:.2f} s"]],
    )


def benchmark_mine(directory, runner, model, count=50_000):
    paths = []
    for original in list_photos("voc2007/train/images", None):
        paths.append(directory / original.name)
        photo = Image.open(original)
        photo.reduce(2).save(paths[-1], quality=90)
    source, warmup_source = (
        link_images(directory / "voc", paths, count),
        link_images(directory / "few", paths, 200),
    )
    job_options = {"model": model, "client": runner, "overwrite": True}
    fastpyr.mine(warmup_source, directory / "mined", top=100, **job_options)
    times = {
        "`detect`": time_call(fastpyr.detect, source, directory / "found", **job_options),
        "`mine --top 5000`": time_call(
            fastpyr.mine, source, directory / "mined", top=5000, **job_options
        ),
    }
    print(f"{count:,} VOC photos at half size\n")
    print_table(
        ["job", "images a second", "CPU ms an image", "share of `detect`'s rate"],
        [
            [name, f"{count / wall:.0f}", f"{cpu / count * 1e3:.2f}", f"{base / wall:.0%}"]
            for base in [times["`detect`"][1]]
            for name, (cpu, wall) in times.items()
        ],
    )


def main():
    parts = {"cache": benchmark_cache, "browse": benchmark_browse, "mine": benchmark_mine}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(parts))
    parser.add_argument("--images", type=int)
    arguments = parser.parse_args()
    model = fastpyr.load_model(ACF_INRIA, calibration=0.01)
    for name in [arguments.part] if arguments.part else parts:
        # Floors and the HOG unit are timed on one core, with nothing running beside them.
        workers = 1 if name == "cache" else 2
        with connect(workers=workers) as runner, tempfile.TemporaryDirectory() as directory:
            runner.scale_out()
            parts[name](Path(directory), runner, model, *filter(None, [arguments.images]))


if __name__ == "__main__":
    main()
