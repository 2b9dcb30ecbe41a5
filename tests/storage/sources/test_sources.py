import os
import zipfile
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

from fastpyr.errors import InputError
from fastpyr.flows.engine.listing import Listing, Selection
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.io.refs import Container
from fastpyr.storage.sources import discovery
from fastpyr.storage.sources.reading import list_container, read_images, read_sizes
from tests.helpers.sources import (
    encode_image,
    make_noise_image,
    write_directory,
    write_tar,
    write_zip,
)

NAMES = [
    *["a.b.jpg", "a.jpg", "a.png", "A.JPG", "one/a.jpg", "two/a.jpg", "two words, a comma.jpg"],
    *["фото/写真.png", "[1].jpg", "{a,b}.jpg", "long" * 40 + ".png"],
]
PIXELS = {name: make_noise_image(10 + seed, 20, seed) for seed, name in enumerate(NAMES)}
IMAGES = {name: encode_image(pixels) for name, pixels in PIXELS.items()}
NON_IMAGE_FILES = dict.fromkeys(
    [".DS_Store", "._a.jpg", "one/._a.jpg", "__MACOSX/a.jpg", "a.json", "a.txt", "a.xml"], b"x"
)


def list_refs(*sources, every=1):
    listing = Listing(sources, Selection(every=every))
    refs = []
    with listing.start():
        for entry in listing.iterate_entries():
            refs += list_container(entry, every) if isinstance(entry, Container) else [entry]
    return refs


def list_names(*sources):
    return sorted(ref.name for ref in list_refs(*sources))


def read_sources(*sources):
    refs = list_refs(*sources)
    return dict(zip((ref.name for ref in refs), read_images(refs), strict=True))


def write_manifest(directory, name, write):
    write(write_directory(directory, IMAGES) / name)
    return directory / name


TABLE = pd.DataFrame({"id": range(len(NAMES)), "File Path": NAMES})
SOURCE_WRITERS = {
    "directory": lambda directory: write_directory(directory, IMAGES | NON_IMAGE_FILES),
    "pattern": lambda directory: write_directory(directory, IMAGES | NON_IMAGE_FILES) / "*",
    "tar": lambda directory: write_tar(directory / "all.tar", IMAGES | NON_IMAGE_FILES),
    "dotted": lambda directory: write_tar(
        directory / "all.TAR", {f"./{n}": d for n, d in IMAGES.items()}
    ),
    "gzip": lambda directory: write_tar(directory / "all.tar.gz", IMAGES | NON_IMAGE_FILES, "w:gz"),
    "xz": lambda directory: write_tar(directory / "all.tar.xz", IMAGES, "w:xz"),
    "zip": lambda directory: write_zip(directory / "all.zip", IMAGES | NON_IMAGE_FILES),
    "stored": lambda directory: write_zip(directory / "all.zip", IMAGES, zipfile.ZIP_STORED),
    "text": lambda directory: write_manifest(
        directory,
        "m.txt",
        lambda path: path.write_text("\n".join([*NAMES, *NAMES, "._a.jpg", "a.xml"])),
    ),
    "windows": lambda directory: write_manifest(
        directory,
        "m.txt",
        lambda path: path.write_text("\r\n\r\n".join(NAMES).replace("/", "\\"), "utf-16"),
    ),
    "absolute": lambda directory: write_manifest(
        directory,
        "m.txt",
        lambda path: path.write_text("".join(f"{directory / name}\n" for name in NAMES)),
    ),
    "csv": lambda directory: write_manifest(directory, "m.csv", TABLE.to_csv),
    "headless": lambda directory: write_manifest(
        directory, "m.csv", lambda path: TABLE.to_csv(path, header=False)
    ),
    "excel": lambda directory: write_manifest(
        directory,
        "m.csv",
        lambda path: TABLE.to_csv(path, sep=";", index=False, encoding="utf-8-sig"),
    ),
    "parquet": lambda directory: write_manifest(directory, "m.parquet", TABLE.to_parquet),
}


@pytest.mark.parametrize("source_type", SOURCE_WRITERS)
def test_every_source_type_gives_the_same_images(source_type, tmp_path):
    source = SOURCE_WRITERS[source_type](tmp_path)
    images = read_sources(source)
    refs = list_refs(source)
    assert sorted(ref.name for ref in refs) == sorted(NAMES)
    assert all(np.array_equal(images[name], PIXELS[name]) for name in NAMES)
    assert list(read_sizes(refs)) == [PIXELS[ref.name].shape[:2] for ref in refs]


def test_names_have_prefixes_only_with_several_sources(tmp_path):
    image = IMAGES["a.jpg"]
    write_directory(tmp_path, dict.fromkeys(["x/in/a.jpg", "y/in/a.jpg", "z/a.jpg"], image))
    assert list_names(tmp_path / "z") == list_names(tmp_path / "z/a.jpg") == ["a.jpg"]
    assert list_names(tmp_path / "z", f"{tmp_path}/z/") == ["a.jpg"]
    assert list_names(tmp_path / "x/in", tmp_path / "z") == ["in/a.jpg", "z/a.jpg"]
    assert list_names(tmp_path / "x/in", tmp_path / "y/in") == ["x/in/a.jpg", "y/in/a.jpg"]
    assert list_names(tmp_path / "**/in/*.jpg") == ["x/in/a.jpg", "y/in/a.jpg"]


def test_shell_expanded_label_files_are_skipped(tmp_path):
    write_directory(tmp_path, {"a.jpg": IMAGES["a.jpg"], "a.txt": b"0 .5 .5 1 1", "a.json": b"{}"})
    assert list_names(*tmp_path.iterdir()) == ["a.jpg"]
    assert list_names(write_directory(tmp_path, {"photo": IMAGES["a.jpg"]}) / "photo") == ["photo"]


def test_brace_pattern_equals_directory(tmp_path):
    for index in range(8, 11):
        write_tar(tmp_path / f"s-{index:02}.tar", {"a.jpg": IMAGES["a.jpg"]})
    expected = ["s-08.tar/a.jpg", "s-09.tar/a.jpg", "s-10.tar/a.jpg"]
    assert list_names(tmp_path / "s-{08..10}.tar") == list_names(tmp_path) == expected
    assert "No such file" in str(read_sources(tmp_path / "s-{08..11}.tar")["s-11.tar"])
    with pytest.raises(InputError, match="over 1,000,000"):
        list_names(tmp_path / "s-{0..9999999999}.tar")


def test_symbolic_links_are_followed_without_cycles(tmp_path):
    write_directory(tmp_path, {"real/a.jpg": IMAGES["a.jpg"]})
    (tmp_path / "link").symlink_to(tmp_path / "real")
    (tmp_path / "real/up").symlink_to(tmp_path)
    (tmp_path / "broken.jpg").symlink_to(tmp_path / "absent")
    images = read_sources(tmp_path)
    assert sorted(images) == ["broken.jpg", "link/a.jpg", "real/a.jpg"]
    assert isinstance(images["broken.jpg"], ImageError)


def test_non_utf8_name_is_escaped(tmp_path):
    write_directory(tmp_path, {os.fsdecode(b"caf\xe9.png"): IMAGES["a.png"]})
    assert np.array_equal(read_sources(tmp_path)["caf\\xe9.png"], PIXELS["a.png"])


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.jpg", ["a.jpg"]),
        ("x*", ["x/b.jpg", "x/y/c.jpg"]),
        ("*/*.jpg", ["x/b.jpg", "z/d.jpg"]),
        ("**/[ac].jpg", ["a.jpg", "x/y/c.jpg"]),
        ("{x/y,z}/?.jpg", ["x/y/c.jpg", "z/d.jpg"]),
        ("[x]/**", ["x/b.jpg", "x/y/c.jpg"]),
    ],
)
def test_pattern_matches_like_a_shell(pattern, expected, tmp_path):
    write_directory(tmp_path, dict.fromkeys(["a.jpg", "x/b.jpg", "x/y/c.jpg", "z/d.jpg"], b""))
    assert list_names(tmp_path / pattern) == expected


def test_brace_range_needs_one_wildcard_comparison_per_file(tmp_path, monkeypatch):
    write_directory(tmp_path, {f"{index}/a.jpg": b"" for index in range(50)})
    counted_match = Mock(wraps=discovery.fnmatchcase)
    monkeypatch.setattr(discovery, "fnmatchcase", counted_match)
    assert len(list_names(tmp_path / "{0..49}/*.jpg")) == counted_match.call_count == 50


def test_images_beside_an_outputs_files_are_listed(tmp_path):
    paths = ["s/_job/job.json", "s/zarr.json", "s/1x1/zarr.json", "s/a.jpg", "s/trip/b.jpg"]
    write_directory(tmp_path, dict.fromkeys(paths, b""))
    assert list_names(tmp_path) == ["s/a.jpg", "s/trip/b.jpg"]
