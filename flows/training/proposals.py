"""Cross-fitted proposal models, whose candidates on unseen images train a second stage."""

from dataclasses import replace
from math import ceil

from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.flows.training.base import FirstStage
from fastpyr.flows.training.data import Example, TrainingData
from fastpyr.flows.training.passes import gather
from fastpyr.flows.training.rounds import run_rounds
from fastpyr.flows.training.session import TrainingSession

# These limits apply to each fold, and bound the memory for any size of collection.
_MAX_IMAGES = 1000  # with objects, and again without
_MAX_OBJECTS = 1500


async def train_proposal_models(
    session: TrainingSession, first_stage: FirstStage
) -> list[tuple[BoostedDetector, list[Example]]]:
    """Return the models of `train_fold_models`, each with a subsample of its unseen examples."""
    fold_models = await train_fold_models(session, first_stage)
    return [(model, _subsample_examples(unseen_fold)) for model, unseen_fold in fold_models]


async def train_fold_models(
    session: TrainingSession, first_stage: FirstStage
) -> list[tuple[BoostedDetector, TrainingData]]:
    """Return, for each of two folds, a model trained on it and the other fold.

    A small model trains quickly, and makes more varied errors than the real first stage. Return
    no model if a fold has no objects.
    """
    folds = first_stage.training_data.split(0.5, session.seed)
    if not all(fold.positive_examples for fold in folds):
        return []
    config = replace(
        first_stage.config,
        trees=min(first_stage.config.trees, 128),
        rounds=2,
        jitter=1 if first_stage.config.overhang else 0,
        new_negatives=4000,
        pool=8000,
    )
    # Mining for these models must suppress alike whether or not the final model's boxes vote.
    initial_model = replace(first_stage.model, voting=True)

    async def train_on_fold(fold: TrainingData) -> BoostedDetector:
        data = replace(fold, examples=_subsample_examples(fold))
        rounds = run_rounds(session, data, initial_model, config)
        return [result.model async for result in rounds][-1]

    models = await gather(map(train_on_fold, folds))
    return list(zip(models, folds[::-1], strict=True))


def _subsample_examples(data: TrainingData) -> list[Example]:
    positive_examples = data.positive_examples
    empty_examples = [example for example in data.background_examples if not example.has_objects]
    stride = ceil(max(len(positive_examples) / _MAX_IMAGES, len(data.boxes) / _MAX_OBJECTS))
    empty_stride = max(ceil(len(empty_examples) / _MAX_IMAGES), 1)
    return positive_examples[::stride] + empty_examples[::empty_stride]
