"""Downloads of whole files that overlap the work on earlier ones, with a bound on their memory."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple

from fastpyr.errors import InputError
from fastpyr.storage.io import files
from fastpyr.storage.io.retries import call_with_retry
from fastpyr.storage.io.urls import is_http_url

MAX_PENDING_FILES = 48  # hides 30 ms of latency behind 1 ms of work on each file
INITIAL_PENDING_FILES = 12  # before any file's size is known
MAX_PENDING_BYTES = 64 << 20
REFILL_FRACTION = 3 / 4  # requests start in bursts, because a thread switch costs more than one


class Download(NamedTuple):
    content: bytes
    headers: Mapping[str, str]  # of an HTTP response


def download_files(urls: Iterable[str]) -> Iterator[Future[Download]]:
    """Yield a completed future for each of the remote `urls`, in order.

    The number of pending files follows the largest recent one, to stay in `MAX_PENDING_BYTES`.
    """
    remaining_urls = iter(urls)
    pending: deque[Future[Download]] = deque()
    recent_byte_counts = deque([1], maxlen=MAX_PENDING_FILES)
    pool = ThreadPoolExecutor(MAX_PENDING_FILES)

    def start_downloads(capacity: int) -> None:
        if len(pending) <= capacity * REFILL_FRACTION:
            new_urls = islice(remaining_urls, capacity - len(pending))
            pending.extend(_start_download(url, pool) for url in new_urls)

    try:
        start_downloads(INITIAL_PENDING_FILES)
        while pending:
            if pending[0].exception() is None:
                recent_byte_counts.append(len(pending[0].result().content) or 1)
            completed = pending.popleft()
            file_capacity = max(MAX_PENDING_BYTES // max(recent_byte_counts), 1)
            start_downloads(min(file_capacity, MAX_PENDING_FILES))
            yield completed
    finally:
        for future in pending:
            future.cancel()
        pool.shutdown(wait=False, cancel_futures=True)


def _start_download(url: str, pool: Executor) -> Future[Download]:
    try:
        filesystem, path = files.get_filesystem(url)
    except InputError as error:
        failure: Future[Download] = Future()
        failure.set_exception(error)
        return failure
    if not filesystem.async_impl:
        return pool.submit(lambda: Download(files.read_bytes(url), {}))
    send_request = _get_http_file if is_http_url(url) else _get_object

    def retry_request(first_error: Exception) -> Download:
        errors = [first_error]

        def attempt_request() -> Download:
            if errors:  # the retry policy decides on it, as on any later one
                raise errors.pop()
            request = send_request(filesystem, path)
            return asyncio.run_coroutine_threadsafe(request, filesystem.loop).result()

        return call_with_retry(url, attempt_request)

    async def download() -> Download:
        """A request that succeeds needs no thread of `pool`."""
        try:
            return await send_request(filesystem, path)
        except Exception as error:
            return await asyncio.get_running_loop().run_in_executor(pool, retry_request, error)

    return asyncio.run_coroutine_threadsafe(download(), filesystem.loop)


async def _get_object(filesystem: Any, path: str) -> Download:
    # s3fs would first request the object's size, to decide whether to split the download.
    options = {"max_concurrency": 1} if hasattr(filesystem, "call_s3") else {}
    return Download(bytes(await filesystem._cat_file(path, **options)), {})


async def _get_http_file(filesystem: Any, url: str) -> Download:
    """fsspec's own reads drop the headers, which would then take a second request."""
    session = await filesystem.set_session()
    # As in fsspec's HEAD request, because a server's ETag may depend on the encoding.
    headers = filesystem.kwargs.get("headers", {}) | {"Accept-Encoding": "identity"}
    options = filesystem.kwargs | {"headers": headers}
    async with session.get(filesystem.encode_url(url), **options) as response:
        response.raise_for_status()
        return Download(await response.read(), response.headers)
