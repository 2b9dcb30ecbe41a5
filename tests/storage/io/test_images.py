import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import png
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from fastpyr.storage.io.images import ImageError, read_image, read_image_size
from tests.helpers.sources import draw_people, encode_image, make_noise_image


def make_smooth_image(height=48, width=64):
    return np.asarray(
        Image.fromarray(make_noise_image(3, 4)).resize((width, height), Image.BICUBIC)
    )


def test_png_suite_matches_reference_decoder(data):
    paths = sorted((data / "pngsuite").rglob("*.png"))
    assert len(paths) > 50
    mismatches = []
    for path in paths:
        reader = png.Reader(bytes=path.read_bytes())
        reader.preamble()
        reader.sbit = None  # a hint that viewers need not follow
        width, height, rows, info = reader.asRGBA()
        rgba = np.array(list(rows)).reshape(height, width, 4) / (2 ** info["bitdepth"] - 1)
        expected = 255 * (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:])
        if np.abs(read_image(path) - expected).max() > 2:
            mismatches.append(path.name)
    assert mismatches == []


@pytest.mark.parametrize(
    ("channel_count", "depth"), [(1, 1), (1, 2), (1, 4), (1, 8), (1, 16), (3, 8), (3, 16)]
)
def test_png_transparent_color_is_white(channel_count, depth):
    transparent = 0x4020 if depth == 16 else (2**depth - 1) // 3
    file = io.BytesIO()
    writer = png.Writer(
        2,
        1,
        greyscale=channel_count == 1,
        bitdepth=depth,
        transparent=(transparent,) * channel_count,
    )
    writer.write(file, [[transparent] * channel_count + [0] * channel_count])
    assert read_image(file.getvalue()).tolist() == [[[255] * 3, [0 if transparent else 255] * 3]]


def test_fast_jpeg_path_matches_pillow():
    for content in draw_people(2).values():
        assert np.array_equal(read_image(content), Image.open(io.BytesIO(content)))
    for options in {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}:
        content = encode_image(make_noise_image(33, 47), "JPEG", **options)
        assert np.array_equal(read_image(content), Image.open(io.BytesIO(content)))


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *[(mode, "TIFF") for mode in ("RGB", "RGBA", "RGBX", "CMYK", "YCbCr", "LAB", "P", "PA")],
        *[(mode, "TIFF") for mode in ("L", "LA", "I", "F")],
        *[("CMYK", "JPEG"), ("L", "JPEG"), ("P", "GIF"), ("RGB", "BMP"), ("RGB", "PPM")],
        *[("RGB", "WEBP"), ("RGB", "JPEG2000"), ("RGB", "AVIF")],
    ],
)
def test_mode_is_converted_to_rgb(mode, format):
    image = Image.fromarray(make_smooth_image())
    expected = image.convert("L").convert("RGB") if mode in ("L", "LA", "I", "F") else image
    if mode.startswith("P"):
        image = image.quantize()
        expected = image.convert("RGB")
    content = encode_image(image.convert(mode), format, quality=95)
    rgb = read_image(content)
    assert rgb.dtype == np.uint8
    assert rgb.flags.c_contiguous
    assert np.abs(rgb - np.asarray(expected, float)).mean() < 6
    assert read_image_size(io.BytesIO(content)) == rgb.shape[:2]


@pytest.mark.parametrize(
    ("dtype", "white", "format"),
    [
        *[("<u2", 65535, format) for format in ("PNG", "TIFF", "PPM")],
        *[(">u2", 65535, "TIFF"), ("<i4", 65535, "TIFF"), ("<f4", 1, "TIFF")],
    ],
)
def test_high_bit_depth_gray_is_scaled(dtype, white, format):
    gray = make_smooth_image()[..., 0]
    content = encode_image((gray / 255 * white).astype(dtype), format)
    assert np.array_equal(read_image(content), np.dstack([gray] * 3))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied(format, orientation):
    upright = Image.fromarray(make_smooth_image())
    upright.getexif()[ExifTags.Base.Orientation] = orientation
    content = encode_image(
        make_smooth_image(), format, exif=upright.getexif().tobytes(), quality=95
    )
    expected = np.asarray(ImageOps.exif_transpose(upright), float)
    assert np.abs(read_image(content) - expected).mean() < 6
    assert read_image_size(io.BytesIO(content)) == expected.shape[:2]


def test_corrupt_exif_is_ignored():
    assert read_image(
        encode_image(make_smooth_image(), "JPEG", exif=b"Exif\0\0nonsense")
    ).shape == (
        48,
        64,
        3,
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.5, 0.9])
def test_truncated_file_is_rejected(format, fraction):
    content = encode_image(make_noise_image(64, 64), format)
    with pytest.raises(ImageError):
        read_image(content[: int(fraction * len(content))])


def test_errors_name_the_file_and_the_cause(tmp_path):
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    with pytest.raises(ImageError, match=r"page\.jpg: not an image"):
        read_image(tmp_path / "page.jpg")
    with pytest.raises(ImageError, match="No such file"):
        read_image(tmp_path / "absent.jpg")


def test_image_over_pillow_limit_is_read(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    for format in "PNG", "TIFF":
        assert np.array_equal(
            read_image(encode_image(make_noise_image(), format)), make_noise_image()
        )
    assert Image.MAX_IMAGE_PIXELS == 100


def test_image_over_pixel_limit_is_rejected_from_header(tmp_path):
    jpeg, huge_png = (
        bytearray(encode_image(make_noise_image(), "JPEG")),
        bytearray(encode_image(make_noise_image())),
    )
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    struct.pack_into(">II", huge_png, 16, 60_000, 60_000)
    struct.pack_into(">I", huge_png, 29, zlib.crc32(huge_png[12:29]))
    (tmp_path / "a.jpg").write_bytes(jpeg)
    (tmp_path / "a.png").write_bytes(huge_png)
    script = """
import resource, sys
from fastpyr.storage.io.images import ImageError, read_image
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
for path in sys.argv[1:]:
    try:
        read_image(path)
    except ImageError as error:
        print(error)
"""
    output = subprocess.check_output(
        [sys.executable, "-c", script, *tmp_path.iterdir()], text=True, timeout=60
    )
    assert output.count("60000x60000 is over the limit of 400,000,000 pixels") == 2


def encode_tiff(strips, bit_depth, photometric, *, byte_order="<", sample_format=1):
    """Return an uncompressed 256x1 TIFF with one strip for each channel."""
    count = len(strips)
    offsets = [8 + index * len(strips[0]) for index in range(count)]
    tags = {256: [256], 257: [1], 258: [bit_depth] * count, 259: [1], 262: [photometric]}
    tags |= {273: offsets, 277: [count], 278: [1], 279: [len(strips[0])] * count}
    tags |= {284: [1 if count == 1 else 2], 339: [sample_format] * count}
    body, entries = b"".join(strips), b""
    for tag, values in tags.items():
        value = struct.pack(f"{byte_order}{len(values)}H", *values)
        if len(value) > 4:
            body, value = body + value, struct.pack(f"{byte_order}I", 8 + len(body))
        entries += struct.pack(f"{byte_order}HHI4s", tag, 3, len(values), value)
    signature = b"II*\0" if byte_order == "<" else b"MM\0*"
    directory = struct.pack(f"{byte_order}H", len(tags)) + entries + bytes(4)
    return signature + struct.pack(f"{byte_order}I", 8 + len(body)) + body + directory


def encode_ramp(bit_depth, byte_order, is_inverted=False):
    samples = np.rint(np.linspace(0, 2**bit_depth - 1, 256)).astype(np.int64)
    samples = samples[::-1] if is_inverted else samples
    if bit_depth % 8 == 0:
        return samples.astype(f"{byte_order}u{bit_depth // 8}").tobytes()
    return np.packbits(samples[:, None] >> np.arange(bit_depth)[::-1] & 1).tobytes()


def assert_ramp(content):
    assert np.abs(read_image(content)[0] - np.arange(256)[:, None]).max() <= 1


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("photometric", [0, 1])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16, 32])
def test_gray_tiff_bit_depth_and_photometric(bit_depth, photometric, byte_order):
    strip = encode_ramp(bit_depth, byte_order, is_inverted=photometric == 0)
    assert_ramp(encode_tiff([strip], bit_depth, photometric, byte_order=byte_order))


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_planar_rgb_tiff(bit_depth, byte_order):
    strips = [encode_ramp(bit_depth, byte_order)] * 3
    assert_ramp(encode_tiff(strips, bit_depth, 2, byte_order=byte_order))


def test_white_is_zero_float_tiff():
    strip = np.linspace(1, 0, 256, dtype="<f4").tobytes()
    assert_ramp(encode_tiff([strip], 32, 0, sample_format=3))


@pytest.mark.parametrize("white", [1, 255, 4095, 65535])
@pytest.mark.parametrize("outlier", [1.02, 300, 3e30, np.inf, np.nan, -9999])
def test_float_scale_ignores_outliers(white, outlier):
    samples = np.tile(np.linspace(0, white, 256, dtype=np.float32), (8, 1))
    samples[-1, :5] = outlier * white
    assert_ramp(encode_image(samples, "TIFF"))


def test_float_scale_of_sparse_image():
    samples = np.zeros((100, 256), np.float32)
    samples[0] = np.arange(256)
    assert_ramp(encode_image(samples, "TIFF"))


def test_png_with_large_compressed_text():
    chunks = PngImagePlugin.PngInfo()
    chunks.add_itxt("XML:com.adobe.xmp", "<li/>" * 500_000, zip=True)
    content = encode_image(make_noise_image(), pnginfo=chunks)
    assert np.array_equal(read_image(content), make_noise_image())
    assert read_image_size(io.BytesIO(content)) == make_noise_image().shape[:2]


def encode_heic(rgb, **options):
    file = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(rgb)).save(file, quality=95, **options)
    return file.getvalue()


@pytest.mark.parametrize("orientation", [1, 2, 6])
def test_heic_is_oriented_once(orientation):
    image = Image.fromarray(make_smooth_image())
    image.getexif()[ExifTags.Base.Orientation] = orientation
    content = encode_heic(make_smooth_image(), exif=image.getexif().tobytes())
    expected = np.asarray(ImageOps.exif_transpose(image), float)
    assert np.abs(read_image(content) - expected).mean() < 6
    assert read_image_size(io.BytesIO(content)) == expected.shape[:2]


def test_truncated_heic_is_rejected():
    content = encode_heic(make_noise_image(64, 64))
    for length in 40, len(content) // 2:
        with pytest.raises(ImageError, match=r"HEIC|end of file"):
            read_image(content[:length])


def test_heic_error_names_missing_extra(tmp_path):
    (tmp_path / "a.heic").write_bytes(encode_heic(make_noise_image()))
    script = "import sys, fastpyr; sys.modules['pillow_heif'] = None; fastpyr.read_image('a.heic')"
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert b"a.heic: HEIC needs `pip install 'fastpyr[heic]'`" in process.stderr
