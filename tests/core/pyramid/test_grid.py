"""The YCbCr channels and their grid pyramid, against references in floating point."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import ndimage

import fastpyr
from fastpyr.core.channels.ycbcr import YCbCrAcfChannels
from fastpyr.core.imaging.image_source import RgbImage
from fastpyr.core.pyramid import build, grid_cells, octaves
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.grid_schedule import GridSchedule
from fastpyr.core.pyramid.level_buffers import PART_HEIGHT, PART_LEVEL, PART_TOP
from fastpyr.core.pyramid.spec import AcfSchedule, LevelRange, PyramidSpec
from fastpyr.core.training.config import PRESETS, AcfConfig
from fastpyr.errors import InputError
from tests.helpers.core_references import generate_texture, pad_level

CHANNELS = YCbCrAcfChannels()
ANY_SIZE = (0.01, 0.01)


def make_spec(per_octave=6):
    schedule = GridSchedule(2, per_octave, per_octave - 1, halves_rgb=True)
    return PyramidSpec(CHANNELS, schedule, (0.05, 0.1, 0.3))


def compute_reference_cells(planes, shape):
    """Return the channel values of (plane, y, x) samples, by angles and not by projections."""
    height, width = 2 * shape[0], 2 * shape[1]
    padded = np.pad(planes, ((0, 0), (1, 4), (1, 4)), "edge")[:, : height + 2, : width + 2]
    gains = np.array([1, 3, 3])[:, None, None]
    dx = gains * (padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2])
    dy = gains * (padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1])
    steepest = (abs(dx) + abs(dy)).argmax(axis=0)
    gradients = steepest.choose(dx) + 1j * steepest.choose(dy)
    distances = (np.angle(gradients, deg=True) - 30 * np.arange(6)[:, None, None] + 90) % 180 - 90
    votes = 2 * abs(gradients) * np.sin(np.radians(30 - abs(distances))).clip(0)
    colors = (padded[:, 1:-1, 1:-1] - np.array([0, 128, 128])[:, None, None]) / 255
    samples = np.concatenate([colors, votes.sum(axis=0, keepdims=True), votes])
    cells = samples.reshape(10, shape[0], 2, shape[1], 2).mean(axis=(2, 4))
    triangle = np.array([1, 2, 3, 2, 1]) / 9
    cells[3:] /= ndimage.correlate(cells[3], np.outer(triangle, triangle), mode="nearest") + 8
    return cells


def decode_cells(cells):
    gains, offsets = CHANNELS.cell_encoding.T[:, :, None, None]
    return (cells - offsets) / gains


def convert_to_steps(values):
    return (values - CHANNELS.lows[:, None, None]) / CHANNELS.steps[:, None, None]


def build_filter_matrix(input_count, output_count, scale):
    """Average over two output cells, with the inputs replicated beyond the border."""
    inputs = np.arange(-3, input_count + 6)
    lefts = (np.arange(output_count)[:, None] - 0.5) / scale
    overlaps = np.minimum(lefts + 2 / scale, inputs + 1) - np.maximum(lefts, inputs)
    return (overlaps.clip(0) * scale / 2) @ np.eye(input_count)[inputs.clip(0, input_count - 1)]


@given(size=st.tuples(st.integers(1, 40), st.integers(1, 150)), octave=st.integers(-2, 2))
@example(size=(1, 1), octave=2)
@example(size=(9, 129), octave=0)
def test_cells_match_the_reference(size, octave):
    image = RgbImage(generate_texture(*size))
    pyramid = Pyramid.from_image(image, make_spec(), LevelRange(6 * octave, 6 * octave, ANY_SIZE))
    values, (_, width) = image.get_planes(2 ** max(octave, 0))
    planes = values[:, :, :width].transpose(1, 0, 2).astype(float)
    if octave < 0:
        zoom = (1, 2**-octave, 2**-octave)
        planes = np.floor(
            ndimage.zoom(planes, zoom, order=1, mode="nearest", grid_mode=True) + 0.5001
        )
    expected = compute_reference_cells(planes, pyramid.levels[0].shape)
    actual = decode_cells(pyramid.get_cells(6 * octave))
    errors = convert_to_steps(actual).clip(0, 255) - convert_to_steps(expected).clip(0, 255)
    assert abs(errors[:3]).max() < 0.01
    assert abs(errors).max() < 3


@given(size=st.tuples(st.integers(1, 60), st.integers(1, 200)), per_octave=st.integers(1, 8))
@example(size=(5, 2300), per_octave=2)
def test_levels_match_the_reference(size, per_octave):
    spec = make_spec(per_octave)
    level_range = LevelRange(0, 2 * per_octave, ANY_SIZE)
    pyramid = Pyramid.from_image(generate_texture(*size), spec, level_range)
    lambdas = np.take(spec.lambdas, [channel.group for channel in CHANNELS.channels])
    for level in pyramid.levels:
        cells = decode_cells(pyramid.get_cells(level.source_index))
        scale = level.scale / spec.schedule.get_nominal_scale(level.source_index)
        vertical, horizontal = (
            build_filter_matrix(input_count, output_count, scale)
            for input_count, output_count in zip(cells.shape[1:], level.shape, strict=True)
        )
        highs = np.array([channel.high for channel in CHANNELS.channels])[:, None, None]
        rows = np.clip(vertical @ cells, CHANNELS.lows[:, None, None], highs)
        expected = convert_to_steps(rows @ horizontal.T * scale ** -lambdas[:, None, None])
        errors = pyramid.values(level.index) - expected.clip(0, 255)
        assert abs(errors).max() < 4  # the weights have 6 bits
        assert abs(errors.mean()) < 0.6


@given(height=st.integers(100, 500), band_rows=st.integers(1, 40), first=st.integers(-4, 7))
def test_levels_are_independent_of_banding_and_range(height, band_rows, first):
    rgb = generate_texture(height, 50)
    pad = (3, 2)
    window_rows = 9
    whole = Pyramid.from_image(rgb, make_spec(), LevelRange(-4, None, (16, 16)))
    banded = Pyramid.from_image(rgb, make_spec(), LevelRange(first, None, (16, 16)))
    expected = {level.index: pad_level(whole.values(level.index), pad) for level in banded.levels}
    window_tops = {index: [] for index in expected}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "MAX_UNBANDED_PIXELS", 0)
        patch.setattr(build, "RENDER_BAND_ROWS", band_rows)
        patch.setattr(grid_cells, "BAND_ROWS", band_rows)
        for buffer in banded.iterate_level_buffers(banded.levels, pad, window_rows):
            index, top, row_count = buffer.parts[0, [PART_LEVEL, PART_TOP, PART_HEIGHT]]
            assert (buffer.get_values() == expected[index][:, top : top + row_count]).all()
            window_tops[index] += range(top, top + row_count - window_rows + 1)
    for index, values in expected.items():
        assert window_tops[index] == list(range(values.shape[1] - window_rows + 1))


def test_exact_pyramid_agrees_with_the_grid_at_an_octave():
    rgb = generate_texture(120, 160)
    grid, exact = (
        Pyramid.from_image(rgb, spec, LevelRange(0, 0)).values(0).astype(int)
        for spec in (make_spec(), make_spec().to_exact())
    )
    # The grid saturates between its two filters, so only luma agrees everywhere.
    assert abs(grid - exact)[0].max() <= 1
    assert np.quantile(abs(grid - exact), 0.99) <= 1


@pytest.mark.parametrize("cell", [1, 3, 4])
def test_other_schedules_are_independent_of_banding(cell, monkeypatch):
    rgb = generate_texture(333, 101)
    levels = []
    for band_rows in 1000, 17:
        monkeypatch.setattr(octaves, "BAND_ROWS", band_rows)
        pyramid = fastpyr.pyramid(rgb, channels="acf-ycbcr+gray", cell=cell)
        levels.append(b"".join(map(np.ndarray.tobytes, pyramid)))
    assert levels[0] == levels[1]


def test_spec_survives_its_record():
    assert PyramidSpec.from_dict(make_spec().to_dict()) == make_spec()


def test_grid_rejects_other_settings():
    with pytest.raises(InputError, match="needs acf-ycbcr channels"):
        PyramidSpec(schedule=make_spec().schedule)
    with pytest.raises(InputError, match="cell, approximated"):
        replace(make_spec().schedule, cell=4)


@pytest.mark.parametrize("options", [{"cell": 6}, {"exact": True}, {"approximated": 1}], ids=str)
def test_fast_preset_leaves_the_grid_for_options_that_do_not_fit(options):
    assert AcfConfig(**PRESETS["fast"]).spec.reads_planes
    assert type(AcfConfig(**PRESETS["fast"] | options).spec.schedule) is AcfSchedule
