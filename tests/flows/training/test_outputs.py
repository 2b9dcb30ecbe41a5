"""What a training may write, replace and delete, and how it resumes."""

import logging
from unittest.mock import patch

import numpy as np
import pytest

import fastpyr
from fastpyr.core.training.config import PRESETS
from fastpyr.errors import InputError
from fastpyr.storage.io.npz import pack_arrays, unpack_arrays
from fastpyr.storage.models import checkpoints
from fastpyr.storage.models.checkpoints import Checkpoint
from fastpyr.storage.models.files import compute_model_fingerprint


@pytest.fixture
def checkpoint_path(model_path):
    return model_path.with_name("model.npz.checkpoint")


@pytest.fixture
def existing_model(model_path):
    fastpyr.load_model("pedestrian-fast").save(model_path)
    return model_path.read_bytes()


def test_existing_model_needs_overwrite(train_rings, model_path, existing_model):
    with pytest.raises(InputError, match="exists; use --overwrite"):
        train_rings()
    assert model_path.read_bytes() == existing_model


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["model.npz", "model.npz.checkpoint"])
def test_user_file_is_never_replaced(train_rings, tmp_path, name, overwrite):
    (tmp_path / name).write_text("user data")
    with pytest.raises(InputError, match=name):
        train_rings(overwrite=overwrite)
    assert list(tmp_path.iterdir()) == [tmp_path / name]
    assert (tmp_path / name).read_text() == "user data"


def test_training_adds_only_the_model_file(train_rings, tmp_path):
    (tmp_path / "model.npz.probe").write_text("user data")
    train_rings()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.npz", "model.npz.probe"]


def test_empty_output_path_is_rejected(train_rings):
    with pytest.raises(InputError, match="empty path"):
        train_rings(output="")


def test_failed_overwrite_keeps_model_and_checkpoint(
    train_rings, model_path, checkpoint_path, existing_model, interrupt_after_saves
):
    with interrupt_after_saves(1):
        train_rings(overwrite=True)
    checkpoint = checkpoint_path.read_bytes()
    with pytest.raises(InputError, match="too small"):
        train_rings(overwrite=True, object_size=(90, 90), window=(96, 96))
    assert model_path.read_bytes() == existing_model
    assert checkpoint_path.read_bytes() == checkpoint


@pytest.mark.parametrize("overwrite", [False, True])
def test_interrupted_overwrite_resumes(
    train_rings, tmp_path, model_path, existing_model, interrupt_after_saves, caplog, overwrite
):
    expected = compute_model_fingerprint(train_rings(output=tmp_path / "reference.npz"))
    with interrupt_after_saves(1):
        train_rings(overwrite=True)
    with caplog.at_level(logging.INFO, "fastpyr"):
        train_rings(overwrite=overwrite)
    assert "Resuming after round 1" in caplog.text
    assert compute_model_fingerprint(fastpyr.load_model(model_path)) == expected


def test_resume_keeps_a_model_written_after_the_interruption(
    train_rings, model_path, existing_model, interrupt_after_saves
):
    with interrupt_after_saves(1):
        train_rings(overwrite=True)
    fastpyr.load_model("pedestrian").save(model_path)
    with pytest.raises(InputError, match="exists; use --overwrite"):
        train_rings()


def test_checkpoint_of_other_options_needs_overwrite(train_rings, interrupt_after_saves):
    with interrupt_after_saves(1):
        train_rings()
    with pytest.raises(InputError, match="seed is 0, not 1; use --overwrite"):
        train_rings(seed=1)
    assert [entry["round"] for entry in train_rings(seed=1, overwrite=True).log] == [1, 2]


@pytest.mark.parametrize(("seed", "expected_channels"), [(0, "acf"), (1, "luv")])
def test_checkpoint_keeps_acf_channels_when_its_preset_has_others(
    train_rings, interrupt_after_saves, monkeypatch, seed, expected_channels
):
    with interrupt_after_saves(1):
        train_rings()
    monkeypatch.setitem(PRESETS["paper"], "channels", "luv")
    model = train_rings(seed=seed, overwrite=True)
    assert model.spec.channels.name == model.recipe["channels"]["name"] == expected_channels


def test_concurrent_training_on_one_output_fails(train_rings, model_path):
    def start_second_training(checkpoint, snapshot):
        with pytest.raises(InputError, match="another process is writing"):
            train_rings(seed=1, overwrite=True)

    with patch.object(Checkpoint, "save", autospec=True, side_effect=start_second_training) as save:
        train_rings()
    assert save.call_count == 2
    assert fastpyr.load_model(model_path).recipe["seed"] == 0


def truncate(content):
    return content[: len(content) // 2]


def flip_byte(content):
    index = len(content) // 2
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


def remove_key(key):
    def corrupt(content):
        header, arrays = unpack_arrays(content, "", checkpoints.FORMAT, checkpoints.VERSION)
        for record in header["state"], header, arrays:
            if record.pop(key, None) is not None:
                break
        return pack_arrays(header, arrays, compress=False)

    corrupt.__name__ = f"remove_{key}"
    return corrupt


@pytest.mark.parametrize(
    "corrupt",
    [truncate, flip_byte, *map(remove_key, ["version", "state", "log", "settings", "pool"])],
)
def test_damaged_checkpoint_is_reported_and_overwrite_restarts(
    train_rings, checkpoint_path, interrupt_after_saves, corrupt
):
    with interrupt_after_saves(1):
        train_rings()
    checkpoint_path.write_bytes(corrupt(checkpoint_path.read_bytes()))
    with pytest.raises(InputError, match=r"model\.npz\.checkpoint .*damaged.*--overwrite"):
        train_rings()
    assert [entry["round"] for entry in train_rings(overwrite=True).log] == [1, 2]


def test_checkpoint_uses_the_released_keys(train_rings, checkpoint_path, interrupt_after_saves):
    with interrupt_after_saves(1):
        train_rings()
    with np.load(checkpoint_path) as archive:
        assert set(archive) == {"header", "pool", "features", "splits", "votes", "rejection"}
