"""The descriptors as scikit-learn transformers."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from fastpyr.core.common.arrays import Array, Float32Array
from fastpyr.core.descriptors.crops import FOVEA_SHAPE
from fastpyr.core.descriptors.flexible import Network, learn_network
from fastpyr.core.descriptors.hmax import c1, s1
from fastpyr.core.descriptors.hog import Norm, compute_stack_fhog, hog
from fastpyr.errors import InputError


class _Descriptor(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = []
        return tags


class _StatelessDescriptor(_Descriptor):
    """A descriptor with no learned parameters. `fit` records only the input shape."""

    shape: tuple[int, ...] | None

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        batch = self._reshape_samples(X)
        self._n_features_out = self._compute_features(batch[:0]).shape[1]
        self.shape_ = batch.shape[1:]
        self.n_features_in_ = int(np.prod(self.shape_))
        return self

    def transform(self, X: ArrayLike) -> Float32Array:
        batch = self._reshape_samples(X)
        if batch.shape[1:] != getattr(self, "shape_", batch.shape[1:]):
            raise InputError(f"X must hold windows of shape {self.shape_}; got {batch.shape[1:]}")
        return self._compute_features(batch)

    def _reshape_samples(self, X: ArrayLike) -> Array:
        batch = np.asarray(X)
        if self.shape is None:
            return batch
        if batch.shape[1:] not in (tuple(self.shape), (np.prod(self.shape),)):
            raise InputError(f"X must hold {self.shape} samples or flat rows; got {batch.shape}")
        return batch.reshape(len(batch), *self.shape)

    def _compute_features(self, batch: Array) -> Float32Array:
        raise NotImplementedError

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags


class Hog(_StatelessDescriptor):
    """HoG of (window, height, width) bytes, or of flat rows if `shape` is (height, width)."""

    def __init__(
        self, cell: int = 8, norm: Norm = "l2-hys", shape: tuple[int, int] | None = None
    ) -> None:
        self.cell = cell
        self.norm = norm
        self.shape = shape

    def _compute_features(self, batch: Array) -> Float32Array:
        return hog(batch, self.cell, self.norm)


class Hmax(_StatelessDescriptor):
    """HMAX's layer "c1" or "s1" of windows, which are given as for `Hog`."""

    def __init__(self, layer: str = "c1", shape: tuple[int, int] | None = None) -> None:
        self.layer = layer
        self.shape = shape

    def _compute_features(self, batch: Array) -> Float32Array:
        if self.layer not in ("c1", "s1"):
            raise InputError(f"layer must be 'c1' or 's1'; got {self.layer!r}")
        values = c1(batch) if self.layer == "c1" else s1(batch)
        return values.reshape(len(values), int(np.prod(values.shape[1:])))


class FoveatedHog(_StatelessDescriptor):
    """FHoG of the stacks that `foveate` gives, or of their flat rows."""

    shape = FOVEA_SHAPE

    def _compute_features(self, batch: Array) -> Float32Array:
        return compute_stack_fhog(batch)


class FlexibleFeature(_Descriptor):
    """The C layer of a network that `fit` learns from foveated stacks, as `network_`."""

    network_: Network

    def __init__(
        self,
        pools: int = 128,
        pool_size: int = 64,
        units_per_pool: int = 40,
        c_units: int = 2048,
        afferents: int = 16,
        layout: ArrayLike | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.pools = pools
        self.pool_size = pool_size
        self.units_per_pool = units_per_pool
        self.c_units = c_units
        self.afferents = afferents
        self.layout = layout
        self.random_state = random_state

    @classmethod
    def from_network(cls, network: Network) -> Self:
        """Return a fitted transformer that wraps `network`."""
        pools, units_per_pool, pool_size = network.weights.shape
        feature = cls(pools, pool_size, units_per_pool, *network.afferents.shape)
        feature.network_ = network
        return feature

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        settings = self.get_params()
        rng = check_random_state(settings.pop("random_state"))
        self.network_ = learn_network(X, rng, **settings)
        return self

    def transform(self, X: ArrayLike) -> Float32Array:
        check_is_fitted(self)
        return self.network_.c_layer(X)

    @property
    def n_features_in_(self) -> int:
        return self.network_.input_count

    @property
    def _n_features_out(self) -> int:
        return len(self.network_.afferents)
