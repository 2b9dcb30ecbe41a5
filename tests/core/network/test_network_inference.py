"""The network kernel against a NumPy reference."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fastpyr.core.network.inference import run_network
from fastpyr.core.network.layers import Layer, Network
from tests.helpers.random_networks import create_network, run_reference


def create_images(network, count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *network.shapes[0]), np.uint8)


@example(0, (1, 1), 4)
@given(st.integers(0, 999), st.tuples(st.integers(1, 24), st.integers(1, 24)), st.integers(4, 40))
def test_run_network_equals_reference(seed, input_size, width):
    network = create_network(seed, input_size, width)
    images = create_images(network, 2, seed)
    np.testing.assert_array_equal(run_network(network, images), run_reference(network, images))


def test_random_network_outputs_depend_on_input():
    network = create_network(0)
    assert len(np.unique(run_network(network, create_images(network, 20)))) > 40


@pytest.mark.parametrize("weight", [16, -16])
def test_largest_partial_sums_do_not_saturate(weight):
    saturating = Layer(
        weights=np.zeros((64, 1, 1, 3), np.int8),
        scales=np.zeros(64, np.float32),
        offsets=np.full(64, 1000, np.float32),
    )
    exact_sum = 64 * 255 * weight
    summing = Layer(
        weights=np.full((4, 1, 1, 64), weight, np.int8),
        scales=np.ones(4, np.float32),
        offsets=np.full(4, 135 - exact_sum, np.float32),
    )
    network = Network((1, 1), (saturating, summing), np.ones(4, np.float32))
    assert run_network(network, create_images(network, 1)).tolist() == [[7, 7, 7, 7]]


def test_run_network_is_independent_of_batch_and_thread():
    network = create_network(1)
    images = create_images(network, 64)
    with ThreadPoolExecutor(4) as executor:
        outputs = executor.map(lambda image: run_network(network, image[None]), images)
    np.testing.assert_array_equal(np.concatenate(list(outputs)), run_network(network, images))


def test_run_network_accepts_empty_batch():
    network = create_network(1)
    assert run_network(network, create_images(network, 0)).shape == (0, 5)


def test_run_network_rejects_other_image_size():
    with pytest.raises(ValueError, match="images must be uint8 of shape"):
        run_network(create_network(1), np.zeros((1, 19, 11, 3), np.uint8))
