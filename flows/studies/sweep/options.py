"""The types of the options that a sweep holds fixed."""

from os import PathLike
from typing import Literal, TypedDict

from fastpyr.cluster.runner import ClusterOptions
from fastpyr.core.channels.registry import ChannelsLike
from fastpyr.storage.models.lambdas import Lambdas

# `lambda` is a Python keyword, so it needs the functional syntax.
_LambdaOption = TypedDict("_LambdaOption", {"lambda": float | None}, total=False)


class SweepOptions(ClusterOptions, _LambdaOption, total=False):
    """The cluster options, and the options of `fastpyr.train` that configure a model."""

    kind: str | None
    preset: str | None
    held_out: float | None
    object_size: tuple[float, float] | None
    window: tuple[int, int] | None
    overhang: float | None
    half_resolution: bool | None
    channels: ChannelsLike | None
    lambdas: Lambdas | None
    exact: bool | None
    cell: int | None
    per_octave: int | None
    approximated: int | None
    decorrelate: bool | None
    across_scale: Literal["pyramid", "detector"] | None
    trees: int | None
    depth: int | None
    loss: Literal["discrete", "real", "gentle"] | None
    feature_share: float | None
    shrinkage: float | None
    rounds: int | None
    new_negatives: int | None
    pool: int | None
    per_image: int | None
    misplaced: int | None
    mirror: bool | None
    mirror_trees: bool | None
    jitter: int | None
    curve_end: float | None
    cascade_recall: float | None
    early_rejection: float | None
    nms_threshold: float | None
    voting: bool | None
    second_trees: int | None
    aspects: int | None
    parts: int | None
    cost: float | None
    root_rounds: int | None
    final_rounds: int | None
    batch: int | None
    backbone: str | None
    backbone_weights: str | PathLike[str] | None
    backbone_blocks: int | None
    crop_size: tuple[int, int] | None
    candidates: int | None
    network_pool: int | None
    network_steps: int | None
    network_batch: int | None
