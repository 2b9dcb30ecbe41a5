"""The interface of a resumable job. `launch.run_job` executes one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fastpyr.cluster.runner import Runner
from fastpyr.core.imaging.image_source import prepare_image
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.spec import LevelRange, PyramidSpec
from fastpyr.flows.engine.listing import Selection
from fastpyr.flows.engine.mapping import Outcome, make_batches
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.io.refs import ImageData, ImageRef, RequiredLevels
from fastpyr.storage.jobs.journal import Commit, Shard
from fastpyr.storage.sources.identity import get_base_name
from fastpyr.storage.sources.reading import read_images
from fastpyr.storage.sources.resolution import Source
from fastpyr.storage.sources.signatures import Signature


def get_pyramid(image: ImageData, spec: PyramidSpec, level_range: LevelRange) -> Pyramid:
    """Return the pyramid that a store gave, or build one from pixels."""
    if isinstance(image, Pyramid):
        return image
    return Pyramid.from_image(prepare_image(image, spec.reads_planes), spec, level_range)


@dataclass(frozen=True)
class FinishContext:
    """The inputs of `Job.finish_output`, and the images that fail in it."""

    commits: Sequence[Commit]
    runner: Runner
    sources: Sequence[Source]  # with their whole URLs
    timeout: float
    failures: dict[str, str] = field(default_factory=dict)  # cause by image name


@dataclass(frozen=True, eq=False)
class Job[T](ABC):
    """A job is sent to each worker once, where it processes, writes and removes images.

    An image that changed or failed is planned into a new shard, and then removed from its old one.
    """

    kind: ClassVar[str]
    requires_sizes: ClassVar[bool] = False  # whether `group_images` gets sizes or errors
    requires_pixels: ClassVar[bool] = False  # whether a store is unusable as a source

    output: str

    @property
    def task_name(self) -> str:
        """The name of the job's tasks in Dask's dashboard, which cuts a name at a hyphen."""
        name = f"fastpyr {self.kind} {get_base_name(self.output)}"
        return "_".join(re.findall(r"[^\W_]+", name))

    @property
    def requires_trial(self) -> bool:
        """Whether a new output is begun only after the job has succeeded on one image."""
        return False

    @abstractmethod
    def get_settings(self) -> dict[str, Any]:
        """Return all that determines the output, as JSON. A run with other settings is refused."""

    def get_version_1_settings(self) -> dict[str, Any]:
        """Return the settings as format version 1 recorded them."""
        return self.get_settings()

    def get_metadata(self) -> dict[str, Any]:
        """Return JSON to record for readers of the output."""
        return {}

    @abstractmethod
    def get_required_levels(self) -> RequiredLevels:
        """Return the levels that a store must have to be a source."""

    @property
    def reads_planes(self) -> bool:
        """Whether `process_image` takes an `ImageSource` where it would otherwise get RGB."""
        return any(spec.reads_planes for spec, _ in self.get_required_levels())

    def read_images(
        self, refs: Sequence[ImageRef], signatures: dict[str, Signature | None] | None = None
    ) -> Iterator[ImageData | ImageError]:
        return read_images(refs, self.get_required_levels(), self.reads_planes, signatures)

    def get_selection(self, every: int) -> Selection:
        return Selection(self.get_required_levels(), every)

    def group_images(
        self,
        refs: Iterator[ImageRef],
        placements: Sequence[Any],
        max_shard_size: int | None,
        suggest_shard_size: Callable[[], int],
    ) -> Iterator[tuple[Sequence[ImageRef], Any]]:
        """Yield each new shard's images and placement. `placements` are those of earlier shards."""
        for batch in make_batches(refs, lambda: max_shard_size or suggest_shard_size()):
            yield batch, None

    def begin_output(self) -> None:  # noqa: B027 (an optional hook)
        """Prepare the output, before a run first changes it."""

    @abstractmethod
    def process_image(self, ref: ImageRef, image: ImageData) -> T:
        """Process one image. An InputError ends the job; any other exception fails the image."""

    @abstractmethod
    def write_shard(self, shard: Shard, outcomes: Iterator[Outcome[T]]) -> dict[str, Any]:
        """Write a shard's files, perhaps not for the first time. Return `Commit.value`."""

    @abstractmethod
    def remove_images(self, shard: Shard, commit: Commit) -> dict[str, Any]:
        """Remove `commit.dropped_names` from a shard's files, idempotently. Return its value.

        If `commit.image_count` is 0, the files may be partial and `shard.refs` may be empty.
        """

    def is_outdated(self, commit: Commit) -> bool:
        """Return whether a shard's files have an earlier schema, which `remove_images` upgrades."""
        return False

    @abstractmethod
    def find_corrupt_shards(self, commits: Sequence[Commit]) -> Collection[str]:
        """Return the IDs of shards whose files are missing or corrupt."""

    @abstractmethod
    def finish_output(self, context: FinishContext) -> dict[str, Any]:
        """Complete the output after a run has changed it. Return details for the summary."""

    def verify_finished_output(self) -> None:  # noqa: B027 (an optional hook)
        """Raise InputError if files that `finish_output` wrote are missing or corrupt."""
