"""Listing the images of a training, and joining its label files into the data of each class."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastpyr.cluster.runner import Runner
from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.training.unlabeled import join_annotations
from fastpyr.errors import InputError
from fastpyr.flows.engine.mapping import list_images
from fastpyr.flows.engine.recorded_images import resolve_recorded_images
from fastpyr.flows.training.data import (
    NO_ANNOTATIONS,
    Example,
    ImageKey,
    MinedInput,
    TrainingData,
    get_image_key,
)
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import Location, to_absolute_url
from fastpyr.storage.jobs.journal import JobJournal
from fastpyr.storage.labels.labels import Labels
from fastpyr.storage.labels.layout import ImageMatcher, get_image_locations
from fastpyr.storage.labels.names import fold_class_name, format_truncated_list
from fastpyr.storage.labels.reviews import Review
from fastpyr.storage.pyramid_store.source import get_original_refs
from fastpyr.storage.results.label_sources import LabelSources
from fastpyr.storage.results.mined_sets import is_mined_set, read_mined_classes, read_origins
from fastpyr.storage.sources.listing import Sources

logger = logging.getLogger(__name__)


class MatchedLabels(NamedTuple):
    labels: Labels
    keys: Mapping[str, ImageKey]  # by the image names of `labels`


@dataclass(frozen=True, eq=False)
class Collection:
    """The inputs of a training, for all classes."""

    source_refs: Sequence[ImageRef]
    background_refs: Sequence[ImageRef]  # of `negatives`
    mined_inputs: Sequence[MinedInput]
    label_sets: Sequence[MatchedLabels]
    review: Review

    def select_classes(self, requested: Sequence[str]) -> list[str]:
        """Return the `requested` classes as the labels spell them; by default all, by count."""
        names: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for labels, _ in self.label_sets:
            for name, count in labels.count_boxes().items():
                counts[names.setdefault(fold_class_name(name), name)] += count
        paths = " and ".join(labels.path for labels, _ in self.label_sets)
        if not counts:
            raise InputError(f"there is no labeled object for these images in {paths}")
        for name in requested:
            if fold_class_name(name) not in names:
                listing = ", ".join(f"{name} ({counts[name]:,})" for name in sorted(counts))
                raise InputError(f"there is no label {name!r} in {paths}, only {listing}")
        selected = dict.fromkeys(names[fold_class_name(name)] for name in requested)
        return list(selected) or [name for name, _ in counts.most_common()]

    def build_class_data(self, classes: Sequence[str]) -> list[TrainingData]:
        """Return the data of each class. A sole class takes mined sets of any label."""
        review = self.review.match_classes(classes)
        class_data = []
        for label in classes:
            mined_inputs = [
                mined
                for mined in self.mined_inputs
                if fold_class_name(mined.mined_set.label) == fold_class_name(label)
                or (len(classes) == 1 and self._count_classes(mined.location) == 1)
            ]
            examples = _add_marks(review, label, self._build_examples(label), mined_inputs)
            class_data.append(TrainingData(label, examples, mined_inputs))
        return class_data

    def _count_classes(self, location: Location) -> int:
        return len(
            {mined.mined_set.label for mined in self.mined_inputs if mined.location == location}
        )

    def _build_examples(self, label: str) -> list[Example]:
        """Return the labeled images, then the other images of `negatives`.

        The background is `negatives` or, if it has no images, the labeled ones. With no labels at
        all, the source is background too.
        """
        annotations = self._join_labels(label)
        negative_examples = {
            get_image_key(pixel_ref): Example(ref, pixel_ref, NO_ANNOTATIONS, True, True)
            for ref, pixel_ref in _pair_with_originals(self.background_refs)
        }
        examples = []
        for ref, pixel_ref in _pair_with_originals(self.source_refs):
            key = get_image_key(pixel_ref)
            if not ref.error and (key in annotations or not self.label_sets):
                is_negative = negative_examples.pop(key, None) is not None or not self.label_sets
                is_background = is_negative or not self.background_refs
                boxes = annotations.get(key, NO_ANNOTATIONS)
                examples.append(Example(ref, pixel_ref, boxes, is_background, is_negative))
        return [*examples, *negative_examples.values()]

    def _join_labels(self, label: str) -> dict[ImageKey, Annotations]:
        """Return the boxes of all files, for each image that one of them labels for the class."""
        joined: dict[ImageKey, Annotations] = {}
        for labels, keys in self.label_sets:
            if class_name := labels.find_class(label):
                file_annotations = labels.group_by_image(class_name)
            elif labels.count_boxes():
                continue  # its images may show objects of this class
            else:
                file_annotations = dict.fromkeys(labels.images, NO_ANNOTATIONS)
            for name, annotations in file_annotations.items():
                key = keys[name]
                if key in joined:
                    annotations = join_annotations(joined[key], annotations)
                joined[key] = annotations
        return joined


def _add_marks(
    review: Review, label: str, examples: Sequence[Example], mined_inputs: Sequence[MinedInput]
) -> list[Example]:
    """Return `examples` with the marks, and the images of mined sets that have marked objects."""
    if not review:
        return list(examples)
    mined_examples = {
        get_image_key(ref): Example(ref, ref, NO_ANNOTATIONS, False)
        for mined in mined_inputs
        for ref in mined.origins.values()
    }
    for example in examples:
        mined_examples.pop(example.key, None)
    examples = [*examples, *mined_examples.values()]
    annotations = review.add_marks(
        label,
        [example.pixel_ref for example in examples],
        [example.annotations for example in examples],
    )
    marked_examples = (
        example._replace(annotations=boxes)
        for example, boxes in zip(examples, annotations, strict=True)
    )
    return [
        example
        for example in marked_examples
        if example.has_objects or example.key not in mined_examples
    ]


def load_collection(
    runner: Runner,
    source: Sources,
    labels: LabelSources,
    *,
    negatives: Sources,
    every: int = 1,
    lists_mined_images: bool = False,
) -> Collection:
    """List the images of `source` and `negatives`, and match each label file to its images.

    The images of mined sets are background if `negatives` has no others, or `lists_mined_images`.
    """
    source_refs, label_sets = _match_label_files(runner, source, labels.label_sets, every)
    labeled_keys = {keys[name] for matched, keys in label_sets for name in matched.images}
    if failures := [
        f"{ref.name} ({ref.error})"
        for ref, pixel_ref in _pair_with_originals(source_refs)
        if ref.error and (get_image_key(pixel_ref) in labeled_keys or not label_sets)
    ]:
        logger.warning(
            "Skipping %d unreadable images: %s", len(failures), format_truncated_list(failures)
        )
    background_refs, mined_inputs = _load_negatives(
        runner, negatives, labels.review, every, lists_mined_images
    )
    return Collection(source_refs, background_refs, mined_inputs, label_sets, labels.review)


def _match_label_files(
    runner: Runner, source: Sources, label_sets: Sequence[Labels], every: int
) -> tuple[list[ImageRef], list[MatchedLabels]]:
    """Return the images of `source`, and the labels of each file under their names."""
    sources: list[Any] = [source]
    if len(label_sets) > 1 and not isinstance(source, str | os.PathLike):
        sources = list(source)
        source = sources  # it may be an iterator
    # Data sets often reuse file names, so one file for each source stays with that source.
    if len(sources) == len(label_sets) > 1:
        listings = [list_images(runner, part, every=every, with_sizes=True) for part in sources]
        if all(_belongs_to(labels, listings, index) for index, labels in enumerate(label_sets)):
            refs = [
                ref._replace(name=f"source {number}: {ref.name}")
                for number, listing in enumerate(listings, 1)
                for ref in listing
            ]
            return refs, list(map(_match_labels, label_sets, listings, strict=True))
    refs = list_images(runner, source, every=every, with_sizes=True)
    return refs, [_match_labels(labels, refs) for labels in label_sets]


def _belongs_to(labels: Labels, listings: Sequence[Sequence[ImageRef]], index: int) -> bool:
    """Return whether `listings[index]` has all the labeled images that any listing has."""
    own_count = len(_select_named_images(labels, listings[index]))
    if own_count == len(labels.images):
        return True
    return 0 < own_count == sum(len(_select_named_images(labels, refs)) for refs in listings)


def _select_named_images(labels: Labels, refs: Sequence[ImageRef]) -> list[ImageRef]:
    names = [ref.name for ref in refs]
    matcher = ImageMatcher(labels.layout, labels.images, labels.label_files, names)
    pairs = matcher.pair_images(labels.aliases, lambda: get_image_locations(refs))
    return [refs[index] for index in sorted(pairs)]


def _match_labels(labels: Labels, refs: Sequence[ImageRef]) -> MatchedLabels:
    keys = {ref.name: get_image_key(pixel_ref) for ref, pixel_ref in _pair_with_originals(refs)}
    return MatchedLabels(labels.match_refs(refs), keys)


def _pair_with_originals(refs: Sequence[ImageRef]) -> list[tuple[ImageRef, ImageRef]]:
    return list(zip(refs, get_original_refs(refs), strict=True))


def _load_negatives(
    runner: Runner, negatives: Sources, review: Review, every: int, lists_mined_images: bool
) -> tuple[list[ImageRef], list[MinedInput]]:
    """Return the background images and the mined sets among `negatives`."""
    mined_inputs = []
    image_sources: list[Any] = []
    for source in [negatives] if isinstance(negatives, str | os.PathLike) else negatives:
        if not isinstance(source, ImageRef) and is_mined_set(source):
            origins = read_origins(source)
            mined_sets = read_mined_classes(source, review)
            location = os.fspath(source)  # the result of `mine` is path-like, but not hashable
            mined_inputs += [MinedInput(location, mined_set, origins) for mined_set in mined_sets]
        else:
            image_sources.append(source)
    refs = list_images(runner, image_sources, every=every) if image_sources else []
    if image_sources and not lists_mined_images:
        return refs, mined_inputs
    for location, origins in {mined.location: mined.origins for mined in mined_inputs}.items():
        if not _was_mined_with_labels(location):
            # A mined set stores no URL query, so take the whole URLs from the job's sources again.
            resolved = resolve_recorded_images(location, origins.keys())
            origins.update(resolved)
            refs += [resolved[name] for name in origins if name in resolved]
    return refs, mined_inputs


def _was_mined_with_labels(mined_set: Location) -> bool:
    """Return whether the images of a mined set may hold objects."""
    header = JobJournal(to_absolute_url(mined_set)).read_header()
    return header is None or header["settings"]["labels"] is not None
