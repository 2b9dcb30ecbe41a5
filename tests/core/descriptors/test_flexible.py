import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from fastpyr.core.descriptors.crops import foveate
from fastpyr.core.descriptors.flexible import make_fovea_layout
from fastpyr.core.descriptors.transformers import FlexibleFeature
from fastpyr.errors import InputError

SMALL = {"pools": 12, "c_units": 50}


@pytest.fixture(scope="module")
def rows(photo, boxes):
    return foveate(photo, boxes).reshape(len(boxes), -1)


@pytest.fixture(scope="module")
def network(rows):
    return FlexibleFeature(**SMALL).fit(rows).network_


def test_the_defaults_are_the_papers(rows):
    network = FlexibleFeature().fit(rows[:20]).network_
    assert (network.weights.shape, network.afferents.shape) == ((128, 40, 64), (2048, 16))


def test_the_layers_match_their_definitions(rows, network):
    centered = rows[:, network.pools] - network.means.astype(float)
    simple = np.einsum("npm,pum->npu", centered, network.weights).reshape(len(rows), -1)
    np.testing.assert_allclose(network.s_layer(rows), simple, atol=1e-3)
    expected = abs(simple)[:, network.afferents].max(axis=2)
    np.testing.assert_allclose(network.c_layer(rows), expected, atol=1e-3)


def test_a_pool_is_its_seeds_most_correlated_inputs(rows, network):
    for pool in network.pools[:3]:
        centered = rows - rows.mean(axis=0)
        unit = centered / np.linalg.norm(centered, axis=0)
        strengths = abs(unit[:, pool[0]] @ unit)
        assert strengths[pool].min() >= np.delete(strengths, pool).max() - 1e-5


def test_learning_is_invariant_to_input_order(rows, network):
    order = np.random.default_rng(1).permutation(rows.shape[1])
    permuted_network = FlexibleFeature(**SMALL).fit(rows[:, order]).network_
    unseen = rows[::-1] // 2 + rows // 2
    assert np.array_equal(permuted_network.s_layer(unseen[:, order]), network.s_layer(unseen))
    permuted_feature = FlexibleFeature(**SMALL, layout=make_fovea_layout()[order]).fit(
        rows[:, order]
    )
    assert np.array_equal(permuted_feature.transform(unseen[:, order]), network.c_layer(unseen))


def test_s_units_unmix_independent_sources():
    rng = np.random.default_rng(0)
    sources = rng.laplace(size=(3000, 4))
    mixed = (128 + 3 * sources @ rng.normal(size=(4, 16))).clip(0, 255).round().astype(np.uint8)
    feature = FlexibleFeature(1, 16, 4, 1, 1, layout=np.ones((16, 3))).fit(mixed)
    matches = abs(np.corrcoef(sources.T, feature.network_.s_layer(mixed).T)[:4, 4:])
    assert (matches.max(axis=1) > 0.98).all()


def test_pools_and_c_units_are_local():
    rng = np.random.default_rng(0)
    smooth = gaussian_filter(rng.normal(size=(400, 24, 24)), (0, 1.5, 1.5))
    layout = np.column_stack([*np.indices((24, 24)).reshape(2, -1)[::-1], np.ones(576)])
    samples = (128 + 100 * smooth).clip(0, 255).astype(np.uint8)
    network = FlexibleFeature(30, 16, 8, 40, 4, layout).fit(samples).network_
    positions = layout[network.pools, :2]
    assert positions.std(axis=1).max() < 2
    assert positions.mean(axis=1)[network.afferents // 8].std(axis=1).mean() < 1


def test_c_units_respond_to_an_edge_of_either_sign_in_new_samples():
    rng = np.random.default_rng(0)
    images = rng.normal(128, 10, (1000, 8, 8))
    images[::10, :, :4] += rng.choice([-60, 60], (100, 1, 1))
    samples = images.clip(0, 255).astype(np.uint8)
    feature = FlexibleFeature(1, 64, 40, 1, 40, layout=np.ones((64, 3))).fit(samples[:500])
    responses = feature.transform(samples[500:])[:, 0]
    assert np.mean(responses[::10, None] > np.delete(responses, np.s_[::10])) > 0.85


def test_ica_filters_whiten_near_gaussian_samples():
    """Such samples make the FastICA update nearly singular."""
    for seed in range(60):
        samples = np.random.default_rng(seed).normal(128, 10, (500, 64)).astype(np.uint8)
        network = FlexibleFeature(1, 64, 40, 1, 40, layout=np.ones((64, 3))).fit(samples).network_
        covariance = np.cov(network.s_layer(samples).T, bias=True)
        np.testing.assert_allclose(covariance, np.eye(40), atol=1e-3)


def test_blank_samples_give_zeros():
    blank = np.full((5, 8, 32, 32), 9, np.uint8)
    assert not FlexibleFeature(**SMALL).fit_transform(blank).any()


def test_invalid_input_is_rejected(rows, network):
    with pytest.raises(InputError, match="2 samples or more"):
        FlexibleFeature().fit(rows[:1])
    with pytest.raises(InputError, match="units_per_pool must be from 1 to 8"):
        FlexibleFeature(pool_size=8).fit(rows)
    with pytest.raises(InputError, match="layout must have"):
        FlexibleFeature().fit(rows[:, :100])
    with pytest.raises(InputError, match="learned from 8192 inputs; got 100"):
        network.c_layer(rows[:, :100])
