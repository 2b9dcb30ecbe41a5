"""Running a planned training: ownership of the model file, the checkpoint and the result."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fastpyr.cluster.runner import Runner
from fastpyr.core.detectors.base import Detector
from fastpyr.core.detectors.multi_class import combine_detectors
from fastpyr.core.pyramid.spec import PyramidSpec
from fastpyr.errors import InputError
from fastpyr.flows.training.checkpointing import ClassCheckpoints
from fastpyr.flows.training.classes import SKIPPED_CLASS_MESSAGE, prepare_classes, train_classes
from fastpyr.flows.training.data import TooFewObjectsError, TrainingData, share_split
from fastpyr.flows.training.passes import run_passes
from fastpyr.flows.training.plan import TrainingPlan
from fastpyr.flows.training.session import TrainingSession
from fastpyr.flows.training.unlabeled import write_unlabeled_objects
from fastpyr.storage.io.npz import pack_arrays
from fastpyr.storage.io.outputs import OutputFile, claim_output_file
from fastpyr.storage.io.urls import Location, redact_url
from fastpyr.storage.models import files as model_files
from fastpyr.storage.models.checkpoints import Checkpoint, compute_file_digest, is_being_replaced

logger = logging.getLogger(__name__)


class RunOptions(NamedTuple):
    overwrite: bool = False  # whether to discard the checkpoint of a different training
    skips_rare_classes: bool = False  # whether a class with too few objects is left out
    lists_unlabeled: bool = False  # whether to write the likely unlabeled objects to a file


@contextmanager
def claim_model_file(
    output: Location, *, overwrite: bool = False, inputs: Iterable[object] = ()
) -> Iterator[OutputFile]:
    """Lock the model's path. An existing file must be a model that the user chose to replace."""
    with claim_output_file(
        output, overwrite=overwrite, is_replaceable=is_being_replaced, inputs=inputs
    ) as model_file:
        if model_file.version is not None and not model_files.is_model_file(model_file.url):
            raise InputError(
                f"{redact_url(model_file.url)} is not a model file, or is damaged; "
                "move or delete it, or choose another output"
            )
        yield model_file


def pack_model(model: Detector) -> bytes:
    return pack_arrays(*model_files.encode_model(model))


def run_training(
    runner: Runner,
    plan: TrainingPlan,
    class_data: Sequence[TrainingData],
    model_file: OutputFile,
    options: RunOptions,
) -> Detector:
    """Train or resume a detector for each of `class_data`, and write them as one model."""
    class_data = _select_usable_classes(class_data, options.skips_rare_classes)
    class_data = share_split(class_data, plan.held_out, plan.seed)
    locate_checkpoint = partial(_locate_checkpoint, class_data, model_file, options.overwrite)
    if plan.has_preset_channels and (
        any(data.has_acf_inputs for data in class_data)
        or locate_checkpoint(plan.with_acf_channels()).is_resumable()
    ):
        plan = plan.with_acf_channels()
    recipe = json.loads(json.dumps(plan.to_dict()))
    checkpoint = ClassCheckpoints(locate_checkpoint(plan), [data.label for data in class_data])
    resolved_specs: dict[PyramidSpec, PyramidSpec] = {}
    sessions = [
        TrainingSession(
            runner=runner,
            data=data,
            seed=plan.seed,
            validation_fraction=plan.held_out,
            false_per_image=plan.false_per_image,
            checkpoint=checkpoint,
            resolved_specs=resolved_specs,
            message_prefix=f"{data.label}: " if len(class_data) > 1 else "",
        )
        for data in class_data
    ]
    unlabeled_objects = run_passes(runner, prepare_classes(sessions, plan))
    detectors = run_passes(runner, train_classes(sessions, plan, options.skips_rare_classes))
    model = combine_detectors([replace(detector, recipe=recipe) for detector in detectors])
    model = replace(model, recipe=recipe)
    model_file.write(pack_model(model))
    checkpoint.delete()
    if options.lists_unlabeled:
        write_unlabeled_objects(model_file.url, unlabeled_objects)
    return model


def _select_usable_classes(
    class_data: Sequence[TrainingData], skips_rare_classes: bool
) -> list[TrainingData]:
    """Check every class's boxes before the first class is trained."""
    usable_data: list[TrainingData] = []
    for data in class_data:
        try:
            usable_data.append(data.ignore_boxes_outside_images())
        except TooFewObjectsError as error:
            if not skips_rare_classes or (data is class_data[-1] and not usable_data):
                raise
            logger.warning(SKIPPED_CLASS_MESSAGE, data.label, error)
    return usable_data


def _locate_checkpoint(
    class_data: Sequence[TrainingData], model_file: OutputFile, overwrite: bool, plan: TrainingPlan
) -> Checkpoint:
    identity = plan.to_dict()
    if len(class_data) == 1:
        identity |= class_data[0].compute_digests()
    else:
        identity["classes"] = {data.label: data.compute_digests() for data in class_data}
    # The threshold is fitted again after the last round.
    ignored_keys = {"false_per_image", *plan.find_inactive_options()} - {"new_negatives"}
    return Checkpoint(
        model_file.url,
        identity=identity,
        ignored_keys=ignored_keys,
        overwrite=overwrite,
        replaced_digest=None if model_file.version is None else compute_file_digest(model_file.url),
    )
