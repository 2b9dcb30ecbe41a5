import gc

import numpy as np

from fastpyr.storage.sources import container_files
from fastpyr.storage.sources.reading import read_images
from tests.helpers.containers import list_refs
from tests.helpers.sources import encode_image, make_noise_image, write_tar


def test_container_stays_open_when_its_reader_is_garbage_collected(tmp_path):
    """A failed shard's traceback leaves its suspended reader in a reference cycle."""
    image = make_noise_image(400, 400)  # larger than the read buffer
    path = write_tar(tmp_path / "a.tar", dict.fromkeys(["0.png", "1.png"], encode_image(image)))
    refs = list_refs(str(path))
    cycle = [read_images(refs)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    np.testing.assert_array_equal(list(read_images(refs)), [image, image])


def test_oldest_idle_container_is_closed_first(tmp_path, monkeypatch):
    monkeypatch.setattr(container_files, "MAX_IDLE_CONTAINERS", 2)
    monkeypatch.setattr(container_files, "IDLE_TIMEOUT", 60)
    contents = {"0.png": encode_image(make_noise_image())}
    urls = [str(write_tar(tmp_path / f"{index}.tar", contents)) for index in range(3)]
    for url in urls:
        list(read_images(list_refs(url)))
    assert [url for url, _ in container_files._idle_containers] == urls[1:]
