"""Storage errors: which are transient, how they are retried, and how they are reported."""

import errno
import ssl
import sys
from collections.abc import Callable
from concurrent.futures import CancelledError
from http import HTTPStatus
lazy from http.client import responses

import tenacity

from fastpyr.errors import InputError
from fastpyr.storage.io.urls import (
    escape_invalid_utf8,
    is_http_url,
    is_remote,
    redact_text,
    redact_url,
)

RETRY_TIMEOUT_SECONDS = 120.0
HTTP_RETRY_TIMEOUT_SECONDS = 3.0  # URL lists are full of hosts that will never respond again

_TRANSIENT_ERRNO_NAMES = {
    *("EIO", "EREMOTEIO", "ESTALE", "EAGAIN", "EBUSY", "ETIMEDOUT"),
    *("ENETDOWN", "ENETUNREACH", "EHOSTUNREACH"),
}
# By name, because not every platform defines all of them.
_TRANSIENT_ERRNOS = {
    code for code, name in errno.errorcode.items() if name in _TRANSIENT_ERRNO_NAMES
}
# Base classes of Python, aiohttp, botocore and Azure; by name, because most are optional.
_NETWORK_ERROR_NAMES = {
    *("ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError"),
    *("HTTPClientError", "IncompleteReadError", "ServiceRequestError", "ServiceResponseError"),
    "ResponseParserError",  # a throttled S3 service may send invalid XML
}
_MISSING_STATUSES = {HTTPStatus.NOT_FOUND, HTTPStatus.GONE}
_DENIED_STATUSES = {HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN}
_UNAVAILABLE_STATUSES = {
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
}


class StorageUnavailableError(OSError):
    """A storage service did not respond until the retry timeout.

    The fault is not that of one file, so it must stop the work instead of failing an image.
    """


def format_error(error: BaseException) -> str:
    """Return the cause of an error on one line, without credentials."""
    if (status := _get_http_status(error)) is not None and not isinstance(error, OSError):
        return f"HTTP {status} {responses.get(status, '')}".rstrip()
    text = str(error)
    if not (text and isinstance(error, InputError | OSError)):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return escape_invalid_utf8(redact_text(" ".join(text.split())))


def _get_http_status(error: BaseException | None) -> int | None:
    """Return the HTTP error status that an exception of a storage client carries, if any."""
    match getattr(error, "response", None):
        case {"ResponseMetadata": {"HTTPStatusCode": int(status)}}:
            return status
    for attribute in ("status", "status_code", "code"):
        value = getattr(error, attribute, None)
        if isinstance(value, int) and HTTPStatus.BAD_REQUEST <= value < 600:
            return value
    return None


def _get_root_cause(error: BaseException, url: str) -> BaseException:
    """Unwrap the FileNotFoundError that fsspec raises for any failed HTTP metadata request."""
    if is_http_url(url) and isinstance(error, FileNotFoundError):
        return error.__cause__ or error
    return error


def is_transient(error: BaseException) -> bool:
    """Return whether `error` is a fault of the network or storage that a retry may avoid."""
    status = _get_http_status(error)
    if isinstance(error, OSError) and error.errno == errno.EIO:  # s3fs's errno for unknown codes
        status = _get_http_status(error.__cause__)
    if status is not None:
        is_throttled = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        return is_throttled or (status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED)
    if isinstance(error, ssl.SSLCertVerificationError):
        return False
    if any(base.__name__ in _NETWORK_ERROR_NAMES for base in type(error).__mro__):
        return True
    return isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS


def _may_be_sharing_violation(error: BaseException, url: str) -> bool:
    """Windows denies access while one process replaces or deletes a file that another reads."""
    return sys.platform == "win32" and isinstance(error, PermissionError) and not is_remote(url)


def call_with_retry[T](url: str, action: Callable[[], T]) -> T:
    """Call `action`, with exponential backoff while it raises transient errors.

    For a remote `url`, the final error is an OSError that names the redacted URL and the cause.
    """

    def should_retry(error: BaseException) -> bool:
        return _may_be_sharing_violation(error, url) or is_transient(_get_root_cause(error, url))

    try:
        try:
            return action()  # most calls succeed, and need not pay for tenacity
        except Exception as error:
            if not should_retry(error):
                raise
            may_be_permanent = is_http_url(url) or _may_be_sharing_violation(error, url)
        timeout = HTTP_RETRY_TIMEOUT_SECONDS if may_be_permanent else RETRY_TIMEOUT_SECONDS
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(should_retry),
            wait=tenacity.wait_random_exponential(0.25, max=10),
            stop=tenacity.stop_after_delay(timeout),
            reraise=True,
        )(action)
    except InputError, FileExistsError, StorageUnavailableError, CancelledError, MemoryError:
        raise
    except Exception as error:
        if not is_remote(url):
            raise
        raise _translate_remote_error(_get_root_cause(error, url), url) from None


def _translate_remote_error(error: BaseException, url: str) -> OSError:
    name = redact_url(url)
    status = _get_http_status(error)
    if isinstance(error, FileNotFoundError) or status in _MISSING_STATUSES:
        return FileNotFoundError(errno.ENOENT, "No such file", name)
    cause = format_error(error).removeprefix(f"{name}: ")  # calls may be nested
    if (cause_status := _get_http_status(error.__cause__)) is not None:
        cause += f" (HTTP {cause_status})"
    if cause_status == HTTPStatus.PRECONDITION_FAILED:  # s3fs recognizes only AWS's response
        return FileExistsError(errno.EEXIST, "File exists", name)
    is_service_fault = (status or cause_status) in (None, *_UNAVAILABLE_STATUSES)
    if is_service_fault and is_transient(error) and not is_http_url(url):
        return StorageUnavailableError(f"{name}: {cause}")
    if isinstance(error, PermissionError) or status in _DENIED_STATUSES:
        return PermissionError(f"{name}: {cause}")
    return OSError(f"{name}: {cause}")
