"""One checkpoint file for all classes of a training."""

import logging
from collections.abc import Callable, Mapping, Sequence

from fastpyr.core.detectors.base import Detector
from fastpyr.storage.models import files as model_files
from fastpyr.storage.models.checkpoints import Checkpoint, Snapshot

logger = logging.getLogger(__name__)

_FINISHED_KEY = "finished_model"


class ClassCheckpoints:
    """The last snapshot of each class. The file of a single class holds just that snapshot."""

    def __init__(self, file: Checkpoint, labels: Sequence[str]) -> None:
        self._file = file
        self._sole_label = labels[0] if len(labels) == 1 else None
        self._snapshots = file.load(self._split_snapshot) or {}
        self._is_modified = False

    @property
    def url(self) -> str:
        return self._file.url

    def update(self, label: str, snapshot: Snapshot) -> None:
        """Replace a class's snapshot in memory. `flush` writes it."""
        self._snapshots[label] = snapshot
        self._is_modified = True

    def flush(self) -> None:
        if self._is_modified:
            self._file.save(self._join_snapshots())
            self._is_modified = False

    def restore[T](self, label: str, decode: Callable[[Snapshot], T]) -> T | None:
        """Return `decode` of a class's snapshot, or None if the class must start from round 1."""
        if label not in self._snapshots:
            return None
        state, arrays = self._snapshots[label]
        return self._file.decode_or_restart(lambda: decode(Snapshot(state, dict(arrays))))

    def finish_class(self, model: Detector) -> None:
        header, arrays = model_files.encode_model(model)
        self.update(model.label, Snapshot({_FINISHED_KEY: header}, dict(arrays)))

    def restore_finished_class(self, label: str) -> Detector | None:
        if label not in self._snapshots or _FINISHED_KEY not in self._snapshots[label].state:
            return None
        logger.info("Resuming after the class %r", label)
        return self.restore(
            label,
            lambda snapshot: model_files.decode_model(
                snapshot.state[_FINISHED_KEY], snapshot.arrays
            ),
        )

    def delete(self) -> None:
        self._file.delete()

    def _join_snapshots(self) -> Snapshot:
        if self._sole_label is not None:
            return self._snapshots[self._sole_label]
        states = [[label, snapshot.state] for label, snapshot in self._snapshots.items()]
        arrays = {
            _get_array_prefix(index) + name: array
            for index, snapshot in enumerate(self._snapshots.values())
            for name, array in snapshot.arrays.items()
        }
        return Snapshot({"classes": states}, arrays)

    def _split_snapshot(self, snapshot: Snapshot) -> dict[str, Snapshot]:
        if self._sole_label is not None:
            return {self._sole_label: Snapshot(dict(snapshot.state), snapshot.arrays)}
        return {
            label: Snapshot(dict(state), select_prefixed(snapshot.arrays, _get_array_prefix(index)))
            for index, (label, state) in enumerate(snapshot.state["classes"])
        }


def _get_array_prefix(class_index: int) -> str:
    return f"class{class_index}_"


def select_prefixed[T](values: Mapping[str, T], prefix: str) -> dict[str, T]:
    """Return the items whose name starts with `prefix`, under their names without it."""
    return {
        name.removeprefix(prefix): value
        for name, value in values.items()
        if name.startswith(prefix)
    }
