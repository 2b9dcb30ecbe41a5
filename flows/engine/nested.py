"""A runner inside a task of the user's own Dask graph, which survives images that crash."""

from collections.abc import Generator
from typing import Any

from distributed import get_client, get_worker

from fastpyr.cluster.runner import Runner


class NestedRunner(Runner):
    """Runs shards in this process or, if `is_isolated`, each in a child process."""

    def __init__(self, is_isolated: bool) -> None:
        super().__init__(workers=1)
        self._is_isolated = is_isolated

    def run(self, *arguments: Any, **options: Any) -> Generator[tuple[Any, Any]]:
        options["isolated"] = self._is_isolated
        return super().run(*arguments, **options)


def has_lost_worker(token: str) -> bool:
    """Return whether a worker has died under this task, or under another with the same `token`.

    Dask fails a task under which a few workers die, also if other tasks killed them. So after
    the first death, every task of the operation has to isolate its images.
    """
    try:
        task_key = get_worker().get_current_task()
    except ValueError, AttributeError:  # not a task of the distributed scheduler
        return False
    return bool(get_client().run_on_scheduler(_check_worker_losses, task_key, token))


def _check_worker_losses(task_key: Any, token: str, dask_scheduler: Any = None) -> bool:
    metadata_keys = ["fastpyr", f"lost-worker-{token}"]
    task = dask_scheduler.tasks.get(task_key)
    if task is not None and task.suspicious:
        dask_scheduler.set_metadata(metadata_keys, True)
    return bool(dask_scheduler.get_metadata(metadata_keys, False))
