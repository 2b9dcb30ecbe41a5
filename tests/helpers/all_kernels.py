"""Calls each kernel that `kernel_exercise` does not reach. Add a call here for a new kernel."""

import hashlib
from dataclasses import replace

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.geometry import compute_iou
from fastpyr.core.boxes.nms import Overlap
from fastpyr.core.boxes.postprocessing import (
    NmsSettings,
    penalize_truncated_boxes,
    suppress_and_vote,
)
from fastpyr.core.channels.registry import list_channel_types, resolve_channels
from fastpyr.core.descriptors.crops import crops
from fastpyr.core.descriptors.flexible import Network
from fastpyr.core.descriptors.hmax import c1
from fastpyr.core.descriptors.hog import hog
from fastpyr.core.detectors.boosted.shared_scan import find_shared_candidates
from fastpyr.core.detectors.dpm.components import Component
from fastpyr.core.detectors.probability import ProbabilityCalibration
from fastpyr.core.imaging.halving import halve_with_each_interpolation
from fastpyr.core.imaging.planes import convert_rgb_to_planes, halve_planes
from fastpyr.core.imaging.yuv import halve_yuv420
from fastpyr.core.metrics.curves import Curve
from fastpyr.core.metrics.matching import RankedDetections, match_images
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.power_law import compare_levels, measure_response
from fastpyr.core.pyramid.spec import AcfSchedule, LevelRange, PyramidSpec
from fastpyr.core.training.dpm_svm import solve_svm
from tests.helpers.core_references import generate_texture
from tests.helpers.part_models import make_random_part_model
from tests.helpers.random_models import make_random_model


def run_plane_kernels(rgb):
    luma, blue, red = rgb[..., 0].copy(), rgb[::2, ::2, 1].copy(), rgb[::2, ::2, 2].copy()
    for planes in (
        halve_planes(convert_rgb_to_planes(rgb)),
        convert_rgb_to_planes(rgb, 2),
        halve_yuv420(luma, blue, red, "BT.709", False),
    ):
        yield planes.values[..., : planes.size[1]]


def run_pyramid_kernels(rgb):
    channel_types = list(map(resolve_channels, list_channel_types()))
    for channels in channel_types:
        spec = PyramidSpec(channels, AcfSchedule(4, 3, 2))
        pyramid = Pyramid.from_image(rgb, spec, LevelRange(0, None, (4, 4)))
        yield from (pyramid.values(level.index) for level in pyramid.levels)

    for channels in channel_types:
        yield measure_response(rgb, channels.to_group_means()).means
    yield from halve_with_each_interpolation(rgb)
    expected, actual = np.random.default_rng(0).integers(0, 256, (2, 10, 6, 70), np.uint8)
    yield compare_levels(resolve_channels("acf"), expected, actual)


def run_detection_kernels(rgb):
    model = make_random_model("acf", 2, 40, (6, 4), 1)
    padded_model = replace(model, window=replace(model.window, pad=(2, 2)))
    pyramid = Pyramid.from_image(rgb, model.spec, padded_model.level_range)
    candidates, _ = find_shared_candidates([model, padded_model], pyramid)
    voted = suppress_and_vote(candidates, NmsSettings(0.5, Overlap.UNION, 1.0))
    detections = penalize_truncated_boxes(voted, rgb.shape[:2])
    yield from (detections.boxes, detections.scores, compute_iou(voted.boxes, voted.boxes))
    calibration = ProbabilityCalibration((-1.0, 0.5, 2.0), (-3.0, 0.0, 1.0))
    yield np.array(calibration.compute_threshold(0.3))
    matches = match_images([detections], [Annotations.from_boxes(detections.boxes[::2])])
    yield Curve.from_matches(matches).true_positive_counts
    image_indices = np.zeros(len(voted), np.int32)
    ranked = RankedDetections.sort_in_place(image_indices, voted.boxes, voted.scores.astype(float))
    yield ranked.compute_ranks_in_image()


def run_part_model_kernels(rgb):
    model = make_random_part_model()
    pyramid = Pyramid.from_image(rgb, model.spec, model.level_range)
    detections = model.scan(pyramid)
    yield from (detections.scores, model.extract_features(pyramid, detections.windows))
    positives, negatives = np.random.default_rng(0).integers(0, 200, (2, 20, 130), np.uint8)
    positives[:, :2] = negatives[:, :2] = 0
    untrained = [Component.from_root(np.zeros((32, 2, 2)))]
    yield solve_svm(untrained, positives, negatives, np.arange(20), 0.1).positive_scores


def run_descriptor_kernels(rgb):
    rng = np.random.default_rng(0)
    windows = crops(rgb, [(10, 10, 20, 30), (0, 0, 200, 200)], size=33)
    weights = rng.random((3, 5, 7), np.float32)
    pools, afferents = (rng.integers(0, 15, shape, np.int32) for shape in ((3, 7), (21, 2)))
    network = Network(33 * 33, pools, weights[:, 0], weights, afferents)
    yield from (windows, hog(windows, 5), c1(windows), network.c_layer(windows))


def compute_digests():
    """Return a digest of the results of each group of kernels, by the group's name."""
    rgb = generate_texture(120, 150)
    digests = {}
    for run_kernels in (
        run_plane_kernels,
        run_pyramid_kernels,
        run_detection_kernels,
        run_part_model_kernels,
        run_descriptor_kernels,
    ):
        content = b"".join(values.tobytes() for values in run_kernels(rgb))
        digests[run_kernels.__name__] = hashlib.sha256(content).hexdigest()
    return digests
