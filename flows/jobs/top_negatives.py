"""The last step of `mine`: select the top committed candidates, and extract their features."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastpyr.core.common.arrays import Int32Array, UInt8Array
from fastpyr.core.detectors.base import Detector
from fastpyr.core.training.hard_negatives import Negatives, TopKNegatives
from fastpyr.errors import InputError
from fastpyr.flows.engine.job import FinishContext, get_pyramid
from fastpyr.flows.engine.mapping import map_images
from fastpyr.flows.engine.recorded_images import resolve_recorded_refs
from fastpyr.storage.io import files
from fastpyr.storage.io.refs import ImageData, ImageRef
from fastpyr.storage.io.urls import escape_invalid_utf8
from fastpyr.storage.jobs.journal import JobJournal
from fastpyr.storage.results import detections as results
from fastpyr.storage.results import mined_sets

type _NegativeId = tuple[str, str, bytes, float]  # the class, image name, window and score


def collect_negatives(
    output: str, model: Detector, count: int, context: FinishContext
) -> tuple[list[Negatives], list[ImageRef]]:
    """Return each class's `count` top negatives with features, and their images' references.

    An image that cannot be read again keeps the features that the last finished run stored.
    Without those it is added to `context.failures`, and other candidates replace its own.
    """
    features: dict[_NegativeId, UInt8Array] = {}
    read_stored_features = cache(partial(_read_stored_features, output))
    labels = [detector.label for detector in model.class_detectors]
    extractor = _FeatureExtractor(model)
    while True:
        selections = _select_top(output, labels, count, context, features)
        ids = list(map(_get_ids, labels, selections, strict=True))
        # For each image, the rows of each class whose features are missing.
        pending_rows: dict[str, list[list[int]]] = defaultdict(lambda: [[] for _ in labels])
        for index, negatives in enumerate(selections):
            for row, name in enumerate(negatives.images):
                if ids[index][row] not in features:
                    pending_rows[name][index].append(row)
        names = {name for negatives in selections for name in negatives.images}
        refs = resolve_recorded_refs(JobJournal(output), names, context.sources)
        pending_refs = [ref for ref in refs if ref.name in pending_rows]
        windows = (_take_windows(selections, pending_rows[ref.name]) for ref in pending_refs)
        failure_count = len(context.failures)
        for ref, _, values, error in map_images(
            context.runner,
            extractor,
            pending_refs,
            windows,
            reads_planes=extractor.model.spec.reads_planes,
            timeout=context.timeout,
        ):
            image_ids = [
                ids[index][row] for index, rows in enumerate(pending_rows[ref.name]) for row in rows
            ]
            if error is None:
                features.update(zip(image_ids, chain.from_iterable(values), strict=True))
            elif read_stored_features().keys() >= set(image_ids):
                features.update((key, read_stored_features()[key]) for key in image_ids)
            else:
                context.failures[ref.name] = f"it was scanned, but cannot be read again: {error}"
        if len(context.failures) == failure_count:
            break
    for index, class_ids in enumerate(ids):
        if class_ids:
            class_features = np.stack([features[key] for key in class_ids])
            selections[index] = replace(selections[index], features=class_features)
    return selections, refs


def _take_windows(selections: list[Negatives], class_rows: list[list[int]]) -> list[Int32Array]:
    return [negatives.windows[rows] for negatives, rows in zip(selections, class_rows, strict=True)]


def _select_top(
    output: str,
    labels: Sequence[str],
    count: int,
    context: FinishContext,
    features: dict[_NegativeId, UInt8Array],
) -> list[Negatives]:
    """Also add to `features` those that shards committed."""
    selectors = {label: TopKNegatives(count) for label in labels}
    read_candidates = partial(results.read_part, output, mined_sets.CANDIDATES_DATASET)
    shard_ids = (commit.id for commit in context.commits if commit.image_count)
    for table in files.map_concurrently(read_candidates, shard_ids, concurrency=4):
        remaining = _drop_images(table, context.failures)
        for label, selector in selectors.items():
            rows = remaining.filter(pc.equal(remaining["label"], escape_invalid_utf8(label)))
            selector.add(mined_sets.select_candidates(rows, selector.min_score))
            stored = mined_sets.iterate_candidate_features(rows, selector.min_score)
            for name, window, score, values in stored:
                features[label, name, window.tobytes(), score] = values
    return [selector.select_top() for selector in selectors.values()]


def _drop_images(table: pa.Table, names: Mapping[str, str]) -> pa.Table:
    if not names:
        return table
    return table.filter(np.array([name not in names for name in table["image"].to_pylist()], bool))


def _get_ids(label: str, negatives: Negatives) -> list[_NegativeId]:
    rows = zip(negatives.images.tolist(), negatives.windows, negatives.scores.tolist(), strict=True)
    return [(label, name, window.tobytes(), score) for name, window, score in rows]


def _read_stored_features(output: str) -> dict[_NegativeId, UInt8Array]:
    try:
        classes = mined_sets.read_mined_classes(output, finished=False)
    except InputError, FileNotFoundError:  # no run has finished, or its arrays are damaged
        return {}
    features: dict[_NegativeId, UInt8Array] = {}
    for mined_set in classes:
        ids = _get_ids(mined_set.label, mined_set.negatives)
        features.update(zip(ids, mined_set.negatives.features, strict=True))
    return features


@dataclass(frozen=True)
class _FeatureExtractor:
    model: Detector

    def __call__(self, image: ImageData, class_windows: list[Int32Array]) -> list[UInt8Array]:
        pyramid = get_pyramid(image, self.model.spec, self.model.level_range)
        return [
            detector.extract_features(pyramid, windows)
            for detector, windows in zip(self.model.class_detectors, class_windows, strict=True)
            if len(windows)
        ]
