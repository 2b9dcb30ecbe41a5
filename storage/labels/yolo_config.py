"""What a YOLO data set declares about itself: class names, keypoints, splits and image lists."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import yaml

from fastpyr.errors import InputError
from fastpyr.storage.io import urls
from fastpyr.storage.io.images import SUFFIXES
from fastpyr.storage.labels.builder import LabelsBuilder
from fastpyr.storage.labels.names import IMAGE_SUFFIX
from fastpyr.storage.labels.paths import LabelPath

YAML_SUFFIXES = (".yaml", ".yml")
NAME_LISTS = ("classes.txt", "obj.names", "classes.names")
CONFIG_NAMES = (*NAME_LISTS, "data.yaml", "data.yml", "dataset.yaml", "dataset.yml")
SPLIT_KEYS = ("train", "val", "valid", "validation", "minival")
MAX_CONFIG_DEPTH = 2  # directories above the labels in which to look for a configuration


@dataclass(frozen=True)
class YoloConfig:
    class_names: dict[int, str] = field(default_factory=dict)
    keypoint_value_count: int = 0  # the numbers that follow each box
    root: str = ""  # the `path` key
    splits: tuple[str, ...] = ()  # directories of images, or text files that list images
    test_splits: tuple[str, ...] = ()  # their labels may be withheld


@dataclass
class YoloFiles:
    """The files of a data set's splits."""

    root: LabelPath
    label_files: dict[str, LabelPath] = field(default_factory=dict)  # by path
    image_files: dict[str, LabelPath] = field(default_factory=dict)  # by the path of their labels


def get_class_name(index: float, class_names: dict[int, str]) -> str:
    """Return the name of a class, or its index as text if there are no `class_names`."""
    if index % 1 or index < 0:
        raise ValueError(f"a class index must be an integer from 0; got {index:g}")
    if not class_names:
        return str(int(index))
    if index not in class_names:
        raise ValueError(f"there is no class {index:g} among {len(class_names)} names")
    return class_names[int(index)]


def read_name_list(path: LabelPath, first_index: int = 0) -> dict[int, str]:
    """Read a file that has one class name on each line."""
    lines = (line.strip() for line in path.read_text().splitlines())
    return dict(enumerate(filter(None, lines), first_index))


def read_yolo_config(path: LabelPath, builder: LabelsBuilder) -> YoloConfig:
    with builder.translate_errors(path):
        if path.suffix not in YAML_SUFFIXES:
            return YoloConfig(read_name_list(path))
        try:
            # BaseLoader keeps every scalar as text: a class may be called "no" or "007".
            document = yaml.load(path.read_text(), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from None
        if not isinstance(document, dict):
            return YoloConfig()
        settings = {key.lower(): value for key, value in document.items() if value != "null"}
        keypoint_shape = settings.get("kpt_shape")
        return YoloConfig(
            _parse_class_names(settings.get("names", [])),
            prod(map(int, _as_list(keypoint_shape))) if keypoint_shape else 0,
            settings.get("path", "").strip(),
            _get_splits(settings, SPLIT_KEYS),
            _get_splits(settings, ["test"]),
        )


def _get_splits(settings: dict[str, Any], keys: Iterable[str]) -> tuple[str, ...]:
    split_lists = (_as_list(settings[key]) for key in keys if settings.get(key))
    return tuple(dict.fromkeys(split.strip() for splits in split_lists for split in splits))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parse_class_names(names: Any) -> dict[int, str]:
    if isinstance(names, str):
        raise ValueError("`names` must be a list or a mapping")
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return {int(index): name.strip() for index, name in pairs}


def find_yolo_config(directory: LabelPath, builder: LabelsBuilder) -> YoloConfig:
    """Return the nearest class names and keypoint shape of the label files in `directory`."""
    config = YoloConfig()
    for paths in _iterate_config_candidates(directory, builder.root):
        candidates = [read_yolo_config(path, builder) for path in paths]
        named = [candidate for candidate in candidates if candidate.class_names]
        if not config.class_names and named:
            if any(candidate.class_names != named[0].class_names for candidate in named):
                raise InputError(
                    f"{', '.join(map(str, paths))} list different classes; give one YAML as labels"
                )
            config = named[0]
        for candidate in candidates:
            if candidate.keypoint_value_count and candidate.class_names in ({}, config.class_names):
                config = replace(config, keypoint_value_count=candidate.keypoint_value_count)
        if config.class_names and config.keypoint_value_count:
            break
    return config


def _iterate_config_candidates(directory: LabelPath, root: LabelPath) -> Iterator[list[LabelPath]]:
    """Yield groups of equal precedence. Above `root`, other names may be another data set's."""
    depth = 0
    while True:
        is_inside_root = f"{directory.text}/".startswith(f"{root.text}/")
        if not is_inside_root and depth > MAX_CONFIG_DEPTH:
            return
        yield from ([directory / name] for name in CONFIG_NAMES if (directory / name).is_readable())
        if is_inside_root:
            paths = directory.list_files((".names", *YAML_SUFFIXES), recursive=False)
            yield [path for path in paths if path.name not in CONFIG_NAMES]
        if directory.parent.text == directory.text:
            return
        directory = directory.parent
        depth += 1


def list_split_files(path: LabelPath, config: YoloConfig) -> YoloFiles:
    """Return the files of the splits that the YAML at `path` declares.

    Where its paths are stale, as after a move to another machine, no file is returned.
    """
    roots = [path.parent]
    if config.root:
        roots = [path.parent / config.root, path.parent / "datasets" / config.root, path.parent]
        if not path.is_remote:  # Ultralytics resolves `path` against the working directory
            roots.insert(1, LabelPath(urls.to_absolute_url(config.root)))
    for root in roots:
        dataset = YoloFiles(root)
        for split in config.splits + config.test_splits:
            is_test = split not in config.splits
            # Roboflow writes "../train/images" for a directory beside the YAML.
            for name in dict.fromkeys((split.removeprefix("../"), split)):
                if _add_split(dataset, root / name, is_test):
                    break
        if dataset.label_files:
            return dataset
    return YoloFiles(next((root for root in roots if root.is_directory()), path.parent))


def _add_split(dataset: YoloFiles, split: LabelPath, is_test: bool) -> bool:
    """Add a directory of images or an image list, and return whether it has any file."""
    if split.suffix == ".txt" and split.is_file():
        lines = [line.strip() for line in split.read_text().splitlines()]
        images = [
            (split.parent if line.startswith("./") else dataset.root) / line
            for line in filter(None, lines)
        ]
        label_files = [path for path in map(_get_label_file, images) if path.is_file()]
        if not label_files:
            images = [image for image in images if image.is_file()]
    else:
        images = split.list_files(tuple(SUFFIXES))
        label_files = _get_label_file(split / "image.jpg").parent.list_files((".txt",))
        # The labels of a nested `images` directory are beside it.
        nested = (image for image in images if "/images/" in f"/{image.get_relative_name(split)}")
        label_files += filter(LabelPath.is_file, map(_get_label_file, nested))
    dataset.label_files |= {path.text: path for path in label_files}
    if label_files or not is_test:
        dataset.image_files |= {_get_label_file(image).text: image for image in images}
    return bool(images or label_files)


def _get_label_file(image: LabelPath) -> LabelPath:
    """Apply Ultralytics' rule: the last `images` directory becomes `labels`."""
    path = "/labels/".join(image.url.rsplit("/images/", 1))
    return LabelPath(f"{IMAGE_SUFFIX.sub('', path)}.txt")
