"""What a job reports when it ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from fastpyr.storage.io.urls import escape_invalid_utf8

MAX_SHOWN_FAILURES = 10
MAX_SHOWN_EXTENSIONS = 10


@dataclass(frozen=True, repr=False)
class Summary:
    """The result of `detect`, `cache` or `mine`. It can be passed wherever its output's path can.

    Attributes
    ----------
    kind, output : str
        The job's name, and its output's path or URL.
    images, failed : int
        The images in the output, and those among them that failed.
    processed : int
        The images that this run processed.
    seconds, worker_seconds : float
        This run's wall-clock time, and the time spent on all shards of the output.
    shards : int
        The shards in the output.
    failures : dict of str to str
        The cause for each of the first failed images.
    facts : dict
        Counts that depend on the kind of job, such as ``"detections"``.
    missing : int
        The images in the output whose inputs this run did not find or could not examine.
    skipped : dict of str to int
        The files in the sources that were not read, by extension.

    Examples
    --------
    >>> summary = fastpyr.detect("photos", "out")
    >>> summary.images, summary.failed
    (288, 0)
    """

    kind: str
    output: str
    images: int
    failed: int
    processed: int
    seconds: float
    worker_seconds: float
    shards: int
    failures: dict[str, str] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    missing: int = 0
    skipped: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            kind=record["kind"],
            output=record["output"],
            images=record["images"],
            failed=record["failed"],
            processed=record["processed"],
            seconds=record["seconds"],
            worker_seconds=record["worker_seconds"],
            shards=record["shards"],
            failures=record["failures"],
            details=record["facts"],
            missing=record.get("missing", 0),
            skipped=record.get("skipped", {}),
        )

    def to_record(self) -> dict[str, Any]:
        """Return the summary as the journal stores it."""
        return {
            "kind": self.kind,
            "output": self.output,
            "images": self.images,
            "failed": self.failed,
            "processed": self.processed,
            "seconds": self.seconds,
            "worker_seconds": self.worker_seconds,
            "shards": self.shards,
            "failures": dict(self.failures),
            "missing": self.missing,
            "skipped": dict(self.skipped),
            "facts": dict(self.details),
        }

    def to_dict(self) -> dict[str, Any]:
        """Return the summary as `--json` prints it, with the job's own counts at the top level."""
        record = self.to_record()
        del record["facts"]
        return record | self.details

    def __fspath__(self) -> str:
        return self.output

    def __repr__(self) -> str:
        counts = [_format_count(self.images, "images")]
        counts += [
            _format_count(value, name.replace("_", " "))
            for name, value in self.details.items()
            if type(value) is int
        ]
        if self.failed:
            counts.append(f"{self.failed:,} failed")
        if self.processed < self.images:
            progress = f"{self.images - self.processed:,} were done already"
        else:
            progress = f"{self.processed / self.seconds:,.1f} images a second"
        lines = [
            f"{escape_invalid_utf8(self.output)}: {', '.join(counts)} "
            f"({self.seconds:,.1f} s, {progress})"
        ]
        lines += [f"  {name!r}: {cause}" for name, cause in self.failures.items()]
        if self.failed > len(self.failures):
            lines.append(f"  and {self.failed - len(self.failures):,} more")
        if self.missing:
            lines.append(
                f"  missing from the sources: {_format_count(self.missing, 'images')}; "
                "their results are kept until --prune"
            )
        if self.skipped:
            lines.append(f"  skipped: {format_skipped(self.skipped)}")
        return "\n".join(lines)


def _format_count(count: int, plural_noun: str) -> str:
    return f"{count:,} {plural_noun.removesuffix('s') if count == 1 else plural_noun}"


def format_skipped(counts: Mapping[str, int]) -> str:
    """Return the counts of skipped files as text, most frequent extension first."""
    extensions = sorted(counts, key=lambda extension: (-counts[extension], extension))
    parts = []
    for extension in extensions[:MAX_SHOWN_EXTENSIONS]:
        label = extension if extension.isprintable() else repr(extension)
        parts.append(f"{counts[extension]:,} {label or 'without an extension'}")
    if other_count := sum(counts[extension] for extension in extensions[MAX_SHOWN_EXTENSIONS:]):
        parts.append(f"{other_count:,} others")
    return ", ".join(parts)
