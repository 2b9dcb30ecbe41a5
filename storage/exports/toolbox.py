"""ACF models as `.mat` files for Piotr Dollár's toolbox."""

from functools import reduce
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import savemat

from fastpyr.core.channels.acf import AcfChannels
from fastpyr.core.detectors.base import Detector
from fastpyr.core.detectors.boosted.acf import AcfDetector
from fastpyr.errors import InputError
from fastpyr.storage.models.importers.toolbox import FIXED_OPTIONS

UNREACHABLE_THRESHOLD = 1e30
EMPTY_MATRIX = np.zeros((0, 0))


def write_toolbox_model(model: Detector, path: Path) -> None:
    channels = model.spec.channels
    if type(model) is not AcfDetector or type(channels) is not AcfChannels:
        raise InputError(
            "a toolbox .mat holds only ACF models on the standard channels; "
            f"this is {model.kind.upper()} on {channels.name} channels"
        )
    if model.rescorer or model.uses_voting or model.window.overhang:
        raise InputError(
            "the toolbox has no second stage, voting or overhang; train with --preset paper, "
            "or with --preset fast --channels acf --no-voting"
        )
    detector = {"opts": _build_options(model, channels), "clf": _build_classifier(model)}
    savemat(path, {"detector": detector}, do_compression=True)


def _build_options(model: AcfDetector, channels: AcfChannels) -> dict[str, Any]:
    schedule = model.spec.schedule
    window = model.window
    custom_dtype = [(name, object) for name in ("enabled", "name", "hFunc", "pFunc", "padWith")]
    options: dict[str, Any] = {
        "pPyramid": {
            "pChns": {
                "shrink": schedule.cell,
                "pColor": {"smooth": channels.smoothing},
                "pGradMag": {},
                "pGradHist": {"binSize": EMPTY_MATRIX, "softBin": channels.soft, "clipHog": 0.2},
                "pCustom": np.zeros((0, 0), custom_dtype),
                "complete": 1,
            },
            "nPerOct": schedule.per_octave,
            "nOctUp": max(0, -(model.level_range.first // schedule.per_octave)),
            "nApprox": schedule.approximated,
            "lambdas": model.spec.lambdas,
            "pad": [side * schedule.cell for side in window.pad],
            "minDs": window.object_size,
            "smooth": schedule.smooth,
            "concat": 1,
            "complete": 1,
        },
        "filters": EMPTY_MATRIX,
        "modelDs": window.object_size,
        "modelDsPad": [side * schedule.cell for side in window.shape],
        "pNms": {"overlap": model.nms_threshold},
        "stride": window.step * schedule.cell,
        "cascThr": model.trees.rejection_thresholds[-1],
        "cascCal": 0,
        "nWeak": len(model.trees),
        "name": "",
    }
    if isfinite(model.threshold):
        options["pNms"]["thr"] = model.threshold
    for path, value in FIXED_OPTIONS.items():
        *groups, name = path.split(".")
        reduce(dict.__getitem__, groups, options)[name] = value
    return dict(_convert_to_doubles(options))


def _convert_to_doubles(value: Any) -> Any:
    """Convert numbers recursively: MATLAB rounds any arithmetic that involves an integer."""
    if isinstance(value, dict):
        return {name: _convert_to_doubles(item) for name, item in value.items()}
    return value if isinstance(value, str | np.ndarray) else np.array(value, np.float64)


def _build_classifier(model: AcfDetector) -> dict[str, Any]:
    trees = model.trees
    channels = model.spec.channels
    channel_count, row_count, column_count = model.feature_shape
    channel, y, x = np.unravel_index(trees.features, model.feature_shape)
    # Quantization rounds to nearest, so the boundary between two byte values is their midpoint.
    thresholds = channels.lows[channel] + channels.steps[channel] * (trees.thresholds + 0.5)
    # The toolbox has one rejection threshold, so the differences move into the leaf values.
    shifts = np.diff(trees.rejection_thresholds - trees.rejection_thresholds[-1], prepend=0)
    leaf_zeros = np.zeros(trees.leaf_values.shape)
    node_zeros = np.zeros(trees.features.shape)
    column_major_features = np.ravel_multi_index(
        (channel, x, y), (channel_count, column_count, row_count)
    )
    nodes = np.arange(2**trees.depth - 1)

    def build_table(node_values: Any, leaf_values: Any, dtype: type) -> Any:
        return np.hstack([node_zeros + node_values, leaf_zeros + leaf_values]).T.astype(dtype)

    return {
        "fids": build_table(column_major_features, 0, np.uint32),
        "thrs": build_table(
            np.where(trees.thresholds == 255, UNREACHABLE_THRESHOLD, thresholds), 0, np.float32
        ),
        "child": build_table(2 * nodes + 2, 0, np.uint32),
        "hs": build_table(0, trees.leaf_values - shifts[:, None], np.float32),
        "depth": build_table(np.floor(np.log2(nodes + 1)), trees.depth, np.uint32),
        "treeDepth": np.uint32(trees.depth),
    }
