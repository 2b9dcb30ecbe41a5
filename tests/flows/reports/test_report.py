import base64
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image

import fastpyr
from fastpyr.cli.main import program
from fastpyr.errors import InputError
from fastpyr.flows.reports.page import Section
from fastpyr.flows.reports.thumbnails import add_thumbnails, build_crop
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.results.detections import Results
from tests.helpers.sources import draw_people, encode_image, make_noise_image, write_directory

MARKUP = '"><img src=x onerror=document.title=1>$\\frac$'


@pytest.fixture(scope="module")
def model():
    return fastpyr.load_model("pedestrian-fast").configured(threshold="none")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    contents = draw_people(3)
    contents |= {f"{MARKUP}.jpg": contents["scene000.jpg"], "<b>broken.jpg": b"?"}
    return write_directory(tmp_path_factory.mktemp("photos"), contents)


def get_metrics(page):
    titles, values = (page.locator(tag).all_inner_texts() for tag in ("dt", "dd"))
    return dict(zip(titles, values, strict=True))


def get_section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def test_result_report_has_a_slider_and_escapes_names(open_report, photos, model, tmp_path):
    result = fastpyr.detect(photos, tmp_path / "out", model=replace(model, label=MARKUP))
    page = open_report(fastpyr.report(result, tmp_path / "page.html"))
    scores = Results(result).read_detections()["score"].to_numpy()
    assert get_metrics(page).items() >= {"images": "5", "failed": "1"}.items()
    assert get_metrics(page)["detections"] == str(len(scores))
    assert "<b>broken.jpg" in get_section(page, "Failures").inner_text()
    assert f"{MARKUP}.jpg" in get_section(page, "Images").inner_text()
    assert page.locator(".scenes image").count() == 4

    boxes, slider = page.locator("[data-score]:visible"), page.get_by_role("slider")
    assert boxes.count() == len(scores)
    threshold = round(float(scores.min() + scores.max()) / 2, 3)
    slider.fill(str(threshold))
    assert 0 < boxes.count() == np.sum(scores >= threshold) < len(scores)
    slider.press("End")
    assert boxes.count() == np.sum(scores == scores.max())


def test_result_report_with_labels(open_report, photos, model, tmp_path):
    result = fastpyr.detect(photos, tmp_path / "out", model=model)
    # One object per image is detected and one is missed; other detections are false positives.
    detections = Results(result).read_detections().to_pandas()
    found = detections[detections["image"].str.startswith("scene")].groupby("image").tail(1)
    missed = found.assign(x=0, y=0, width=4, height=10)
    labels = tmp_path / "labels.csv"
    pd.concat([found, missed])[["image", "label", "x", "y", "width", "height"]].to_csv(labels)
    page = open_report(fastpyr.report(result, tmp_path / "page.html", labels=labels))
    evaluation = fastpyr.evaluate(result, labels, fppi=100)
    assert get_metrics(page)["log-average miss rate"] == f"{evaluation.miss_rate:.1%}"
    assert (
        get_metrics(page)["11-point AP"]
        == f"{fastpyr.evaluate(result, labels, metric='ap').ap:.1%}"
    )
    assert get_section(page, "Accuracy").locator("img").count() == 2
    false = get_section(page, "False positives").locator("figcaption b").all_inner_texts()
    assert (
        len(false) == round(evaluation["fppi"] * evaluation["images"])
        and false == sorted(false, key=float)[::-1]
    )
    missed = get_section(page, "Misses").locator("figcaption b").all_inner_texts().count("missed")
    assert missed == round(evaluation["objects"] * (1 - evaluation["recall"])) > 0


def test_store_and_mined_set_reports(open_report, photos, model, tmp_path):
    store = fastpyr.cache(photos, tmp_path / "store.zarr", model=model)
    page = open_report(fastpyr.report(store, tmp_path / "page.html"))
    assert get_section(page, "One pyramid").locator("img").count() == 2
    assert (
        get_metrics(page)["failed"] == "1"
        and "320x" in get_section(page, "Image sizes").inner_text()
    )
    mined = fastpyr.mine(store, tmp_path / "mined.zarr", top=3, model=model)
    page = open_report(fastpyr.report(mined, tmp_path / "page.html"))
    assert get_metrics(page)["negatives"] == "3" and page.locator(".crops img").count() == 3


def test_table_report_shows_its_rows_and_unreadable_images(open_report, photos, tmp_path):
    box = {"label": "cat", "x": 1, "y": 2, "width": 30, "height": 40, "score": [1.0, 2.0]}
    paths = [str(photos / "scene000.jpg"), str(photos / "<b>broken.jpg")]
    page = open_report(fastpyr.report(pd.DataFrame(box | {"path": paths}), tmp_path / "page.html"))
    assert get_metrics(page).items() >= {"detections": "2", "failed": "1"}.items()
    assert page.locator(".scenes image").count() == page.locator("[data-score]").count() == 1
    assert "<b>broken.jpg" in get_section(page, "Failures").inner_text()


def test_model_report(open_report, model, tmp_path):
    log = ({"trees": 32, "loss": 0.25}, {"trees": 128, "loss": 0.125})
    page = open_report(
        fastpyr.report(replace(model, label=MARKUP, log=log), tmp_path / "page.html")
    )
    assert get_metrics(page)["label"] == MARKUP
    assert get_section(page, "Features").locator("img").count() == 1
    assert get_section(page, "Training").locator("td").all_inner_texts() == [
        "32",
        "0.25",
        "128",
        "0.125",
    ]


def test_report_size_is_bounded_and_missing_images_are_reported(
    open_report, model, client, tmp_path
):
    contents = {f"{number}.png": encode_image(make_noise_image()) for number in range(40)}
    contents |= {f"{number}.jpg": b"?" for number in range(60)}
    photos = write_directory(tmp_path / "photos", contents)
    result = fastpyr.detect(photos, tmp_path / "out", model=model, client=client)
    shutil.rmtree(photos)
    page = open_report(fastpyr.report(result, tmp_path / "page.html"))
    assert "And 10 more" in get_section(page, "Failures").inner_text()
    assert page.get_by_text("No image").count() == 15


def test_crop_is_padded_at_the_image_border(tmp_path):
    image = np.zeros((300, 400, 3), np.uint8)
    image[:100, 350:] = 255
    (tmp_path / "a.png").write_bytes(encode_image(image))
    tiles = Section("", crops=[build_crop("a", "", np.array([350.0, 0, 50, 100]), "false")])
    (filled,) = add_thumbnails([tiles], {"a": ImageRef("a", str(tmp_path / "a.png"))})
    shown = Image.open(io.BytesIO(base64.b64decode(filled.crops[0].url.partition(",")[2])))
    white = shown.convert("L").point(lambda value: value > 128).getbbox()
    np.testing.assert_allclose(white, np.array([45, 20, 95, 120]) * 200 / 140, atol=1)


def test_only_an_earlier_report_is_replaced_without_overwrite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        run = CliRunner().invoke(program, ["report", "pedestrian", "--json"])
        assert json.loads(run.stdout)["output"] == str(tmp_path / "pedestrian.html")
    (tmp_path / "notes.html").write_text("user data")
    with pytest.raises(InputError, match="--overwrite"):
        fastpyr.report("pedestrian", "notes.html")
    assert (tmp_path / "notes.html").read_text() == "user data"


def test_changed_image_is_not_shown_under_its_old_boxes(open_report, model, tmp_path):
    first, second = draw_people(2).values()
    photos = write_directory(tmp_path / "photos", {"a.jpg": first, "caf\udce9.jpg": first})
    result = fastpyr.detect(photos, tmp_path / "out", model=model)
    (photos / "a.jpg").write_bytes(second)
    page = open_report(fastpyr.report(result, tmp_path / "page.html"))
    assert page.get_by_text("No image").count() == page.locator(".scenes image").count() == 1


@pytest.mark.parametrize("image_directory", ["images/val", "elsewhere/copies"])
def test_labels_report_draws_the_boxes(open_report, tmp_path, image_directory):
    contents = {
        f"{image_directory}/a.png": encode_image(make_noise_image(100, 200)),
        "labels/val/a.txt": b"0 .5 .5 .1 .2\n1 .25 .5 .1 .4\n",
        "data.yaml": b"val: images/val\nnames: [cat, <b>dog]",
    }
    source = write_directory(tmp_path / "set", contents) / "data.yaml"
    images = None
    if image_directory != "images/val":
        images = source.parent / image_directory
        with pytest.raises(InputError, match="--images"):
            fastpyr.report(source, tmp_path / "page.html")
    page = open_report(fastpyr.report(source, tmp_path / "page.html", images=images))
    assert get_metrics(page).items() >= {"format": "YOLO", "boxes": "2"}.items()
    assert page.locator(".scenes text").all_text_contents() == ["cat", "<b>dog"]
    box = page.locator(".scenes rect").first
    assert [float(box.get_attribute(key)) for key in ("x", "y", "width")] == [90, 40, 20]
    assert page.locator(".scenes image").count() == 1
