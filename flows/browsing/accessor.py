"""One image's pyramid as an xarray tree, and the `.fastpyr` accessor of trees and their levels."""

import json
from collections.abc import Callable, Mapping
from math import inf
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing
lazy from matplotlib.figure import Figure

from fastpyr.core.boxes.detections import BOX_COLUMNS
from fastpyr.core.common.arrays import Float32Array, Size, UInt8Array
from fastpyr.core.detectors.base import Detector
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.spec import Level, LevelRange, PyramidSpec
from fastpyr.errors import InputError
from fastpyr.flows.browsing.windows import WINDOW_TOLERANCE_OCTAVES, find_nearest_scale, fit_window
from fastpyr.flows.jobs.default_model import choose_model_for_spec
from fastpyr.storage.models.files import ModelLike, load_model
from fastpyr.storage.pyramid_store import catalog
from fastpyr.storage.pyramid_store.layout import format_level_name
from fastpyr.storage.sources.stores import read_original_pixels
lazy from fastpyr.flows.browsing.plots import plot_comparison, plot_level, plot_pyramid


class _LazyLevel(BackendArray):
    def __init__(
        self, read_level: Callable[[int], Float32Array], index: int, shape: tuple[int, ...]
    ) -> None:
        self._read_level = read_level
        self._index = index
        self.shape = shape
        self.dtype = np.dtype(np.float32)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        values = self._read_level(self._index)
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, values.__getitem__
        )


def build_level_coordinates(level: Level, strides: tuple[float, ...]) -> dict[str, Any]:
    """Return a level's coordinates. `y` and `x` are the cell centers, in pixels of the image."""
    centers = {
        axis: (axis, (np.arange(cell_count) + level.inset + 0.5) * stride, {"units": "pixels"})
        for axis, cell_count, stride in zip("yx", level.shape, strides, strict=True)
    }
    return centers | {"level": level.index, "scale": level.scale, "computed": level.computed}


def build_pyramid_tree(
    size: Size,
    spec: PyramidSpec,
    level_range: LevelRange,
    read_level: Callable[[int], Float32Array],
) -> xr.DataTree:
    """Return a tree with a child for each level. `read_level(index)` is called on first access."""
    channel_names = list(spec.channels.names)
    children = {}
    for level in spec.get_levels(size, level_range):
        strides = level.get_stride(size)
        shape = (len(channel_names), *level.shape)
        lazy_array = indexing.LazilyIndexedArray(_LazyLevel(read_level, level.index, shape))
        cached_array = indexing.MemoryCachedArray(lazy_array)  # type: ignore[no-untyped-call]
        variable = xr.Variable(("channel", "y", "x"), cached_array, {"stride": strides})
        dataset = xr.Dataset({"channels": variable}, build_level_coordinates(level, strides))
        children[format_level_name(level.index)] = xr.DataTree(dataset)
    attributes = {
        "height": size[0],
        "width": size[1],
        "spec": json.dumps(spec.to_dict()),
        "span": json.dumps(level_range.to_dict()),
    }
    return xr.DataTree(xr.Dataset(None, {"channel": channel_names}, attributes), children)


@xr.register_datatree_accessor("fastpyr")  # type: ignore[no-untyped-call]
class PyramidAccessor:
    """`tree.fastpyr`, for a tree from `open_pyramids`. A level is a (channel, y, x) DataArray."""

    def __init__(self, tree: xr.DataTree) -> None:
        self._tree = tree.root

    @property
    def levels(self) -> list[xr.DataArray]:
        """All levels, finest first."""
        if "spec" not in self._tree.attrs or "height" not in self._tree.attrs:
            raise InputError("this needs the tree of one image: open_pyramids(store)[name]")
        return [child.to_dataset()["channels"] for child in self._tree.children.values()]

    def _get_nonempty_levels(self) -> list[xr.DataArray]:
        if not (levels := self.levels):
            raise InputError("this image is too small to have any level")
        return levels

    def _get_spec(self) -> PyramidSpec:
        return PyramidSpec.from_dict(json.loads(self._tree.attrs["spec"]))

    def _load_model(self, model: ModelLike | None) -> Detector:
        """Load `model`, or by default the bundled model that the pyramid was made for."""
        return load_model(choose_model_for_spec(self._get_spec()) if model is None else model)

    def at_scale(self, scale: float) -> xr.DataArray:
        """Return the level nearest to `scale`, which may be one level beyond the stored range."""
        if not 0 < scale < inf:
            raise InputError(f"scale must be a positive number; got {scale}")
        return self._find_level(scale)

    def _find_level(self, scale: float, tolerance_octaves: float = 0) -> xr.DataArray:
        levels = self._get_nonempty_levels()
        scales = [level["scale"].item() for level in levels]
        return levels[find_nearest_scale(scales, scale, self._get_spec(), tolerance_octaves)]

    def at_height(self, height: float, model: ModelLike | None = None) -> xr.DataArray:
        """Return the level on which `model` detects objects that are `height` pixels tall."""
        scale, _ = fit_window(self._load_model(model), height, height)
        return self._find_level(scale)

    def window(self, detection: Mapping[str, Any], model: ModelLike | None = None) -> xr.DataArray:
        """Return the cells of `model`'s window around a detection, such as a row of a result.

        Cells beyond the level are NaN. For a part model, these are the cells under its root.
        """
        x, y, width, height = (float(detection[name]) for name in BOX_COLUMNS)
        scale, window_shape = fit_window(self._load_model(model), height, width)
        level = self._find_level(scale, WINDOW_TOLERANCE_OCTAVES)
        centers = y + height / 2, x + width / 2
        for axis, center, cell_count, stride in zip(
            "yx", centers, window_shape, level.attrs["stride"], strict=True
        ):
            start = round(center / stride - cell_count / 2)
            level = level.reindex({axis: (np.arange(start, start + cell_count) + 0.5) * stride})
        return level

    def image(self) -> UInt8Array:
        """Return the RGB pixels, read from the source that the image was cached from."""
        url = self._tree.attrs["store"]
        entry = catalog.find_entry(catalog.read_catalog(url), self._tree.attrs["image"])
        return read_original_pixels(catalog.build_stored_ref(url, entry))

    def exact(self, rgb: UInt8Array | None = None) -> xr.DataTree:
        """Return the pyramid with no level approximated, from `rgb` or else from `image()`."""
        attributes = self._tree.attrs
        spec = self._get_spec().to_exact()
        level_range = LevelRange.from_dict(json.loads(attributes["span"]))
        pyramid = Pyramid.from_image(self.image() if rgb is None else rgb, spec, level_range)
        cached_size = attributes["height"], attributes["width"]
        if pyramid.size != cached_size:
            raise InputError(f"rgb must have the cached size {cached_size}; got {pyramid.size}")
        tree = build_pyramid_tree(pyramid.size, spec, level_range, pyramid.__getitem__)
        tree.attrs = attributes | tree.attrs
        return tree

    def compare(self, scale: float, rgb: UInt8Array | None = None) -> xr.Dataset:
        """Return the level nearest to `scale` as `approximated`, `exact` and `difference`."""
        level = self.at_scale(scale)
        exact = level.copy(data=PyramidAccessor(self.exact(rgb)).at_scale(scale).values)
        return xr.Dataset({"approximated": level, "exact": exact, "difference": level - exact})

    def plot(self, channel: str | None = None) -> Figure:
        """Plot one channel, by default the first, of every level at its relative size."""
        return plot_pyramid(self._get_nonempty_levels(), channel)

    def plot_comparison(self, scale: float, rgb: UInt8Array | None = None) -> Figure:
        """Plot the channels of a level: approximated, exact, and their difference."""
        return plot_comparison(self.compare(scale, rgb))


@xr.register_dataarray_accessor("fastpyr")  # type: ignore[no-untyped-call]
class LevelAccessor:
    """`level.fastpyr`, for a level or a window."""

    def __init__(self, level: xr.DataArray) -> None:
        self._level = level

    def plot(self) -> Figure:
        """Plot a panel for each channel."""
        if self._level.dims != ("channel", "y", "x"):
            raise InputError(f"a level has the dimensions channel, y, x; got {self._level.dims}")
        return plot_level(self._level)
