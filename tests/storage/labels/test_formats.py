import json

import numpy as np
import pytest

from fastpyr.errors import InputError
from fastpyr.storage.labels.read import read_labels

COCO = {
    "images": [{"id": 7, "file_name": "a.jpg", "width": 200, "height": 100}],
    "annotations": [{"id": 1, "image_id": 7, "category_id": 3, "bbox": [10.5, 20, 30, 40]}],
    "categories": [{"id": 3, "name": "person"}],
}
VOC = """<annotation><filename>a.jpg</filename><size><width>200</width><height>100</height></size>
<object><name>person</name><difficult>0</difficult>
<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>
<bndbox><xmin>11.5</xmin><ymin>21</ymin><xmax>40.5</xmax><ymax>60</ymax></bndbox></object>
</annotation>"""
CVAT_BOX = '<box label="person" xtl="10.5" ytl="20" xbr="40.5" ybr="60"/>'
CVAT = f'<annotations><image name="a.jpg" width="200" height="100">{CVAT_BOX}</image></annotations>'
PASCAL = """# PASCAL Annotation Version 1.00
Image filename : "Test/pos/a.png"
Image size (X x Y x C) : 200 x 100 x 3
Objects with ground truth : 1 { "PASperson" }
# Top left pixel co-ordinates : (0, 0)
Bounding box for object 1 "PASperson" (Xmin, Ymin) - (Xmax, Ymax) : (10.5, 20) - (40.5, 60)
"""
KITTI = "person 0.00 0 -0.2 10.5 20 40.5 60 1.8 0.5 1.2 1.8 1.5 8.4 0.01\n"
BBGT = "% bbGt version=3\nperson 10.5 20 30 40 0 0 0 0 0 0 0\n"
TABLE = "image,label,x,y,width,height\na.jpg,person,10.5,20,30,40\n"
BOX = [10.5, 20, 30, 40]


def format_labelme(**shape):
    return json.dumps({"imagePath": r"..\a.jpg", "shapes": [{"label": "person"} | shape]})


def format_coco(**annotation):
    return json.dumps(COCO | {"annotations": [COCO["annotations"][0] | annotation]})


CLEAN_FILES = {
    "COCO": {"set.json": format_coco()},
    "VOC": {"a.xml": VOC},
    "YOLO": {"a.txt": "1 0.1275 0.4 0.15 0.4\n", "classes.txt": "cat\nperson\n"},
    "CVAT": {"set.xml": CVAT},
    "LabelMe": {"a.json": format_labelme(points=[[10.5, 30], [25, 20], [40.5, 60]])},
    "MOT": {"gt.txt": "1,1,11.5,21,30,40,1,1,0.8\n", "det.txt": "1,-1,5,5,5,5,0.3\n"},
    "KITTI": {"a.txt": KITTI},
    "bbGt": {"a.txt": BBGT},
    "PASCAL text": {"a.txt": PASCAL},
    "CSV": {"set.csv": TABLE},
}


def get_people(labels):
    name = "000001.jpg" if labels.format == "MOT" else "a.jpg"
    return labels.match_images({name: (100, 200)}).group_by_image("person")[name]


@pytest.mark.parametrize("format", CLEAN_FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_formats_with_crlf_and_byte_order_marks(read_files, format, encoding):
    files = {name: text.replace("\n", "\r\n\r\n") for name, text in CLEAN_FILES[format].items()}
    labels = read_files(files, encoding)
    assert labels.format == format
    np.testing.assert_allclose(get_people(labels).target_boxes, [BOX])


@pytest.mark.parametrize(
    "files",
    [
        {"s.csv": "sep=;\nImage;LABEL;X;Y;Width;Height\n\n;;;;;\nD:\\a.png;person;10,5;20;30;40"},
        {"s.tsv": "My boxes\n \nimage\tlabel\tx\ty\tw\th\n \n a.jpg\tperson \t10.5\t20\t30\t40\n"},
        {"s.csv": 'image,label,x,y,w,h\na.jpg,person,"10,5",20,30,40\nb.jpg,,,,,\n'},
        {"s.csv": "filename,w,h,class,xmin,ymin,xmax,ymax\na,200,100,person,10.5,20,40.5,60"},
        {"gt.txt": "1;1;11,5;21;30;40;1;-1;-1;-1\n"},
        {"gt.txt": "frame,id,left,top,w,h\n# by hand\n1, 1, 11.5, 21, 30, 40\n"},
        {"a.txt": PASCAL.replace("\n", "\r").replace("Bounding box", "Bounding\u00a0box")},
        {"gt.txt": "1,1,11.5,21,30,40,1,2,1\n", "labels.txt": "cat\nperson\n"},
        {"a.txt": "0 0,1275 0,4 0,15 0,4\n", "obj.names": "person"},
        {"a.txt": "0 .0525 .2 .2025 .3 .1 .6\n", "data.yaml": "names: [person, no]"},
        {"labels/a.txt": "4 0.1275 0.4 0.15 0.4 0.9\n", "pets.yaml": "names:\n  4: person"},
        {"renamed.xml": VOC, "README.txt": "Drawn in 2020.", "._renamed.xml": "\0"},
        {"a.xml": VOC.replace("a.jpg", "stale.jpg").replace(">200<", ">0<")},
        {"a.txt": PASCAL.replace("(0, 0)", "(1, 1)").replace("(10.5, 20)", "(11.5, 21)")},
        {"a.json": format_labelme(shape_type="rectangle", points=[[40.5, 60], [10.5, 20]])},
        {"s.json": format_coco(image_id="7", category_id=3.0, iscrowd="0")},
        {"s.xml": CVAT.replace(CVAT_BOX, '<polygon label="person" points="10.5,20;40.5,60"/>')},
        {
            "s.xml": CVAT.replace(
                CVAT_BOX,
                '<box label="person" xtl="5.5" ytl="25" xbr="45.5" ybr="55" rotation="90"/>',
            )
        },
    ],
)
def test_format_variants_give_the_same_box(read_files, files):
    np.testing.assert_allclose(get_people(read_files(files)).target_boxes, [BOX])


@pytest.mark.parametrize(
    ("files", "region"),
    [
        ({"s.json": format_coco(ignore=1)}, False),
        ({"s.json": format_coco(iscrowd=1)}, True),
        ({"a.xml": VOC.replace("<difficult>0", "<difficult>1")}, False),
        (
            {"s.xml": CVAT.replace("/>", '><attribute name="difficult">true</attribute></box>')},
            False,
        ),
        ({"a.json": format_labelme(points=[[0, 0], [9, 9]], flags={"difficult": True})}, False),
        ({"gt.txt": "1,1,11,21,30,40,0,1,1\n"}, False),
        ({"gt.txt": "1,1,11,21,30,40,1,7,1\n"}, False),
        ({"a.txt": BBGT.replace("0 0\n", "1 0\n")}, True),
        ({"a.txt": BBGT.replace("person", "people")}, True),
        ({"s.csv": "image,label,x,y,w,h,Is Crowd\na.jpg,person,1,2,3,4,TRUE"}, True),
    ],
)
def test_ignore_and_region_flags(read_files, files, region):
    objects = get_people(read_files(files))
    assert (objects.ignore.tolist(), objects.region.tolist()) == ([True], [region])


def test_kitti_ignores_vans_for_cars_and_dont_care_for_all(read_files):
    lines = [KITTI.replace("person", name) for name in ("Car", "Van", "DontCare")]
    labels = read_files({"a.txt": "".join(lines)})
    assert labels.get_ground_truth("car").annotations.ignore.tolist() == [False, True, True]
    assert labels.get_ground_truth("Van").annotations.ignore.tolist() == [False, True]


def test_bbgt_visibility(read_files):
    hidden = "person 0 0 10 10 1 0 0 10 10 0 0\nperson 0 0 10 10 1 0 0 10 4 0 0\n"
    assert read_files({"a.txt": BBGT + hidden}).visibility.tolist() == [1, 0, 0.4]


def test_cvat_tracks_skip_frames_where_the_object_is_outside(read_files):
    boxes = [CVAT_BOX.replace("/>", f' frame="{n}" outside="{n}"/>') for n in (0, 1)]
    track = f'<annotations><track label="person">{"".join(boxes)}</track></annotations>'
    assert read_files({"s.xml": track}).images == ["frame_000000"]


def test_yolo_splits_match_their_own_images(read_files):
    files = {"train/labels/a.txt": "0 .5 .5 .5 1\n", "val/labels/a.txt": "", "train.txt": "a.jpg"}
    labels = read_files(files | {"data.yaml": "names: [person]"}, source="data.yaml")
    sizes = {"train/images/a.jpg": (10, 20), "val/images/a.jpg": (10, 20)}
    objects = labels.match_images(sizes).group_by_image("person")
    assert [objects[name].boxes.tolist() for name in sizes] == [[[5, 0, 10, 10]], []]
    with pytest.raises(InputError, match=r"size of 'train/images/a\.jpg' is not known"):
        labels.match_images(dict.fromkeys(sizes))


ENTITIES = '<!DOCTYPE annotation [<!ENTITY a "person">]>'


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": "nothing"}, "no labels in a known format"),
        ({"s.json": format_coco(), "a.xml": VOC}, "name the file or directory of one"),
        ({"s.json": format_coco()[:-9]}, r"s\.json: .*line 1"),
        ({"s.json": "[" * 100_000}, "nested too deeply"),
        ({"s.json": format_coco(image_id=8)}, r"annotations\[0\]: image_id 8 is not defined"),
        ({"s.json": format_coco(bbox=[1, 2, -3, 4])}, "negative size"),
        ({"s.json": format_coco(bbox=[1, 2, float("nan"), 4])}, "nan is not a number"),
        ({"s.json": format_coco(bbox=[1, 2])}, "needs 4 numbers"),
        ({"a.xml": ENTITIES + VOC.replace("person", "&a;")}, "entities"),
        ({"a.xml": VOC, "b.xml": VOC[:-5]}, r"b\.xml: .*line 5"),
        ({"a.xml": VOC.replace("40.5", "4")}, "object 1: the corners .* are reversed"),
        ({"a.txt": "0 .5 .5 .1 .1\n\n0 50 50 10 10\n"}, r"a\.txt, line 3: .*not pixels"),
        ({"a.txt": "0 .5 .5 .1\n", "b.txt": "0 .5 .5 .1 .1\n"}, r"a\.txt, line 1: expected"),
        ({"a.txt": "2 .5 .5 .1 .1\n", "classes.txt": "cat\ndog"}, "no class 2 among 2"),
        ({"a.txt": PASCAL.replace(": 1 {", ": 2 {")}, "announces 2 objects but has 1"),
        ({"gt.txt": "#REF!,1,11,21,30,40\n2,1,11,21,30,40"}, "line 1: '#REF!' is not a number"),
        ({"a.json": format_labelme(label=None, points=[[1, 2]])}, "must be text; got null"),
        ({"gt.txt": "0,1,11,21,30,40\n"}, "frames count from 1"),
        ({"s.csv": TABLE + "\n \nb.jpg,person,1,2,wide,4\n"}, "line 5: width is 'wide'"),
        ({"s.csv": TABLE + "b.jpg,person,1,5,2,3,4\n"}, "line 3: 7 cells"),
        ({"s.csv": TABLE + "b.jpg,person,1,,3,4\n"}, "line 3: the box lacks a number"),
        ({"s.csv": TABLE + 'b.jpg,person,"1,200",2,3,4\n'}, "line 3: x has a ','"),
        ({"s.csv": 'image,x,y,w,h\nb.jpg,"1,200",2,3,4\n'}, "line 2: .*thousands or decimals"),
        ({"s.csv": "image,x,y,w,h,x\n"}, "two columns are called x"),
    ],
)
def test_errors_name_the_file_line_and_cause(read_files, files, message):
    with pytest.raises(InputError, match=message):
        read_files(files)


@pytest.mark.parametrize(("name", "text"), [("s.csv", TABLE), ("a.txt", KITTI)])
def test_non_unicode_text_is_rejected(read_files, name, text):
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_files({name: text.replace("person", "piéton")}, "cp1252")


def test_inria_files_are_latin_1(read_files):
    assert (
        len(get_people(read_files({"a.txt": PASCAL + 'Database : "Rhône-Alpes"\n'}, "latin-1")))
        == 1
    )


def test_labels_drawn_on_an_unrotated_copy_are_refused(read_files):
    with pytest.raises(InputError, match="as 200x100 pixels, but it is shown as 100x200"):
        read_files(CLEAN_FILES["COCO"]).match_images({"a.jpg": (200, 100)})


def get_sorted_corners(labels, sizes):
    """Return the image and class of each box, and its corners, in a canonical order."""
    labels = labels.match_images(sizes)
    boxes = np.hstack(
        [
            labels.annotations.boxes[:, :2],
            labels.annotations.boxes[:, :2] + labels.annotations.boxes[:, 2:],
        ]
    )
    keys = [
        (labels.images[image], labels.classes[category], *np.round(box[2:]), *box[:2])
        for image, category, box in zip(
            labels.image_indices, labels.class_indices, boxes, strict=True
        )
    ]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return [keys[row][:2] for row in order], boxes[order]


@pytest.mark.parametrize(
    ("directory", "reference", "origin"),
    [
        ("label-formats/voc", "label-formats/coco", 1),
        ("label-formats/yolo", "label-formats/coco", 0),
        ("label-formats/yolo/obj_train_data", "label-formats/coco", 0),
        ("label-formats/cvat", "label-formats/coco", 0),
        ("label-formats/labelme", "label-formats/coco", 0),
        ("tud-campus/gt", "tud-campus/labels.json", 0),
    ],
)
def test_real_exports_agree_across_formats(data, directory, reference, origin):
    expected = read_labels(data / reference)
    sizes = dict(zip(expected.images, map(tuple, expected.sizes), strict=True))
    names, boxes = get_sorted_corners(read_labels(data / directory), sizes)
    expected_names, expected_boxes = get_sorted_corners(expected, sizes)
    assert names == expected_names and len(names) > 250
    np.testing.assert_allclose(boxes + np.array([origin, origin, 0, 0]), expected_boxes, atol=0.001)
