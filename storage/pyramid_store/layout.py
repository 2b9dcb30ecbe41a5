"""The mapping from images and levels to the arrays, chunks and files of a store."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import isqrt, prod
from typing import Any, Self

import numpy as np

from fastpyr.core.common.arrays import Size
from fastpyr.core.common.settings import describe_differences
from fastpyr.core.pyramid.spec import Level, LevelRange, PyramidSpec
from fastpyr.storage.zarr.metadata import (
    CHECKSUM_CODEC,
    LITTLE_ENDIAN_CODEC,
    build_array_metadata,
    format_chunk_key,
)

FORMAT = "pyramid store"

# Common photo and video sizes fit a bucket exactly, or nearly. No size is over twice the previous
# one, which the schedule's bound on level shapes relies on.
BUCKET_SIZES = (
    *(1, 2, 4, 8, 16, 32, 64, 128, 160, 240, 320, 384, 480, 512, 640, 768),
    *(1080, 1280, 1536, 1920, 2160, 3072, 4096),
)
BUCKET_STEP = 2048  # spacing of the sizes above BUCKET_SIZES

MAX_BLOCK_BYTES = 96 << 20  # what a task buffers before it writes
MAX_BLOCK_IMAGES = 1024
MIN_CHUNK_BYTES = 128 << 10  # below this, a chunk's overhead exceeds the cost of copying it
MAX_TILE_BYTES = 16 << 20

# Levels hardly compress. This fastest setting only removes long runs of padding.
_LEVEL_CODEC = {"name": "zstd", "configuration": {"level": -100, "checksum": False}}
_CELL_CODEC = {
    "name": "blosc",
    "configuration": {
        "cname": "lz4",
        "clevel": 5,
        "shuffle": "bitshuffle",
        "typesize": 2,
        "blocksize": 0,
    },
}


def get_bucket(size: Size) -> Size:
    """Return the smallest bucket (height, width) that holds an image of `size`."""
    return _round_up_length(size[0]), _round_up_length(size[1])


def _round_up_length(length: int) -> int:
    if length <= BUCKET_SIZES[-1]:
        return BUCKET_SIZES[bisect_left(BUCKET_SIZES, length)]
    return -(-length // BUCKET_STEP) * BUCKET_STEP


def format_bucket_name(bucket: Size) -> str:
    """Return the name of a bucket's group, WIDTHxHEIGHT."""
    height, width = bucket
    return f"{width}x{height}"


def format_level_name(index: int) -> str:
    """Return the name of a level's group."""
    return f"level_{index}"


def _round_down_to_power_of_two(value: int) -> int:
    return 1 << max(0, value.bit_length() - 1)


@dataclass(frozen=True)
class StoreLayout:
    """Which levels a store holds of each image, and how its arrays are divided into files.

    A bucket's rows are grouped in blocks. One task writes a block, as one file for each level.
    Readers derive the arrays' metadata as writers do, so this module is part of the format.
    """

    spec: PyramidSpec
    level_range: LevelRange
    octaves_only: bool = False

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        spec = PyramidSpec.from_dict(settings["spec"])
        return cls(spec, LevelRange.from_dict(settings["span"]), settings["octaves_only"])

    def to_dict(self) -> dict[str, Any]:
        return {
            "spec": self.spec.to_dict(),
            "span": self.level_range.to_dict(),
            "octaves_only": self.octaves_only,
        }

    def find_mismatches(self, spec: PyramidSpec, level_range: LevelRange) -> list[str]:
        """Return a phrase for each reason why the store cannot provide these levels."""
        mismatches = describe_differences(self.spec.to_dict(), spec.to_dict())
        if mismatches or self.level_range.covers(level_range):
            return mismatches
        required_range = self.level_range.union(level_range)
        return describe_differences(
            {"span": self.level_range.to_dict()}, {"span": required_range.to_dict()}
        )

    @property
    def variable_name(self) -> str:
        return "cells" if self.octaves_only else "channels"

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint16 if self.octaves_only else np.uint8)

    def get_stored_levels(
        self, size: Size, level_range: LevelRange | None = None
    ) -> tuple[Level, ...]:
        """Return an image's stored levels; with `level_range`, those needed to read that range."""
        get_levels = self.spec.get_source_levels if self.octaves_only else self.spec.get_levels
        return get_levels(size, level_range or self.level_range)

    def get_level_indices(self, bucket: Size) -> list[int]:
        """Return the indices of the levels that any image of the bucket may have stored."""
        schedule = self.spec.schedule
        last_index = schedule.get_last_index(bucket, self.level_range.min_size)
        if self.level_range.last is not None:
            last_index = min(last_index, self.level_range.last)
        indices = range(self.level_range.first, last_index + 1)
        return sorted(
            set(map(schedule.get_source_index, indices)) if self.octaves_only else indices
        )

    def get_array_path(self, bucket: Size, index: int) -> str:
        """Return the path of a level's array, relative to the store."""
        return f"{format_bucket_name(bucket)}/{format_level_name(index)}/{self.variable_name}"

    def get_padded_shape(self, bucket: Size, index: int) -> tuple[int, int, int]:
        """Return the padded (channels, rows, columns) of a level of each image of the bucket."""
        return len(self.spec.channels.names), *self.spec.get_max_shape(bucket, index)

    def get_block_length(self, bucket: Size) -> int:
        """Return the number of images in a full block of the bucket."""
        return _compute_block_length(self, bucket)

    def get_chunk_shape(self, bucket: Size, index: int) -> tuple[int, int, int, int]:
        """Return the unit of compression: several small levels, one, or a tile of a huge one."""
        channel_count, row_count, column_count = self.get_padded_shape(bucket, index)
        cell_bytes = channel_count * self.dtype.itemsize
        block_length = self.get_block_length(bucket)
        if block_length == 1:
            tile_length = isqrt(MAX_TILE_BYTES // cell_bytes)
            return 1, channel_count, min(row_count, tile_length), min(column_count, tile_length)
        level_bytes = cell_bytes * row_count * column_count
        image_count = _round_down_to_power_of_two(2 * MIN_CHUNK_BYTES // level_bytes)
        return min(image_count, block_length), channel_count, row_count, column_count

    def list_block_files(self, bucket: Size, indices: Iterable[int], first_row: int) -> list[str]:
        """Return the files that hold these levels of the block that starts at `first_row`."""
        block_index = first_row // self.get_block_length(bucket)
        names = []
        for index in indices:
            _, row_count, column_count = self.get_padded_shape(bucket, index)
            _, _, tile_rows, tile_columns = self.get_chunk_shape(bucket, index)
            tile_ys = range(-(-row_count // tile_rows))
            tile_xs = range(-(-column_count // tile_columns))
            for tile_y, tile_x in product(tile_ys, tile_xs):
                key = format_chunk_key(block_index, 0, tile_y, tile_x)
                names.append(f"{self.get_array_path(bucket, index)}/{key}")
        return names

    def build_metadata(self, bucket: Size, index: int, length: int) -> dict[str, Any]:
        """Return the Zarr metadata of a level's array, when its bucket has `length` rows."""
        chunk_shape = self.get_chunk_shape(bucket, index)
        block_length = self.get_block_length(bucket)
        compressor = _CELL_CODEC if self.octaves_only else _LEVEL_CODEC
        codecs: list[Any] = [LITTLE_ENDIAN_CODEC, compressor, CHECKSUM_CODEC]
        if block_length > 1:
            sharding = {
                "chunk_shape": chunk_shape,
                "codecs": codecs,
                "index_codecs": [LITTLE_ENDIAN_CODEC, CHECKSUM_CODEC],
            }
            codecs = [{"name": "sharding_indexed", "configuration": sharding}]
        return build_array_metadata(
            dimensions=("image", "channel", "y", "x"),
            shape=(length, *self.get_padded_shape(bucket, index)),
            chunk_shape=(block_length, *chunk_shape[1:]),
            dtype=self.dtype.name,
            codecs=codecs,
            fill_value=0,
        )


@lru_cache(maxsize=1024)
def _compute_block_length(layout: StoreLayout, bucket: Size) -> int:
    value_count = sum(
        prod(layout.get_padded_shape(bucket, index)) for index in layout.get_level_indices(bucket)
    )
    image_bytes = max(1, value_count * layout.dtype.itemsize)
    return min(MAX_BLOCK_IMAGES, _round_down_to_power_of_two(MAX_BLOCK_BYTES // image_bytes))
