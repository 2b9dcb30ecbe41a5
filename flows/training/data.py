"""The images of a training: their annotations of one class, and their split."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.channels.acf import AcfChannels
from fastpyr.core.common.arrays import Array, Float64Array, Size
from fastpyr.core.common.settings import describe_differences
from fastpyr.core.pyramid.spec import PyramidSpec
from fastpyr.core.training.hard_negatives import is_clear_of_objects
from fastpyr.core.training.unlabeled import add_ignored_boxes
from fastpyr.core.training.window_selection import is_outside_image
from fastpyr.errors import InputError
from fastpyr.flows.training.splitting import split_classes, split_groups
from fastpyr.storage.io.files import compute_digest
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import Location
from fastpyr.storage.labels.names import format_truncated_list
from fastpyr.storage.pyramid_store.source import read_layout
from fastpyr.storage.results.mined_sets import MinedSet
from fastpyr.storage.sources.sequences import assign_sequences

logger = logging.getLogger(__name__)

NO_ANNOTATIONS = Annotations.from_boxes([])
_MAX_MINED_OVERLAP = 0.3

# Maps an image's boxes and size to a mask of unusable boxes for each reason.
type BoxFilter = Callable[[Float64Array, Size], Mapping[str, Array]]


type ImageKey = tuple[str, tuple[Any, ...]]


def get_image_key(pixel_ref: ImageRef) -> ImageKey:
    """Return what identifies an image, whichever source lists it and under whatever name."""
    return pixel_ref.url, tuple(pixel_ref.location)


class TooFewObjectsError(InputError):
    """A class has too few usable boxes to train on."""


class MinedInput(NamedTuple):
    location: Location
    mined_set: MinedSet
    origins: dict[str, ImageRef]  # the pixels of its images, by name


class Example(NamedTuple):
    """An image, and its annotations of the class being trained."""

    ref: ImageRef  # may be in a pyramid store
    pixel_ref: ImageRef  # is never in a pyramid store
    annotations: Annotations
    is_background: bool  # whether negatives may come from it
    is_negative: bool = False  # whether the user gave it as background, so it lacks no label

    @property
    def key(self) -> ImageKey:
        return get_image_key(self.pixel_ref)

    @property
    def has_objects(self) -> bool:
        return len(self.annotations.target_boxes) > 0


@dataclass(frozen=True, eq=False)
class TrainingData:
    label: str
    examples: Sequence[Example]
    mined_inputs: Sequence[MinedInput] = ()
    # Likely objects without a label. `split` makes them ignored boxes of the training set only.
    unlabeled_boxes: Mapping[ImageKey, Float64Array] = field(default_factory=dict)
    # Whether each image trains, and whether it validates, if several classes share one split.
    shared_split: Mapping[ImageKey, tuple[bool, bool]] | None = None

    @property
    def mined_sets(self) -> list[MinedSet]:
        return [mined.mined_set for mined in self.mined_inputs]

    @property
    def positive_examples(self) -> list[Example]:
        return [example for example in self.examples if example.has_objects]

    @property
    def background_examples(self) -> list[Example]:
        return [example for example in self.examples if example.is_background]

    @property
    def store_urls(self) -> list[str]:
        """The pyramid stores among the sources."""
        return sorted({example.ref.url for example in self.examples if example.ref.is_stored})

    @property
    def store_specs(self) -> list[PyramidSpec]:
        return [read_layout(url).spec for url in self.store_urls]

    @property
    def input_specs(self) -> list[PyramidSpec]:
        """The pyramids of the stores, then those of the mined sets."""
        mined_specs = [PyramidSpec.from_dict(mined_set.spec) for mined_set in self.mined_sets]
        return self.store_specs + mined_specs

    @property
    def has_acf_inputs(self) -> bool:
        return any(type(spec.channels) is AcfChannels for spec in self.input_specs)

    @property
    def boxes(self) -> Float64Array:
        """The boxes of all objects that are not ignored."""
        boxes = [example.annotations.target_boxes for example in self.examples]
        return np.concatenate([NO_ANNOTATIONS.boxes, *boxes])

    def resolve_spec(
        self, spec: PyramidSpec, estimate_lambdas: Callable[[], tuple[float, ...]] | None
    ) -> PyramidSpec:
        """Return `spec` with the lambdas of a store or mined set, or else with estimated ones.

        If `estimate_lambdas` is None, `spec` keeps its lambdas.
        """
        input_specs = self.input_specs
        if spec.schedule.approximated and estimate_lambdas:
            if input_specs and input_specs[0].channels.group_count == spec.channels.group_count:
                spec = replace(spec, lambdas=input_specs[0].lambdas)
            else:
                spec = replace(spec, lambdas=estimate_lambdas())
        for input_spec in input_specs:
            if mismatches := describe_differences(input_spec.to_dict(), spec.to_dict()):
                raise InputError(
                    "a store or mined set was made with another pyramid: "
                    f"its {'; '.join(mismatches)}. Create it with --model pedestrian for the "
                    "accurate preset, or with --model pedestrian-fast-v2 for fast and neural"
                )
        return spec

    def compute_digests(self) -> dict[str, str]:
        """Return digests that change with any image, box or mined set."""
        images = [
            (example.ref.name, example.ref.key, example.is_background) for example in self.examples
        ]
        labels = [
            (example.annotations.boxes.tolist(), example.annotations.ignore.tolist())
            for example in self.examples
        ]
        scores = [mined_set.negatives.scores.tolist() for mined_set in self.mined_sets]
        return {
            "images": compute_digest(images),
            "labels": compute_digest(labels),
            "mined_sets": compute_digest(scores),
        }

    def ignore_boxes_outside_images(self) -> Self:
        return self.ignore_boxes(
            lambda boxes, size: {"empty or outside the image": is_outside_image(boxes, size)}
        )

    def ignore_boxes(self, box_filter: BoxFilter, *, log: bool = True) -> Self:
        """Return a copy that ignores the boxes that `box_filter` flags, and log them by reason."""
        examples = []
        descriptions: dict[str, list[str]] = defaultdict(list)
        for example in self.examples:
            annotations = example.annotations
            rows = np.flatnonzero(~annotations.ignore)
            if example.ref.size and len(rows):
                ignore = annotations.ignore.copy()
                for reason, mask in box_filter(annotations.boxes[rows], example.ref.size).items():
                    ignore[rows[mask]] = True
                    for x, y, width, height in annotations.boxes[rows[mask]]:
                        box_text = f"{width:.0f}x{height:.0f} at {x:.0f},{y:.0f}"
                        descriptions[reason].append(f"{example.ref.name} ({box_text})")
                example = example._replace(annotations=replace(annotations, ignore=ignore))
            examples.append(example)
        for reason, boxes in descriptions.items():
            logger.log(
                logging.WARNING if log else logging.DEBUG,
                "Ignoring %d boxes that are %s: %s",
                len(boxes),
                reason,
                format_truncated_list(boxes),
            )
        data = replace(self, examples=examples)
        if len(data.positive_examples) < 2:
            causes = [
                f"; {len(boxes)} boxes are {reason}" for reason, boxes in descriptions.items()
            ]
            raise TooFewObjectsError(
                f"training needs usable {self.label!r} boxes on at least 2 images, and has them on "
                f"{len(data.positive_examples)}{''.join(causes)}"
            )
        return data

    def exclude_from_negatives(self, unlabeled_boxes: Mapping[ImageKey, Float64Array]) -> Self:
        """Return a copy with `unlabeled_boxes`, and without mined windows on any kind of box."""
        data = replace(self, unlabeled_boxes=unlabeled_boxes)
        annotations = {
            example.key: data._ignore_unlabeled(example).annotations for example in self.examples
        }
        mined_inputs = [_remove_object_windows(mined, annotations) for mined in self.mined_inputs]
        return replace(data, mined_inputs=mined_inputs)

    def _ignore_unlabeled(self, example: Example) -> Example:
        if (boxes := self.unlabeled_boxes.get(example.key)) is None:
            return example
        return example._replace(annotations=add_ignored_boxes(example.annotations, boxes))

    def split(self, fraction: float, seed: int) -> tuple[Self, Self]:
        """Return training and validation sets, stratified by whether an image has objects."""
        is_training, is_validation = self._choose_split(fraction, seed)
        training_examples = map(self._ignore_unlabeled, compress(self.examples, is_training))
        return (
            type(self)(self.label, list(training_examples), self.mined_inputs),
            type(self)(self.label, list(compress(self.examples, is_validation))),
        )

    def _choose_split(self, fraction: float, seed: int) -> tuple[Array, Array]:
        has_objects = np.array([example.has_objects for example in self.examples])
        if self.shared_split is not None:
            masks = np.array([self.shared_split[example.key] for example in self.examples]).T
            if (masks & has_objects).any(axis=1).all():  # else one side lacks this class
                return masks[0], masks[1]
        groups = assign_sequences([example.pixel_ref for example in self.examples])
        return split_groups(groups, has_objects, fraction, seed)


def share_split(
    class_data: Sequence[TrainingData], fraction: float, seed: int
) -> list[TrainingData]:
    """Return `class_data` with one split, so that no image is both mined and validated on."""
    if len(class_data) == 1:
        return list(class_data)
    refs = {example.key: example.pixel_ref for data in class_data for example in data.examples}
    class_keys = [{example.key for example in data.positive_examples} for data in class_data]
    has_objects = np.array([[key in keys for key in refs] for keys in class_keys])
    masks = split_classes(assign_sequences(list(refs.values())), has_objects, fraction, seed)
    shared_split = dict(zip(refs, zip(*masks, strict=True), strict=True))
    return [replace(data, shared_split=shared_split) for data in class_data]


def _remove_object_windows(
    mined: MinedInput, annotations: Mapping[ImageKey, Annotations]
) -> MinedInput:
    negatives = mined.mined_set.negatives
    is_kept = np.ones(len(negatives), bool)
    for name, rows in group_rows(negatives.images).items():
        if image_annotations := annotations.get(get_image_key(mined.origins[name])):
            is_kept[rows] = is_clear_of_objects(
                negatives.boxes[rows], image_annotations, _MAX_MINED_OVERLAP
            )
    if is_kept.all():
        return mined
    logger.info("Leaving out %d mined windows that lie on objects", np.count_nonzero(~is_kept))
    return mined._replace(mined_set=replace(mined.mined_set, negatives=negatives[is_kept]))


def group_rows(names: Array) -> dict[str, list[int]]:
    """Return the rows of each name, in the order of first occurrence."""
    rows = defaultdict(list)
    for row, name in enumerate(names.tolist()):
        rows[name].append(row)
    return rows
