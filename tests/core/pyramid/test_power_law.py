import numpy as np
import pytest

import fastpyr
from fastpyr.core.channels.acf import AcfChannels
from fastpyr.core.channels.registry import resolve_channels
from fastpyr.core.pyramid import power_law
from fastpyr.core.pyramid.power_law import ScaleResponse, fit_power_law, measure_response
from tests.helpers.core_references import generate_texture
from tests.helpers.sources import make_noise_image

SCALES = 2 ** -(np.arange(25) / 8)


def build_response(amplitude, slope, intercept=1.0):
    means = amplitude * np.r_[1, intercept * SCALES[1:] ** -slope]
    return ScaleResponse(SCALES, means[:, None])


def test_fit_recovers_known_power_law():
    law = fit_power_law([build_response(amplitude, 0.3, 0.9) for amplitude in (1, 2, 5)])
    assert (law.lambdas, law.intercepts, law.error) == pytest.approx((0.3, 0.9, 0))
    np.testing.assert_allclose(law.std, 0, atol=1e-12)


def test_fit_excludes_weak_responses():
    law = fit_power_law(
        [build_response(1, 0.1), build_response(0.02, 3), build_response(0.03, 0.2)]
    )
    assert law.used_mask.tolist() == [True, False, True]
    np.testing.assert_allclose(law.per_image_lambdas, [[0.1], [0.2]])


def test_fit_rejects_zero_responses():
    with pytest.raises(fastpyr.InputError, match="about zero"):
        fit_power_law([build_response(0, 0.1)] * 3)


def test_response_is_mean_absolute_value():
    black_and_white = np.repeat(np.uint8([0, 255]), 64 * 128 * 3).reshape(128, 128, 3)
    centered = fastpyr.channel(lambda rgb: rgb[..., 0] - 0.5, low=-1, name="centered")
    np.testing.assert_allclose(
        measure_response(black_and_white, centered, 4, [0, 8]).means, 0.5, atol=1e-3
    )


@pytest.mark.parametrize("name", ["gradient-histogram", "normalized-gradient-histogram", "hog"])
@pytest.mark.parametrize("cell", [4, 6])
def test_group_means_equal_response_of_all_channels(name, cell):
    rgb = generate_texture(150, 200)
    channels = resolve_channels(name)
    assert len(channels.to_group_means().channels) == 1
    actual = measure_response(rgb, channels.to_group_means(), cell).means
    np.testing.assert_allclose(actual, measure_response(rgb, channels, cell).means, atol=2e-5)


def test_response_is_independent_of_banding(monkeypatch):
    rgb = make_noise_image(700, 90)
    expected = measure_response(rgb, AcfChannels())
    monkeypatch.setattr(power_law, "_MAX_UNBANDED_PIXELS", 0)
    np.testing.assert_array_equal(measure_response(rgb, AcfChannels()).means, expected.means)
