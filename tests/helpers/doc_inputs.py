"""The inputs that a reader brings to some pages of the manual."""

import json
import shutil
from pathlib import Path

import pandas as pd

import fastpyr


def copy_photos(directory):
    shutil.copytree(directory / "test" / "images", directory / "photos")


def write_review(directory):
    """Mark each figure of `unlabeled`, as a reader does in the browser."""
    coco = json.loads((directory / "unlabeled" / "labels.json").read_text())
    names = {image["id"]: image["file_name"] for image in coco["images"]}
    marks = [
        {
            "image": names[annotation["image_id"]],
            "location": str(directory / "unlabeled" / "images" / names[annotation["image_id"]]),
            "label": "figure",
            "box": annotation["bbox"],
            "mark": "object",
        }
        for annotation in coco["annotations"]
    ]
    review = {"format": "fastpyr-review", "version": 1, "marks": marks}
    (directory / "hard-review.json").write_text(json.dumps(review))


def write_pytorch_model(directory):
    import torch

    class BoxRegressor(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(3, 5)

        def forward(self, rgb):
            values = self.head(rgb.float().mean((0, 1))).abs()[None]
            return values[:, :4], values[:, 4]

    example = torch.zeros((300, 400, 3), dtype=torch.uint8)
    torch.export.save(torch.export.export(BoxRegressor(), (example,)), directory / "people.pt2")


INPUT_WRITERS = {
    "README.md": copy_photos,
    "docs/how-to/review.md": write_review,
    "docs/how-to/own-model.md": write_pytorch_model,
}


def write_docstring_inputs(code, sample_directory):
    """Write the files that the docstring example `code` reads, into the working directory."""
    Path("photos").mkdir()
    for index in range(3):
        shutil.copy(sample_directory / "test" / "images" / f"scene{index:03}.jpg", "photos")
    for name in "photo.jpg", "street.jpg", "photos/street.jpg":
        shutil.copy("photos/scene000.jpg", name)
    shutil.copy(sample_directory / "test" / "labels.json", "labels.json")
    shutil.copytree("photos", "background")
    table = pd.DataFrame({"path": sorted(map(str, Path("photos").iterdir())), "camera": "north"})
    table.to_parquet("photos.parquet")
    if "fastpyr.detect" not in code:
        for name in "out", "old", "new":
            if f'"{name}"' in code:
                fastpyr.detect(table, name)
    if "open_pyramids" in code:
        fastpyr.cache("photos", "photos.zarr", model="pedestrian")
    if "dataset/data.yaml" in code:
        fastpyr.export("out", "dataset", format="yolo", scores=False)
