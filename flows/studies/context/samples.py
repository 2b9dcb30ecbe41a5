"""The study's objects and negatives, cropped at every field of view."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from fastpyr.cluster.runner import Runner
from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.common.arrays import Size, UInt8Array
from fastpyr.core.descriptors.classification import Splits, sample_grouped_pairs
from fastpyr.core.descriptors.crops import FOVEA_SHAPE, crops, foveate
from fastpyr.core.descriptors.negatives import Sample
from fastpyr.flows.engine.mapping import map_images
from fastpyr.flows.studies.context.grouping import group_images
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.pyramid_store.source import get_original_refs

SCALES = tuple(2 ** ((index - 4) / 3) for index in range(1, 17))
WINDOW_SIZE = 128


@dataclass(frozen=True, eq=False)
class Samples:
    """Crops in which each object is followed by its negative."""

    windows: Sequence[UInt8Array]  # for each sample, (scale, WINDOW_SIZE, WINDOW_SIZE)
    stacks: UInt8Array  # (sample, *FOVEA_SHAPE)
    splits: Splits
    image_count: int
    empty_image_negative_count: int
    failures: dict[str, str]

    def get_windows(self, scale_index: int) -> UInt8Array:
        return np.stack([views[scale_index] for views in self.windows])


def collect_samples(
    runner: Runner,
    refs: Sequence[ImageRef],
    annotations_by_name: Mapping[str, Annotations],
    max_objects: int,
    seed: int,
    sequence_pattern: re.Pattern[str] | None,
) -> Samples:
    """Sample and crop pairs from `refs`, which must be labelled and have their sizes."""
    refs = sorted(refs, key=lambda ref: ref.name)
    sizes = [cast(Size, ref.size) for ref in refs]
    annotations = [annotations_by_name[ref.name] for ref in refs]
    refs = get_original_refs(refs)
    rng = np.random.default_rng(seed)
    object_counts = [len(objects.target_boxes) for objects in annotations]
    sequence_ids, group_count = group_images(refs, object_counts, sequence_pattern)
    samples, groups = sample_grouped_pairs(
        sizes, annotations, sequence_ids, max_objects, rng, group_count
    )
    Splits.from_groups(groups, group_count)  # rejects too few objects before any image is read
    image_indices = np.array([sample.image_index for sample in samples])
    sample_indices_by_image = defaultdict(list)
    for sample_index, image_index in enumerate(image_indices):
        sample_indices_by_image[image_index].append(sample_index)

    windows: dict[int, UInt8Array] = {}
    stacks = np.empty((len(samples), *FOVEA_SHAPE), np.uint8)
    failures = {}
    sampled_refs = [refs[image_index] for image_index in sample_indices_by_image]
    batches = sample_indices_by_image.values()
    arguments = ([samples[index] for index in batch] for batch in batches)
    outcomes = map_images(runner, _crop_samples, sampled_refs, arguments, title="cropping")
    for outcome, sample_indices in zip(outcomes, batches, strict=True):
        if outcome.error is None:
            image_windows, image_stacks = outcome.value
            windows.update(zip(sample_indices, image_windows, strict=True))
            stacks[sample_indices] = image_stacks
        else:
            failures[outcome.ref.name] = outcome.error

    is_pair_complete = np.isin(np.arange(len(samples)), list(windows)).reshape(-1, 2).all(axis=1)
    kept_indices = np.flatnonzero(is_pair_complete.repeat(2)).tolist()
    kept_images = image_indices[kept_indices]
    return Samples(
        windows=[windows[index] for index in kept_indices],
        stacks=stacks[kept_indices],
        splits=Splits.from_groups(groups[is_pair_complete], group_count),
        image_count=len(np.unique(kept_images)),
        empty_image_negative_count=sum(object_counts[index] == 0 for index in kept_images),
        failures=failures,
    )


def _crop_samples(
    image: UInt8Array, samples: Sequence[Sample]
) -> tuple[list[UInt8Array], list[UInt8Array]]:
    windows = [
        crops(image[sample.frame], [sample.box], SCALES, WINDOW_SIZE)[0] for sample in samples
    ]
    stacks = [foveate(image[sample.frame], [sample.box])[0] for sample in samples]
    return windows, stacks
