"""JSON records with a checksum, and validation of their keys and types."""

import json
import re
import zlib
from collections.abc import Mapping
from types import UnionType
from typing import Any

from fastpyr.errors import InputError
from fastpyr.storage.io import files
from fastpyr.storage.io.urls import escape_invalid_utf8, redact_url

type Schema = Mapping[str, type | UnionType]

_CHECKSUM_KEY = "crc32"
_CHECKSUM_SUFFIX = re.compile(rb',"crc32":(\d{1,10})\}\Z')
_MAX_SUFFIX_BYTES = 32


class CorruptRecordError(InputError):
    def __init__(self, url: str, cause: str = "") -> None:
        super().__init__(url, cause)  # both, so that it can be unpickled
        self.url = url
        self.cause = cause

    def __str__(self) -> str:
        remedy = "run its job again"
        if self.url.endswith("/job.json"):
            remedy = "restore it, or run its job again with --overwrite"
        return f"{escape_invalid_utf8(redact_url(self.url))} is damaged ({self.cause}); {remedy}"


def write_record(url: str, record: Mapping[str, Any]) -> None:
    """Write a JSON object whose last key is the checksum of the bytes before it."""
    body = json.dumps(record, separators=(",", ":")).encode().removesuffix(b"}")
    files.write_bytes(url, b'%s,"crc32":%d}' % (body, zlib.crc32(body)))


def has_valid_checksum(data: bytes) -> bool:
    match = _CHECKSUM_SUFFIX.search(data, max(0, len(data) - _MAX_SUFFIX_BYTES))
    return match is not None and int(match[1]) == zlib.crc32(data[: match.start()])


def parse_record(url: str, data: bytes) -> dict[str, Any]:
    try:
        record = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CorruptRecordError(url, "it is not valid JSON") from error
    if not isinstance(record, dict):
        raise CorruptRecordError(url, "it is not a JSON object")
    return record


def read_record(url: str, required: Schema, optional: Schema = frozendict()) -> dict[str, Any]:
    data = files.read_bytes(url)
    record = parse_record(url, data)
    check_checksum(url, data, record)
    check_schema(url, record, required, optional)
    return record


def check_checksum(url: str, data: bytes, record: dict[str, Any]) -> None:
    """Verify the checksum of `record` and remove it. Format version 1 has none."""
    if record.pop(_CHECKSUM_KEY, None) is not None and not has_valid_checksum(data):
        raise CorruptRecordError(url, "its checksum does not match")


def check_schema(url: str, record: Any, required: Schema, optional: Schema = frozendict()) -> None:
    if not isinstance(record, dict):
        raise CorruptRecordError(url, f"expected a JSON object; got {type(record).__name__}")
    if missing_keys := required.keys() - record.keys():
        raise CorruptRecordError(url, f"it has no key {min(missing_keys)!r}")
    for key, value in record.items():
        expected_type = required.get(key) or optional.get(key)
        if expected_type is None:
            raise CorruptRecordError(url, f"it has the unknown key {key!r}")
        if not isinstance(value, expected_type):
            raise CorruptRecordError(url, f"{key!r} has the type {type(value).__name__}")
