"""A new container format needs one class and one registration."""

import numpy as np
import pytest

import fastpyr
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.io.pixel_checksums import compute_pixel_checksum
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.sources import base
from fastpyr.storage.sources.container_files import ContainerFile, ContainerFileReader, Member
from fastpyr.storage.sources.reading import read_images
from tests.helpers.sources import encode_image, make_noise_image, read_result_table, write_zip


class ArrayStack(ContainerFile):
    kind = "stack"
    suffixes = frozenset({".npy"})
    has_file_members = False

    def __init__(self, file):
        super().__init__(file)
        self.images = np.load(file)

    def list_members(self, every):
        return (Member(f"slice{index}", (index,)) for index in range(len(self.images)))

    def read_image(self, location):
        return self.images[location[0]]


@pytest.fixture
def toy_format():
    base.register_reader(ContainerFileReader(ArrayStack))
    yield
    del base.READERS["stack"], base.READERS_BY_SUFFIX[".npy"]


def test_registered_format_is_read_by_jobs(toy_format, tmp_path):
    (source := tmp_path / "in").mkdir()
    np.save(source / "a.npy", np.stack([make_noise_image(20, 30, seed) for seed in range(2)]))
    write_zip(source / "b.zip", {"a.npy": (source / "a.npy").read_bytes()})
    fastpyr.detect(source, tmp_path / "out", model="pedestrian-fast")
    rows = (
        read_result_table(tmp_path / "out", "images")[["image", "status", "width"]]
        .to_numpy()
        .tolist()
    )
    names = [f"{prefix}a.npy/slice{index}" for prefix in ("", "b.zip/") for index in range(2)]
    assert rows == [[name, "ok", 30] for name in names]


def test_changed_image_fails_checksum(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_image(make_noise_image()))
    refs = [
        ImageRef(
            "a.png",
            str(tmp_path / "a.png"),
            checksum=compute_pixel_checksum(make_noise_image(seed=seed)),
        )
        for seed in (0, 1)
    ]
    assert [type(image) for image in read_images(refs)] == [np.ndarray, ImageError]
