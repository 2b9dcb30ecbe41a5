"""A JPEG is read if and only if none of its image data is missing."""

import io
import re

import numpy as np
import pytest
from PIL import Image

from fastpyr.storage.io.images import ImageError, read_image
from tests.helpers.sources import encode_image, make_noise_image

END_MARKER = b"\xff\xd9"
ENCODINGS = {
    "baseline": ("RGB", {}),
    "gray": ("L", {}),
    "cmyk": ("CMYK", {}),
    "progressive": ("RGB", {"progressive": True}),
    "progressive-cmyk": ("CMYK", {"progressive": True}),
    "restarts": ("RGB", {"restart_marker_blocks": 2}),
}
# libjpeg warns about each of these, which hides any later warning.
HEADER_EDITS = {
    "plain": lambda content: content,
    "extraneous": lambda content: content.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1),
    "version": lambda content: content.replace(b"JFIF\0\x01", b"JFIF\0\x03", 1),
}


@pytest.fixture(params=ENCODINGS)
def clean_content(request):
    mode, options = ENCODINGS[request.param]
    return encode_image(Image.fromarray(make_noise_image(64, 80)).convert(mode), "JPEG", **options)


@pytest.fixture(params=HEADER_EDITS)
def content(request, clean_content):
    return HEADER_EDITS[request.param](clean_content)


def test_complete_data_is_read(content, clean_content):
    expected = Image.open(io.BytesIO(clean_content)).convert("RGB")
    for ending in END_MARKER, b"", b"\xff", bytes(100), b"junk" + END_MARKER, END_MARKER + content:
        assert np.array_equal(read_image(content[:-2] + ending), expected)


def test_truncated_data_is_rejected(content):
    markers = [match.start() for match in re.finditer(rb"\xff[\xd0-\xd7\xda]", content)]
    for length in *markers, len(content) // 2, len(content) - 20:
        for ending in END_MARKER, b"":
            with pytest.raises(ImageError, match="truncated"):
                read_image(content[:length] + ending)


def test_zero_filled_tail_is_rejected(content):
    with pytest.raises(ImageError, match="truncated"):
        read_image(content[: len(content) // 2].ljust(4 * len(content), b"\0"))


@pytest.mark.parametrize("header_edit", HEADER_EDITS)
def test_lost_restart_interval_is_rejected(header_edit):
    content = encode_image(make_noise_image(64, 80), "JPEG", restart_marker_blocks=2)
    content = content[: content.index(b"\xff\xd2")] + content[content.index(b"\xff\xd3") :]
    with pytest.raises(ImageError, match="truncated"):
        read_image(HEADER_EDITS[header_edit](content))
