from dataclasses import replace
from math import inf, nan

import numpy as np
import pytest

import fastpyr
from fastpyr.core.detectors.probability import ProbabilityCalibration, fit_probability_calibration
from fastpyr.storage.models.files import describe_model
from tests.helpers.random_models import draw_labeled_scene


def sample_outcomes(rng, count):
    """Scores crowd at the low end, and the precision saturates, as with unlabeled objects."""
    scores = rng.exponential(15, count)
    return scores, rng.random(count) < 0.93 / (1 + np.exp((20 - scores) / 4))


@pytest.mark.parametrize("count", [300, 5000])
def test_probabilities_match_frequencies_on_new_samples(count):
    rng = np.random.default_rng(0)
    calibration = fit_probability_calibration(*sample_outcomes(rng, count))
    scores, is_correct = sample_outcomes(rng, 50_000)
    probabilities = calibration.compute_probabilities(scores)
    assert is_correct[abs(probabilities - 0.8) < 0.05].mean() == pytest.approx(0.8, abs=0.1)


def test_degenerate_samples():
    scores = np.arange(10.0)
    assert fit_probability_calibration(scores, scores < 0) is None
    assert fit_probability_calibration(scores[:0], scores[:0] > 0) is None
    assert fit_probability_calibration(scores * 0, scores > 4) is None
    separated = fit_probability_calibration(scores, scores > 4)
    assert separated.compute_threshold(0.5) == pytest.approx(4.5, abs=0.01)
    assert separated.compute_probabilities(scores).max() < 0.99
    for is_correct in scores >= 0, scores < 5:  # the scores tell nothing, or mislead
        probabilities = fit_probability_calibration(scores, is_correct).compute_probabilities(
            scores
        )
        assert probabilities == pytest.approx(is_correct.mean(), abs=0.1)


@pytest.mark.parametrize("scores", [(1.0,), (1.0, 1.0), (0.0, inf), (0.0, nan), (0.0, 1.0, 2.0)])
def test_invalid_knots_are_rejected(scores):
    with pytest.raises(fastpyr.InputError, match="probability calibration"):
        ProbabilityCalibration(scores, (0.0, 1.0))


def test_min_probability_replaces_the_threshold_and_is_saved(tmp_path):
    rgb, _ = draw_labeled_scene()
    plain = fastpyr.load_model("pedestrian-fast")
    assert plain.detect(rgb).probability is None
    assert plain.detect(rgb).to_pandas()["probability"].isna().all()
    calibration = ProbabilityCalibration((0.0, 50.0, 200.0), (-3.0, 0.0, 4.0))
    model = replace(plain, probability_calibration=calibration, threshold=1e6)
    everything = model.configured(threshold="none").detect(rgb)
    cutoff = float(everything.probability[:2].mean())
    model.configured(min_probability=cutoff).save(tmp_path / "model.npz")
    loaded = fastpyr.load_model(tmp_path / "model.npz")
    assert loaded.detect(rgb).to_pandas().equals(everything[:1].to_pandas())
    assert (describe_model(plain)["version"], describe_model(loaded)["version"]) == (1, 2)
    assert model.configured(min_probability=cutoff, threshold=1e5).threshold == 1e5
    assert model.configured(min_probability=0).threshold == -inf
    with pytest.raises(fastpyr.InputError, match=r"\[0, 1\); got 80"):
        model.configured(min_probability=80)


def test_cascade_calibration_keeps_the_probability_at_the_threshold():
    calibration = ProbabilityCalibration((0.0, 100.0), (-3.0, 3.0))
    model = replace(fastpyr.load_model("pedestrian-fast"), probability_calibration=calibration)
    shifted = model.configured(min_probability=0.7).configured(calibration=0.01)
    assert shifted.probability_calibration.compute_threshold(0.7) == pytest.approx(
        shifted.threshold
    )


def test_small_validation_sets_give_unbiased_probabilities():
    rng = np.random.default_rng(0)
    # Unit normals at -2 and 2, with 10 negatives per positive, have these log-odds.
    true_probabilities = []
    for _ in range(60):
        scores = np.concatenate([rng.normal(2, 1, 30), rng.normal(-2, 1, 300)])
        calibration = fit_probability_calibration(scores, np.arange(330) < 30)
        logit = 4 * calibration.compute_threshold(0.8) - np.log(10)
        true_probabilities.append(1 / (1 + np.exp(-logit)))
    assert np.mean(true_probabilities) == pytest.approx(0.8, abs=0.06)
