"""Which images are frames of one recording, and so are near duplicates of each other."""

import re
from collections.abc import Hashable, Sequence

import numpy as np

from fastpyr.core.common.arrays import Array
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import redact_url
from fastpyr.storage.sources.video_frames import get_frame_info

# Matches the path of an extracted frame up to its number. A number alone is no evidence, because
# cameras and photo data sets also number their files.
_SEQUENCE_PREFIX = re.compile(
    r"""
    .* (?: /img1/                               # a MOTChallenge sequence
         | (?<![a-z]) frames? [-_ /]?           # frame_0001.jpg, frames/0001.jpg
         | [._] (?:mp4|mov|avi|mkv|webm) [-_/]  # clip.mp4/0001.jpg, clip_mp4-1.jpg
       )
    (?= \d+ (?:_jpg\.rf\.\w+)? \.\w+ $)         # Roboflow appends a hash to the number
    """,
    re.VERBOSE | re.IGNORECASE,
)


def assign_sequences(refs: Sequence[ImageRef]) -> Array:
    """Return a sequence index for each image, in the order of first occurrence.

    The frames of a video share one, also in an archive or as extracted files. Any other image has
    its own. `refs` must not be in a pyramid store.
    """
    indices: dict[Hashable, int] = {}
    keys = (_get_sequence_key(ref) or row for row, ref in enumerate(refs))
    return np.array([indices.setdefault(key, len(indices)) for key in keys], np.intp)


def _get_sequence_key(ref: ImageRef) -> tuple[str, ...] | None:
    if frame := get_frame_info(ref):
        return ref.url, frame.video
    container, path = ("", redact_url(ref.url)) if ref.kind == "image" else (ref.url, ref.name)
    match = _SEQUENCE_PREFIX.match("/" + path.replace("\\", "/"))
    return (container, match[0]) if match else None
