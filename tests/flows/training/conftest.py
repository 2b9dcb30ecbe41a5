from contextlib import contextmanager
from unittest.mock import patch

import pytest

import fastpyr
from fastpyr.storage.models.checkpoints import Checkpoint
from tests.helpers.rings import QUICK_TRAINING_OPTIONS, write_rings


@pytest.fixture(scope="session")
def rings(tmp_path_factory):
    """Few enough images to train in this process."""
    return write_rings(tmp_path_factory.mktemp("rings"), 12, seed=0)


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "model.npz"


@pytest.fixture
def train_rings(rings, model_path):
    def train(source=rings[0], output=model_path, **options):
        return fastpyr.train(
            source, output, **QUICK_TRAINING_OPTIONS | {"labels": rings[1]} | options
        )

    return train


@pytest.fixture
def interrupt_after_saves():
    @contextmanager
    def interrupt(save_count):
        save = Checkpoint.save
        snapshots = []

        def save_and_interrupt(checkpoint, snapshot):
            save(checkpoint, snapshot)
            snapshots.append(snapshot)
            if len(snapshots) == save_count:
                raise KeyboardInterrupt

        with patch.object(Checkpoint, "save", save_and_interrupt), pytest.raises(KeyboardInterrupt):
            yield

    return interrupt
