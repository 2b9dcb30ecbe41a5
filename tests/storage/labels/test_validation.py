"""The validation that follows every reader."""

import pytest

from fastpyr.errors import InputError

HEADER = "image,label,x,y,w,h\n"
SIZED_HEADER = "image,label,x,y,w,h,width,height\n"
SIZES = {"a": (100, 200), "b": (100, 200)}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"s.csv": HEADER + "a,cat,.1,.2,.3,.4"}, r"s\.csv, line 2: .*corner or the center"),
        ({"a.txt": "0 .5 .5 .001 .001"}, r"a\.txt, line 1: .*smaller than one pixel"),
        ({"s.csv": HEADER + "a,cat,1,1,9,9\nb,cat,300,1,9,9"}, "line 3: 1 of 2 .*outside.*200x100"),
        ({"s.csv": HEADER + "a,cat,5,5,200,100"}, "line 2: .*the size of their images"),
        ({"s.csv": SIZED_HEADER + "a,cat,1,1,9,9,400,200"}, r"s\.csv states .* as 400x200"),
        ({"s.csv": HEADER + "a,cat,1,1,9,9\nA,cat,5,5,9,9"}, "differ only in case"),
        ({"s.csv": "image;x;y;w;h\na;1.200;1;9;9\nb;12;1;9;9"}, "line 2: .*thousands"),
        ({"gt.txt": '1,1,"1,021",11,40,60'}, "line 1: .*thousands"),
        ({"gt.txt": "1;1;1.021;11,5;40;60"}, "thousands"),
        ({"s.csv": "a.jpg,,1,9,9,cat\nb.jpg,1,1,9,9,cat"}, "line 1: the box lacks a number"),
        ({"s.csv": HEADER + "a,cat,90,9,150,50\nb,cat,80,5,160,40"}, "line 2: .*xmax and ymax"),
        ({"s.csv": "image,cx,cy,w,h,angle\na,20,20,9,9,0.5"}, "line 2: .*degrees or radians"),
        ({"a.txt": "0 .7 .3 .2 .4 .65 .2 .75 .4"}, "line 1: .*declare kpt_shape"),
        ({"a.txt": "0 .5 .5 .1 .1", "b.txt": "0 0.5"}, r"b\.txt, line 1"),
        ({"a.txt": "0 .5 .5 .1 .1", "b.txt": "\0" * 40}, r"b\.txt, line 1"),
        ({"a.txt": "0 .5 .5 .1 .1 0.9 1"}, "line 1: six numbers are ambiguous"),
        ({"x/a.txt": "0 .5 .5 .1 .1", "y/b.txt": "0,.5,.5,.1,.1"}, r"b\.txt, line 1"),
        (
            {"s.csv": HEADER + "a,cat,1,1,9,9", "t.csv": HEADER + "a,cat,2,1,9,9"},
            r"t\.csv, line 2: .*labelled twice.*s\.csv, line 2",
        ),
        ({"a.txt": "0 .5 .5 .1 .1", "x.yaml": "names: [a]", "y.yaml": "names: [b]"}, "one YAML"),
        (
            {"s.xml": "<annotations><meta><job><size>3000000</size></job></meta></annotations>"},
            "at most 2,000,000 frames",
        ),
    ],
)
def test_ambiguous_labels_are_rejected(read_files, files, message):
    with pytest.raises(InputError, match=message):
        read_files(files).match_images(SIZES)


@pytest.mark.parametrize(
    "files",
    [
        {"s.csv": HEADER + "a,cat,0,0,200,100\nb,cat,0,0,200,100"},
        {"s.csv": "ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,0,1,0,1\nb,cat,0,1,0,1"},
        dict.fromkeys(["a.txt", "b.txt"], "0 .5 .5 1 1"),
    ],
)
def test_cropped_positives_are_read(read_files, files):
    labels = read_files(files).match_images(SIZES)
    assert labels.annotations.boxes.tolist() == [[0, 0, 200, 100]] * 2


def test_isolated_box_outside_its_image_is_ignored(read_files, caplog):
    rows = "a,cat,1,1,9,9\n" * 9 + "b,cat,300,1,9,9"
    labels = read_files({"s.csv": HEADER + rows}).match_images(SIZES)
    assert labels.annotations.ignore.tolist() == [False] * 9 + [True]
    assert "s.csv, line 11" in caplog.text


def test_box_repeated_in_another_file_counts_once(read_files):
    rows = ["a,cat,1,1,9,9\n", "a,cat,20,1,9,9\n", "a,dog,1,1,9,9\n"]
    files = {"test.csv": rows[0], "train.csv": rows[1], "whole.csv": rows[0] + rows[1]}
    labels = read_files(
        {name: HEADER + text for name, text in (files | {"x.csv": rows[2]}).items()}
    )
    assert (labels.images, labels.count_boxes()) == (["a"], {"cat": 2, "dog": 1})


def test_class_names_are_merged_across_case_and_spaces(read_files):
    names = ["stop sign", "Stop  Sign", "stop\u00a0sign", "a", "A"]
    labels = read_files({"s.csv": HEADER + "".join(f"a,{name},1,1,9,9\n" for name in names)})
    assert labels.count_boxes() == {"stop sign": 3, "a": 1, "A": 1}
