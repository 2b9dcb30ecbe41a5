"""Small image collections in every form that a source takes."""

import io
import tarfile
import zipfile

import numpy as np
import pandas as pd
from PIL import Image

from fastpyr.flows.scenes import draw_scene


def make_noise_image(height=24, width=32, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encode_image(image, format="PNG", **options):
    """Return an array or a Pillow image as the bytes of a file."""
    file = io.BytesIO()
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    image.save(file, format, **options)
    return file.getvalue()


def write_directory(directory, contents):
    for name, data in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    return directory


def write_tar(path, contents, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def write_zip(path, contents, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return path


def read_people_photos(data, count):
    """Return names and bytes of distinct small JPEG photos of people."""
    contents = {}
    for path in sorted((data / "inria" / "test" / "images").iterdir())[:count]:
        image = Image.open(path)
        image.thumbnail((320, 320))
        contents[f"{path.stem}.jpg"] = encode_image(image, "JPEG", quality=90)
    return contents


def draw_people(count):
    """Return names and bytes of distinct 320x240 JPEG scenes, which need no shared data."""
    contents = {}
    for index in range(count):
        scene, _ = draw_scene(np.random.default_rng([7, index]), 3)
        scene.thumbnail((320, 320))
        contents[f"scene{index:03}.jpg"] = encode_image(scene, "JPEG", quality=90)
    return contents


def read_result_table(output, dataset="detections"):
    """Return a dataset of a result as pandas reads it, sorted by image."""
    rows = pd.read_parquet(f"{output}/{dataset}")
    return rows.sort_values("image", kind="stable", ignore_index=True)
