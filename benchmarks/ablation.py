"""What each part of the presets adds, by cross-validation on the INRIA training photos.

python -m benchmarks.ablation

Three folds, each with its own seed. The photos hold people without a label, so boxes that the
toolbox's ACF finds with a score over 40 away from any label are ignored (model-labelled).
"""

import tempfile
from dataclasses import replace

import numpy as np

import fastpyr
from benchmarks.common import ACF_INRIA, DATA, print_table
from fastpyr.cluster.runner import connect
from fastpyr.core.boxes.geometry import compute_iou
from fastpyr.core.metrics.curves import Curve
from fastpyr.core.metrics.matching import match_images
from fastpyr.core.training.augmentation import jitter_colors
from fastpyr.flows.engine.mapping import list_images
from fastpyr.storage.labels.read import read_labels

FOLDS = 3
FOLD_RUN_LENGTH = 16  # consecutive photos share a fold, because they often show one scene
SIZES = {"object_size": (100, 41), "window": (128, 64)}


def train_variants(train):
    yield "the paper's recipe", train(preset="paper", misplaced=0)
    yield "+ misplaced windows as negatives (`paper`)", train(preset="paper")
    yield "+ deeper real trees, more negatives", train(jitter=0, voting=False, second_trees=0)
    accurate = train(preset="accurate")
    yield "+ jittered, recolored positives", replace(accurate, rescorer=None, score_std=0.0)
    yield "+ voting", replace(accurate, rescorer=None)
    yield "+ second stage (`accurate`)", accurate
    yield "no second stage, half resolution, fewer levels", train(preset="fast", channels="acf")
    yield "+ YCbCr channels and crosstalk (`fast`)", train(preset="fast")


def measure_miss_rate(model, images, objects, unlabelled):
    detections = []
    for image, known, unknown in zip(images, objects, unlabelled, strict=True):
        boxes = model.configured(threshold="none").detect(image)
        on_known, on_unknown = (
            compute_iou(boxes.boxes, labelled_boxes).max(axis=1, initial=0) >= 0.5
            for labelled_boxes in (known.boxes, unknown)
        )
        detections.append(boxes[on_known | ~on_unknown])
    return (
        100 * Curve.from_matches(match_images(detections, objects)).compute_log_average_miss_rate()
    )


def evaluate_fold(runner, fold, directory):
    refs = list_images(runner, DATA / "inria" / "train" / "images", with_sizes=True)
    labels = read_labels(DATA / "inria" / "train" / "labels.json")
    truth = labels.match_refs(refs).group_by_image("person")
    test_refs = [ref for index, ref in enumerate(refs) if index // FOLD_RUN_LENGTH % FOLDS == fold]
    training_refs = [ref for ref in refs if ref not in test_refs]
    images = [fastpyr.read_image(ref.url) for ref in test_refs]
    rng = np.random.default_rng(fold)
    objects = [truth[ref.name].set_aspect(0.41) for ref in test_refs]
    toolbox = fastpyr.load_model(ACF_INRIA, 0.01).configured(threshold=40)
    unlabelled = [
        boxes[compute_iou(boxes, known.boxes).max(axis=1) < 0.3]
        for boxes, known in zip(
            (toolbox.detect(image).boxes for image in images), objects, strict=True
        )
    ]
    recolored_images = [jitter_colors(image, rng) for image in images]

    def train(**settings):
        defaults = {
            "labels": labels,
            "negatives": DATA / "voc2007" / "train" / "images",
            "seed": fold,
        }
        options = defaults | SIZES | settings
        return fastpyr.train(
            training_refs, f"{directory}/model", client=runner, overwrite=True, **options
        )

    return {
        name: [
            measure_miss_rate(model, test_images, objects, unlabelled)
            for test_images in (images, recolored_images)
        ]
        for name, model in train_variants(train)
    }


if __name__ == "__main__":
    with connect() as runner, tempfile.TemporaryDirectory() as directory:
        folds = [evaluate_fold(runner, fold, directory) for fold in range(FOLDS)]
    rows = []
    for name in folds[0]:
        columns = np.transpose([fold[name] for fold in folds])
        rows.append(
            [
                name,
                *(
                    f"{column.mean():.1f} ({column.min():.1f} to {column.max():.1f})"
                    for column in columns
                ),
            ]
        )
    print_table(["", "miss rate, %", "on recolored photos"], rows)
