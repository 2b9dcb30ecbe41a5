"""A part model's job and `scaling`, beside the same commands of a released checkout.

python -m benchmarks.released CHECKOUT [dpm] [scaling] [--images N]

Times cover the whole command, its workers included. Fixed costs lower the speedup on few images.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import inputs
from benchmarks.checkouts import parse_checkout, time_command
from benchmarks.common import DATA, print_table

CAR_MODEL = DATA / "models" / "dpm" / "car_final.mat"
JOBS = {
    "dpm": ("a part model on VOC photos", inputs.write_voc_tars, ["detect", "--model", CAR_MODEL]),
    "scaling": ("`scaling` on 640x480 JPEGs", inputs.write_street_tars, ["scaling"]),
}


def measure_job(arguments, source, checkout):
    with TemporaryDirectory() as output:
        command = [*arguments, source, "-o", output, "--workers", inputs.WORKERS]
        return np.array(time_command(command, checkout))


def compare_job(name, image_count, checkout):
    title, write_input, arguments = JOBS[name]
    with TemporaryDirectory() as warmup_source, TemporaryDirectory() as source:
        write_input(Path(warmup_source), 3)
        write_input(Path(source), image_count)
        times = []
        for tree in checkout, None:
            measure_job(arguments, warmup_source, tree)  # compiles the kernels
            times.append(measure_job(arguments, source, tree))
    released, current = times
    speedups = (f"{ratio:.2f}" for ratio in released / current)
    return [title, f"{released[0]:.1f}", f"{current[0]:.1f}", *speedups]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=parse_checkout)
    parser.add_argument("jobs", nargs="*", choices=list(JOBS), help="all by default")
    parser.add_argument("--images", type=int, default=150)
    options = parser.parse_args()
    print_table(
        [f"{options.images:,} images", "released, s", "now, s", "speedup", "in CPU time"],
        (compare_job(name, options.images, options.checkout) for name in options.jobs or JOBS),
    )


if __name__ == "__main__":
    main()
