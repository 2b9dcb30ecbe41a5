"""Remote reads start before they are needed, and hold a bounded number of bytes."""

import threading
from collections import Counter

import fsspec
import numpy as np
import pytest

from fastpyr.errors import InputError
from fastpyr.storage.io import files, read_ahead
from fastpyr.storage.io.block_cache import MAX_BLOCKS_AHEAD, PrefetchingCache
from fastpyr.storage.io.read_ahead import download_files
from tests.helpers.servers import serve_http, wait_until

CONTENT = np.random.default_rng(0).bytes(10_000)


def test_downloads_overlap_and_keep_their_order():
    barrier = threading.Barrier(3, timeout=60)

    def respond_with_two_others(request):
        barrier.wait()
        return request.path.encode()

    with serve_http(respond_with_two_others) as url:
        futures = download_files(f"{url}/{index}" for index in range(12))
        assert [future.result().content for future in futures] == [b"/%d" % i for i in range(12)]


def test_pending_downloads_stay_within_the_byte_limit(monkeypatch):
    monkeypatch.setattr(read_ahead, "MAX_PENDING_BYTES", 3 * len(CONTENT))
    with serve_http(lambda request: CONTENT) as url:
        started_urls = []
        urls = (started_urls.append(url) or f"{url}/{index}" for index in range(20))
        pending_counts = [len(started_urls) - n for n, _ in enumerate(download_files(urls), 1)]
    assert max(pending_counts[read_ahead.INITIAL_PENDING_FILES :]) == 3


def test_each_download_fails_or_is_retried_on_its_own(tmp_path):
    request_counts = Counter()

    def respond(request):
        request_counts[request.path] += 1
        if request.path == "/missing":
            return 404
        return 503 if request_counts[request.path] == 1 else CONTENT

    memory_url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe_file(memory_url, CONTENT)
    with serve_http(respond) as url:
        urls = [f"{url}/missing", "unknown://a", f"{url}/busy", memory_url]
        missing, invalid, *others = download_files(urls)
    assert isinstance(missing.exception(), FileNotFoundError)
    assert isinstance(invalid.exception(), InputError)
    assert [future.result().content for future in others] == [CONTENT] * 2
    assert request_counts == {"/missing": 1, "/busy": 2}


def test_remote_file_fetches_ahead_of_a_sequential_reader():
    ranges = []

    def respond(request):
        ranges.append(request.headers["Range"])
        return CONTENT

    with serve_http(respond) as url, files.open_file(f"{url}/a", block_size=1000) as file:
        assert file.read(500) + file.read(10) == CONTENT[:510]
        wait_until(lambda: "bytes=1000-1999" in ranges)
        assert file.read(20_000) == CONTENT[510:]


def test_block_cache_serves_any_range_from_few_blocks():
    cache = PrefetchingCache(300, lambda start, stop: CONTENT[start:stop], len(CONTENT))
    rng = np.random.default_rng(0)
    for start, length in rng.integers((10_100, 4000), size=(100, 2)).tolist():
        assert cache._fetch(start, start + length) == CONTENT[start : start + length]
        assert len(cache._blocks) <= MAX_BLOCKS_AHEAD + 2


def test_block_cache_requests_a_failed_block_again():
    errors = [ConnectionError()]

    def fetch(start, stop):
        if start == 1000 and errors:
            raise errors.pop()
        return CONTENT[start:stop]

    cache = PrefetchingCache(1000, fetch, len(CONTENT))
    with pytest.raises(ConnectionError):
        cache._fetch(0, 2000)
    assert cache._fetch(0, 2000) == CONTENT[:2000]
