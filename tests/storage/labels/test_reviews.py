import json

import pytest

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.errors import InputError
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.results.label_sources import load_label_sources, load_labels

BOX = [10, 10, 20, 40]
EMPTY = Annotations.from_boxes([])


def make_mark(location, **entries):
    mark = {"image": "1.jpg", "location": str(location), "label": "cat", "box": BOX}
    return mark | {"mark": "object"} | entries


def write_review(path, *marks, version=1):
    path.write_text(json.dumps({"format": "fastpyr-review", "version": version, "marks": marks}))
    return path


def load_review(directory, *marks):
    return load_label_sources(write_review(directory / "review.json", *marks)).review


def count_added_boxes(review, paths, label="cat"):
    refs = [ImageRef("1.jpg", str(path)) for path in paths]
    return list(map(len, review.add_marks(label, refs, [EMPTY] * len(refs))))


def test_mark_does_not_apply_to_another_image_of_its_name(tmp_path, caplog):
    background = tmp_path / "background/images/1.jpg"
    background.parent.mkdir(parents=True)
    background.touch()
    review = load_review(tmp_path, make_mark(background))
    other = tmp_path / "train/images/1.jpg"
    assert count_added_boxes(review, [other, background]) == [0, 1]
    assert not caplog.text
    assert count_added_boxes(review, [other]) == [0]
    assert "1 review marks of 'cat' are on images that are not" in caplog.text


def test_mark_follows_a_moved_directory_unless_it_is_ambiguous(tmp_path):
    review = load_review(tmp_path, make_mark(tmp_path / "old/background/1.jpg"))
    assert count_added_boxes(review, ["/new/train/1.jpg", "/new/background/1.jpg"]) == [0, 1]
    assert count_added_boxes(review, ["/a/background/1.jpg", "/b/background/1.jpg"]) == [0, 0]


def test_labels_and_then_later_reviews_take_precedence(tmp_path):
    first = write_review(tmp_path / "first.json", make_mark("/a/1.jpg"))
    second = write_review(tmp_path / "second.json", make_mark("/a/1.jpg", mark="ignore"))
    review = load_label_sources([first, second]).review
    refs = [ImageRef("1.jpg", "/a/1.jpg")]
    assert review.add_marks("CAT", refs, [EMPTY])[0].ignore.tolist() == [True]
    labeled = Annotations.from_boxes([[11, 10, 20, 40]])
    assert review.add_marks("cat", refs, [labeled])[0] is labeled


def test_only_class_is_renamed_and_other_classes_are_logged(tmp_path, caplog):
    review = load_review(tmp_path, make_mark("/a/1.jpg"))
    assert count_added_boxes(review.match_classes(["kitten"]), ["/a/1.jpg"], "kitten") == [1]
    assert count_added_boxes(review.match_classes(["dog", "cow"]), ["/a/1.jpg"], "dog") == [0]
    assert "Leaving out the review marks of 'cat'" in caplog.text


@pytest.mark.parametrize(
    "entries", [{"mark": "yes"}, {"box": [1, 2, 3]}, {"box": [1, 2, 0, 4]}, {"label": None}]
)
def test_invalid_mark_names_the_file_and_the_key(tmp_path, entries):
    with pytest.raises(
        InputError, match=f"review.json is not a review file.*{next(iter(entries))}"
    ):
        load_review(tmp_path, make_mark("/a/1.jpg", **entries))


def test_review_is_refused_as_complete_labels(tmp_path):
    with pytest.raises(InputError, match="only in part"):
        load_labels(write_review(tmp_path / "review.json", make_mark("/a/1.jpg")))


def test_newer_version_is_rejected(tmp_path):
    with pytest.raises(InputError, match="newer fastpyr"):
        load_label_sources(write_review(tmp_path / "review.json", version=2))
