import io
import json
import os
import tarfile
import zipfile
from collections import Counter

import numpy as np
import pytest

from fastpyr.storage.io import files
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.sources import archives
from fastpyr.storage.sources.reading import read_images, read_sizes
from tests.helpers.containers import list_refs, read_container
from tests.helpers.servers import serve_http
from tests.helpers.sources import (
    encode_image,
    make_noise_image,
    write_directory,
    write_tar,
    write_zip,
)
from tests.helpers.videos import decode_video, encode_video, generate_frames

PIXELS = {f"in/{index}.png": make_noise_image(10 + index, 20, index) for index in range(11)}
CONTENTS = {name: encode_image(rgb) for name, rgb in PIXELS.items()}


class UnseekableFile(io.BytesIO):
    def seek(self, *arguments):
        raise OSError


WRITERS = {
    "a.tar": write_tar,
    "a.tar.gz": lambda path, contents: write_tar(path, contents, "w:gz"),
    "a.tar.zst": lambda path, contents: write_tar(path, contents, "w:zst"),
    "a.zip": write_zip,
    "stored.zip": lambda path, contents: write_zip(path, contents, zipfile.ZIP_STORED),
    "streamed.zip": lambda path, contents: path.write_bytes(
        write_zip(UnseekableFile(), contents).getvalue()
    ),
}


def write_archive(directory, name, contents):
    WRITERS[name](directory / name, contents)
    return directory / name


def test_compressed_tar_stays_open_between_shards(tmp_path, monkeypatch):
    refs = list_refs(write_archive(tmp_path, "a.tar.gz", CONTENTS))
    opened_urls = []
    monkeypatch.setattr(files, "open_file", lambda url: opened_urls.append(url) or open(url, "rb"))  # noqa: PTH123, SIM115
    assert all(np.array_equal(next(read_images([ref])), PIXELS[ref.name]) for ref in refs)
    assert len(opened_urls) == 1


def test_tar_links_are_resolved(tmp_path):
    directory = write_directory(tmp_path / "in", {"a.jpg": encode_image(make_noise_image())})
    (directory / "b.jpg").hardlink_to(directory / "a.jpg")
    (directory / "c.jpg").symlink_to("a.jpg")
    with tarfile.open(tmp_path / "all.tar", "w") as tar:
        tar.add(directory, ".")
    images = read_container(tmp_path / "all.tar")
    assert all(np.array_equal(images[f"{stem}.jpg"], make_noise_image()) for stem in "abc")


@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
def test_member_name_is_not_used_as_path(tmp_path, name):
    write_directory(tmp_path, {"outside.png": b"original", "in/note": b""})
    path = write_archive(
        tmp_path / "in", name, {"../outside.png": encode_image(make_noise_image())}
    )
    assert np.array_equal(read_container(path)["../outside.png"], make_noise_image())
    assert (tmp_path / "outside.png").read_bytes() == b"original"


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.zip", "streamed.zip"])
@pytest.mark.parametrize("length", [3000, 4096, 4100, 4608, 5000])
def test_truncated_archive_keeps_leading_images(tmp_path, name, length):
    path = write_archive(tmp_path, name, CONTENTS)
    os.truncate(path, length)
    images = read_container(path)
    readable = [name for name, image in images.items() if not isinstance(image, ImageError)]
    assert readable
    assert readable == list(PIXELS)[: len(readable)]
    assert all(np.array_equal(images[name], PIXELS[name]) for name in readable)
    assert "beyond its first" in str(images[path.name])


def test_oversized_members_are_rejected_without_reading(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in "a.png", "b.tar":
            archive.writestr(name, b"data")
            archive.getinfo(name).file_size = archives.MAX_UNPACKED_BYTES + 1
    images = read_container(tmp_path / "a.zip")
    assert list(images) == ["a.png", "b.tar"]
    assert all("over the limit" in str(error) for error in images.values())


@pytest.mark.parametrize("outer_name", WRITERS)
@pytest.mark.parametrize("inner_name", ["a.tar.gz", "stored.zip"])
def test_nested_containers_are_read(tmp_path, outer_name, inner_name):
    video = encode_video(generate_frames(12), "mp4", "libx264")
    members = {"clip.mp4": video, "a.png": encode_image(make_noise_image()), "a.JSON": b"{}"}
    inner = write_archive(tmp_path, inner_name, members).read_bytes()
    outer_members = {inner_name: inner, "._a.png": b"", "README": b""} | members
    skipped = Counter()
    refs = list_refs(write_archive(tmp_path, outer_name, outer_members), 5, skipped)
    expected = {f"clip.mp4/{index + 1:06}": decode_video(video)[index] for index in (0, 5, 10)}
    expected["a.png"] = make_noise_image()
    expected = {f"{inner_name}/{name}": rgb for name, rgb in expected.items()} | expected
    assert [(ref.name, ref.file_image_count) for ref in refs] == [(name, 8) for name in expected]
    assert skipped == {".json": 2, "": 1}
    refs = [
        ref._replace(location=tuple(json.loads(json.dumps(ref.location)))) for ref in reversed(refs)
    ]
    for ref, image, size in zip(refs, read_images(refs), list(read_sizes(refs)), strict=True):
        assert np.array_equal(image, expected[ref.name])
        assert size == image.shape[:2]


def test_unreadable_nested_container_is_a_failed_row(tmp_path):
    members = {
        "bad.zip": b"not a zip",
        "bad.mp4": b"not a video",
        "a.png": encode_image(make_noise_image()),
    }
    images = read_container(write_archive(tmp_path, "a.tar", members))
    assert {name: type(image) for name, image in images.items()} == {
        "bad.zip": ImageError,
        "bad.mp4": ImageError,
        "a.png": np.ndarray,
    }


def test_nesting_depth_is_limited(tmp_path):
    members = {"a.png": encode_image(make_noise_image())}
    for _ in range(5):
        members = {"a.zip": write_archive(tmp_path, "a.zip", members).read_bytes()}
    [(name, error)] = read_container(tmp_path / "a.zip").items()
    assert name == "a.zip/a.zip/a.zip"
    assert "deeper than the limit of 3" in str(error)


def test_format_error_in_remote_zip_is_not_retried(tmp_path):
    content = write_archive(tmp_path, "stored.zip", CONTENTS).read_bytes()
    damaged = content.replace(CONTENTS["in/3.png"], bytes(len(CONTENTS["in/3.png"])))
    request_counts = Counter()

    def get_response(request):
        request_counts[request.path] += 1
        return damaged if request.path == "/damaged.zip" else content

    with serve_http(get_response) as base_url:
        read_container(f"{base_url}/intact.zip")
        assert "CRC" in str(read_container(f"{base_url}/damaged.zip")["in/3.png"])
    assert request_counts["/damaged.zip"] == request_counts["/intact.zip"]
