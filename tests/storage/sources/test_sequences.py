"""Frames of one recording share a sequence, however they are stored."""

import pytest

from fastpyr.cluster.runner import connect
from fastpyr.flows.engine.mapping import list_images
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.sources.sequences import assign_sequences
from tests.helpers.sources import encode_image, make_noise_image, write_tar, write_zip
from tests.helpers.videos import encode_video, generate_frames


@pytest.mark.parametrize("write_archive", [write_tar, write_zip])
def test_each_video_is_a_sequence_also_in_an_archive(tmp_path, write_archive):
    video = encode_video(list(generate_frames(2)), "mp4", "libx264")
    photo = encode_image(make_noise_image())
    members = {"a.mp4": video, "b.mp4": video, "img1/1.png": photo, "img1/2.png": photo}
    members |= {"x1.png": photo, "x2.png": photo}
    write_archive(tmp_path / f"archive.{write_archive.__name__[-3:]}", members)
    (tmp_path / "z.mp4").write_bytes(video)
    with connect() as runner:
        refs = sorted(list_images(runner, tmp_path), key=lambda ref: ref.name)
    assert assign_sequences(refs).tolist() == [0, 0, 1, 1, 2, 2, 3, 4, 5, 5]


@pytest.mark.parametrize(
    ("template", "is_sequence"),
    [
        ("/mot/{video}/img1/{number:06}.jpg", True),
        ("C:\\mot\\{video}\\img1\\{number:06}.jpg", True),
        ("https://example.org/{video}/Frame_{number}.png?signature={number}", True),
        ("/data/{video}/frames/{number}.png", True),
        ("/data/{video}.mp4/{number:06}.jpg", True),
        ("/data/{video}_mp4-{number}_jpg.rf.9f{number}c.jpg", True),
        ("/data/{video}/{number:06}.jpg", False),
        ("/data/{video}/IMG_{number:04}.jpg", False),
        ("/data/{video}/mainframe{number}.jpg", False),
        ("/frames/{video}/photo{number}.jpg", False),
    ],
)
def test_numbered_files_are_a_sequence_only_if_their_path_says_so(template, is_sequence):
    urls = [template.format(video=video, number=number) for video in "ab" for number in (1, 2)]
    sequences = assign_sequences([ImageRef("name", url) for url in urls])
    assert sequences.tolist() == ([0, 0, 1, 1] if is_sequence else [0, 1, 2, 3])
