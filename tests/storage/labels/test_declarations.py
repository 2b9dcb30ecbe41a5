"""Readers follow what a file declares, and match labels to images by the data set's layout."""

import json
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from fastpyr.errors import InputError
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.labels.read import read_labels
from fastpyr.storage.labels.summary import describe_labels
from tests.helpers.servers import serve_http

SIZE = (100, 200)
BOX = [20, 10, 40, 60]
ROLES = ("labels", "images")
YOLO = "0 0.2 0.4 0.2 0.6"
CORNERS = 'xtl="20" ytl="10" xbr="60" ybr="70"'
KITTI = "person 0 0 0 20 10 60 70 1 1 1 1 1 1 0\n"
MASK = np.zeros(SIZE, np.uint8, order="F")
MASK[10:70, 20:60] = np.tri(60, 40)
RLE = {"size": SIZE, "counts": coco_mask.encode(MASK)["counts"].decode()}
PERCENT_BOX = {"x": 10, "y": 10, "width": 20, "height": 60}


def format_coco(image=None, **annotation):
    return json.dumps(
        {
            "images": [{"id": 1} | (image or {"file_name": "a.jpg"})],
            "annotations": [{"image_id": 1, "category_id": 1, "bbox": BOX} | annotation],
            "categories": [{"id": 1, "name": "person"}],
        }
    )


def format_voc(content, label="person"):
    return f"<annotation><object><name>{label}</name>{content}</object></annotation>"


def build_studio_task(url="/data/upload/3/0a1b2c3d-a.jpg", **value):
    size = {"original_width": 200, "original_height": 100}
    result = size | {"id": "r", "value": {"rectanglelabels": ["person"]} | value}
    return {"data": {"image": url}, "annotations": [{"result": [result]}]}


def format_cvat_task(task_id, source, start, stop, step=1):
    return (
        f"<task><id>{task_id}</id><source>{source}</source><start_frame>{start}</start_frame>"
        f"<stop_frame>{stop}</stop_frame><frame_filter>step={step}</frame_filter></task>"
    )


def format_cvat_track(task_id, frame):
    return f'<track task_id="{task_id}" label="person"><box frame="{frame}" {CORNERS}/></track>'


def match_boxes(labels, directory, names, kind="image"):
    """Return the boxes by name, for the images `names` of a directory or a video."""
    urls = {name: directory / name if kind == "image" else directory for name in names}
    refs = [ImageRef(name, str(url), kind, size=SIZE) for name, url in urls.items()]
    annotations = labels.match_refs(refs).group_by_image("person")
    return {name: objects.boxes.round(6).tolist() for name, objects in annotations.items()}


VOC_BOX = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
VOC_ROTATION = (
    "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
)
GROUPED_SHAPES = [
    {"label": "person", "group_id": 0, "points": points}
    for points in ([[20, 10], [30, 20]], [[50, 60], [60, 70]])
]
GROUPED_POLYGONS = "".join(
    f'<polygon label="person" group_id="2" points="{points}"/>'
    for points in ("20,10;30,20", "50,60;60,70")
)
CASES = {
    "open_images": {
        "s.csv": "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\na,person,.1,.3,.1,.7,-1",
        "names.csv": "/m/01,Person\n",
    },
    "retinanet": {"s.csv": "x/b.jpg,,,,,\nimages/a.jpg,20,10,60,70,person\n"},
    "retinanet_semicolons": {"s.csv": "a.jpg;20,0;10;60;70;person;\n"},
    "csv_image_size": {"s.csv": "image,label,width,height,x,y,w,h\na,person,200,100,20,10,40,60"},
    "csv_box_size": {"s.csv": "image,label,x1,y1,x2,y2,width,height\na,person,20,10,60,70,40,60"},
    "csv_centers": {"s.csv": "image,label,x_center,y_center,w,h\na,person,.2,.4,.2,.6"},
    "csv_corners_and_center": {
        "s.csv": "image,label,xmin,ymin,xmax,ymax,x,y\na,person,20,10,60,70,40,40"
    },
    "csv_quadrilateral": {
        "s.csv": "image,label,x1,y1,x2,y2,x3,y3,x4,y4\na,person,20,30,50,10,60,50,30,70"
    },
    "open_images_descriptions": {
        "s.csv": "ImageID,LabelName,XMin,XMax,YMin,YMax\na,/m/01,.1,.3,.1,.7\na,/m/02,0,1,0,1",
        "class-descriptions-boxable.csv": "/m/02,Car\n/m/01,Person\n",
    },
    "voc_rolabelimg": {
        "a.xml": format_voc(
            "<robndbox><cx>40</cx><cy>40</cy><w>60</w><h>40</h><angle>1.57079632679</angle>"
            "</robndbox>"
        )
    },
    "yolo_keypoints_without_names": {
        "data.yaml": "nc: 1\nkpt_shape: [2, 2]",
        "labels/classes.txt": "person",
        "labels/a.txt": f"{YOLO} .9 .9 .1 .1",
    },
    "yolo_oriented_box": {"classes.txt": "person", "a.txt": "0 .1 .1 .3 .1 .3 .7 .1 .7"},
    "yolo_class_directory": {"classes.txt": "person", "planes/a.txt": YOLO},
    "csv_resized": {
        "s.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\na,400,200,person,40,20,120,140"
    },
    "coco_rotation": {"s.json": format_coco(bbox=[10, 20, 60, 40], attributes={"rotation": 90})},
    "coco_polygons": {"s.json": format_coco(bbox=[], segmentation=[[20, 10, 25, 20], [60, 70]])},
    "coco_rle": {"s.json": format_coco(bbox=None, segmentation=RLE)},
    "coco_captions": {
        "captions.json": '{"images": [], "annotations": [{"caption": "A"}]}',
        "a.json": "{}",
        "s.json": format_coco(),
        "z.json": "[]",
    },
    "coco_repeated": {"instances.json": format_coco(), "keypoints.json": format_coco()},
    "voc_rotation": {"a.xml": format_voc(VOC_BOX.format(11, 21, 70, 60) + VOC_ROTATION)},
    "voc_fractions": {"a.xml": format_voc(VOC_BOX.format(0.1, 0.1, 0.3, 0.7))},
    "labelme_group": {"a.json": json.dumps({"imagePath": "a.jpg", "shapes": GROUPED_SHAPES})},
    "cvat_group": {
        "s.xml": f'<annotations><image name="a">{GROUPED_POLYGONS}</image></annotations>'
    },
    "studio": {"s.json": json.dumps([build_studio_task(**PERCENT_BOX)])},
    "studio_rotation": {
        "s.json": json.dumps([build_studio_task(x=30, y=10, width=30, height=40, rotation=90)])
    },
    "studio_local_file": {
        "s.json": json.dumps(build_studio_task("/data/local-files/?d=images/a.jpg", **PERCENT_BOX))
    },
    "studio_min": {
        "s.json": json.dumps(
            [{"image": "s3://b/a.jpg", "label": [PERCENT_BOX | {"rectanglelabels": ["person"]}]}]
        )
    },
    "yolo_keypoints": {
        "data.yml": "names: [person]\nkpt_shape: [2, 2]",
        "labels/a.txt": f"{YOLO} .9 .9 .1 .1",
    },
    "yolo_undeclared_keypoints": {"classes.txt": "person", "a.txt": f"{YOLO} .9 .9 2 0 0 0"},
    "yolo_track_id": {"classes.txt": "person", "a.txt": f"{YOLO} 0.9 7"},
    "yolo_lists_and_captions": {
        "classes.txt": "person",
        "labels/a.txt": YOLO,
        "split1.txt": "images/a.jpg",
        "captions/a.txt": "2 people and 1 dog",
    },
    "kitti_calibration": {
        "label_2/a.txt": KITTI,
        "camera/a.txt": "R0_rect: 1 0 0 0 1 0 0 0 1",
        "planes/a.txt": "0 1 0 2",
    },
}


@pytest.mark.parametrize("case", CASES)
def test_declared_box_is_read(read_files, tmp_path, case):
    assert match_boxes(read_files(CASES[case]), tmp_path / "images", ["a.jpg"]) == {"a.jpg": [BOX]}


@pytest.mark.parametrize(
    ("encoding", "label"), [("gb2312", "行人"), ("Shift_JIS", "歩行者"), ("cp1252", "piéton")]
)
def test_xml_is_decoded_as_declared(read_files, encoding, label):
    declaration = f"<?xml version='1.0' encoding='{encoding}'?>"
    text = declaration + format_voc(VOC_BOX.format(1, 1, 9, 9), label)
    assert read_files({"a.xml": text}, encoding).classes == (label,)


@pytest.mark.parametrize(
    "config",
    [
        "path: ../set\nval: images/val",
        "path: /stale\nval: ../set/images/val",
        "path: ../set\nval: [list.txt]\ntest:",
    ],
)
def test_named_yaml_locates_its_own_files(read_files, tmp_path, config):
    files = {
        "config/people.yaml": f"{config}\nnames: [person]",
        "config/data.yaml": "names: [car]",
        "set/list.txt": "./images/val/a.jpg\nimages/val/b.jpg\n",
        "set/labels/val/a.txt": YOLO,
        "set/labels/train/b.txt": YOLO,
        "set/images/val/a.jpg": "",
        "set/images/val/b.jpg": "",
    }
    labels = read_files(files, source="config/people.yaml")
    boxes = match_boxes(labels, tmp_path / "set/images/val", ["a.jpg", "b.jpg", "unlisted.jpg"])
    assert boxes == {"a.jpg": [BOX], "b.jpg": []}


@pytest.mark.parametrize("layout", ["{role}/{split}", "{split}/{role}"])
@pytest.mark.parametrize("splits", [("train", "val"), ("day", "night")])
def test_labels_of_another_split_are_not_used(read_files, tmp_path, layout, splits):
    first, second = (layout.format(role="labels", split=split) for split in splits)
    files = {f"{first}/{name}.txt": "0 .5 .5 .1 .1" for name in "ab"}
    labels = read_files(files | {f"{second}/b.txt": YOLO, "classes.txt": "person"})
    directory = tmp_path / layout.format(role="images", split=splits[1])
    assert match_boxes(labels, directory, ["a.jpg", "b.jpg"]) == {"a.jpg": [], "b.jpg": [BOX]}


@pytest.mark.parametrize("layout", ["{role}/{subset}", "{subset}/{role}"])
def test_labels_of_sibling_image_are_not_used(read_files, tmp_path, layout):
    day_labels, day_images = (layout.format(role=role, subset="day") for role in ROLES)
    night_images = tmp_path / layout.format(role="images", subset="night")
    labels = read_files({f"{day_labels}/a.txt": YOLO, "classes.txt": "person"})
    assert match_boxes(labels, night_images, ["a.jpg"]) == {"a.jpg": [BOX]}
    labels = read_files({f"{day_images}/a.jpg": ""})
    assert match_boxes(labels, tmp_path / "resized", ["a.jpg"]) == {"a.jpg": [BOX]}
    with pytest.raises(InputError, match="labels none of these images"):
        match_boxes(labels, night_images, ["a.jpg"])


def test_yolo_test_split_without_labels_is_unlabelled(read_files):
    files = dict.fromkeys(["images/train/a.jpg", "images/empty/b.jpg", "images/test/c.jpg"], "")
    files["labels/train/a.txt"] = YOLO
    files["data.yaml"] = "train: [images/train, images/empty]\ntest: images/test\nnames: [person]"
    assert read_files(files, source="data.yaml").images == ["images/train/a", "images/empty/b"]


def test_yolo_polygon_at_border_is_not_keypoints(read_files):
    rows = "0 .1 .1 .3 .1 .3 .7\n0 .2 .5 .4 .6 .4 .9 0 .9 0 1"
    boxes = read_files({"a.txt": rows}).match_images({"a": SIZE}).annotations.boxes
    np.testing.assert_allclose(boxes, [BOX, [0, 50, 80, 50]])


def test_mot_class_is_read_without_visibility(read_files):
    labels = read_files({"gt.txt": "1,1,21,11,40,60,1,1\n1,2,21,11,40,60,1,3"})
    assert labels.count_boxes() == {"person": 1, "car": 1}


def test_split_without_label_files_is_rejected(read_files, tmp_path):
    labels = read_files({"labels/train/a.txt": YOLO})
    with pytest.raises(InputError, match="labels none of these images"):
        match_boxes(labels, tmp_path / "images/val", ["a.jpg"])


@pytest.mark.parametrize("pattern", ["{}/_annotations.json", "annotations/instances_{}.json"])
def test_coco_splits_may_repeat_image_names(read_files, tmp_path, pattern):
    files = {pattern.format("train"): format_coco(bbox=[1, 2, 3, 4])}
    labels = read_files(files | {pattern.format("val"): format_coco()})
    assert match_boxes(labels, tmp_path / "val", ["a.jpg"]) == {"a.jpg": [BOX]}


def test_cvat_subsets_may_repeat_image_names(read_files, tmp_path):
    images = '<image name="a.jpg" subset="Train"/>'
    images += f'<image name="a.jpg" subset="Test"><box label="person" {CORNERS}/></image>'
    labels = read_files({"s.xml": f"<annotations>{images}</annotations>"})
    assert match_boxes(labels, tmp_path / "images/Test", ["a.jpg"]) == {"a.jpg": [BOX]}


def test_cvat_project_has_frame_ranges_and_offsets(read_files, tmp_path):
    tasks = format_cvat_task(1, "first.mp4", 0, 9) + format_cvat_task(2, "second.mp4", 2, 6, 2)
    tracks = format_cvat_track(1, 0) + format_cvat_track(2, 14)
    metadata = f"<meta><project><tasks>{tasks}</tasks></project></meta>"
    labels = read_files({"s.xml": f"<annotations>{metadata}{tracks}</annotations>"})
    frames = [f"{number:06}" for number in range(1, 11)]
    boxes = match_boxes(labels, tmp_path / "second.mp4", frames, "video")
    assert boxes == {"000003": [], "000005": [BOX], "000007": []}


@pytest.mark.parametrize("is_project", [False, True])
def test_cvat_videos_have_separate_frames(read_files, tmp_path, is_project):
    tasks = [format_cvat_task(index, f"{index}.mp4", 0, 1) for index in range(2)]
    tracks = [format_cvat_track(index, frame=index) for index in range(2)]
    if is_project:
        tasks, tracks = ["".join(tasks)], ["".join(tracks)]
    files = {
        f"{index}.xml": f"<annotations><meta>{task}</meta>{track}</annotations>"
        for index, (task, track) in enumerate(zip(tasks, tracks, strict=True))
    }
    boxes = match_boxes(read_files(files), tmp_path / "1.mp4", ["000001", "000002"], "video")
    assert boxes == {"000001": [], "000002": [BOX]}


def test_yolo_label_file_name_may_differ_in_case(read_files, tmp_path):
    files = {"data.yaml": "val: images\nnames: [person]", "images/a.jpg": "", "labels/A.TXT": YOLO}
    labels = read_files(files, source="data.yaml")
    assert match_boxes(labels, tmp_path / "images", ["a.jpg"]) == {"a.jpg": [BOX]}


def test_mot_files_are_sequences_with_their_own_frames(read_files, tmp_path):
    rows = "".join(f"{frame},1,21,11,40,60,1,1,1\n" for frame in (1, 3, 7))
    labels = read_files({"gt/day.txt": "2,1,5,5,5,5\n", "gt/night.txt": rows})
    frames = [f"img1/{number:06}.jpg" for number in range(1, 10)]
    boxes = match_boxes(labels, tmp_path / "night", frames)
    assert boxes == {frames[0]: [BOX], frames[2]: [BOX], frames[4]: [], frames[6]: [BOX]}


def test_label_studio_tasks_without_a_submission_are_unlabelled(read_files):
    annotations = {"new": [], "skipped": [{"was_cancelled": True}], "empty": [{"result": []}]}
    tasks = [{"data": {"image": name}, "annotations": annotations[name]} for name in annotations]
    assert read_files({"s.json": json.dumps(tasks)}).images == ["empty"]


def test_lvis_ignores_images_that_are_not_verified_for_a_class(read_files):
    document = json.loads(format_coco())
    lists = {"a": ([], []), "absent": ([1], []), "unknown": ([], []), "partial": ([], [1])}
    document["images"] = [
        {"id": index, "coco_url": f"http://host/val/{name}.jpg"}
        | {"neg_category_ids": absent, "not_exhaustive_category_ids": incomplete}
        for index, (name, (absent, incomplete)) in enumerate(lists.items(), 1)
    ]
    document["annotations"].append(document["annotations"][0] | {"image_id": 4})
    labels = read_files({"s.json": json.dumps(document)})
    annotations = labels.match_images(dict.fromkeys(lists, SIZE)).group_by_image("person")
    regions = {name: objects.region.tolist() for name, objects in annotations.items()}
    assert regions == {"a": [False], "absent": [], "unknown": [True], "partial": [False, True]}


def test_signed_url_is_read_and_not_shown():
    def get_response(request):
        return format_coco().encode() if request.path == "/s.json?key=secret" else 404

    with serve_http(get_response) as url:
        summary = describe_labels(f"{url}/s.json?key=secret")
    assert (summary["path"], summary["format"]) == (f"{url}/s.json", "COCO")
    assert summary["classes"]["person"]["height_min_median_max"] == [60, 60, 60]


@pytest.mark.parametrize("source", ["set/data.yaml", "set/labels"])
def test_yolo_dataset_is_read_over_http(read_files, tmp_path, source):
    files = {"set/data.yaml": "val: images/val\nnames: [person]", "set/labels/val/a b.txt": YOLO}
    read_files(files)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            labels = read_labels(f"http://127.0.0.1:{server.server_port}/{source}")
        finally:
            server.shutdown()
    assert match_boxes(labels, tmp_path, ["a b.jpg"]) == {"a b.jpg": [BOX]}
