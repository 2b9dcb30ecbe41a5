"""The scores of a mixture's roots on one level, with each part at its best displacement."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastpyr.core.boxes.detections import WINDOW_LEVEL, WINDOW_X, WINDOW_Y
from fastpyr.core.common.arrays import Float32Array, Int32Array
from fastpyr.core.detectors.dpm.band_sums import TILE_ROWS
from fastpyr.core.detectors.dpm.components import HORIZONTAL, VERTICAL
from fastpyr.core.detectors.dpm.mixture import (
    ROOT_COLUMN_COUNT,
    WINDOW_COMPONENT,
    Mixture,
    get_filter_index,
    get_part_count,
    get_position_range,
)
from fastpyr.core.detectors.dpm.packed_levels import PackedLevel
from fastpyr.core.detectors.dpm.part_scores import (
    PRUNED,
    CascadeState,
    Region,
    add_part_scores,
    get_cascade_state,
    store_vector,
)
from fastpyr.core.detectors.dpm.responses import (
    append_tile,
    compute_tiles,
    list_all_tiles,
)
from fastpyr.core.kernels.compilation import inline_function, kernel, subroutine
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch, memoize_with_scratch
from fastpyr.core.kernels.simd import (
    LANE_INDICES,
    LANES,
    compute_pitch,
    load,
    mask_to_bits,
    maximum,
    splat,
    store,
    where,
)

_BAND_ROWS = 128

_MAPS = ScratchKey()
_ROOTS = ScratchKey()
_ROOT_SCORES = ScratchKey()


class RootSearch(NamedTuple):
    """Which roots of a level to score, and which of them to return."""

    level_index: int
    octave: int  # selects the bias
    threshold: float
    components: range
    ys: range
    xs: range


class _Workspace(NamedTuple):
    cascade: CascadeState
    proxy_responses: Float32Array
    root_responses: Float32Array
    best_scores: Float32Array  # for each position of the band, over the components so far
    best_components: Float32Array
    roots: Int32Array  # the results
    root_scores: Float32Array


def score_roots(
    root_level: PackedLevel, part_level: PackedLevel, mixture: Mixture, search: RootSearch
) -> tuple[Int32Array, Float32Array]:
    """Return the best root at each position that scores above the threshold, and its score."""
    workspace = _get_workspace(compute_pitch(len(search.xs)), len(mixture.filters.segments))
    components = (search.components.start, search.components.stop)
    results = []
    for top in search.ys[::_BAND_ROWS]:
        band = Region(top, search.xs.start, min(_BAND_ROWS, search.ys.stop - top), len(search.xs))
        count = _score_band(
            root_level, part_level, mixture, components, search.octave, search.threshold,
            band, workspace,
        )  # fmt: skip
        roots = workspace.roots[:count].copy()
        roots[:, WINDOW_LEVEL] = search.level_index
        results.append((roots, workspace.root_scores[:count].copy()))
    return results[0] if len(results) == 1 else concatenate_roots(results)


def concatenate_roots(
    results: Iterable[tuple[Int32Array, Float32Array]],
) -> tuple[Int32Array, Float32Array]:
    """Concatenate the roots and the scores of several calls of `score_roots`."""
    empty_result = (np.empty((0, ROOT_COLUMN_COUNT), np.int32), np.empty(0, np.float32))
    roots, scores = zip(empty_result, *results, strict=True)
    return np.concatenate(roots), np.concatenate(scores)


@memoize_with_scratch
def _get_workspace(width: int, segment_count: int) -> _Workspace:
    proxy_responses, root_responses, best_scores, best_components = get_scratch(
        _MAPS, (4, _BAND_ROWS, width + LANES)
    )
    return _Workspace(
        get_cascade_state(_BAND_ROWS, width, segment_count),
        proxy_responses,
        root_responses,
        best_scores,
        best_components,
        roots=get_scratch(_ROOTS, (_BAND_ROWS * width, ROOT_COLUMN_COUNT), np.int32),
        root_scores=get_scratch(_ROOT_SCORES, (_BAND_ROWS * width,)),
    )


@subroutine
def _start_cascade(
    level: PackedLevel,
    mixture: Mixture,
    component: int,
    bias: float,
    region: Region,
    workspace: _Workspace,
) -> int:
    """List the roots that pass the proxy filter with their scores, and return the vector count."""
    proxy_responses, root_responses = workspace.proxy_responses, workspace.root_responses
    state, tiles = workspace.cascade, workspace.cascade.tiles
    root_index = get_filter_index(mixture, component, get_part_count(mixture))
    threshold = mixture.stage_thresholds[component, 0] - bias
    origin = (region.top, region.left)
    has_cascade = threshold > PRUNED
    tile_count = list_all_tiles(tiles, region.rows, region.columns) if has_cascade else 0
    compute_tiles(
        level, mixture.filters, root_index + 1, origin, tiles, tile_count, proxy_responses
    )

    tile_count = vector_count = 0
    for top in range(0, region.rows, TILE_ROWS):
        for x in range(0, region.columns, LANES):
            is_inside = load(LANE_INDICES, 0) < region.columns - x
            previous_count = vector_count
            for y in range(top, min(top + TILE_ROWS, region.rows)):
                estimates = load(proxy_responses, (y, x)) if has_cascade else splat(np.float32(0))
                is_active = is_inside & (estimates > threshold)
                if mask_to_bits(is_active):
                    scores = where(is_active, splat(bias), PRUNED)
                    store_vector(state, vector_count, y, x, scores, estimates)
                    vector_count += 1
            if vector_count > previous_count:
                start = state.positions[previous_count, VERTICAL] - top
                stop = state.positions[vector_count - 1, VERTICAL] - top + 1
                tile_count = append_tile(tiles, tile_count, top, x, start, stop)

    compute_tiles(level, mixture.filters, root_index, origin, tiles, tile_count, root_responses)
    for index in range(vector_count):
        y, x = state.positions[index, VERTICAL], state.positions[index, HORIZONTAL]
        root_response = load(root_responses, (y, x))
        store(state.scores, (index, 0), load(state.scores, (index, 0)) + root_response)
        store(state.estimates, (index, 0), load(state.estimates, (index, 0)) - root_response)
    return vector_count


@inline_function
def _restrict_region(
    band: Region,
    root_level: PackedLevel,
    part_level: PackedLevel,
    mixture: Mixture,
    component: int,
) -> Region:
    """Return the part of `band` in which a component's root may lie."""
    top, bottom = get_position_range(mixture, component, VERTICAL, root_level.rows, part_level.rows)
    left, right = get_position_range(
        mixture, component, HORIZONTAL, root_level.columns, part_level.columns
    )
    top, bottom = max(top, band.top), min(bottom, band.top + band.rows)
    left, right = max(left, band.left), min(right, band.left + band.columns)
    return Region(top, left, bottom - top, right - left)


@inline_function
def _update_best_scores(
    component: int, vector_count: int, region: Region, band: Region, workspace: _Workspace
) -> None:
    positions = workspace.cascade.positions
    for index in range(vector_count):
        y = region.top - band.top + positions[index, VERTICAL]
        x = region.left - band.left + positions[index, HORIZONTAL]
        scores = load(workspace.cascade.scores, (index, 0))
        best_scores = load(workspace.best_scores, (y, x))
        best_components = load(workspace.best_components, (y, x))
        best_components = where(scores > best_scores, component, best_components)
        store(workspace.best_scores, (y, x), maximum(scores, best_scores))
        store(workspace.best_components, (y, x), best_components)


@inline_function
def _collect_roots(band: Region, threshold: float, workspace: _Workspace) -> int:
    count = 0
    for y in range(band.rows):
        for x in range(band.columns):
            if workspace.best_scores[y, x] > threshold:
                workspace.roots[count, WINDOW_Y] = band.top + y
                workspace.roots[count, WINDOW_X] = band.left + x
                workspace.roots[count, WINDOW_COMPONENT] = workspace.best_components[y, x]
                workspace.root_scores[count] = workspace.best_scores[y, x]
                count += 1
    return count


@kernel
def _score_band(
    root_level: PackedLevel,
    part_level: PackedLevel,
    mixture: Mixture,
    components: tuple[int, int],
    octave: int,
    threshold: float,
    band: Region,
    workspace: _Workspace,
) -> int:
    """Write the roots above `threshold` to the workspace, and return their count."""
    for y in range(band.rows):
        for x in range(0, band.columns, LANES):
            store(workspace.best_scores, (y, x), splat(PRUNED))
    for component in range(*components):
        region = _restrict_region(band, root_level, part_level, mixture, component)
        bias = mixture.biases[component, octave]
        vector_count = _start_cascade(root_level, mixture, component, bias, region, workspace)
        for part in range(get_part_count(mixture)):
            if vector_count:
                vector_count = add_part_scores(
                    part_level, mixture, component, part, region, workspace.cascade, vector_count
                )
        _update_best_scores(component, vector_count, region, band, workspace)
    return _collect_roots(band, threshold, workspace)
