"""A mined set: hard negatives as a Zarr dataset that xarray opens."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa

from fastpyr.core.boxes.detections import BOX_COLUMNS, Detections
from fastpyr.core.common.arrays import Array, Int32Array, UInt8Array
from fastpyr.core.training.hard_negatives import DEFAULT_MAX_OVERLAP, NO_NEGATIVES, Negatives
from fastpyr.storage.io import files
from fastpyr.storage.io.formats import CorruptDataError, translate_format_errors
from fastpyr.storage.io.outputs import delete_files
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import Location, redact_url, to_absolute_url
from fastpyr.storage.labels.reviews import Review
from fastpyr.storage.pyramid_store import catalog
from fastpyr.storage.pyramid_store.index import ROOT_FILES
from fastpyr.storage.results.tables import build_detections_table
from fastpyr.storage.zarr.hierarchy import (
    REPAIR_ADVICE,
    HierarchyWriter,
    mark_unfinished,
    read_array,
    read_format,
    read_manifest,
    verify_hierarchy,
)
from fastpyr.storage.zarr.metadata import NODE_FILE_PATTERN

FORMAT = "mined set"
CANDIDATES_DATASET = "_candidates"
_FEATURES_TYPE = pa.struct({"shape": pa.list_(pa.int32()), "values": pa.large_binary()})
_ARRAY_NAMES = ("image", "score", "box", "level", "window", "features", "edge", "label")
_ARRAY_FILE_PATTERN = re.compile(f"(?:{'|'.join(_ARRAY_NAMES)})/{NODE_FILE_PATTERN}")
FILE_PATTERN = re.compile("|".join([*map(re.escape, ROOT_FILES), _ARRAY_FILE_PATTERN.pattern]))


@dataclass(frozen=True, eq=False)
class MinedSet:
    """Negatives in descending order of score, and the model whose features they hold."""

    negatives: Negatives
    kind: str
    label: str
    spec: Mapping[str, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one window's features."""
        return self.negatives.features.shape[1:]


def is_mined_set(location: Location) -> bool:
    """Return whether `location` has the manifest of a mined set."""
    return read_format(to_absolute_url(location)) == FORMAT


def _compute_checksum(negatives: Negatives) -> str:
    """Return a hash of all arrays, which detects chunks that belong to different runs."""
    checksum = hashlib.sha256("\0".join(negatives.images.tolist()).encode())
    for values in negatives.scores, negatives.boxes, negatives.windows, negatives.features:
        checksum.update(np.ascontiguousarray(values).data)
    return checksum.hexdigest()


def begin_mined_set(url: str) -> None:
    """Mark a new or existing mined set as unfinished."""
    mark_unfinished(url, {"format": FORMAT})


def build_candidates_table(
    candidates: Sequence[tuple[str, Detections, Sequence[UInt8Array]]],
) -> pa.Table:
    """Return the table that a shard commits: its images' detections, each with its window.

    An entry has an image's name, its detections, and the features of the first few of those.
    """
    window_arrays = [detections.windows for _, detections, _ in candidates]
    windows = np.concatenate(window_arrays or [NO_NEGATIVES.windows])
    table = build_detections_table([(name, detections) for name, detections, _ in candidates])
    column = pa.FixedSizeListArray.from_arrays(windows.ravel(), windows.shape[1])
    table = table.append_column("window", column)
    if not any(features for _, _, features in candidates):
        return table
    records: list[dict[str, Any] | None] = []
    for _, detections, features in candidates:
        records += [{"shape": values.shape, "values": values.tobytes()} for values in features]
        records += [None] * (len(detections) - len(features))
    return table.append_column("features", pa.array(records, _FEATURES_TYPE))


def iterate_candidate_features(
    table: pa.Table, min_score: float
) -> Iterator[tuple[str, Int32Array, float, UInt8Array]]:
    """Yield the image, window, score and features of each such row that has features."""
    if "features" not in table.column_names:
        return
    rows = table.filter(table["features"].is_valid())
    rows = rows.filter(rows["score"].to_numpy() >= min_score)
    for row in rows.select(["image", "window", "score", "features"]).to_pylist():
        features = np.frombuffer(row["features"]["values"], np.uint8)
        window = np.array(row["window"], np.int32)
        yield row["image"], window, row["score"], features.reshape(row["features"]["shape"])


def select_candidates(table: pa.Table, min_score: float) -> Negatives:
    """Return the rows of a candidates table that score at least `min_score`, without features."""
    table = table.filter(table["score"].to_numpy() >= min_score)
    windows = table["window"].combine_chunks()
    return Negatives(
        table["image"].to_numpy(),
        table["score"].to_numpy(),
        np.column_stack([table[name] for name in BOX_COLUMNS]),
        windows.flatten().to_numpy().reshape(-1, windows.type.list_size),
        np.zeros((len(table), 0), np.uint8),
    )


def _merge_classes(classes: Sequence[MinedSet]) -> MinedSet:
    """Concatenate the classes. Their features become flat rows, padded with zeros."""
    row_length = max(prod(mined_set.shape) for mined_set in classes)
    column_count = max(mined_set.negatives.windows.shape[1] for mined_set in classes)
    parts = []
    for mined_set in classes:
        negatives = mined_set.negatives
        features = negatives.features.reshape(len(negatives), prod(mined_set.shape))
        windows = _pad_columns(negatives.windows, column_count)
        parts.append(
            replace(negatives, windows=windows, features=_pad_columns(features, row_length))
        )
    label = ", ".join(mined_set.label for mined_set in classes)
    return MinedSet(Negatives.concatenate(parts), "multi", label, classes[0].spec)


def _pad_columns(rows: Array, column_count: int) -> Array:
    return np.pad(rows, ((0, 0), (0, column_count - rows.shape[1])))


def _describe_class(mined_set: MinedSet) -> dict[str, Any]:
    return {
        "label": mined_set.label,
        "kind": mined_set.kind,
        "negatives": len(mined_set.negatives),
        "shape": mined_set.shape,
        "window_fields": mined_set.negatives.windows.shape[1],
    }


def _split_classes(merged: MinedSet, records: Sequence[Mapping[str, Any]]) -> list[MinedSet]:
    """Invert `_merge_classes`, given each class's `_describe_class`."""
    classes = []
    start = 0
    for record in records:
        count = record["negatives"]
        rows = merged.negatives[start : start + count]
        start += count
        features = rows.features[:, : prod(record["shape"])].reshape(count, *record["shape"])
        windows = rows.windows[:, : record["window_fields"]]
        negatives = replace(rows, windows=windows.copy(), features=features.copy())
        classes.append(MinedSet(negatives, record["kind"], record["label"], merged.spec))
    return classes


def write_mined_set(url: str, classes: Sequence[MinedSet], origins: Iterable[ImageRef]) -> None:
    """Write the negatives of each class, with a catalog of `origins`, their images' sources."""
    mined_set = classes[0] if len(classes) == 1 else _merge_classes(classes)
    catalog.write_catalog(url, catalog.build_table(map(catalog.build_entry, origins)))
    negatives = mined_set.negatives
    if len(mined_set.shape) == 3:
        feature_dimensions = ["channel", "y", "x"]
    else:
        feature_dimensions = [f"axis_{index}" for index in range(len(mined_set.shape))]
    writer = HierarchyWriter(url)
    writer.add_array("image", ["negative"], negatives.images.astype(object))
    writer.add_array("score", ["negative"], negatives.scores, coordinates="image")
    writer.add_array("edge", ["edge"], np.array(BOX_COLUMNS))
    writer.add_array("box", ["negative", "edge"], negatives.boxes)
    writer.add_array("level", ["negative"], negatives.windows[:, 0])
    writer.add_array("window", ["negative", "window_field"], negatives.windows)
    writer.add_array("features", ["negative", *feature_dimensions], negatives.features)
    class_entries = {}
    if len(classes) > 1:
        labels = np.array([entry.label for entry in classes], object)
        counts = [len(entry.negatives) for entry in classes]
        writer.add_array("label", ["negative"], labels.repeat(counts))
        class_entries["classes"] = list(map(_describe_class, classes))
    written_names = writer.flush()
    # The last chunks of an earlier, larger set may hold the features of pruned images.
    other_names = files.list_files(url).keys() - written_names
    delete_files(url, filter(_ARRAY_FILE_PATTERN.fullmatch, other_names))
    writer.finish(
        {
            "format": FORMAT,
            "kind": mined_set.kind,
            "label": mined_set.label,
            "spec": mined_set.spec,
            "negatives": len(negatives),
            "shape": mined_set.shape,
            "checksum": _compute_checksum(negatives),
            **class_entries,
        }
    )


def read_mined_set(location: Location, *, finished: bool = True) -> MinedSet:
    """Return a whole mined set, with its checksum verified.

    With `finished=False`, a set that is being updated gives the negatives of its last finished run.
    """
    url = to_absolute_url(location)
    manifest = read_manifest(url, FORMAT, finished=finished)
    names = ("image", "score", "box", "window", "features")
    with translate_format_errors(redact_url(url), f"a {FORMAT}"):
        negatives = Negatives(*(read_array(url, name) for name in names))
        if _compute_checksum(negatives) != manifest["checksum"]:
            raise CorruptDataError(
                f"{redact_url(url)} is damaged (its checksum does not match): {REPAIR_ADVICE}"
            )
        return MinedSet(negatives, manifest["kind"], manifest["label"], manifest["spec"])


def read_mined_classes(
    location: Location, review: Review | None = None, *, finished: bool = True
) -> list[MinedSet]:
    """Return the negatives of each class of a mined set, except those that `review` marks."""
    url = to_absolute_url(location)
    classes = [read_mined_set(url, finished=finished)]
    if records := read_manifest(url, FORMAT, finished=finished).get("classes"):
        with translate_format_errors(redact_url(url), f"a {FORMAT}"):
            classes = _split_classes(classes[0], records)
    if not review:
        return classes
    origins = read_origins(url)
    for index, mined_set in enumerate(classes):
        negatives = mined_set.negatives
        is_marked = review.find_marked_boxes(
            mined_set.label, origins, negatives.images, negatives.boxes, DEFAULT_MAX_OVERLAP
        )
        classes[index] = replace(mined_set, negatives=negatives[~is_marked])
    return classes


def verify_mined_set(url: str) -> None:
    """Raise InputError unless a mined set is finished, and all of its Zarr dataset is intact."""
    verify_hierarchy(url, read_manifest(url, FORMAT))
    catalog.read_catalog(url)


def read_origins(location: Location) -> dict[str, ImageRef]:
    """Return a reference to the pixels of each image of a mined set, by name."""
    url = to_absolute_url(location)
    entries = catalog.iterate_entries(catalog.read_catalog(url))
    refs = (catalog.build_stored_ref(url, entry) for entry in entries)
    return {ref.name: catalog.get_original_ref(ref) for ref in refs}
