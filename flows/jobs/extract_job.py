"""The job behind `fastpyr extract`."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import pyarrow as pa

from fastpyr.core.common.arrays import UInt8Array
from fastpyr.flows.engine.job import FinishContext, Job
from fastpyr.flows.engine.mapping import Outcome
from fastpyr.flows.jobs.extract_refs import EncodedImage
from fastpyr.flows.jobs.extract_rendering import crop_box, draw_boxes, encode_jpeg
from fastpyr.flows.jobs.extract_videos import FrameEncoder, write_videos
from fastpyr.storage.io import files
from fastpyr.storage.io.outputs import delete_files
from fastpyr.storage.io.refs import ImageData, ImageRef, RequiredLevels
from fastpyr.storage.io.urls import is_remote
from fastpyr.storage.jobs.journal import Commit, JobJournal, Shard
from fastpyr.storage.results import detections as results
from fastpyr.storage.results import extracts
from fastpyr.storage.results.extract_ownership import UNOWNED_PATHS, list_owned_paths
from fastpyr.storage.results.extracts import (
    INDEX_DATASET,
    INDEX_SCHEMA,
    PACKETS_DATASET,
    Box,
    Extraction,
    Product,
    list_extracted_paths,
)
from fastpyr.storage.sources.video_frames import get_frame_info


class _Rendering(NamedTuple):
    extraction: Extraction
    contents: list[bytes]  # of each of its files
    frame: UInt8Array | None = None  # for a video, in place of `contents`


@dataclass(frozen=True, eq=False)
class ExtractJob(Job[_Rendering]):
    kind = "extract"

    product: Product
    settings: dict[str, Any]
    labels: Sequence[str]  # their order gives their colors

    @property
    def _datasets(self) -> list[str]:
        has_videos = self.product is Product.DRAWING
        return [INDEX_DATASET, PACKETS_DATASET] if has_videos else [INDEX_DATASET]

    def get_settings(self) -> dict[str, Any]:
        return self.settings

    def get_required_levels(self) -> RequiredLevels:
        return ()

    def process_image(self, ref: ImageRef, image: ImageData) -> _Rendering:
        extraction = Extraction.from_ref(ref)
        if isinstance(image, EncodedImage):
            return _Rendering(extraction, [image.content])
        rgb = cast(UInt8Array, image)
        if extraction.product is Product.CROPS:
            crops = [crop_box(rgb, box) for box in extraction.boxes]
            return _Rendering(extraction, list(map(encode_jpeg, crops)))
        if extraction.product is not Product.COPY:
            rgb = draw_boxes(rgb, extraction.boxes, self.labels)
        if extraction.product is Product.VIDEO_FRAME:
            return _Rendering(extraction, [], rgb)
        return _Rendering(extraction, [encode_jpeg(rgb)])

    def write_shard(self, shard: Shard, outcomes: Iterator[Outcome[_Rendering]]) -> dict[str, Any]:
        index_rows: list[dict[str, Any]] = []
        encoder = FrameEncoder()

        def iterate_files() -> Iterator[tuple[str, bytes]]:
            for outcome in outcomes:
                if outcome.error is None:
                    extraction, contents, frame = outcome.value
                    index_rows.extend(_build_index_rows(outcome.value))
                    if frame is None:
                        yield from zip(extraction.list_paths(), contents, strict=True)
                    else:
                        encoder.add_frame(extraction, frame)

        def write_file(file: tuple[str, bytes]) -> None:
            # A sync would cost more than a crop. A rerun finds a lost file by its size.
            path, content = file
            files.write_bytes(f"{self.output}/{path}", content, durable=False)

        map_files = files.map_concurrently if is_remote(self.output) else map
        list(map_files(write_file, iterate_files()))
        tables = {INDEX_DATASET: pa.Table.from_pylist(index_rows, INDEX_SCHEMA)}
        if PACKETS_DATASET in self._datasets:
            tables[PACKETS_DATASET] = encoder.to_table()
        unwritten_paths = list_extracted_paths(shard.refs) - {row["file"] for row in index_rows}
        value = results.write_parts(self.output, shard.id, tables)
        return value | {UNOWNED_PATHS: sorted(unwritten_paths)}

    def remove_images(self, shard: Shard, commit: Commit) -> dict[str, Any]:
        """Remove only the rows: a later shard may have written files with the same names."""
        value = results.remove_rows(self.output, self._datasets, shard, commit.dropped_names)
        return value | {UNOWNED_PATHS: commit.value.get(UNOWNED_PATHS, [])}

    def find_corrupt_shards(self, commits: Sequence[Commit]) -> Collection[str]:
        return extracts.find_corrupt_shards(self.output, commits)

    def finish_output(self, context: FinishContext) -> dict[str, Any]:
        self._delete_obsolete_files(context.commits)
        commits = [commit for commit in context.commits if commit.image_count]
        file_count = sum(commit.value[INDEX_DATASET]["rows"] for commit in commits)
        if PACKETS_DATASET not in self._datasets:
            return {"files": file_count}
        video_sizes = write_videos(self.output, commits)
        file_count -= sum(commit.value[PACKETS_DATASET]["rows"] for commit in commits)
        return {"files": file_count + len(video_sizes), "video_bytes": video_sizes}

    def verify_finished_output(self) -> None:
        extracts.verify_videos(self.output)

    def _delete_obsolete_files(self, commits: Sequence[Commit]) -> None:
        """Delete the files of removed images, except those that a remaining image has."""
        journal = JobJournal(self.output)
        shard_ids = [commit.id for commit in commits if commit.dropped_names]
        current_paths: set[str] = set()
        for commit in commits if shard_ids else ():
            current_paths |= list_extracted_paths(journal.read_committed_refs(commit))
        for shard_id in shard_ids:
            if paths := list_owned_paths(self.output, shard_id) - current_paths:
                delete_files(self.output, paths)
                commit = journal.read_commit(shard_id)
                unowned_paths = sorted(paths.union(commit.value.get(UNOWNED_PATHS, ())))
                value = commit.value | {UNOWNED_PATHS: unowned_paths}
                journal.write_commit(replace(commit, value=value))


def _build_index_rows(rendering: _Rendering) -> Iterator[dict[str, Any]]:
    """Yield a row for each file, or for a video's frame, with its highest-scoring box."""
    extraction = rendering.extraction
    image_fields: dict[str, Any] = {"image": extraction.source.name}
    if frame := get_frame_info(extraction.source):
        image_fields |= {"video": frame.video, "frame": frame.frame, "time": frame.time}
    box_count = 1 if extraction.product is Product.CROPS else len(extraction.boxes)
    for index, path in enumerate(extraction.list_paths()):
        row = image_fields | {"file": path, "detections": box_count}
        if rendering.contents:
            row["bytes"] = len(rendering.contents[index])
        if extraction.boxes:
            row |= _get_box_fields(extraction.boxes[index])
        yield row


def _get_box_fields(box: Box) -> dict[str, Any]:
    return {
        "label": box.label,
        "score": box.score,
        "x": box.x,
        "y": box.y,
        "width": box.width,
        "height": box.height,
        "probability": box.probability,
    }
