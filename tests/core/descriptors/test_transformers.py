import pickle
import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.utils import estimator_checks

from fastpyr.core.descriptors.transformers import FlexibleFeature, FoveatedHog, Hmax, Hog
from fastpyr.errors import InputError

CASES = [
    (Hog(), (24, 32)),
    (Hog(4, "l1", shape=(16, 24)), (384,)),
    (Hmax(), (24, 32)),
    (Hmax("s1"), (4, 8)),
    (FoveatedHog(), (8, 32, 32)),
    (FoveatedHog(), (8192,)),
    (FlexibleFeature(pools=2, c_units=20), (8, 32, 32)),
]


@pytest.mark.parametrize(("transformer", "shape"), CASES, ids=str)
def test_transformer_follows_scikit_learn_conventions(transformer, shape):
    for check in (
        estimator_checks.check_no_attributes_set_in_init,
        estimator_checks.check_get_params_invariance,
        estimator_checks.check_set_params,
        estimator_checks.check_parameters_default_constructible,
    ):
        check(type(transformer).__name__, clone(transformer))
    batch = np.random.default_rng(0).integers(0, 256, (20, *shape), np.uint8)
    fitted = clone(transformer).fit(batch)
    values = fitted.transform(batch)
    assert values.shape == (20, len(fitted.get_feature_names_out()))
    assert (values.dtype, fitted.n_features_in_) == (np.float32, batch[0].size)
    assert np.array_equal(clone(fitted).fit_transform(list(batch)), values)
    assert np.array_equal(pickle.loads(pickle.dumps(fitted)).transform(batch[17:]), values[17:])
    with pytest.raises(InputError):
        fitted.transform(batch[..., 1:])


def test_only_the_flexible_feature_needs_fitting():
    stacks = np.zeros((1, 8, 32, 32), np.uint8)
    assert FoveatedHog().transform(stacks).shape == (1, 2592)
    with pytest.raises(NotFittedError):
        FlexibleFeature().transform(stacks)


def test_transformer_works_in_a_pipeline():
    windows = np.random.default_rng(0).integers(0, 60, (40, 32, 32), np.uint8)
    windows[::2, 12:20] += 150
    pipeline = make_pipeline(Hog(), LinearSVC())
    assert cross_val_score(pipeline, windows, np.arange(40) % 2, cv=2).min() == 1


def test_the_array_functions_do_not_import_scikit_learn():
    modules = ", ".join(f"fastpyr.core.descriptors.{name}" for name in ("hog", "hmax", "flexible"))
    script = f"import sys, {modules}; print('sklearn' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
