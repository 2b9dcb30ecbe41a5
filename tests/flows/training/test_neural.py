"""Training with the preset "neural"."""

import logging
import sys
from dataclasses import replace

import numpy as np
import pytest
lazy import timm
lazy import torch

import fastpyr
from fastpyr.core.boxes.geometry import compute_iou
from fastpyr.core.training.network_config import NeuralConfig
from fastpyr.errors import InputError
from fastpyr.flows.training import neural_rescorer
from fastpyr.storage.labels.read import read_labels
from fastpyr.storage.models.files import compute_model_fingerprint
from tests.helpers.random_networks import requires_torch
from tests.helpers.rings import write_rings

SMALL = {
    "preset": "neural",
    "depth": 2,
    "backbone_blocks": 5,
    "crop_size": (32, 32),
    "candidates": 400,
    "network_steps": 200,
    "network_batch": 32,
}


@pytest.fixture
def train_neural(train_rings):
    return lambda **options: train_rings(**SMALL | options)


@requires_torch
def test_network_learns_to_score_and_refine_boxes(train_neural, model_path, tmp_path):
    train_neural()
    model = fastpyr.load_model(model_path)
    assert model.rescorer.kind == "neural"
    assert model.log[-1]["steps"] == SMALL["network_steps"]

    directory, labels = write_rings(tmp_path / "test", 10, seed=1)
    object_scores, corner_scores, shifted_ious, refined_ious = [], [], [], []
    for name, annotations in read_labels(labels).group_by_image("ring").items():
        (box,) = annotations.boxes
        shifted = box + box[2] * np.array([0.12, -0.1, 0, 0])
        corner = box + box[2] * np.array([0.7, 0.7, 0, 0])
        image = fastpyr.read_image(directory / name)
        scores, refined = model.rescorer.score_boxes(image, np.array([box, shifted, corner]))
        object_scores.append(scores[0])
        corner_scores.append(scores[2])
        shifted_ious.append(compute_iou(shifted[None], box[None]).item())
        refined_ious.append(compute_iou(refined[1:2], box[None]).item())
        best = replace(model, threshold=-np.inf).detect(image).boxes[:1]
        assert compute_iou(best, box[None]).item() > 0.6
    assert min(object_scores) > max(corner_scores)
    assert np.mean(refined_ious) > np.mean(shifted_ious) + 0.1


@requires_torch
def test_resumed_training_gives_same_model(
    train_neural, tmp_path, interrupt_after_saves, monkeypatch, caplog
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # CUDA is not deterministic
    monkeypatch.setattr(neural_rescorer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    options = {"network_steps": 30, "network_batch": 8, "network_pool": 100}
    expected = train_neural(output=tmp_path / "uninterrupted.npz", **options)
    assert expected.log[-1]["positives"] + expected.log[-1]["negatives"] <= 100
    with interrupt_after_saves(3):  # two rounds, then the network's first chunk
        train_neural(**options)
    with caplog.at_level(logging.INFO, "fastpyr"):
        resumed = train_neural(**options)
    assert "Resuming the network after step 25" in caplog.text
    assert compute_model_fingerprint(resumed) == compute_model_fingerprint(expected)


@requires_torch
def test_backbone_weights_come_from_local_file(tmp_path):
    from fastpyr.core.training.network_model import load_backbone

    state = timm.create_model(NeuralConfig.backbone).state_dict()
    torch.save(state, tmp_path / "weights.pth")
    blocks = load_backbone(NeuralConfig(backbone_weights=tmp_path / "weights.pth"))
    assert torch.equal(blocks[0].convolution.weight, state["conv_stem.weight"])


@requires_torch
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "no_such_model"}, "name of a timm model"),
        ({"backbone_weights": "absent.safetensors"}, "must be a local file"),
        ({"backbone_weights": __file__}, "cannot load the weights .* --backbone-weights"),
        ({"backbone_blocks": 99}, "backbone_blocks must be at most"),
    ],
)
def test_bad_backbone_fails_before_listing_images(train_neural, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train_neural(source=tmp_path / "absent", **options)


def test_default_step_count_follows_object_count():
    counts = [NeuralConfig().choose_step_count(objects) for objects in (10, 400, 10_000)]
    assert counts == [1000, 2000, 3500]
    assert NeuralConfig(network_steps=7).choose_step_count(400) == 7


def test_missing_extra_fails_before_listing_images(train_neural, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"pip install 'fastpyr\[neural\]'"):
        train_neural(source=tmp_path / "absent")


@pytest.mark.parametrize(
    "options",
    [{"crop_size": (8, 32)}, {"crop_size": (32,)}, {"network_steps": 0}, {"network_pool": 1.5}],
)
def test_invalid_option_is_named(train_neural, options):
    with pytest.raises(InputError, match=next(iter(options))):
        train_neural(**options)
