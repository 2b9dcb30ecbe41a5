import pytest

from fastpyr.storage.labels.read import read_labels


@pytest.fixture
def read_files(tmp_path):
    """Write {relative path: text} below `tmp_path`, and read the labels at `source`."""

    def read_files(files, encoding="utf-8", source=""):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode(encoding))
        return read_labels(tmp_path / source)

    return read_files
