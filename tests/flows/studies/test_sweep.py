import json
import os

import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image

import fastpyr
from fastpyr.cli.main import program
from tests.helpers.rings import QUICK_TRAINING_OPTIONS, write_rings


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    images, labels = write_rings(tmp_path_factory.mktemp("rings"), 20, seed=0)
    test, test_labels = write_rings(tmp_path_factory.mktemp("unseen"), 8, seed=1)
    return {"source": images, "labels": labels, "test": test, "test_labels": test_labels}


def run_sweep(datasets, output, **options):
    fixed = QUICK_TRAINING_OPTIONS | {"rounds": 1}
    fixed |= dict.fromkeys(options.get("vary", ()))
    return fastpyr.sweep(output=output, **datasets, **fixed | options)


def get_modification_times(output, pattern):
    return {path: path.stat().st_mtime_ns for path in output.glob(pattern)}


def test_trial_equals_train_detect_and_evaluate(datasets, tmp_path, client):
    vary = {"trees": [2, 8], "exact": [False, True]}
    result = run_sweep(datasets, tmp_path / "sweep", vary=vary, seeds=2, metric="ap", client=client)
    assert (len(result.trials), result.trials["model"].nunique()) == (8, 4)

    options = QUICK_TRAINING_OPTIONS | {"rounds": 1, "trees": 2}
    model = fastpyr.train(
        datasets["source"], tmp_path / "m", labels=datasets["labels"], seed=1, **options
    )
    summary = fastpyr.detect(
        datasets["test"], tmp_path / "d", model=model, exact=True, threshold="none"
    )
    trials = result.trials.query("trees == '2' and exact == 'True'")
    expected = fastpyr.evaluate(summary, datasets["test_labels"], metric="ap").to_dict()["ap"]
    assert trials["ap"].iloc[1] == expected
    row = pd.read_csv(tmp_path / "sweep" / "table.csv").query("trees == 2 and exact").squeeze()
    assert [row["mean"], row["deviation"]] == pytest.approx(
        trials["ap"].agg(["mean", "std"]).values
    )
    assert Image.open(tmp_path / "sweep" / "sweep.png").format == "PNG"


def test_rerun_reuses_results_and_adds_new_ones(datasets, tmp_path):
    first = run_sweep(datasets, tmp_path, vary={"lambda": [0, 0.3]}, seeds=1)
    modification_times = get_modification_times(tmp_path, "models/*") | get_modification_times(
        tmp_path, "detections/*/detections/*"
    )
    second = run_sweep(datasets, tmp_path, vary={"lambda": [0, 0.3, 0.6]}, seeds=2)
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times
    pd.testing.assert_frame_equal(second.trials[:2], first.trials)
    assert second.trials[["model", "detections"]].nunique().tolist() == [2, 6]


def test_changed_labels_train_a_new_model(datasets, tmp_path):
    labels = json.loads(datasets["labels"].read_text())
    labels["annotations"][0]["bbox"][0] += 1
    (tmp_path / "moved.json").write_text(json.dumps(labels))
    run_sweep(datasets, tmp_path / "sweep", seeds=1)
    run_sweep(datasets | {"labels": tmp_path / "moved.json"}, tmp_path / "sweep", seeds=1)
    assert len(get_modification_times(tmp_path, "sweep/models/*")) == 2


def test_retrain_gives_each_pyramid_its_own_model(datasets, tmp_path):
    result = run_sweep(
        datasets, tmp_path, vary={"per_octave": [4, 6]}, seeds=1, retrain=True, **{"lambda": 0.2}
    )
    specs = [fastpyr.load_model(tmp_path / name).spec for name in result.trials["model"]]
    assert [(spec.schedule.per_octave, spec.schedule.approximated) for spec in specs] == [
        (4, 3),
        (6, 5),
    ]
    assert specs[0].lambdas == (0, 0.2, 0.2)


def test_across_scale_values_share_one_icf_model(datasets, tmp_path):
    vary = {"across_scale": ["pyramid", "detector"]}
    trials = run_sweep(datasets, tmp_path, kind="icf", vary=vary, seeds=1).trials
    assert trials[["model", "detections"]].nunique().tolist() == [1, 2]


def run_command(datasets, output, *arguments):
    input_arguments = [
        f"--{name.replace('_', '-')}={datasets[name]}" for name in list(datasets)[1:]
    ]
    command = [
        "sweep",
        str(datasets["source"]),
        "-o",
        str(output),
        *input_arguments,
        "--seeds=1",
        *arguments,
    ]
    return CliRunner().invoke(program, command)


def test_command_varies_options_separately(datasets, tmp_path):
    fixed = [
        "--preset=paper",
        "--set=window=32x32",
        "--set=trees=4",
        "--set=rounds=1",
        "--set=object-size=24x24",
    ]
    vary = ["--vary=approximated=0,7", "--vary=per-octave=2", "--separately"]
    table = json.loads(run_command(datasets, tmp_path, *fixed, *vary, "--json").stdout)["table"]
    points = [(row["approximated"], row["per_octave"]) for row in table]
    assert points == [("default", "default"), ("0", "default"), ("7", "default"), ("default", "2")]
    assert table[0]["mean"] == table[2]["mean"]
    assert len(get_modification_times(tmp_path, "models/*")) == 1
    assert "Log-average miss rate" in run_command(datasets, tmp_path, *fixed, *vary).stdout


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--vary=tress=1,2", "no option tress"),
        ("--vary=trees=8,many", "'many' is not a valid"),
        ("--vary=per-octave=8,99", "per_octave"),
        ("--vary=lambda=0,9", "-4"),
        ("--vary=trees", "as NAME=VALUE"),
        ("--set=labels=x", "an option of its own"),
        ("--kind=cnn", "'cnn' is not one of"),
        ("--set=trees=4 --vary=trees=1,2", "both fixed and varied"),
        ("--kind=icf --set=kind=acf", "an option of its own"),
        ("--set=exact=true --vary=lambda=0,0.2", "lambdas would have no effect"),
    ],
)
def test_invalid_grid_is_rejected_before_any_io(datasets, tmp_path, argument, message):
    result = run_command(datasets, tmp_path / "sweep", *argument.split())
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert not (tmp_path / "sweep").exists()


def test_invalid_test_set_is_rejected_before_training(datasets, tmp_path):
    with pytest.raises(fastpyr.InputError, match="nowhere"):
        run_sweep(datasets | {"test": tmp_path / "nowhere"}, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("table.csv", "user data", "already holds table.csv"),
        ("notes.txt", "user data", "already holds notes.txt"),
        ("sweep.json", '{"format": "fastpyr-sw', "is damaged"),
        ("sweep.json", '{"format": "fastpyr-sweep"}', "is damaged"),
        ("sweep.json", "[]", "did not write"),
        ("sweep.json", '{"format": "fastpyr-sweep", "version": 2}', "newer fastpyr"),
    ],
)
def test_foreign_or_damaged_output_is_rejected_unchanged(datasets, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(fastpyr.InputError, match=message):
        run_sweep(datasets, tmp_path)
    assert (tmp_path / name).read_text() == text


@pytest.mark.parametrize("preset", ["accurate", "fast"])
def test_scan_options_apply_to_every_preset(datasets, tmp_path, preset):
    options = {"preset": preset, "vary": {"exact": [False, True]}, "seeds": 1, "metric": "ap"}
    trials = run_sweep(datasets, tmp_path, **options).trials
    assert trials[["model", "detections"]].nunique().tolist() == [1, 2]
    assert trials["ap"].min() > 0.5


def test_option_that_affects_some_points_is_accepted(datasets, tmp_path):
    options = {"vary": {"exact": [False, True]}, "seeds": 1, "lambda": 0.2}
    assert len(run_sweep(datasets, tmp_path, **options).trials) == 2


def test_non_utf8_output_directory_is_accepted(datasets, tmp_path):
    output = tmp_path / os.fsdecode(b"caf\xe9")
    assert len(run_sweep(datasets, output, seeds=1).trials) == 1
    assert (output / "sweep.png").exists()
