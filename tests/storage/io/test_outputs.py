"""Which outputs a command may write, replace and delete."""

import os
from pathlib import Path

import pytest

from fastpyr.errors import InputError
from fastpyr.storage.io import files, outputs
from fastpyr.storage.io.formats import CorruptDataError, check_format_version
from tests.helpers.servers import use_s3_bucket

MARKER = "_job/job.json"


@pytest.fixture(scope="module")
def bucket_url(tmp_path_factory):
    with use_s3_bucket(tmp_path_factory.mktemp("s3")):
        yield "s3://bucket"


@pytest.fixture(params=["local", "s3"])
def url(request, tmp_path):
    if request.param == "s3":
        return f"{request.getfixturevalue('bucket_url')}/{tmp_path.name}/out"
    return f"{tmp_path}/out"


@pytest.mark.parametrize("location", ["", " ", "file://", "http://127.0.0.1/out"])
def test_unwritable_location_is_rejected(location):
    with pytest.raises(InputError, match="output must not be"):
        outputs.resolve_output(location)


def test_directory_with_user_files_needs_marker(url):
    assert outputs.check_output_directory(url, MARKER) == url
    files.write_bytes(f"{url}/_job/runs/0001.json", b"{}")
    assert outputs.check_output_directory(url, MARKER) == url
    files.write_bytes(f"{url}/.notes/a.txt", b"text")
    with pytest.raises(InputError, match=r"already holds \.notes"):
        outputs.check_output_directory(url, MARKER)
    files.write_bytes(f"{url}/{MARKER}", b"{}")
    assert outputs.check_output_directory(url, MARKER) == url


def test_file_and_directory_are_not_interchangeable(url):
    files.write_bytes(f"{url}/a", b"text")
    with pytest.raises(InputError, match="is a file"):
        outputs.check_output_directory(f"{url}/a", MARKER)
    with pytest.raises(InputError, match="is a directory"):
        outputs.check_output_file(url, overwrite=True)


def test_user_file_named_like_marker_is_rejected(url):
    assert outputs.read_output_record(url, "report.json", "study", 1) == (url, None)
    files.write_json(f"{url}/report.json", {"format": "other", "version": 1})
    with pytest.raises(InputError, match="did not write"):
        outputs.read_output_record(url, "report.json", "study", 1)


def test_existing_file_is_replaced_only_by_write(url):
    files.write_bytes(url, b"old")
    with pytest.raises(InputError, match="--overwrite"):
        outputs.check_output_file(url)
    with pytest.raises(InputError, match="is an input"):
        outputs.check_output_file(url, overwrite=True, inputs=[None, url])
    with outputs.claim_output_file(url, overwrite=True) as output:
        assert files.read_bytes(url) == b"old"
        output.write(b"new")
    assert files.read_bytes(url) == b"new"
    assert list(files.list_directory(url.removesuffix("/out"))) == ["out"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_concurrent_claims_do_not_both_succeed(url, overwrite):
    def write_file(data):
        with outputs.claim_output_file(url, overwrite=overwrite) as output:
            output.write(data)

    if overwrite:
        files.write_bytes(url, b"old")
    with pytest.raises(InputError, match="another process"):  # noqa: SIM117
        with outputs.claim_output_file(url, overwrite=overwrite) as first_output:
            write_file(b"second")
            first_output.write(b"first")


def test_symbolic_link_to_input_is_rejected(tmp_path):
    (tmp_path / "labels.json").touch()
    (tmp_path / "link.json").symlink_to("labels.json")
    with pytest.raises(InputError, match="is an input"):
        outputs.check_output_file(
            tmp_path / "labels.json", overwrite=True, inputs=[tmp_path / "link.json"]
        )


def test_failed_staging_keeps_previous_file(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("old")
    with pytest.raises(KeyError), outputs.stage_output(path, overwrite=True) as staged_path:
        staged_path.write_text("new")
        raise KeyError
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_staged_directory_fills_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with outputs.stage_output(".", is_directory=True) as staged_path:
        staged_path.mkdir()
        (staged_path / "a.txt").touch()
    assert list(Path().iterdir()) == [Path("a.txt")]


@pytest.mark.parametrize("name", ["../a", "b/../../a", "", None])
def test_delete_files_rejects_paths_outside_directory(tmp_path, name):
    (tmp_path / "a").touch()
    with pytest.raises(InputError, match="damaged"):
        outputs.delete_files(f"{tmp_path}/out", [f"{tmp_path}/a" if name is None else name])
    assert (tmp_path / "a").exists()


def test_delete_temporary_files_keeps_similar_names(tmp_path):
    user_name = f"{files.TEMPORARY_PREFIX}notes"
    for name in user_name, files.TEMPORARY_PREFIX + "0" * 32:
        (tmp_path / name).touch()
    outputs.delete_temporary_files(str(tmp_path))
    assert os.listdir(tmp_path) == [user_name]  # noqa: PTH208


def test_format_version_check_distinguishes_newer_from_corrupt():
    check_format_version({"format": "a", "version": 1}, "file", 2, "a")
    with pytest.raises(InputError, match="newer fastpyr") as raised:
        check_format_version({"version": 3}, "file", 2)
    assert not isinstance(raised.value, CorruptDataError)
    for record in [], {}, {"version": "1"}, {"version": True}, {"version": 0}:
        with pytest.raises(CorruptDataError):
            check_format_version(record, "file", 2)


def test_symbolic_link_to_directory_is_a_directory(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    assert outputs.check_output_directory(tmp_path / "link", MARKER) == f"{tmp_path}/link"
    (tmp_path / "real" / "a.jpg").touch()
    with pytest.raises(InputError, match="already holds"):
        outputs.check_output_directory(tmp_path / "link", MARKER)
