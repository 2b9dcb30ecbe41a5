"""The state that every trainer works with: the cluster, the data, the log and the checkpoint."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dask.system import CPU_COUNT

from fastpyr.cluster.runner import Runner
from fastpyr.core.common.arrays import Array
from fastpyr.core.detectors.base import Detector
from fastpyr.core.pyramid.spec import PyramidSpec
from fastpyr.flows.training.checkpointing import ClassCheckpoints, select_prefixed
from fastpyr.flows.training.data import TrainingData
from fastpyr.flows.training.passes import PassRequest
from fastpyr.storage.models.checkpoints import Snapshot

logger = logging.getLogger(__name__)

_RESCORER_PREFIX = "rescorer_"  # of a rescorer's arrays in the checkpoint


def get_thread_count(runner: Runner) -> int:
    """Return the threads for a learner, which runs on the driver while workers are idle."""
    return runner.get_slot_count() if runner.is_local else int(CPU_COUNT)


@dataclass(eq=False, kw_only=True)
class TrainingSession:
    """The training of one class. Those of all classes share `checkpoint` and `resolved_specs`."""

    runner: Runner
    data: TrainingData
    seed: int
    validation_fraction: float
    false_per_image: float | None  # on the validation set, at the threshold; None maximizes F1
    checkpoint: ClassCheckpoints
    resolved_specs: dict[PyramidSpec, PyramidSpec]  # with lambdas, by the configured spec
    message_prefix: str = ""  # tells the interleaved messages of several classes apart
    log: list[Mapping[str, Any]] = field(default_factory=list)
    _first_stage_snapshot: Snapshot | None = field(default=None, init=False)
    _rescorer_snapshot: Snapshot | None = field(default=None, init=False)

    @property
    def thread_count(self) -> int:
        return get_thread_count(self.runner)

    def log_round(self, metrics: Mapping[str, Any]) -> None:
        """Append an entry with the next round number and `metrics` to the log, and print it."""
        entry = {"round": len(self.log) + 1, **metrics}
        self.log.append(entry)
        self.log_message(", ".join(_format_metric(name, value) for name, value in entry.items()))

    def log_message(self, message: str, level: int = logging.INFO) -> None:
        logger.log(level, "%s%s", self.message_prefix, message)

    def resolve_spec(
        self,
        data: TrainingData,
        spec: PyramidSpec,
        estimate_lambdas: Callable[[], tuple[float, ...]] | None,
    ) -> PyramidSpec:
        """Like `data.resolve_spec`, but all classes get the lambdas of the first."""
        if spec in self.resolved_specs:
            return data.resolve_spec(self.resolved_specs[spec], None)
        self.resolved_specs[spec] = data.resolve_spec(spec, estimate_lambdas)
        return self.resolved_specs[spec]

    async def save_round(self, model: Detector, sample_arrays: Mapping[str, Array]) -> None:
        """Checkpoint the log, the first stage, and the samples that its next round needs."""
        self._first_stage_snapshot = snapshot = self._build_snapshot(model)
        arrays = {**sample_arrays, **snapshot.arrays}
        self.checkpoint.update(self.data.label, Snapshot(snapshot.state, arrays))
        await PassRequest()  # the other classes update theirs, so that the file is written once
        self.checkpoint.flush()

    def restore_round[D: Detector, S](
        self, untrained_model: D, pop_samples: Callable[[dict[str, Array]], S]
    ) -> tuple[D, S | None] | None:
        """Restore the log, and return the checkpoint's first stage and samples, if there is one.

        `pop_samples` removes the samples from the arrays. They are None once a rescorer has
        saved its state.
        """
        decode = partial(self._restore_snapshot, untrained_model, pop_samples)
        return self.checkpoint.restore(self.data.label, decode)

    def save_rescorer_state(self, state: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        """Checkpoint a rescorer's progress together with the finished first stage."""
        first_stage = self._first_stage_snapshot
        assert first_stage is not None, "a rescorer trains after the first stage's last round"
        prefixed_arrays = {_RESCORER_PREFIX + name: array for name, array in arrays.items()}
        snapshot = Snapshot(
            first_stage.state | {"rescorer": state}, first_stage.arrays | prefixed_arrays
        )
        self.checkpoint.update(self.data.label, snapshot)
        self.checkpoint.flush()

    def load_rescorer_state(self) -> Snapshot | None:
        """Return what an interrupted run last passed to `save_rescorer_state`, if anything."""
        return self._rescorer_snapshot

    def _restore_snapshot[D: Detector, S](
        self, untrained_model: D, pop_samples: Callable[[dict[str, Array]], S], snapshot: Snapshot
    ) -> tuple[D, S | None]:
        state, arrays = snapshot
        rescorer_arrays = select_prefixed(arrays, _RESCORER_PREFIX)
        for name in rescorer_arrays:
            del arrays[_RESCORER_PREFIX + name]
        samples = None if "rescorer" in state else pop_samples(arrays)
        model = type(untrained_model).from_arrays(
            state["settings"],
            arrays,
            label=untrained_model.label,
            spec=untrained_model.spec,
            min_height=untrained_model.min_height,
            threshold=float(state["threshold"]),
        )
        # The session changes only from here on, so a damaged snapshot leaves no trace.
        self.log = [dict(entry) for entry in state["log"]]
        self._first_stage_snapshot = self._build_snapshot(model)
        if "rescorer" in state:
            self._rescorer_snapshot = Snapshot(state["rescorer"], rescorer_arrays)
        self.log_message(f"Resuming after round {len(self.log)}")
        return model, samples

    def _build_snapshot(self, model: Detector) -> Snapshot:
        settings, arrays = model.to_arrays()
        state = {"log": list(self.log), "threshold": model.threshold, "settings": settings}
        return Snapshot(state, arrays)


def _format_metric(name: str, value: object) -> str:
    text = f"{value:.3g}" if isinstance(value, float) else str(value)
    return f"{name.replace('_', ' ')} {text}"
