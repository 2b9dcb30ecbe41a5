"""Local paths under the rules of both POSIX and Windows."""

import ntpath
import posixpath

import pytest

from fastpyr.storage.io import local_paths


@pytest.mark.parametrize(
    ("path_module", "function_name", "arguments", "expected"),
    [
        (ntpath, "to_absolute_path", [r"C:\photos\old\..\a.jpg"], "C:/photos/a.jpg"),
        (ntpath, "to_absolute_path", [r"\\server\share\a.jpg"], "//server/share/a.jpg"),
        (posixpath, "to_absolute_path", [r"/photos/./a\b.jpg"], r"/photos/a\b.jpg"),
        (ntpath, "resolve_links", [r"C:\photos\a.jpg"], "C:/photos/a.jpg"),
        (ntpath, "join_paths", ["C:/labels", r"..\a.jpg"], "C:/a.jpg"),
        (ntpath, "join_paths", ["C:/labels", "D:/a.jpg"], "D:/a.jpg"),
        (ntpath, "join_paths", ["C:/", ".."], "C:/"),
        (posixpath, "join_paths", ["/labels", "D:/a.jpg"], "/labels/D:/a.jpg"),
        (ntpath, "strip_file_scheme", ["file:///C:/a.jpg"], "C:/a.jpg"),
        (ntpath, "strip_file_scheme", ["file://C:/a.jpg"], "C:/a.jpg"),
        (posixpath, "strip_file_scheme", ["FILE:///C:/a.jpg"], "/C:/a.jpg"),
        (posixpath, "strip_file_scheme", ["s3://bucket/a.jpg"], "s3://bucket/a.jpg"),
        (ntpath, "has_root", ["C:/a.jpg"], True),
        (ntpath, "has_root", ["/a.jpg"], True),
        (ntpath, "has_root", ["photos/a.jpg"], False),
        (posixpath, "has_root", ["C:/a.jpg"], False),
        (ntpath, "escape_reserved_characters", ["C:/12:30?"], "C_/12_30_"),
        (posixpath, "escape_reserved_characters", ["C:/12:30?"], "C:/12:30?"),
    ],
)
def test_paths_follow_platform_rules(monkeypatch, path_module, function_name, arguments, expected):
    monkeypatch.setattr(local_paths, "os_path", path_module)
    assert getattr(local_paths, function_name)(*arguments) == expected
