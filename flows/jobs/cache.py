"""`fastpyr cache`: keep the pyramids of a collection in a Zarr store."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, Unpack

import pyarrow as pa

from fastpyr.core.channels.registry import ChannelsLike, resolve_channels
from fastpyr.core.common.arrays import Size
from fastpyr.core.common.settings import describe_differences
from fastpyr.core.detectors.base import Detector
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.grid_schedule import adapt_schedule
from fastpyr.core.pyramid.spec import LevelRange, PyramidSpec
from fastpyr.errors import InputError
from fastpyr.flows.engine.job import FinishContext, Job, get_pyramid
from fastpyr.flows.engine.launch import ListedInputs, run_job
from fastpyr.flows.engine.mapping import Outcome
from fastpyr.flows.engine.options import JobOptions, check_flag
from fastpyr.flows.engine.summary import Summary
from fastpyr.flows.jobs.default_model import choose_default_model
from fastpyr.flows.jobs.models import check_reads_pyramid, collect_models, make_detector_options
from fastpyr.storage.io.outputs import resolve_output
from fastpyr.storage.io.pixel_checksums import compute_pixel_checksum
from fastpyr.storage.io.refs import ImageData, ImageRef, RequiredLevels
from fastpyr.storage.io.urls import Location
from fastpyr.storage.jobs.journal import Commit, JobJournal, Shard
from fastpyr.storage.models.files import ModelLike, load_model
from fastpyr.storage.models.lambdas import Lambdas, read_lambdas
from fastpyr.storage.pyramid_store import catalog, index, verification
from fastpyr.storage.pyramid_store.blocks import Block, blank_rows, write_block
from fastpyr.storage.pyramid_store.layout import FORMAT, StoreLayout, get_bucket
from fastpyr.storage.pyramid_store.source import check_required_levels, read_layout
from fastpyr.storage.sources.resolution import Sources
from fastpyr.storage.zarr.hierarchy import read_format

MAX_FAILURES_PER_SHARD = 1024


def cache(
    source: Sources,
    output: Location,
    *,
    model: ModelLike | Sequence[ModelLike] | None = None,
    exact: bool = False,
    octaves_only: bool = False,
    min_height: float | None = None,
    max_height: float | None = None,
    channels: ChannelsLike | None = None,
    lambdas: Lambdas | None = None,
    **options: Unpack[JobOptions],
) -> Summary:
    """Store, for each image of `source`, every pyramid level that the models read.

    Parameters
    ----------
    source : path, URL, or iterable of them
        As for `detect`, except a store.
    output : path or URL
        A new or empty directory, or this job's earlier store.
    model : str, path, Detector, or sequence of them
        Models with equal pyramid settings. By default, the bundled model that an existing
        store was made for, or else that of `load_model`.
    exact : bool
        Compute every level instead of approximating some.
    octaves_only : bool
        Store only the computed levels' cells, from which readers derive all levels.
    min_height, max_height : float, optional
        The range of object heights to store levels for, in pixels.
    channels, lambdas : optional
        Channels and power-law exponents that replace the models' own.
    every, overwrite, prune, dry_run, shard_size, timeout, workers, scheduler, cluster, client
        As for `detect`. `prune` also erases the channels of the images that it removes.

    Returns
    -------
    Summary
        Counts of images, bytes, failures, missing images and skipped files.

    Examples
    --------
    >>> fastpyr.cache("photos", "photos.zarr", octaves_only=True)
    >>> fastpyr.detect("photos.zarr", "out")
    """
    detector_options = make_detector_options(None, 0.0, exact, min_height, max_height)
    if model is None:
        url = resolve_output(output)
        overwrite = bool(options.get("overwrite"))
        model = choose_default_model(url, [] if overwrite else [url], {}, overwrite=overwrite)
    detectors = [load_model(item).configured(**detector_options) for item in collect_models(model)]
    layout = _make_layout(detectors)
    spec = layout.spec
    if channels is not None:
        channel_type = resolve_channels(channels)
        spec = PyramidSpec(channel_type, adapt_schedule(spec.schedule, channel_type))
    if lambdas is not None and not spec.schedule.approximated:
        raise InputError("lambdas applies to approximated levels, and this pyramid has none")
    if (channels is not None or lambdas is not None) and spec.schedule.approximated:
        spec = replace(spec, lambdas=read_lambdas(lambdas, spec.channels))
    layout = StoreLayout(spec, layout.level_range, check_flag("octaves_only", octaves_only))
    return run_job(CacheJob(resolve_output(output), layout), source, **options)


def fill_cache(
    source: Sources,
    store_url: str,
    detectors: Sequence[Detector],
    inputs: ListedInputs,
    **options: Unpack[JobOptions],
) -> Summary:
    """Add the images of `source` to a store. An existing store keeps its layout."""
    layout = _make_layout(detectors)
    if read_format(store_url) == FORMAT:
        check_required_levels(store_url, [(layout.spec, layout.level_range)])
        layout = replace(read_layout(store_url), spec=layout.spec)
    return run_job(CacheJob(store_url, layout), source, inputs=inputs, **options)


def _make_layout(detectors: Sequence[Detector]) -> StoreLayout:
    for detector in detectors:
        check_reads_pyramid(detector, "a pyramid store")
    spec = detectors[0].spec
    for detector in detectors[1:]:
        if mismatches := describe_differences(spec.to_dict(), detector.spec.to_dict()):
            raise InputError(f"the models need different stores: {'; '.join(mismatches)}")
    return StoreLayout(
        spec, reduce(LevelRange.union, (detector.level_range for detector in detectors))
    )


def _parse_block(placement: Sequence[int]) -> Block:
    height, width, first_row, row_count = placement
    return Block((height, width), first_row, row_count)


class _CachedImage(NamedTuple):
    pyramid: Pyramid
    pixel_checksum: int


@dataclass(frozen=True, eq=False)
class CacheJob(Job[_CachedImage]):
    """A shard is one block of the store. Images without a readable size get no placement."""

    kind = "cache"
    requires_sizes = True
    requires_pixels = True

    layout: StoreLayout

    def get_settings(self) -> dict[str, Any]:
        return self.layout.to_dict()

    def get_required_levels(self) -> RequiredLevels:
        return []

    @property
    def reads_planes(self) -> bool:
        return self.layout.spec.reads_planes

    def group_images(
        self,
        refs: Iterator[ImageRef],
        placements: Sequence[Any],
        max_shard_size: int | None,
        suggest_shard_size: Callable[[], int],
    ) -> Iterator[tuple[Sequence[ImageRef], Any]]:
        next_rows: dict[Size, int] = defaultdict(int)
        for bucket, first_row, _ in map(_parse_block, filter(None, placements)):
            next_rows[bucket] = max(
                next_rows[bucket], first_row + self.layout.get_block_length(bucket)
            )
        pending_refs: dict[Size | None, list[ImageRef]] = defaultdict(list)

        def allocate_block(bucket: Size | None) -> tuple[Sequence[ImageRef], Any]:
            members = pending_refs.pop(bucket)
            if bucket is None:
                return members, None
            first_row = next_rows[bucket]
            next_rows[bucket] += self.layout.get_block_length(bucket)
            return members, [*bucket, first_row, len(members)]

        for ref in refs:
            ref_bucket = None if ref.error or ref.size is None else get_bucket(ref.size)
            capacity = (
                self.layout.get_block_length(ref_bucket) if ref_bucket else MAX_FAILURES_PER_SHARD
            )
            pending_refs[ref_bucket].append(ref)
            if len(pending_refs[ref_bucket]) in (capacity, max_shard_size):
                yield allocate_block(ref_bucket)
        yield from map(allocate_block, list(pending_refs))

    def begin_output(self) -> None:
        index.begin_store(self.output, self.layout)

    def process_image(self, ref: ImageRef, image: ImageData) -> _CachedImage:
        assert not isinstance(image, Pyramid), "the job requires pixels"
        pyramid = get_pyramid(image, self.layout.spec, self.layout.level_range)
        pyramid.release_image()  # a pyramid is lazy, and its errors must fail only this image
        return _CachedImage(pyramid, compute_pixel_checksum(image))

    def write_shard(
        self, shard: Shard, outcomes: Iterator[Outcome[_CachedImage]]
    ) -> dict[str, Any]:
        checksums = []

        def iterate_pyramids() -> Iterator[Pyramid | None]:
            for outcome in outcomes:
                pyramid, checksum = outcome.value or (None, None)
                checksums.append(checksum)
                yield pyramid

        if shard.placement is None:
            list(iterate_pyramids())
            return {"files": {}}
        block = _parse_block(shard.placement)
        file_sizes = write_block(self.output, self.layout, block, iterate_pyramids())
        return {"files": file_sizes, "pixels": checksums}

    def remove_images(self, shard: Shard, commit: Commit) -> dict[str, Any]:
        if shard.placement is None:
            return {"files": {}}
        block = _parse_block(shard.placement)
        if not commit.image_count:
            return {"files": blank_rows(self.output, self.layout, block, range(block.length))}
        dropped_names = set(commit.dropped_names)
        offsets = [offset for offset, ref in enumerate(shard.refs) if ref.name in dropped_names]
        if all(commit.value["pixels"][offset] is None for offset in offsets):
            return dict(commit.value)  # the rows of failed images are blank already
        return {**commit.value, "files": blank_rows(self.output, self.layout, block, offsets)}

    def find_corrupt_shards(self, commits: Sequence[Commit]) -> Collection[str]:
        malformed_ids = {commit.id for commit in commits if not _is_well_formed(commit)}
        commits = [commit for commit in commits if commit.id not in malformed_ids]
        expected_sizes = {
            name: None if commit.is_retracting else size
            for commit in commits
            for name, size in commit.value["files"].items()
        }
        corrupt_names = verification.find_corrupt_files(self.output, self.layout, expected_sizes)
        return malformed_ids | {
            commit.id for commit in commits if not corrupt_names.isdisjoint(commit.value["files"])
        }

    def finish_output(self, context: FinishContext) -> dict[str, Any]:
        journal = JobJournal(self.output)
        bucket_tables: dict[Size, list[pa.Table]] = defaultdict(list)
        failed_refs = []
        byte_count = 0
        for commit in context.commits:
            refs = journal.read_shard(commit.id).refs if commit.image_count else []
            failed_refs += [
                ref._replace(error=commit.failures[ref.name])
                for ref in refs
                if ref.name in commit.failures
            ]
            if commit.placement:
                bucket_tables[_parse_block(commit.placement).bucket].append(
                    _make_catalog(commit, refs)
                )
            if commit.image_count:
                byte_count += sum(commit.value["files"].values())
        buckets = {
            bucket: pa.concat_tables(bucket_tables[bucket]) for bucket in sorted(bucket_tables)
        }
        failures = catalog.build_table(map(catalog.build_entry, failed_refs))
        details = {"bytes": byte_count}
        index.finish_store(self.output, self.layout, buckets, failures, details)
        return details

    def verify_finished_output(self) -> None:
        verification.verify_store_index(self.output)


def _is_well_formed(commit: Commit) -> bool:
    has_checksums = commit.placement is None or isinstance(commit.value.get("pixels"), list)
    return has_checksums and isinstance(commit.value.get("files"), dict)


def _make_catalog(commit: Commit, refs: Sequence[ImageRef]) -> pa.Table:
    """Return the catalog entries of the rows of a block that are not blank."""
    first_row = _parse_block(commit.placement).first_row
    blank_names = {*commit.dropped_names, *commit.failures}
    return catalog.build_table(
        catalog.build_entry(ref, first_row + offset, commit.value["pixels"][offset])
        for offset, ref in enumerate(refs)
        if ref.name not in blank_names
    )
