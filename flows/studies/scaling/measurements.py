"""The per-image measurements of `scaling`, which run on workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from fastpyr.core.channels.base import ChannelType
from fastpyr.core.channels.concatenated import MAX_PARTS, ConcatenatedChannels
from fastpyr.core.channels.gradients import BIN_COUNT
from fastpyr.core.channels.histograms import GradientHistogram
from fastpyr.core.common.arrays import Array, Float64Array, Size, UInt8Array
from fastpyr.core.imaging.halving import halve_with_each_interpolation
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.power_law import (
    SCALES_PER_OCTAVE,
    ScaleResponse,
    compare_levels,
    crop_to_cells,
    measure_response,
)
from fastpyr.core.pyramid.spec import AcfSchedule, LevelRange, PyramidSpec

WINDOW_SIDES = (16, 32, 64, 128, 256)
COMPARISON_SIZE = (512, 512)  # levels are compared on a crop, to bound time and memory
_GRADIENTS = GradientHistogram().to_group_means()


class Sample(NamedTuple):
    """One image or window under one channel type. The last axis follows `Subject.row_names`."""

    response: ScaleResponse
    doubled_means: Float64Array
    halved_means: Float64Array  # for each of INTERPOLATIONS


class ImageMeasurements(NamedTuple):
    """The measurements of one image. Each list has an entry for each subject."""

    flat_sample_count: int
    samples: list[list[Sample]]
    window_ratios: list[Float64Array]  # at half scale, for each of WINDOW_SIDES; NaN if unusable


@dataclass(frozen=True)
class Subject:
    """A channel type under study. It is reported as a whole, and by group if it has several."""

    channels: ChannelType
    cell: int

    @cached_property
    def row_masks(self) -> Array:
        """The channels in each row of the report, with shape (channel, row)."""
        groups = [channel.group for channel in self.channels.channels]
        by_group = np.equal.outer(groups, range(self.channels.group_count))
        return by_group if self.channels.group_count == 1 else np.c_[by_group.any(axis=1), by_group]

    @cached_property
    def row_names(self) -> list[str]:
        """Names such as `acf`, then `acf:LUV`, `acf:magnitude` and `acf:orientation`."""
        row_names = [str(self.channels)]
        for mask in self.row_masks.T[1:]:
            names = np.array(self.channels.names)[mask].tolist()
            stem = names[0].partition("_")[0] if "_" in names[0] else "".join(names)
            row_names.append(f"{self.channels}:{stem}")
        return row_names

    def get_row_means(self, group_means: Float64Array) -> Float64Array:
        """Convert means from (level, group) to (level, row)."""
        if group_means.shape[1] == 1:
            return group_means
        overall_means = np.average(group_means, 1, self.row_masks[:, 1:].sum(axis=0))
        return np.column_stack([overall_means, group_means])

    def measure_level_errors(self, rgb: UInt8Array, lambdas: tuple[float, ...]) -> Float64Array:
        """Compare the first octave's approximated and exact levels, as (metric, level, row).

        The metrics are the relative RMS error, the same without the power law, and the bias.
        """
        spec = PyramidSpec(self.channels, AcfSchedule(self.cell), lambdas)
        level_range = LevelRange(1, SCALES_PER_OCTAVE - 1, (1, 1))
        exact = Pyramid.from_image(rgb, spec.to_exact(), level_range)
        fast = Pyramid.from_image(rgb, spec, level_range)
        source_levels = spec.get_source_levels(fast.size, level_range)
        cells = {level.index: fast.get_cells(level.index) for level in source_levels}
        uncorrected = Pyramid.from_cells(fast.size, replace(spec, lambdas=()), level_range, cells)
        errors = np.full((3, SCALES_PER_OCTAVE - 1, len(self.row_names)), np.nan)
        for level in exact.levels:
            expected = exact.values(level.index)
            (energy, error, expected_total, actual_total), (_, uncorrected_error, _, _) = (
                compare_levels(self.channels, expected, pyramid.values(level.index))
                @ self.row_masks
                for pyramid in (fast, uncorrected)
            )
            if energy.all():
                errors[:, level.index - 1] = (
                    np.sqrt(error / energy),
                    np.sqrt(uncorrected_error / energy),
                    actual_total / expected_total - 1,
                )
        return errors


@dataclass(frozen=True)
class _SubjectGroup:
    """Subjects with one cell size, which share their resampled images."""

    subjects: tuple[Subject, ...]

    @cached_property
    def _channels(self) -> ChannelType:
        parts = tuple(subject.channels.to_group_means() for subject in self.subjects)
        return parts[0] if len(parts) == 1 else ConcatenatedChannels(parts)

    @cached_property
    def _group_bounds(self) -> list[int]:
        counts = (subject.channels.group_count for subject in self.subjects)
        return list(accumulate(counts, initial=0))

    @property
    def cell(self) -> int:
        return self.subjects[0].cell

    def accepts(self, subject: Subject) -> bool:
        # A type with no halo would keep the whole image in memory for the others too.
        halos = (channels.get_halo(self.cell) for channels in (subject.channels, self._channels))
        return (
            subject.cell == self.cell
            and None not in halos
            and set(subject.channels.names).isdisjoint(self._channels.names)
            and len(self.subjects) < MAX_PARTS
        )

    def measure_responses(self, rgb: UInt8Array, indices: Sequence[int]) -> list[ScaleResponse]:
        """Return each subject's response, with a column for each of its rows."""
        scales, means = measure_response(rgb, self._channels, self.cell, indices)
        return [
            ScaleResponse(scales, subject.get_row_means(means[:, start:stop]))
            for subject, (start, stop) in zip(
                self.subjects, pairwise(self._group_bounds), strict=True
            )
        ]

    def measure_samples(
        self, rgb: UInt8Array, halved_crops: Sequence[UInt8Array], octaves: int
    ) -> list[Sample]:
        level_indices = [-SCALES_PER_OCTAVE, *range(octaves * SCALES_PER_OCTAVE + 1)]
        halved_responses = [self.measure_responses(crop, [0]) for crop in halved_crops]
        samples = []
        for index, (scales, means) in enumerate(self.measure_responses(rgb, level_indices)):
            halved_means = np.array([responses[index].means[0] for responses in halved_responses])
            samples.append(Sample(ScaleResponse(scales[1:], means[1:]), means[0], halved_means))
        return samples

    def measure_half_scale_ratios(self, square: UInt8Array | None) -> list[Float64Array]:
        if square is None or len(square) < 4 * self.cell:
            return [np.full(len(subject.row_names), np.nan) for subject in self.subjects]
        return [
            half_mean / np.where(full_mean > 0, full_mean, np.nan)
            for _, (full_mean, half_mean) in self.measure_responses(square, [0, SCALES_PER_OCTAVE])
        ]


@dataclass(frozen=True)
class Study:
    subjects: tuple[Subject, ...]
    octaves: int
    window: Size | None
    windows_per_image: int
    min_gradient: float

    @property
    def min_side(self) -> int:
        """Below this size, the last octave would be under one cell, or all border."""
        return max(8, *(subject.cell for subject in self.subjects)) << self.octaves

    @cached_property
    def _groups(self) -> list[_SubjectGroup]:
        """Runs of adjacent subjects, so that their results keep the order of `subjects`."""
        groups: list[_SubjectGroup] = []
        for subject in self.subjects:
            members = groups.pop().subjects if groups and groups[-1].accepts(subject) else ()
            groups.append(_SubjectGroup((*members, subject)))
        return groups

    def measure_image(self, rgb: UInt8Array, seed: int) -> ImageMeasurements | None:
        """Return the image's measurements, or None if it is too small."""
        if (np.array(rgb.shape[:2]) < (self.window or self.min_side)).any():
            return None
        rng = np.random.default_rng(seed)
        crops = list(self._sample_crops(rgb, rng))
        squares = [self._sample_square(rgb, side, rng) for side in WINDOW_SIDES]
        halved_crops = list(map(halve_with_each_interpolation, crops))
        samples: list[list[Sample]] = []
        window_ratios: list[Float64Array] = []
        for group in self._groups:
            crop_samples = [
                group.measure_samples(crop, halved, self.octaves)
                for crop, halved in zip(crops, halved_crops, strict=True)
            ]
            square_ratios = list(map(group.measure_half_scale_ratios, squares))
            for index in range(len(group.subjects)):
                samples.append([by_subject[index] for by_subject in crop_samples])
                window_ratios.append(np.array([by_subject[index] for by_subject in square_ratios]))
        requested_count = self.windows_per_image if self.window else 1
        return ImageMeasurements(requested_count - len(crops), samples, window_ratios)

    def measure_level_errors(
        self, rgb: UInt8Array, seed: int, lambdas: Sequence[tuple[float, ...]]
    ) -> list[Float64Array]:
        """Return each subject's level errors on the image's first sample."""
        rng = np.random.default_rng(seed)
        crop = _crop_randomly(next(self._sample_crops(rgb, rng)), COMPARISON_SIZE, rng)
        return [
            subject.measure_level_errors(crop_to_cells(crop, subject.cell), subject_lambdas)
            for subject, subject_lambdas in zip(self.subjects, lambdas, strict=True)
        ]

    def _sample_crops(self, rgb: UInt8Array, rng: np.random.Generator) -> Iterator[UInt8Array]:
        crops = [rgb]
        if self.window is not None:
            crops = [_crop_randomly(rgb, self.window, rng) for _ in range(self.windows_per_image)]
        # Half of such a size is whole cells too, so no subject resamples it again.
        cell = 2 * max(subject.cell for subject in self.subjects)
        return (crop_to_cells(crop, cell) for crop in crops if not self._is_flat(crop))

    def _sample_square(
        self, rgb: UInt8Array, side: int, rng: np.random.Generator
    ) -> UInt8Array | None:
        square = _crop_randomly(rgb, (side, side), rng)
        is_usable = square.shape[:2] == (side, side) and not self._is_flat(square)
        return square if is_usable else None

    def _is_flat(self, rgb: UInt8Array) -> bool:
        mean = measure_response(rgb, _GRADIENTS, indices=[0]).means[0, 0]
        return bool(BIN_COUNT * mean <= self.min_gradient)


def _crop_randomly(rgb: UInt8Array, size: Size, rng: np.random.Generator) -> UInt8Array:
    """Return a window of `size` at a random position, clipped to the image."""
    top, left = rng.integers(np.maximum(np.subtract(rgb.shape[:2], size), 0), endpoint=True)
    return rgb[top : top + size[0], left : left + size[1]]
