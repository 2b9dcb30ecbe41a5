"""Dask servers that accept only the processes of one job, and serve no HTTP.

Local connections use TLS with a pre-shared key, which needs no certificate, file or key generation.
"""

import ssl
from typing import Any

from distributed import Scheduler, Security, Worker

from fastpyr.cluster.tls_errors import isolate_tls_errors

HOST = "127.0.0.1"
# Only ciphers that authenticate both ends by the key. TLS 1.3 would also allow certificates.
CIPHERS = "kPSK+AESGCM"
TLS_VERSION = ssl.TLSVersion.TLSv1_2


class SharedKeySecurity(Security):
    """Replaces all TLS settings of the user's Dask configuration."""

    def __init__(self, key: bytes) -> None:
        super().__init__(require_encryption=True, tls_min_version=None, tls_max_version=None)  # type: ignore[no-untyped-call]
        self._key = key

    def get_connection_args(self, role: str) -> dict[str, Any]:
        context = _create_context(ssl.PROTOCOL_TLS_CLIENT)
        context.set_psk_client_callback(lambda hint: (role, self._key))
        return {"ssl_context": context, "require_encryption": True}

    def get_listen_args(self, role: str) -> dict[str, Any]:
        context = _create_context(ssl.PROTOCOL_TLS_SERVER)
        context.set_psk_server_callback(lambda identity: self._key)
        return {"ssl_context": context, "require_encryption": True}


def _create_context(protocol: ssl._SSLMethod) -> ssl.SSLContext:
    isolate_tls_errors()
    context = ssl.SSLContext(protocol)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.minimum_version = context.maximum_version = TLS_VERSION
    context.set_ciphers(CIPHERS)
    return context


class SchedulerWithoutHttp(Scheduler):
    """Dask's HTTP routes have no authentication, and no option disables their server."""

    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        pass


class WorkerWithoutHttp(Worker):
    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        pass


def build_tls_environment(directory: str) -> dict[str, str]:
    """Return Dask's settings for TLS with the files `cert` and `key` in `directory`."""
    environment = {
        "DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True",
        "DASK_DISTRIBUTED__COMM__TLS__CA_FILE": f"{directory}/cert",
    }
    for role in "CLIENT", "SCHEDULER", "WORKER":
        for part in "cert", "key":
            name = f"DASK_DISTRIBUTED__COMM__TLS__{role}__{part.upper()}"
            environment[name] = f"{directory}/{part}"
    return environment
