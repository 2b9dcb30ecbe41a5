"""Reduced planes and RGB from decoders agree with those of the fully decoded image."""

import io

import av
import numpy as np
import pytest
from PIL import ExifTags, Image

from fastpyr.core.imaging.image_source import RgbImage, to_image_source
from fastpyr.core.imaging.views import CroppedImage
from fastpyr.core.imaging.yuv import MIN_YUV_SIDE
from fastpyr.storage.io.images import ImageError, decode_image, load_image
from fastpyr.storage.sources.reading import read_images
from tests.helpers.containers import list_refs
from tests.helpers.sources import encode_image
from tests.helpers.videos import encode_video


def make_smooth_image(height=96, width=144):
    """Return smooth colors that span most of the gamut and have no symmetry."""
    colors = np.random.default_rng(0).integers(30, 226, (3, 4, 3), np.uint8)
    return np.asarray(Image.fromarray(colors).resize((width, height), Image.Resampling.BILINEAR))


def crop_planes(planes):
    return planes.values[:, :, : planes.size[1]].astype(int)


def assert_matches_rgb(image, rgb, tolerance=1.5, reductions=(1, 2, 8)):
    image, expected = to_image_source(image), RgbImage(rgb)
    assert image.size == expected.size
    for reduction in reductions:
        planes, expected_planes = image.get_planes(reduction), expected.get_planes(reduction)
        assert planes.size == expected_planes.size
        errors = np.abs(crop_planes(planes) - crop_planes(expected_planes))
        assert errors.mean(axis=(0, 2)).max() < tolerance
        rgb_errors = image.get_rgb(reduction).astype(int) - expected.get_rgb(reduction)
        assert np.abs(rgb_errors).mean() < tolerance
    assert np.array_equal(image.get_rgb(), rgb)


@pytest.mark.parametrize("size", [(96, 144), (97, 143), (16, 17), (15, 40), (1, 1)])
@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {"subsampling": 0}),
        ("RGB", {"subsampling": 1}),
        ("RGB", {"subsampling": 2, "progressive": True}),
        ("RGB", {"keep_rgb": True}),
        ("L", {}),
        ("CMYK", {}),
    ],
)
def test_jpeg_at_each_reduction(size, mode, options):
    rgb = make_smooth_image(200, 200)[: size[0], : size[1]]
    content = encode_image(Image.fromarray(rgb).convert(mode), "JPEG", quality=95, **options)
    assert_matches_rgb(load_image(content, reads_planes=True), decode_image(content))


@pytest.mark.parametrize("has_stray_bytes", [False, True])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_jpeg_orientation_applies_to_reductions(orientation, has_stray_bytes):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = encode_image(make_smooth_image(), "JPEG", quality=95, exif=exif)
    rgb = decode_image(content)
    if has_stray_bytes:  # the strict decoder rejects them
        content = content[:-2] + b"\x01" * 50 + content[-2:]
    assert_matches_rgb(load_image(content, reads_planes=True), rgb)


@pytest.mark.parametrize("is_progressive", [False, True])
@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_truncated_jpeg_fails_at_half_size(is_progressive, ending):
    content = encode_image(make_smooth_image(), "JPEG", progressive=is_progressive)
    with pytest.raises(ImageError, match="truncated"):
        load_image(content[: len(content) * 4 // 5] + ending, reads_planes=True)


@pytest.mark.parametrize(("top", "left", "size"), [(16, 32, (41, 77)), (80, 128, (16, 16))])
def test_crop_has_the_pixels_of_the_cropped_array(top, left, size):
    rgb = make_smooth_image()
    expected = rgb[top : top + size[0], left : left + size[1]]
    assert_matches_rgb(CroppedImage(RgbImage(rgb), top, left, size), expected, tolerance=1e-9)


def read_first_frame(tmp_path, content):
    (tmp_path / "a.mkv").write_bytes(content)
    refs = list_refs(tmp_path / "a.mkv")[:1]
    return next(read_images(refs, reads_planes=True)), next(read_images(refs))


@pytest.mark.parametrize("size", [(96, 144), (97, 143), (20, 30)])
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv444p", "yuv420p10le"])
@pytest.mark.parametrize("color_range", ["MPEG", "JPEG"])
@pytest.mark.parametrize(("matrix", "tag"), [("ITU601", 2), ("ITU601", 6), ("ITU709", 1)])
def test_video_planes_have_the_original_colors(
    tmp_path, size, pixel_format, color_range, matrix, tag
):
    rgb = np.ascontiguousarray(make_smooth_image(400, 400)[::2, ::2][: size[0], : size[1]])
    frame = av.VideoFrame.from_ndarray(rgb).reformat(
        format=pixel_format, dst_colorspace=matrix, dst_color_range=color_range
    )
    frame.colorspace = tag
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as container:
        stream = container.add_stream("ffv1", rate=25, height=size[0], width=size[1])
        stream.codec_context.pix_fmt = pixel_format
        stream.codec_context.colorspace = tag
        stream.codec_context.color_range = frame.color_range
        container.mux([*stream.encode(frame), *stream.encode()])
    image, _ = read_first_frame(tmp_path, file.getvalue())
    for reduction in 1, 2, 4:
        expected = crop_planes(RgbImage(rgb).get_planes(reduction))
        errors = np.abs(crop_planes(image.get_planes(reduction)) - expected)
        is_direct = pixel_format == "yuv420p" and reduction > 1 and min(size) >= MIN_YUV_SIDE
        # The others go through FFmpeg's conversion to RGB, which truncates.
        assert errors.mean(axis=(0, 2)).max() < (1.2 if is_direct else 3)


@pytest.mark.parametrize("degrees", [90, 180, -90, 30])
@pytest.mark.parametrize(("hflip", "aspect"), [(False, None), (True, None), (False, 2)])
def test_video_planes_are_displayed_as_rgb_is(tmp_path, degrees, hflip, aspect):
    display = {"degrees": degrees, "hflip": hflip}
    content = encode_video([make_smooth_image()], "mp4", "libx264", display=display, aspect=aspect)
    assert_matches_rgb(*read_first_frame(tmp_path, content), tolerance=2)
