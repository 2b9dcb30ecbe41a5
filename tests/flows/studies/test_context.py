import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import fastpyr
from fastpyr.cli.main import program
from fastpyr.errors import InputError
from fastpyr.flows.studies.context.experiments import EqualErrorRates
from fastpyr.flows.studies.context.results import ContextStudy
from fastpyr.flows.studies.context.study import FEATURE_NAME, FIGURE_NAMES, RECORD_NAME
from fastpyr.storage.flexible import load_flexible
from tests.helpers.sources import encode_image, write_directory


def write_scenes(directory, count):
    """Write boxes of noise, each inside a bright or dark ring of three times its width."""
    rng, (y, x) = np.random.default_rng(0), np.indices((200, 240))
    contents, lines = {}, ["image,label,x,y,width,height"]
    for index in range(count):
        pixels = rng.normal(128, 10, (200, 240, 3))
        center_y, center_x = rng.integers(40, (160, 200))
        pixels[abs(np.hypot(y - center_y, x - center_x) - 24) < 2] = 250 if index % 2 else 6
        contents[f"{index}.png"] = encode_image(pixels.clip(0, 255).astype(np.uint8))
        lines.append(f"{index}.png,$spot$,{center_x - 8},{center_y - 8},16,16")
    write_directory(directory / "images", contents)
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory / "images", directory / "labels.csv"


@pytest.fixture(scope="module")
def study(tmp_path_factory, client):
    directory = tmp_path_factory.mktemp("study")
    images, labels = write_scenes(directory, 40)
    (images / "3.png").write_bytes((images / "3.png").read_bytes()[:2000])
    arguments = [images, "--labels", labels, "-o", directory / "out", "--json"]
    arguments += ["--scheduler", client.scheduler.address]
    return directory, CliRunner().invoke(program, ["context-study", *map(str, arguments)])


def test_best_scale_contains_the_discriminative_ring(study):
    result = json.loads(study[1].stdout)
    assert 2 <= result["best_scale"] <= 3.2
    for name in "best_single_scale", "three_scales", "fhog":
        assert result["eer"][name] < 0.05
    assert len(result["errors"]["flexible"]) == 5  # too few samples here to learn 40 units a pool
    for classifiers in result["errors"]["by_scale"].values():
        for errors in map(np.array, classifiers.values()):
            assert errors.shape == (16, 5)
            assert errors[:3].mean() > 0.25 and errors[9].mean() < 0.05


def test_a_damaged_image_is_reported_and_left_out(study):
    result = json.loads(study[1].stdout)
    assert (study[1].exit_code, list(result["failures"])) == (1, ["3.png"])
    assert result["left_out"] >= 1 and result["objects"] + result["left_out"] == 40


def test_output_has_the_record_feature_and_figures(study):
    output = study[0] / "out"
    assert (
        json.loads((output / RECORD_NAME).read_text()).items()
        >= json.loads(study[1].stdout).items()
    )
    assert load_flexible(output / FEATURE_NAME).c_units == 2048
    assert all(np.array(Image.open(output / name)).std() > 10 for name in FIGURE_NAMES)


def test_other_results_are_not_overwritten(study, tmp_path):
    directory = study[0]
    arguments = {"source": directory / "images", "labels": directory / "labels.csv"}
    with pytest.raises(InputError, match=r"another study \(.*seed"):
        fastpyr.context_study(**arguments, output=directory / "out", seed=1)
    shutil.copy(directory / "out" / FIGURE_NAMES[0], tmp_path)
    with pytest.raises(InputError, match="already holds figure-3"):
        fastpyr.context_study(**arguments, output=tmp_path)
    with pytest.raises(InputError, match="is a file"):
        fastpyr.context_study(**arguments, output=tmp_path / FIGURE_NAMES[0])


def test_invalid_input_is_rejected(tmp_path):
    images, labels = write_scenes(tmp_path, 10)
    with pytest.raises(InputError, match="too few objects for a split"):
        fastpyr.context_study(images, tmp_path / "out", labels=labels)
    with pytest.raises(InputError, match="no label 'car'"):
        fastpyr.context_study(images, tmp_path / "out", labels=labels, label="car")
    with pytest.raises(InputError, match="max_objects"):
        fastpyr.context_study(images, tmp_path / "out", labels=labels, max_objects=10**6)
    with pytest.raises(InputError, match="sequence_pattern must be a regular expression"):
        fastpyr.context_study(images, tmp_path / "out", labels=labels, sequence_pattern="(")
    with pytest.raises(InputError, match=r"sequence_pattern must give .* counts \[10\]"):
        fastpyr.context_study(images, tmp_path / "out", labels=labels, sequence_pattern="png")
    labels.write_text(labels.read_text().replace(",16,16", ",0,16"))
    with pytest.raises(InputError, match=r"empty|width|no labelled object"):
        fastpyr.context_study(images, tmp_path / "out", labels=labels)


@pytest.mark.parametrize(
    ("fhog", "conclusion"), [(0.05, "still (C: FHoG)."), (0.1, "no clear gain.")]
)
def test_advice_reports_a_significant_gain(fhog, conclusion):
    jitter = np.array([-0.02, 0.02, 0, 0.02, -0.02])
    curve = 0.1 + 0.015 * abs(np.arange(16) - 6)[:, None] + jitter
    by_scale = {"hog": {"gentleboost": curve + 0.01}, "hmax": {"gentleboost": curve}}
    fused = {"hog": [0.0] * 5, "hmax": [0.2] * 5}
    errors = EqualErrorRates(by_scale, fused, [fhog] * 5, [0.3] * 5, [0.4] * 5)
    result = ContextStudy("car", "out", 100, 0, 0, 50, {}, errors)
    assert result.advice.startswith("Use a square of 2 times") and result.advice.endswith(
        conclusion
    )
    assert "from 1.59 to 2.52" in str(result)
    assert result.eer["three_scales"] == pytest.approx(0.2)
