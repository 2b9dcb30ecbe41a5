"""Training the first stage of ACF, LDCF and ICF: the window, the rounds and the cascade."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fastpyr.core.detectors.boosted.acf import AcfDetector
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.detectors.boosted.icf import IcfDetector
from fastpyr.core.detectors.boosted.ldcf import LdcfDetector
from fastpyr.core.detectors.boosted.window import Window
from fastpyr.core.detectors.registry import get_detector_class
from fastpyr.core.training.config import PRESETS, AcfConfig, IcfConfig, TrainingConfig
from fastpyr.core.training.window_selection import choose_window, find_unmatchable_boxes
from fastpyr.core.trees import rejection
from fastpyr.flows.training import sampling
from fastpyr.flows.training.base import DetectorTrainer, FirstStage
from fastpyr.flows.training.data import TrainingData
from fastpyr.flows.training.rounds import run_rounds
from fastpyr.flows.training.session import TrainingSession
from fastpyr.flows.training.validation import validate_model
from fastpyr.storage.pyramid_store.source import check_required_levels


async def _train_boosted(
    session: TrainingSession, config: TrainingConfig, create_model: Callable[..., BoostedDetector]
) -> FirstStage:
    stage = initialize_stage(session, config, create_model)
    model = stage.model
    pool = None
    if restored := session.restore_round(model, lambda arrays: arrays.pop("pool")):
        model, pool = restored
    model = replace(model, voting=config.voting)

    rounds = run_rounds(
        session, stage.training_data, model, config, first_index=len(session.log), pool=pool
    )
    async for model, pool, metrics in rounds:
        if len(session.log) + 1 == config.rounds:
            pool = pool[:0]  # no later round needs it
            if config.nms_threshold is not None:
                model = replace(model, nms_threshold=config.nms_threshold)
            model = await _tighten_cascade(session, model, stage.validation_data, config)
            if config.voting:
                score_std = await sampling.measure_candidate_score_std(stage.validation_data, model)
                model = replace(model, score_std=score_std)
        validation = await validate_model(model, stage.validation_data)
        model = replace(model, threshold=validation.choose_threshold(session.false_per_image))
        recall = validation.compute_metrics(model.threshold).recall
        session.log_round(metrics | {"held_out_recall": recall})
        if metrics["new_negatives"] < config.new_negatives:
            session.log_message(
                f"The images gave only {metrics['new_negatives']} of the {config.new_negatives} "
                "new negatives requested"
            )
        await session.save_round(model, {"pool": pool})
    return replace(stage, model=model)


def initialize_stage(
    session: TrainingSession,
    config: TrainingConfig,
    create_model: Callable[..., BoostedDetector],
    *,
    log_ignored: bool = True,
) -> FirstStage:
    """Choose the window and the pyramid, and split the data. The model has no trees yet."""
    window = _choose_window(session.data, config)
    data = session.data.ignore_boxes(
        partial(find_unmatchable_boxes, window=window), log=log_ignored
    )
    training_data, validation_data = data.split(session.validation_fraction, session.seed)
    min_height = None
    if config.half_resolution:
        min_height, width = window.object_size
        window = replace(window, object_size=(min_height / 2, width / 2))
    estimate_lambdas = partial(
        sampling.estimate_lambdas, session.runner, training_data, window, config.spec
    )
    spec = session.resolve_spec(data, config.spec, None if config.lambdas else estimate_lambdas)
    model = create_model(data.label, spec, window, session.seed).configured(min_height=min_height)
    for url in data.store_urls:
        check_required_levels(url, [(spec, model.level_range)])
    return FirstStage(model, config, training_data, validation_data)


def _choose_window(data: TrainingData, config: TrainingConfig) -> Window:
    """Return the window of `config`, else that of a mined set, else one that suits the labels."""
    window = choose_window(data.boxes, config)
    mined_shapes = [
        mined_set.shape[1:]
        for mined_set in data.mined_sets
        if len(mined_set.negatives) and get_detector_class(mined_set.kind).features_are_window_cells
    ]
    if config.window is not None or not mined_shapes or mined_shapes[0] == window.shape:
        return window
    row_count, column_count = mined_shapes[0]
    window_size = (row_count * config.cell, column_count * config.cell)
    return choose_window(data.boxes, replace(config, window=window_size))


async def _tighten_cascade(
    session: TrainingSession, model: BoostedDetector, data: TrainingData, config: TrainingConfig
) -> BoostedDetector:
    """Return the fastest cascade that meets `curve_end` and `cascade_recall` on `data`."""
    validation = await validate_model(model, data)
    min_score = min(
        validation.choose_threshold(config.curve_end),
        validation.find_recall_threshold(config.cascade_recall),
    )
    windows = await sampling.collect_detected_windows(data, replace(model, threshold=min_score))
    if len(windows) < rejection.MIN_TIGHTENING_WINDOWS:
        session.log_message(
            f"The scan is not tuned for speed: that needs {rejection.MIN_TIGHTENING_WINDOWS} "
            f"validation detections down to curve_end={config.curve_end:g}; got {len(windows)}"
        )
        return model
    inputs = model.compute_tree_inputs(windows)
    trees = rejection.tighten_thresholds(model.trees, inputs, config.early_rejection)
    return replace(model, trees=trees)


async def _train_acf(session: TrainingSession, config: AcfConfig) -> FirstStage:
    detector_class = LdcfDetector if config.decorrelate else AcfDetector
    return await _train_boosted(session, config, detector_class.create_untrained)


async def _train_icf(session: TrainingSession, config: IcfConfig) -> FirstStage:
    create_model = partial(IcfDetector.create_untrained, across_scale=config.across_scale)
    return await _train_boosted(session, config, create_model)


ACF_TRAINER = DetectorTrainer(AcfConfig, PRESETS, _train_acf, supports_rescorer=True)
ICF_TRAINER = DetectorTrainer(IcfConfig, PRESETS, _train_icf, supports_rescorer=True)
