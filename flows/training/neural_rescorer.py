"""Training a neural second stage: the preset "neural"."""

import logging
import time
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.rescoring.neural import NeuralRescorer
from fastpyr.core.training.config import PRESETS
from fastpyr.core.training.network_config import NeuralConfig
from fastpyr.core.training.network_samples import CropGeometry, SampleGroup
from fastpyr.core.training.window_selection import is_upright
from fastpyr.errors import InputError
from fastpyr.flows.training.base import FirstStage, RescorerTrainer
from fastpyr.flows.training.neural_mining import fit_candidate_budget, mine_pool
from fastpyr.flows.training.session import TrainingSession
from fastpyr.storage.io.formats import translate_format_errors
from fastpyr.storage.io.urls import redact_url
lazy from fastpyr.core.training.network import NetworkTrainer
lazy from fastpyr.core.training.network_model import load_backbone

logger = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 20.0
_MIN_MINING_BUDGET = 90  # a tight cascade passes too few kinds of background to learn from
_MIN_OBJECT_COUNT = 10
_LOGIT_WEIGHT = 1.5  # in standard deviations of the first stage's scores


def _check_requirements(config: NeuralConfig) -> None:
    if missing := [name for name in ("torch", "timm") if find_spec(name) is None]:
        raise InputError(
            f"preset 'neural' needs {' and '.join(missing)}: pip install 'fastpyr[neural]'"
        )
    load_backbone(config)


async def _train_neural_rescorer(
    session: TrainingSession, first_stage: FirstStage, config: NeuralConfig
) -> tuple[BoostedDetector, dict[str, Any]] | None:
    aspect = first_stage.model.window.aspect
    geometry = CropGeometry(config.choose_crop_size(aspect), aspect)
    model = proposal_model = await fit_candidate_budget(first_stage, config.candidates)
    if config.candidates < _MIN_MINING_BUDGET:
        proposal_model = await fit_candidate_budget(first_stage, _MIN_MINING_BUDGET)
    examples = first_stage.training_data.examples
    samples, crops = await mine_pool(
        session, proposal_model, examples, geometry, config.network_pool
    )
    counts = np.bincount(samples.groups, minlength=len(SampleGroup))
    positive_count = int(counts[SampleGroup.OBJECT] + counts[SampleGroup.MATCH])
    if counts[SampleGroup.OBJECT] < _MIN_OBJECT_COUNT or positive_count == len(crops):
        return None

    trainer = NetworkTrainer(
        config, geometry, samples, crops, mirror=first_stage.config.mirror, seed=session.seed
    )
    _run_trainer(session, trainer)
    weight = _LOGIT_WEIGHT * (model.score_std or 1.0)
    rescorer = NeuralRescorer(trainer.export(), aspect, weight, is_upright(aspect))
    metrics = {
        "steps": trainer.step,
        "positives": positive_count,
        "negatives": len(crops) - positive_count,
        "loss": trainer.loss,
    }
    return replace(model, rescorer=rescorer), metrics


def _run_trainer(session: TrainingSession, trainer: NetworkTrainer) -> None:
    """Train to the last step, from the checkpoint if there is one. Each checkpoint is logged."""
    if snapshot := session.load_rescorer_state():
        with translate_format_errors(redact_url(session.checkpoint.url), "a checkpoint"):
            trainer.restore(snapshot.state["step"], snapshot.state["loss"], snapshot.arrays)
        logger.info("Resuming the network after step %d", trainer.step)
    session.log_message(f"Training the network on {trainer.device}")
    first_step, step_count = trainer.step, trainer.step_count
    start_time = checkpoint_time = time.monotonic()
    while trainer.step < step_count:
        trainer.train_chunk()
        now = time.monotonic()
        if now - checkpoint_time >= CHECKPOINT_INTERVAL_SECONDS or trainer.step == step_count:
            state = {"step": trainer.step, "loss": trainer.loss}
            session.save_rescorer_state(state, trainer.to_arrays())
            checkpoint_time = now
            seconds_per_step = (now - start_time) / (trainer.step - first_step)
            remaining_seconds = seconds_per_step * (step_count - trainer.step)
            message = "Network step %d of %d, loss %.3g, %.0f s left"
            logger.info(message, trainer.step, step_count, trainer.loss, remaining_seconds)


NEURAL_TRAINER = RescorerTrainer(
    NeuralConfig,
    _train_neural_rescorer,
    preset={**PRESETS["fast"], "curve_end": 30.0},
    check=_check_requirements,
)
