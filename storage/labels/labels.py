"""The labelled boxes of a collection, independent of their file format."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.common.arrays import Array, Float64Array, Size
from fastpyr.core.metrics.matching import GroundTruth
from fastpyr.errors import InputError
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.labels.layout import ImageMatcher, Layout, Locator, get_image_locations
from fastpyr.storage.labels.names import fold_class_name, format_truncated_list
from fastpyr.storage.labels.paths import LabelPath
from fastpyr.storage.labels.validation import (
    SIZE_TOLERANCE,
    BoxOrigins,
    find_resized_images,
    validate_boxes,
)

logger = logging.getLogger(__name__)

EVERY_CLASS = -1  # the class index of a region that is ignored for every class
UNKNOWN_IMAGE_SIDE = 1e6  # pixels; covers an image of unknown size


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Labels:
    """A table of images and a table of boxes."""

    path: str
    format: str
    classes: tuple[str, ...]
    implies_empty: bool  # the format does not list the images that have no object
    layout: Layout

    images: list[str]
    aliases: list[str]  # alternative names of all images, or an empty list
    label_files: list[LabelPath]
    sizes: Float64Array  # (images, 2): height, width; NaN where unknown
    is_normalized: Array  # stated as fractions; converted to pixels once the size is known

    image_indices: Array  # for each box, an index into `images`
    class_indices: Array  # for each box, an index into `classes`, or EVERY_CLASS
    annotations: Annotations
    visibility: Float64Array  # the visible fraction of each object; NaN where unknown
    origins: BoxOrigins

    image_ids: Mapping[str, int | str] = field(default_factory=dict)  # of a COCO file
    class_ids: Mapping[str, int | str] = field(default_factory=dict)
    # The class of each display name, case-folded, where classes are identifiers (Open Images).
    class_aliases: Mapping[str, str] = field(default_factory=dict)
    # For images that are labelled for some classes only (LVIS): those classes, case-folded.
    exhaustive_classes: Mapping[str, frozenset[str]] = field(default_factory=dict)
    missing: tuple[str, ...] = ()  # labelled images that `match_images` did not find

    def __repr__(self) -> str:
        counts = f"{len(self.annotations):,} boxes on {len(self.images):,} images"
        return f"<Labels: {counts}, {self.format}, of {format_truncated_list(self.classes)}>"

    @property
    def needs_image_sizes(self) -> bool:
        """Whether some boxes are fractions of images whose sizes are unknown."""
        return bool((self.is_normalized & np.isnan(self.sizes[:, 0])).any())

    def find_class(self, label: str) -> str | None:
        """Return the class whose name or alias equals `label`, ignoring case and whitespace."""
        key = fold_class_name(label)
        matches = (name for name in self.classes if fold_class_name(name) == key)
        return next(matches, self.class_aliases.get(key))

    def count_boxes(self) -> dict[str, int]:
        """Return the number of boxes of each class that has any."""
        counts = np.bincount(
            self.class_indices[self.class_indices >= 0], minlength=len(self.classes)
        )
        return {name: int(count) for name, count in zip(self.classes, counts, strict=True) if count}

    def select_class(self, label: str | None, model_label: str | None = None) -> str:
        """Return the class for a job: `label`, else `model_label`, else the only class."""
        counts = self.count_boxes()
        if not counts:
            raise InputError(f"{self.path} holds no labelled object for these images")
        listing = ", ".join(f"{name} ({counts[name]:,})" for name in sorted(counts))
        if label is not None:
            if name := self.find_class(label):
                return name
            raise InputError(f"{self.path} has no label {label!r}; it has {listing}")
        if model_label and (name := self.find_class(model_label)):
            return name
        if len(counts) > 1:
            raise InputError(f"choose a class of {self.path} with --label; it has {listing}")
        (name,) = counts
        if model_label:
            logger.warning("Taking %r, the only class in %s, for %r.", name, self.path, model_label)
        return name

    def get_ground_truth(self, label: str) -> GroundTruth:
        """Return the annotations of one class, with the regions that it ignores."""
        if self.needs_image_sizes:
            raise InputError(f"{self.path}: {self.format} labels need the sizes of their images")
        name = label if label in self.classes else self.select_class(label)
        is_selected = np.isin(self.class_indices, (self.classes.index(name), EVERY_CLASS))
        image_indices, annotations = self.image_indices[is_selected], self.annotations[is_selected]
        if unverified := self._find_unverified_images(name):
            sides = np.nan_to_num(self.sizes[unverified, ::-1], nan=UNKNOWN_IMAGE_SIDE)
            flags = np.ones(len(unverified), bool)
            image_indices = np.concatenate([image_indices, unverified])
            annotations = Annotations(
                np.vstack([annotations.boxes, np.hstack([np.zeros_like(sides), sides])]),
                np.concatenate([annotations.ignore, flags]),
                np.concatenate([annotations.region, flags]),
            )
        order = np.argsort(image_indices, kind="stable")
        starts = np.searchsorted(image_indices[order], np.arange(len(self.images) + 1))
        return GroundTruth(annotations[order], starts)

    def _find_unverified_images(self, label: str) -> list[int]:
        """Return the indices of the images that may show unlabelled objects of the class."""
        if not self.exhaustive_classes:
            return []
        key = fold_class_name(label)
        return [
            index
            for index, name in enumerate(self.images)
            if key not in self.exhaustive_classes.get(name, (key,))
        ]

    def replace_ignore_mask(self, mask: Array) -> Self:
        """Return a copy in which exactly the regions and the boxes of `mask` are ignored."""
        return replace(
            self, annotations=replace(self.annotations, ignore=mask | self.annotations.region)
        )

    def group_by_image(self, label: str) -> dict[str, Annotations]:
        """Return the annotations of one class for each labelled image, empty ones included."""
        ground_truth = self.get_ground_truth(label)
        return {name: ground_truth[index] for index, name in enumerate(self.images)}

    def skip_scaling(self) -> Self:
        """Return a copy whose normalized boxes can be read without image sizes, as for a digest."""
        return replace(self, is_normalized=np.zeros(len(self.images), bool))

    def validate(self) -> Self:
        """Check the boxes against the known image sizes, and ignore those outside their images."""
        is_in_pixels = ~(self.is_normalized & np.isnan(self.sizes[:, 0]))[self.image_indices]
        is_complete = ~self.annotations.ignore & ~(self.visibility < 1)
        is_stray = np.zeros(len(self.annotations), bool)
        is_stray[is_in_pixels] = validate_boxes(
            self.annotations.boxes[is_in_pixels],
            self.sizes[self.image_indices[is_in_pixels]],
            is_complete[is_in_pixels],
            self.origins[is_in_pixels],
        )
        return self.replace_ignore_mask(self.annotations.ignore | is_stray)

    def match_refs(self, refs: Sequence[ImageRef]) -> Self:
        """Apply `match_images` to a job's images, with their sizes and locations."""
        sizes = {ref.name: ref.size for ref in refs}
        return self.match_images(sizes, locator=lambda: get_image_locations(refs))

    def match_images(
        self,
        images: Mapping[str, Size | None],
        is_partial: bool = False,
        locator: Locator | None = None,
    ) -> Self:
        """Return the validated labels of a job's images, under the job's names.

        `images` maps names to (height, width), which normalized labels require. If it is
        `partial`, the labelled images that it lacks are kept under their own names.
        """
        names = list(images)
        matcher = ImageMatcher(self.layout, self.images, self.label_files, names)
        pairs = matcher.pair_images(self.aliases, locator)
        if not pairs and (names or not is_partial):
            raise InputError(
                f"{self.path} labels none of these images: "
                f"it names {format_truncated_list(self.images, 3)}, "
                f"and the images are {format_truncated_list(names, 3)}"
            )
        name_by_entry = {entry: names[image] for image, entry in pairs.items()}
        missing = [name for entry, name in enumerate(self.images) if entry not in name_by_entry]
        self._reject_case_variants(missing, list(name_by_entry))
        if is_partial:
            name_by_entry = dict(enumerate(self.images)) | name_by_entry
            missing = []
        unlisted = [name for image, name in enumerate(names) if image not in pairs]
        self._log_unmatched_images(missing, unlisted)
        selection = self.select_images(name_by_entry, unlisted if self.implies_empty else [])
        sizes = [images.get(name) or (np.nan, np.nan) for name in selection.images]
        scaled = selection._apply_sizes(np.array(sizes, np.float64).reshape(-1, 2))
        return replace(scaled.validate(), missing=tuple(missing))

    def _reject_case_variants(self, missing: list[str], matched_entries: list[int]) -> None:
        if not missing:
            return
        matched = {self.images[entry].casefold(): self.images[entry] for entry in matched_entries}
        for name in missing:
            if variant := matched.get(name.casefold()):
                raise InputError(
                    f"{self.path} names both {variant!r} and {name!r}, which differ only in case, "
                    "but there is one such image; use one spelling"
                )

    def _log_unmatched_images(self, missing: list[str], unlisted: list[str]) -> None:
        if missing:
            message = "%s names %d images that are missing here, and left out: %s"
            logger.warning(message, self.path, len(missing), format_truncated_list(missing))
        if unlisted:
            message = "%s does not name %d images, which count as %s: %s"
            status = "empty" if self.implies_empty else "unlabelled"
            logger.warning(
                message, self.path, len(unlisted), status, format_truncated_list(unlisted)
            )

    def select_images(self, name_by_entry: dict[int, str], empty_images: list[str]) -> Self:
        """Keep and rename the images of `name_by_entry`, and append `empty_images`."""
        entries = sorted(name_by_entry)  # this order breaks score ties in COCO's protocol
        new_indices = np.full(len(self.images), -1)
        new_indices[entries] = np.arange(len(entries))
        is_kept = new_indices[self.image_indices] >= 0
        empty_count = len(empty_images)

        def rename_keys[T](values: Mapping[str, T]) -> dict[str, T]:
            names = ((name_by_entry[entry], self.images[entry]) for entry in entries)
            return {new: values[old] for new, old in names if old in values} if values else {}

        label_files = [self.label_files[entry] for entry in entries]
        return replace(
            self,
            images=[name_by_entry[entry] for entry in entries] + empty_images,
            aliases=[],
            label_files=label_files + [self.layout.root] * empty_count,
            sizes=np.vstack([self.sizes[entries], np.full((empty_count, 2), np.nan)]),
            is_normalized=np.pad(self.is_normalized[entries], (0, empty_count)),
            image_indices=new_indices[self.image_indices[is_kept]],
            class_indices=self.class_indices[is_kept],
            annotations=self.annotations[is_kept],
            visibility=self.visibility[is_kept],
            origins=self.origins[is_kept],
            image_ids=rename_keys(self.image_ids),
            exhaustive_classes=rename_keys(self.exhaustive_classes),
        )

    def _apply_sizes(self, actual_sizes: Float64Array) -> Self:
        """Convert the boxes to pixels of images that have `actual_sizes`."""
        boxes = self.annotations.boxes
        is_fractional = self.is_normalized & np.isnan(self.sizes[:, 0])
        # A box beyond the actual image shows that its file uses the stated, larger size.
        limits = actual_sizes[self.image_indices, ::-1] + SIZE_TOLERANCE
        overflowing_images = self.image_indices[(boxes[:, :2] + boxes[:, 2:] > limits).any(axis=1)]
        is_shrunk = (self.sizes > actual_sizes + SIZE_TOLERANCE).all(axis=1)
        is_scalable = self.is_normalized | (is_shrunk & is_shrunk[overflowing_images].any())
        is_resized = find_resized_images(
            self.sizes, actual_sizes, is_scalable, self.images, self.label_files
        )
        scales = np.ones_like(actual_sizes)
        scales[is_resized] = (actual_sizes / self.sizes)[is_resized]
        scales[is_fractional] = actual_sizes[is_fractional]
        boxes = boxes * np.tile(scales[self.image_indices, ::-1], 2)
        if len(unsized_images := np.unique(self.image_indices[np.isnan(boxes[:, 0])])):
            raise InputError(
                f"{self.path}: {self.format} labels are fractions of their images, and the size "
                f"of {format_truncated_list(self.images[index] for index in unsized_images)} is "
                "not known"
            )
        return replace(
            self,
            sizes=np.where(np.isnan(actual_sizes), self.sizes, actual_sizes),
            is_normalized=np.zeros(len(self.images), bool),
            annotations=replace(self.annotations, boxes=boxes),
        )
