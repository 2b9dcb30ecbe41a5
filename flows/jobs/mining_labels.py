"""The labeled boxes that `mine` keeps its negatives away from."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.storage.io import files
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.labels.labels import Labels
from fastpyr.storage.results.label_sources import LabelSources

_NO_ANNOTATIONS = Annotations.from_boxes([])


class MiningLabels(NamedTuple):
    annotations: Sequence[Mapping[str, Annotations]]  # for each class, by image name
    digest: str | None  # covers all labels, so it does not change as images are added or go missing


def match_mining_labels(
    sources: LabelSources, refs: Sequence[ImageRef], model_labels: Sequence[str], label: str | None
) -> MiningLabels:
    """Return the union of `sources` for each class of a model. `label` renames its only class."""
    matched_sets = [labels.match_refs(refs) for labels in sources.label_sets]
    review = sources.review.match_classes(model_labels)
    class_annotations = []
    digests = []
    for model_label in model_labels:
        required_label = model_label if len(model_labels) > 1 else label
        names = _find_class_names(matched_sets, required_label, model_label)
        annotations = _merge(matched_sets[index].group_by_image(names[index]) for index in names)
        marked = review.add_marks(
            model_label, refs, [annotations.get(ref.name, _NO_ANNOTATIONS) for ref in refs]
        )
        class_annotations.append(
            {ref.name: boxes for ref, boxes in zip(refs, marked, strict=True) if boxes}
        )
        all_annotations = _merge(
            sources.label_sets[index].skip_scaling().group_by_image(names[index]) for index in names
        )
        digests.append(compute_annotations_digest(all_annotations))
    marks = [(mark.location, mark.label, mark.box, mark.is_object) for mark in review.marks]
    if len(digests) == 1 and not marks:  # existing outputs have this digest
        return MiningLabels(class_annotations, digests[0])
    return MiningLabels(class_annotations, files.compute_digest(*digests, *marks))


def _find_class_names(
    label_sets: Sequence[Labels], label: str | None, model_label: str
) -> dict[int, str]:
    """Return the name of the class in each label set that has it, by index."""
    names = {
        index: labels.find_class(label or model_label) for index, labels in enumerate(label_sets)
    }
    indices = [index for index in names if names[index]] or list(names)
    return {index: label_sets[index].select_class(label, model_label) for index in indices}


def _merge(groups: Iterable[Mapping[str, Annotations]]) -> dict[str, Annotations]:
    """Return the annotations of each image that has any in one of `groups`."""
    parts = defaultdict(list)
    for group in groups:
        for name, annotations in group.items():
            if annotations:
                parts[name].append(annotations)
    return {name: Annotations.concatenate(image_parts) for name, image_parts in parts.items()}


def compute_annotations_digest(annotations: Mapping[str, Annotations]) -> str | None:
    rows = [
        (name, objects.boxes.tobytes(), objects.ignore.tobytes(), objects.region.tobytes())
        for name, objects in sorted(annotations.items())
    ]
    return files.compute_digest(*rows) if rows else None
