"""Training a part model: roots, then parts, in rounds of relabeling, mining and optimization."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import Any

import numpy as np

from fastpyr.core.boxes.geometry import compute_areas
from fastpyr.core.common.arrays import Array, Float64Array, UInt8Array
from fastpyr.core.detectors.dpm.components import CHANNEL_COUNT, Component
from fastpyr.core.detectors.dpm.detector import NEGATIVE_MARGIN, DpmDetector
from fastpyr.core.training import dpm_initialization, dpm_latent
from fastpyr.core.training.dpm_config import PRESETS, DpmConfig
from fastpyr.core.training.dpm_svm import (
    COMPONENT_COLUMN,
    HEADER_COLUMN_COUNT,
    add_mirrored_components,
    solve_svm,
)
from fastpyr.core.training.hard_negatives import NO_NEGATIVES, Negatives
from fastpyr.errors import InputError
from fastpyr.flows.engine.recorded_images import resolve_recorded_images
from fastpyr.flows.training.base import DetectorTrainer, FirstStage
from fastpyr.flows.training.data import NO_ANNOTATIONS, Example, TrainingData, group_rows
from fastpyr.flows.training.mining import mine_hard_negatives
from fastpyr.flows.training.passes import map_pyramids
from fastpyr.flows.training.session import TrainingSession
from fastpyr.flows.training.validation import validate_model
from fastpyr.storage.pyramid_store.source import check_required_levels

logger = logging.getLogger(__name__)

# Takes a model, a pyramid and an image's arguments; returns a row of features for each window.
type FeatureSearch = Callable[..., UInt8Array]

_MIN_BOXES_PER_ASPECT = 20
_MINING_PASSES = 3  # per round, each on other images
_MIN_POOL_SCORE = NEGATIVE_MARGIN - 0.15
_MAX_NEGATIVE_IOU = 0.3
_ROOT_KEY_LENGTH = 5  # image, level, y, x and component


async def _train_dpm(
    session: TrainingSession, config: DpmConfig
) -> FirstStage[DpmDetector, DpmConfig]:
    model, data = _create_untrained_model(session, config)
    for url in data.store_urls:
        check_required_levels(url, [(model.spec, model.level_range)])
    training_data, validation_data = data.split(session.validation_fraction, session.seed)
    learner = _LatentSvmLearner(session, config, training_data)
    pool = NO_NEGATIVES
    if restored := session.restore_round(model, _pop_pool):
        model, restored_pool = restored
        pool = restored_pool or NO_NEGATIVES
    else:
        model = await learner.initialize_roots(model)

    batch_round_count = config.root_rounds + (config.rounds if config.parts else 0)
    round_count = batch_round_count + config.final_rounds
    for round_index in range(len(session.log), round_count):
        if round_index < batch_round_count:
            examples = learner.select_batch(round_index)
        else:
            examples = training_data.background_examples
        if round_index == config.root_rounds and config.parts:
            model = learner.add_parts(model)
            pool = NO_NEGATIVES
        model, pool, metrics = await learner.run_round(model, pool, examples)
        if round_index + 1 in (config.root_rounds, round_count):
            validation = await validate_model(model, validation_data)
            model = replace(model, threshold=validation.choose_threshold(session.false_per_image))
            quality = validation.compute_metrics(model.threshold)
            metrics["held_out_ap"] = quality.average_precision
            metrics["held_out_recall"] = quality.recall
        session.log_round({"parts": model.part_count, **metrics})
        await session.save_round(model, _get_pool_arrays(pool))
    return FirstStage(model, config, training_data, validation_data)


@dataclass(frozen=True)
class _LatentSvmLearner:
    session: TrainingSession
    config: DpmConfig
    data: TrainingData

    def select_batch(self, round_index: int) -> list[Example]:
        """Return the next background images of one shuffled, cyclic order."""
        examples = self.data.background_examples
        order = np.random.default_rng(self.session.seed).permutation(len(examples))
        indices = np.roll(order, -round_index * self.config.batch)[: self.config.batch]
        return [examples[index] for index in np.sort(indices)]

    async def initialize_roots(self, model: DpmDetector) -> DpmDetector:
        """Train each root on its aspect group, flipped to one orientation, and random windows."""
        seed = self.session.seed
        boxes = [example.annotations.target_boxes for example in self.data.positive_examples]
        groups = dpm_initialization.group_by_aspect(self.data.boxes, len(model.components) // 2)
        components = np.split(2 * groups, np.cumsum(list(map(len, boxes)))[:-1])
        positives = await self._collect_positives(
            dpm_latent.extract_closest_windows, model, boxes, components
        )
        rng = np.random.default_rng(seed)
        for component_index in np.unique(positives[:, COMPONENT_COLUMN]):
            root = model.components[component_index].root
            rows = positives[:, COMPONENT_COLUMN] == component_index
            cells = positives[rows, HEADER_COLUMN_COUNT:][:, : root.size].reshape(-1, *root.shape)
            positives[rows, COMPONENT_COLUMN] += dpm_initialization.cluster_orientations(cells, rng)

        examples = self.select_batch(-1)
        annotations = [example.annotations for example in examples]
        seeds = [(seed, index) for index in range(len(examples))]
        negatives = await self._collect_features(
            dpm_latent.sample_negatives, model, examples, annotations, seeds
        )
        if not len(negatives):
            raise InputError(
                "every window of these images overlaps an object; pass images without objects as "
                "--negatives"
            )
        window_ids = np.arange(len(negatives))
        solution = solve_svm(
            model.components[::2], positives, negatives, window_ids, self.config.cost
        )
        return replace(model, components=add_mirrored_components(solution.components))

    def add_parts(self, model: DpmDetector) -> DpmDetector:
        rng = np.random.default_rng(self.session.seed)
        components = [
            dpm_initialization.initialize_parts(component, self.config.parts, rng)
            for component in model.components[::2]
        ]
        return replace(model, components=add_mirrored_components(components))

    async def run_round(
        self, model: DpmDetector, pool: Negatives, examples: Sequence[Example]
    ) -> tuple[DpmDetector, Negatives, dict[str, Any]]:
        """Return the updated model, the negatives near its margin, and the metrics to log."""
        boxes = [example.annotations.target_boxes for example in self.data.positive_examples]
        positives = await self._collect_positives(dpm_latent.relabel_positives, model, boxes)
        mined_set_features = await self._extract_mined_set_features(model)
        mined_count = 0
        objective = 0.0
        for pass_index in range(_MINING_PASSES):
            pass_examples = examples[pass_index::_MINING_PASSES] or examples
            negatives = await self._mine_negatives(
                model, pass_examples, self.config.pool - len(pool)
            )
            mined_count += len(negatives)
            pool = Negatives.concatenate([pool, negatives])
            if len(pool):
                model, pool, objective = self._optimize_model(
                    model, positives, pool, mined_set_features
                )
        metrics = {
            "positives": len(positives),
            "new_negatives": mined_count,
            "negatives": len(pool),
            "objective": objective,
        }
        if self.data.mined_inputs:
            metrics["mined_set_negatives"] = len(mined_set_features)
        return model, pool, metrics

    @cached_property
    def _mined_set_boxes(self) -> tuple[list[Example], list[Float64Array]]:
        """The images of the hardest windows of each mined set, and the boxes on each image."""
        examples = []
        boxes = []
        for location, mined_set, _ in self.data.mined_inputs:
            negatives = mined_set.negatives[: self.config.pool // 2]
            rows_by_name = group_rows(negatives.images)
            refs = resolve_recorded_images(location, rows_by_name.keys())
            for name, rows in rows_by_name.items():
                if name in refs:
                    examples.append(Example(refs[name], refs[name], NO_ANNOTATIONS, True))
                    boxes.append(negatives.boxes[rows])
        return examples, boxes

    async def _extract_mined_set_features(self, model: DpmDetector) -> UInt8Array:
        """Return the best window on each mined box. Stored features fit only the mining model."""
        return await self._collect_features(
            dpm_latent.relabel_positives, model, *self._mined_set_boxes
        )

    async def _mine_negatives(
        self, model: DpmDetector, examples: Sequence[Example], max_count: int
    ) -> Negatives:
        per_image = self.config.per_image
        refs = [example.ref for example in examples]
        annotations = [example.annotations for example in examples]
        miner = dpm_latent.NegativeMiner.from_model(model, per_image)
        negatives = await mine_hard_negatives(
            miner, refs, max_count, annotations, per_image, _MAX_NEGATIVE_IOU
        )
        names = np.array([ref.name for ref in refs], str)
        return replace(negatives, images=names[negatives.images])

    def _optimize_model(
        self,
        model: DpmDetector,
        positives: UInt8Array,
        pool: Negatives,
        mined_set_features: UInt8Array,
    ) -> tuple[DpmDetector, Negatives, float]:
        """Solve the SVM. Return the model, the pool without easy negatives, and the objective."""
        image_ids = np.unique(pool.images, return_inverse=True)[1]
        keys = np.column_stack([image_ids, pool.windows])
        keys, unique_rows = np.unique(keys, axis=0, return_index=True)
        pool = pool[unique_rows]
        window_ids = np.unique(keys[:, :_ROOT_KEY_LENGTH], axis=0, return_inverse=True)[1]
        features = pool.features
        if len(mined_set_features):
            features = np.concatenate([features, mined_set_features])
            new_ids = window_ids.max() + 1 + np.arange(len(mined_set_features))
            window_ids = np.concatenate([window_ids, new_ids])
        solution = solve_svm(
            model.components[::2], positives, features, window_ids, self.config.cost
        )
        pool_scores = solution.negative_scores[: len(pool)]
        model = replace(
            model,
            components=add_mirrored_components(solution.components),
            cascade_threshold=min(
                float(np.quantile(solution.positive_scores, 0.05)), NEGATIVE_MARGIN
            ),
        )
        hard_count = np.count_nonzero(pool_scores > _MIN_POOL_SCORE)
        kept_count = min(max(hard_count, len(positives)), self.config.pool // 2)
        kept_rows = np.argsort(-pool_scores, kind="stable")[:kept_count]
        return model, pool[kept_rows], solution.objective

    async def _collect_positives(
        self, search: FeatureSearch, model: DpmDetector, *arguments: Sequence[object]
    ) -> UInt8Array:
        positives = await self._collect_features(
            search, model, self.data.positive_examples, *arguments
        )
        if not len(positives):
            raise InputError(
                f"no window fits any {model.label!r} box: their shapes vary too much, or their "
                "images are too small"
            )
        return positives

    async def _collect_features(
        self,
        search: FeatureSearch,
        model: DpmDetector,
        examples: Sequence[Example],
        *arguments: Sequence[object],
    ) -> UInt8Array:
        model = replace(model, threshold=-inf, cascade_threshold=-inf)
        refs = [example.ref for example in examples]
        results = await map_pyramids(search, model, refs, *arguments)
        return np.concatenate(list(results.values()) or [NO_NEGATIVES.features])


def _create_untrained_model(
    session: TrainingSession, config: DpmConfig
) -> tuple[DpmDetector, TrainingData]:
    """Return zero roots of the objects' shapes, and the data less the boxes too small for them."""
    data = session.data
    # Models with the default lambdas can share a pyramid, so none are estimated.
    # Only the boxes of a mined set are used, so its pyramid does not matter.
    spec = session.resolve_spec(
        replace(data, mined_inputs=()),
        config.spec,
        None if config.lambdas else lambda: config.spec.lambdas,
    )
    # If most objects are smaller than a root, the model scans one octave finer.
    zoom = 2 if np.median(compute_areas(data.boxes)) < dpm_initialization.MIN_ROOT_AREA else 1
    min_area = dpm_latent.MIN_POSITIVE_IOU * dpm_initialization.MIN_ROOT_AREA / zoom**2
    usable_data = data.ignore_boxes(
        lambda boxes, _: {f"under {min_area:g} square px": compute_areas(boxes) < min_area}
    )
    boxes = usable_data.boxes * zoom
    # Ignored boxes count here: objects just below the limit call for a small root.
    root_area = float(np.quantile(compute_areas(data.boxes * zoom), 0.2))
    aspect_count = min(config.aspects, max(len(boxes) // _MIN_BOXES_PER_ASPECT, 1))
    if aspect_count < config.aspects:
        message = "%d boxes are too few for %d aspects; training %d"
        logger.warning(message, len(boxes), config.aspects, aspect_count)
    groups = dpm_initialization.group_by_aspect(boxes, aspect_count)
    shapes = [
        dpm_initialization.choose_root_shape(boxes[groups == group], root_area, spec.schedule.cell)
        for group in range(aspect_count)
    ]
    roots = [Component.from_root(np.zeros((CHANNEL_COUNT, *shape), np.float32)) for shape in shapes]
    model = DpmDetector(
        label=data.label,
        spec=spec,
        components=add_mirrored_components(roots),
        first_root_level=-spec.schedule.per_octave if zoom > 1 else 0,
    )
    return model, usable_data


def _get_pool_arrays(pool: Negatives) -> dict[str, Array]:
    return {
        "images": pool.images,
        "scores": pool.scores,
        "boxes": pool.boxes,
        "windows": pool.windows,
        "features": pool.features,
    }


def _pop_pool(arrays: dict[str, Array]) -> Negatives:
    return Negatives(
        images=arrays.pop("images"),
        scores=arrays.pop("scores"),
        boxes=arrays.pop("boxes"),
        windows=arrays.pop("windows"),
        features=arrays.pop("features"),
    )


DPM_TRAINER = DetectorTrainer(DpmConfig, PRESETS, _train_dpm)
