"""The video, number and time of a frame's reference, and selection of frames by time."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from numbers import Real
from typing import Any, NamedTuple, Self

from fastpyr.errors import InputError
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.pyramid_store import catalog
from fastpyr.storage.sources.identity import get_base_name
from fastpyr.storage.sources.videos import FrameLocation, VideoFile


class FrameInfo(NamedTuple):
    video: str  # the name of the video, as an image in its position would be named
    frame: int  # counted from 1
    time: float | None  # seconds since the first frame; None in a format version 1 store


def get_frame_info(ref: ImageRef) -> FrameInfo | None:
    """Return the position of a video frame; None for any other image."""
    if ref.is_stored:
        ref = catalog.get_original_ref(ref)
    if ref.kind.rpartition("/")[2] != VideoFile.kind:
        return None
    location = ref.location
    for _ in range(ref.kind.count("/")):  # skip the locations of the enclosing archives
        location = location[1 + location[0] :]
    if not location:  # the failed row of the video itself
        return None
    frame = FrameLocation(*location)
    video = ref.name.rpartition("/")[0] or get_base_name(ref.url)
    return FrameInfo(video, frame.frame_index + 1, frame.seconds)


@dataclass(frozen=True)
class TimeRange:
    """The frames with `start <= time < end`, in seconds. Still images are always in range."""

    start: float = 0.0
    end: float = inf

    @classmethod
    def from_options(cls, start: float | None, end: float | None) -> Self | None:
        """Validate the options of a job. Return None if they select every frame."""
        for name, value in ("start", start), ("end", end):
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            if value is not None and not (is_number and 0 <= value < inf):
                raise InputError(f"{name} must be a number of seconds >= 0; got {value!r}")
        time_range = cls(float(start or 0), inf if end is None else float(end))
        if time_range.end <= time_range.start:
            raise InputError(f"end must be after start; got start={start or 0} and end={end}")
        return None if time_range == cls() else time_range

    def get_settings(self) -> dict[str, Any]:
        return {"start": self.start, "end": None if self.end == inf else self.end}

    def accepts(self, ref: ImageRef) -> bool:
        frame = get_frame_info(ref)
        if frame is None:
            return True
        if frame.time is None:
            raise InputError(
                f"start and end need frame times, which the store lacks for {frame.video!r}; "
                "run `fastpyr cache` again with --overwrite"
            )
        return self.start <= frame.time < self.end

    def select(self, refs: Sequence[ImageRef]) -> list[ImageRef]:
        """Return the images of one container that are in range."""
        selected_refs = list(filter(self.accepts, refs))
        return [ref._replace(file_image_count=len(selected_refs)) for ref in selected_refs]
