"""A model that reads planes gives the same bytes through every job, a store and `detect_file`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import simplejpeg
from PIL import ExifTags, Image

import fastpyr
from fastpyr.core.channels.ycbcr import YCbCrAcfChannels
from fastpyr.core.pyramid.grid_schedule import GridSchedule
from fastpyr.core.pyramid.spec import PyramidSpec
from fastpyr.errors import InputError
from fastpyr.storage.results.mined_sets import read_mined_classes
from tests.helpers.core_references import generate_texture
from tests.helpers.random_models import add_random_rescorer, make_random_model
from tests.helpers.servers import serve_http
from tests.helpers.sources import encode_image, read_result_table, write_directory, write_tar
from tests.helpers.toy_models import CenterColorRescorer
from tests.helpers.videos import encode_video, generate_frames

COLUMNS = ["x", "y", "width", "height", "score"]
MIN_HEIGHT = 20  # the model's finest level then has scale 1/2


def make_model(has_rescorer=False):
    model = make_random_model("acf", 2, 5, (8, 4), 1, cell=2)
    spec = PyramidSpec(YCbCrAcfChannels(), GridSchedule(2, 3, 2, halves_rgb=True))
    model = replace(model, spec=spec).configured(min_height=MIN_HEIGHT)
    return add_random_rescorer(model) if has_rescorer else model


@pytest.fixture(scope="module")
def contents():
    rgb = generate_texture(101, 134)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return {
        "plain.jpg": encode_image(rgb, "JPEG"),
        "rotated.jpg": encode_image(rgb, "JPEG", exif=exif),
        "gray.jpg": encode_image(rgb[..., 0], "JPEG"),
        "lossless.png": encode_image(rgb),
    }


@pytest.fixture
def decoded_heights(monkeypatch):
    """The height of each image that libjpeg produces."""
    heights = []
    decode_jpeg = simplejpeg.decode_jpeg

    def decode_and_record(*arguments, **options):
        pixels = decode_jpeg(*arguments, **options)
        heights.append(len(pixels))
        return pixels

    monkeypatch.setattr(simplejpeg, "decode_jpeg", decode_and_record)
    return heights


def run_detect(source, output, model, **options):
    assert not fastpyr.detect(source, output, model=model, **options).failures
    return read_result_table(output)


def assert_matches_detect_file(rows, model, contents):
    for name, content in contents.items():
        expected = model.detect_file(content).to_pandas()[COLUMNS].to_numpy(np.float32)
        assert len(expected) > 0
        assert np.array_equal(rows[rows.image == name][COLUMNS].to_numpy(np.float32), expected)


@pytest.mark.parametrize("has_rescorer", [False, True])
def test_files_tars_streams_and_stores_agree(tmp_path, contents, has_rescorer):
    model = make_model(has_rescorer)
    directory = write_directory(tmp_path / "images", contents)
    fastpyr.cache(directory, tmp_path / "store", model=model)
    sources = [directory, write_tar(tmp_path / "images.tar", contents), tmp_path / "store"]
    for min_height in MIN_HEIGHT, 3 * MIN_HEIGHT:  # the store was made for the first
        configured = model.configured(min_height=min_height)
        for source in sources:
            rows = run_detect(source, tmp_path / f"{source.name}-{min_height}", configured)
            assert_matches_detect_file(rows, configured, contents)
    rows = pd.concat(fastpyr.iter_detections(directory, model=model))
    assert_matches_detect_file(rows, model, contents)


def test_video_agrees_with_its_store(tmp_path):
    model = make_model(has_rescorer=True)
    (tmp_path / "a.mp4").write_bytes(encode_video(generate_frames(3), "mp4", "libx264"))
    fastpyr.cache(tmp_path / "a.mp4", tmp_path / "store", model=model)
    expected = run_detect(tmp_path / "a.mp4", tmp_path / "direct", model)
    assert len(expected) > 0
    assert run_detect(tmp_path / "store", tmp_path / "stored", model).equals(expected)


def test_mined_features_are_those_of_the_scan(tmp_path, contents):
    model = make_model()
    directory = write_directory(tmp_path / "images", contents)
    fastpyr.cache(directory, tmp_path / "store", model=model)
    features = []
    for source in directory, tmp_path / "store":
        fastpyr.mine(source, tmp_path / f"mined-{source.name}", model=model, top=20)
        [mined_set] = read_mined_classes(str(tmp_path / f"mined-{source.name}"))
        features.append(mined_set.negatives.features)
    assert len(features[0]) > 0
    assert np.array_equal(*features)


def test_each_model_of_a_job_gets_its_own_pixels(tmp_path, contents):
    models = [make_model(), replace(make_random_model("acf", 2, 5, (6, 4), 1), label="rgb")]
    rows = run_detect(write_directory(tmp_path / "images", contents), tmp_path / "out", models)
    for model in models:
        assert_matches_detect_file(rows[rows.label == model.label], model, contents)


def test_full_image_is_decoded_only_for_a_rescorer_that_needs_it(
    tmp_path, contents, decoded_heights
):
    class CoarseRescorer(CenterColorRescorer):
        min_box_height = MIN_HEIGHT / 4

    directory = write_directory(tmp_path / "images", {"a.jpg": contents["plain.jpg"]})
    model = make_model()
    run_detect(directory, tmp_path / "out", model)
    run_detect(directory, tmp_path / "region", model, region=np.eye(101, 134))
    fastpyr.cache(directory, tmp_path / "store", model=model)
    replace(model, rescorer=CoarseRescorer(np.ones(3))).detect_file(directory / "a.jpg")
    make_model(has_rescorer=True).configured(min_height=500).detect_file(directory / "a.jpg")
    assert set(decoded_heights) == {51}
    decoded_heights.clear()
    make_model(has_rescorer=True).detect_file(directory / "a.jpg")
    assert decoded_heights == [51, 101]


def test_changed_source_of_a_store_fails_the_rescorer(tmp_path, contents):
    model = make_model(has_rescorer=True)
    directory = write_directory(tmp_path / "images", contents)
    fastpyr.cache(directory, tmp_path / "store", model=model)
    (directory / "plain.jpg").write_bytes(contents["gray.jpg"])
    failures = fastpyr.detect(tmp_path / "store", tmp_path / "out", model=model).failures
    assert list(failures) == ["plain.jpg"]
    assert "has changed" in failures["plain.jpg"]


@pytest.mark.parametrize("product", ["images", "crops"])
def test_http_image_takes_one_request_and_is_verified_later(tmp_path, contents, product):
    methods = []
    bodies = [contents["plain.jpg"]]

    def get_image(request):
        methods.append(request.command)
        return bodies[-1]

    with serve_http(get_image) as url:
        (tmp_path / "list.txt").write_text(f"{url}/a.jpg")
        run_detect(tmp_path / "list.txt", tmp_path / "out", make_model())
        assert methods == ["GET"]
        options = {"top": 1, product: True}
        assert not fastpyr.extract(tmp_path / "out", tmp_path / "same", **options).failures
        bodies.append(contents["gray.jpg"])
        failures = fastpyr.extract(tmp_path / "out", tmp_path / "other", **options).failures
    assert "changed" in str(failures)


def test_detect_file_names_a_truncated_file(tmp_path, contents):
    (tmp_path / "a.jpg").write_bytes(contents["plain.jpg"][:-900])
    with pytest.raises(InputError, match=r"a\.jpg.*truncated"):
        make_model().configured(min_height=500).detect_file(tmp_path / "a.jpg")
