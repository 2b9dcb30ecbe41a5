"""Boosted detectors with random trees, and a scene that the bundled models detect people in."""

from dataclasses import replace

import numpy as np

from fastpyr.core.detectors.boosted.window import Window
from fastpyr.core.detectors.registry import get_detector_class
from fastpyr.core.pyramid.spec import AcfSchedule, PyramidSpec
from fastpyr.core.rescoring.boosted_trees import BoostedTreeRescorer, PatchFeatureExtractor
from fastpyr.core.trees.ensemble import TreeEnsemble
from fastpyr.core.trees.rectangle_features import sample_rectangle_pairs
from fastpyr.flows.scenes import draw_scene


def make_random_model(kind, depth, tree_count, shape, step, cell=4):
    """Leaf values are integers and rejection thresholds are not, so rounding decides nothing."""
    rng = np.random.default_rng(tree_count)
    spec = PyramidSpec(schedule=AcfSchedule(cell, 3, 2))
    window = Window(shape, (shape[0] * cell * 0.6, shape[1] * cell * 0.6), (1, 1), step)
    model = get_detector_class(kind).create_untrained("thing", spec, window, 0)
    node_shape = (tree_count, 2**depth - 1)
    trees = TreeEnsemble(
        rng.integers(model.feature_count, size=node_shape, dtype=np.int32),
        rng.integers(10, 130, node_shape, np.uint8),
        rng.choice([-1.0, 1.0], (tree_count, 2**depth)),
        -np.floor(np.sqrt(np.arange(tree_count))) - 2.5,
    )
    if kind == "ldcf":
        model = model.fit_feature_transform(
            rng.integers(0, 256, (20, *model.feature_shape), np.uint8)
        )
    return replace(model, trees=trees)


def add_random_rescorer(model):
    """Return `model` with a rescorer of random stumps and a random box regression."""
    rng = np.random.default_rng(0)
    aspect = model.aspect or 1.0
    channels, rows, columns = PatchFeatureExtractor.compute_patch_shape(aspect)
    pairs = sample_rectangle_pairs(channels, (rows, columns), 100, rng)
    trees = TreeEnsemble(
        rng.integers(len(pairs), size=(20, 1), dtype=np.int32),
        np.full((20, 1), 128, np.uint8),
        rng.normal(size=(20, 2)),
        np.zeros(20),
    )
    regression = rng.integers(-999, 999, (50, 4), dtype=np.int32)
    return replace(
        model,
        rescorer=BoostedTreeRescorer(
            PatchFeatureExtractor(aspect, pairs), trees, regression=regression
        ),
    )


def draw_labeled_scene():
    """Return an RGB array and the boxes of its three figures, which the bundled models detect."""
    scene, boxes = draw_scene(np.random.default_rng(58), 3)
    return np.array(scene), np.array(boxes)
