import pytest

from fastpyr.errors import InputError
from fastpyr.storage.labels.names import clean_name, pair_names
from fastpyr.storage.labels.read import read_labels


def get_pairs(labelled, images):
    pairs = pair_names([clean_name(name) for name in labelled], images)
    return {images[image]: labelled[entry] for image, entry in pairs.items()}


@pytest.mark.parametrize(
    ("labelled", "image"),
    [
        ("a.jpg", "source/sub/a.jpg"),
        ("../images/a.jpg", "a.jpg"),
        (r"C:\Data\Sub\A.JPG", "sub/a.jpg"),
        ("a.png", "a.jpg"),
        ("frame.001", "frame.001.png"),
        ("caf\u00e9.jpg", "cafe\u0301.jpg"),
    ],
)
def test_matching_names(labelled, image):
    assert get_pairs([labelled, "other.jpg"], ["unrelated.jpg", image]) == {image: labelled}


@pytest.mark.parametrize(
    ("labelled", "image"),
    [("train/a.jpg", "val/a.jpg"), ("frame.001", "frame.002"), ("a.jpg", "ba.jpg")],
)
def test_nonmatching_names(labelled, image):
    assert get_pairs([labelled], [image]) == {}


def test_longest_match_takes_precedence():
    assert get_pairs(["a.jpg"], ["sub/a.jpg", "a.png", "a.jpg"]) == {"a.jpg": "a.jpg"}
    assert get_pairs(["a.jpg", "a.png"], ["s/a.png", "s/a.jpg"]) == {
        "s/a.png": "a.png",
        "s/a.jpg": "a.jpg",
    }
    assert get_pairs(["/d/a.jpg", "/d/sub/a.jpg"], ["a.jpg", "sub/a.jpg"]) == {
        "a.jpg": "/d/a.jpg",
        "sub/a.jpg": "/d/sub/a.jpg",
    }


@pytest.mark.parametrize(
    ("labelled", "images"),
    [
        (["a.jpg"], ["x/a.jpg", "y/a.jpg"]),
        (["x/a.jpg", "y/a.jpg"], ["a.jpg"]),
        (["a"], ["a.jpg", "a.png"]),
    ],
)
def test_ambiguity_is_refused(labelled, images):
    with pytest.raises(InputError, match="both"):
        get_pairs(labelled, images)


def test_many_sequences_with_the_same_frame_names():
    labelled = [f"set/{sequence}/000001" for sequence in range(20_000)]
    images = [f"{sequence}/000001.jpg" for sequence in range(20_000)]
    assert pair_names(labelled, images) == {image: image for image in range(20_000)}


@pytest.fixture
def pet_labels(tmp_path):
    path = tmp_path / "pets.csv"
    path.write_text("image,label,x,y,width,height\na.jpg,Cat,1,2,3,4\nb.jpg,dog,5,6,7,8\n")
    return read_labels(path)


def test_missing_and_unlisted_images_are_reported(pet_labels, caplog):
    matched = pet_labels.match_images({"s/a.png": None, "s/c.png": None})
    assert matched.missing == ("b.jpg",)
    assert "'b.jpg'" in caplog.text and "'s/c.png'" in caplog.text
    objects = matched.group_by_image("Cat")
    assert {name: annotations.boxes.tolist() for name, annotations in objects.items()} == {
        "s/a.png": [[1, 2, 3, 4]],
        "s/c.png": [],
    }


def test_labels_of_other_images_are_refused(pet_labels):
    with pytest.raises(InputError, match=r"labels none.*'a\.jpg'.*'z\.jpg'"):
        pet_labels.match_images({"z.jpg": None})


def test_choose_class(pet_labels):
    assert pet_labels.select_class("cat") == pet_labels.select_class(None, "cat") == "Cat"
    assert pet_labels.match_images({"b.jpg": None}).select_class(None) == "dog"
    with pytest.raises(InputError, match=r"no label 'cow'; it has Cat \(1\), dog \(1\)"):
        pet_labels.select_class("cow")
    with pytest.raises(InputError, match="--label; it has Cat"):
        pet_labels.select_class(None, "cow")
