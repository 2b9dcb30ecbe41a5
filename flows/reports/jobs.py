"""What the reports of all jobs share: counts, throughput and failures."""

from collections.abc import Mapping
from typing import Any

from fastpyr.flows.reports.page import Section, Table
from fastpyr.storage.jobs.journal import JobJournal


def get_job_metrics(metadata: Mapping[str, Any]) -> dict[str, object]:
    metrics = {"images": metadata["images"], "failed": metadata["failed"]}
    if seconds := metadata["worker_seconds"]:
        metrics["images per second per worker"] = round(metadata["images"] / seconds, 1)
    return metrics


def build_failure_sections(
    url: str, failure_count: int, failures: Mapping[str, str] | None = None
) -> list[Section]:
    """Return the section on failed images, if any. `failures` defaults to the journal's."""
    if not failure_count:
        return []
    groups = (
        [failures] if failures else (commit.failures for commit in JobJournal(url).read_commits())
    )
    rows = (row for group in groups for row in group.items())
    return [Section("Failures", table=Table.from_rows(("image", "cause"), rows, failure_count))]
