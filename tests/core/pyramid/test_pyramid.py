"""ACF pyramids: golden values from the toolbox, the float64 reference, and invariants."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpyr
from fastpyr.core.channels.acf import AcfChannels
from fastpyr.core.kernels.simd import compute_pitch
from fastpyr.core.pyramid import build, octaves
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.level_buffers import PART_HEIGHT, PART_LEVEL, PART_TOP
from fastpyr.core.pyramid.spec import AcfSchedule, LevelRange, PyramidSpec
from tests.helpers import core_references as reference
from tests.helpers.core_references import generate_texture

GOLDEN_NAMES = ["street_320x240", "odd_301x227"]
CHANNEL_GROUPS = [slice(0, 3), slice(3, 4), slice(4, 10)]
# Maximum and mean error of color, magnitude and histograms, from the toolbox's approximations.
SINGLE_SCALE_TOLERANCES = [(3e-4, 3e-5), (7e-3, 4e-4), (6e-2, 5e-4)]
PYRAMID_TOLERANCES = [(2e-4, 3e-5), (5e-3, 1e-4), (2e-2, 2e-4)]


def load_golden(data, name):
    directory = data / "golden"
    return fastpyr.read_image(directory / f"{name}.png"), np.load(directory / f"{name}.npz")


def assert_close(values, expected, tolerances, quantization_steps):
    """Compare each channel group, excluding half a quantization step from each error."""
    excess = (abs(values - expected) - quantization_steps[:, None, None] / 2).clip(0)
    for group, (max_error, mean_error) in zip(CHANNEL_GROUPS, tolerances, strict=True):
        assert excess[group].max() <= max_error
        assert excess[group].mean() <= mean_error


def assert_level_close(model, pyramid, index, expected):
    channels = model.spec.channels
    lows, steps = channels.lows[:, None, None], channels.steps[:, None, None]
    buffer = pyramid.render_padded(pyramid.get_level(index), model.window.pad)
    values = buffer.get_values() * steps + lows
    clipped = expected.clip(lows, lows + 255 * steps)
    assert_close(values, clipped, PYRAMID_TOLERANCES, channels.steps)


@pytest.mark.parametrize("name", GOLDEN_NAMES)
def test_single_scale_channels_match_toolbox(data, name):
    """Gradients start from the toolbox's LUV: normalization amplifies its noise in U and V."""
    rgb, expected = load_golden(data, name)
    channels = AcfChannels()
    height, width = expected["luv"].shape[1:]
    planes = np.zeros((height, 3, compute_pitch(width)), np.float32)
    planes[:, :, :width] = expected["luv"].transpose(1, 0, 2)
    cells = np.zeros((height // 4, 10, compute_pitch(width // 4)), np.uint16)
    channels.compute_cells(planes, (height, width), 4, range(height // 4), cells)
    cells = cells[:, :, : width // 4].transpose(1, 0, 2)
    cells[:3] = fastpyr.pyramid(rgb[:height, :width]).get_cells(0)[:3]
    gain, offset = channels.cell_encoding.T[:, :, None, None]
    assert_close(
        (cells - offset) / gain, expected["chns"], SINGLE_SCALE_TOLERANCES, 1 / gain.ravel()
    )


@pytest.mark.parametrize("name", GOLDEN_NAMES)
def test_fast_and_exact_pyramids_match_toolbox(data, acf_inria, name):
    rgb, expected = load_golden(data, name)
    model = fastpyr.load_model(acf_inria)
    fast_pyramid = Pyramid.from_image(rgb, model.spec, model.level_range)
    assert [level.scale for level in fast_pyramid.levels] == expected["scales"].tolist()
    strides = [level.get_stride(fast_pyramid.size) for level in fast_pyramid.levels]
    np.testing.assert_allclose(np.divide(4, strides), expected["scaleshw"])
    for level in fast_pyramid.levels:
        assert_level_close(model, fast_pyramid, level.index, expected[f"pyr_{level.index:02}"])
    exact_pyramid = Pyramid.from_image(rgb, model.spec.to_exact(), model.level_range)
    for index in 1, 4, 5:
        assert_level_close(model, exact_pyramid, index, expected[f"exact_{index:02}"])


def test_soft_bins_and_small_cells_match_toolbox(data):
    rgb, expected = load_golden(data, "odd_301x227")
    model = fastpyr.load_model(data / "models" / "acf" / "AcfCaltech+Detector.mat")
    pyramid = Pyramid.from_image(rgb, model.spec, model.level_range)
    assert [level.scale for level in pyramid.levels] == expected["caltech_scales"].tolist()
    for index in 1, 8:
        assert_level_close(model, pyramid, index, expected[f"caltech_pyr_{index:02}"])


specs = st.builds(
    PyramidSpec,
    st.builds(AcfChannels, smoothing=st.sampled_from([0.0, 1.0]), soft=st.booleans()),
    st.builds(
        AcfSchedule,
        st.integers(2, 6),
        st.integers(1, 10),
        st.integers(0, 9),
        halves_rgb=st.booleans(),
    ),
    st.just((0.0, 0.1, 0.2)),
)


@given(spec=specs, height=st.integers(24, 170), width=st.integers(24, 90), upsample=st.booleans())
def test_pyramid_matches_reference(spec, height, width, upsample):
    rgb = generate_texture(height, width)
    level_range = LevelRange(-upsample * spec.schedule.per_octave, None, (24, 24))
    pyramid = Pyramid.from_image(rgb, spec, level_range)
    for level in pyramid.levels[::3]:
        if min(spec.schedule.get_level(pyramid.size, level.source_index).image_size) > 1:
            expected = reference.compute_level(rgb, spec, level.index)
            error = abs(pyramid.values(level.index) - expected)
            # A few pixels cross a luminance step, or select another color's gradient.
            assert error.mean() < 0.3
            assert np.quantile(error, 0.99) < 1


def test_level_is_independent_of_level_range():
    rgb = generate_texture(200, 150)
    spec = PyramidSpec(lambdas=(0, 0.1, 0.1))
    full_pyramid = Pyramid.from_image(rgb, spec, LevelRange(-8))
    for level in full_pyramid.levels:
        single_level_pyramid = Pyramid.from_image(rgb, spec, LevelRange(level.index, level.index))
        assert (single_level_pyramid.values(level.index) == full_pyramid.values(level.index)).all()


@pytest.mark.parametrize("width", range(41, 50))
def test_image_of_object_size_has_one_level(width):
    assert PyramidSpec().get_levels((100, width), LevelRange(0, None, (100, 41)))[0].index == 0


def test_pyramids_from_cells_and_levels_match_original():
    original = fastpyr.pyramid(generate_texture(131, 203))
    sources = original.spec.get_source_levels(original.size, original.level_range)
    cells = {level.index: original.get_cells(level.index).copy() for level in sources}
    values = {level.index: original.values(level.index) for level in original.levels}
    for create_pyramid, arrays in (Pyramid.from_cells, cells), (Pyramid.from_levels, values):
        rebuilt = create_pyramid(original.size, original.spec, original.level_range, arrays)
        for level in original.levels:
            expected = reference.pad_level(values[level.index], (4, 3))
            assert (rebuilt.render_padded(level, (4, 3)).get_values() == expected).all()


@given(
    spec=specs, height=st.integers(150, 900), band_rows=st.integers(16, 70), upsample=st.booleans()
)
def test_levels_are_independent_of_banding(spec, height, band_rows, upsample):
    rgb = generate_texture(height, 70)
    pad = (3, 2)
    window_rows = 9
    level_range = LevelRange(-upsample * spec.schedule.per_octave, None, (20, 20))
    full_pyramid = Pyramid.from_image(rgb, spec, level_range)
    expected = {
        level: reference.pad_level(full_pyramid.values(level.index), pad)
        for level in full_pyramid.levels
    }
    window_tops = {level: [] for level in expected}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "MAX_UNBANDED_PIXELS", 0)
        patch.setattr(build, "RENDER_BAND_ROWS", band_rows // 4)
        patch.setattr(octaves, "BAND_ROWS", band_rows)
        banded_pyramid = Pyramid.from_image(rgb, spec, level_range)
        for buffer in banded_pyramid.iterate_level_buffers(full_pyramid.levels, pad, window_rows):
            index, top, row_count = buffer.parts[0, [PART_LEVEL, PART_TOP, PART_HEIGHT]]
            level = full_pyramid.get_level(index)
            assert (buffer.get_values() == expected[level][:, top : top + row_count]).all()
            window_tops[level] += range(top, top + row_count - window_rows + 1)
    for level, values in expected.items():
        assert window_tops[level] == list(range(values.shape[1] - window_rows + 1))


@given(
    st.tuples(st.integers(8, 3000), st.integers(8, 3000)), st.floats(0.51, 1), st.floats(0.51, 1)
)
def test_max_shape_contains_smaller_images(size, height_ratio, width_ratio):
    spec = PyramidSpec()
    scaled_size = (int(size[0] * height_ratio) + 1, int(size[1] * width_ratio) + 1)
    smaller_size = tuple(map(min, size, scaled_size, strict=True))
    for level in spec.get_levels(smaller_size, LevelRange(-8)):
        assert np.less_equal(level.shape, spec.get_max_shape(size, level.index)).all()


def test_levels_are_in_channel_units():
    level = fastpyr.pyramid(np.full((64, 64, 3), 255, np.uint8))[3]
    white = [100 / 270, 88 / 270, 134 / 270, *[0] * 7]
    np.testing.assert_allclose(level.mean(axis=(1, 2)), white, atol=0.002)


def test_spec_round_trips_and_exact_spec_ignores_lambdas():
    spec = PyramidSpec(AcfChannels(soft=True), AcfSchedule(2, 4, 3), (0, 0.1, 0.2))
    assert PyramidSpec.from_dict(spec.to_dict()) == spec
    assert spec.to_exact() == replace(spec, lambdas=(0, 0.3, 0.3)).to_exact()


def test_spec_record_has_released_keys():
    assert PyramidSpec().to_dict() == {
        "channels": {"name": "acf", "smoothing": 1.0, "soft": False},
        "schedule": {
            "name": "acf",
            "cell": 4,
            "per_octave": 8,
            "approximated": 7,
            "smooth": True,
            "halves_rgb": False,
        },
        "lambdas": [0.0, 0.0, 0.0],
    }


@pytest.mark.parametrize("section", ["channels", "schedule"])
def test_spec_record_with_unknown_key_is_rejected(section):
    record = PyramidSpec().to_dict()
    record[section]["gamma"] = 2.2
    with pytest.raises(fastpyr.InputError, match=r"unknown settings .*: gamma"):
        PyramidSpec.from_dict(record)


def test_exact_pyramid_rejects_approximated_levels():
    with pytest.raises(fastpyr.InputError, match="approximated must be 0 or None"):
        fastpyr.pyramid(generate_texture(32, 32), exact=True, approximated=3)
