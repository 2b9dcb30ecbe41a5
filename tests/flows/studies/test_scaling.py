import json
import re

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner
from PIL import Image
from sklearn.datasets import load_sample_image

import fastpyr
from fastpyr.cli.main import program
from fastpyr.core.channels.registry import list_channel_types, resolve_channels
from fastpyr.storage.models.lambdas import read_lambdas
from fastpyr.storage.pyramid_store.source import read_layout
from tests.helpers.sources import draw_people, encode_image, make_noise_image, write_directory

NORMALIZED = "normalized-gradient-histogram"


@pytest.fixture(scope="module")
def photos(data):
    return sorted((data / "inria" / "train" / "images").iterdir())[::26]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return sorted(write_directory(tmp_path_factory.mktemp("scenes"), draw_people(6)).iterdir())


@pytest.fixture(scope="module")
def study_result(photos, tmp_path_factory):
    output = tmp_path_factory.mktemp("scaling")
    channels = ["gradient-histogram", NORMALIZED, "gray"]
    return fastpyr.scaling(photos, output, channels=channels, window=(128, 64), windows=8), output


def write_images(tmp_path, images):
    contents = {f"{index}.png": encode_image(image) for index, image in enumerate(images)}
    return write_directory(tmp_path / "images", contents)


def run_scaling(*arguments):
    return CliRunner().invoke(program, ["scaling", *map(str, arguments)])


def test_ratios_on_photos_match_paper(study_result):
    unnormalized, normalized, gray = (study_result[0].isel(channel=index) for index in range(3))
    assert unnormalized["upsampled_ratio"].mean() == pytest.approx(2, abs=0.15)
    assert unnormalized["downsampled_ratio"].mean() == pytest.approx(0.34, abs=0.03)
    assert normalized["downsampled_ratio"].mean() == pytest.approx(0.27, abs=0.01)
    assert normalized["sigma"].sel(scale=0.5) < 0.2
    assert normalized["window_sigma"].sel(window=16) > normalized["window_sigma"].sel(window=128)
    means_by_interpolation = normalized["interpolation_mu"].values
    assert (
        0 < np.ptp(means_by_interpolation) < 0.1 * means_by_interpolation.mean()
    )  # "no major effect"
    assert gray["lambda"] == pytest.approx(0, abs=1e-4)
    assert gray["level_error"].max() < 0.03 < unnormalized["level_error"].min()
    assert study_result[0]["holds"].all()


def test_lambda_on_natural_scenes_matches_paper(data):
    scenes = sorted((data / "voc2007" / "train" / "images").iterdir())[::20]
    dataset = fastpyr.scaling(scenes, channels=NORMALIZED, window=(128, 64))
    assert dataset["lambda"].item() == pytest.approx(0.101, abs=0.03)
    assert dataset["one_shot"].std() == pytest.approx(0.073, abs=0.03)


def test_output_directory_contains_dataset_and_plots(study_result):
    dataset, output = study_result
    xr.testing.assert_identical(xr.load_dataset(output / "scaling.nc"), dataset)
    assert [Image.open(path).format for path in output.glob("*.png")] == ["PNG"] * 5


def test_read_lambdas_accepts_dataset_directory_and_json(study_result):
    dataset, output = study_result
    expected = dataset["lambda"].sel(channel=["gray", NORMALIZED]).values
    for source in dataset, output, str(output / "scaling.json"):
        lambdas = read_lambdas(source, resolve_channels(f"gray+{NORMALIZED}"))
        assert lambdas == pytest.approx(expected, abs=1e-5)
    with pytest.raises(fastpyr.InputError, match="no lambdas for hog, only for: gradient"):
        read_lambdas(output, resolve_channels("hog"))


def test_cache_stores_fitted_lambdas(study_result, photos, acf_inria, tmp_path):
    options = {"model": acf_inria, "channels": NORMALIZED, "lambdas": study_result[1]}
    fastpyr.cache(photos[:1], tmp_path / "store.zarr", **options)
    stored = read_layout(str(tmp_path / "store.zarr")).spec.lambdas
    assert stored == pytest.approx(
        [study_result[0]["lambda"].sel(channel=NORMALIZED).item()], abs=1e-5
    )


def test_linear_ramp_has_lambda_one(tmp_path):
    """Halving an image doubles a constant slope."""
    ramps = [np.tile(np.arange(128, dtype=np.uint8) + low, (128, 1)) for low in (0, 50, 100)]
    dataset = fastpyr.scaling(
        write_images(tmp_path, ramps), channels="gradient-histogram"
    ).squeeze()
    np.testing.assert_allclose(dataset["one_shot"], 1, atol=0.01)
    np.testing.assert_allclose(dataset["downsampled_ratio"], 0.5, atol=0.01)
    assert dataset["level_error"].mean() < dataset["uncorrected_level_error"].mean() / 2


def test_default_lambdas_match_fit_for_all_channel_types(photos):
    dataset = fastpyr.scaling(
        photos, channels=list(list_channel_types()), window=(192, 128), windows=2
    )
    assert {"acf:LUV", "acf:magnitude", "fhog:unsigned"} <= set(dataset["channel"].values)
    for channels in map(resolve_channels, list_channel_types()):
        assert read_lambdas(dataset, channels) == pytest.approx(channels.default_lambdas, abs=0.15)


@pytest.mark.parametrize("period", [3, 4, 8, 16])
def test_periodic_texture_violates_power_law(tmp_path, period):
    y, x = np.indices((192, 192))
    checkerboards = [
        ((x + shift) % period < period / 2) ^ (y % period < period / 2) for shift in range(4)
    ]
    source = write_images(
        tmp_path, [(30 + 190 * image).astype(np.uint8) for image in checkerboards]
    )
    assert f"does NOT hold for {NORMALIZED}" in run_scaling(source, "--channels", NORMALIZED).stdout
    assert not json.loads(run_scaling(source, "--channels", NORMALIZED, "--json").stdout)["holds"]


def test_json_counts_excluded_images(tmp_path):
    photo = load_sample_image("china.jpg")
    images = [photo[:, left : left + 320] for left in range(0, 400, 80)]
    source = write_images(
        tmp_path, [*images, make_noise_image(20, 300), np.full((99, 99), 7, np.uint8)]
    )
    (source / "broken.jpg").write_bytes(b"not an image")
    result = run_scaling(source, "--channels", NORMALIZED, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 1
    assert [report[key] for key in ("samples", "flat", "too_small", "failed")] == [5, 1, 1, 1]
    assert 0 < report["lambda"] < 0.2
    assert 0 < report["sigma_half"] < 0.2


def test_result_is_independent_of_executor_and_source_kind(scenes, client, tmp_path):
    source = write_directory(tmp_path / "images", {path.name: path.read_bytes() for path in scenes})
    options = {"channels": "dog", "window": (64, 64), "images": 5, "seed": 3}
    local_dataset = fastpyr.scaling(source, **options)
    assert len(set(local_dataset["image"].values)) == 5
    xr.testing.assert_identical(fastpyr.scaling(source, client=client, **options), local_dataset)
    fastpyr.cache(source, tmp_path / "store.zarr", model="pedestrian", octaves_only=True)
    xr.testing.assert_identical(fastpyr.scaling(tmp_path / "store.zarr", **options), local_dataset)


@pytest.mark.parametrize(
    ("images", "arguments", "message"),
    [
        ([make_noise_image(99, 99)] * 2, [], "needs 3 samples.*--window takes several"),
        ([make_noise_image(63, 500)] * 5, [], "5 too small.*needs sides of 64 px"),
        ([make_noise_image(99, 99)] * 5, ["--window", "64x128"], "each must hold the window"),
        ([np.zeros((99, 99), np.uint8)] * 5, [], "5 near flat"),
        ([make_noise_image(99, 99)] * 5, ["--window", "32x64"], "window is too small"),
        ([make_noise_image(99, 99)] * 5, ["--window", "64"], "such as 64x128"),
        ([make_noise_image(99, 99)] * 5, ["--octaves", "0"], "from 1 to 6"),
        ([make_noise_image(99, 99)] * 5, ["--images", "999999"], "at most 200,000"),
    ],
)
def test_invalid_input_is_rejected_with_message(tmp_path, images, arguments, message):
    result = run_scaling(write_images(tmp_path, images), "--channels", "gray", *arguments)
    assert result.exit_code == 2
    assert re.search(message, result.stderr)


def test_zero_channel_is_rejected(scenes):
    zero_channel = fastpyr.channel(lambda rgb: 0 * rgb[..., 0], name="nothing")
    with pytest.raises(fastpyr.InputError, match="nothing channels are about zero"):
        fastpyr.scaling(scenes[:3], channels=zero_channel, window=(64, 64))


def test_unrelated_files_are_not_overwritten(scenes, tmp_path):
    (tmp_path / "ratios.png").write_text("mine")
    with pytest.raises(fastpyr.InputError, match=r"already holds ratios\.png"):
        fastpyr.scaling(scenes, tmp_path)
