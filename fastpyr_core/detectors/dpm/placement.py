"""The best displacement of each part, computed only for the roots that are reported."""

from math import ceil

import numpy as np

from fastpyr.core.boxes.detections import WINDOW_X, WINDOW_Y
from fastpyr.core.common.arrays import Float32Array, Int32Array
from fastpyr.core.detectors.dpm.band_sums import TILE_ROWS
from fastpyr.core.detectors.dpm.components import HORIZONTAL, MAX_DISPLACEMENT, VERTICAL
from fastpyr.core.detectors.dpm.mixture import (
    DISPLACEMENT_COUNT,
    WINDOW_COMPONENT,
    Mixture,
    get_filter_index,
    get_first_part_position,
    get_part_count,
)
from fastpyr.core.detectors.dpm.packed_levels import PackedLevel
from fastpyr.core.detectors.dpm.responses import (
    TileList,
    compute_tiles,
    get_tile_list,
    list_all_tiles,
)
from fastpyr.core.kernels.compilation import kernel
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch
from fastpyr.core.kernels.simd import LANES

_MAX_TILE_COUNT = ceil(DISPLACEMENT_COUNT / TILE_ROWS) * ceil(DISPLACEMENT_COUNT / LANES)
_RESPONSES = ScratchKey()


def find_displacements(part_level: PackedLevel, mixture: Mixture, roots: Int32Array) -> Int32Array:
    """Return the displacements that maximize each root's score, as (root, part, axis)."""
    displacements = np.empty((len(roots), *mixture.anchors.shape[1:]), np.int32)
    responses = get_scratch(_RESPONSES, (DISPLACEMENT_COUNT + TILE_ROWS, 2 * LANES))
    tiles = get_tile_list(_MAX_TILE_COUNT, len(mixture.filters.segments))
    _search_displacements(part_level, mixture, roots, tiles, responses, displacements)
    return displacements


@kernel
def _search_displacements(
    part_level: PackedLevel,
    mixture: Mixture,
    roots: Int32Array,
    tiles: TileList,
    responses: Float32Array,
    displacements: Int32Array,
) -> None:
    tile_count = list_all_tiles(tiles, DISPLACEMENT_COUNT, DISPLACEMENT_COUNT)
    for row, root in enumerate(roots):
        component = root[WINDOW_COMPONENT]
        for part in range(get_part_count(mixture)):
            index = get_filter_index(mixture, component, part)
            top = get_first_part_position(mixture, component, part, VERTICAL, root[WINDOW_Y])
            left = get_first_part_position(mixture, component, part, HORIZONTAL, root[WINDOW_X])
            compute_tiles(
                part_level, mixture.filters, index, (top, left), tiles, tile_count, responses
            )
            costs = mixture.costs[component, part]
            best_score = np.float32(-np.inf)
            for x in range(DISPLACEMENT_COUNT):
                for y in range(DISPLACEMENT_COUNT):
                    score = responses[y, x] - costs[VERTICAL, y] - costs[HORIZONTAL, x]
                    if score > best_score:
                        best_score = score
                        displacements[row, part, VERTICAL] = y - MAX_DISPLACEMENT
                        displacements[row, part, HORIZONTAL] = x - MAX_DISPLACEMENT
