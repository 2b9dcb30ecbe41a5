"""Reruns after the inputs or the output's records have changed."""

import json
import os
import shutil

import pytest

from fastpyr.errors import InputError
from fastpyr.flows.engine import resume
from fastpyr.flows.engine.recorded_images import resolve_recorded_images
from fastpyr.storage.results.detections import Results
from tests.helpers.jobs import encode_value, read_values, run_pixel_job
from tests.helpers.sources import write_directory, write_tar

VALUES = {"a.bmp": 1, "b.bmp": 2, "sub/c.bmp": 3, "sub/d.bmp": 4}


def write_values(directory, values):
    return write_directory(directory, {name: encode_value(value) for name, value in values.items()})


@pytest.fixture
def directory(tmp_path):
    return write_values(tmp_path / "in", VALUES)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("source_type", ["directory", "manifest", "pattern", "two sources"])
def test_missing_inputs_keep_rows_until_pruned(directory, output, tmp_path, source_type):
    (directory / "list.txt").write_text("\n".join(VALUES))
    source = {
        "directory": directory,
        "manifest": directory / "list.txt",
        "pattern": directory / "**/*.bmp",
        "two sources": [directory / "*.bmp", directory / "sub/*"],
    }[source_type]
    run_pixel_job(source, output)
    expected = read_values(output)
    (directory / "sub").rename(tmp_path / "unmounted")
    summary = run_pixel_job(source, output)
    assert (summary.images, summary.missing, summary.failed) == (4, 2, 0)
    assert "--prune" in str(summary)
    assert read_values(output) == expected

    (tmp_path / "unmounted").rename(directory / "sub")
    summary = run_pixel_job(source, output)
    assert (summary.processed, summary.missing) == (0, 0)

    shutil.rmtree(directory / "sub")
    assert run_pixel_job(source, output, prune=True).missing == 0
    assert sorted(filter(None, read_values(output).values())) == [1, 2]


def test_prune_keeps_rows_below_an_unreadable_directory(directory, output, monkeypatch):
    run_pixel_job(directory, output)
    scan_directory = os.scandir

    def scan_except_subdirectory(path):
        if str(path).endswith("/sub/"):
            raise PermissionError(path)
        return scan_directory(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scan_except_subdirectory)
        assert run_pixel_job(directory, output, prune=True).missing == 2
    assert read_values(output) == VALUES | {"sub": None}
    assert run_pixel_job(directory, output).processed == 0
    assert read_values(output) == VALUES


def test_empty_source_is_an_error_even_with_prune(directory, output):
    run_pixel_job(directory, output)
    shutil.rmtree(directory)
    directory.mkdir()
    with pytest.raises(InputError, match="no images in"):
        run_pixel_job(directory, output, prune=True)
    assert read_values(output) == VALUES


def test_added_source_renames_no_image(directory, output, tmp_path):
    run_pixel_job(directory, output)
    other = write_values(tmp_path / "other/sub", {"c.bmp": 9})
    summary = run_pixel_job([other, directory], output)
    assert summary.processed == 1
    assert read_values(output) == VALUES | {"other/sub/c.bmp": 9}
    summary = run_pixel_job(other, output)
    assert (summary.processed, summary.missing) == (0, 4)


def test_overlapping_sources_count_each_file_once(directory, output, tmp_path):
    (tmp_path / "link").symlink_to(directory)
    (tmp_path / "list.txt").write_text("in/sub/../a.bmp")
    run_pixel_job(directory / "sub", output)
    sources = [directory, directory / "sub", tmp_path / "link", tmp_path / "list.txt"]
    assert run_pixel_job(sources, output).processed == 2
    assert read_values(output) == {"c.bmp": 3, "d.bmp": 4, "in/a.bmp": 1, "in/b.bmp": 2}


def test_repaired_archive_keeps_its_unprefixed_names(output, tmp_path):
    (tmp_path / "a.tar").write_bytes(b"not yet copied")
    assert run_pixel_job(tmp_path / "a.tar", output).failed == 1
    write_tar(tmp_path / "a.tar", {"x.bmp": encode_value(7)})
    run_pixel_job(tmp_path / "a.tar", output)
    assert read_values(output) == {"x.bmp": 7}


def test_moved_source_is_not_counted_twice(directory, output, tmp_path):
    run_pixel_job(directory, output)
    moved = directory.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="is a copy of"):
        run_pixel_job(moved, output)
    assert run_pixel_job(moved, output, prune=True).images == 4


def test_new_content_with_equal_size_and_mtime_is_processed(directory, output):
    run_pixel_job(directory, output)
    for name, value in {"a.bmp": 2, "b.bmp": 1}.items():
        status = (directory / name).stat()
        (directory / "new").write_bytes(encode_value(value))
        os.utime(directory / "new", ns=(status.st_atime_ns, status.st_mtime_ns))
        (directory / "new").replace(directory / name)
    assert "changed" in resolve_recorded_images(output, ["a.bmp"])["a.bmp"].error
    assert run_pixel_job(directory, output).processed == 2
    assert read_values(output) == VALUES | {"a.bmp": 2, "b.bmp": 1}


def test_copied_files_are_verified_once_and_not_processed(directory, output, tmp_path, monkeypatch):
    run_pixel_job(directory, output)
    shutil.copytree(directory.rename(tmp_path / "original"), directory)
    assert resolve_recorded_images(output, ["a.bmp"])["a.bmp"].error is None
    assert run_pixel_job(directory, output).processed == 0
    monkeypatch.delattr(resume, "read_signature")
    assert run_pixel_job(directory, output).processed == 0


def test_summary_counts_skipped_files_on_every_run(directory, output):
    write_directory(directory, {"a.CR2": b"", "b.cr2": b"", "README": b"", ".cache/a.bmp": b""})
    write_tar(directory / "a.tar", {"x.bmp": encode_value(7), "x.cr2": b""})
    for _ in range(2):
        summary = run_pixel_job(directory, directory / "out")
        assert summary.skipped == {".cr2": 3, "": 1, "hidden directories": 1}
    assert "skipped: 3 .cr2" in str(summary)


def flip_first_key(content):
    offset = content.index(b'"') + 1
    return content[:offset] + bytes([content[offset] ^ 0x20]) + content[offset + 1 :]


CORRUPTIONS = {
    "key": flip_first_key,
    "value": lambda content: content.replace(b"2", b"3", 1).replace(b"a", b"e", 1),
    "truncated": lambda content: content[:20],
    "list": lambda content: b"[]",
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("pattern", ["commits/*", "shards/*", "finished.json"])
def test_rerun_repairs_corrupt_record(directory, output, pattern, corruption):
    run_pixel_job(directory, output, shard_size=2)
    path = min((output / "_job").glob(pattern))
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert run_pixel_job(directory, output).processed == (0 if pattern == "finished.json" else 2)
    assert read_values(output) == VALUES
    assert Results(output).find_refs(VALUES).keys() == VALUES.keys()


@pytest.mark.parametrize("corruption", ["key", "truncated", "list"])
def test_corrupt_header_needs_overwrite(directory, output, corruption):
    run_pixel_job(directory, output)
    path = output / "_job/job.json"
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    with pytest.raises(InputError, match=r"job\.json is damaged"):
        run_pixel_job(directory, output)
    assert run_pixel_job(directory, output, overwrite=True).processed == 4
    assert read_values(output) == VALUES


def test_newer_format_is_refused_even_with_overwrite(directory, output):
    run_pixel_job(directory, output)
    path = output / "_job/job.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(InputError, match="newer"):
        run_pixel_job(directory, output, overwrite=True)


@pytest.mark.parametrize("source_name", ["notes.tar", "broken.tar", "list.txt"])
def test_overwrite_that_cannot_start_deletes_nothing(directory, output, tmp_path, source_name):
    write_tar(tmp_path / "notes.tar", {"notes.md": b"text"})
    write_directory(tmp_path, {"broken.tar": b"not a tar", "list.txt": b"unmounted/a.bmp"})
    run_pixel_job(directory, output)
    with pytest.raises(InputError, match=r"no images in|not overwritten"):
        run_pixel_job(tmp_path / source_name, output, overwrite=True)
    assert Results(output).summary["images"] == 4
    assert read_values(output) == VALUES
