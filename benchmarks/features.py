"""Every feature, through the command line and Python, on a small and a large input.

python -m benchmarks.features [TEXT...] [--model NAME] [--scale FACTOR]

Times are seconds by the clock on 2 workers, start-up included. TEXT selects rows by name.
"""

import argparse
import logging
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import dask.bag
import numpy as np
from distributed import Client
from PIL import Image

import fastpyr
from benchmarks import inputs
from benchmarks.common import ACF_INRIA, DATA, LDCF_INRIA, print_table
from benchmarks.inputs import WORKERS
from benchmarks.processes import FASTPYR, measure_command
from fastpyr.core.detectors.multi_class import combine_detectors

SMALL_COUNT = 4
STANDARD_COUNT = 4000


@dataclass
class Case:
    """A call of `fastpyr.COMMAND(source, output, **options)`, and the same as a command."""

    command: str
    title: str
    options: dict = field(default_factory=dict)
    count: int = STANDARD_COUNT
    write_input: Callable = inputs.write_street_tars
    prepare_source: Callable | None = None  # from the images, with no clock running
    call: Callable | None = None  # for a function that has no command
    output_name: str = "output"

    def call_function(self, source, output):
        (self.call or getattr(fastpyr, self.command))(source, output, **self.options)

    def run_command(self, source, output):
        arguments = [output] if self.command == "export" else ["-o", output]
        for name, value in self.options.items():
            arguments += [f"--{name}"] if value is True else [f"--{name}", value]
        measure_command(FASTPYR, self.command, source, *arguments)


class EvaluateCase(Case):
    """Scores a result with itself as the labels."""

    def call_function(self, source, output):
        fastpyr.evaluate(source, source)

    def run_command(self, source, output):
        measure_command(FASTPYR, "evaluate", source, "--labels", source)


def call_map_detect(source, output, workers, **options):
    paths = dask.bag.from_sequence(sorted(map(str, source.iterdir())), npartitions=4 * workers)
    with Client(
        n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ):
        fastpyr.map_detect(paths, **options).compute()


def call_iter_detections(source, output, **options):
    list(fastpyr.iter_detections(source, **options))


def call_submit(source, output, **options):
    fastpyr.submit(fastpyr.detect, source, output, **options).result()


def list_cases(directory, model_name, scale):
    workers = {"workers": WORKERS}
    options = workers | {"model": model_name}

    @cache
    def run_job(job, images):
        return job(images, images.with_name(f"{images.name}-{job.__name__}"), **options).output

    model = fastpyr.load_model(model_name)
    three_classes = directory / "three.npz"
    combine_detectors([replace(model, label=label) for label in "abc"]).save(three_classes)
    region = directory / "region.png"
    Image.fromarray(np.pad(np.ones((240, 320), bool), ((240, 0), (160, 160)))).save(region)
    toolbox = workers | {"calibration": 0.01}
    part_model = workers | {"model": DATA / "models" / "dpm" / "car_final.mat"}
    top = {"top": round(STANDARD_COUNT * scale)}
    jpegs = {"write_input": inputs.write_jpegs}
    from_result = {"prepare_source": partial(run_job, fastpyr.detect)}
    return [
        Case("detect", "640x480 JPEGs in tars", options),
        Case("detect", "VOC photos in tars", options, write_input=inputs.write_voc_tars),
        Case("detect", "320x240 in tars", options, 12_000, inputs.write_small_tars),
        Case("detect", "JPEG files", options, **jpegs),
        Case("detect", "PNG files", options, 600, inputs.write_pngs),
        Case("detect", "720p H.264", options, 1200, inputs.write_videos),
        Case("detect", "52-megapixel JPEGs", options, 12, inputs.write_mosaics),
        Case("detect", "`pedestrian-v2`", workers | {"model": "pedestrian-v2"}, 1000),
        Case("detect", "AcfInria", toolbox | {"model": ACF_INRIA}, 1000),
        Case("detect", "LdcfInria", toolbox | {"model": LDCF_INRIA}, 400),
        Case("detect", "a part model, VOC photos", part_model, 200, inputs.write_voc_tars),
        Case("detect", "three classes", workers | {"model": three_classes}),
        Case("detect", "`--region`, a quarter", options | {"region": region}),
        Case("detect", "a store", options, 1000, prepare_source=partial(run_job, fastpyr.cache)),
        Case("map_detect", "JPEG files", options, call=call_map_detect, **jpegs),
        Case("iter_detections", "tars", options, call=call_iter_detections),
        Case("submit", "tars", options, call=call_submit),
        Case("cache", "tars", options, 1000),
        Case("mine", "as many negatives as images", options | top),
        Case("extract", "crops", workers | {"crops": True}, **from_result),
        Case("extract", "drawn images", workers | {"draw": True}, 1000, **from_result),
        EvaluateCase("evaluate", "miss rate", **from_result),
        Case("export", "COCO", output_name="output.json", **from_result),
        Case("report", "a result", output_name="output.html", **from_result),
        Case("scaling", "the paper's channels", workers, 100),
    ]


def measure_seconds(function, source, output):
    output.parent.mkdir()
    start = time.perf_counter()
    function(source, output)
    seconds = time.perf_counter() - start
    shutil.rmtree(output.parent)
    return seconds


@cache
def get_images(directory, write_input, count):
    images = directory / f"{write_input.__name__}-{count}"
    images.mkdir()
    write_input(images, count)
    return images


def measure_case(case, directory, scale):
    """Return the case's row of the table."""
    output = directory / "run" / case.output_name
    large_count = max(round(case.count * scale), SMALL_COUNT)
    cells = []
    for count in SMALL_COUNT, large_count:
        images = get_images(directory, case.write_input, count)
        source = case.prepare_source(images) if case.prepare_source else images
        if not cells:  # compiles and loads the kernels
            measure_seconds(case.call_function, source, output)
        command = None if case.call else measure_seconds(case.run_command, source, output)
        python = measure_seconds(case.call_function, source, output)
        cells += [f"{command:.2f}" if command else "", f"{python:.2f}"]
    floor = inputs.measure_decoding(images)
    ratio = (command or python) / floor
    return [*cells[:2], f"{large_count:,}", *cells[2:], f"{floor:.2f}", f"{ratio:.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", default=[""])
    parser.add_argument("--model", default="pedestrian-fast-v2")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the large inputs")
    arguments = parser.parse_args()
    logging.getLogger("fastpyr").setLevel(logging.ERROR)
    header = ["feature", f"{SMALL_COUNT} images: command", "Python", "images", "command", "Python"]
    with TemporaryDirectory() as name:
        directory = Path(name)
        cases = {
            f"`{case.command}`: {case.title}": case
            for case in list_cases(directory, arguments.model, arguments.scale)
        }
        rows = (
            [title, *measure_case(case, directory, arguments.scale)]
            for title, case in cases.items()
            if any(text in title for text in arguments.texts)
        )
        print_table([*header, "decoding", "times the decoding"], rows)


if __name__ == "__main__":
    main()
