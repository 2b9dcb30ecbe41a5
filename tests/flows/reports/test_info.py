"""`info` reports every missing or corrupt file of an output as an InputError."""

import json
import shutil

import pytest

import fastpyr
from fastpyr.errors import InputError
from fastpyr.storage.io.outputs import delete_files
from fastpyr.storage.results.job_files import check_kind_change, list_job_files
from tests.helpers.corruption import flip_byte, flip_middle_byte
from tests.helpers.sources import draw_people, write_directory

JOBS = {
    "result": (fastpyr.detect, {"threshold": "none"}),
    "pyramid store": (fastpyr.cache, {"min_height": 200}),
    "mined set": (fastpyr.mine, {"top": 3}),
}


@pytest.fixture(scope="module", params=JOBS)
def original_output(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("job")
    photos = write_directory(directory / "photos", draw_people(2))
    job, options = JOBS[request.param]
    job(photos, directory / "out", model="pedestrian-fast", **options)
    assert fastpyr.info(directory / "out")["type"] == request.param
    return directory / "out"


@pytest.fixture
def output(original_output, tmp_path):
    return shutil.copytree(original_output, tmp_path / "out")


def list_files(directory):
    paths = filter(lambda path: path.is_file(), directory.rglob("*"))
    return sorted(str(path.relative_to(directory)) for path in paths)


CORRUPTIONS = {
    "delete": lambda path: path.unlink(),
    "truncate": lambda path: path.write_bytes(path.read_bytes()[:9]),
    "replace": lambda path: path.write_text("[]"),
    # The first JSON key, Parquet page or chunk.
    "flip": lambda path: flip_byte(path, 3 if path.suffix == ".json" else 12),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_info_rejects_each_corrupt_file(output, corruption):
    for name in list_files(output):
        is_optional = corruption == "delete" and name == "_job/finished.json"
        if name.startswith("_job/runs/") or is_optional:
            continue
        content = (output / name).read_bytes()
        CORRUPTIONS[corruption](output / name)
        with pytest.raises((InputError, FileNotFoundError)):
            fastpyr.info(output)
            pytest.fail(f"{name} passed as intact")
        (output / name).write_bytes(content)
    assert fastpyr.info(output)["finished"]


def test_info_rejects_corrupt_parquet_footer(output):
    for path in output.glob("*/part-*.parquet"):
        flip_middle_byte(path)
        flip_byte(path, -20)
    for path in output.glob("*/level_*/channels/c.*"):
        flip_byte(path, -20)
    with pytest.raises(InputError, match="damaged"):
        fastpyr.info(output)


@pytest.mark.parametrize("corrupt_record", [None, "job.json", "shards/*", "commits/*"])
def test_list_job_files_excludes_user_files(output, corrupt_record):
    job_files = [name for name in list_files(output) if not name.startswith("_job/")]
    user_files = [
        *("detections/part-mine.parquet", "images/part-0009-0000000.parquet", "image/a.jpg"),
        *("320x240/photo.jpg", "320x240/mine/zarr.json", "1920x1080/zarr.json", "low/notes.txt"),
    ]
    write_directory(output, dict.fromkeys(user_files, b"user data"))
    for path in output.glob(f"_job/{corrupt_record}"):
        path.write_text("{")
    assert list_job_files(str(output)) == job_files
    delete_files(str(output), job_files)
    remaining_files = [name for name in list_files(output) if not name.startswith("_job/")]
    assert remaining_files == sorted(user_files)


def test_kind_change_is_rejected_among_user_files(output):
    kind = json.loads((output / "_job/job.json").read_text())["kind"]
    other_kind = "detect" if kind == "cache" else "cache"
    check_kind_change(str(output), other_kind)
    (output / "photo.jpg").touch()
    check_kind_change(str(output), kind)
    with pytest.raises(InputError, match=r"already holds photo\.jpg"):
        check_kind_change(str(output), other_kind)


def test_info_describes_labels(tmp_path):
    (tmp_path / "labels.csv").write_text("image,label,x,y,width,height\na.jpg,car,1,2,30,40\n")
    description = fastpyr.info(tmp_path / "labels.csv")
    assert (description["type"], description["boxes"]) == ("labels", 1)
    assert "car" in str(description)
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="is no store, result"):
        fastpyr.info(tmp_path / "empty")
