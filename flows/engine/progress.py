"""Shard sizing and progress display."""

import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from math import ceil
from typing import Any, Self
from weakref import WeakKeyDictionary

from tqdm import tqdm

from fastpyr.cluster.runner import Runner

logger = logging.getLogger(__name__)

INITIAL_SHARD_SIZE = 16  # images, before any has been timed
MAX_SHARD_SIZE = 20_000
MAX_GROWTH_FACTOR = 16
MIN_SHARD_SECONDS = 0.5
MAX_SHARD_SECONDS = 10.0  # seconds
MAX_SHARDS_PER_SECOND = 100  # well within one scheduler's capacity
LOG_INTERVAL = 10.0  # seconds


@dataclass(frozen=True)
class JobProgress:
    """How far a job is.

    Attributes
    ----------
    done : int
        The images that are finished, including those of earlier runs and those that failed.
    failed : int
        The images that have failed in this run.
    total : int or None
        All images; an estimate while archives are unopened, and None while it is unknown.
    rate : float or None
        Images a second in this run; None until a shard has finished.
    seconds_left : float or None
        The remaining time at that rate.
    """

    done: int = 0
    failed: int = 0
    total: int | None = None
    rate: float | None = None

    @property
    def seconds_left(self) -> float | None:
        if self.total is not None and self.done >= self.total:
            return 0.0
        return (self.total - self.done) / self.rate if self.total and self.rate else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "done": self.done,
            "failed": self.failed,
            "total": self.total,
            "rate": self.rate,
            "seconds_left": self.seconds_left,
        }

    def __str__(self) -> str:
        count = f"{self.done:,} of {self.total:,}" if self.total else f"{self.done:,}"
        parts = [f"{count} images", f"{self.failed:,} failed"]
        if self.rate:
            parts.append(f"{self.rate:,.1f} a second")
        if self.seconds_left is not None:
            parts.append(f"{tqdm.format_interval(self.seconds_left)} left")
        return ", ".join(parts)


class ProgressMonitor:
    """Gives other threads the progress of the current run."""

    def __init__(self) -> None:
        self.get_progress: Callable[[], JobProgress] = JobProgress
        self.begun_output: str | None = None  # the last output that a run began to change

    def freeze(self) -> None:
        """Keep the last progress, and release the run."""
        progress = self.get_progress()
        self.get_progress = lambda: progress


current_monitor: ContextVar[ProgressMonitor | None] = ContextVar("monitor", default=None)
_sizer_start_times: WeakKeyDictionary[ShardSizer, float] = WeakKeyDictionary()
_sizer_lock = threading.Lock()


class ShardSizer:
    """Sizes shards by time. They grow with the job's age, so its last ones add little latency.

    Concurrent jobs queue equally many shards. All take the youngest job's age, so that their shards
    are equally long, and they get equal shares of a cluster.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        with _sizer_lock:
            _sizer_start_times[self] = time.monotonic()
        self._recent_timings: deque[tuple[int, float]] = deque(maxlen=4)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with _sizer_lock:
            del _sizer_start_times[self]

    def add_timing(self, image_count: int, seconds: float) -> None:
        self._recent_timings.append((image_count, seconds))

    def suggest_size(self, total: int | None = None) -> int:
        """Return the size for the next shard of a job with `total` images."""
        slot_count = self._runner.get_slot_count()
        size = float(INITIAL_SHARD_SIZE)
        if self._recent_timings:
            with _sizer_lock:
                age = time.monotonic() - max(_sizer_start_times.values(), default=0.0)
            target_seconds = max(MIN_SHARD_SECONDS, age / 20, slot_count / MAX_SHARDS_PER_SECOND)
            image_count, seconds = map(sum, zip(*self._recent_timings, strict=True))
            size = min(target_seconds, MAX_SHARD_SECONDS) * image_count / max(seconds, 1e-6)
            # Files that fail at once say little about those that follow.
            size = min(size, MAX_GROWTH_FACTOR * image_count, MAX_SHARD_SIZE)
        if total:
            size = min(size, total / slot_count)
        return max(1, ceil(size))


class Progress:
    """Shows a bar on a terminal, and otherwise logs periodically. It is silent without a title."""

    def __init__(self, title: str | None, get_total: Callable[[], int | None]) -> None:
        self._title = title
        self._get_total = get_total
        self._done_count = 0
        self._failed_count = 0
        self._start_time = time.monotonic()
        self._last_log_time = self._start_time
        is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            desc=title,
            unit=" images",
            smoothing=0.05,
            delay=0.5,
            leave=False,
            disable=not (title and is_interactive) or current_monitor.get() is not None,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, image_count: int, failed_count: int = 0) -> None:
        self._done_count += image_count
        self._failed_count += failed_count
        total = self._get_total()
        if total:
            total = max(total, self._done_count)
        if not self._bar.disable:
            self._bar.total = total
            if self._failed_count:
                self._bar.set_postfix_str(f"{self._failed_count:,} failed", refresh=False)
            self._bar.update(image_count)
        elif self._title and time.monotonic() - self._last_log_time > LOG_INTERVAL:
            self._log_progress(total)

    def _log_progress(self, total: int | None) -> None:
        self._last_log_time = time.monotonic()
        rate = self._done_count / (self._last_log_time - self._start_time)
        progress = JobProgress(self._done_count, self._failed_count, total, rate)
        logger.info("%s: %s", self._title, progress)
