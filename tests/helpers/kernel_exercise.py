"""Runs the kernels over many sizes and prints a digest of all results.

Numba reads its settings on import, so the tests that change them run this in a new process.
"""

import hashlib
import random
from dataclasses import replace

import numpy as np

from fastpyr.core.channels.acf import AcfChannels
from fastpyr.core.channels.ycbcr import YCbCrAcfChannels
from fastpyr.core.detectors.boosted.ldcf import LdcfDetector
from fastpyr.core.imaging.yuv import MIN_YUV_SIDE, halve_yuv420
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.grid_schedule import GridSchedule
from fastpyr.core.pyramid.spec import AcfSchedule, LevelRange, PyramidSpec
from fastpyr.core.trees.adaboost import BoostingConfig, train_adaboost
from tests.helpers.random_models import add_random_rescorer, make_random_model
from tests.helpers.random_networks import compute_network_digest

CASE_COUNT = 100

digest = hashlib.sha256()


def generate_cases():
    """Hypothesis would draw other cases in a process that has imported other modules."""
    yield (1, 1), 1, True, 0, (2, 2), 1
    yield (300, 1100), 8, False, 30, (3, 17), 2
    rng = random.Random(0)
    for _ in range(CASE_COUNT):
        size = tuple(
            rng.randint(1, rng.choice([20, max_side, max_side])) for max_side in (150, 200)
        )
        cell, soft, approximated = rng.randint(1, 8), rng.random() < 0.5, rng.randint(0, 12)
        shape = rng.randint(2, 6), rng.randint(2, 20)
        yield size, cell, soft, approximated, shape, rng.randint(1, 3)


def exercise_kernels(size, cell, soft, approximated, shape, step):
    rng = np.random.default_rng(size)
    rgb = rng.integers(0, 256, (*size, 3), np.uint8)
    spec = PyramidSpec(
        AcfChannels(soft=soft),
        AcfSchedule(cell, 3, approximated, halves_rgb=step == 2),
        (0, 0.1, 0.1),
    )
    grid_schedule = GridSchedule(2, cell, cell - 1, halves_rgb=True)
    grid_spec = PyramidSpec(YCbCrAcfChannels(), grid_schedule, (0.1, 0.1, 0.2))
    for pyramid_spec, first_index in (spec, -1), (grid_spec, -step):
        pyramid = Pyramid.from_image(rgb, pyramid_spec, LevelRange(first_index, None, (1, 1)))
        for level in pyramid.levels:
            digest.update(pyramid.values(level.index))
    luma = rng.integers(0, 256, np.add(size, MIN_YUV_SIDE - 1), np.uint8)
    values, (_, width) = halve_yuv420(luma, luma[::2], luma[::-2], "BT.709", soft)
    digest.update(values[:, :, :width].tobytes())
    acf, icf = (
        make_random_model(kind, 2, 140, shape, step, max(cell, 2)) for kind in ("acf", "icf")
    )
    ldcf = LdcfDetector.create_untrained("thing", acf.spec, acf.window, 0)
    ldcf = ldcf.fit_feature_transform(rng.integers(0, 256, (9, *ldcf.feature_shape), np.uint8))
    ldcf = replace(ldcf, trees=replace(acf.trees, features=acf.trees.features % ldcf.feature_count))
    for model, image in (
        (acf, rgb),
        (replace(acf, window=replace(acf.window, step=1, crosstalk=True)), rgb),
        (icf, rgb),
        (ldcf, rgb),
        (add_random_rescorer(acf), rgb[:20, :60]),
    ):
        detections = model.detect(image)
        digest.update(detections.boxes.tobytes() + detections.scores.tobytes())


if __name__ == "__main__":
    for case in generate_cases():
        exercise_kernels(*case)
    samples = np.random.default_rng(0).integers(0, 256, (2, 300, 21), np.uint8)
    trees = train_adaboost(*samples, BoostingConfig(20, 3, "real", 0.5)).trees
    digest.update(
        trees.features.tobytes() + trees.thresholds.tobytes() + trees.leaf_values.tobytes()
    )
    digest.update(compute_network_digest().encode())
    print(digest.hexdigest())
