"""Version checks and corruption errors, shared by all stored formats."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastpyr.errors import InputError
from fastpyr.storage.io.urls import redact_url

_MALFORMED_DATA_ERRORS = (
    *(LookupError, TypeError, ValueError, AttributeError, EOFError, MemoryError, RuntimeError),
    *(ArithmeticError, zipfile.BadZipFile, zlib.error),
)


class CorruptDataError(InputError):
    """A file that fastpyr wrote is missing, truncated or altered."""


def check_format_version(
    record: Any, url: str, version: int, format_name: str | None = None
) -> None:
    """Raise InputError unless the JSON `record`, read from `url`, has a version up to `version`.

    With `format_name`, the record's "format" must equal it.
    """
    name = redact_url(url)
    if not isinstance(record, dict):
        raise CorruptDataError(
            f"{name} is damaged: expected a JSON object; got {type(record).__name__}"
        )
    if format_name is not None and record.get("format") != format_name:
        raise CorruptDataError(
            f"{name} is not a {format_name} file, or is damaged: "
            f"its format is {record.get('format')}"
        )
    stored_version = record.get("version")
    if type(stored_version) is not int or stored_version < 1:
        raise CorruptDataError(f"{name} is damaged: its format version is {stored_version!r}")
    if stored_version > version:
        raise InputError(
            f"{name} has format version {stored_version}, from a newer fastpyr; "
            f"this one reads version {version}: upgrade fastpyr"
        )


@contextmanager
def translate_format_errors(name: str, expected: str) -> Iterator[None]:
    """Translate the errors that malformed data provokes into one error that names its file."""
    try:
        yield
    except InputError:
        raise
    except _MALFORMED_DATA_ERRORS as error:
        raise CorruptDataError(f"{name} is not {expected}, or is damaged: {error!r}") from None
