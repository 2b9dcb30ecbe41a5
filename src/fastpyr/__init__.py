"""Fast feature pyramids and CPU object detection for very large image collections."""

# The imports are lazy, so that `import fastpyr` loads neither NumPy, Numba nor Dask.
from fastpyr.errors import InputError
lazy from fastpyr.core.boxes.detections import Detections
lazy from fastpyr.core.channels.base import ChannelType
lazy from fastpyr.core.channels.functions import channel
lazy from fastpyr.core.detectors.base import Detector
lazy from fastpyr.core.detectors.function import detector
lazy from fastpyr.core.pyramid.build import Pyramid, pyramid
lazy from fastpyr.flows.browsing.pyramids import Pyramids, open_pyramids
lazy from fastpyr.flows.demo import Demo, demo
lazy from fastpyr.flows.engine.handle import JobHandle, submit
lazy from fastpyr.flows.engine.progress import JobProgress
lazy from fastpyr.flows.engine.summary import Summary
lazy from fastpyr.flows.evaluation.evaluate import evaluate
lazy from fastpyr.flows.evaluation.result import Comparison, Evaluation
lazy from fastpyr.flows.exports.export import Exported, export
lazy from fastpyr.flows.jobs.cache import cache
lazy from fastpyr.flows.jobs.detect import detect
lazy from fastpyr.flows.jobs.detect_map import map_detect
lazy from fastpyr.flows.jobs.detect_stream import iter_detections
lazy from fastpyr.flows.jobs.extract import extract
lazy from fastpyr.flows.jobs.mine import mine
lazy from fastpyr.flows.reports.info import Info, info
lazy from fastpyr.flows.reports.report import Report, report
lazy from fastpyr.flows.studies.context.results import ContextStudy
lazy from fastpyr.flows.studies.context.study import context_study
lazy from fastpyr.flows.studies.scaling.study import scaling
lazy from fastpyr.flows.studies.sweep.results import Sweep
lazy from fastpyr.flows.studies.sweep.study import sweep
lazy from fastpyr.flows.training.train import train
lazy from fastpyr.storage.io.images import read_image
lazy from fastpyr.storage.models.files import load_model
lazy from fastpyr.storage.results.dataframes import Result, open_result

__version__ = "0.2.0"
__all__ = [
    "ChannelType",
    "Comparison",
    "ContextStudy",
    "Demo",
    "Detections",
    "Detector",
    "Evaluation",
    "Exported",
    "Info",
    "InputError",
    "JobHandle",
    "JobProgress",
    "Pyramid",
    "Pyramids",
    "Report",
    "Result",
    "Summary",
    "Sweep",
    "__version__",
    "cache",
    "channel",
    "context_study",
    "demo",
    "detect",
    "detector",
    "evaluate",
    "export",
    "extract",
    "info",
    "iter_detections",
    "load_model",
    "map_detect",
    "mine",
    "open_pyramids",
    "open_result",
    "pyramid",
    "read_image",
    "report",
    "scaling",
    "submit",
    "sweep",
    "train",
]
