import numpy as np
import pytest
from sklearn.datasets import load_sample_image


@pytest.fixture(scope="session")
def photo():
    """Return a real photo that scikit-learn ships."""
    return load_sample_image("china.jpg")


@pytest.fixture(scope="session")
def boxes():
    """Return more boxes than a vector has lanes, some of them beyond the border."""
    return np.random.default_rng(0).uniform((-20, -20, 20, 20), (400, 280, 120, 120), (150, 4))
