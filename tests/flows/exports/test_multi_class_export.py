"""Exports of a result with several classes keep each box's class."""

from dataclasses import replace

import numpy as np
import pytest

import fastpyr
from fastpyr.core.boxes.detections import BOX_COLUMNS
from fastpyr.core.detectors.multi_class import combine_detectors
from fastpyr.storage.labels.read import read_labels
from fastpyr.storage.results.detections import Results
from tests.helpers.sources import draw_people, write_directory


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """The classes are not in alphabetical order, and have different numbers of boxes."""
    model = fastpyr.load_model("pedestrian-fast", calibration=0.05).configured(threshold="none")
    tall_model = replace(model, label="adult").configured(min_height=150)
    photos = write_directory(tmp_path_factory.mktemp("photos"), draw_people(3))
    output = tmp_path_factory.mktemp("result") / "out"
    return fastpyr.detect(photos, output, model=combine_detectors([model, tall_model]))


@pytest.mark.parametrize("format", ["coco", "csv", "voc", "yolo"])
@pytest.mark.parametrize("label", [None, "adult"])
def test_exported_boxes_keep_their_class(result, tmp_path, format, label):
    output = tmp_path / {"coco": "out.json", "csv": "out.csv"}.get(format, "out")
    fastpyr.export(result, output, format=format, label=label, scores=False)
    labels = read_labels(output / "data.yaml" if format == "yolo" else output)
    table = Results(result).read_detections().to_pandas()
    counts = table.label.value_counts().to_dict()
    assert counts["person"] > counts["adult"] > 0
    assert dict(labels.count_boxes()) == ({label: counts[label]} if label else counts)


def test_coco_export_keeps_the_boxes_of_each_class(result, tmp_path):
    labels = read_labels(fastpyr.export(result, tmp_path / "out.json", scores=False))
    table = Results(result).read_detections().to_pandas()
    for (label, image), rows in table.groupby(["label", "image"], observed=True):
        boxes = labels.group_by_image(label)[image].boxes
        np.testing.assert_allclose(boxes, rows[list(BOX_COLUMNS)], atol=0.01)
