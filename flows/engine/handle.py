"""`fastpyr.submit`: a job in the background, and its handle."""

import atexit
import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any, Concatenate

from fastpyr.cluster.executors import cancel_event
from fastpyr.errors import InputError
from fastpyr.flows.engine.progress import JobProgress, ProgressMonitor, current_monitor
from fastpyr.flows.engine.summary import Summary
from fastpyr.storage.io.outputs import resolve_output
from fastpyr.storage.io.urls import Location, escape_invalid_utf8, redact_url
lazy from fastpyr.storage.results.dataframes import Result, open_result

logger = logging.getLogger(__name__)


class JobHandle:
    """A job that `submit` started. Its driver is a thread of this process.

    Attributes
    ----------
    output : str
        The path or URL of the job's output.

    Examples
    --------
    >>> handle = fastpyr.submit(fastpyr.detect, "photos", "out", client=client)
    >>> handle.get_progress().seconds_left
    >>> summary = handle.result()
    """

    def __init__(self, run_job: Callable[[], Summary], output: str) -> None:
        self.output = output
        self._name = escape_invalid_utf8(redact_url(output))
        self._monitor = ProgressMonitor()
        self._cancel_event = threading.Event()
        self._future: Future[Summary] = Future()
        self._thread = threading.Thread(
            target=self._run, args=[run_job], name="fastpyr-job", daemon=True
        )
        atexit.register(self._cancel_at_exit)
        self._thread.start()

    def _run(self, run_job: Callable[[], Summary]) -> None:
        cancel_event.set(self._cancel_event)
        current_monitor.set(self._monitor)
        try:
            self._future.set_result(run_job())
        except BaseException as error:
            if isinstance(error, CancelledError) and self._cancel_event.is_set():
                self._future.cancel()
            else:
                logger.warning("The job of %s has failed: %s", self._name, error)
                self._future.set_exception(error)
        finally:
            atexit.unregister(self._cancel_at_exit)

    def _cancel_at_exit(self) -> None:
        if self.cancel():
            logger.warning("Python is exiting, so %s is unfinished; submit it again", self._name)

    def result(self, timeout: float | None = None) -> Summary:
        """Wait up to `timeout` seconds for the job, and return its summary or raise its error.

        Raises
        ------
        TimeoutError
            If the job is still running. It continues.
        concurrent.futures.CancelledError
            If the job was cancelled.
        """
        return self._future.result(timeout)

    def done(self) -> bool:
        """Return whether the job has finished, failed or been cancelled."""
        return self._future.done()

    def cancelled(self) -> bool:
        """Return whether `cancel` stopped the job before it finished."""
        return self._future.cancelled()

    def cancel(self) -> bool:
        """Stop the job, and wait until it has released its output. The same call resumes it.

        Returns
        -------
        bool
            False if the job had already finished or failed.
        """
        self._cancel_event.set()
        self._thread.join()
        return self.cancelled()

    def get_progress(self) -> JobProgress:
        """Return the job's counts, rate and remaining time."""
        return self._monitor.get_progress()

    def open_partial_result(self) -> Result:
        """Return the detections and images that a `detect` job has committed so far."""
        while not (self.done() or self._monitor.begun_output == self.output):
            self._thread.join(0.05)
        if self.done() and not self.cancelled():
            self.result()  # raises the job's error
        return open_result(self.output, partial=True)

    def __repr__(self) -> str:
        state = "running"
        if self.cancelled():
            state = "cancelled"
        elif self.done():
            state = "failed" if self._future.exception() else "finished"
        return f"<JobHandle {self._name}: {state}; {self.get_progress()}>"


def submit[**P](
    job: Callable[Concatenate[Any, Location, P], Summary],
    source: Any,
    output: Location,
    *arguments: P.args,
    **options: P.kwargs,
) -> JobHandle:
    """Start a job in the background, and return at once.

    Parameters
    ----------
    job : callable
        `fastpyr.detect`, `fastpyr.cache`, `fastpyr.mine` or `fastpyr.extract`.
    source, output, **options
        The job's arguments. An invalid one is raised by the handle's `result`.

    Returns
    -------
    JobHandle
        It reports progress, cancels the job, and waits for its summary.

    Examples
    --------
    >>> handle = fastpyr.submit(fastpyr.detect, "photos", "out", client=client)
    >>> handle.cancel()
    >>> fastpyr.submit(fastpyr.detect, "photos", "out", client=client).result()
    """
    if not callable(job):
        raise InputError(f"job must be a function such as fastpyr.detect; got {job!r}")
    url = resolve_output(output)
    return JobHandle(lambda: job(source, url, *arguments, **options), url)
