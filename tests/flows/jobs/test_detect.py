import os
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest

import fastpyr
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.errors import InputError
from fastpyr.storage.results.detections import Results
from fastpyr.storage.results.tables import build_detections_table
from tests.helpers.sources import (
    draw_people,
    encode_image,
    make_noise_image,
    read_result_table,
    write_directory,
    write_tar,
    write_zip,
)


@pytest.fixture(scope="module")
def model():
    return fastpyr.load_model("pedestrian-fast", calibration=0.02).configured(threshold="none")


@pytest.fixture(scope="module")
def photos():
    return draw_people(12)


@pytest.fixture
def directory(photos, tmp_path):
    return write_directory(tmp_path / "photos", photos)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


def detect_directly(model, contents):
    tables = [
        model.detect(fastpyr.read_image(data)).to_pandas().assign(image=name)
        for name, data in sorted(contents.items())
    ]
    columns = ["image", "label", "score", "x", "y", "width", "height", "probability"]
    return pd.concat([rows for rows in tables if len(rows)], ignore_index=True)[columns]


def assert_result_equals(output, model, contents):
    pd.testing.assert_frame_equal(
        read_result_table(output), detect_directly(model, contents), check_exact=True
    )
    assert list(read_result_table(output, "images").image) == sorted(contents)


@pytest.mark.parametrize("source_type", ["folder", "tar", "zip", "manifest"])
def test_result_equals_direct_detection(source_type, model, photos, directory, output, client):
    (directory / "list.txt").write_text("\n".join(photos))
    source = {
        "folder": directory,
        "tar": write_tar(output.with_name("a.tar"), photos),
        "zip": write_zip(output.with_name("a.zip"), photos),
        "manifest": directory / "list.txt",
    }[source_type]
    summary = fastpyr.detect(source, output, model=model, client=client, shard_size=5)
    assert_result_equals(output, model, photos)
    assert (summary.images, summary.failed, summary.shards) == (12, 0, 3)
    assert summary.details == {"detections": len(read_result_table(output))}
    assert Results(summary).aspects == {model.label: model.aspect}


def test_corrupt_images_fail_and_tiny_images_have_no_detections(model, photos, directory, output):
    truncated = next(iter(photos.values()))[:2000]
    write_directory(
        directory,
        {"cut.jpg": truncated, "empty.png": b"", "dot.png": encode_image(make_noise_image(1, 1))},
    )
    summary = fastpyr.detect(directory, output, model=model)
    images = read_result_table(output, "images").set_index("image")
    assert summary.failed == 2
    assert dict(images.error.dropna()) == summary.failures
    assert "truncated" in summary.failures["cut.jpg"]
    assert list(images.loc["dot.png"][:3]) == [1, 1, "ok"]
    pd.testing.assert_frame_equal(read_result_table(output), detect_directly(model, photos))


def test_rerun_processes_only_changed_images(model, photos, directory, output):
    first, second, third, *_, last = photos
    write_directory(directory, {first: b"not yet copied"})
    assert fastpyr.detect(directory, output, model=model, shard_size=4).failed == 1
    changes = {first: photos[first], second: photos[last], "new.jpg": photos[second]}
    write_directory(directory, changes)
    (directory / third).unlink()
    summary = fastpyr.detect(directory, output, model=model, prune=True)
    assert (summary.processed, summary.images, summary.failed) == (3, 12, 0)
    assert_result_equals(
        output, model, {name: data for name, data in (photos | changes).items() if name != third}
    )
    written = {path: path.stat().st_mtime_ns for path in output.rglob("*.parquet")}
    assert fastpyr.detect(directory, output, model=model).processed == 0
    assert written == {path: path.stat().st_mtime_ns for path in output.rglob("*.parquet")}


def test_rerun_retries_only_failed_archive_members(model, photos, output, tmp_path):
    shards = tmp_path / "shards"
    shards.mkdir()
    write_tar(shards / "a.tar", photos | {"bad.jpg": b"x"})
    fastpyr.detect(shards, output, model=model, shard_size=5)
    write_tar(shards / "b.tar", photos)
    summary = fastpyr.detect(shards, output, model=model)
    assert (summary.processed, summary.images, summary.failed) == (13, 25, 1)
    write_tar(shards / "a.tar", photos)
    assert fastpyr.detect(shards, output, model=model).processed == 12
    assert_result_equals(
        output, model, {f"{s}.tar/{n}": d for s in "ab" for n, d in photos.items()}
    )


def test_changed_settings_are_refused_by_name(model, directory, photos, output):
    fastpyr.detect(directory, output, model=model)
    with pytest.raises(InputError, match="threshold is None, not 5"):
        fastpyr.detect(directory, output, model=model, threshold=5)
    with pytest.raises(InputError, match=r"model\.person is"):
        fastpyr.detect(directory, output, model=model.apply_calibration(0.01))
    assert_result_equals(output, model, photos)


@pytest.mark.parametrize("is_expanded", [False, True])
def test_archive_range_grows_and_is_pruned(is_expanded, model, photos, output, tmp_path):
    for index, name in enumerate(list(photos)[:4]):
        write_tar(tmp_path / f"{index}.tar", {name: photos[name]})

    def detect(first, last, **options):
        paths = [tmp_path / f"{index}.tar" for index in range(first, last + 1)]
        source = paths if is_expanded else tmp_path / f"{{{first}..{last}}}.tar"
        return fastpyr.detect(source, output, model=model, **options)

    assert detect(0, 1).processed == 2
    with pytest.raises(InputError, match="every is 1, not 2"):
        detect(0, 1, every=2)
    assert detect(0, 3).processed == 2
    (tmp_path / "0.tar").unlink()
    assert detect(1, 3).missing == 1
    assert detect(1, 3, prune=True).images == 3


def test_overwrite_deletes_only_recorded_files(model, photos, directory, output):
    fastpyr.detect(directory, output, model=model, shard_size=3)
    write_directory(output, {"notes.txt": b"mine", "detections/.notes": b"mine"})
    fastpyr.detect(directory, output, model=model, threshold=30, overwrite=True)
    assert_result_equals(output, model.configured(threshold=30), photos)
    assert (output / "notes.txt").exists()
    assert (output / "detections/.notes").exists()


def test_nonempty_output_directory_is_refused(model, photos, tmp_path):
    write_directory(tmp_path / "images", photos)
    with pytest.raises(InputError, match="already holds images"):
        fastpyr.detect(tmp_path / "images", tmp_path, model=model, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["images"]


@pytest.mark.parametrize("subdirectory", ["detections", "images", "_job/commits"])
@pytest.mark.parametrize(
    "corrupt", [os.unlink, lambda path: os.truncate(path, 20)], ids=["deleted", "truncated"]
)
def test_missing_or_truncated_file_is_reported_and_repaired(
    subdirectory, corrupt, model, photos, directory, output
):
    fastpyr.detect(directory, output, model=model, shard_size=4)
    corrupt(min((output / subdirectory).iterdir()))
    with pytest.raises(InputError, match=r"has lost|damaged"):
        Results(output)
    assert fastpyr.detect(directory, output, model=model).processed == 4
    assert_result_equals(output, model, photos)
    assert len(Results(output).read_images()) == 12


def test_flipped_bit_is_reported_and_repaired(model, directory, output):
    fastpyr.detect(directory, output, model=model, shard_size=12)
    [part] = (output / "detections").iterdir()
    content = bytearray(part.read_bytes())
    content[60] ^= 1
    part.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        Results(output).read_detections()
    assert fastpyr.detect(directory, output, model=model).processed == 12


def test_source_without_images_is_refused(model, output, tmp_path):
    write_directory(tmp_path / "labels", {"a.txt": b"", ".DS_Store": b""})
    write_tar(tmp_path / "labels.tar", {"a.txt": b""})
    write_directory(tmp_path, {"labels.json": b"{}", "in/a.png": encode_image(make_noise_image())})
    with pytest.raises(InputError, match=r"no images in .*labels"):
        fastpyr.detect([tmp_path / "in", tmp_path / "labels"], output, model=model)
    for name in "labels", "*.jpg", "labels.tar", "labels.json":
        with pytest.raises(InputError, match="no images in"):
            fastpyr.detect(tmp_path / name, output, model=model)
    with pytest.raises(InputError, match="does not exist"):
        fastpyr.detect(tmp_path / "absent", output, model=model)


def test_models_with_one_spec_share_a_pyramid(model, photos, directory, output, monkeypatch):
    models = [model.configured(min_height=200), replace(model, label="b"), model.to_exact()]
    built = []
    build = Pyramid.from_image
    with monkeypatch.context() as patch:
        patch.setattr(
            Pyramid, "from_image", lambda *arguments: built.append(1) or build(*arguments)
        )
        fastpyr.detect(directory, output, model=models)
    assert len(built) == 2 * len(photos)
    detections = read_result_table(output)
    for label, detector in zip(["person (model 1)", "b", "person (model 3)"], models, strict=True):
        expected = detect_directly(replace(detector, label=label), photos)
        pd.testing.assert_frame_equal(
            detections[detections.label == label].reset_index(drop=True), expected
        )


def test_part_boxes_have_their_own_column():
    boxes = np.ones((2, 4))
    parts = np.arange(24.0).reshape(2, 3, 4)
    rigid = Detections("a", boxes, np.ones(2, np.float32), np.zeros((2, 3), np.int32))
    detections = [("x", rigid), ("y", replace(rigid, parts=parts))]
    rows = build_detections_table(detections, True)["parts"].to_pylist()
    assert [len(row) for row in rows] == [0, 0, 3, 3]
    assert rows[3][2] == {"x": 20, "y": 21, "width": 22, "height": 23}


def test_dry_run_estimates_and_writes_nothing(model, photos, output, tmp_path):
    for index in range(6):
        write_tar(tmp_path / f"{index}.tar", photos)
    estimate = fastpyr.detect(tmp_path / "*.tar", output, model=model, dry_run=True, workers=3)
    assert (estimate.images, estimate.details["cores"]) == (72, 3)
    assert estimate.seconds == pytest.approx(estimate.worker_seconds / 3)
    assert 1e3 < estimate.details["disk_bytes"] < 1e5 < estimate.details["worker_bytes"]
    assert not output.exists()


def test_empty_output_path_is_refused(model, directory, monkeypatch):
    monkeypatch.chdir(directory)
    for job in fastpyr.detect, fastpyr.cache, partial(fastpyr.mine, top=1):
        with pytest.raises(InputError, match="empty path"):
            job(".", "", model=model)


def test_non_utf8_names_work_in_every_job(model, photos, tmp_path):
    root = tmp_path / os.fsdecode(b"caf\xe9")
    source = write_directory(root / "in", {os.fsdecode(b"\xe9.jpg"): photos["scene000.jpg"]})
    store = fastpyr.cache(source, root / "store", model=model)
    mined_set = fastpyr.mine(source, root / "mined", top=1, model=model)
    result = fastpyr.detect(store, root / "out", model=model)
    assert (store.failed, mined_set.failed, result.failed) == (0, 0, 0)
    assert Results(result).read_images()["image"].to_pylist() == ["\\xe9.jpg"]
    assert "caf\\xe9" in str(result)
