"""Local paths as text. Like URLs, they use "/" on every platform: `C:/photos/a.jpg` on Windows.

The functions of `os.path` return backslashes on Windows, so storage code calls these instead.
"""

# ruff: noqa: PTH111, PTH100, PTH118 (a Path costs more than the call, once per image)

import re
from os import path as os_path

_FILE_SCHEME = "file://"
_WINDOWS_RESERVED_CHARACTERS = re.compile(r'[\x00-\x1f\\:*?"<>|]')


def to_forward_slashes(path: str) -> str:
    """Replace the platform's separator. On POSIX, a backslash is part of a file name."""
    return path.replace(os_path.sep, "/")


def strip_file_scheme(location: str) -> str:
    """Return the path of a `file://` URL, or any other location unchanged."""
    if location[: len(_FILE_SCHEME)].lower() != _FILE_SCHEME:
        return location
    path = location[len(_FILE_SCHEME) :]
    has_drive = path.startswith("/") and os_path.splitdrive(path[1:])[0]  # file:///C:/photos
    return path[1:] if has_drive else path


def has_root(path: str) -> bool:
    """Return whether `path` starts with a separator or, on Windows, with a drive."""
    drive, root, _ = os_path.splitroot(path)
    return bool(drive or root)


def to_absolute_path(path: str) -> str:
    """Expand `~` and the working directory. Symbolic links keep their names."""
    return to_forward_slashes(os_path.abspath(os_path.expanduser(path)))


def join_paths(*paths: str) -> str:
    """Join paths, restarting at an absolute one, and remove "." and ".." components."""
    return to_forward_slashes(os_path.normpath(os_path.join(*paths)))


def resolve_links(path: str) -> str:
    """Return the absolute path without symbolic links."""
    return to_forward_slashes(os_path.realpath(path))


def escape_reserved_characters(name: str) -> str:
    """Replace what Windows would read as a drive or an alternate data stream, or would reject."""
    return _WINDOWS_RESERVED_CHARACTERS.sub("_", name) if os_path.sep == "\\" else name
