"""Synthetic scenes with labeled stick figures: data that needs no download."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

LABEL = "figure"
WIDTH = 400
HEIGHT = 300
ASPECT = 0.41
_CLUTTER_SHAPE_COUNT = 45
_FIGURE_PROBABILITY = 0.7  # for each of the columns into which a scene is divided


def draw_collection(directory: Path, count: int, seed: int, max_figures: int = 3) -> None:
    """Write `count` scenes as `images/*.jpg`, and their boxes as `labels.json` in COCO format."""
    (directory / "images").mkdir(parents=True, exist_ok=True)
    images = []
    annotations: list[dict[str, object]] = []
    for index in range(count):
        scene, boxes = draw_scene(np.random.default_rng([seed, index]), max_figures)
        name = f"scene{index:03}.jpg"
        scene.save(directory / "images" / name, quality=90)
        images.append({"id": index, "file_name": name, "width": WIDTH, "height": HEIGHT})
        for box in boxes:
            annotation = {"image_id": index, "category_id": 1, "bbox": box}
            annotations.append(annotation | {"id": len(annotations) + 1})
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": LABEL}]}
    (directory / "labels.json").write_text(json.dumps(coco), encoding="utf-8")


def draw_scene(rng: np.random.Generator, max_figures: int) -> tuple[Image.Image, list[list[float]]]:
    """Return a scene, and the x, y, width and height of each figure in it."""
    background = Image.fromarray(rng.integers(70, 220, (3, 4, 3), np.uint8))
    scene = background.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(scene)
    for _ in range(_CLUTTER_SHAPE_COUNT):
        corner = rng.uniform(-30, (WIDTH, HEIGHT))
        sides = rng.uniform(6, (50, 130))
        draw_shape = (canvas.ellipse, canvas.rectangle, canvas.line)[rng.integers(3)]
        color = _sample_color(rng)
        draw_shape([*corner, *(corner + sides)], fill=color, width=int(rng.integers(2, 9)))
    column_width = WIDTH / max(max_figures, 1)
    boxes = []
    for column_index in range(max_figures):
        if rng.random() < _FIGURE_PROBABILITY:
            height = rng.uniform(100, 230)
            width = ASPECT * height
            x = column_index * column_width + rng.uniform(0, column_width - width)
            y = rng.uniform(0, HEIGHT - height)
            _draw_figure(canvas, x + width / 2, y, height, rng)
            boxes.append([x, y, width, height])
    return scene.filter(ImageFilter.GaussianBlur(0.6)), boxes


def _sample_color(rng: np.random.Generator) -> tuple[int, ...]:
    return tuple(rng.integers(0, 256, 3).tolist())


def _draw_figure(
    canvas: ImageDraw.ImageDraw,
    center_x: float,
    top: float,
    height: float,
    rng: np.random.Generator,
) -> None:
    def to_pixels(*points: tuple[float, float]) -> list[tuple[float, float]]:
        return [(center_x + x * height, top + y * height) for x, y in points]

    shirt_color = _sample_color(rng)
    leg_color = _sample_color(rng)
    for side in -1, 1:
        foot_x = side * rng.uniform(0.04, 0.16)
        hand_x = side * rng.uniform(0.13, 0.19)
        leg = to_pixels((side * 0.045, 0.5), (foot_x, 1))
        arm = to_pixels((side * 0.1, 0.19), (hand_x, 0.52))
        canvas.line(leg, leg_color, round(0.08 * height))
        canvas.line(arm, shirt_color, round(0.055 * height))
    canvas.rounded_rectangle(to_pixels((-0.1, 0.16), (0.1, 0.54)), 0.04 * height, shirt_color)
    skin_color = np.multiply((255, 205, 165), rng.uniform(0.35, 1)).astype(int)
    canvas.ellipse(to_pixels((-0.06, 0), (0.06, 0.15)), tuple(skin_color.tolist()))
