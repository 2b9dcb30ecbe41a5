"""The level and the cells that a model's window covers for a box."""

from collections.abc import Iterable, Sequence
from math import inf, log2, prod
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fastpyr.core.boxes.detections import BOX_COLUMNS
from fastpyr.core.common.arrays import Float64Array, Int32Array, Size
from fastpyr.core.detectors.base import Detector
from fastpyr.core.detectors.boosted.window import Window
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.spec import PyramidSpec
from fastpyr.errors import InputError

# Box regression and box voting change a detection's size after the scan.
WINDOW_TOLERANCE_OCTAVES = 0.5


def fit_window(model: Detector, height: float, width: float) -> tuple[float, Size]:
    """Return the scale at which an object fills the model's window, and the window's shape."""
    if len(model.class_detectors) > 1:
        raise InputError(
            f"model must have one class; got {model.label!r}. Pass one of its class_detectors"
        )
    for name, value in ("height", height), ("width", width):
        if not 0 < value < inf:
            raise InputError(f"{name} must be a positive number of pixels; got {value}")
    if window := getattr(model, "window", None):
        return window.object_size[0] / height, window.shape
    root_shapes = [weights.shape[1:] for weights in model.compute_feature_importances().values()]
    rows, columns = min(root_shapes, key=lambda root: abs(log2(root[0] / root[1] * width / height)))
    return rows * model.spec.schedule.cell / height, (rows, columns)


def find_nearest_scale(
    scales: Sequence[float], scale: float, spec: PyramidSpec, tolerance_octaves: float = 0
) -> int:
    """Return the index of the nearest of `scales`. At least one level beyond them is tolerated."""
    if not scales:
        raise InputError("this image is too small to have any level")
    tolerance = 2 ** max(tolerance_octaves, 1 / spec.schedule.per_octave)
    if not min(scales) / tolerance <= scale <= max(scales) * tolerance:
        raise InputError(
            f"no level is near scale {scale:.3g}: this pyramid has scales from "
            f"{min(scales):.3g} to {max(scales):.3g}"
        )
    return int(np.abs(np.log2(np.divide(scales, scale))).argmin())


def convert_box_table(boxes: Any) -> pd.DataFrame:
    """Return a pandas, Dask or Arrow table as pandas, with validated box columns."""
    if hasattr(boxes, "compute"):
        boxes = boxes.compute()
    table = boxes.to_pandas() if hasattr(boxes, "to_pandas") else pd.DataFrame(boxes)
    if missing_columns := [name for name in ("image", *BOX_COLUMNS) if name not in table]:
        raise InputError(
            f"boxes has no column {missing_columns[0]!r}; its columns are {list(table.columns)}"
        )
    values = table[list(BOX_COLUMNS)].apply(pd.to_numeric, errors="coerce").astype(float)
    is_valid = np.isfinite(values).all(axis=1) & (values[["width", "height"]] > 0).all(axis=1)
    if not is_valid.all():
        row = table[["image", *BOX_COLUMNS]][~is_valid.to_numpy()].iloc[0].to_dict()
        raise InputError(f"boxes must be finite, with a positive width and height; got {row}")
    return table


def extract_window_features(
    table: pd.DataFrame,
    named_pyramids: Iterable[tuple[str, Pyramid]],
    spec: PyramidSpec,
    model: Detector,
) -> xr.DataArray:
    """Return a (box, feature) array for the rows of `table`, from the pyramids of its images."""
    boxes = table[list(BOX_COLUMNS)].to_numpy(float)
    # A part model has a window for each aspect ratio, but all rows need the same features.
    aspect = float(np.median(boxes[:, 2] / boxes[:, 3])) if len(boxes) else 1.0
    object_height, shape = fit_window(model, 1, aspect)
    object_height *= spec.schedule.cell / model.spec.schedule.cell
    rows, columns = shape
    window = Window(shape, (object_height, object_height), pad=(rows - 1, columns - 1))
    channels = spec.channels
    features = np.empty((len(boxes), len(channels.names), *shape), np.float32)
    row_indices = table.groupby("image", observed=True).indices
    for name, pyramid in named_pyramids:
        indices = row_indices[name]
        windows = [_locate_window(window, box, pyramid, name) for box in boxes[indices]]
        cells = window.extract_cells(pyramid, np.concatenate(windows))
        features[indices] = cells * channels.steps[:, None, None] + channels.lows[:, None, None]

    feature_index = pd.MultiIndex(  # `from_product` would sort the channels by name
        levels=[list(channels.names), range(rows), range(columns)],
        codes=np.indices(features.shape[1:]).reshape(3, -1),
        names=["channel", "cell_y", "cell_x"],
    )
    coordinates = xr.Coordinates.from_pandas_multiindex(feature_index, "feature")
    reserved_names = {"box", *coordinates}
    box_coordinates = {
        name: ("box", table[name].to_numpy()) for name in table if name not in reserved_names
    }
    matrix = features.reshape(len(boxes), prod(features.shape[1:]))
    return xr.DataArray(matrix, coordinates.assign(box_coordinates), ("box", "feature"), "features")


def _locate_window(window: Window, box: Float64Array, pyramid: Pyramid, name: str) -> Int32Array:
    x, y, width, height = box
    scales = [level.scale for level in pyramid.levels]
    scale = window.object_size[0] / height
    try:
        if x >= pyramid.size[1] or y >= pyramid.size[0] or x + width <= 0 or y + height <= 0:
            raise InputError("it is outside the image")
        index = find_nearest_scale(scales, scale, pyramid.spec, WINDOW_TOLERANCE_OCTAVES)
    except InputError as error:
        raise InputError(f"cannot read the box {box.tolist()} of {name!r}: {error}") from None
    return window.find_nearest_windows(box[None], pyramid.levels[index], pyramid.size)
