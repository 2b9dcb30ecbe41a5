"""The schemas of the `detections` and `images` tables, and their construction."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fastpyr.core.boxes.detections import BOX_COLUMNS, Detections
from fastpyr.core.common.arrays import Array, Size
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import escape_invalid_utf8
from fastpyr.storage.sources.provenance import get_paths
from fastpyr.storage.sources.video_frames import get_frame_info

_BOX_FIELDS = [(name, pa.float64()) for name in BOX_COLUMNS]
_PARTS_FIELD = pa.field("parts", pa.list_(pa.struct(_BOX_FIELDS)))
_SCORED_BOX_FIELDS = [
    ("image", pa.string()),
    ("label", pa.string()),
    ("score", pa.float32()),
    *_BOX_FIELDS,
]
DETECTIONS_SCHEMA = pa.schema([*_SCORED_BOX_FIELDS, ("probability", pa.float32())])
PROVENANCE_SCHEMA = pa.schema(
    {"path": pa.string(), "video": pa.string(), "frame": pa.int64(), "time": pa.float64()}
)
IMAGES_SCHEMA = pa.schema(
    [
        ("image", pa.string()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("status", pa.string()),
        ("error", pa.string()),
        *PROVENANCE_SCHEMA,
    ]
)


def get_detections_schema(with_parts: bool) -> pa.Schema:
    return DETECTIONS_SCHEMA.append(_PARTS_FIELD) if with_parts else DETECTIONS_SCHEMA


# Columns are built from buffers because `pa.array` imports pandas, which takes longer than
# everything else in a job of one photo.
def _build_numeric_column(values: Array, is_valid: Array | None = None) -> pa.Array:
    validity = None if is_valid is None else _build_bitmap(is_valid)
    buffers = [validity, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _build_string_column(values: Sequence[str | None]) -> pa.Array:
    encoded_values = [escape_invalid_utf8(value or "").encode() for value in values]
    offsets = np.cumsum([0, *map(len, encoded_values)], dtype=np.int32)
    validity = _build_bitmap(np.array([value is not None for value in values], bool))
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded_values))]
    return pa.Array.from_buffers(pa.string(), len(values), buffers)


def _build_bitmap(mask: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(mask, bitorder="little"))


def build_images_table(rows: Sequence[tuple[ImageRef, Size | None, str | None]]) -> pa.Table:
    """Return the `images` table, from each image's reference, size and error."""
    refs, sizes, errors = zip(*rows, strict=True)
    heights, widths = np.array([size or (0, 0) for size in sizes], np.int32).T
    columns = [
        _build_string_column([ref.name for ref in refs]),
        _build_numeric_column(widths, widths > 0),
        _build_numeric_column(heights, heights > 0),
        _build_string_column(["ok" if error is None else "failed" for error in errors]),
        _build_string_column(errors),
        *build_provenance_columns(refs),
    ]
    return pa.Table.from_arrays(columns, schema=IMAGES_SCHEMA)


def build_provenance_columns(refs: Sequence[ImageRef]) -> list[pa.Array]:
    """Return the columns of `PROVENANCE_SCHEMA`. All but the path are null for a still image."""
    frames = list(map(get_frame_info, refs))
    numbers = np.array([frame.frame if frame else 0 for frame in frames], np.int64)
    times = np.array([frame and frame.time for frame in frames], np.float64)  # None gives NaN
    return [
        _build_string_column(get_paths(refs)),
        _build_string_column([frame.video if frame else None for frame in frames]),
        _build_numeric_column(numbers, numbers > 0),
        _build_numeric_column(times, ~np.isnan(times)),
    ]


def add_probability_column(detections: pa.Table, probabilities: Array | None = None) -> pa.Table:
    """Return a table of `build_detections_table` with `probability`, which is null for NaN."""
    if probabilities is None:
        probabilities = np.full(len(detections), np.nan)
    column = _build_numeric_column(probabilities.astype(np.float32), ~np.isnan(probabilities))
    return detections.add_column(len(_SCORED_BOX_FIELDS), "probability", column)


def build_detections_table(
    image_detections: Sequence[tuple[str, Detections]], with_parts: bool = False
) -> pa.Table:
    """Return the `detections` table without `probability`, from names with their detections."""
    schema = pa.schema([*_SCORED_BOX_FIELDS, *([_PARTS_FIELD] if with_parts else [])])
    if not image_detections:
        return pa.Table.from_batches([], schema)
    names, groups = zip(*image_detections, strict=True)
    group_indices = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    index_column = _build_numeric_column(group_indices)
    columns = [
        _build_string_column(names).take(index_column),
        _build_string_column([group.label for group in groups]).take(index_column),
        _build_numeric_column(np.concatenate([group.scores for group in groups], dtype=np.float32)),
        *map(_build_numeric_column, np.concatenate([group.boxes for group in groups]).T),
    ]
    if with_parts:
        columns.append(_build_parts_column(groups, group_indices))
    return pa.Table.from_arrays(columns, schema=schema)


def _build_parts_column(groups: Sequence[Detections], group_indices: Array) -> pa.Array:
    """Return a list of part boxes for each detection, which is empty for a rigid model."""
    part_arrays = [
        np.empty((len(group), 0, 4)) if group.parts is None else group.parts for group in groups
    ]
    part_counts = np.array([parts.shape[1] for parts in part_arrays])[group_indices]
    boxes = np.concatenate([parts.reshape(-1, 4) for parts in part_arrays])
    structs = pa.StructArray.from_arrays(list(map(_build_numeric_column, boxes.T)), BOX_COLUMNS)
    offsets = _build_numeric_column(np.append(0, part_counts.cumsum()).astype(np.int32))
    return pa.ListArray.from_arrays(offsets, structs)
