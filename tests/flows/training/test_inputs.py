"""Training on images with signed URLs, and with names that are not UTF-8."""

import json
import logging
import os
import shutil
from urllib.parse import urlsplit

import pytest

import fastpyr
from fastpyr.storage.models.files import compute_model_fingerprint
from tests.helpers.rings import write_rings
from tests.helpers.servers import serve_http
from tests.helpers.sources import encode_image, make_noise_image, write_directory

SECRET = "s3cr3t-signature"
DPM_OPTIONS = {"kind": "dpm", "root_rounds": 1, "rounds": 1, "parts": 2, "per_image": 4}


@pytest.fixture
def signed_urls(rings):
    """The server returns each ring image only to a request that has the signature."""

    def get_response(request):
        url = urlsplit(request.path)
        if url.query != f"signature={SECRET}":
            return 403
        return (rings[0] / url.path.removeprefix("/")).read_bytes()

    with serve_http(get_response) as base_url:
        yield [f"{base_url}/{path.name}?signature={SECRET}" for path in sorted(rings[0].iterdir())]


def test_signed_urls_are_read_and_never_stored(
    train_rings, signed_urls, tmp_path, interrupt_after_saves, caplog
):
    expected = train_rings(output=tmp_path / "local.npz")
    with caplog.at_level(logging.INFO, "fastpyr"):
        with interrupt_after_saves(1):
            train_rings(signed_urls)
        checkpoint = (tmp_path / "model.npz.checkpoint").read_bytes()
        model = train_rings(signed_urls)
    assert compute_model_fingerprint(model) == compute_model_fingerprint(expected)
    assert SECRET not in f"{caplog.text} {model.recipe} {model.log}"
    assert SECRET.encode() not in checkpoint


def test_part_model_checkpoint_has_no_secret(rings, signed_urls, model_path, interrupt_after_saves):
    with interrupt_after_saves(1):
        fastpyr.train(signed_urls, model_path, labels=rings[1], **DPM_OPTIONS)
    checkpoint = model_path.with_name("model.npz.checkpoint").read_bytes()
    assert "0.png".encode("utf-32-le") in checkpoint
    assert SECRET.encode("utf-32-le") not in checkpoint


def test_non_utf8_names_train_and_resume(rings, tmp_path, interrupt_after_saves):
    name = os.fsdecode(b"caf\xe9")
    images = shutil.copytree(rings[0], tmp_path / name)
    contents = {
        f"{name}{index}.png": encode_image(make_noise_image(96, 128, index)) for index in range(3)
    }
    negatives = write_directory(tmp_path / "negatives", contents)
    output = tmp_path / f"{name}.npz"
    options = DPM_OPTIONS | {"labels": rings[1], "negatives": negatives}
    with interrupt_after_saves(1):
        fastpyr.train(images, output, **options)
    model = fastpyr.train(images, output, **options)
    assert all(entry["negatives"] for entry in model.log)
    assert compute_model_fingerprint(fastpyr.load_model(output)) == compute_model_fingerprint(model)


def test_each_source_pairs_with_its_own_labels(train_rings, rings, tmp_path, caplog):
    images, labels = write_rings(tmp_path / "more", 8, seed=1)
    with caplog.at_level(logging.WARNING, "fastpyr"):
        model = train_rings([rings[0], images], labels=[rings[1], labels], held_out=0.25)
    assert model.log[0]["positives"] == 2 * 15, "15 of 20 rings, and their mirror images"
    assert "does not name" not in caplog.text


def test_mined_set_images_are_read_with_their_query(train_rings, signed_urls, tmp_path, caplog):
    manifest = tmp_path / "urls.txt"
    manifest.write_text("\n".join(signed_urls))
    model = train_rings(output=tmp_path / "first.npz")
    fastpyr.mine(manifest, tmp_path / "mined", top=10, model=model)
    with caplog.at_level(logging.WARNING, "fastpyr"):
        model = train_rings(negatives=tmp_path / "mined")
    assert model.log[0]["new_negatives"] > 0
    assert "403" not in caplog.text


def test_cropped_positives_train_with_negatives(train_rings, rings, tmp_path):
    coco = json.loads(rings[1].read_text())
    crops = {}
    for image, annotation in zip(coco["images"], coco["annotations"], strict=True):
        x, y, side, _ = map(round, annotation["bbox"])
        pixels = fastpyr.read_image(rings[0] / image["file_name"])
        crops[image["file_name"]] = encode_image(pixels[y : y + side, x : x + side])
        image.update(width=side, height=side)
        annotation["bbox"] = [0, 0, side, side]
    (tmp_path / "crops.json").write_text(json.dumps(coco))
    noise = {f"{index}.png": encode_image(make_noise_image(96, 128, index)) for index in range(4)}
    model = train_rings(
        write_directory(tmp_path / "crops", crops),
        labels=tmp_path / "crops.json",
        negatives=write_directory(tmp_path / "negatives", noise),
    )
    assert model.log[0]["positives"] == 2 * 10
