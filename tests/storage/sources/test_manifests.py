from collections import Counter

import pandas as pd
import pytest

from fastpyr.errors import InputError
from fastpyr.storage.sources.manifests import is_manifest_directory, read_manifest
from tests.helpers.servers import serve_http

NAMES = ["a.jpg", "in/b c.PNG", "d,e.jpg"]


def read_names(directory, content, name="list.csv"):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [name for name, _ in read_manifest(str(directory / name))]


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
@pytest.mark.parametrize(
    "header", [["kind", "File_Path", "w, in cm"], ["KIND", "PATH", "W"], False]
)
@pytest.mark.parametrize("title", ["", "Photos of 2024, first part\n\n"])
def test_table_variants_give_same_entries(tmp_path, line_ending, separator, header, title):
    table = pd.DataFrame({"kind": "image", "path": NAMES, "width": [0.5, 1.5, 2.5]})
    text = table.to_csv(sep=separator, header=header, index=False, decimal=",")
    assert read_names(tmp_path, (title + text).replace("\n", line_ending), "LIST.CSV") == NAMES


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("list.txt", "# comment\n{0}\n\n{1}\n{2}\n"),
        ("list.txt", "path\n{0}\n{1}\n{2}\n"),
        ("list.txt", "Path\tLabel\n{0}\tx\n{1}\ty\n{2}\tz\n"),
        ("list.lst", "0\t1.0\t{0}\n1\t1.0\t{1}\n2\t0.0\t{2}\n"),
        ("list.csv", "path\n{0}\n{1}\n{2}\n"),
        ("list.csv", "{0}\n{1}\n{2}\n"),
        ("list.csv", "sep=;\nFile;;\n;;\nid;path;\n1;{0};\n;;\n2;{1};\n3;{2};\n"),
        ("list.csv", 'path;note\n{0};"two\nlines"\n{1};\n{2};\n'),
    ],
)
def test_layout_is_detected(tmp_path, name, template):
    assert read_names(tmp_path, template.format(*NAMES), name) == NAMES


def test_directory_named_like_column_is_an_entry(tmp_path):
    assert read_names(tmp_path, "image\ncats\npath\n", "list.txt") == ["image", "cats", "path"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,width\n1,2\n", "no column of images"),
        (b"path\ncaf\xe9.jpg\n", "line 2: not UTF-8"),
        (b"x" * 200_000, "line 1: over 100,000 characters"),
        (b'path,note\na.jpg,"open\nb.jpg,x\nc.jpg,5"\n', "quote before .* is not closed"),
        (b"id,path\n1,a.jpg\n2;b.jpg\n", "'2;b.jpg' has no column 2"),
    ],
    ids=["column", "encoding", "length", "quote", "separator"],
)
def test_error_names_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_names(tmp_path, content)


def test_skipped_entries_are_counted(tmp_path):
    (tmp_path / "list.txt").write_text("a.jpg\na.XML\nb.xml\n._a.jpg\n")
    skipped = Counter()
    assert len(list(read_manifest(str(tmp_path / "list.txt"), skipped))) == 1
    assert skipped == {".xml": 2, ".jpg": 1}


@pytest.mark.parametrize("name", ["list.parquet", "list"])
def test_partitioned_parquet_directory(tmp_path, name):
    table = pd.DataFrame({"path": NAMES, "camera": [1, 2, 3]})
    table.to_parquet(tmp_path / name, partition_cols=["camera"])
    (tmp_path / name / "_SUCCESS").touch()
    assert is_manifest_directory(str(tmp_path / name))
    expected = [(entry, f"{tmp_path}/{entry}") for entry in NAMES]
    assert list(read_manifest(str(tmp_path / name))) == expected


def test_directory_with_images_is_not_a_manifest(tmp_path):
    assert not is_manifest_directory(str(tmp_path))
    pd.DataFrame({"path": NAMES}).to_parquet(tmp_path / "metadata.parquet")
    (tmp_path / "a.jpg").touch()
    assert not is_manifest_directory(str(tmp_path))


@pytest.mark.parametrize("name", ["list.csv", "list.parquet"])
def test_chunked_http_manifest(name):
    table = pd.DataFrame({"path": NAMES})
    content = table.to_csv().encode() if name.endswith("csv") else table.to_parquet()
    with serve_http(lambda request: content, is_chunked=True, has_ranges=False) as base_url:
        entries = list(read_manifest(f"{base_url}/{name}?token=1"))
    assert entries == [(entry, f"{base_url}/{entry}") for entry in NAMES]
