"""A workaround that keeps the error of one TLS connection from breaking the others.

CPython 3.15.1 leaves a system error such as EPIPE in the thread's OpenSSL error queue, and raises
it again for the next socket that would block. One dead worker would then disconnect its scheduler
from a client or from another worker.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any


def _clear_errors_on_failure(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call_method(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except ssl.SSLWantReadError, ssl.SSLWantWriteError:
            raise
        except OSError:
            with suppress(ssl.SSLError):  # a rejected cipher list calls ERR_clear_error
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("")
            raise

    return call_method


@cache
def isolate_tls_errors() -> None:
    """Patch all TLS sockets of this process, since a user's cluster has opened its own already."""
    for name in "do_handshake", "read", "send", "write":
        setattr(ssl.SSLSocket, name, _clear_errors_on_failure(getattr(ssl.SSLSocket, name)))
