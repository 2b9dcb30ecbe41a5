import numpy as np
import pytest

import fastpyr
from fastpyr.core.boxes.geometry import compute_iou
from fastpyr.errors import InputError
from fastpyr.flows.jobs.region import load_region
from fastpyr.flows.reports.timeline import count_detections
from fastpyr.flows.scenes import draw_scene
from fastpyr.storage.results.detections import Results
from tests.helpers.markers import draw_markers, find_markers
from tests.helpers.sources import encode_image, read_result_table, write_directory
from tests.helpers.videos import encode_video

TICKS = [0, 1, 2, 10, 11, 25, 26, 27, 50, 52]


@pytest.fixture
def clip(tmp_path):
    frames = [draw_markers(*[200] * (index % 3)) for index in range(len(TICKS))]
    (tmp_path / "clip.mov").write_bytes(encode_video(frames, "mov", "png", ticks=TICKS))
    return tmp_path / "clip.mov"


def test_start_and_end_select_frames_by_time(clip, tmp_path):
    def detect(**options):
        return fastpyr.detect(clip, tmp_path / "out", model=find_markers, **options)

    assert detect(start=0.4, end=2).processed == 5
    images = read_result_table(tmp_path / "out", "images")
    assert list(images["frame"]) == [4, 5, 6, 7, 8]
    assert list(images["time"]) == [0.4, 0.44, 1, 1.04, 1.08]
    assert set(images["video"]) == {"clip.mov"}
    assert detect(start=0.4, end=2).processed == 0
    with pytest.raises(InputError, match="other settings"):
        detect()


def test_report_plots_detections_over_time(clip, tmp_path):
    result = fastpyr.detect(clip, tmp_path / "out", model=find_markers)
    counts = count_detections(Results(result)).loc["clip.mov", "marker"]
    assert counts.to_dict() == {tick / 25: index % 3 for index, tick in enumerate(TICKS)}
    fastpyr.report(result, tmp_path / "report.html")
    assert "Detections over time in clip.mov" in (tmp_path / "report.html").read_text()


def test_region_searches_only_near_its_parts():
    rgb = draw_markers(*range(100, 120), width=800)
    mask = np.zeros((96, 800), bool)
    mask[:, 45:75] = mask[:, 640:720] = True
    searched_widths = []

    def detect_image(image):
        searched_widths.append(image.shape[1])
        return [find_markers.detect(image)]

    (detections,) = load_region(mask).detect(rgb, detect_image)
    assert list(detections.scores) == [117, 116, 101]
    assert detections.boxes.tolist() == [[x, 30, 24, 40] for x in (688, 648, 48)]
    assert sum(searched_widths) < 300


def test_region_keeps_the_detections_inside_it():
    model = fastpyr.load_model("pedestrian-fast")
    matched_count = 0
    for seed in range(4):
        rgb = np.asarray(draw_scene(np.random.default_rng([7, seed]), 3)[0])
        for box in model.detect(rgb).boxes[:1]:
            left, top, right, bottom = np.r_[box[:2], box[:2] + box[2:]].clip(0).astype(int)
            mask = np.zeros(rgb.shape[:2])
            mask[top:bottom, left:right] = 1
            (detections,) = load_region(mask).detect(rgb, lambda image: [model.detect(image)])
            matched_count += compute_iou(detections.boxes, box[None]).max(initial=0) > 0.6
    assert matched_count >= 3


def test_mask_of_another_size_is_refused(clip, tmp_path):
    def detect(mask):
        write_directory(tmp_path, {"mask.png": encode_image(mask.astype(np.uint8))})
        options = {"model": find_markers, "region": tmp_path / "mask.png"}
        return fastpyr.detect(clip, tmp_path / "out", **options)

    with pytest.raises(InputError, match="mask is 64x48, but the image is 128x96"):
        detect(np.ones((48, 64)))
    with pytest.raises(InputError, match="is empty"):
        detect(np.zeros((96, 128)))
    detect(np.tile(np.arange(128) > 40, (96, 1)))
    assert set(read_result_table(tmp_path / "out")["x"]) == {48}
