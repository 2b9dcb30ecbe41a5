"""Random boxes survive an export and a read, in every format that has both."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastpyr.storage.exports.directories import write_voc, write_yolo
from fastpyr.storage.exports.tables import write_coco_dataset, write_csv, write_mot
from fastpyr.storage.exports.text import ExportBatch
from fastpyr.storage.labels.read import read_labels
from fastpyr.storage.results.detection_sets import DetectionBatch

LABELS = ["person", "no", "007", '=<b>&, "行人"']
TOLERANCES = {"coco": 0, "csv": 0, "mot": 0.002, "yolo": 0.005, "voc": 0.5}  # pixels


def generate_batch(seed, prefix, labels):
    rng = np.random.default_rng(seed)
    names = [f"{prefix}{number:06}.jpg" for number in range(1, rng.integers(2, 6))]
    sizes = rng.integers(50, 4000, (len(names), 2))
    images = np.sort(rng.integers(len(names), size=rng.integers(1, 12)))
    limits = sizes[images, ::-1]
    sides = rng.uniform(3, limits * 0.9)
    boxes = np.hstack([rng.uniform(0, limits - sides), sides])
    detections = DetectionBatch(
        pa.array(np.take(names, images)).dictionary_encode(),
        pa.array(rng.choice(labels, len(images))).dictionary_encode(),
        rng.normal(0, 50, len(images)).astype(np.float32),
        boxes,
    )
    return ExportBatch(dict(zip(names, map(tuple, sizes.tolist()), strict=True)), detections)


def write_batch(batch, path, format, has_scores):
    match format:
        case "coco":
            write_coco_dataset([batch], path, batch.sizes, LABELS, has_scores)
        case "csv":
            write_csv([batch], path, has_scores)
        case "mot":
            write_mot([batch], path, batch.sizes, is_directory=False, has_scores=has_scores)
        case "yolo":
            write_yolo([batch], path, LABELS, has_scores)
        case "voc":
            write_voc([batch], path, has_scores)


@pytest.mark.parametrize("format", TOLERANCES)
@given(
    seed=st.integers(0, 2**32),
    prefix=st.sampled_from(["", "day/", '=1+1,"x" ', "'@sum/<é&>"]),
    has_scores=st.booleans(),
)
def test_exported_boxes_are_read_back(format, seed, prefix, has_scores):
    # MOT stores neither names nor classes.
    batch = generate_batch(seed, *(("", ["person"]) if format == "mot" else (prefix, LABELS)))
    with TemporaryDirectory() as directory:
        path = Path(directory, "export")
        write_batch(batch, path, format, has_scores)
        labels = read_labels(path).match_images(batch.sizes)
    images, class_names, _, expected_boxes = batch.detections
    assert [labels.images[index] for index in labels.image_indices] == images.to_pylist()
    assert [labels.classes[index] for index in labels.class_indices] == class_names.to_pylist()
    assert not labels.annotations.ignore.any()
    actual, expected = (
        np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
        for boxes in (labels.annotations.boxes, expected_boxes)
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCES[format])
