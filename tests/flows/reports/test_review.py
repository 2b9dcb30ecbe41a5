import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fastpyr
from fastpyr.core.detectors.multi_class import combine_detectors
from fastpyr.flows.reports import mined_sets as mined_set_reports
from fastpyr.storage.results.label_sources import load_label_sources
from fastpyr.storage.results.mined_sets import read_mined_classes
from tests.helpers.random_models import make_random_model
from tests.helpers.rings import QUICK_TRAINING_OPTIONS, write_rings
from tests.helpers.sources import encode_image, write_directory

MARKUP = '<!--<script>"><img src=x onerror=document.title=1>'
LABELS = ["</script>cat", "__proto__"]


@pytest.fixture(scope="module")
def model():
    shapes = [(6, 5), (8, 9)]
    members = [make_random_model("acf", 2, 16, shape, 1) for shape in shapes]
    return combine_detectors(
        [replace(member, label=label) for member, label in zip(members, LABELS, strict=True)]
    )


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    rng = np.random.default_rng(0)
    contents = {}
    for name in "a", "b", "c", "caf\udce9", MARKUP:
        rgb = rng.integers(0, 256, (30, 30, 3), np.uint8).repeat(6, 0).repeat(6, 1)
        contents[f"{name}.png"] = encode_image(rgb)
    return write_directory(tmp_path_factory.mktemp("photos"), contents)


@pytest.fixture(scope="module")
def mined_set(photos, model, tmp_path_factory):
    return fastpyr.mine(photos, tmp_path_factory.mktemp("mined") / "hard.zarr", top=60, model=model)


@pytest.fixture(scope="module")
def report(mined_set):
    return fastpyr.report(mined_set, Path(mined_set).with_suffix(".html"))


def save_review(page, trigger, directory):
    with page.expect_download() as download:
        trigger()
    assert download.value.suggested_filename == "hard-review.json"
    download.value.save_as(directory / "review.json")
    return directory / "review.json"


def test_marks_survive_a_reload_and_leave_the_negatives(open_report, report, mined_set, tmp_path):
    page = open_report(report)
    tiles = page.locator(".crops figure")
    assert tiles.count() == 48
    for key in "o", "I", "o", "ArrowLeft", "n", "PageDown", "i":  # marks rows 0, 1 and 48
        page.keyboard.press(key)
    assert tiles.count() == 12 and page.get_by_role("button", name="Next").is_disabled()
    page.get_by_role("combobox").select_option(index=1)
    for row in 4, 5, 5:  # the second click removes the mark
        tiles.nth(row).get_by_role("button", name="object").click()
    page.reload()
    assert page.locator("[name=counts]").inner_text() == "Marked: 2 object, 2 ignore"
    assert tiles.nth(1).get_attribute("data-mark") == "ignore"

    path = save_review(page, page.get_by_role("button", name="Save labels").click, tmp_path)
    label_sets, review = load_label_sources(path)
    assert not label_sets
    first, second = (entry.negatives for entry in read_mined_classes(mined_set))
    assert [(mark.label, mark.is_object) for mark in review.marks] == [
        (LABELS[0], True),
        (LABELS[0], False),
        (LABELS[0], False),
        (LABELS[1], True),
    ]
    expected_boxes = np.vstack([first.boxes[[0, 1, 48]], second.boxes[4]])
    np.testing.assert_allclose([mark.box for mark in review.marks], expected_boxes, atol=0.01)
    remaining = read_mined_classes(mined_set, review)[0].negatives
    remaining_rows = set(zip(remaining.images, map(tuple, remaining.boxes), strict=True))
    assert 40 < len(remaining) <= 57
    assert not any(
        (first.images[row], tuple(first.boxes[row])) in remaining_rows for row in (0, 1, 48)
    )


def test_saved_review_joins_the_next_training(open_report, tmp_path):
    images, labels = write_rings(tmp_path / "labeled", 8, seed=0)
    background, _ = write_rings(tmp_path / "background", 5, seed=5)
    first = fastpyr.train(images, tmp_path / "first.npz", labels=labels, **QUICK_TRAINING_OPTIONS)
    mined_set = fastpyr.mine(background, tmp_path / "hard.zarr", top=5, per_image=1, model=first)
    page = open_report(fastpyr.report(mined_set, tmp_path / "hard.html"))
    for key in "o", "o", "i":
        page.keyboard.press(key)
    review = save_review(page, lambda: page.keyboard.press("s"), tmp_path)
    options = QUICK_TRAINING_OPTIONS | {"labels": [labels, review], "negatives": mined_set}
    first_round = fastpyr.train(images, tmp_path / "second.npz", **options).log[0]
    assert first_round["negatives"] == first_round["new_negatives"] + 2
    assert first_round["positives"] == first.log[0]["positives"] + 4  # each is mirrored


def test_every_name_stays_text_and_matches_its_image(open_report, report, mined_set, tmp_path):
    page = open_report(report)
    assert page.locator("option").all_inner_texts() == [f"{label} (60)" for label in LABELS]
    assert f"{MARKUP}.png" in page.locator("figcaption span").all_inner_texts()
    page.evaluate(
        "for (let row = 0; row < 60; row++)"
        " document.dispatchEvent(new KeyboardEvent('keydown', {key: 'o'}))"
    )
    path = save_review(page, lambda: page.keyboard.press("s"), tmp_path)
    assert len({mark["image"] for mark in json.loads(path.read_text())["marks"]}) == 5
    classes = read_mined_classes(mined_set, load_label_sources(path).review)
    assert [len(entry.negatives) for entry in classes] == [0, 60]
    assert page.title() == "hard.zarr: fastpyr mined set"


def test_crop_count_is_bounded(open_report, mined_set, tmp_path, monkeypatch):
    monkeypatch.setattr(mined_set_reports, "MAX_CROPS", 10)
    page = open_report(fastpyr.report(mined_set, tmp_path / "page.html"))
    assert page.locator(".crops img").count() == 5


def test_legend_hides_a_class(open_report, photos, model, tmp_path):
    result = fastpyr.detect(photos, tmp_path / "out", model=model, threshold=-3)
    page = open_report(fastpyr.report(result, tmp_path / "page.html"))
    assert page.locator(".legend span").all_inner_texts() == LABELS
    first_boxes, second_boxes = (page.locator(f"g.label-{index}:visible") for index in range(2))
    second_count = second_boxes.count()
    assert first_boxes.count() and second_count
    page.get_by_role("checkbox", name=LABELS[0]).uncheck()
    assert (first_boxes.count(), second_boxes.count()) == (0, second_count)


def test_model_report_lists_the_classes(open_report, model, tmp_path):
    page = open_report(fastpyr.report(model, tmp_path / "page.html"))
    assert page.locator("#part-1 td:first-child").all_inner_texts() == LABELS
    assert page.locator(".plot").count() == 2
