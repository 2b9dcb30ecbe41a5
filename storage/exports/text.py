"""Vectorized formatting of columns as lines of text."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastpyr.core.common.arrays import Float64Array, Size
from fastpyr.storage.results.detection_sets import DetectionBatch


@dataclass(frozen=True)
class ExportBatch:
    """Some of a result's images, with all their detections."""

    sizes: dict[str, Size]  # of the images that did not fail
    detections: DetectionBatch

    def get_corners(self) -> Float64Array:
        """Return left, top, right, bottom of each box."""
        boxes = self.detections.boxes
        return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])

    def get_corner_limits(self) -> Float64Array:
        """Return width, height, width, height of the image of each box."""
        names = self.detections.image
        sizes = np.array([self.sizes[name] for name in names.dictionary.to_pylist()], float)
        return np.tile(sizes.reshape(-1, 2)[names.indices.to_numpy(), ::-1], 2)


def format_lines(*fields: Any) -> Any:
    """Concatenate `fields`, each a constant string or a column, to an Arrow array of lines."""
    texts = [
        pa.scalar(field, pa.large_string())
        if isinstance(field, str)
        else pa.array(field).cast(pa.large_string())
        for field in fields
    ]
    return pc.binary_join_element_wise(*texts, pa.scalar("", pa.large_string()))


def interleave_separator(separator: str, columns: Any) -> list[Any]:
    return [field for column in columns for field in (separator, column)][1:]


def format_names(names: Any, format_name: Callable[[str], str]) -> Any:
    """Apply `format_name` once to each distinct name of an Arrow dictionary array."""
    texts = pa.array(map(format_name, names.dictionary.to_pylist()), pa.string())
    return texts.take(names.indices)


def get_line_bytes(lines: Any, start: int = 0, stop: int | None = None) -> memoryview:
    """Return the bytes of `lines[start:stop]` without copying them."""
    _, offset_buffer, data = lines.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)
    return memoryview(data or b"")[offsets[start] : offsets[len(lines) if stop is None else stop]]


def iterate_runs(names: Any) -> Iterator[tuple[str, int, int]]:
    """Yield the name, start row and stop row of each run in an Arrow dictionary array."""
    codes = names.indices.to_numpy()
    dictionary = names.dictionary.to_pylist()
    starts = np.flatnonzero(np.diff(codes, prepend=-1)).tolist()
    for start, stop in zip(starts, [*starts[1:], len(codes)], strict=False):
        yield dictionary[codes[start]], start, stop
