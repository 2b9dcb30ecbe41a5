"""Every option of `train` takes effect or is rejected; the registries define the choices."""

import inspect
from dataclasses import dataclass, fields, replace
from typing import ClassVar

import numpy as np
import pytest

import fastpyr
from fastpyr.cli.main import program
from fastpyr.cluster.runner import ClusterOptions
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.rescoring.base import Rescorer
from fastpyr.errors import InputError
from fastpyr.flows.studies.sweep.options import SweepOptions
from fastpyr.flows.training.base import RescorerTrainer
from fastpyr.flows.training.registry import DETECTOR_TRAINERS, RESCORER_TRAINERS
from fastpyr.storage.models.files import compute_model_fingerprint
from tests.helpers.core_references import generate_texture

CONFIG_TYPES = {
    get_trainer().config_type
    for get_trainer in [*DETECTOR_TRAINERS.values(), *RESCORER_TRAINERS.values()]
}
OPTION_NAMES = {field.name for config_type in CONFIG_TYPES for field in fields(config_type)}


def test_signatures_and_docstring_name_every_option():
    parameters = inspect.signature(fastpyr.train).parameters
    assert parameters.keys() >= OPTION_NAMES
    assert all(f"\n{name} : " in inspect.getdoc(fastpyr.train) for name in OPTION_NAMES)
    sweep_names = SweepOptions.__optional_keys__ - ClusterOptions.__optional_keys__
    assert sweep_names == OPTION_NAMES | {"kind", "preset", "held_out", "lambda"}


def test_command_line_choices_come_from_the_registries():
    types = {option.name: option.type for option in program.get_command(None, "train").params}
    assert list(types["kind"].choices) == list(DETECTOR_TRAINERS)
    assert list(types["preset"].choices) == list(RESCORER_TRAINERS)


@pytest.mark.parametrize(
    "options",
    [
        {"object_size": (20, 20)},
        {"window": (36, 36)},
        {"overhang": 0.2},
        {"half_resolution": True},
        {"channels": "luv"},
        {"lambdas": (0, 0.3, 0.3)},
        {"exact": True},
        {"cell": 2},
        {"per_octave": 4},
        {"approximated": 1},
        {"decorrelate": True},
        {"trees": 8},
        {"rounds": 1},
        {"depth": 1},
        {"loss": "gentle"},
        {"feature_share": 0.5},
        {"shrinkage": 0.5},
        {"mirror": False},
        {"jitter": 1},
        {"new_negatives": 50},
        {"pool": 300},
        {"per_image": 3},
        {"misplaced": 0},
        {"early_rejection": 0.1},
        {"nms_threshold": 0.5},
        {"voting": True},
        {"second_trees": 4},
        {"seed": 1},
        {"held_out": 0.4},
    ],
    ids=str,
)
def test_option_changes_the_model(train_rings, options):
    assert compute_model_fingerprint(train_rings(**options)) != compute_model_fingerprint(
        train_rings(overwrite=True)
    )


def test_mirror_trees_gives_a_mirror_image_the_same_score(train_rings):
    model = train_rings(preset="fast")
    _, row_count, column_count = model.feature_shape
    rgb = generate_texture(4 * row_count, 4 * column_count)  # one window
    scores = []
    for image in rgb, rgb[:, ::-1]:
        pyramid = Pyramid.from_image(image, model.spec, model.level_range)
        cells = pyramid.values(pyramid.levels[0].index)
        scores.append(model.trees.compute_staged_scores(cells.reshape(1, -1))[0])
    tree_count = len(model.trees) // 2
    increments, mirrored_increments = np.diff(scores, prepend=0)
    is_equal = np.isclose(increments, np.roll(mirrored_increments, tree_count))
    assert is_equal.mean() > 0.9  # a cell may round differently in the mirror image
    assert not np.allclose(increments, mirrored_increments)


@pytest.mark.parametrize("options", [{}, {"decorrelate": True}, {"kind": "icf"}], ids=str)
def test_early_trees_precede_the_same_last_round(train_rings, options):
    expected = train_rings(preset="fast", **options).trees
    trees = train_rings(preset="fast", early_rejection=0.1, overwrite=True, **options).trees
    assert len(trees) > len(expected)
    assert np.array_equal(trees.features[-len(expected) :], expected.features)


def test_no_voting_applies_to_a_model_with_a_rescorer(train_rings, rings, model_path):
    images = [fastpyr.read_image(path) for path in sorted(rings[0].iterdir())]
    boxes = {}
    for voting in False, True:
        train_rings(preset="accurate", second_trees=4, voting=voting, overwrite=True)
        model = fastpyr.load_model(model_path).configured(threshold="none")
        assert model.rescorer is not None
        boxes[voting] = [model.detect(image).boxes.tolist() for image in images]
    assert boxes[False] != boxes[True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exact": True, "approximated": 3}, "approximated would have no effect"),
        ({"exact": True, "lambdas": (0, 0.1, 0.1)}, "lambdas would have no effect"),
        ({"per_octave": 1, "lambdas": (0, 0.1, 0.1)}, "lambdas would have no effect"),
        ({"kind": "icf", "approximated": 0, "across_scale": "detector"}, "across_scale would"),
        ({"preset": "fast", "rounds": 1, "misplaced": 5}, "misplaced would have no effect"),
        ({"new_negatives": 30_000}, "it exceeds pool=20000"),
        ({"kind": "dpm", "parts": 0, "rounds": 2}, "rounds would have no effect"),
        ({"kind": "dpm", "exact": True, "lambdas": (0, 0, 0, 0)}, "lambda"),
        ({"kind": "dpm", "voting": False}, "has no option voting"),
        ({"kind": "dpm", "second_trees": 8}, "has no option second_trees"),
        ({"kind": "dpm", "preset": "paper"}, "preset must be one of accurate, fast for"),
        ({"kind": "icf", "decorrelate": True}, "has no option decorrelate"),
        ({"kind": "icf", "across_scale": "image"}, "across_scale must be"),
        ({"across_scale": "detector"}, "has no option across_scale"),
        ({"parts": 2}, "has no option parts"),
        ({"kind": "cnn"}, "kind must be one of"),
        ({"preset": "best"}, "preset must be one of"),
        ({"tres": 5}, "no option tres"),
        ({"depth": 99}, "depth"),
        ({"overhang": 0.6}, r"overhang must be in \[0, 0.5\]"),
        ({"curve_end": 0}, "curve_end must be positive"),
        ({"early_rejection": 0.6}, r"early_rejection must be in \[0, 0.5\]"),
        ({"preset": "accurate", "mirror_trees": True}, "mirror_trees needs an ACF detector"),
        ({"preset": "fast", "kind": "icf", "mirror_trees": True}, "mirror_trees needs"),
        ({"preset": "fast", "decorrelate": True, "mirror_trees": True}, "mirror_trees needs"),
        ({"nms_threshold": 1.5}, r"nms_threshold must be in \[0, 1\]"),
        ({"held_out": 1}, r"held_out must be in \(0, 1\)"),
        ({"false_per_image": 0}, "false_per_image must be positive"),
        ({"seed": -1}, "seed must be an integer"),
        ({"kind": "dpm", "aspects": 0}, "aspects must be an integer"),
        ({"kind": "dpm", "cost": float("nan")}, "cost must be in"),
    ],
    ids=str,
)
def test_invalid_or_ineffective_option_is_rejected_before_any_io(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        fastpyr.train("missing", tmp_path / "new" / "model.npz", labels="missing", **options)
    assert not (tmp_path / "new").exists()


@dataclass(frozen=True)
class OffsetConfig:
    offset: float = 0.0

    def to_dict(self):
        return {"offset": self.offset}


@dataclass(frozen=True)
class OffsetRescorer(Rescorer):
    kind: ClassVar[str] = "offset"

    offset: float

    def score_boxes(self, image, boxes):
        return np.full(len(boxes), self.offset), boxes

    def to_arrays(self):
        return {"offset": self.offset}, {}

    @classmethod
    def from_arrays(cls, settings, arrays):
        return cls(settings["offset"])


async def train_offset_rescorer(session, first_stage, config):
    snapshot = session.load_rescorer_state()
    if snapshot is None:
        session.save_rescorer_state({"step": 7}, {"weights": np.arange(3)})
    metrics = {"step": snapshot.state["step"], "weights": snapshot.arrays["weights"].tolist()}
    return replace(first_stage.model, rescorer=OffsetRescorer(config.offset)), metrics


def test_new_second_stage_needs_one_registry_entry(train_rings, monkeypatch, interrupt_after_saves):
    trainer = RescorerTrainer(OffsetConfig, train_offset_rescorer, preset={"offset": 100.0})
    monkeypatch.setitem(RESCORER_TRAINERS, "offset", lambda: trainer)
    with interrupt_after_saves(3):
        train_rings(preset="offset")
    model = train_rings(preset="offset")
    assert model.rescorer == OffsetRescorer(100.0)
    assert model.recipe["offset"] == 100.0
    assert model.log[-1].items() >= {"round": 3, "stage": 2, "step": 7}.items()
    assert model.log[-1]["weights"] == [0, 1, 2]
    with pytest.raises(InputError, match="has no option second_trees"):
        train_rings(preset="offset", second_trees=8)
