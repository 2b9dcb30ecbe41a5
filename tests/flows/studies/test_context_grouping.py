import re

import numpy as np
import pytest

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.descriptors.classification import Splits, sample_grouped_pairs
from fastpyr.errors import InputError
from fastpyr.flows.studies.context.grouping import group_images
from fastpyr.storage.io.refs import ImageRef

FRAME_COUNT = 16


def make_refs(name_template, sequence_count):
    names = [
        name_template.format(sequence=sequence, frame=frame)
        for sequence in range(sequence_count)
        for frame in range(FRAME_COUNT)
    ]
    return [ImageRef(name, f"/{name}") for name in names]


@pytest.mark.parametrize(
    ("sequence_count", "run_length", "group_count"), [(9, 16, 8), (2, 16, 2), (1, 2, 8)]
)
def test_neighboring_frames_share_a_sequence(sequence_count, run_length, group_count):
    refs = make_refs("{sequence}/img1/{frame:06}.jpg", sequence_count)
    grouping = group_images(refs, [1] * len(refs), None)
    assert grouping.sequence_ids.tolist() == [index // run_length for index in range(len(refs))]
    assert grouping.group_count == group_count


def test_sequences_without_objects_form_no_group():
    refs = make_refs("{sequence}/img1/{frame:06}.jpg", 9)
    object_counts = np.repeat([1, 0, 0] * 3, FRAME_COUNT)
    assert group_images(refs, object_counts, None).group_count == 3


@pytest.mark.parametrize("pattern", [r"camera\d", r"camera(\d)-\d+"])
def test_each_split_tests_on_one_whole_camera(pattern):
    refs = make_refs("camera{sequence}-{frame}.jpg", 3)
    annotations = [
        Annotations.from_boxes([(20 * (index % FRAME_COUNT), 0, 10, 10)])
        for index in range(len(refs))
    ]
    sequence_ids, group_count = group_images(refs, [1] * len(refs), re.compile(pattern))
    samples, groups = sample_grouped_pairs(
        [(10, 400)] * len(refs),
        annotations,
        sequence_ids,
        99,
        np.random.default_rng(0),
        group_count,
    )
    cameras = np.array([sample.image_index // FRAME_COUNT for sample in samples])
    test_masks = Splits.from_groups(groups, group_count).test_masks
    assert len(samples) == 2 * len(refs)
    assert sorted(test_masks.tolist()) == sorted((cameras == index).tolist() for index in range(3))


def test_pattern_must_match_every_name():
    refs = make_refs("camera{sequence}-{frame}.jpg", 3)
    with pytest.raises(InputError, match=r"does not match 'camera2-0\.jpg'"):
        group_images(refs, [1] * len(refs), re.compile("camera[01]"))
