"""The groups and coordinates that turn a store's blocks into a labeled dataset."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from fastpyr.core.common.arrays import Array, Size
from fastpyr.storage.pyramid_store.catalog import CATALOG_FILE, write_catalog
from fastpyr.storage.pyramid_store.layout import (
    FORMAT,
    StoreLayout,
    format_bucket_name,
    format_level_name,
)
from fastpyr.storage.zarr.hierarchy import MANIFEST_FILE, HierarchyWriter, mark_unfinished
from fastpyr.storage.zarr.metadata import METADATA_FILE, NODE_FILE_PATTERN

ROOT_FILES = (METADATA_FILE, MANIFEST_FILE, CATALOG_FILE)


def get_file_pattern(buckets: Iterable[Size]) -> re.Pattern[str]:
    """Return a pattern that matches exactly the relative paths of a store with these buckets."""
    level = r"level_-?\d+(?:/(?:channels|cells|scale|computed|y|x|rows|columns))?"
    bucket_child = f"(?:/(?:image|height|width|written|{level}))?"
    nodes = [
        "channel",
        "low",
        "step",
        *(format_bucket_name(bucket) + bucket_child for bucket in buckets),
    ]
    root_file = "|".join(map(re.escape, ROOT_FILES))
    return re.compile(f"{root_file}|(?:{'|'.join(nodes)})/{NODE_FILE_PATTERN}")


def begin_store(url: str, layout: StoreLayout) -> None:
    """Mark a new or existing store as unfinished."""
    mark_unfinished(url, {"format": FORMAT, **layout.to_dict()})


def finish_store(
    url: str,
    layout: StoreLayout,
    buckets: Mapping[Size, pa.Table],
    failed_entries: pa.Table,
    metadata: Mapping[str, Any],
) -> None:
    """Write the coordinates, catalog and manifest. Tables hold catalog entries, in row order."""
    writer = HierarchyWriter(url)
    channels = layout.spec.channels
    if layout.octaves_only:
        gain, offset = channels.cell_encoding.T
        low, step = -offset / gain, 1 / gain
    else:
        low, step = channels.lows, channels.steps
    writer.add_array("channel", ["channel"], np.array(channels.names))
    writer.add_array("low", ["channel"], low)
    writer.add_array("step", ["channel"], step, comment="a stored n stands for low + step * n")
    for bucket, entries in buckets.items():
        _add_bucket(writer, layout, bucket, entries)
        writer.flush()
    write_catalog(url, pa.concat_tables([*buckets.values(), failed_entries]))
    image_counts = {format_bucket_name(bucket): len(entries) for bucket, entries in buckets.items()}
    writer.finish({"format": FORMAT, **layout.to_dict(), **metadata, "buckets": image_counts})


def _add_bucket(
    writer: HierarchyWriter, layout: StoreLayout, bucket: Size, entries: pa.Table
) -> None:
    row_indices = entries["row"].to_numpy()
    length = int(row_indices.max(initial=-1)) + 1

    def scatter_to_rows(values: Array, fill_value: object = 0) -> Array:
        scattered = np.full((length, *values.shape[1:]), fill_value, values.dtype)
        scattered[row_indices] = values
        return scattered

    group = format_bucket_name(bucket)
    sizes = np.column_stack([entries["height"], entries["width"]])
    heights, widths = scatter_to_rows(sizes).T
    writer.add_group(group, coordinates="height width written")
    writer.add_array(f"{group}/image", ["image"], scatter_to_rows(entries["image"].to_numpy(), ""))
    writer.add_array(f"{group}/height", ["image"], heights)
    writer.add_array(f"{group}/width", ["image"], widths)
    writer.add_array(f"{group}/written", ["image"], scatter_to_rows(np.ones(len(entries), bool)))

    unique_sizes, size_indices = np.unique(sizes, axis=0, return_inverse=True)
    shapes = {
        index: np.zeros((len(unique_sizes), 2), np.int32)
        for index in layout.get_level_indices(bucket)
    }
    for size_index, (height, width) in enumerate(unique_sizes.tolist()):
        for level in layout.get_stored_levels((height, width)):
            shapes[level.index][size_index] = level.shape
    for index, level_shapes in shapes.items():
        _add_level(writer, layout, bucket, index, scatter_to_rows(level_shapes[size_indices]))


def _add_level(
    writer: HierarchyWriter, layout: StoreLayout, bucket: Size, index: int, unpadded_shapes: Array
) -> None:
    schedule = layout.spec.schedule
    get_level = schedule.get_computed_level if layout.octaves_only else schedule.get_level
    level = get_level(bucket, index)
    scale = schedule.get_nominal_scale(index)
    group = f"{format_bucket_name(bucket)}/{format_level_name(index)}"
    writer.add_group(group, level=index)
    attributes = {"coordinates": "scale computed rows columns"}
    metadata = layout.build_metadata(bucket, index, len(unpadded_shapes))
    writer.add_node(layout.get_array_path(bucket, index), metadata | {"attributes": attributes})
    writer.add_scalar(f"{group}/scale", scale)
    writer.add_scalar(f"{group}/computed", level.computed)
    for axis, cell_count in zip("yx", layout.get_padded_shape(bucket, index)[1:], strict=True):
        centers = (np.arange(cell_count) + level.inset + 0.5) * schedule.cell / scale
        writer.add_array(f"{group}/{axis}", [axis], centers, units="pixels")
    for name, counts in zip(("rows", "columns"), unpadded_shapes.T, strict=True):
        comment = "cells past these are padding"
        writer.add_array(f"{group}/{name}", ["image"], counts, comment=comment)
