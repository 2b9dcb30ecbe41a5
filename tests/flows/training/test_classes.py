"""Training several classes, joining label files, and the summary that training ends with."""

import json
import logging
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
from click.testing import CliRunner

import fastpyr
from fastpyr.cli.main import program
from fastpyr.core.boxes.geometry import compute_iou
from fastpyr.flows.engine import mapping
from fastpyr.flows.training import classes, passes
from fastpyr.storage.models.files import compute_model_fingerprint
from tests.helpers.rings import QUICK_TRAINING_OPTIONS


@pytest.fixture
def write_labels(rings, tmp_path):
    def write(name, edit):
        coco = json.loads(rings[1].read_text())
        edit(coco)
        (tmp_path / name).write_text(json.dumps(coco))
        return tmp_path / name

    return write


def add_classes(coco):
    """Add the class "halo", a larger box around each ring, and "rare", which has one box."""
    coco["categories"] += [{"id": 2, "name": "halo"}, {"id": 3, "name": "rare"}]
    for ring in list(coco["annotations"]):
        x, y, width, height = ring["bbox"]
        box = [x - 4, y - 4, width + 8, height + 8]
        coco["annotations"].append(ring | {"id": 100 + ring["id"], "category_id": 2, "bbox": box})
    coco["annotations"].append(coco["annotations"][0] | {"id": 200, "category_id": 3})


def test_all_classes_share_one_model_and_pyramid(train_rings, write_labels, model_path, caplog):
    labels = write_labels("classes.json", add_classes)
    train_rings(labels=labels, preset="fast", object_size=None, window=None)
    ring, halo = fastpyr.load_model(model_path).class_detectors
    assert (ring.label, halo.label) == ("ring", "halo")
    assert ring.spec == halo.spec
    assert ring.window.object_size < halo.window.object_size
    assert np.isfinite([ring.threshold, halo.threshold]).all()
    assert ring.probability_calibration != halo.probability_calibration
    assert "Leaving out the class 'rare'" in caplog.text


def test_requested_classes_are_trained_or_refused(train_rings, write_labels):
    labels = write_labels("classes.json", add_classes)
    with pytest.raises(fastpyr.InputError, match="usable 'rare' boxes on at least 2"):
        train_rings(labels=labels, label=["ring", "rare"])
    assert train_rings(labels=labels, label=["HALO"], overwrite=True).label == "halo"


@pytest.mark.parametrize(
    ("concurrent_count", "save_count", "messages"),
    [
        (8, 1, ["ring: Resuming after round 1", "halo: Resuming after round 1"]),
        (1, 4, ["Resuming after the class 'ring'", "halo: Resuming after round 1"]),
    ],
)
def test_training_of_several_classes_resumes(
    train_rings,
    write_labels,
    tmp_path,
    interrupt_after_saves,
    caplog,
    monkeypatch,
    concurrent_count,
    save_count,
    messages,
):
    labels = write_labels("classes.json", add_classes)
    expected = train_rings(labels=labels, output=tmp_path / "expected.npz")
    monkeypatch.setattr(classes, "_MAX_CONCURRENT_CLASSES", concurrent_count)
    with interrupt_after_saves(save_count):
        train_rings(labels=labels)
    with caplog.at_level(logging.INFO, "fastpyr"):
        model = train_rings(labels=labels)
    assert set(messages) <= set(caplog.messages)
    assert compute_model_fingerprint(model) == compute_model_fingerprint(expected)


def test_each_round_reads_an_image_and_builds_its_pyramid_once(
    train_rings, write_labels, monkeypatch
):
    read_counts = Counter()
    read_images = mapping.read_images

    def count_reads(refs, *arguments, **options):
        read_counts.update(ref.name for ref in refs)
        return read_images(refs, *arguments, **options)

    def count_work(rounds):
        read_counts.clear()
        with patch.object(passes, "get_pyramid", wraps=passes.get_pyramid) as get_pyramid:
            train_rings(labels=labels, rounds=rounds, overwrite=True, workers=1)
        return read_counts.copy(), get_pyramid.call_count

    monkeypatch.setattr(mapping, "read_images", count_reads)
    labels = write_labels("classes.json", add_classes)
    (reads, pyramid_count), (more_reads, more_pyramid_count) = map(count_work, (2, 3))
    assert list((more_reads - reads).values()) == [1] * 12
    assert more_pyramid_count - pyramid_count == 12


def test_classes_do_not_depend_on_each_other_or_on_workers(
    train_rings, write_labels, tmp_path, client, monkeypatch
):
    options = {"preset": "accurate", "second_trees": 8, "object_size": None, "window": None}
    options["labels"] = write_labels("classes.json", add_classes)
    together = train_rings(output=tmp_path / "together.npz", client=client, **options)
    assert all(detector.rescorer for detector in together.class_detectors)
    monkeypatch.setattr(classes, "_MAX_CONCURRENT_CLASSES", 1)
    separate = train_rings(workers=1, **options)
    assert compute_model_fingerprint(together) == compute_model_fingerprint(separate)


def test_part_model_of_several_classes(rings, write_labels, model_path):
    labels = write_labels("classes.json", add_classes)
    options = {"aspects": 1, "parts": 2, "root_rounds": 1, "rounds": 1, "final_rounds": 1}
    fastpyr.train(rings[0], model_path, labels=labels, kind="dpm", pool=300, **options)
    model = fastpyr.load_model(model_path)
    assert [detector.kind for detector in model.class_detectors] == ["dpm", "dpm"]
    image = fastpyr.read_image(rings[0] / "0.png")
    table = model.detect(image).to_pandas()
    expected_box = json.loads(rings[1].read_text())["annotations"][0]["bbox"]
    for detector in model.class_detectors:
        detections = detector.detect(image)
        assert table.score[table.label == detector.label].tolist() == detections.scores.tolist()
        assert compute_iou(detections.boxes[:1], np.array([expected_box])).item() > 0.5


def test_label_files_are_joined_without_duplicates(train_rings, write_labels, tmp_path):
    first = write_labels("a.json", lambda coco: coco.update(annotations=coco["annotations"][:8]))
    second = write_labels("b.json", lambda coco: coco.update(annotations=coco["annotations"][5:]))
    expected = train_rings(output=tmp_path / "expected.npz")
    model = train_rings(labels=[first, second])
    assert compute_model_fingerprint(model) == compute_model_fingerprint(expected)


def test_command_prints_the_metrics_of_each_class(rings, write_labels, model_path, caplog):
    arguments = ["train", rings[0], "--labels", write_labels("classes.json", add_classes)]
    arguments += ["-o", model_path, "--label", "ring", "--label", "halo", "--preset", "paper"]
    arguments += ["--object-size=24x24", "--window=32x32", "--trees=32", "--rounds=2"]
    result = CliRunner().invoke(program, list(map(str, arguments)), catch_exceptions=False)
    table, _, saved = result.stdout.partition("Saved")
    header, *rows = map(str.split, table.splitlines())
    assert header == ["class", "validation", "objects", "AP", "precision", "recall", "threshold"]
    for row, detector in zip(rows, fastpyr.load_model(model_path).class_detectors, strict=True):
        assert row[:3] == [detector.label, "2", f"{detector.log[-1]['held_out_ap']:.1%}"]
    assert "halo" in saved
    assert "too small to tell how good 'ring' is" in result.stderr + caplog.text


def test_poor_model_is_reported(train_rings, write_labels, caplog):
    def move_boxes_off_the_rings(coco):
        rng = np.random.default_rng(0)
        for annotation in coco["annotations"]:
            annotation["bbox"] = [*rng.uniform(0, (100, 70)), 24, 24]

    train_rings(labels=write_labels("wrong.json", move_boxes_off_the_rings), held_out=0.4)
    assert "The model of 'ring' is poor" in caplog.text


def test_infinite_threshold_is_reported(train_rings, caplog):
    assert train_rings(false_per_image=1000).threshold == -np.inf
    assert "'ring' has no threshold" in caplog.text


def test_result_of_detect_serves_as_labels(train_rings, rings, tmp_path):
    teacher = train_rings(output=tmp_path / "teacher.npz")
    fastpyr.detect(rings[0], tmp_path / "out", model=teacher)
    options = QUICK_TRAINING_OPTIONS | {"labels": tmp_path / "out"}
    student = fastpyr.train(rings[0], tmp_path / "student.npz", **options)
    assert student.label == "ring"
    assert student.log[-1]["held_out_ap"] > 0.4
