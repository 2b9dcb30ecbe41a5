import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import yaml
from click.testing import CliRunner
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pycocotools.mask import toBbox

import fastpyr
from fastpyr.cli.main import program
from fastpyr.core.boxes.detections import BOX_COLUMNS
from fastpyr.errors import InputError
from fastpyr.storage.labels.read import read_labels
from fastpyr.storage.results.detection_sets import open_detections
from fastpyr.storage.results.detections import Results
from tests.helpers.sources import (
    draw_people,
    encode_image,
    make_noise_image,
    write_directory,
    write_tar,
)

SPECIAL_NAMES = ['=1+1,"x" 1.jpg', "'@sum/<é&>2.jpg", "-3.jpg"]


@pytest.fixture(scope="module")
def model():
    return fastpyr.load_model("pedestrian-fast", calibration=0.05)


@pytest.fixture(scope="module")
def run_detect(model, tmp_path_factory):
    def run_detect(source, model=model):
        output = tmp_path_factory.mktemp("result") / "out"
        return fastpyr.detect(source, output, model=model, threshold="none", shard_size=2)

    return run_detect


@pytest.fixture(scope="module")
def sequence(run_detect, tmp_path_factory):
    """Return the result of nine numbered frames."""
    frames = {f"{index:06}.jpg": jpeg for index, jpeg in enumerate(draw_people(9).values(), 1)}
    return run_detect(write_directory(tmp_path_factory.mktemp("frames"), frames))


@pytest.fixture(scope="module")
def special(model, run_detect, tmp_path_factory):
    """Return a result with names that need escaping, an empty image and a failed image."""
    contents = dict.fromkeys(SPECIAL_NAMES, draw_people(1)["scene000.jpg"])
    contents |= {"blank4.png": encode_image(make_noise_image()), "bad5.jpg": b"?"}
    directory = write_directory(tmp_path_factory.mktemp("photos"), contents)
    return run_detect(directory, replace(model, label="+<b>&"))


def read_detections(result):
    return Results(result).read_detections().to_pandas()


def run_pycocotools(labels, results):
    truth = COCO(labels)
    scoring = COCOeval(truth, truth.loadRes(results), "bbox")
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    return scoring.stats[:3]


def compute_coco_metrics(result, labels):
    evaluation = fastpyr.evaluate(result, labels, ap="coco")
    return [evaluation["ap"], evaluation["ap_coco_50"], evaluation["ap_coco_75"]]


def test_coco_results_give_pycocotools_metrics(sequence, tmp_path):
    threshold = float(read_detections(sequence)["score"].median())
    dataset = fastpyr.export(sequence, tmp_path / "set.json", threshold=threshold, scores=False)
    document = json.loads(Path(dataset).read_text())
    document["images"].reverse()
    for index, entry in enumerate(document["annotations"]):
        entry["bbox"][0] += index % 5
    for entry in document["images"]:
        entry["id"] += 100
    for entry in document["annotations"]:
        entry["image_id"] += 100
    labels, output = tmp_path / "labels.json", tmp_path / "results.json"
    labels.write_text(json.dumps(document))
    arguments = ["export", sequence.output, str(output), "--labels", str(labels)]
    assert CliRunner().invoke(program, arguments).exit_code == 0
    expected = run_pycocotools(str(labels), str(output))
    assert expected[0] > 0.1
    np.testing.assert_allclose(compute_coco_metrics(sequence, labels), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_coco_ap_matches_pycocotools_with_crowds_and_ties(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def generate_entries(count):
        boxes = rng.integers([0, 0, 15, 15], [14, 14, 25, 25], (count, 4)).tolist()
        images = rng.choice([12, 3, 100, 7], count, p=[0.7, 0.1, 0.1, 0.1]).tolist()
        return [
            {"image_id": image, "category_id": int(rng.integers(2)), "bbox": box}
            for image, box in zip(images, boxes, strict=True)
        ]

    flags = (rng.random((60, 2)) < 0.1).astype(int).tolist()
    document = {
        "info": {},
        "images": [{"id": id, "file_name": f"{id}.jpg"} for id in (12, 3, 100, 7, 5)],
        "categories": [{"id": id, "name": f"class{id}"} for id in (0, 1)],
        "annotations": [
            entry | {"id": id + 1, "area": 400, "iscrowd": flags[id][0], "ignore": flags[id][1]}
            for id, entry in enumerate(generate_entries(60))
        ],
    }
    detections = [entry | {"score": int(rng.integers(20))} for entry in generate_entries(500)]
    rows = [
        (f"{e['image_id']}.jpg", f"class{e['category_id']}", e["score"], *e["bbox"])
        for e in detections
    ]
    pd.DataFrame(rows, columns=["image", "label", "score", *BOX_COLUMNS]).to_csv(tmp_path / "f.csv")
    (labels := tmp_path / "labels.json").write_text(json.dumps(document))
    expected = run_pycocotools(str(labels), detections)
    np.testing.assert_allclose(
        compute_coco_metrics(tmp_path / "f.csv", labels), expected, rtol=0, atol=1e-12
    )


def test_pycocotools_loads_exported_dataset(special, tmp_path):
    loaded = COCO(fastpyr.export(special, tmp_path / "set.json").output)
    assert len(loaded.imgs) == 4 and len(loaded.anns) == len(read_detections(special))


def test_csv_escapes_formulas(special, tmp_path):
    path = tmp_path / "detections.csv"
    fastpyr.export(special, path)
    names = {cell for row in csv.reader(path.read_text().splitlines()) for cell in row[:2]}
    assert names == {"image", "label", "'+<b>&", *(f"'{name}" for name in SPECIAL_NAMES)}
    assert set(open_detections(path).images) == set(SPECIAL_NAMES)


def test_mot_frames_and_pixels_are_one_based(sequence, tmp_path):
    rows = np.loadtxt(fastpyr.export(sequence, tmp_path / "det.txt").output, delimiter=",")
    expected = read_detections(sequence)
    assert rows[:, 0].tolist() == expected["image"].str[:6].astype(int).tolist()
    np.testing.assert_allclose(rows[:, 2:6] - [1, 1, 0, 0], expected[list(BOX_COLUMNS)], atol=1e-3)
    assert (rows[:, 6].astype(np.float32) == expected["score"]).all()


def test_mot_writes_one_file_per_sequence(special, tmp_path):
    with pytest.raises(InputError, match="one sequence, but there are 4"):
        fastpyr.export(special, tmp_path / "det.txt")
    fastpyr.export(special, tmp_path / "mot", format="mot")
    counts = [len(path.read_text().splitlines()) for path in (tmp_path / "mot").rglob("*.txt")]
    assert sorted(counts) == [0, *[len(read_detections(special)) // 3] * 3]


@pytest.mark.parametrize(
    ("name", "format"), [("a.json", None), ("a.txt", None), ("y", "yolo"), ("v", "voc")]
)
def test_threshold_above_all_scores_gives_empty_export(sequence, tmp_path, name, format):
    assert fastpyr.export(sequence, tmp_path / name, format=format, threshold=1e9).detections == 0
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(written) == {"y": 11, "v": 9}.get(name, 1)
    assert not any("score" in path.read_text() for path in written)


def test_threshold_is_exclusive(sequence, tmp_path):
    scores = np.sort(read_detections(sequence)["score"].unique())
    exported = fastpyr.export(sequence, tmp_path / "top.csv", threshold=float(scores[-4]))
    assert np.array_equal(np.unique(pd.read_csv(exported)["score"].astype("f4")), scores[-3:])


def test_export_is_atomic_and_requires_overwrite(sequence, run_detect, tmp_path):
    (existing := tmp_path / "existing.csv").write_text("user data")
    with pytest.raises(InputError, match="--overwrite"):
        fastpyr.export(sequence, existing)
    with pytest.raises(InputError, match="did not write"):
        fastpyr.export(sequence, tmp_path, format="yolo", overwrite=True)
    same_stems = dict.fromkeys(["a.jpg", "a.png"], encode_image(make_noise_image()))
    result = run_detect(write_directory(tmp_path / "same_stems", same_stems))
    shutil.rmtree(tmp_path / "same_stems")
    with pytest.raises(InputError, match=r"share the file a\.xml"):
        fastpyr.export(result, tmp_path / "voc", format="voc")
    assert list(tmp_path.iterdir()) == [existing] and existing.read_text() == "user data"
    fastpyr.export(sequence, existing, overwrite=True)
    assert existing.read_text().startswith("image,")


def test_archive_member_names_cannot_escape_output_directory(run_detect, tmp_path):
    result = run_detect(
        write_tar(tmp_path / "set.tar", {"../../up.png": encode_image(make_noise_image())})
    )
    fastpyr.export(result, tmp_path / "a" / "b" / "voc", format="voc")
    assert list(tmp_path.rglob("*.xml")) == [tmp_path / "a/b/voc/up.xml"]


def test_yolo_without_scores_has_the_ultralytics_layout(sequence, tmp_path):
    arguments = ["export", sequence.output, str(tmp_path / "set"), "--format=yolo", "--no-scores"]
    assert CliRunner().invoke(program, arguments).exit_code == 0
    config = yaml.safe_load((tmp_path / "set/data.yaml").read_text())
    assert config == {"train": "images/train", "val": "images/train", "names": {0: "person"}}
    paths = sorted((tmp_path / "set/labels/train").iterdir())
    rows = np.array([line.split() for path in paths for line in path.open()], float)
    assert rows.shape == (len(read_detections(sequence)), 5) and len(paths) == 9
    assert rows.min() >= 0 and rows.max() <= 1


def test_yolo_dataset_has_an_image_for_each_label_file(run_detect, tmp_path):
    jpeg = draw_people(1)["scene000.jpg"]
    pixels = fastpyr.read_image(jpeg)
    contents = {"a.jpg": jpeg, "images/b.png": encode_image(pixels)}
    photos = write_directory(tmp_path / "photos", contents)
    write_tar(photos / "set.tar", {"c.tif": encode_image(pixels, "TIFF")})
    result = run_detect(photos)
    exported = fastpyr.export(result, tmp_path / "set", format="yolo", scores=False)
    images = sorted((tmp_path / "set/images/train").rglob("*.[jp][pn]g"))
    assert [path.name for path in images] == ["a.jpg", "b.png", "c.jpg"]
    assert images[0].read_bytes() == jpeg and not images[0].samefile(photos / "a.jpg")
    np.testing.assert_array_equal(fastpyr.read_image(images[1]), pixels)
    for path in images:  # Ultralytics' rule
        assert (
            Path("/labels/".join(str(path).rsplit("/images/", 1))).with_suffix(".txt").read_text()
        )
    assert len(read_labels(tmp_path / "set/data.yaml").annotations) == exported.detections

    (photos / "a.jpg").unlink()
    with pytest.raises(InputError, match=r"'a\.jpg'.*--no-copy-images"):
        fastpyr.export(result, tmp_path / "labels", format="yolo", scores=False)
    fastpyr.export(result, tmp_path / "labels", format="yolo", scores=False, copy_images=False)
    assert not list((tmp_path / "labels").rglob("*.jpg"))


def test_voc_has_the_elements_that_parsers_require(sequence, tmp_path):
    fastpyr.export(sequence, tmp_path / "voc", format="voc")
    root = ElementTree.parse(tmp_path / "voc/000001.xml").getroot()
    assert all(root.findtext(tag) for tag in ("folder", "filename", "segmented", "size/depth"))
    assert root.findall("object")
    for element in root.iterfind("object"):
        assert element.findtext("pose") == "Unspecified"
        assert {element.findtext("truncated"), element.findtext("difficult")} <= {"0", "1"}


def test_coco_segmentation_covers_the_box(sequence, tmp_path):
    dataset = COCO(fastpyr.export(sequence, tmp_path / "set.json").output)
    annotation = min(dataset.anns.values(), key=lambda entry: -min(entry["bbox"][:2]))
    np.testing.assert_allclose(
        toBbox(dataset.annToRLE(annotation))[:2], annotation["bbox"][:2], atol=1
    )


def test_export_to_url(sequence, tmp_path):
    url = f"memory://{tmp_path.name}"
    for name, format in ("set.json", None), ("yolo", "yolo"):
        exported = fastpyr.export(sequence, f"{url}/{name}", format=format, scores=False)
        assert len(read_labels(exported).annotations) == exported.detections > 0
        with pytest.raises(InputError, match=r"--overwrite|did not write"):
            fastpyr.export(sequence, exported, format=format)


def test_label_file_keeps_the_bytes_of_a_non_utf8_name(run_detect, tmp_path):
    photos = write_directory(tmp_path / "photos", {"caf\udce9.jpg": draw_people(1)["scene000.jpg"]})
    result = run_detect(photos)
    exported = fastpyr.export(result, tmp_path / "yolo", format="yolo")
    assert (tmp_path / "yolo/caf\udce9.txt").read_text()
    assert fastpyr.evaluate(result, exported, metric="ap")["objects"] > 0


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("", {"format": "yolo"}, "empty path"),
        ("a.mat", {"scores": False}, "--no-scores applies neither"),
        ("a.csv", {"labels": "labels.json"}, "--labels gives the ids"),
    ],
)
def test_invalid_options_are_rejected(sequence, output, options, message):
    with pytest.raises(InputError, match=message):
        fastpyr.export(sequence, output, **options)
