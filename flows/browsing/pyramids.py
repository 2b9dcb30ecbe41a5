"""A store as lazy xarray objects: the pyramid of one image, or one level of all images."""

import copy
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr
lazy import dask.array as da

from fastpyr.core.common.arrays import Array, Float32Array, Size
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.spec import LevelRange
from fastpyr.errors import InputError
from fastpyr.flows.browsing.accessor import build_level_coordinates, build_pyramid_tree
from fastpyr.flows.browsing.windows import convert_box_table, extract_window_features
from fastpyr.flows.jobs.default_model import choose_model_for_spec
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import Location, redact_url, to_absolute_url
from fastpyr.storage.models.files import ModelLike, load_model
from fastpyr.storage.pyramid_store import catalog
from fastpyr.storage.pyramid_store.blocks import Row, read_pyramids
from fastpyr.storage.pyramid_store.layout import StoreLayout, format_bucket_name, get_bucket
from fastpyr.storage.pyramid_store.source import check_finished, get_row, read_layout
from fastpyr.storage.sources.stores import StoreReader

_MAX_TASK_BYTES = 64 << 20


def open_pyramids(store: Location) -> Pyramids:
    """Open a finished pyramid store for browsing. No level is read until it is used.

    Parameters
    ----------
    store
        The path or URL of an output of `cache`.

    Returns
    -------
    Pyramids
        A mapping from each image name to an `xarray.DataTree`.

    Examples
    --------
    >>> pyramids = fastpyr.open_pyramids("photos.zarr")
    >>> level = pyramids["street.jpg"].fastpyr.at_scale(0.5)
    """
    return Pyramids(store)


class Pyramids(Mapping[str, xr.DataTree]):
    """The pyramids of a store, by image name. Values are float32, in the channels' own units.

    Parameters
    ----------
    store
        The path or URL of an output of `cache`.

    Examples
    --------
    >>> pyramids = fastpyr.open_pyramids("photos.zarr")
    >>> pyramids.level(0).sel(channel="L").mean(["y", "x"]).to_series()
    """

    def __init__(self, store: Location) -> None:
        self.url = to_absolute_url(store)
        check_finished(self.url)
        self.layout = read_layout(self.url)
        self._catalog = catalog.read_catalog(self.url)

    def __len__(self) -> int:
        return len(self._catalog) - int(self._catalog["row"].null_count)

    def __iter__(self) -> Iterator[str]:
        yield from self._stored_entries["image"].to_pylist()

    def __repr__(self) -> str:
        counts = f"{len(self):,} images"
        if failed_count := len(self._catalog) - len(self):
            counts += f" ({failed_count:,} more failed)"
        levels = "octaves" if self.layout.octaves_only else "all levels"
        channels = self.layout.spec.channels
        return f"<Pyramids {redact_url(self.url)}: {counts}, {levels} of {channels} channels>"

    @cached_property
    def _stored_entries(self) -> pa.Table:
        return self._catalog.filter(self._catalog["row"].is_valid())

    @cached_property
    def images(self) -> pd.DataFrame:
        """The width, height and bucket of each stored image, indexed by name."""
        entries = self._stored_entries.select(["image", "width", "height"])
        table = entries.to_pandas().set_index("image")
        sizes = zip(table["height"], table["width"], strict=True)
        return table.assign(bucket=[format_bucket_name(get_bucket(size)) for size in sizes])

    def _find_ref(self, name: str) -> ImageRef:
        entry = catalog.find_entry(self._catalog, name)
        if entry["error"] is not None:
            raise KeyError(f"{name!r} failed when it was cached: {entry['error']}")
        return catalog.build_stored_ref(self.url, entry)

    def __getitem__(self, name: str) -> xr.DataTree:
        """Return a tree with a child for each level, which is read on first access."""
        row = get_row(self._find_ref(name))
        read_level = partial(_read_image_level, self.url, self.layout, row)
        tree = build_pyramid_tree(row.size, self.layout.spec, self.layout.level_range, read_level)
        tree.attrs |= {"image": name, "store": self.url}
        return tree

    def pyramid(self, name: str) -> Pyramid:
        """Return all levels of the image `name`, in memory, as `Detector.scan` takes them."""
        [pyramid] = StoreReader().read_images([self._find_ref(name)], ())
        return _raise_if_error(pyramid)

    def level(self, index: int, bucket: str | None = None) -> xr.DataArray:
        """Return one level of many images.

        Parameters
        ----------
        index
            The level: 0 is scale 1, and negative levels are upsampled.
        bucket
            The bucket of the images, such as "640x480". By default, all images.

        Returns
        -------
        xarray.DataArray
            A Dask array of (image, channel, y, x). Cells beyond an image are NaN, as is all of an
            image that is too small to have the level.
        """
        entries = self._select_entries(bucket)
        names, heights, widths, row_indices = (column.to_numpy() for column in entries.columns)
        spec = self.layout.spec
        level_range = _get_single_level_range(self.layout, index)
        sizes = np.unique(np.column_stack([heights, widths]), axis=0).tolist()
        levels = [level for size in sizes for level in spec.get_levels(tuple(size), level_range)]
        if not (levels and self.layout.level_range.covers(level_range)):
            raise InputError(f"no image of the store has a level {index}")
        row_counts, column_counts = zip(*(level.shape for level in levels), strict=True)
        padded_shape = max(row_counts), max(column_counts)
        image_shape = (len(spec.channels.names), *padded_shape)
        images_per_task = max(1, _MAX_TASK_BYTES // (np.float32().itemsize * prod(image_shape)))
        rows = np.column_stack([heights, widths, row_indices])
        batches = da.from_array(rows, chunks=(images_per_task, -1))
        values = batches.map_blocks(
            partial(_read_padded_level, self.url, self.layout, index, padded_shape),
            drop_axis=1,
            new_axis=(1, 2, 3),
            chunks=(batches.chunks[0], *image_shape),
            meta=np.empty((0, 0, 0, 0), np.float32),
        )
        scale = spec.schedule.get_nominal_scale(index)
        stride = spec.schedule.cell / scale
        nominal_level = levels[0]._replace(scale=scale, shape=padded_shape)
        coordinates = build_level_coordinates(nominal_level, (stride, stride)) | {
            "image": names,
            "channel": list(spec.channels.names),
            "height": ("image", heights),
            "width": ("image", widths),
        }
        return xr.DataArray(values, coordinates, ("image", "channel", "y", "x"), "channels")

    def extract_features(self, boxes: Any, model: ModelLike | None = None) -> xr.DataArray:
        """Return the cells of `model`'s window around each box, as a matrix for scikit-learn.

        Each box is read from the level on which it best fills the window. Cells beyond the image
        are padded as in detection.

        Parameters
        ----------
        boxes : pandas.DataFrame, dask.dataframe.DataFrame or pyarrow.Table
            The columns ``image``, ``x``, ``y``, ``width`` and ``height``, as in a result.
        model : str, os.PathLike or Detector, optional
            Its window sets the scale and the number of cells. By default, the bundled model that
            the store was made for.

        Returns
        -------
        xarray.DataArray
            float32 of (box, feature), in the order of `boxes`. The table's columns are coordinates
            of ``box``; ``feature`` unstacks to ``channel``, ``cell_y`` and ``cell_x``.

        Raises
        ------
        InputError
            If a box's image is not in the store, or the store has no level near the box's size.

        Examples
        --------
        >>> features = pyramids.extract_features(pandas.read_parquet("out/detections"))
        >>> clusters = sklearn.cluster.KMeans(8).fit_predict(features)
        """
        table = convert_box_table(boxes)
        names = self._stored_entries["image"].to_pandas()
        entry_indices = pd.Index(names).get_indexer(table["image"])
        if (entry_indices < 0).any():
            name = table["image"][entry_indices < 0].iloc[0]
            raise InputError(f"boxes names the image {name!r}, which the store does not have")
        entries = catalog.iterate_entries(self._stored_entries.take(np.unique(entry_indices)))
        refs = [catalog.build_stored_ref(self.url, entry) for entry in entries]
        pyramids = map(_raise_if_error, StoreReader().read_images(refs, ()) if refs else ())
        named_pyramids = zip((ref.name for ref in refs), pyramids, strict=True)
        spec = self.layout.spec
        detector = load_model(choose_model_for_spec(spec) if model is None else model)
        return extract_window_features(table, named_pyramids, spec, detector)

    def _select_entries(self, bucket: str | None) -> pa.Table:
        entries = self._stored_entries.select(["image", "height", "width", "row"])
        if bucket is None:
            return entries
        entries = entries.filter((self.images["bucket"] == bucket).to_numpy())
        if not len(entries):
            bucket_names = ", ".join(self.images["bucket"].unique())
            raise InputError(f"the store has no bucket {bucket!r}; it has {bucket_names}")
        return entries


def _raise_if_error(pyramid: Pyramid | ImageError) -> Pyramid:
    if isinstance(pyramid, ImageError):
        raise pyramid
    return pyramid


def _get_single_level_range(layout: StoreLayout, index: int) -> LevelRange:
    return copy.replace(layout.level_range, first=index, last=index)


def _read_image_level(url: str, layout: StoreLayout, row: Row, index: int) -> Float32Array:
    [pyramid] = read_pyramids(url, layout, _get_single_level_range(layout, index), [row])
    return _raise_if_error(pyramid)[index]


def _read_padded_level(
    url: str, layout: StoreLayout, index: int, padded_shape: Size, entries: Array
) -> Float32Array:
    rows = [Row((height, width), row_index) for height, width, row_index in entries.tolist()]
    shape = (len(rows), len(layout.spec.channels.names), *padded_shape)
    values = np.full(shape, np.nan, np.float32)
    pyramids = read_pyramids(url, layout, _get_single_level_range(layout, index), rows)
    for image_values, pyramid in zip(values, map(_raise_if_error, pyramids), strict=True):
        for level in pyramid.levels:  # none if the image is too small
            image_values[:, : level.shape[0], : level.shape[1]] = pyramid[index]
    return values
