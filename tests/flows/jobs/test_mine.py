import json
import shutil

import numpy as np
import pytest
import xarray as xr

import fastpyr
from fastpyr.cluster.runner import connect
from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.errors import InputError
from fastpyr.flows.engine.mapping import list_images
from fastpyr.flows.jobs import early_features
from fastpyr.flows.training.mining import mine_hard_negatives
from fastpyr.flows.training.passes import run_passes
from fastpyr.storage.results.mined_sets import is_mined_set, read_mined_set, read_origins
from tests.helpers.servers import serve_http
from tests.helpers.sources import draw_people, encode_image, write_directory

CALIBRATION = 0.02


@pytest.fixture(scope="module")
def model():
    return fastpyr.load_model("pedestrian-fast", CALIBRATION).configured(threshold="none")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Each scene is there three times, so that every score is tied."""
    photos = draw_people(20)
    copies = {f"{copy}/{name}": photos[name] for copy in "cab" for name in photos}
    return write_directory(tmp_path_factory.mktemp("photos"), copies)


def compute_intersection(a, b):
    width = min(a[0] + a[2], b[0] + b[2]) - max(a[0], b[0])
    height = min(a[1] + a[3], b[1] + b[3]) - max(a[1], b[1])
    return max(width, 0) * max(height, 0)


def mine_reference(model, directory, top, per_image=25, objects=(), regions=(), overlap=0.1):
    """Return rows of score, image, window, box and features."""
    rows = []
    for path in directory.rglob("*.jpg"):
        pyramid = Pyramid.from_image(fastpyr.read_image(path), model.spec, model.level_range)
        detections = model.scan(pyramid)
        image_rows = []
        for score, box, window in zip(
            detections.scores, detections.boxes, detections.windows, strict=True
        ):
            area = box[2] * box[3]
            overlaps = [
                compute_intersection(box, o) / (area + o[2] * o[3] - compute_intersection(box, o))
                for o in objects
            ]
            overlaps.append(sum(compute_intersection(box, region) for region in regions) / area)
            if max(overlaps) < overlap:
                features = model.extract_features(pyramid, window[None])[0]
                name = path.relative_to(directory).as_posix()
                image_rows.append((score, name, window.tolist(), box.tolist(), features.tobytes()))
        rows += sorted(image_rows, key=lambda row: (-row[0], row[2]))[:per_image]
    return sorted(rows, key=lambda row: (-row[0], row[1], row[2]))[:top]


def get_rows(negatives, names=None):
    images = negatives.images if names is None else [names[index] for index in negatives.images]
    features = [values.tobytes() for values in negatives.features]
    columns = (
        negatives.scores,
        images,
        negatives.windows.tolist(),
        negatives.boxes.tolist(),
        features,
    )
    return list(zip(*columns, strict=True))


def read_mined_rows(output):
    return get_rows(read_mined_set(output).negatives)


@pytest.fixture(scope="module")
def expected(model, directory):
    rows = mine_reference(model, directory, 41, per_image=2)
    assert rows[39][0] == rows[40][0], "the limit falls inside a tie"
    return rows[:40]


@pytest.fixture(scope="module")
def mined_set(model, directory, client, tmp_path_factory):
    output = tmp_path_factory.mktemp("mined") / "negatives.zarr"
    fastpyr.mine(directory, output, top=40, per_image=2, model=model, client=client)
    return output


def test_mined_set_equals_reference(mined_set, expected):
    assert read_mined_rows(mined_set) == expected


@pytest.mark.parametrize(("workers", "shard_size"), [(1, 5), (2, 1), (2, 1000)])
def test_result_is_independent_of_workers_and_shards(
    model, directory, expected, client, tmp_path, workers, shard_size
):
    cluster_options = {"client": client} if workers == 2 else {"workers": 1}
    fastpyr.mine(
        directory,
        tmp_path,
        top=40,
        per_image=2,
        model=model,
        shard_size=shard_size,
        **cluster_options,
    )
    assert read_mined_rows(tmp_path) == expected


@pytest.mark.parametrize("octaves_only", [False, True])
def test_store_source_equals_reference(model, directory, expected, client, tmp_path, octaves_only):
    store, output = tmp_path / "s.zarr", tmp_path / "n.zarr"
    fastpyr.cache(directory, store, model=model, octaves_only=octaves_only, client=client)
    fastpyr.mine(store, output, top=40, per_image=2, model=model, client=client)
    assert read_mined_rows(output) == expected
    origins = read_origins(output)
    assert {name: ref.url for name, ref in origins.items()} == {
        row[1]: str(directory / row[1]) for row in expected
    }


def test_training_miner_equals_reference(model, directory, expected, client):
    with connect(client=client) as runner:
        refs = list_images(runner, directory)
        negatives = run_passes(runner, mine_hard_negatives(model, refs, 40, per_image=2))
    assert get_rows(negatives, [ref.name for ref in refs]) == expected


@pytest.mark.parametrize("overlap", [0.1, 0.4])
def test_negatives_avoid_objects_and_ignore_regions(model, directory, client, tmp_path, overlap):
    person, crowd, photos = [60, 20, 70, 180], [200, 0, 120, 130], directory / "a"
    names = sorted(path.name for path in photos.iterdir())
    boxes = [(1, person, 0), (1, crowd, 1), (2, [0, 0, 320, 320], 0)]
    labels = {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(names)],
        "categories": [{"id": 1, "name": "person"}, {"id": 2, "name": "sky"}],
        "annotations": [
            {"image_id": index, "category_id": category, "bbox": box, "iscrowd": crowded}
            for index in range(len(names))
            for category, box, crowded in boxes
        ],
    }
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    options = {"top": 20, "model": model, "overlap": overlap, "client": client}
    fastpyr.mine(photos, tmp_path / "n", labels=tmp_path / "labels.json", **options)
    expected_rows = mine_reference(
        model, photos, 20, objects=[person], regions=[crowd], overlap=overlap
    )
    assert read_mined_rows(tmp_path / "n") == expected_rows != mine_reference(model, photos, 20)

    flags = np.array([False, True])
    annotations = [Annotations(np.array([person, crowd], float), flags, flags)] * len(names)
    with connect(client=client) as runner:
        refs = list_images(runner, photos)
        negatives = run_passes(
            runner, mine_hard_negatives(model, refs, 20, annotations, overlap=overlap)
        )
    assert get_rows(negatives, names) == expected_rows
    fewer_photos = shutil.copytree(photos, tmp_path / "photos")
    for _ in range(2):  # the recorded labels do not depend on which images are present
        (fewer_photos / names.pop()).unlink()
        summary = fastpyr.mine(
            fewer_photos, tmp_path / "m", labels=tmp_path / "labels.json", **options
        )
    assert (summary.processed, summary.missing) == (0, 1)
    with pytest.raises(InputError, match="labels is"):
        fastpyr.mine(photos, tmp_path / "n", top=20, model=model)


def test_resume_follows_changed_removed_and_added_images(model, directory, tmp_path):
    photos, output = shutil.copytree(directory / "a", tmp_path / "photos"), tmp_path / "n"
    options = {"top": 12, "model": model, "shard_size": 5}
    fastpyr.mine(photos, output, **options)
    first, second, third = list(dict.fromkeys(row[1] for row in read_mined_rows(output)))[:3]
    shutil.copy(photos / third, photos / "new.jpg")
    (photos / first).write_bytes(encode_image(np.zeros((200, 200, 3), np.uint8), "JPEG"))
    (photos / second).unlink()
    assert fastpyr.mine(photos, output, prune=True, **options).processed == 2
    assert read_mined_rows(output) == mine_reference(model, photos, 12)
    assert fastpyr.mine(photos, output, **options).processed == 0


def test_blank_images_report_the_shortfall(tmp_path, caplog):
    blank = encode_image(np.zeros((200, 200, 3), np.uint8))
    photos = write_directory(
        tmp_path / "blank", {f"{n}.png": blank for n in range(5)} | {"x.png": b""}
    )
    summary = fastpyr.mine(photos, tmp_path / "n", top=12_000, model="pedestrian-fast")
    assert (summary.details, summary.failed) == ({"negatives": 0, "too_few": 12_000}, 1)
    assert "only 0 of the 12,000" in caplog.text
    assert len(read_mined_set(tmp_path / "n").negatives) == 0
    assert xr.open_zarr(tmp_path / "n").sizes["negative"] == 0


def test_xarray_opens_mined_set(mined_set, expected, model, recwarn):
    data = xr.open_zarr(mined_set)
    assert not recwarn
    assert data["features"].dims == ("negative", "channel", "y", "x")
    assert data["image"].values.tolist() == [row[1] for row in expected]
    assert data["level"].values.tolist() == [row[2][0] for row in expected]
    assert data["box"].sel(edge="height").values.tolist() == [row[3][3] for row in expected]
    assert data["features"][7].values.tobytes() == expected[7][4]
    negatives = read_mined_set(mined_set)
    assert (negatives.shape, negatives.spec) == ((10, 32, 16), model.spec.to_dict())
    assert is_mined_set(mined_set)
    assert not is_mined_set(mined_set.parent)


@pytest.mark.parametrize("file", ["features/c.0.0.0.0", "score/c.0", "image/c.0", "box/zarr.json"])
@pytest.mark.parametrize("corruption", ["delete", "cut"])
def test_corrupt_array_is_reported(mined_set, tmp_path, file, corruption):
    copy = shutil.copytree(mined_set, tmp_path / "n")
    if corruption == "delete":
        (copy / file).unlink()
    else:
        (copy / file).write_bytes((copy / file).read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        read_mined_set(copy)


@pytest.mark.parametrize(
    "options",
    [
        {"top": 0},
        {"top": 1.5},
        {"per_image": 0},
        {"overlap": 0},
        {"label": "car"},
        {"overlap": 0.3},
        {"model": ["pedestrian", "pedestrian-fast"]},
    ],
)
def test_invalid_options_are_refused_before_any_output(model, directory, tmp_path, options):
    with pytest.raises(InputError, match=next(iter(options))):
        fastpyr.mine(directory, tmp_path / "n", **{"top": 5, "model": model} | options)
    assert not (tmp_path / "n").exists()


def test_missing_images_keep_their_negatives(model, tmp_path):
    scenes = draw_people(3)
    photos = write_directory(tmp_path / "photos", scenes)
    expected = mine_reference(model, photos, 6, per_image=2)
    (photos / "scene002.jpg").unlink()
    options = {"top": 6, "per_image": 2, "model": model}
    fastpyr.mine(photos, tmp_path / "n", **options)
    (photos / "scene000.jpg").unlink()
    write_directory(photos, {"scene002.jpg": scenes["scene002.jpg"]})
    summary = fastpyr.mine(photos, tmp_path / "n", **options)
    assert (summary.processed, summary.missing, summary.failed) == (1, 1, 0)
    assert read_mined_rows(tmp_path / "n") == expected


@pytest.mark.parametrize("max_images", [0, 1000], ids=["large collection", "small collection"])
def test_small_collection_is_read_once(model, tmp_path, monkeypatch, max_images):
    monkeypatch.setattr(early_features, "MAX_IMAGES", max_images)
    scenes = draw_people(4)
    requested_paths = []

    def get_response(request):
        if request.command == "GET":
            requested_paths.append(request.path)
        return scenes[request.path[1:]]

    with serve_http(get_response) as base_url:
        (tmp_path / "list.txt").write_text("\n".join(f"{base_url}/{name}" for name in scenes))
        fastpyr.mine(tmp_path / "list.txt", tmp_path / "n", top=8, per_image=2, model=model)
    assert len(requested_paths) == (4 if max_images else 8)
    expected = mine_reference(model, write_directory(tmp_path / "photos", scenes), 8, per_image=2)
    assert [row[2:] for row in read_mined_rows(tmp_path / "n")] == [row[2:] for row in expected]


@pytest.mark.parametrize("is_rising", [False, True])
def test_estimator_selects_a_bounded_superset_of_the_top(is_rising):
    scores = -np.sort(-np.random.default_rng(0).normal(size=(1000, 25)))
    scores += is_rising * np.arange(1000)[:, None]
    estimator = early_features.TopScoreEstimator()
    counts = np.array([estimator.count_likely_top(row, 1.0) for row in scores])
    assert counts.sum() < 3000
    top_counts = (scores >= np.sort(scores.ravel())[-1000]).sum(axis=1)
    assert is_rising or np.count_nonzero(top_counts > counts) < 20


def test_http_image_that_changes_before_extraction_fails(model, tmp_path, monkeypatch):
    monkeypatch.setattr(early_features, "MAX_IMAGES", 0)
    scenes = list(draw_people(3).values())
    responses = {"/a.jpg?id=0": [scenes[0]] * 2, "/a.jpg?id=1": [scenes[1], scenes[2]]}

    def get_response(request):
        return responses[request.path].pop(0) if request.command == "GET" else b""

    with serve_http(get_response) as base_url:
        (tmp_path / "list.txt").write_text("\n".join(base_url + path for path in responses))
        summary = fastpyr.mine(
            tmp_path / "list.txt", tmp_path / "n", top=4, per_image=2, model=model
        )
    assert ["changed" in cause for cause in summary.failures.values()] == [True]
    photos = write_directory(tmp_path / "photos", {"a.jpg": scenes[0]})
    expected = [row[2:] for row in mine_reference(model, photos, 4, per_image=2)]
    assert [row[2:] for row in read_mined_rows(tmp_path / "n")] == expected
