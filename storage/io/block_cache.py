"""The cache of an open remote file, which fetches blocks ahead of a sequential reader.

fsspec's own background cache is one block deep, and never recovers from a failed fetch.
"""

from concurrent.futures import Future, ThreadPoolExecutor

from fsspec.caching import BaseCache, Fetcher, register_cache

MAX_BLOCKS_AHEAD = 4
SEQUENTIAL_FRACTION = 1 / 8  # of a block; a reader that has advanced this far is sequential


class PrefetchingCache(BaseCache):  # type: ignore[misc]
    """Fetches one block ahead, and one more each time that the reader has had to wait."""

    name = "fastpyr-prefetching"

    def __init__(self, blocksize: int, fetcher: Fetcher, size: int) -> None:
        super().__init__(blocksize, fetcher, size)
        self._pool = ThreadPoolExecutor(MAX_BLOCKS_AHEAD + 1)
        self._blocks: dict[int, Future[bytes]] = {}  # by index
        self._depth = 1
        self._run_start = 0  # the offset at which the reader last jumped to another block

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._blocks.clear()

    def _fetch(self, start: int | None, stop: int | None) -> bytes:
        position = start or 0
        stop = self.size if stop is None else min(stop, self.size)
        parts = []
        while position < stop:
            offset = position % self.blocksize
            length = min(stop - position, self.blocksize - offset)
            parts.append(self._get_block(position)[offset : offset + length])
            position += length
        return b"".join(parts)

    def _get_block(self, position: int) -> bytes:
        index = position // self.blocksize
        if index not in self._blocks:
            self._run_start = position
            self._depth = 1
        elif not self._blocks[index].done():
            self._depth = min(self._depth + 1, MAX_BLOCKS_AHEAD)
        is_sequential = position - self._run_start >= SEQUENTIAL_FRACTION * self.blocksize
        for needed_index in range(index, index + 1 + is_sequential * self._depth):
            self._request_block(needed_index)
        # The previous block stays, for a parser that steps back across a boundary.
        for unused_index in self._blocks.keys() - range(index - 1, index + 1 + self._depth):
            self._blocks.pop(unused_index).cancel()
        if self._blocks[index].exception() is not None:
            return self._blocks.pop(index).result()  # raises; a retry requests the block again
        return self._blocks[index].result()

    def _request_block(self, index: int) -> None:
        start = index * self.blocksize
        if index not in self._blocks and start < self.size:
            stop = min(start + self.blocksize, self.size)
            self._blocks[index] = self._pool.submit(self.fetcher, start, stop)


register_cache(PrefetchingCache)
