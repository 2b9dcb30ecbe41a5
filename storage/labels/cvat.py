"""CVAT's XML for images and for video, exported from a job, a task or a project."""

import re
from dataclasses import dataclass, replace
from xml.etree.ElementTree import Element

from fastpyr.storage.labels.builder import MAX_FRAME_COUNT, LabelsBuilder
from fastpyr.storage.labels.values import (
    Box,
    enclose_ellipse,
    enclose_points,
    enclose_rotated_box,
    parse_box,
    parse_corners,
    parse_flag,
    parse_number,
    parse_numbers,
)
from fastpyr.storage.labels.xml_files import parse_xml

SHAPES_WITH_AREA = ("box", "polygon", "ellipse", "mask")
FRAME_NAME = re.compile(r"frame_(\d{6,})(?:\.png)?", re.IGNORECASE)


@dataclass(frozen=True)
class _Task:
    """What the file's metadata declares about one task or job."""

    video_name: str
    directory: str  # distinguishes the frames of a project's tasks; empty for a single task
    frames: range | None  # the annotated frames of the video, counted from 0
    frame_offset: int  # a project numbers the frames of a subset's tasks consecutively
    height: str | None
    width: str | None

    def get_frame_alias(self, frame: int) -> str:
        """Return the name that the frame has in a video source, which counts from 1."""
        return f"{self.video_name}/{frame + 1:06d}".removeprefix("/")

    def add_frame(self, builder: LabelsBuilder, frame: int) -> int:
        name = f"{self.directory}/frame_{frame:06d}"
        return builder.get_or_add_image(name, self.height, self.width, self.get_frame_alias(frame))


def read_cvat(builder: LabelsBuilder) -> None:
    root = parse_xml(builder.path, "annotations")
    builder.corner_origin = 0
    builder.context = "meta"
    for name in root.iterfind("meta//labels/label/name"):
        builder.add_class(name.text or "")
    tasks = _parse_tasks(root)
    builder.context = ""
    if len(tasks) > 1 and _has_frame_numbers_per_task(root, tasks):
        tasks = {task_id: replace(task, frame_offset=0) for task_id, task in tasks.items()}
    if images := root.findall("image"):
        _add_images(builder, images, tasks)
    else:
        _add_declared_frames(builder, tasks)
    for builder.line, track in enumerate(root.iterfind("track"), 1):
        task = _get_task(tasks, track)
        for shape in track:
            if shape.tag in SHAPES_WITH_AREA and not parse_flag(shape.get("outside")):
                frame = int(shape.attrib["frame"]) - task.frame_offset
                if task.frames is not None and not task.frames.start <= frame < task.frames.stop:
                    raise ValueError(
                        f"frame {shape.get('frame')} is outside the task's frames, "
                        f"{task.frames.start} to {task.frames.stop - 1}"
                    )
                _add_shape(builder, task.add_frame(builder, frame), shape, track)


def _parse_tasks(root: Element) -> dict[str, _Task]:
    """Return the tasks by id. A file without metadata has one task with no declared frames."""
    elements = root.findall("meta//task") or root.findall("meta/job") or [Element("task")]
    tasks = {}
    frame_offset = 0
    previous_subset = None
    for element in elements:
        if element.findtext("subset") != previous_subset:
            frame_offset = 0
            previous_subset = element.findtext("subset")
        frames = _parse_frame_range(element)
        video_name = element.findtext("source") or root.findtext("meta/source") or ""
        directory = ""
        if len(elements) > 1:
            video_name = video_name or element.findtext("name") or ""
            directory = video_name
        size = element.find("original_size")
        if size is None:
            size = next(root.iterfind("meta/original_size"), Element("original_size"))
        tasks[element.findtext("id", "")] = _Task(
            video_name,
            directory,
            frames,
            frame_offset,
            size.findtext("height"),
            size.findtext("width"),
        )
        if frames is not None:
            frame_offset += frames.start + frames.step * len(frames)
    return tasks


def _has_frame_numbers_per_task(root: Element, tasks: dict[str, _Task]) -> bool:
    """Return whether each task counts from 0, as in a file that was merged from tasks' exports."""
    return any(
        int(shape.attrib["frame"]) < _get_task(tasks, track).frame_offset
        for track in root.iterfind("track")
        for shape in track.iterfind("*[@frame]")
    )


def _parse_frame_range(task: Element) -> range | None:
    start = int(task.findtext("start_frame") or 0)
    step_match = re.search(r"step\s*=\s*([1-9]\d*)", task.findtext("frame_filter", ""))
    step = int(step_match[1]) if step_match else 1
    size = int(task.findtext("size") or 0)
    stop_frame = int(task.findtext("stop_frame") or 0)
    if not stop_frame and not size:
        return None
    stop = stop_frame + 1 if stop_frame else start + size * step
    if (stop - start) // step > MAX_FRAME_COUNT:
        raise ValueError(f"a task may have at most {MAX_FRAME_COUNT:,} frames; got {start}-{stop}")
    return range(start, stop, step)


def _get_task(tasks: dict[str, _Task], element: Element) -> _Task:
    if len(tasks) == 1:
        return next(iter(tasks.values()))
    if element.attrib["task_id"] not in tasks:
        raise ValueError(f"task_id {element.get('task_id')} is not defined in the file")
    return tasks[element.attrib["task_id"]]


def _add_declared_frames(builder: LabelsBuilder, tasks: dict[str, _Task]) -> None:
    if len({task.directory for task in tasks.values()}) < len(tasks):
        raise ValueError("two tasks have the same video name; export each task separately")
    if sum(len(task.frames or ()) for task in tasks.values()) > MAX_FRAME_COUNT:
        raise ValueError(f"a project may have at most {MAX_FRAME_COUNT:,} frames")
    for task in tasks.values():
        for frame in task.frames or ():
            task.add_frame(builder, frame)


def _add_images(builder: LabelsBuilder, images: list[Element], tasks: dict[str, _Task]) -> None:
    has_repeated_names = len({element.get("name") for element in images}) < len(images)
    for builder.line, element in enumerate(images, 1):
        name = element.attrib["name"]
        alias = ""
        if frame_name := FRAME_NAME.fullmatch(name):
            task = _get_task(tasks, element)
            alias = task.get_frame_alias(int(frame_name[1]) - task.frame_offset)
        if has_repeated_names:
            name = f"{element.get('subset', '')}/{name}"
        image = builder.add_image(name, element.get("height"), element.get("width"), alias)
        for shape in element:
            if shape.tag in SHAPES_WITH_AREA:
                _add_shape(builder, image, shape, shape)


def _add_shape(builder: LabelsBuilder, image: int, shape: Element, owner: Element) -> None:
    """Add `shape`. Its `owner`, which has the label and group, is its track or itself."""
    flags = {flag.get("name", "").lower(): flag.text for flag in shape.iterfind("attribute")}
    builder.add_box(
        image,
        owner.attrib["label"],
        _enclose_shape(shape),
        ignore=parse_flag(flags.get("difficult")) or parse_flag(flags.get("ignore")),
        region=parse_flag(flags.get("iscrowd")) or parse_flag(flags.get("is_crowd")),
        group=int(owner.get("group_id") or 0) or None,
    )


def _enclose_shape(shape: Element) -> Box:
    def get_attributes(*names: str) -> list[float]:
        return parse_numbers([shape.attrib[name] for name in names])

    if shape.tag == "polygon":
        return enclose_points([point.split(",") for point in shape.attrib["points"].split(";")])
    if shape.tag == "mask":
        return parse_box(get_attributes("left", "top", "width", "height"))
    degrees = parse_number(shape.get("rotation") or 0)
    if shape.tag == "ellipse":
        return enclose_ellipse(get_attributes("cx", "cy"), get_attributes("rx", "ry"), degrees)
    return enclose_rotated_box(parse_corners(get_attributes("xtl", "ytl", "xbr", "ybr")), degrees)
