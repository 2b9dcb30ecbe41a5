"""Which images of a study must be on the same side of every split."""

import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from fastpyr.core.common.arrays import Array
from fastpyr.core.descriptors.classification import GROUP_COUNT, MIN_OBJECTS
from fastpyr.errors import InputError
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.sources.sequences import assign_sequences


class Grouping(NamedTuple):
    sequence_ids: Array  # of each image, from 0; images with the same ID share a group
    group_count: int


def group_images(
    refs: Sequence[ImageRef], object_counts: Sequence[int], sequence_pattern: re.Pattern[str] | None
) -> Grouping:
    """Keep each sequence whole, in `GROUP_COUNT` groups or in one group per sequence.

    If there are fewer sequences with objects than that, and they are not at least two of
    `MIN_OBJECTS` objects each, cut every sequence into `GROUP_COUNT` runs of consecutive frames.
    """
    if sequence_pattern is None:
        sequence_ids = assign_sequences(refs)
    else:
        sequence_ids = _match_sequences(refs, sequence_pattern)
    sequence_sizes = np.bincount(sequence_ids, object_counts)
    sequence_sizes = sequence_sizes[sequence_sizes > 0]
    if len(sequence_sizes) >= GROUP_COUNT:
        return Grouping(sequence_ids, GROUP_COUNT)
    if len(sequence_sizes) >= 2 and sequence_sizes.min() >= MIN_OBJECTS:
        return Grouping(sequence_ids, len(sequence_sizes))
    if sequence_pattern is not None:
        raise InputError(
            f"sequence_pattern must give {GROUP_COUNT} sequences with objects, or at least 2 with "
            f"{MIN_OBJECTS} objects each; got object counts {sequence_sizes.astype(int).tolist()}"
        )
    return Grouping(_cut_into_runs(sequence_ids), GROUP_COUNT)


def _match_sequences(refs: Sequence[ImageRef], pattern: re.Pattern[str]) -> Array:
    ids_by_key: dict[Hashable, int] = {}
    sequence_ids = []
    for ref in refs:
        match = pattern.search(ref.name)
        if match is None:
            raise InputError(f"sequence_pattern {pattern.pattern!r} does not match {ref.name!r}")
        sequence_ids.append(ids_by_key.setdefault(match.groups() or match[0], len(ids_by_key)))
    return np.array(sequence_ids, np.intp)


def _cut_into_runs(sequence_ids: Array) -> Array:
    order = np.argsort(sequence_ids, kind="stable")
    sequences = np.split(order, np.flatnonzero(np.diff(sequence_ids[order])) + 1)
    runs = (run for indices in sequences for run in np.array_split(indices, GROUP_COUNT))
    run_ids = np.empty_like(sequence_ids)
    for run_id, run in enumerate(filter(len, runs)):
        run_ids[run] = run_id
    return run_ids
