"""`fastpyr demo`: every main job in sequence, on synthetic scenes."""

import logging
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from PIL import Image, ImageDraw

from fastpyr.cluster.runner import ClusterOptions, connect
from fastpyr.core.detectors.base import Detector
from fastpyr.errors import InputError
from fastpyr.flows.evaluation.evaluate import evaluate
from fastpyr.flows.jobs.cache import cache
from fastpyr.flows.jobs.detect import detect
from fastpyr.flows.jobs.mine import mine
from fastpyr.flows.reports.report import report
from fastpyr.flows.scenes import draw_collection
from fastpyr.flows.training.train import train
from fastpyr.storage.io.images import read_image
from fastpyr.storage.io.outputs import check_output_directory
from fastpyr.storage.io.urls import Location, escape_invalid_utf8, is_remote, redact_url

logger = logging.getLogger(__name__)

_MARKER_NAME = ".fastpyr-demo"
_TRAINING_SCENE_COUNT = 70
_TEST_SCENE_COUNT = 30
_ANNOTATED_SCENE_COUNT = 8
_TRAINING_OPTIONS: dict[str, Any] = {
    "preset": "paper",
    "trees": 256,
    "rounds": 3,
    "new_negatives": 400,
}


@dataclass(frozen=True)
class Demo:
    """The result of `fastpyr.demo`.

    Attributes
    ----------
    directory : pathlib.Path
        The directory that holds the scenes and all outputs.
    ap, miss_rate : float
        The average precision and the log-average miss rate on the test scenes.
    """

    directory: Path
    ap: float
    miss_rate: float

    def to_dict(self) -> dict[str, Any]:
        """Return the result as JSON values."""
        return {"folder": str(self.directory), "ap": self.ap, "miss_rate": self.miss_rate}

    def __str__(self) -> str:
        def quote_path(name: str) -> str:
            return escape_invalid_utf8(shlex.quote(str(self.directory / name)))

        return f"""
On the test scenes, the new detector has {self.ap:.1%} AP and a miss rate of {self.miss_rate:.1%}.

Open
  {quote_path("pictures")}: scenes with their boxes
  {quote_path("report.html")}: the detections, curves and worst errors
  fastpyr.open_pyramids({str(self.directory / "pyramids.zarr")!r})["scene000.jpg"], in Python

Find people in your own photos
  fastpyr detect PHOTOS -o out
  fastpyr report out

Train a detector for your own object
  fastpyr train PHOTOS --labels LABELS -o my-model.npz"""


def demo(output: Location = "fastpyr-demo", **cluster_options: Unpack[ClusterOptions]) -> Demo:
    """Draw labeled scenes, then cache, train, mine, detect, evaluate and report on them.

    Parameters
    ----------
    output : path, default "fastpyr-demo"
        A new or empty local directory, or that of an earlier demo.
    **cluster_options
        Where to run: one of `workers`, `scheduler`, `cluster` and `client`, as for `detect`.

    Returns
    -------
    Demo

    Examples
    --------
    >>> print(fastpyr.demo("demo", workers=2))
    """
    url = check_output_directory(output, _MARKER_NAME)
    if is_remote(url):
        raise InputError(f"output must be a local directory; got {redact_url(url)}")
    directory = Path(url)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / _MARKER_NAME).touch()
    logger.info("Drawing %d scenes", _TRAINING_SCENE_COUNT + _TEST_SCENE_COUNT)
    draw_collection(directory / "train", _TRAINING_SCENE_COUNT, seed=0)
    draw_collection(directory / "test", _TEST_SCENE_COUNT, seed=1)
    labels = directory / "train" / "labels.json"
    test_images = directory / "test" / "images"
    test_labels = directory / "test" / "labels.json"
    store = directory / "pyramids.zarr"
    negatives = directory / "negatives.zarr"
    detections = directory / "out"

    with connect(**cluster_options) as runner:
        runner.scale_out()
        options: dict[str, Any] = {"client": runner, "overwrite": True}
        # The default training preset has this model's pyramid.
        summary = cache(directory / "train" / "images", store, model="pedestrian", **options)
        logger.info("%s", summary)
        model = train(store, directory / "model.npz", labels=labels, **_TRAINING_OPTIONS, **options)
        logger.info("%s", mine(store, negatives, top=100, model=model, labels=labels, **options))
        logger.info("%s", detect(test_images, detections, model=model, threshold="none", **options))

    miss_rate = evaluate(detections, test_labels).to_dict()["miss_rate"]
    ap = evaluate(detections, test_labels, metric="ap").to_dict()["ap"]
    report(detections, directory / "report.html", labels=test_labels)
    scene_paths = sorted(test_images.glob("scene*.jpg"))[:_ANNOTATED_SCENE_COUNT]
    _save_annotated_scenes(model, scene_paths, directory / "pictures")
    return Demo(directory, ap, miss_rate)


def _save_annotated_scenes(model: Detector, scene_paths: list[Path], directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    for path in scene_paths:
        rgb = read_image(path)
        detections = model.detect(rgb)
        image = Image.fromarray(rgb)
        canvas = ImageDraw.Draw(image)
        for (x, y, width, height), score in zip(detections.boxes, detections.scores, strict=True):
            canvas.rectangle((x, y, x + width, y + height), outline="lime", width=3)
            text = f"{score:.0f}"
            canvas.text((x + 5, y + 4), text, "white", stroke_width=1, stroke_fill="black")
        image.save(directory / f"{path.stem}.png")
