import functools
import os
import threading

import numpy as np
import pytest
from click.testing import CliRunner

import fastpyr
from fastpyr.cli.main import program
from fastpyr.errors import InputError
from tests.helpers.markers import draw_markers, find_markers
from tests.helpers.sources import encode_image, read_result_table, write_directory


@pytest.fixture
def photos(tmp_path):
    contents = {f"{index}.png": encode_image(draw_markers(100 + index, 200)) for index in range(8)}
    return write_directory(tmp_path / "photos", contents)


def make_detector(function, version="1"):
    return fastpyr.detector(label="thing", version=version)(function)


def test_boxes_are_sorted_and_filtered_but_not_suppressed():
    model = make_detector(lambda rgb: ([[0, 0, 9, 10], [0, 0, 9, 11], [0, 0, 9, 50]], [1, 3, 2]))
    rgb = draw_markers()
    assert list(model.detect(rgb).boxes[:, 3]) == [11, 50, 10]
    assert list(model.configured(threshold=1, max_height=20).detect(rgb).scores) == [3]


def test_model_loads_once_in_each_worker_and_no_file_has_its_code(photos, tmp_path, client):
    log_path = tmp_path / "loads.txt"

    @functools.cache
    def load_weights():
        with log_path.open("a") as log:
            print(os.getpid(), file=log)
        return threading.Lock()  # like an ONNX session, it cannot be pickled

    @fastpyr.detector(label="thing", version="1")
    def find_things(rgb):
        with load_weights():
            return [[1, 2, 3, 4]], [len("a constant of the code")]

    load_weights()
    summary = fastpyr.detect(
        photos, tmp_path / "out", model=find_things, client=client, shard_size=1
    )
    assert (summary.details["detections"], summary.failed) == (8, 0)
    process_ids = log_path.read_text().split()
    assert len(process_ids) == len(set(process_ids)) > 1
    for path in (tmp_path / "out").rglob("*.*"):
        assert b"a constant" not in path.read_bytes()


def test_unpicklable_model_is_reported(photos, tmp_path, client):
    lock = threading.Lock()
    model = make_detector(lambda rgb: lock)
    with pytest.raises(InputError, match=r"functools\.cache"):
        fastpyr.detect(photos, tmp_path / "out", model=model, client=client)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (None, "must return (boxes, scores)"),
        (([[1, 2, 3]], [1]), "got (1, 3) and (1,)"),
        (([[1, 2, 3, 4]], [1, 2]), "got (1, 4) and (2,)"),
        (([[1, 2, 3, 4], [1]], [1, 2]), "not an array"),
        (([[1, 2, 3, 4]], ["high"]), "real numbers"),
        (([[1, 2, 3, 4]], [np.nan]), "not finite"),
        (([[1, 2, -3, 4]], [1]), "negative width"),
        (InputError("bad"), "raised InputError"),
        (SystemExit(3), "raised SystemExit"),
    ],
)
def test_malformed_output_fails_one_image(photos, tmp_path, output, message):
    def find_things(rgb):
        if not (rgb == 103).any():
            return [], []
        if isinstance(output, BaseException):
            raise output
        return output

    summary = fastpyr.detect(photos, tmp_path / "out", model=make_detector(find_things))
    assert list(summary.failures) == ["3.png"]
    assert "'find_things'" in summary.failures["3.png"]
    assert message in summary.failures["3.png"]


def test_resume_requires_the_same_version(photos, tmp_path):
    def detect(version):
        model = make_detector(lambda rgb: ([], []), version)
        return fastpyr.detect(photos, tmp_path / "out", model=model)

    assert (detect("1").processed, detect("1").processed) == (8, 0)
    with pytest.raises(InputError, match="other settings"):
        detect("2")


def test_store_gives_the_original_pixels(photos, tmp_path):
    store = fastpyr.cache(photos, tmp_path / "store", model="pedestrian-fast")
    assert fastpyr.detect(store, tmp_path / "out", model=find_markers).details["detections"] == 16


def test_command_line_finds_an_imported_function(photos, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import fastpyr\n@fastpyr.detector(label='box', version='1')\n"
        "def find_boxes(rgb): return [[1, 2, 3, 4]], [0.5]"
    )
    arguments = ["--import", tmp_path / "mine.py", "detect", photos, "-o", tmp_path / "out"]
    run = CliRunner().invoke(program, [*map(str, arguments), "--model", "find_boxes"])
    assert run.exit_code == 0, run.output
    assert list(read_result_table(tmp_path / "out")["label"]) == ["box"] * 8


def test_operations_that_need_a_trained_model_are_refused(photos, tmp_path):
    for operation in (
        lambda: find_markers.save(tmp_path / "model.npz"),
        lambda: find_markers.configured(calibration=0.1),
        lambda: find_markers.configured(exact=True),
        lambda: fastpyr.cache(photos, tmp_path / "store", model=find_markers),
        lambda: fastpyr.mine(photos, tmp_path / "mined", model=find_markers, top=1),
    ):
        with pytest.raises(InputError, match=r"function|reads only pixels"):
            operation()
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]
