"""Choosing validation images, so that the frames of a video stay on one side of the split."""

from math import ceil

import numpy as np

from fastpyr.core.common.arrays import Array

_MAX_VALIDATION_IMAGES = 2000  # with objects, and again without; enough to set a threshold


def split_groups(
    groups: Array, has_objects: Array, fraction: float, seed: int
) -> tuple[Array, Array]:
    """Return masks of the training and validation images, stratified by `has_objects`.

    A stratum that is one video cannot be split by group, so its last frames validate.
    """
    rng = np.random.default_rng(seed)
    is_held_out = np.zeros(len(groups), bool)
    is_validation = np.zeros(len(groups), bool)
    is_positive_group = np.isin(groups, groups[has_objects])
    for is_member, is_counted in (is_positive_group, has_objects), (~is_positive_group,) * 2:
        rows = np.flatnonzero(is_counted)
        count = min(ceil(fraction * len(rows)), _MAX_VALIDATION_IMAGES, len(rows) - 1)
        if count < 1:
            continue
        group_ids, sizes = np.unique(groups[rows], return_counts=True)
        if len(group_ids) == 1:
            is_selected = is_member & (np.arange(len(groups)) >= rows[-count])
        else:
            is_selected = np.isin(groups, group_ids[_choose_groups(sizes, count, rng)])
        is_held_out |= is_selected
        for mask in is_selected & has_objects, is_selected & ~has_objects:
            stride = ceil(mask.sum() / _MAX_VALIDATION_IMAGES) or 1
            is_validation[np.flatnonzero(mask)[::stride]] = True
    return ~is_held_out, is_validation


def split_classes(
    groups: Array, has_objects: Array, fraction: float, seed: int
) -> tuple[Array, Array]:
    """Like `split_groups`, for a (class, image) mask. A group's rarest class is its stratum."""
    is_training = np.zeros(len(groups), bool)
    is_validation = np.zeros(len(groups), bool)
    is_unassigned = np.ones(len(groups), bool)
    masks = sorted(has_objects, key=np.count_nonzero)
    for index, mask in enumerate(masks):
        rows = is_unassigned.copy()
        if index < len(masks) - 1:  # the last class also takes the groups without objects
            rows &= np.isin(groups, groups[mask])
        is_training[rows], is_validation[rows] = split_groups(
            groups[rows], mask[rows], fraction, seed
        )
        is_unassigned &= ~rows
    return is_training, is_validation


def _choose_groups(sizes: Array, count: int, rng: np.random.Generator) -> Array:
    """Return the indices of random groups with about `count` images in all, but not of all."""
    if sizes.max() == 1:
        return rng.choice(len(sizes), count, replace=False)
    max_count = max(count, sizes.sum() // 2)
    selected = []
    image_count = 0
    for index in rng.permutation(len(sizes)):
        if image_count < count and image_count + sizes[index] <= max_count:
            selected.append(index)
            image_count += sizes[index]
    return np.array(selected)


def assign_contiguous_folds(groups: Array, fold_count: int) -> Array:
    """Return each image's fold. Folds are runs in listing order, of whole groups if enough exist.

    Adjacent images of one camera are near duplicates, so a random split would overrate a model.
    """
    _, ranks = np.unique(groups, return_inverse=True)
    if ranks.max(initial=0) + 1 < fold_count:
        ranks = np.arange(len(groups))
    return np.asarray(ranks * fold_count // (ranks.max(initial=0) + 1))
