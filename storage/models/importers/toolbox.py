"""ACF and LDCF detectors saved by Piotr Dollár's toolbox."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastpyr.core.channels.acf import AcfChannels
from fastpyr.core.common.arrays import Array, Size
from fastpyr.core.detectors.boosted.acf import AcfDetector
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.detectors.boosted.decorrelation import Decorrelation
from fastpyr.core.detectors.boosted.ldcf import LdcfDetector, add_filter_border
from fastpyr.core.detectors.boosted.window import Window
from fastpyr.core.pyramid.spec import AcfSchedule, PyramidSpec
from fastpyr.core.trees.ensemble import MAX_DEPTH, TreeEnsemble
from fastpyr.errors import InputError

# Toolbox options that fastpyr's channels lack, each with the one value that is supported.
FIXED_OPTIONS = {
    "pPyramid.pChns.pColor.enabled": 1,
    "pPyramid.pChns.pColor.colorSpace": "luv",
    "pPyramid.pChns.pGradMag.enabled": 1,
    "pPyramid.pChns.pGradMag.colorChn": 0,
    "pPyramid.pChns.pGradMag.normRad": 5,
    "pPyramid.pChns.pGradMag.normConst": 0.005,
    "pPyramid.pChns.pGradMag.full": 0,
    "pPyramid.pChns.pGradHist.enabled": 1,
    "pPyramid.pChns.pGradHist.nOrients": 6,
    "pPyramid.pChns.pGradHist.useHog": 0,
    "pNms.type": "maxg",
    "pNms.ovrDnm": "min",
}


class _ToolboxTrees(NamedTuple):
    """The toolbox's classifier. Each array is (tree, node)."""

    features: Array  # flat indices into (channel, x, y)
    thresholds: Array
    right_children: Array  # zero-based, which is the one-based left child; 0 for a leaf
    values: Array
    rejection_threshold: float


def import_toolbox_model(detector: Mapping[str, Any], name: str) -> BoostedDetector:
    options = detector["opts"]
    _check_supported_options(options, name)
    spec = _convert_pyramid_options(options["pPyramid"])
    window = _convert_window_options(options, spec.schedule.cell)
    height, width = window.object_size
    upsampled_octaves = int(options["pPyramid"]["nOctUp"])
    fields: dict[str, Any] = {
        "label": "person" if height > width else "object",
        "spec": spec,
        "min_height": height / 2**upsampled_octaves if upsampled_octaves else None,
        "threshold": float(options["pNms"].get("thr", -np.inf)),
        "recipe": {"imported_from": "ACF toolbox"},
    }
    nms_threshold = float(options["pNms"]["overlap"])
    classifier = _read_classifier(detector["clf"], float(options["cascThr"]))
    lows, steps = spec.channels.lows, spec.channels.steps
    if not np.size(options.get("filters", ())):
        trees = _convert_trees(classifier, lows, steps, window.shape)
        return AcfDetector(window=window, trees=trees, nms_threshold=nms_threshold, **fields)

    # The toolbox convolves, so rotate its filters by 180 degrees for correlation.
    filters = np.transpose(options["filters"], (3, 2, 0, 1))[..., ::-1, ::-1].astype(float)
    filtered_shape = (window.shape[0] // 2, window.shape[1] // 2)
    ranges = _fit_response_ranges(classifier, filtered_shape, filters.shape[:2])
    byte_ranges = (ranges - (filters.sum(axis=(2, 3)) * lows)[..., None]) / steps[:, None]
    filtered_lows = ranges[..., 0].ravel()
    filtered_steps = np.diff(ranges).ravel() / 255
    return LdcfDetector(
        window=add_filter_border(window),
        trees=_convert_trees(classifier, filtered_lows, filtered_steps, filtered_shape),
        decorrelation=Decorrelation(filters, byte_ranges),
        nms_threshold=nms_threshold,
        **fields,
    )


def _check_supported_options(options: Mapping[str, Any], name: str) -> None:
    pyramid = options["pPyramid"]
    channels = pyramid["pChns"]
    is_used = {
        "custom channels": np.size(channels.get("pCustom", ())) > 0,
        "softBin other than 0 or 1": channels["pGradHist"]["softBin"] not in (0, 1),
        "image smoothing above 1": channels["pColor"]["smooth"] > 1,
        "channel smoothing other than 0 or 1": pyramid["smooth"] not in (0, 1),
        "per-image lambdas": pyramid["nApprox"] > 0 and not np.size(pyramid["lambdas"]),
    }
    for path, expected in FIXED_OPTIONS.items():
        value: Any = options
        for key in path.split("."):
            value = value[key]
        is_used[f"{path} = {value}"] = value != expected
    if unsupported := [feature for feature in is_used if is_used[feature]]:
        raise InputError(f"{name} uses unsupported features: {'; '.join(unsupported)}")


def _convert_pyramid_options(pyramid: Mapping[str, Any]) -> PyramidSpec:
    options = pyramid["pChns"]
    channels = AcfChannels(
        smoothing=float(options["pColor"]["smooth"]), soft=bool(options["pGradHist"]["softBin"])
    )
    schedule = AcfSchedule(
        int(options["shrink"]),
        int(pyramid["nPerOct"]),
        int(pyramid["nApprox"]),
        bool(pyramid["smooth"]),
    )
    return PyramidSpec(channels, schedule, tuple(np.ravel(pyramid["lambdas"])))


def _convert_window_options(options: Mapping[str, Any], cell_size: int) -> Window:
    rows, columns = (int(side) // cell_size for side in options["modelDsPad"])
    height, width = map(float, options["modelDs"])
    pad_rows, pad_columns = (int(side) // cell_size for side in options["pPyramid"]["pad"])
    step = int(options["stride"]) // cell_size
    return Window((rows, columns), (height, width), (pad_rows, pad_columns), step)


def _read_classifier(classifier: Mapping[str, Array], rejection_threshold: float) -> _ToolboxTrees:
    features, thresholds, right_children, values = (
        np.reshape(classifier[key], (len(classifier[key]), -1)).T
        for key in ("fids", "thrs", "child", "hs")
    )
    return _ToolboxTrees(features, thresholds, right_children, values, rejection_threshold)


def _fit_response_ranges(
    classifier: _ToolboxTrees, window_shape: Size, filter_grid: tuple[int, ...]
) -> Array:
    """Return a range for each filtered channel that is slightly wider than its thresholds'."""
    is_internal = classifier.right_children > 0
    channels = classifier.features[is_internal] // (window_shape[0] * window_shape[1])
    thresholds = classifier.thresholds[is_internal]
    ranges = np.zeros((np.prod(filter_grid), 2))
    for channel in np.unique(channels):
        channel_thresholds = thresholds[channels == channel]
        ranges[channel] = channel_thresholds.min(), channel_thresholds.max()
    padding = np.diff(ranges) / 100 + 1e-4
    return np.reshape(ranges + padding * [-1, 1], (*filter_grid, 2))


def _convert_trees(
    classifier: _ToolboxTrees, lows: Array, steps: Array, window_shape: Size
) -> TreeEnsemble:
    """Build complete trees, one depth at a time. A shallow leaf is copied to its descendants."""
    rows, columns = window_shape
    tree_count = len(classifier.features)
    channel, x, y = np.unravel_index(
        classifier.features.astype(np.intp), (len(lows), columns, rows)
    )
    features = np.ravel_multi_index((channel, y, x), (len(lows), rows, columns))
    # The toolbox goes right at or above a threshold; fastpyr goes right only above it.
    thresholds = np.ceil((classifier.thresholds - lows[channel]) / steps[channel]) - 1
    trees = np.arange(tree_count)[:, None]
    nodes: Array = np.zeros((tree_count, 1), np.intp)
    nodes_by_depth: list[Array] = []
    while not nodes_by_depth or classifier.right_children[trees, nodes].any():
        if len(nodes_by_depth) == MAX_DEPTH:
            raise InputError(f"the depth of the model's trees must be at most {MAX_DEPTH}")
        nodes_by_depth.append(nodes)
        right = classifier.right_children[trees, nodes].astype(np.intp)
        left = np.where(thresholds[trees, nodes] < 0, right, right - 1)
        children = np.stack([left, right], axis=-1)
        nodes = np.where(right[..., None] > 0, children, nodes[..., None]).reshape(tree_count, -1)
    internal_nodes = np.hstack(nodes_by_depth)
    return TreeEnsemble(
        np.ascontiguousarray(features[trees, internal_nodes], np.int32),
        np.ascontiguousarray(thresholds[trees, internal_nodes].clip(0, 255), np.uint8),
        np.ascontiguousarray(classifier.values[trees, nodes], np.float64),
        np.full(tree_count, classifier.rejection_threshold),
    )
