"""Paths and URLs as text: classification, normalization, percent-encoding and redaction."""

import os
import re
from urllib.parse import quote

from fastpyr.storage.io.local_paths import strip_file_scheme, to_absolute_path

type Location = str | os.PathLike[str]

_SCHEME = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
# Users do not always percent-encode passwords. A colon that no port number follows starts one,
# which may then contain any of "/?#".
_USERINFO = re.compile(
    r"(?<=://)(?:[^/?#]*@|[^/?#:@\[]*:(?!\d*(?:[/?#]|$)(?<!:/))[^@]*@(?:[^/?#]*@)?)"
)
_USERINFO_IN_TEXT = re.compile(r"(?<=://)(?:[^/?#\s]*|[^/\s:@\[]*:(?!\d+\b)[^@\n]*)@")
# After an apparent port or password, a later "@host" may be the true end of the password.
# A file name such as "logo@2x.png" is not a host.
_SECOND_HOST = re.compile(
    r"(?<!/)@(?![\w.-]*\.(?:jpe?g|png|webp|gif|avif|tiff?|bmp|heic|mp4|tar|zip|gz|csv|txt|json)$)"
    r"(?=[\w.-]+(?::\d+)?(?:/|$))",
    re.IGNORECASE,
)
_ADDRESS = re.compile(r"(?:localhost|\d+(?:\.\d+){3}|\[[^]]*\])(?::\d+)?", re.IGNORECASE)
_URL_IN_TEXT = re.compile(r"(?<![a-z0-9+])[a-z][a-z0-9+]+://\S+", re.IGNORECASE)
_QUERY_START = re.compile(r"[?#]")
# A query may contain spaces, so it extends at least to the last "=" or "&" of the line.
_QUERY_IN_TEXT = re.compile(r"(https?://[^?#\n]*)(?:[?#](?:[^\n]*[=&])?\S*)?", re.IGNORECASE)
_HOST_AND_TARGET = re.compile(r"([^/?#]*)([^?#]*)([^#]*)")
_INVALID_PERCENT = re.compile(r"%(?![0-9a-fA-F]{2})")
_UNESCAPED_CHARACTERS = "!$%&'()*+,/:;=?@[\\]^`{|}"


def is_remote(url: str) -> bool:
    """Return whether `url` has a scheme."""
    return "://" in url and _SCHEME.match(url) is not None


def is_http_url(url: str) -> bool:
    """Return whether `url` is an HTTP or HTTPS URL."""
    return url[:8].lower().startswith(("http://", "https://"))


def to_absolute_url(location: Location) -> str:
    """Return a URL, or a normalized absolute path, which means the same on every worker."""
    text = strip_file_scheme(os.fspath(location))
    if is_remote(text):
        return text if is_http_url(text) else text.rstrip("/")
    return to_absolute_path(text)


def _split_userinfo(url: str) -> tuple[str, str, str]:
    """Return the scheme with "://", the userinfo with "@" (or ""), and the remainder."""
    start = url.index("://") + len("://")
    userinfo = _USERINFO.match(url, start)
    end = start if userinfo is None else userinfo.end()
    return url[:start], url[start:end], url[end:]


def _strip_ambiguous_userinfo(url: str) -> str:
    """Return `url` without a prefix that may be credentials, or a host and a part of its path."""
    scheme, userinfo, remainder = _split_userinfo(url)
    if "@" not in remainder:
        return url
    host = re.split(r"[/?#]", remainder, maxsplit=1)[0]
    if ":" not in userinfo + host or _ADDRESS.fullmatch(host):
        return url
    # From a query's first value on, "@" is common, as in an email address.
    query_value = re.search(r"\?\w+=", remainder)
    end = query_value.start() if query_value else len(remainder)
    starts = [match.end() for match in _SECOND_HOST.finditer(remainder, 0, end)]
    return scheme + remainder[starts[-1] :] if starts else url


def has_ambiguous_host(url: str) -> bool:
    """Return whether the host depends on where a password ends, as in `me:p@ss/word@host/`."""
    return _strip_ambiguous_userinfo(url) != url


def redact_url(url: str) -> str:
    """Return a path or URL without its userinfo and, for HTTP, its query and fragment."""
    if not is_remote(url):
        return redact_text(url)
    scheme, _, remainder = _split_userinfo(_strip_ambiguous_userinfo(url))
    if is_http_url(url):
        remainder = _QUERY_START.split(remainder, maxsplit=1)[0]
    return scheme + remainder


def redact_text(text: str) -> str:
    """Return a message with every URL in it redacted."""
    if "://" not in text:
        return text
    text = _URL_IN_TEXT.sub(lambda match: _strip_ambiguous_userinfo(match[0]), text)
    return _QUERY_IN_TEXT.sub(r"\1", _USERINFO_IN_TEXT.sub("", text))


def encode_http_url(url: str) -> str:
    """Return the URL to request: without its fragment, and with invalid characters escaped.

    Valid characters and existing escapes are unchanged, so a signed URL keeps its signature.
    """
    scheme, userinfo, remainder = _split_userinfo(url)
    match = _HOST_AND_TARGET.match(remainder)
    assert match is not None, "every group may be empty"
    host, path, query = match.groups()
    if userinfo:
        userinfo = quote(userinfo.removesuffix("@"), safe="%:", errors="surrogateescape") + "@"
    if not host.isascii():
        hostname, colon, port = host.partition(":")
        host = hostname.encode("idna").decode() + colon + port
    target = _INVALID_PERCENT.sub("%25", path) + query
    target = quote(target, safe=_UNESCAPED_CHARACTERS, errors="surrogateescape")
    return scheme.lower() + userinfo + host + target


def escape_invalid_utf8(text: str) -> str:
    """Return `text` with the non-UTF-8 bytes of a file name written as backslash escapes."""
    if text.isascii():
        return text
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
