"""`pedestrian-fast-v2` beside `pedestrian-fast` on one core: speed, image sizes and miss rates.

python -m benchmarks.fast [speed] [sizes] [accuracy] [--released CHECKOUT]
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import fastpyr
from benchmarks.common import DATA, list_photos, print_table
from benchmarks.detect import benchmark_image_sizes, benchmark_memory

OLD, NEW = "pedestrian-fast", "pedestrian-fast-v2"
TESTS = (("inria/test", "images", None), ("tud-campus", "img1", None), ("street", "images", 50))
SERVER_SCRIPT = Path(__file__).with_name("timing_server.py")


def start_server(model, checkout=None):
    """Start a process that times `model`, with the code of `checkout` if it is given."""
    environment = dict(os.environ)
    if checkout is not None:
        environment["PYTHONPATH"] = str(checkout / "src")
    command = [sys.executable, "-P", SERVER_SCRIPT, model]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    )


def request_seconds(server, paths, decoded):
    request = {"paths": list(map(str, paths)), "decoded": decoded}
    print(json.dumps(request), file=server.stdin, flush=True)
    response = server.stdout.readline()
    if not response:
        raise SystemExit(f"the timing server exited with status {server.wait()}")
    return json.loads(response)


def benchmark_speed(options):
    collections = {"640x480": list_photos(), "1920x1080": list_photos("street-1080p", None)}
    rows = []
    with start_server(options.old, options.released) as old, start_server(options.new) as new:
        for size, paths in collections.items():
            for name, decoded in ("decoded RGB", True), ("JPEG bytes", False):
                seconds = [
                    [request_seconds(server, paths, decoded) for server in (old, new)]
                    for _ in range(options.repeats)
                ]
                old_ms, new_ms = 1000 * np.min(seconds, axis=0).mean(axis=1)
                rows.append([size, name, *(f"{x:.2f}" for x in (old_ms, new_ms, old_ms / new_ms))])
    old_name = f"released {options.old}" if options.released else options.old
    print_table(["image", "from", f"{old_name}, ms", f"{options.new}, ms", "ratio"], rows)


def benchmark_sizes(options):
    model = fastpyr.load_model(options.new)
    benchmark_image_sizes(model, options.new)
    benchmark_memory(model)


def measure_miss_rate(model, directory, images, min_height):
    with TemporaryDirectory() as output:
        configured = model.configured(threshold="none", min_height=min_height)
        fastpyr.detect(DATA / directory / images, output, model=configured, workers=1)
        return 100 * fastpyr.evaluate(output, DATA / directory / "labels.json").miss_rate


def benchmark_accuracy(options):
    models = {name: fastpyr.load_model(name) for name in (options.old, options.new)}
    rows = [
        [name, *(f"{measure_miss_rate(model, *test):.1f}" for test in TESTS)]
        for name, model in models.items()
    ]
    print_table(["miss rate, %", "INRIA test", "TUD-Campus", "street, from 50 px"], rows)


PARTS = {"speed": benchmark_speed, "sizes": benchmark_sizes, "accuracy": benchmark_accuracy}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="by default, all")
    parser.add_argument("--old", default=OLD, help="a model's name or file")
    parser.add_argument("--new", default=NEW, help="a model's name or file")
    parser.add_argument(
        "--released", type=Path, metavar="CHECKOUT", help="time the old model with this code"
    )
    parser.add_argument("--repeats", type=int, default=7, help="timed passes over the images")
    options = parser.parse_args()
    if options.released and not (options.released / "src" / "fastpyr").is_dir():
        parser.error(f"--released must contain src/fastpyr; got {options.released}")
    return options


if __name__ == "__main__":
    parsed_options = parse_options()
    for part in parsed_options.parts or PARTS:
        PARTS[part](parsed_options)
