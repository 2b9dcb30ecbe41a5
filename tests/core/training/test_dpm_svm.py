"""The steps of a part model's training."""

import numpy as np
import pytest
from sklearn.svm import SVC

from fastpyr.core.boxes.geometry import compute_iou
from fastpyr.core.detectors.dpm.components import Component, mirror_cells
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.training import dpm_initialization, dpm_latent, dpm_svm
from tests.helpers.core_references import generate_texture
from tests.helpers.part_models import make_random_part_model


def test_solver_scores_match_detector_scores():
    model = make_random_part_model(nms_threshold=1)
    pyramid = Pyramid.from_image(generate_texture(170, 200), model.spec, model.level_range)
    detections = model.scan(pyramid)[::20]
    features = model.extract_features(pyramid, detections.windows)
    assert set(features[:, 0]) == {0, 1, 2, 3}
    assert set(features[:, 1]) == {0, 1}
    for index, component in enumerate(model.components[::2]):
        rows = features[:, 0] // 2 == index
        problem = dpm_svm._ComponentProblem(
            component, features[rows], np.ones(rows.sum()), np.arange(rows.sum())
        )
        assert problem.compute_scores(problem.encode_variables()) == pytest.approx(
            detections.scores[rows], abs=0.01
        )
        decoded = problem.decode_component(problem.encode_variables())
        for name, values in vars(component).items():
            assert getattr(decoded, name) == pytest.approx(values, abs=1e-6)


def generate_rigid_examples(count, shift, seed):
    features = np.random.default_rng(seed).integers(0, 200, (count, 2 + 32 * 4), np.uint8)
    features[:, :2] = 0
    features[:, 2:40] += np.uint8(shift)
    return features


def test_single_rigid_component_matches_linear_svm():
    positives, negatives = generate_rigid_examples(60, 30, 0), generate_rigid_examples(200, 0, 1)
    untrained = Component.from_root(np.zeros((32, 2, 2)))
    solution = dpm_svm.solve_svm([untrained], positives, negatives, np.arange(200), 0.3)
    steps = np.repeat(make_random_part_model().spec.channels.steps, 4)
    values = np.concatenate([positives, negatives])[:, 2:] * steps
    reference = SVC(C=0.3, kernel="linear", class_weight={1: 2}).fit(values, np.arange(260) < 60)
    scores = np.r_[solution.positive_scores, solution.negative_scores]
    assert scores == pytest.approx(reference.decision_function(values), abs=0.12)


def test_part_placements_of_one_window_are_one_example():
    positives, negatives = generate_rigid_examples(20, 10, 0), generate_rigid_examples(40, 0, 1)
    untrained = [Component.from_root(np.zeros((32, 2, 2)))]
    single = dpm_svm.solve_svm(untrained, positives, negatives, np.arange(40), 0.1)
    repeated = dpm_svm.solve_svm(
        untrained, positives, np.tile(negatives, (3, 1)), np.arange(120) % 40, 0.1
    )
    assert repeated.objective == pytest.approx(single.objective, rel=1e-3)


def test_component_without_examples_has_finite_objective():
    untrained = [Component.from_root(np.zeros((32, 2, 2)))] * 3
    negatives = generate_rigid_examples(40, 0, 1)
    negatives[:20, 0] = 2
    solution = dpm_svm.solve_svm(
        untrained, generate_rigid_examples(20, 10, 0), negatives, np.arange(40), 0.1
    )
    assert np.isfinite(solution.objective)
    assert solution.negative_scores[:20].max() < -0.9


def test_cluster_orientations_separates_flipped_examples():
    rng = np.random.default_rng(0)
    cells = (rng.integers(0, 60, (32, 3, 4)) + rng.integers(0, 190, (40, 32, 3, 4))).astype("B")
    is_flipped = rng.random(40) < 0.5
    cells[is_flipped] = mirror_cells(cells[is_flipped])
    assert len(set(dpm_initialization.cluster_orientations(cells, rng) ^ is_flipped)) == 1


def test_initialize_parts_covers_positive_root_weights():
    root = np.full((32, 6, 12), -0.01)
    root[:, :3, 1:4] = root[:, 3:, 8:11] = 0.02
    component = dpm_initialization.initialize_parts(
        Component.from_root(root), 2, np.random.default_rng(0)
    )
    assert sorted(component.anchors.tolist()) == [[0, 2], [6, 16]]
    assert np.sqrt((component.parts**2).sum(axis=(1, 2, 3))) == pytest.approx(0.1)


def test_relabel_positives_selects_best_window_above_min_iou():
    model = make_random_part_model()
    box = np.array([[50.0, 40, 90, 55]])
    pyramid = Pyramid.from_image(generate_texture(170, 200), model.spec, model.level_range)
    candidates = []
    for level_index in model.get_root_levels(pyramid):
        for index in range(len(model.components)):
            roots, scores = model.score_level(pyramid, level_index, range(index, index + 1))
            is_match = compute_iou(model.compute_root_boxes(roots), box)[:, 0] >= 0.7
            candidates += zip(scores[is_match], roots[is_match].tolist(), strict=True)
    best = model.append_part_displacements(pyramid, np.array([max(candidates)[1]], np.int32))
    assert np.array_equal(
        dpm_latent.relabel_positives(model, pyramid, box), model.extract_features(pyramid, best)
    )
    assert not len(dpm_latent.relabel_positives(model, pyramid, np.array([[50.0, 40, 9, 9]])))
