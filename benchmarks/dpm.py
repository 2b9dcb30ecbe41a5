"""Part models on VOC 2007: speed in HOG units, average precision, memory, and training.

python -m benchmarks.dpm [speed] [accuracy] [memory] [training]

The default is `speed`. The others take a minute or more each.
"""

import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import fastpyr
from benchmarks.common import DATA, load_photos, measure_hog_unit, print_table, time_functions
from benchmarks.processes import FASTPYR, measure_command
from fastpyr.core.pyramid.build import Pyramid

TRAIN = DATA / "voc2007" / "train"
TEST = DATA / "voc2007" / "test"
MODELS = DATA / "models" / "dpm"
REFERENCE_AP = {"car": 59.8, "bus": 53.0, "train": 52.2, "person": 32.2}  # voc-release5, same files


def load_reference_model(name):
    return fastpyr.load_model(MODELS / f"{name}_final.mat")


def scan_all(models, image):
    pyramid = Pyramid.from_image(image, models[0].spec, models[0].level_range)
    return [model.scan(pyramid) for model in models]


def render_all_levels(model, image):
    pyramid = Pyramid.from_image(image, model.spec, model.level_range)
    for level in pyramid.levels:
        pyramid.render_padded(level, (0, 0))


def benchmark_speed():
    """Print the time on one core from decoded RGB to final boxes."""
    names = [path.stem.removesuffix("_final") for path in sorted(MODELS.glob("*.mat"))]
    default = {name: load_reference_model(name) for name in names if name != "inriaperson"}
    exact = {name: model.to_exact() for name, model in default.items()}
    images = load_photos("voc2007/test/images", None, 3)
    columns = []
    for models in default, exact:
        functions = {"pyramid alone": partial(render_all_levels, models["car"])}
        functions |= {name: models[name].detect for name in REFERENCE_AP}
        functions["all 20 classes"] = partial(scan_all, list(models.values()))
        columns.append(time_functions(functions, images, repeats=2))
    unit = measure_hog_unit()
    rows = [
        [
            name,
            *(
                f"{value:.3g}"
                for seconds in columns
                for value in (1e3 * seconds[name], seconds[name] / unit)
            ),
        ]
        for name in functions
    ]
    print_table(["", "default, ms", "HOG units", "exact, ms", "HOG units"], rows)


def compute_average_precisions(models, directory, **options):
    output = Path(directory, "detections")
    fastpyr.detect(TEST / "images", output, model=models, overwrite=True, **options)
    score = partial(fastpyr.evaluate, output, TEST / "labels.json", metric="ap")
    return [100 * score(label=model.label).ap for model in models]


def benchmark_accuracy():
    default = [load_reference_model(name) for name in REFERENCE_AP]
    rows = {"reference": list(REFERENCE_AP.values())}
    with tempfile.TemporaryDirectory() as directory:
        rows["--exact"] = compute_average_precisions(default, directory, exact=True)
        rows["default"] = compute_average_precisions(default, directory)
    print_table(
        ["11-point AP", *REFERENCE_AP, "mean"],
        [[name, *(f"{ap:.1f}" for ap in (*aps, np.mean(aps)))] for name, aps in rows.items()],
    )


def benchmark_memory():
    """Print the memory that detection allocates, relative to the size of the pyramid."""
    frame = Image.fromarray(load_photos("street-1080p", None, 1)[0])
    rows = []
    for zoom in 1, 3:
        image = np.tile(frame, (zoom, zoom, 1))
        for name, model in (
            ("default", load_reference_model("car")),
            ("exact", load_reference_model("car").to_exact()),
        ):
            model.detect(image[:99, :99])
            tracemalloc.start()
            start = time.process_time()
            model.detect(image)
            seconds = time.process_time() - start
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            levels = model.spec.get_levels(image.shape[:2], model.level_range)
            pyramid = 32 * sum(np.prod(level.shape) for level in levels)
            size = f"{image.shape[1]}x{image.shape[0]}"
            rows.append([size, name, f"{seconds:.2f}", peak >> 20, f"{peak / pyramid:.2f}"])
    print_table(["image", "", "seconds", "peak MiB", "x pyramid"], rows)


def benchmark_training():
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for name, parts in ("with parts", 8), ("roots only", 0):
            model = Path(directory, f"{parts}.npz")
            command = [FASTPYR, "train", TRAIN / "images", "--labels", TRAIN / "labels.json"]
            command += ["--label", "car", "--kind", "dpm", "--parts", parts, "-o", model]
            cost = measure_command(*command, with_workers=True)
            models = [fastpyr.load_model(model)]
            aps = [
                compute_average_precisions(models, directory, threshold=threshold)[0]
                for threshold in ("none", None)
            ]
            costs = [f"{cost.seconds:.0f}", f"{cost.peak_bytes / 1e9:.1f}"]
            rows.append([name, *(f"{ap:.1f}" for ap in aps), *costs])
    print_table(["car", "AP", "AP above its threshold", "seconds", "peak GB"], rows)


if __name__ == "__main__":
    benchmarks = {
        "speed": benchmark_speed,
        "accuracy": benchmark_accuracy,
        "memory": benchmark_memory,
        "training": benchmark_training,
    }
    for name in sys.argv[1:] or ["speed"]:
        benchmarks[name]()
