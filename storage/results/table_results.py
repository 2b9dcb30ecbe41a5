"""Detections in a DataFrame or Parquet file, behind the interface of an output of `detect`."""

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
lazy import pyarrow.compute as pc

from fastpyr.core.boxes.detections import BOX_COLUMNS
from fastpyr.errors import InputError
from fastpyr.storage.io import files
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import Location, escape_invalid_utf8, redact_url, to_absolute_url
from fastpyr.storage.results.detections import Results
from fastpyr.storage.results.own_columns import conform_table
from fastpyr.storage.results.tables import DETECTIONS_SCHEMA, IMAGES_SCHEMA, build_images_table
from fastpyr.storage.sources.manifests import is_manifest_directory
from fastpyr.storage.sources.provenance import find_refs_by_path
from fastpyr.storage.sources.reading import read_sizes

logger = logging.getLogger(__name__)

type DetectionSource = Location | Any  # or a pandas or Dask DataFrame, or an Arrow table

DEFAULT_LABEL = "object"
_NUMBER_COLUMNS = ("score", *BOX_COLUMNS)
_USED_COLUMNS = (*DETECTIONS_SCHEMA.names, "path", "frame", "error", "result")


def is_detection_table(source: object) -> bool:
    """Return whether `source` is a table in memory, or a Parquet file or directory."""
    if not isinstance(source, str | os.PathLike):
        return hasattr(source, "columns")
    url = to_absolute_url(source)
    metadata = files.read_file_metadata(url) if os.fspath(source) else None
    if metadata is not None and metadata["type"] == "directory":
        return is_manifest_directory(url) and not files.exists(f"{url}/_job/job.json")
    return metadata is not None and redact_url(url).lower().endswith(".parquet")


def open_results(source: DetectionSource) -> Results:
    """Open an output of `detect`, or a table of detections."""
    if is_detection_table(source):
        return TableResults(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "the detections must be an output of `detect`, a DataFrame or a Parquet file; "
            f"got a {type(source).__name__}"
        )
    return Results(source)


class TableResults(Results):
    """One shard, whose images are those that have a row.

    `base` is the output that the `result` column names. Without one, `path` locates the images.
    """

    def __init__(self, source: DetectionSource) -> None:
        is_file = isinstance(source, str | os.PathLike)
        self.url = to_absolute_url(source) if is_file else "table"
        self._name = escape_invalid_utf8(redact_url(self.url)) if is_file else "the table"
        try:
            table = _read_parquet(self.url) if is_file else _convert_frame(source)
            self._table = self._validate_table(table)
            self._detections = conform_table(self._table, DETECTIONS_SCHEMA)
        except pa.ArrowException as error:
            raise InputError(f"cannot read the detections in {self._name}: {error}") from error
        self.has_labels = "label" in table.column_names
        self.image_names: list[str] = pc.unique(self._detections["image"]).to_pylist()
        self.base = self._open_base()
        base_aspects = self.base.aspects if self.base else {}
        labels = pc.unique(self._detections["label"]).to_pylist()
        self.aspects = {label: base_aspects.get(label) for label in labels} or dict(base_aspects)
        self.models = self.base.models if self.base else []
        self.sources = self.base.sources if self.base else []
        self.commits = []
        self.is_thresholded = False  # unknown, and the user's own choice

    def _validate_table(self, table: pa.Table) -> pa.Table:
        """Return the rows that have a box, with those of an image adjacent."""
        names = table.column_names
        if "image" not in names and "path" in names:
            table = table.append_column("image", table["path"])
        if "label" not in names:
            table = table.append_column("label", pa.repeat(DEFAULT_LABEL, len(table)))
        if "error" in names:  # failed images, from `map_detect` or `iter_detections`
            table = table.filter(table["error"].is_null())
        for name in "image", "label", *_NUMBER_COLUMNS:
            if name not in table.column_names:
                raise InputError(
                    f"{self._name} has no column {name!r}; detections need image, "
                    f"{', '.join(_NUMBER_COLUMNS)}"
                )
            if table[name].null_count:
                raise InputError(f"the column {name!r} of {self._name} has missing values")
        for name in _NUMBER_COLUMNS:
            values = table[name].cast(pa.float64()).to_numpy()
            if not np.isfinite(values).all() or (
                name in ("width", "height") and (values < 0).any()
            ):
                raise InputError(
                    f"the column {name!r} of {self._name} must have finite values, "
                    "and a size must not be negative"
                )
        codes = table["image"].cast(pa.string()).combine_chunks().dictionary_encode().indices
        return table.take(np.argsort(codes.to_numpy(), kind="stable"))

    def _open_base(self) -> Results | None:
        if "result" not in self._table.column_names:
            return None
        outputs = pc.unique(self._table["result"].cast(pa.string())).to_pylist()
        if len(outputs) != 1 or not outputs[0]:
            return None
        try:
            base = Results(outputs[0])
        except InputError as error:
            logger.warning("Locating the images by their paths, because %s", error)
            return None
        unknown_names = set(self.image_names)
        for images in base.iterate_tables("images", ["image"]):
            unknown_names.difference_update(images["image"].to_pylist())
        return None if unknown_names else base

    @cached_property
    def _refs(self) -> dict[str, ImageRef]:
        table = self._table
        first_rows = table.take(
            pc.index_in(pa.array(self.image_names, pa.string()), self._detections["image"])
        )
        names = table.column_names
        paths = first_rows["path" if "path" in names else "image"].cast(pa.string()).to_pylist()
        frames = [None] * len(paths)
        if "frame" in names:
            frames = first_rows["frame"].cast(pa.int64()).to_pylist()
        refs = find_refs_by_path(self.image_names, paths, frames)
        return {ref.name: ref for ref in refs}

    @cached_property
    def _images(self) -> pa.Table:
        if not self.image_names:
            return IMAGES_SCHEMA.empty_table()
        if self.base is not None:
            names = pa.array(self.image_names, pa.string())
            tables = self.base.iterate_tables("images")
            return pa.concat_tables(
                table.filter(pc.is_in(table["image"], names)) for table in tables
            )
        refs = list(self._refs.values())
        return build_images_table(
            [
                (ref, None, str(size)) if isinstance(size, ImageError) else (ref, size, None)
                for ref, size in zip(refs, read_sizes(refs), strict=True)
            ]
        )

    @property
    def summary(self) -> dict[str, Any]:
        errors = self._images.filter(self._images["error"].is_valid())
        failures = zip(errors["image"].to_pylist(), errors["error"].to_pylist(), strict=True)
        return {
            "images": len(self.image_names),
            "failed": len(errors),
            "failures": dict(failures),
            "worker_seconds": 0.0,
            "facts": {"detections": len(self._detections)},
        }

    def describe(self) -> dict[str, Any]:
        """Return the counts in the form that `fastpyr.info` gives for an output."""
        counts = {key: value for key, value in self.summary.items() if key != "facts"}
        return {"type": "result", "path": redact_url(self.url), **counts, **self.summary["facts"]}

    def iterate_tables(
        self, dataset: str = "detections", columns: Sequence[str] | None = None
    ) -> Iterator[pa.Table]:
        table = self._images if dataset == "images" else self._detections
        yield table if columns is None else table.select(columns)

    def find_refs(self, names: Collection[str]) -> dict[str, ImageRef]:
        if self.base is not None:
            return self.base.find_refs(names)
        return {name: self._refs[name] for name in names if name in self._refs}


def _read_parquet(url: str) -> pa.Table:
    filesystem, path = files.get_filesystem(url)
    dataset = pq.ParquetDataset(path, filesystem=filesystem)
    return dataset.read([name for name in dataset.schema.names if name in _USED_COLUMNS])


def _convert_frame(frame: Any) -> pa.Table:
    if isinstance(frame, pa.Table):
        return frame
    if hasattr(frame, "reset_index") and frame.index.name in ("image", "path"):
        frame = frame.reset_index(drop=frame.index.name in frame.columns)
    frame = frame[[name for name in frame.columns if name in _USED_COLUMNS]]
    if hasattr(frame, "__dask_graph__"):
        frame = frame.compute()
    return pa.table(frame)
