"""The files that a job wrote into its output, according to its records."""

import re
from contextlib import suppress
from typing import Any

from fastpyr.errors import InputError
from fastpyr.storage.io import files
from fastpyr.storage.io.outputs import is_system_file
from fastpyr.storage.io.urls import escape_invalid_utf8, redact_url
from fastpyr.storage.pyramid_store import index
from fastpyr.storage.results import extracts, mined_sets
from fastpyr.storage.results.detections import format_part_name
from fastpyr.storage.results.extract_ownership import list_owned_paths

_SHARD_RECORD_NAME = re.compile(r"(\d{4,}-\d{7,})\.json")
_PART_DIRECTORIES = {
    "detect": ("detections", "images"),
    "mine": (mined_sets.CANDIDATES_DATASET,),
    "extract": (extracts.INDEX_DATASET, extracts.PACKETS_DATASET),
}
_KINDS_BY_FORMAT = {"pyramid store": "cache", "mined set": "mine"}


def list_job_files(url: str) -> list[str]:
    """Return the relative paths of the data files of the job at `url`, finished or not.

    A shard is recorded before it is written, and its record determines the names of its files.
    The records in `_job/` are not listed: delete them last, so that a killed deletion can resume.
    """
    shard_ids = {
        match[1]
        for directory in ("shards", "commits")
        for name in files.list_directory(f"{url}/_job/{directory}")
        if (match := _SHARD_RECORD_NAME.fullmatch(name))
    }
    kind = _read_kind(url)
    part_names = set(map(format_part_name, shard_ids))
    paths = [
        f"{directory}/{name}"
        for directory in _PART_DIRECTORIES.get(kind, ())
        for name in files.list_directory(f"{url}/{directory}")
        if name in part_names
    ]
    if kind == "cache":
        buckets = set(
            files.map_concurrently(lambda shard_id: _read_bucket(url, shard_id), shard_ids)
        )
        pattern = index.get_file_pattern(bucket for bucket in buckets if bucket is not None)
        paths += filter(pattern.fullmatch, files.list_directory(url, recursive=True))
    elif kind == "mine":
        paths += filter(
            mined_sets.FILE_PATTERN.fullmatch, files.list_directory(url, recursive=True)
        )
    elif kind == "extract":
        for shard_id in shard_ids:
            paths += list_owned_paths(url, shard_id)
    return sorted(set(paths))


def check_kind_change(url: str, kind: str) -> None:
    """Raise InputError if a job of `kind` would replace another kind of job among a user's files.

    Each kind writes files of other names, which the user's files may have.
    """
    if not files.exists(f"{url}/_job/job.json") or _read_kind(url) == kind:
        return
    for name in sorted(files.list_files(url).keys() - list_job_files(url)):
        if not name.startswith("_job/") and not is_system_file(name):
            raise InputError(
                f"{redact_url(url)} already holds {escape_invalid_utf8(name)}, "
                "which no fastpyr job wrote; "
                f"choose a new or empty directory for `{kind}`"
            )


def _read_field(url: str, key: str) -> Any:
    """Return a field of a JSON record, or None if the record is missing or corrupt."""
    with suppress(FileNotFoundError, InputError, LookupError, TypeError):
        return files.read_json(url)[key]
    return None


def _read_kind(url: str) -> str:
    kind = _read_field(f"{url}/_job/job.json", "kind")
    if isinstance(kind, str):
        return kind
    return _KINDS_BY_FORMAT.get(str(_read_field(f"{url}/fastpyr.json", "format")), "detect")


def _read_bucket(url: str, shard_id: str) -> tuple[int, int] | None:
    for directory in ("commits", "shards"):
        match _read_field(f"{url}/_job/{directory}/{shard_id}.json", "place"):
            case [int(height), int(width), _, _]:
                return height, width
    return None
