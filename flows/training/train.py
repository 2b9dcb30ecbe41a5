"""`fastpyr train`: learn a detector from labeled images."""

import os
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Literal, Unpack

from fastpyr.cluster.runner import ClusterOptions, connect, split_cluster_options
from fastpyr.core.channels.registry import ChannelsLike
from fastpyr.core.detectors.base import Detector
from fastpyr.errors import InputError
from fastpyr.flows.training.adaptation import adapt_model, check_adaptable
from fastpyr.flows.training.loading import load_collection
from fastpyr.flows.training.plan import DEFAULT_HELD_OUT, build_plan, reject_inactive_options
from fastpyr.flows.training.registry import DEFAULT_KIND, DEFAULT_PRESET
from fastpyr.flows.training.run import RunOptions, claim_model_file, pack_model, run_training
from fastpyr.storage.io.urls import Location
from fastpyr.storage.labels.labels import Labels
from fastpyr.storage.models.files import ModelLike, load_model
from fastpyr.storage.models.lambdas import Lambdas
from fastpyr.storage.results.label_sources import load_label_sources
from fastpyr.storage.sources.listing import Sources


def train(
    source: Sources,
    output: Location,
    *,
    labels: Location | Labels | Sequence[Location | Labels] = (),
    label: str | Sequence[str] | None = None,
    negatives: Sources = (),
    init: ModelLike | None = None,
    kind: str = DEFAULT_KIND,
    preset: str | None = None,
    seed: int = 0,
    held_out: float = DEFAULT_HELD_OUT,
    false_per_image: float | None = None,
    complete_labels: bool | None = None,
    overwrite: bool = False,
    every: int = 1,
    object_size: tuple[float, float] | None = None,
    window: tuple[int, int] | None = None,
    overhang: float | None = None,
    half_resolution: bool | None = None,
    channels: ChannelsLike | None = None,
    lambdas: Lambdas | None = None,
    exact: bool | None = None,
    cell: int | None = None,
    per_octave: int | None = None,
    approximated: int | None = None,
    decorrelate: bool | None = None,
    across_scale: Literal["pyramid", "detector"] | None = None,
    trees: int | None = None,
    depth: int | None = None,
    loss: Literal["discrete", "real", "gentle"] | None = None,
    feature_share: float | None = None,
    shrinkage: float | None = None,
    rounds: int | None = None,
    new_negatives: int | None = None,
    pool: int | None = None,
    per_image: int | None = None,
    misplaced: int | None = None,
    mirror: bool | None = None,
    mirror_trees: bool | None = None,
    jitter: int | None = None,
    curve_end: float | None = None,
    cascade_recall: float | None = None,
    early_rejection: float | None = None,
    nms_threshold: float | None = None,
    voting: bool | None = None,
    second_trees: int | None = None,
    aspects: int | None = None,
    parts: int | None = None,
    cost: float | None = None,
    root_rounds: int | None = None,
    final_rounds: int | None = None,
    batch: int | None = None,
    backbone: str | None = None,
    backbone_weights: str | PathLike[str] | None = None,
    backbone_blocks: int | None = None,
    crop_size: tuple[int, int] | None = None,
    candidates: int | None = None,
    network_pool: int | None = None,
    network_steps: int | None = None,
    network_batch: int | None = None,
    **cluster_options: Unpack[ClusterOptions],
) -> Detector:
    """Train a detector of one or more classes, save it as `output`, and return it.

    An interrupted training resumes from `output` + ".checkpoint". The options from `object_size`
    on override the preset; one that would have no effect raises `InputError`.

    Parameters
    ----------
    source : path, URL or a sequence of them
        The labeled images: directories, archives, videos, manifests or pyramid stores.
    output : path or URL
        The model file to write.
    labels : path or a sequence of paths
        The boxes, in any supported label format. An output of `detect` and a review also serve.
        Several are joined. Only with `init` may there be none.
    label : str or a sequence of str, optional
        The classes to train. By default, all classes of `labels`.
    negatives : path, URL or a sequence of them, optional
        Images without the object, pyramid stores or mined sets. By default, negatives come from
        the labeled images.
    init : str, path or Detector, optional
        A boosted model to adapt to these images, in place of training from scratch. Without
        `labels`, they are background. Of the options from `kind` on, only `seed`,
        `false_per_image`, `overwrite`, `every` and `trees` apply.
    kind : {"acf", "icf", "dpm"}, default "acf"
        The kind of detector.
    preset : str, default "accurate"
        The named set of defaults, such as "accurate", "fast", "neural" or "paper".
    seed : int, default 0
        The random seed. It gives the same model on any number of workers.
    held_out : float, default 0.1
        The fraction of the images that forms the validation set.
    false_per_image : float, optional
        The false positives per validation image at the model's threshold. By default, the
        threshold maximizes F1.
    complete_labels : bool, optional
        Whether every object has a label. Unless it is set, or the preset is "paper", likely
        unlabeled objects are kept out of the negatives, and listed in a file next to `output`.
    overwrite : bool, default False
        Replace an existing model once training has finished, and discard the checkpoint of a
        different training.
    every : int, default 1
        Use every Nth frame of a video.
    object_size : (float, float), optional
        The (height, width) of the smallest object, in pixels. By default, from the labels.
    window : (int, int), optional
        The (height, width) of the object with its context, in pixels.
    overhang : float, optional
        How far an object may leave the image, over the square root of its area; up to 0.5.
    half_resolution : bool, optional
        Compute the channels on the image at half its size.
    channels : str, ChannelType or a sequence of them, optional
        The channel types, such as "acf" or "luv+hog".
    lambdas : sequence of float, path or xarray.Dataset, optional
        The power-law exponent of each channel group, or the output of `scaling`.
    exact : bool, optional
        Compute every pyramid level, and approximate none.
    cell : int, optional
        The side of a cell, in pixels.
    per_octave : int, optional
        The number of pyramid levels per octave.
    approximated : int, optional
        The number of approximated levels between two computed ones.
    decorrelate : bool, optional
        Train LDCF, which suits `cell=2`. ACF only.
    across_scale : {"pyramid", "detector"}, optional
        What is rescaled between computed levels. ICF only.
    trees : int, optional
        The number of trees of the last round.
    depth : int, optional
        The depth of each tree.
    loss : {"discrete", "real", "gentle"}, optional
        The variant of AdaBoost.
    feature_share : float, optional
        The fraction of the features that each node searches.
    shrinkage : float, optional
        The factor on every leaf value.
    rounds : int, optional
        The number of rounds of mining and learning; for a part model, of those with parts.
    new_negatives : int, optional
        The number of negatives to mine per round; at most `pool`.
    pool : int, optional
        The maximum number of negatives that a round learns from.
    per_image : int, optional
        The maximum number of negatives from one image per round.
    misplaced : int, optional
        The number of labeled images per round to search for windows of the wrong scale.
    mirror : bool, optional
        Add a horizontally flipped copy of each positive.
    mirror_trees : bool, optional
        Average each window's score with that of its mirror image, by doubling the last round's
        trees. ACF on "acf-ycbcr" channels only, where it is the default of the preset "fast".
    jitter : int, optional
        The number of shifted, rescaled and recolored copies of each positive.
    curve_end : float, optional
        The false positives per image down to which the cascade must keep detections.
    cascade_recall : float, optional
        The fraction of the validation set's true positives that the cascade must keep.
    early_rejection : float, optional
        Above 0, put 128 trees that only discard background before the others, which makes the scan
        faster. Each may reject this fraction of the validation detections, true or false.
    nms_threshold : float, optional
        A box is suppressed if its intersection with a better one exceeds this fraction of the
        smaller area; by default 0.65. A neural second stage has its own for the final boxes.
    voting : bool, optional
        Move each box to the weighted mean of the boxes that it suppresses.
    second_trees : int, optional
        The number of trees of the second stage; 0 trains none.
    aspects : int, optional
        The number of root shapes, each with its mirror image. DPM only.
    parts : int, optional
        The number of parts per root. DPM only.
    cost : float, optional
        The SVM's regularization parameter C. DPM only.
    root_rounds : int, optional
        The number of rounds before parts are added. DPM only.
    final_rounds : int, optional
        The number of last rounds, which mine every image. DPM only.
    batch : int, optional
        The number of images that each earlier round mines. DPM only.
    backbone : str, optional
        The name of a pretrained timm MobileNet. Neural only.
    backbone_weights : path, optional
        A local file of the backbone's weights, in place of the Hugging Face hub. Neural only.
    backbone_blocks : int, optional
        The number of the backbone's blocks to keep. Neural only.
    crop_size : (int, int), optional
        The (height, width) of the network's input, in pixels. Neural only.
    candidates : int, optional
        The number of first-stage candidates per 640x480 pixels of validation image. Neural only.
    network_pool : int, optional
        The maximum number of crops that the network learns from. Neural only.
    network_steps : int, optional
        The number of optimizer steps: by default 5 per labeled object, from 1,000 to 3,500.
        Neural only.
    network_batch : int, optional
        The number of crops per step. Neural only.
    **cluster_options
        Where to run: one of `workers`, `scheduler`, `cluster` and `client`, as for `detect`.

    Returns
    -------
    Detector
        The trained model, with its configuration in `recipe` and its metrics in `log`.

    Examples
    --------
    >>> model = fastpyr.train("photos", "model.npz", labels="labels.json", preset="fast")
    >>> model.detect(fastpyr.read_image("photo.jpg"))
    """
    _, unknown_options = split_cluster_options(cluster_options)
    if unknown_options:
        raise InputError(f"train has no option {', '.join(unknown_options)}")
    options = {
        "object_size": object_size,
        "window": window,
        "overhang": overhang,
        "half_resolution": half_resolution,
        "channels": channels,
        "lambdas": lambdas,
        "exact": exact,
        "cell": cell,
        "per_octave": per_octave,
        "approximated": approximated,
        "decorrelate": decorrelate,
        "across_scale": across_scale,
        "trees": trees,
        "depth": depth,
        "loss": loss,
        "feature_share": feature_share,
        "shrinkage": shrinkage,
        "rounds": rounds,
        "new_negatives": new_negatives,
        "pool": pool,
        "per_image": per_image,
        "misplaced": misplaced,
        "mirror": mirror,
        "mirror_trees": mirror_trees,
        "jitter": jitter,
        "curve_end": curve_end,
        "cascade_recall": cascade_recall,
        "early_rejection": early_rejection,
        "nms_threshold": nms_threshold,
        "voting": voting,
        "second_trees": second_trees,
        "aspects": aspects,
        "parts": parts,
        "cost": cost,
        "root_rounds": root_rounds,
        "final_rounds": final_rounds,
        "batch": batch,
        "backbone": backbone,
        "backbone_weights": backbone_weights,
        "backbone_blocks": backbone_blocks,
        "crop_size": crop_size,
        "candidates": candidates,
        "network_pool": network_pool,
        "network_steps": network_steps,
        "network_batch": network_batch,
    }
    overrides = {name: value for name, value in options.items() if value is not None}
    requested_classes = [label] if isinstance(label, str) else list(label or ())
    label_inputs = [labels] if isinstance(labels, str | os.PathLike | Labels) else list(labels)
    initial_model = None
    if init is not None:
        is_set = dict.fromkeys(overrides.keys() - {"trees"}, True) | {
            "kind": kind != DEFAULT_KIND,
            "preset": preset is not None,
            "held_out": held_out != DEFAULT_HELD_OUT,
            "complete_labels": complete_labels is not None,
        }
        if names := sorted(name for name in is_set if is_set[name]):
            raise InputError(f"{names[0]} would have no effect, because init is set")
        initial_model = load_model(init)
        check_adaptable(initial_model)
    plan = build_plan(kind, preset or DEFAULT_PRESET, overrides)
    plan = replace(plan, seed=seed, held_out=held_out, false_per_image=false_per_image)
    if complete_labels is not None:
        plan = replace(plan, complete_labels=complete_labels)
    reject_inactive_options(overrides, plan.find_inactive_options())

    with claim_model_file(output, overwrite=overwrite, inputs=label_inputs) as model_file:
        label_sources = load_label_sources(label_inputs)
        if not label_sources.label_sets and initial_model is None:
            raise InputError("labels are required without init; a review only adds to other labels")
        with connect(**cluster_options) as runner:
            collection = load_collection(
                runner,
                source,
                label_sources,
                negatives=negatives,
                every=every,
                lists_mined_images=initial_model is not None,
            )
            if initial_model is not None:
                model = adapt_model(
                    runner, initial_model, collection, requested_classes, plan, tree_count=trees
                )
                model_file.write(pack_model(model))
                return model
            class_data = collection.build_class_data(collection.select_classes(requested_classes))
            run_options = RunOptions(
                overwrite, skips_rare_classes=not requested_classes, lists_unlabeled=True
            )
            return run_training(runner, plan, class_data, model_file, run_options)
