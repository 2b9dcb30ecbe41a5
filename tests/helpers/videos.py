"""Small videos in any container and codec."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

PIXEL_FORMATS = {"mjpeg": "yuvj420p", "png": "rgb24"}


def generate_frames(frame_count, height=96, width=128):
    """Return frames of a smooth texture that moves by one pixel per frame."""
    texture = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)
    pixels = np.asarray(Image.fromarray(texture).resize((width, height)))
    return [np.roll(pixels, index, axis=1) for index in range(frame_count)]


def encode_video(frames, muxer, codec, *, aspect=None, display=None, ticks=None, **options):
    """Encode at 25 fps. `options` are FFmpeg's; `display` sets the display matrix.

    `ticks` has each frame's time in 25ths of a second, for a variable frame rate.
    """
    file = io.BytesIO()
    with av.open(file, "w", format=muxer, options={"g": "9", **options}) as container:
        stream = container.add_stream(codec, rate=25)
        encoder = stream.codec_context
        encoder.height, encoder.width, _ = frames[0].shape
        encoder.pix_fmt = PIXEL_FORMATS.get(codec, "yuv420p")
        if aspect:
            encoder.sample_aspect_ratio = Fraction(aspect)
        if display:
            stream.set_display_rotation(**display)
        for pixels, tick in zip(frames, ticks or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def decode_video(content):
    """Return the frames that FFmpeg decodes in one pass from the start."""
    with av.open(io.BytesIO(content)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
