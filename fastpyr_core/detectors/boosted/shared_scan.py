"""The first stages of several boosted detectors, on levels that are rendered once."""

from collections.abc import Sequence
from functools import lru_cache, reduce

import numpy as np

from fastpyr.core.boxes.detections import Detections
from fastpyr.core.common.arrays import Int32Array, Size, UInt8Array
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.kernels.compilation import kernel
from fastpyr.core.kernels.scratch import ScratchKey
from fastpyr.core.kernels.simd import load, store
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.level_buffers import (
    PART_HEIGHT,
    PART_OFFSET,
    PART_TOP,
    PART_WIDTH,
    LevelBuffer,
    LevelBufferLayout,
)
from fastpyr.core.pyramid.spec import Level, LevelRange
from fastpyr.core.trees.cascade import NO_WINDOWS

_COPY_LANES = 32
_CROPPED_BUFFER = ScratchKey()


def find_shared_candidates(
    detectors: Sequence[BoostedDetector], pyramid: Pyramid
) -> list[Detections]:
    """Return what each detector's `find_candidates` does. All have `scans_level_buffers`."""
    spec = detectors[0].spec
    level_range = reduce(LevelRange.union, (detector.level_range for detector in detectors))
    pad = (
        max(detector.window.pad[0] for detector in detectors),
        max(detector.window.pad[1] for detector in detectors),
    )
    window_rows = max(detector.window.scan_rows for detector in detectors)
    detector_levels = [
        spec.get_levels(pyramid.size, detector.level_range) for detector in detectors
    ]
    accepted = [[NO_WINDOWS] for _ in detectors]
    is_banded = False
    all_levels = spec.get_levels(pyramid.size, level_range)
    for buffer in pyramid.iterate_level_buffers(all_levels, pad, window_rows):
        is_banded |= bool(buffer.parts[0, PART_TOP])
        for detector, levels, groups in zip(detectors, detector_levels, accepted, strict=True):
            cropped = _crop_buffer(buffer, pad, levels, detector.window.pad)
            if cropped is not None:
                groups.append(detector.scan_buffer(cropped))
    candidates = []
    for detector, levels, groups in zip(detectors, detector_levels, accepted, strict=True):
        windows = np.concatenate(groups)
        if is_banded:  # bands overlap by the tallest window, so a shorter one may be in two
            windows = np.unique(windows, axis=0)
        boxes = detector.window.compute_boxes(windows, levels, pyramid.size)
        candidates.append(detector.build_candidates(windows, boxes))
    return candidates


def _crop_buffer(
    buffer: LevelBuffer, buffer_pad: Size, levels: tuple[Level, ...], pad: Size
) -> LevelBuffer | None:
    """Return the parts of `buffer` that are in `levels`, with their padding reduced to `pad`."""
    if not levels:
        return None
    plan = _plan_crop(tuple(map(tuple, buffer.parts.tolist())), buffer_pad, levels, pad)
    if plan is None:
        return None
    layout, source_parts = plan
    if pad == buffer_pad:
        return LevelBuffer(source_parts, buffer.planes)
    cropped = layout.get_buffer(_CROPPED_BUFFER, len(buffer.planes))
    _copy_parts(buffer.planes, source_parts, cropped.planes, cropped.parts)
    return cropped


@lru_cache(maxsize=2048)
def _plan_crop(
    parts: tuple[tuple[int, ...], ...], buffer_pad: Size, levels: tuple[Level, ...], pad: Size
) -> tuple[LevelBufferLayout, Int32Array] | None:
    """Return the cropped layout, and the source parts with the offset of each crop's first cell."""
    trim_rows = buffer_pad[0] - pad[0]
    trim_columns = buffer_pad[1] - pad[1]
    shapes = []
    source_parts = []
    for index, top, height, width, offset in parts:
        if not levels[0].index <= index <= levels[-1].index:
            continue
        padded_rows = levels[index - levels[0].index].shape[0] + 2 * pad[0]
        start = max(top - trim_rows, 0)
        stop = min(top + height - trim_rows, padded_rows)
        if start < stop:
            shapes.append((index, start, stop - start, width - 2 * trim_columns))
            crop_offset = offset + (start + trim_rows - top) * width + trim_columns
            source_parts.append((index, top, height, width, crop_offset))
    if not shapes:
        return None
    return LevelBufferLayout.from_shapes(shapes), np.array(source_parts, np.int32)


@kernel
def _copy_parts(
    planes: UInt8Array, parts: Int32Array, out_planes: UInt8Array, out_parts: Int32Array
) -> None:
    """Copy whole vectors. A row's excess lands on the next row, or in the plane's padding."""
    for channel in range(len(planes)):
        plane = planes[channel]
        out_plane = out_planes[channel]
        for index in range(len(parts)):
            width = out_parts[index, PART_WIDTH]
            for y in range(out_parts[index, PART_HEIGHT]):
                start = parts[index, PART_OFFSET] + y * parts[index, PART_WIDTH]
                out_start = out_parts[index, PART_OFFSET] + y * width
                for x in range(0, width, _COPY_LANES):
                    store(out_plane, out_start + x, load(plane, start + x, _COPY_LANES))
