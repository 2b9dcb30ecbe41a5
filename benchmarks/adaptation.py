"""Training with default options, on incomplete labels, on several classes, and with `init`.

    python -m benchmarks.adaptation DIRECTORY [PART ...]

A model that is already in DIRECTORY is not trained again.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np

import fastpyr
from benchmarks.common import DATA, load_photos, print_table, time_functions
from fastpyr.core.metrics.curves import Curve
from fastpyr.core.metrics.matching import match_images
from fastpyr.core.training.operating_point import ValidationResult
from fastpyr.storage.labels.read import read_labels

INITIAL_MODEL = "pedestrian-v2"
PEDESTRIAN_ASPECT = 0.41
STREET_MIN_HEIGHT = 50
INRIA_OPTIONS = {
    "negatives": DATA / "voc2007/train/images",
    "object_size": (100, 41),
    "window": (128, 64),
}


def train_once(path, data_set, *, stride=1, **options):
    """Return the model at `path`, first trained on every `stride`th image if it is missing."""
    if not path.exists():
        images = sorted((DATA / data_set / "images").iterdir())[::stride]
        source = DATA / data_set / "images" if stride == 1 else images
        fastpyr.train(source, path, labels=DATA / data_set / "labels.json", **options)
    return fastpyr.load_model(path)


def validate(detector, data_set, names=None, aspect=None, label=None):
    """Match all detections of one class on a data set, or on its images `names`."""
    labels = read_labels(DATA / data_set / "labels.json").group_by_image(label or detector.label)
    names = names or list(labels)
    detector = detector.configured(threshold="none")
    detections = [detector.detect_file(DATA / data_set / "images" / name) for name in names]
    annotations = [labels[name].set_aspect(aspect) for name in names]
    matches = match_images(detections, annotations)
    is_counted = matches.outcomes >= 0
    scores = matches.detections.scores[is_counted]
    is_correct = matches.outcomes[is_counted] > 0
    return ValidationResult(matches, np.ones(len(names), bool), scores, is_correct)


def compute_f1_scores(result, threshold):
    """Return the F1 at `threshold`, and the best F1 of any threshold."""
    reported_counts = np.arange(len(result.scores) + 1)
    f1_scores = 2 * np.cumsum([0, *result.is_correct]) / (reported_counts + result.object_count)
    return f1_scores[np.count_nonzero(result.scores > threshold)], f1_scores.max()


def describe_calibration(detector, result):
    """Return how often detections with a probability from 0.7 to 0.9 are correct."""
    probabilities = detector.probability_calibration.compute_probabilities(result.scores)
    is_correct = result.is_correct[abs(probabilities - 0.8) <= 0.1]
    return f"{is_correct.sum()} of {len(is_correct)}"


def measure_bccd(path, **options):
    rows = []
    for detector in train_once(path, "bccd/train", **options).class_detectors:
        result = validate(detector, "bccd/test")
        ap = 100 * result.compute_metrics(detector.threshold).average_precision
        f1, best_f1 = compute_f1_scores(result, detector.threshold)
        calibration = describe_calibration(detector, result)
        rows.append([detector.label, round(ap, 1), f"{f1:.3f}", f"{best_f1:.3f}", calibration])
    rows.append(["mean", round(np.mean([row[1] for row in rows]), 1), "", "", ""])
    print_table([path.stem, "AP50", "F1", "best F1", "correct near 0.8"], rows)


def measure_speed(directory):
    model = train_once(directory / "bccd.npz", "bccd/train")
    functions = {detector.label: detector.detect for detector in model.class_detectors}
    photos = load_photos("bccd/train/images", count=8)
    seconds = time_functions(functions | {"all": model.detect}, photos, repeats=3)
    slowest = max(seconds[label] for label in functions)
    rows = [[name, f"{1e3 * time:.1f}", f"{time / slowest:.2f}"] for name, time in seconds.items()]
    print_table(["classes", "ms", "over the slowest class"], rows)


def compute_miss_rate(result):
    return 100 * Curve.from_matches(result.matches).compute_log_average_miss_rate()


def measure_street(directory, *, is_background=False):
    """Adapt on the first half of each camera's frames, and evaluate on the second half.

    With `is_background`, every labeled person is ignored, so only the background is learned.
    """
    initial = fastpyr.load_model(INITIAL_MODEL).configured(min_height=STREET_MIN_HEIGHT)
    coco = json.loads((DATA / "street/labels.json").read_text())
    if is_background:
        coco["annotations"] = [box | {"ignore": 1} for box in coco["annotations"]]
    labels = directory / "street-labels.json"
    labels.write_text(json.dumps(coco))
    names = sorted(image["file_name"] for image in coco["images"])
    rows = []
    for camera in sorted({name.rpartition("-")[0] for name in names}):
        frames = [name for name in names if name.startswith(camera)]
        first_half, second_half = frames[: len(frames) // 2], frames[len(frames) // 2 :]
        path = directory / f"{camera}{'-background' if is_background else ''}.npz"
        if not path.exists():
            images = [DATA / "street/images" / name for name in first_half]
            fastpyr.train(images, path, labels=labels, init=initial)
        row = [camera]
        for model in initial, fastpyr.load_model(path):
            result = validate(model, "street", second_half, PEDESTRIAN_ASPECT, "person")
            metrics = result.compute_metrics(model.threshold)
            row += [compute_miss_rate(result), 100 * metrics.precision, 100 * metrics.recall]
        rows.append(row)
    rows.append(["mean", *np.mean([row[1:] for row in rows], axis=0)])
    columns = ["precision", "recall"]
    print_table(
        ["camera", f"miss rate of {INITIAL_MODEL}", *columns, "adapted", *columns],
        [[camera, *(f"{value:.1f}" for value in values)] for camera, *values in rows],
    )


def measure_presets(directory, presets=("fast", "accurate")):
    """Evaluate cars and INRIA, whose test sets have nearly complete labels."""
    rows = []
    for preset in presets:
        path = directory / f"car-{preset}.npz"
        model = train_once(path, "voc2007/train", label="car", preset=preset)
        result = validate(model, "voc2007/test")
        ap = 100 * Curve.from_matches(result.matches).compute_ap_11_point()
        rows.append([path.stem, f"AP {ap:.1f}", describe_calibration(model, result)])
        path = directory / f"inria-{preset}.npz"
        overhang = 0.19 if preset == "accurate" else 0.0
        model = train_once(path, "inria/train", preset=preset, overhang=overhang, **INRIA_OPTIONS)
        result = validate(model, "inria/test", aspect=PEDESTRIAN_ASPECT)
        miss_rate = f"miss rate {compute_miss_rate(result):.1f}"
        rows.append([path.stem, miss_rate, describe_calibration(model, result)])
    print_table(["model", "accuracy", "correct near 0.8"], rows)


PARTS = {
    "bccd": lambda directory: measure_bccd(directory / "bccd.npz"),
    "bccd-third": lambda directory: measure_bccd(directory / "bccd-third.npz", stride=3),
    "bccd-neural": lambda directory: measure_bccd(directory / "bccd-neural.npz", preset="neural"),
    "speed": measure_speed,
    "street": measure_street,
    "street-background": partial(measure_street, is_background=True),
    "presets": measure_presets,
}

if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    for part in sys.argv[2:] or PARTS:
        PARTS[part](output_directory)
