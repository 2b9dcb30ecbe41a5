import json
import shutil

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image

import fastpyr
from fastpyr.cli.main import program
from fastpyr.errors import InputError
from fastpyr.storage.results.detections import Results
from tests.helpers.sources import encode_image, make_noise_image, write_directory

HEADER = "image,label,score,x,y,width,height\n"


@pytest.fixture
def golden(data):
    return data / "golden" / "inria-test-acf.csv", data / "inria" / "test" / "labels.json"


@pytest.fixture
def evaluate_rows(tmp_path):
    """Evaluate rows of detections against rows of labels."""

    def evaluate_rows(detections, labels, header="image,label,x,y,width,height\n", **options):
        (tmp_path / "detections.csv").write_text(HEADER + detections)
        (tmp_path / "labels.csv").write_text(header + labels)
        return fastpyr.evaluate(tmp_path / "detections.csv", tmp_path / "labels.csv", **options)

    return evaluate_rows


def run_command(*arguments):
    return CliRunner().invoke(program, ["evaluate", *map(str, arguments)])


def test_the_toolbox_detections_score_as_in_the_toolbox(golden):
    metrics = json.loads(
        run_command(golden[0], "--labels", golden[1], "--aspect", 0.41, "--json").stdout
    )
    assert round(metrics["miss_rate"], 4) == 0.1889
    assert (metrics["images"], metrics["objects"]) == (288, 589)


def test_ap_is_11_point_unless_asked_and_never_reshaped(golden):
    plain = fastpyr.evaluate(*golden, metric="ap")
    assert plain.ap == plain["ap_11_point"] == fastpyr.evaluate(*golden, ap="11-point").ap > 0.8
    assert fastpyr.evaluate(*golden, ap="all-point").ap == plain["ap_all_point"] != plain.ap
    assert fastpyr.evaluate(*golden, ap="coco").ap == plain["ap_coco"]


def test_a_spreadsheet_copy_in_any_order_scores_the_same(golden, tmp_path):
    table = pd.read_csv(golden[0]).sample(frac=1, random_state=0).rename(columns=str.title)
    table["Image"] = "C:\\photos\\" + table["Image"].str.replace(".jpg", ".png")
    copy = tmp_path / "copy.csv"
    table.to_csv(copy, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n")
    assert fastpyr.evaluate(copy, golden[1]).miss_rate == fastpyr.evaluate(*golden).miss_rate


def test_the_threshold_for_a_rate_keeps_that_rate(golden, tmp_path):
    point = fastpyr.evaluate(*golden, fppi=0.1)
    table = pd.read_csv(golden[0])
    kept = np.sum(table["score"] > point["threshold"])
    assert round(point["fppi"] * 288) == 28 == kept - round(point["recall"] * 589)
    assert fastpyr.evaluate(*golden, fppi=100)["threshold"] == "none"


@pytest.mark.parametrize("options", [{}, {"ap": "all-point"}, {"ap": "coco"}])
def test_the_interval_surrounds_the_metric_and_is_reproducible(golden, options):
    first, again = (fastpyr.evaluate(*golden, bootstrap=100, **options) for _ in range(2))
    low, high = first["interval"]
    assert low < first[first.metric] < high and 0.02 < high - low < 0.15
    assert first["interval"] == again["interval"]


def test_several_results_share_a_plot(golden, tmp_path):
    worse = tmp_path / "_worse $x$.csv"
    pd.read_csv(golden[0])[::2].to_csv(worse, index=False)
    both = fastpyr.evaluate([golden[0], worse], golden[1], plot=tmp_path / "plot.png")
    assert both[0].miss_rate < both[1].miss_rate == both.to_dict()["results"][1]["miss_rate"]
    (axes,) = both.plot().axes
    assert len(axes.lines) == 2 and "_worse" in axes.get_legend().get_texts()[1].get_text()
    assert Image.open(tmp_path / "plot.png").width > 500


def test_images_without_detections_count(evaluate_rows):
    detections = "a.jpg,cat,2,50,50,9,9\na.jpg,cat,1,0,0,9,9\n"
    empty = "".join(f"{number}.jpg,,,,,\n" for number in range(8))
    result = evaluate_rows(detections, "a.jpg,cat,0,0,9,9\nb.jpg,cat,0,0,9,9\n" + empty)
    assert result["images"] == 10
    assert result.miss_rate == pytest.approx(0.5 ** (5 / 9))
    assert evaluate_rows("", "a.jpg,cat,0,0,9,9\n").miss_rate == 1


def test_objects_beyond_the_limits_are_neither_missed_nor_false(evaluate_rows):
    labels = "a,cat,0,0,30,60,1\na,cat,100,0,20,40,1\na,cat,200,0,30,60,0.5\na,cat,300,0,90,200,1\n"
    detections = "a,cat,3,100,0,20,40\na,cat,2,200,0,30,60\na,cat,1,0,0,30,60\n"
    limits = {"min_height": 50, "max_height": 100, "min_visibility": 0.65}
    result = evaluate_rows(
        detections, labels, "image,label,x,y,w,h,visibility\n", metric="ap", **limits
    )
    assert (result["objects"], result["ignored"], result.ap, result["ap_coco"]) == (1, 3, 1, 1)


def test_the_margin_ignores_objects_at_the_edge(golden):
    document = json.loads(golden[1].read_text())
    sizes = {image["id"]: (image["width"], image["height"]) for image in document["images"]}
    inside = [
        min(
            *entry["bbox"][:2],
            *np.subtract(sizes[entry["image_id"]], entry["bbox"][:2]) - entry["bbox"][2:],
        )
        >= 20
        for entry in document["annotations"]
    ]
    assert fastpyr.evaluate(*golden, margin=20)["objects"] == sum(inside) < 589


def test_several_classes_are_scored_apart_and_averaged(evaluate_rows):
    detections = "a,cat,1,0,0,9,9\na,dog,1,0,0,9,9\na,cow,1,0,0,9,9\n"
    labels = "a,Cat,0,0,9,9\na,dog,50,0,9,9\n"
    result = evaluate_rows(detections, labels, metric="ap")
    assert {name: entry["ap"] for name, entry in result["labels"].items()} == {"cat": 1, "dog": 0}
    assert result.ap == 0.5 and "mean of 2" in str(result)
    assert evaluate_rows(detections, labels, metric="ap", label="cat").ap == 1


def test_several_models_of_one_class_have_no_mean(evaluate_rows):
    detections, labels = "a,cat (old),1,50,0,9,9\na,cat (new),1,0,0,9,9\n", "a,cat,0,0,9,9\n"
    result = evaluate_rows(detections, labels, metric="ap")
    assert result.ap is None and result["labels"]["cat (new)"]["ap"] == 1
    assert evaluate_rows(detections, labels, metric="ap", label="cat (old)").ap == 0


@pytest.mark.parametrize(
    ("detections", "options", "message"),
    [
        ("a,cat,1,0,0,9,9", {"label": "cow"}, r"no label 'cow'; it has cat \(1\), dog \(1\)"),
        ("a,cat,1,0,0,9,9", {"label": "dog"}, "detections of 'cat', not of 'dog'"),
        ("a,pet,1,0,0,9,9", {}, "choose a class"),
        ("z,cat,1,0,0,9,9", {}, "labels none of these images"),
        ("a,cat,nan,0,0,9,9", {}, "line 2: score is 'nan'"),
        ("a,cat,,0,0,9,9", {}, "line 2: a detection needs both"),
        ("a,cat,1,0,0,9,9", {"min_height": 10}, "leaves no 'cat'"),
        ("a,cat,1,0,0,9,9", {"min_visibility": 0.5}, "does not say how much"),
        ("a,cat,1,0,0,9,9", {"margin": 5}, "needs the images' sizes"),
        ("a,cat,1,0,0,9,9", {"aspect": float("nan")}, "aspect must be"),
        ("a,cat,1,0,0,9,9", {"metric": "ap", "aspect": 5}, "aspect applies only"),
        ("a,cat,1,0,0,9,9", {"metric": "miss-rate", "ap": "coco"}, "ap goes with"),
        ("a,cat,1,0,0,9,9", {"plot": "curve.docx"}, "must end in .png"),
    ],
)
def test_invalid_input_is_rejected(evaluate_rows, detections, options, message):
    with pytest.raises(InputError, match=message):
        evaluate_rows(detections, "a,cat,0,0,9,9\na,dog,0,0,9,9\n", **options)


def test_a_table_takes_the_sizes_for_yolo_labels_from_the_images(tmp_path):
    image = encode_image(make_noise_image(100, 200))
    files = {"images/a.png": image, "images/b.png": image, "labels/a.txt": b"0 .5 .5 .1 .2"}
    write_directory(tmp_path, files | {"detections.csv": f"{HEADER}a.png,0,1,90,40,20,20".encode()})
    arguments = [
        tmp_path / "detections.csv",
        "--labels",
        tmp_path / "labels",
        "--ap=coco",
        "--json",
    ]
    refused = run_command(*arguments)
    assert refused.exit_code == 2 and "--images" in refused.stderr
    metrics = json.loads(run_command(*arguments, "--images", tmp_path / "images").stdout)
    assert (metrics["ap"], metrics["images"]) == (1, 2)


def test_a_result_counts_its_own_images_and_reshapes_to_its_model(
    data, acf_inria, golden, tmp_path
):
    directory = tmp_path / "photos" / "sub"
    directory.mkdir(parents=True)
    shutil.copy(data / "inria/test/images/crop001501.jpg", directory)
    (directory / "crop001504.jpg").write_text("truncated")
    out = fastpyr.detect(directory.parent, tmp_path / "out", model=acf_inria, calibration=0.01)
    result = fastpyr.evaluate(out, golden[1], fppi=100)
    annotations = json.loads(golden[1].read_text())["annotations"]
    first, second = (sum(entry["image_id"] == id for entry in annotations) for id in (1, 2))
    assert (result["images"], result["failed_images"], result["aspect"]) == (2, 1, 0.41)
    assert result["detections"] == len(Results(out).read_detections())
    assert 0 < result["recall"] <= first / (first + second) and result["objects"] == first + second
    assert fastpyr.evaluate(out, golden[1], aspect="none")["aspect"] is None


@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf"])
def test_plot_replaces_only_an_earlier_plot(evaluate_rows, tmp_path, suffix):
    rows = "a,cat,1,0,0,9,9", "a,cat,0,0,9,9"
    path = tmp_path / f"curves{suffix}"
    path.write_text("user data")
    with pytest.raises(InputError, match="--overwrite"):
        evaluate_rows(*rows, plot=path)
    assert path.read_text() == "user data"
    evaluate_rows(*rows, plot=path, overwrite=True)
    evaluate_rows(*rows, plot=path)
    assert path.stat().st_size > 1000


def test_detection_labels_that_differ_in_case_are_one_class(evaluate_rows):
    detections = "a,cat,1,0,0,9,9\nb,CAT,1,0,0,9,9\n"
    assert evaluate_rows(detections, "a,cat,0,0,9,9\nb,cat,0,0,9,9\n", metric="ap").ap == 1


def test_normalized_detections_are_rejected(evaluate_rows):
    with pytest.raises(InputError, match="smaller than one pixel"):
        evaluate_rows("a,cat,1,0.1,0.1,0.5,0.5\n", "a,cat,0,0,9,9\n")
