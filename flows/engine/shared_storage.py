"""The check that the workers of a remote cluster see a job's sources."""

import socket
from functools import partial

from fastpyr.cluster.runner import Runner
from fastpyr.errors import InputError
from fastpyr.flows.engine.listing import Listing
from fastpyr.storage.io import files
from fastpyr.storage.io.urls import is_http_url, redact_url


def check_sources_are_shared(runner: Runner, listing: Listing) -> None:
    """Raise InputError unless each host sees the first file of a started listing.

    It is a file rather than a directory, since an empty mount point is a directory too.
    """
    if runner.is_local:
        return
    runner.scale_out()
    for file in listing.first_files:
        if not is_http_url(file.entry.url) and files.exists(file.entry.url):
            runner.run_on_each_host(partial(_check_file_exists, file.entry.url))
            return


def _check_file_exists(url: str) -> None:
    if not files.exists(url):
        raise InputError(
            f"{socket.gethostname()} does not see {redact_url(url)}; "
            "sources must be on storage that all workers share"
        )
