"""The validation split keeps the frames of a video together."""

import numpy as np
import pytest

from fastpyr.flows.training.splitting import assign_contiguous_folds, split_classes, split_groups


@pytest.mark.parametrize("seed", range(20))
def test_no_video_is_on_both_sides(seed):
    rng = np.random.default_rng(seed)
    video_count = rng.integers(2, 7)
    groups = np.repeat(np.arange(video_count), rng.integers(1, 60, video_count))
    has_objects = (rng.random(len(groups)) < 0.7) | (np.diff(groups, prepend=-1) > 0)
    is_training, is_validation = split_groups(groups, has_objects, 0.1, seed)
    assert (is_training != is_validation).all()
    assert not set(groups[is_training]) & set(groups[is_validation])
    assert 0 < has_objects[is_validation].sum() <= has_objects[is_training].sum()


@pytest.mark.parametrize("seed", range(5))
def test_split_of_several_classes_validates_each(seed):
    rng = np.random.default_rng(seed)
    has_objects = np.array([rng.permutation(200) < count for count in (150, 3, 40)])
    is_training, is_validation = split_classes(np.arange(200), has_objects, 0.1, seed)
    assert (is_training != is_validation).all()
    assert 20 <= is_validation.sum() <= 24
    assert has_objects[1, is_validation].sum() == 1
    assert 4 <= has_objects[2, is_validation].sum() <= 5


def test_single_video_validates_on_its_last_frames():
    _, is_validation = split_groups(np.zeros(20, int), np.ones(20, bool), 0.1, seed=0)
    assert np.flatnonzero(is_validation).tolist() == [18, 19]


def test_contiguous_folds_keep_groups_if_there_are_enough():
    assert assign_contiguous_folds(np.array([0, 0, 0, 1, 2, 2]), 3).tolist() == [0, 0, 0, 1, 2, 2]
    assert assign_contiguous_folds(np.zeros(6, int), 3).tolist() == [0, 0, 1, 1, 2, 2]
