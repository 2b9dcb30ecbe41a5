"""Whether a job may use an output with its sources, and deletion of an earlier job."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from fastpyr.core.common.settings import describe_differences
from fastpyr.errors import InputError
from fastpyr.flows.engine.history import History
from fastpyr.flows.engine.job import Job
from fastpyr.flows.engine.listing import Selection
from fastpyr.flows.engine.options import RunOptions
from fastpyr.flows.engine.url_recovery import read_recorded_sources
from fastpyr.storage.io import outputs
from fastpyr.storage.io.urls import escape_invalid_utf8, redact_url
from fastpyr.storage.jobs.journal import HEADER_PATH, JobJournal
from fastpyr.storage.jobs.records import CorruptRecordError
from fastpyr.storage.results.job_files import check_kind_change, list_job_files
from fastpyr.storage.sources import identity
from fastpyr.storage.sources.inline_images import INLINE
from fastpyr.storage.sources.listing import find_files, get_kind
from fastpyr.storage.sources.resolution import IMAGE, Source, is_directory_container

REMEDY = "choose another output, or pass --overwrite to start again"
MOVE_SAMPLE_SIZE = 16  # files of a new source that are compared with a recorded one
MAX_MOVE_COMPARISONS = 16  # sources


def make_header(job: Job[Any], sources: Sequence[Source], every: int) -> dict[str, Any]:
    header = {
        "kind": job.kind,
        "settings": job.get_settings(),
        "every": every,
        "about": job.get_metadata(),
        "sources": [source.to_record() for source in sources],
    }
    return dict(json.loads(json.dumps(header)))  # as it will compare when it is read back


def check_output(job: Job[Any], options: RunOptions) -> list[Source]:
    """Raise InputError unless `job` may write its output. Return the sources to resume, if any."""
    journal = JobJournal(outputs.check_output_directory(job.output, HEADER_PATH))
    output_name = escape_invalid_utf8(redact_url(journal.output))
    if options.overwrite:
        check_kind_change(journal.output, job.kind)
    try:
        recorded = journal.read_header()
    except CorruptRecordError:
        if options.overwrite:
            return []
        raise
    if options.overwrite:
        return []
    if recorded is None:
        if journal.list_planned_ids():
            raise CorruptRecordError(f"{journal.output}/{HEADER_PATH}", "it is missing")
        return []
    if recorded.get("deleting"):
        raise InputError(f"{output_name} was being overwritten; pass --overwrite again")
    if not journal.list_planned_ids() and not journal.list_committed_ids():
        return []
    if recorded["kind"] != job.kind:
        raise InputError(f"{output_name} is the output of `{recorded['kind']}`; {REMEDY}")
    settings = job.get_version_1_settings() if recorded["version"] == 1 else job.get_settings()
    changes = describe_differences(
        recorded["settings"] | {"every": recorded["every"]},
        json.loads(json.dumps(settings)) | {"every": options.every},
    )
    if changes:
        raise InputError(
            f"{output_name} was made with other settings ({'; '.join(changes)}); {REMEDY}"
        )
    return list(map(Source.from_record, recorded["sources"]))


def check_sources(job: Job[Any], sources: Sequence[Source], retained: Sequence[Source]) -> None:
    """Raise InputError for sources that the job cannot use beside the `retained` ones."""
    if job.requires_pixels and any(map(is_directory_container, sources)):
        raise InputError(f"{job.kind} reads images, and one of its sources is a store")
    all_sources = [*retained, *sources]
    stores = [source for source in all_sources if is_directory_container(source)]
    if not stores:
        return
    locator = identity.Locator([job.output, *(source.root for source in all_sources)])
    output_location = locator.compute_location(job.output)
    store_names: dict[str, str] = {}  # by the location of a store's source
    for store in stores:
        if locator.compute_location(store.root) == output_location:
            raise InputError(f"{store.display_name} is both a source and the output")
        for origin in read_recorded_sources(store.root):
            store_names[locator.compute_location(origin.url)] = store.display_name
    for source in all_sources:
        if store_name := store_names.get(locator.compute_location(source.url)):
            raise InputError(
                f"the store {store_name} has the images of {source.display_name}, so an output "
                f"with both sources would count them twice; {REMEDY}"
            )


def check_frame_options(sources: Sequence[Source], selection: Selection) -> None:
    """Raise InputError if an option would be ignored, because no source can have a video."""
    every = selection.every
    if every > 1 and not any(map(_may_have_video, sources)):
        raise InputError(f"every selects video frames, but the sources have no video; got {every}")
    if selection.time_range is not None and not any(
        is_directory_container(source) or _may_have_video(source) for source in sources
    ):
        raise InputError("start and end select video frames, but the sources have no video")


def _may_have_video(source: Source) -> bool:
    if is_directory_container(source):
        return False
    source_files = find_files(source, Counter())
    return any(get_kind(source, file) not in (IMAGE, INLINE) for file in source_files)


def check_not_moved(history: History, sources: Sequence[Source], every: int) -> None:
    """Raise InputError if a new source is a recorded one that was moved, which would be doubled."""
    current_names = {source.display_name for source in sources}
    recorded_names = {source.display_name for source in history.recorded_sources}
    new_sources = [source for source in sources if source.display_name not in recorded_names]
    omitted_sources = [
        source for source in history.recorded_sources if source.display_name not in current_names
    ]
    locate = history.locator.compute_location
    for source in new_sources[:MAX_MOVE_COMPARISONS] if omitted_sources else ():
        if source.table is not None:
            continue
        sample = list(islice(find_files(source, Counter()), MOVE_SAMPLE_SIZE))
        for omitted in omitted_sources[:MAX_MOVE_COMPARISONS]:
            locations = {locate(omitted.root), locate(source.root)}
            if omitted.kind != source.kind or len(locations) == 1:
                continue
            for file in sample:
                name = escape_invalid_utf8(omitted.prefix + file.name).rstrip("/")
                former_file = file._replace(url=omitted.root + file.url.removeprefix(source.root))
                key = identity.compute_key(name, former_file, get_kind(source, file), every)
                keys = key, identity.add_columns_digest(key, file.row)
                if file.url.startswith(source.root) and any(map(history.has_key, keys)):
                    raise InputError(
                        f"{source.display_name} is a copy of {omitted.display_name}, whose results "
                        "are in the output; use that path (a symbolic link will do), or pass "
                        "--prune to process the copy in its place"
                    )


def delete_job(journal: JobJournal) -> None:
    """Delete the files that an earlier job recorded, and its records except the header."""
    names = list_job_files(journal.output)
    with suppress(CorruptRecordError):  # a corrupt header prevents a resume too
        if (header := journal.read_header()) is not None:
            journal.write_header(header | {"deleting": True})
    journal.mark_unfinished()
    outputs.delete_files(journal.output, names)
    journal.delete_records()
    outputs.delete_temporary_files(journal.output)


def merge_sources(recorded: Sequence[Source], current: Sequence[Source]) -> list[Source]:
    """Return the recorded sources followed by the new ones, each once."""
    sources = {source.display_name: source for source in [*recorded, *current]}
    return list(sources.values())
