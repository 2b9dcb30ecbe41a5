"""`fastpyr info`: describe and verify a store, a result, a mined set, a model or labels."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fastpyr.errors import InputError
from fastpyr.storage.io import files
from fastpyr.storage.io.formats import CorruptDataError, translate_format_errors
from fastpyr.storage.io.urls import redact_url, to_absolute_url
from fastpyr.storage.jobs.journal import Commit, JobJournal
from fastpyr.storage.jobs.lease import read_running_progress
from fastpyr.storage.labels.formats import LABEL_SUFFIXES
from fastpyr.storage.labels.summary import describe_labels
from fastpyr.storage.models.files import ModelLike, describe_model, list_bundled_models, load_model
from fastpyr.storage.pyramid_store.layout import FORMAT as STORE_FORMAT
from fastpyr.storage.pyramid_store.source import read_layout
from fastpyr.storage.pyramid_store.verification import find_corrupt_files, verify_store_index
from fastpyr.storage.results import extracts, mined_sets
from fastpyr.storage.results.detections import Results, find_corrupt_shards, format_part_name
from fastpyr.storage.zarr.hierarchy import REPAIR_ADVICE, read_format, read_manifest

_TYPES_BY_JOB_KIND = {
    "detect": "result",
    "cache": STORE_FORMAT,
    "mine": mined_sets.FORMAT,
    "extract": extracts.FORMAT,
}
_SUMMARY_KEYS = ("images", "failed", "missing", "skipped", "failures", "worker_seconds")


@dataclass(frozen=True, repr=False)
class Info:
    """The description that `info` returns, as JSON values. `info["type"]` says what it is of."""

    metadata: Mapping[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.metadata[name]

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `fastpyr info --json` prints."""
        return dict(self.metadata)

    def __repr__(self) -> str:
        return "\n".join(_format_lines(self.metadata))


def _format_lines(metadata: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in metadata.items():
        if isinstance(value, list) and value and isinstance(value[0], Mapping):
            items = value if name == "classes" else map(_format_value, value)  # a block per class
            value = {str(number): item for number, item in enumerate(items, 1)}
        if isinstance(value, Mapping) and value:
            yield f"{indent}{_format_value(name)}:"
            yield from _format_lines(value, indent + "  ")
        else:
            yield f"{indent}{_format_value(name)}: {_format_value(value)}"


def _format_value(value: object) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:.6g}"
        case str():
            return value if value.isprintable() else repr(value)
        case Mapping() if value:
            return ", ".join(f"{_format_value(key)} {_format_value(value[key])}" for key in value)
        case list() | tuple() if value:
            # A thousands separator would look like the list's separator.
            items = (str(item) if type(item) is int else _format_value(item) for item in value)
            return ", ".join(items)
        case None:
            return "not set"
    return "none"


def info(path: ModelLike) -> Info:
    """Describe a pyramid store, a result of `detect`, a mined set, a model or labels.

    Parameters
    ----------
    path
        A path or URL, the name of a bundled model, or a `Detector`.

    Returns
    -------
    Info
        Its sources, counts, failures and settings; while its job is running, the progress.

    Raises
    ------
    InputError
        If a record of the output, or a file of a finished output, is missing or corrupt.

    Examples
    --------
    >>> fastpyr.info("pedestrian")["type"]
    'model'
    """
    if isinstance(path, str | os.PathLike) and path not in list_bundled_models():
        if not os.fspath(path):
            raise InputError("path must not be empty")
        url = to_absolute_url(path)
        metadata = files.read_file_metadata(url)
        if metadata is None:
            raise InputError(f"{redact_url(url)} does not exist")
        if metadata["type"] == "directory":
            with translate_format_errors(redact_url(url), "an output of fastpyr"):
                description = _describe_output(url)
            return Info(description or _describe_label_directory(url))
        if redact_url(url).lower().endswith(LABEL_SUFFIXES):
            return Info(describe_labels(url))
    return Info({"type": "model"} | describe_model(load_model(path)))


def _describe_output(url: str) -> dict[str, Any] | None:
    """Return the description of a job's output, or None if `url` is not one."""
    journal = JobJournal(url)
    header = journal.read_header()
    if header is None and journal.list_planned_ids():
        raise CorruptDataError(f"{redact_url(url)} is damaged: it has lost _job/job.json")
    output_type = read_format(url) if header is None else _TYPES_BY_JOB_KIND[header["kind"]]
    if output_type is None:
        run = _describe_run(journal)  # a job writes its header only with its first shard
        starting_job = {"type": "job", "path": redact_url(url), "finished": False}
        return starting_job | run if run["running"] else None
    metadata = {"type": output_type, "path": redact_url(url), "finished": True}
    commits = list(journal.read_commits())
    if header is not None:
        metadata |= _describe_job(journal, header, commits)
    if metadata["finished"]:
        if output_type == STORE_FORMAT:
            return metadata | _describe_store(url, commits)
        if output_type == mined_sets.FORMAT:
            metadata |= _describe_mined_set(url, commits)
        elif output_type == extracts.FORMAT:
            extracts.verify_extraction(url, commits)
        else:
            metadata["models"] = Results(url).models
            _check_parts(url, Results.DATASETS, commits)
    if header is not None:
        metadata["settings"] = header["settings"]
    return metadata


def _describe_label_directory(url: str) -> dict[str, Any]:
    try:
        return describe_labels(url)
    except InputError as error:
        raise InputError(
            f"{redact_url(url)} is no store, result, mined set or model, nor valid labels: {error}"
        ) from None


def _describe_job(
    journal: JobJournal, header: Mapping[str, Any], commits: list[Commit]
) -> dict[str, Any]:
    shard_ids = {*journal.list_planned_ids(), *(commit.id for commit in commits)}
    for shard_id in shard_ids:
        if not journal.is_shard_intact(shard_id):
            raise _build_corrupt_file_error(journal.output, f"_job/shards/{shard_id}.json")
    sources = [f"{source['root']}/{source['pattern']}".rstrip("/") for source in header["sources"]]
    image_count = sum(commit.image_count for commit in commits)
    summary = journal.read_summary()
    if summary is None:
        return {"finished": False, "sources": sources, "images": image_count} | _describe_run(
            journal
        )
    if image_count != summary["images"]:
        raise CorruptDataError(
            f"{redact_url(journal.output)} has lost a commit record: {REPAIR_ADVICE}"
        )
    counts = {key: summary[key] for key in _SUMMARY_KEYS if key in summary}
    return {"sources": sources, **counts, **summary["facts"]}


def _describe_run(journal: JobJournal) -> dict[str, Any]:
    progress = read_running_progress(journal)
    return {"running": False} if progress is None else {"running": True, "progress": progress}


def _check_parts(url: str, datasets: tuple[str, ...], commits: list[Commit]) -> None:
    if shard_ids := find_corrupt_shards(url, datasets, commits):
        raise _build_corrupt_file_error(url, format_part_name(shard_ids[0]))


def _build_corrupt_file_error(url: str, name: str) -> CorruptDataError:
    return CorruptDataError(
        f"{redact_url(url)} is damaged ({name} is missing or corrupt): {REPAIR_ADVICE}"
    )


def _describe_mined_set(url: str, commits: list[Commit]) -> dict[str, Any]:
    mined_sets.verify_mined_set(url)
    _check_parts(url, (mined_sets.CANDIDATES_DATASET,), commits)
    manifest = read_manifest(url, mined_sets.FORMAT)
    keys = "negatives", "kind", "label", "shape", "spec"
    return {key: manifest[key] for key in (*keys, *manifest.keys() & {"classes"})}


def _describe_store(url: str, commits: list[Commit]) -> dict[str, Any]:
    verify_store_index(url)
    layout = read_layout(url)
    file_sizes: dict[str, int] = {}
    for commit in commits:
        if commit.image_count:
            file_sizes |= commit.value["files"]
    if corrupt_names := find_corrupt_files(url, layout, file_sizes):
        raise _build_corrupt_file_error(url, min(corrupt_names))
    manifest = read_manifest(url, STORE_FORMAT)
    return {
        "bytes": manifest["bytes"],
        "channels": list(layout.spec.channels.names),
        **layout.to_dict(),
        "buckets": manifest["buckets"],
    }
