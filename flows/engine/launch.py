"""The entry point of the engine: all checks that precede a run, and then the run."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from copy import replace
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Unpack

from fastpyr.cluster.runner import Runner, connect
from fastpyr.errors import InputError
from fastpyr.flows.engine import outputs
from fastpyr.flows.engine.history import History
from fastpyr.flows.engine.job import Job
from fastpyr.flows.engine.listing import Listing, Selection, connect_dask_table
from fastpyr.flows.engine.mapping import collect_images
from fastpyr.flows.engine.options import JobOptions, RunOptions, get_cluster_options
from fastpyr.flows.engine.progress import ProgressMonitor, current_monitor
from fastpyr.flows.engine.run import JobRun, connect_workers
from fastpyr.flows.engine.summary import Summary
from fastpyr.flows.engine.tasks import TrialTask
from fastpyr.flows.engine.url_recovery import read_recorded_sources
from fastpyr.storage.io.outputs import resolve_output
from fastpyr.storage.io.refs import ImageRef, TableRow
from fastpyr.storage.jobs.journal import JobJournal
from fastpyr.storage.jobs.lease import Lease, acquire_lease
from fastpyr.storage.sources.resolution import Source, Sources, collect_locations
lazy from fastpyr.flows.engine.dry_run import estimate_job

MAX_TRIAL_IMAGES = 256


@dataclass
class ListedInputs:
    """The sources of a run, with their whole URLs, and the row of each file by its key."""

    sources: list[Source] = field(default_factory=list)
    rows: dict[str, TableRow | None] = field(default_factory=dict)


def run_job(
    job: Job[Any],
    source: Sources,
    *,
    selection: Selection | None = None,
    inputs: ListedInputs | None = None,
    **keywords: Unpack[JobOptions],
) -> Summary:
    """Run or resume `job`. What it lists is added to `inputs`."""
    start_time = time.monotonic()
    options = RunOptions.from_keywords(keywords)
    job = replace(job, output=resolve_output(job.output))
    locations = collect_locations(source)
    recorded_sources = outputs.check_output(job, options)
    checks_frame_options = selection is None and not recorded_sources
    selection = selection or job.get_selection(options.every)
    journal = JobJournal(job.output)
    monitor = current_monitor.get() or ProgressMonitor()
    with connect(**get_cluster_options(keywords)) as runner, ExitStack() as stack:
        stack.callback(monitor.freeze)
        if not options.dry_run:
            connect_dask_table(locations, runner)
        listing = Listing(locations, selection, recorded_sources)
        outputs.check_sources(job, listing.sources, [] if options.prune else recorded_sources)
        if checks_frame_options and listing.sources:
            outputs.check_frame_options(listing.sources, selection)
        if inputs is not None:
            inputs.sources += listing.sources
        if options.dry_run:
            return estimate_job(job, listing, options, runner.get_planned_slot_count())
        lease = stack.enter_context(
            acquire_lease(journal, lambda: monitor.get_progress().to_dict())
        )
        recorded_sources = outputs.check_output(job, options)  # another run may have ended
        has_shards = bool(journal.list_planned_ids() or journal.list_committed_ids())
        if options.overwrite if has_shards else job.requires_trial:
            _process_first_image(job, options, Listing(locations, selection), runner, lease)
        if options.overwrite and has_shards:
            outputs.delete_job(journal)
        history = _load_history(job, options, recorded_sources, listing.sources)
        with listing.start(history):
            listed_rows = inputs.rows if inputs else None
            run = JobRun(job, options, listing, history, runner, lease, listed_rows, monitor)
            run.process_new_images()
            run.remove_obsolete_images()
            return run.finish(start_time)


def list_job_images(
    job: Job[Any], source: Sources, runner: Runner, options: RunOptions
) -> list[ImageRef]:
    """Return the images of `source` with their sizes, named as they will be in the job's output."""
    recorded_sources = [] if options.overwrite else read_recorded_sources(job.output)
    listing = Listing(source, job.get_selection(options.every), recorded_sources)
    history = History(JobJournal(job.output), recorded_sources, listing.sources)
    if recorded_sources:
        history.load(lambda commits: ())
    return collect_images(runner, listing, sizes=True, history=history)


def _load_history(
    job: Job[Any],
    options: RunOptions,
    recorded_sources: Sequence[Source],
    sources: Sequence[Source],
) -> History:
    history = History(JobJournal(job.output), recorded_sources, sources)
    history.load(job.find_corrupt_shards)
    if not options.prune:
        outputs.check_not_moved(history, sources, options.every)
    return history


def _process_first_image(
    job: Job[Any], options: RunOptions, listing: Listing, runner: Runner, lease: Lease
) -> None:
    """Raise InputError unless the job succeeds on an image, which shows that it can start."""
    with listing.start():
        connect_workers(runner, listing, lease)
        refs = listing.expand_entries(runner, listing.iterate_entries(), False, options.timeout)
        first_failure = None
        for ref in islice(refs, MAX_TRIAL_IMAGES):
            ((_, cause),) = runner.run(TrialTask(job), [ref], timeout=options.timeout)
            if cause is None:
                return
            first_failure = first_failure or f"{ref.name!r}: {cause}"
    if first_failure is None:
        raise listing.make_empty_error()
    effect = "overwritten" if options.overwrite else "begun"
    raise InputError(
        f"the output was not {effect}, because the sources' first images all fail ({first_failure})"
    )
