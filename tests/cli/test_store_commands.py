import json

import pytest
from click.testing import CliRunner

from fastpyr.cli.main import program
from tests.helpers.sources import draw_people, write_directory

MODEL = "pedestrian-fast"


def run_command(*arguments, status=0):
    result = CliRunner().invoke(program, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result


def run_json_command(*arguments, status=0):
    return json.loads(run_command(*arguments, "--json", status=status).stdout)


@pytest.fixture
def photos(tmp_path):
    return write_directory(tmp_path / "photos", draw_people(3) | {"bad\x1b.jpg": b"no image"})


def test_cache_mine_detect_and_info(photos, tmp_path):
    store, mined, output = tmp_path / "s.zarr", tmp_path / "n.zarr", tmp_path / "out"
    model = "--model", MODEL
    assert (
        run_json_command("cache", photos, "-o", store, "--octaves-only", *model, status=1)["failed"]
        == 1
    )
    run_command("mine", store, "-o", mined, "--top", 2, "--calibration", 0.02, *model, status=1)
    summary = run_json_command(
        "detect",
        store,
        "-o",
        output,
        "--threshold",
        "none",
        "--calibration",
        0.02,
        *model,
        status=1,
    )

    store_info = run_json_command("info", store)
    assert (store_info["type"], store_info["octaves_only"]) == ("pyramid store", True)
    assert (store_info["images"], sum(store_info["buckets"].values())) == (4, 3)
    assert store_info["bytes"] == sum(path.stat().st_size for path in store.glob("*/*/cells/c.*"))
    assert store_info["sources"] == [str(photos)]
    expected = {"type": "mined set", "negatives": 2, "shape": [10, 32, 16], "label": "person"}
    assert expected.items() <= run_json_command("info", mined).items()
    assert run_json_command("info", output)["detections"] == summary["detections"] > 0
    assert run_json_command("info", MODEL)["spec"] == store_info["spec"]
    for path, kind in (store, "pyramid store"), (output, "result"), (MODEL, "model"):
        text = run_command("info", path).stdout
        assert text.startswith(f"type: {kind}\n")
        assert "\x1b" not in text


def test_info_refuses_unrecognized_paths(photos):
    assert "is no store, result" in run_command("info", photos, status=2).stderr
    assert "does not exist" in run_command("info", photos / "absent", status=2).stderr
    assert "not a detector" in run_command("info", min(photos.iterdir()), status=2).stderr


@pytest.mark.parametrize("command", [["cache"], ["mine", "--top", 3]])
def test_dry_run_writes_nothing(photos, tmp_path, command):
    (photos / "bad\x1b.jpg").unlink()
    estimate = run_json_command(
        *command, photos, "-o", tmp_path / "o", "--model", MODEL, "--dry-run"
    )
    assert estimate["images"] == 3
    assert not (tmp_path / "o").exists()


def test_prune_removes_missing_images(photos, tmp_path):
    arguments = "detect", photos, "-o", tmp_path / "out", "--model", MODEL
    run_command(*arguments, status=1)
    (photos / "bad\x1b.jpg").unlink()
    assert run_json_command(*arguments, status=1)["missing"] == 1
    assert run_json_command(*arguments, "--prune")["images"] == 3
