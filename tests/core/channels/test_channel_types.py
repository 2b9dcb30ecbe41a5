"""Each channel type against a float64 reference implementation."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import fastpyr
from fastpyr.core.channels.registry import list_channel_types, resolve_channels
from fastpyr.core.pyramid import octaves
from fastpyr.core.pyramid.spec import AcfSchedule, PyramidSpec
from tests.helpers.core_references import compute_votes, convert_to_luv, generate_texture


def compute_gray(rgb):
    return (rgb @ [0.299, 0.587, 0.114])[None]


def compute_difference_of_gaussians(rgb):
    inner, outer = (
        ndimage.gaussian_filter(compute_gray(rgb)[0], sigma, radius=3) for sigma in (0.71, 1.14)
    )
    return abs(inner - outer)[None]


def compute_local_std(rgb):
    padded = np.pad(compute_gray(rgb)[0], 2, "symmetric")
    return np.lib.stride_tricks.sliding_window_view(padded, (5, 5)).std(axis=(2, 3))[None]


def add_average_pooling(compute_pixel_values):
    def compute_cells(rgb, cell):
        values = compute_pixel_values(rgb)
        return values.reshape(len(values), -1, cell, rgb.shape[1] // cell, cell).mean(axis=(2, 4))

    return compute_cells


def compute_hog(rgb, cell):
    def build_pooling_matrix(length):
        distance = (np.arange(length) + 0.5) / cell - 0.5 - np.arange(length // cell)[:, None]
        return np.maximum(0, 1 - abs(distance)) / cell

    planes = np.rint(255 * rgb).transpose(2, 0, 1)
    histograms = (
        build_pooling_matrix(len(rgb))
        @ compute_votes(planes, 9)
        @ build_pooling_matrix(rgb.shape[1]).T
    )
    energy = np.pad((histograms**2).sum(axis=0), 1, "edge")
    norms = np.sqrt(energy[:-1, :-1] + energy[:-1, 1:] + energy[1:, :-1] + energy[1:, 1:] + 0.01)
    block_norms = norms[:-1, :-1], norms[:-1, 1:], norms[1:, :-1], norms[1:, 1:]
    return np.concatenate([np.minimum(histograms / norm, 0.2) for norm in block_norms])


REFERENCES = {
    "gray": add_average_pooling(compute_gray),
    "luv": add_average_pooling(convert_to_luv),
    "gradient-histogram": add_average_pooling(lambda rgb: compute_votes(compute_gray(rgb), 6)),
    "normalized-gradient-histogram": add_average_pooling(
        lambda rgb: compute_votes(compute_gray(rgb), 6, normalized=True)
    ),
    "difference-of-gaussians": add_average_pooling(compute_difference_of_gaussians),
    "local-standard-deviation": add_average_pooling(compute_local_std),
    "hog": compute_hog,
}


def compute_base_cells(rgb, name, cell):
    """Return the unsmoothed cells at scale 1, in the channels' own units."""
    spec = PyramidSpec(resolve_channels(name), AcfSchedule(cell))
    level = spec.schedule.get_level(rgb.shape[:2], 0)
    cells = octaves.CellStream(rgb, spec, [level]).compute_all_cells()
    gains, offsets = spec.channels.cell_encoding.T[:, :, None, None]
    return (cells[0][:, :, : level.shape[1]].transpose(1, 0, 2) - offsets) / gains


def test_registry_is_consistent_and_covered():
    assert set(list_channel_types()) == {*REFERENCES, "acf", "acf-ycbcr", "fhog"}
    assert [resolve_channels(name).name for name in list_channel_types()] == list_channel_types()


@pytest.mark.parametrize("name", REFERENCES)
@given(st.integers(2, 40), st.integers(2, 40), st.sampled_from([1, 2, 3, 4, 8]))
def test_cells_match_reference(name, rows, columns, cell):
    rgb = generate_texture(rows * cell, columns * cell, rows)
    channels = resolve_channels(name)
    highs = np.array([channel.high for channel in channels.channels])[:, None, None]
    actual = np.minimum(compute_base_cells(rgb, name, cell), highs)
    expected = np.minimum(REFERENCES[name](rgb / 255, cell), highs)
    errors = abs(actual - expected) / channels.steps[:, None, None]
    # In quantization steps. Rounding may select the adjacent luminance step in LUV.
    assert np.mean(errors > 0.5) <= (0.02 if name == "luv" else 0)
    assert np.median(errors) < 0.05


@pytest.mark.parametrize("name", REFERENCES)
def test_levels_are_independent_of_banding(name, monkeypatch):
    rgb = generate_texture(333, 101)
    levels = []
    for band_rows in 1000, 128, 17:
        monkeypatch.setattr(octaves, "BAND_ROWS", band_rows)
        levels.append(b"".join(map(np.ndarray.tobytes, fastpyr.pyramid(rgb, channels=name))))
    assert levels[0] == levels[1] == levels[2]


def test_cells_are_independent_of_cpu():
    script = """if True:
        import hashlib, fastpyr
        from tests.core.channels.test_channel_types import REFERENCES, generate_texture
        for name in REFERENCES:
            pyramid = fastpyr.pyramid(generate_texture(150, 211), channels=name)
            cells = b"".join(pyramid.get_cells(index).tobytes() for index in (0, 8, 16))
            print(hashlib.sha256(cells).hexdigest())
    """
    generic_cpu = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_BOUNDSCHECK": "1"}
    native, generic = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | cpu).split()
        for cpu in ({}, generic_cpu)
    )
    assert native == generic
    assert len(set(native)) == len(REFERENCES)


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("size", [(1, 1), (3, 200), (200, 3)])
def test_flat_image_has_no_contrast(name, size):
    values = compute_base_cells(np.full((*size, 3), 204, np.uint8), name, 4)
    expected = {"gray": 0.8, "luv": convert_to_luv(np.full((1, 1, 3), 0.8))}.get(name, 0)
    np.testing.assert_allclose(values - expected, 0, atol=1e-3)


def test_ranges_fit_photo_values(data):
    rgb = fastpyr.read_image(data / "golden" / "car.png")
    for name in REFERENCES:
        values = fastpyr.pyramid(rgb, channels=name).values(8)
        assert values.max() > 64, name
        assert name == "hog" or np.mean(values == 255) < 0.01, name  # HOG clips by design


def test_concatenation_matches_its_parts():
    names = ["luv", "dog", "hog", "gray"]
    rgb = generate_texture(300, 90)
    concatenated = fastpyr.pyramid(rgb, channels="+".join(names))
    parts = [fastpyr.pyramid(rgb, channels=name) for name in names]
    assert concatenated.spec.lambdas == sum((part.spec.lambdas for part in parts), ())
    for index in 0, 3, 8, 13:
        np.testing.assert_array_equal(
            concatenated[index], np.concatenate([part[index] for part in parts])
        )


@pytest.mark.parametrize("channels", [*REFERENCES, "acf+gray", ["luv", "hog+local-std"]])
def test_spec_round_trips_through_json(channels):
    spec = PyramidSpec(resolve_channels(channels))
    assert PyramidSpec.from_dict(json.loads(json.dumps(spec.to_dict()))) == spec


def test_names_are_normalized():
    assert resolve_channels(" Grey + gradient_histogram") == resolve_channels(
        ["gray", resolve_channels("gradient-histogram")]
    )


@pytest.mark.parametrize(
    ("channels", "message"),
    [
        ("sift", "unknown channel type 'sift'; expected one of: acf, .*gray"),
        ("joined", "unknown channel type"),
        ("acf+luv", "'L' more than once"),
        ([], "must list 1 to 16 channel types"),
        ("gray+" * 16 + "hog", "must list 1 to 16"),
        (np.mean, "fastpyr.channel"),
    ],
)
def test_invalid_channels_are_rejected(channels, message):
    with pytest.raises(fastpyr.InputError, match=message):
        resolve_channels(channels)
