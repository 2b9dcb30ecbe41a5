import json
import shutil

import av
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import fastpyr
from fastpyr.cli.main import program
from fastpyr.errors import InputError
from fastpyr.storage.results.extracts import StemAllocator, get_image_suffix
from tests.helpers.markers import draw_markers, find_markers
from tests.helpers.servers import serve_http
from tests.helpers.sources import draw_people, encode_image, write_directory, write_tar
from tests.helpers.videos import encode_video

CONTENTS = {
    "a.png": encode_image(draw_markers(100, 200)),
    "day/b.png": encode_image(draw_markers(250)),
    "day/c.bmp": encode_image(draw_markers(150), "BMP"),
    "empty.png": encode_image(draw_markers()),
}
TICKS = [0, 1, 2, 10, 11, 25, 26, 27, 50, 52]


@pytest.fixture
def result(tmp_path):
    return detect_markers(write_directory(tmp_path / "photos", CONTENTS))


@pytest.fixture
def video_result(tmp_path):
    frames = [draw_markers(*[100 + 10 * index][: index % 2])[:95, :127] for index in range(10)]
    (tmp_path / "clip.mov").write_bytes(encode_video(frames, "mov", "png", ticks=TICKS))
    return detect_markers(tmp_path / "clip.mov")


def detect_markers(source):
    return fastpyr.detect(source, source.parent / "result", model=find_markers)


def read_index(output):
    return pd.read_parquet(output / "index").sort_values(["file", "frame"], ignore_index=True)


def list_files(output):
    paths = (path.relative_to(output) for path in output.rglob("*") if path.is_file())
    return sorted(str(path) for path in paths if path.parts[0] not in ("_job", "_packets", "index"))


def test_crops_have_the_pixels_of_their_boxes(result, tmp_path, client):
    output = tmp_path / "out"
    summary = fastpyr.extract(result, output, crops=True, client=client, shard_size=1)
    index = read_index(output)
    expected_files = ["crops/a_0.jpg", "crops/a_1.jpg", "crops/day/b_0.jpg", "crops/day/c_0.jpg"]
    assert list(index["file"]) == list_files(output) == expected_files
    assert list(index["score"]) == [200, 100, 250, 150]
    for row in index.itertuples():
        crop = fastpyr.read_image(output / row.file)
        assert crop.shape == (row.height, row.width, 3)
        assert np.allclose(crop, row.score, atol=2)
    assert (summary.images, summary.details["files"]) == (3, 4)
    assert fastpyr.info(output)["type"] == "extraction"


@pytest.mark.parametrize("in_archive", [False, True])
def test_top_images_are_copied_exactly(tmp_path, in_archive):
    source = (write_tar if in_archive else write_directory)(tmp_path / "all.tar", CONTENTS)
    arguments = [detect_markers(source).output, "-o", str(tmp_path / "out"), "--images", "--json"]
    run = CliRunner().invoke(program, ["extract", *arguments, "--top", "2"])
    assert json.loads(run.stdout)["files"] == 2
    assert list(read_index(tmp_path / "out")["detections"]) == [2, 1]
    assert list_files(tmp_path / "out") == ["images/a.png", "images/day/b.png"]
    for name in "a.png", "day/b.png":
        assert (tmp_path / "out/images" / name).read_bytes() == CONTENTS[name]


def test_drawing_outlines_only_the_selected_boxes(result, tmp_path):
    fastpyr.extract(result, tmp_path / "out", draw=True, threshold=150, label="marker")
    assert list_files(tmp_path / "out") == ["drawn/a.jpg", "drawn/day/b.jpg"]
    saturation = np.ptp(fastpyr.read_image(tmp_path / "out/drawn/a.jpg"), axis=2)
    assert saturation[69, 50:60].min() > 100  # the bottom edge of the box with score 200
    assert saturation[69, 10:30].max() < 20


def test_video_gives_frames(video_result, tmp_path):
    fastpyr.extract(video_result, tmp_path / "out", images=True, top=2)
    index = read_index(tmp_path / "out")
    assert list(index["file"]) == ["images/000008.jpg", "images/000010.jpg"]
    assert list(index["time"]) == [TICKS[7] / 25, TICKS[9] / 25]
    assert np.allclose(fastpyr.read_image(tmp_path / "out/images/000010.jpg")[50, 20], 190, atol=2)


def test_drawn_video_has_every_frame_at_its_time(video_result, tmp_path):
    output = tmp_path / "out"
    fastpyr.extract(video_result, output, draw=True, shard_size=3)
    assert list_files(output) == ["videos/clip.mp4"]
    with av.open(output / "videos/clip.mp4") as container:
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx(np.divide(TICKS, 25))
    has_box = [np.ptp(frame.to_ndarray(format="rgb24"), axis=2).max() > 100 for frame in frames]
    assert has_box == [False, True] * 5

    content = (output / "videos/clip.mp4").read_bytes()
    (output / "videos/clip.mp4").unlink()
    assert fastpyr.extract(video_result, output, draw=True).processed == 0
    assert (output / "videos/clip.mp4").read_bytes() == content


def test_rerun_follows_the_result_and_deletes_only_its_own_files(result, tmp_path):
    output = tmp_path / "out"
    fastpyr.extract(result, output, crops=True)
    (output / "crops/notes.txt").write_text("mine")
    assert fastpyr.extract(result, output, crops=True).processed == 0

    (tmp_path / "photos/a.png").write_bytes(encode_image(draw_markers(120)))
    (tmp_path / "photos/day/c.bmp").write_bytes(CONTENTS["empty.png"])
    detect_markers(tmp_path / "photos")
    summary = fastpyr.extract(result, output, crops=True)
    assert (summary.processed, summary.missing) == (1, 1)
    assert list(read_index(output)["score"]) == [120, 250, 150]
    assert np.allclose(fastpyr.read_image(output / "crops/a_0.jpg"), 120, atol=2)

    fastpyr.extract(result, output, crops=True, prune=True)
    assert list_files(output) == ["crops/a_0.jpg", "crops/day/b_0.jpg", "crops/notes.txt"]
    with pytest.raises(InputError, match="other settings"):
        fastpyr.extract(result, output, images=True)
    fastpyr.extract(result, output, images=True, overwrite=True)
    assert list_files(output) == ["crops/notes.txt", "images/a.png", "images/day/b.png"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_user_file_with_the_name_of_a_new_crop_is_refused(result, tmp_path, overwrite):
    output = tmp_path / "out"
    fastpyr.extract(result, output, crops=True)
    (tmp_path / "photos/new.png").write_bytes(CONTENTS["a.png"])
    detect_markers(tmp_path / "photos")
    (output / "crops/new_1.jpg").write_text("user data")
    expected = list_files(output)
    with pytest.raises(InputError, match=r"crops/new_1\.jpg, which this command did not write"):
        fastpyr.extract(result, output, crops=True, overwrite=overwrite)
    assert list_files(output) == expected
    assert (output / "crops/new_1.jpg").read_text() == "user data"


def test_user_files_with_the_names_of_pruned_or_failed_images_are_kept(result, tmp_path):
    output = tmp_path / "out"
    (tmp_path / "photos/a.png").write_bytes(CONTENTS["empty.png"])
    assert fastpyr.extract(result, output, images=True).failed == 1
    (tmp_path / "photos/day/c.bmp").unlink()
    fastpyr.detect(tmp_path / "photos", result.output, model=find_markers, prune=True)
    user_files = [output / "images/a.png", output / "images/day/c.bmp"]
    user_files[0].write_text("user data")
    fastpyr.extract(result, output, images=True, prune=True)
    assert list_files(output) == ["images/a.png", "images/day/b.png"]

    user_files[1].write_text("user data")
    (output / "images/day/b.png").unlink()
    assert fastpyr.extract(result, output, images=True).processed == 1
    fastpyr.extract(result, output, crops=True, overwrite=True)
    assert [path.read_text() for path in user_files] == ["user data"] * 2


def test_edited_file_is_replaced_only_with_overwrite(result, tmp_path):
    output = tmp_path / "out"
    fastpyr.extract(result, output, crops=True)
    path = output / "crops/a_0.jpg"
    expected = path.read_bytes()
    path.write_text("user data")
    with pytest.raises(InputError, match=r"a_0\.jpg was changed"):
        fastpyr.extract(result, output, crops=True)
    assert path.read_text() == "user data"
    fastpyr.extract(result, output, crops=True, overwrite=True)
    assert path.read_bytes() == expected


def test_rerun_repairs_lost_files_and_uncommitted_shards(result, tmp_path):
    output = tmp_path / "out"
    fastpyr.extract(result, output, crops=True, shard_size=1)
    expected = read_index(output)
    (output / "crops/a_1.jpg").write_bytes(b"")
    with pytest.raises(InputError, match="damaged"):
        fastpyr.info(output)
    max((output / "_job/commits").iterdir()).unlink()
    assert fastpyr.extract(result, output, crops=True).processed == 2
    pd.testing.assert_frame_equal(read_index(output), expected)
    assert [(output / path).stat().st_size for path in expected["file"]] == list(expected["bytes"])


def test_changed_image_fails_and_finished_files_outlive_their_sources(result, tmp_path):
    output = tmp_path / "out"
    (tmp_path / "photos/a.png").write_bytes(CONTENTS["empty.png"])
    assert "changed" in fastpyr.extract(result, output, images=True).failures["a.png"]
    shutil.rmtree(tmp_path / "photos")
    assert fastpyr.extract(result, output, images=True).failed == 1
    assert list_files(output) == ["images/day/b.png", "images/day/c.bmp"]


def test_names_stay_inside_the_output(tmp_path):
    names = ["../up.png", "/root.png", "a/../../b.png", "x.png", "X.png", "x.bmp", "x.jpg/y.png"]
    names += ["c:\\d.png", "n" * 300 + ".png", "d/" * 400 + "e.png"]
    source = write_tar(tmp_path / "all.tar", dict.fromkeys(names, CONTENTS["a.png"]))
    summary = fastpyr.extract(detect_markers(source), tmp_path / "deep/out", draw=True)
    assert (summary.images, summary.failed) == (len(names), 0)
    assert len(list_files(tmp_path / "deep/out/drawn")) == len(names)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["all.tar", "deep", "result"]


@given(st.lists(st.text("aA./\\ _\0é", max_size=6), unique=True))
def test_stems_are_distinct_relative_paths(names):
    allocator = StemAllocator()
    stems = [allocator.allocate_stem(name, get_image_suffix(name)) for name in names]
    assert len({stem.casefold() for stem in stems}) == len(names)
    assert not {"", ".", ".."} & {part for stem in stems for part in stem.split("/")}


@pytest.mark.parametrize("form", ["dask", "parquet", "paths"])
def test_filtered_table_is_extracted(result, tmp_path, form):
    boxes = fastpyr.open_result(result).detections
    boxes = boxes[boxes["score"] < 200]
    if form == "parquet":
        boxes.compute().to_parquet(tmp_path / "boxes.parquet")
        boxes = tmp_path / "boxes.parquet"
    elif form == "paths":
        boxes = boxes[["path", "score", "x", "y", "width", "height"]].compute()
    assert fastpyr.extract(boxes, tmp_path / "out", crops=True).failed == 0
    crops = [fastpyr.read_image(tmp_path / "out" / path) for path in list_files(tmp_path / "out")]
    assert [crop.mean() for crop in crops] == pytest.approx([100, 150], abs=2)


@pytest.mark.parametrize("from_table", [False, True])
def test_signed_urls_are_read_whole_and_never_written(tmp_path, from_table):
    def get_response(request):
        return CONTENTS["a.png"] if request.path == "/a.png?token=hunter2" else 403

    with serve_http(get_response) as base_url:
        url = f"{base_url}/a.png?token=hunter2"
        (tmp_path / "urls.txt").write_text(url)
        boxes = pd.DataFrame([{"path": url, "score": 1, "x": 0, "y": 0, "width": 9, "height": 9}])
        source = boxes if from_table else detect_markers(tmp_path / "urls.txt")
        fastpyr.extract(source, tmp_path / "out", images=True)
    (path,) = list_files(tmp_path / "out")
    assert (tmp_path / "out" / path).read_bytes() == CONTENTS["a.png"]
    for file in (tmp_path / "out").rglob("*.json"):
        assert b"hunter2" not in file.read_bytes()
    assert "hunter2" not in read_index(tmp_path / "out").to_csv()


def test_mined_set_gives_crops(tmp_path):
    source = write_directory(tmp_path / "photos", draw_people(3))
    mined = fastpyr.mine(source, tmp_path / "mined.zarr", top=2, model="pedestrian-fast")
    fastpyr.extract(mined, tmp_path / "out", crops=True)
    assert len(list_files(tmp_path / "out")) == len(read_index(tmp_path / "out")) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of crops, images and draw; got none"),
        ({"crops": True, "draw": True}, "got crops and draw"),
        ({"crops": True, "label": "cat"}, "label must be one of marker; got 'cat'"),
        ({"crops": True, "threshold": 300}, "nothing to extract"),
        ({"crops": True, "top": 0}, "top must be"),
    ],
)
def test_invalid_options_write_nothing(result, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        fastpyr.extract(result, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["result", "photos"])
def test_inputs_are_never_overwritten(result, tmp_path, name):
    with pytest.raises(InputError, match="inputs"):
        fastpyr.extract(result, tmp_path / name, crops=True, overwrite=True)
