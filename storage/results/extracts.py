"""The output of `extract`: the names of its files, and the record of what each image gives."""

import json
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Self

import pyarrow as pa

from fastpyr.storage.io import files, images
from fastpyr.storage.io.formats import CorruptDataError
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import redact_url
from fastpyr.storage.jobs.journal import Commit, JobJournal
from fastpyr.storage.results import detections as results

FORMAT = "extraction"
INDEX_DATASET = "index"
PACKETS_DATASET = "_packets"  # the encoded frames that drawn videos are assembled from
INDEX_SCHEMA = pa.schema(
    {
        "file": pa.string(),
        "image": pa.string(),
        "label": pa.string(),
        "score": pa.float32(),
        "x": pa.float64(),
        "y": pa.float64(),
        "width": pa.float64(),
        "height": pa.float64(),
        "probability": pa.float32(),
        "detections": pa.int32(),
        "video": pa.string(),
        "frame": pa.int64(),
        "time": pa.float64(),
        "bytes": pa.int64(),
    }
)
JPEG_SUFFIX = ".jpg"
VIDEO_SUFFIX = ".mp4"
MAX_COMPONENT_BYTES = 200  # file systems allow 255, which leaves room for suffixes
MAX_STEM_BYTES = 600  # S3 allows 1,024 for a whole key

# Also what Windows forbids, and wildcards, so that an output can be copied anywhere.
_UNSAFE_CHARACTERS = re.compile(r'[\x00-\x1f\x7f\\:*?"<>|]|^\.+|[. ]+$')


class Product(StrEnum):
    """What an image gives. The value is the name of its directory."""

    CROPS = "crops"
    COPY = "images"
    DRAWING = "drawn"
    VIDEO_FRAME = "videos"


class Box(NamedTuple):
    label: str
    score: float
    x: float
    y: float
    width: float
    height: float
    probability: float | None


@dataclass(frozen=True)
class Extraction:
    """The work for one image. Shards record it, so its files are known before they are written."""

    product: Product
    stem: str  # of its files, below the product's directory
    suffix: str
    boxes: list[Box]  # by descending score
    source: ImageRef  # without its URL, which may hold a credential
    video_version: str = ""  # a digest of all frames and boxes of a drawn video
    video_position: int = 0  # the index among that video's frames

    def list_paths(self) -> list[str]:
        """Return the paths of its files, relative to the output."""
        prefix = f"{self.product}/{self.stem}"
        if self.product is Product.CROPS:
            return [f"{prefix}_{index}{self.suffix}" for index in range(len(self.boxes))]
        return [prefix + self.suffix]

    def to_json(self) -> str:
        record = {
            "product": self.product.value,
            "stem": self.stem,
            "suffix": self.suffix,
            "boxes": self.boxes,
            "source": [self.source.kind, self.source.location, self.source.key],
            "video": [self.video_version, self.video_position],
        }
        return json.dumps(record, separators=(",", ":"))

    @classmethod
    def from_ref(cls, ref: ImageRef) -> Self:
        """Return the extraction in the last element of a reference's location."""
        record: dict[str, Any] = json.loads(ref.location[-1])
        kind, location, key = record["source"]
        video_version, video_position = record["video"]
        return cls(
            product=Product(record["product"]),
            stem=record["stem"],
            suffix=record["suffix"],
            boxes=[Box(*values) for values in record["boxes"]],
            source=ImageRef(ref.name, ref.origin_url or "", kind, tuple(location), key),
            video_version=video_version,
            video_position=video_position,
        )


def list_extracted_paths(refs: Iterable[ImageRef]) -> set[str]:
    return {path for ref in refs for path in Extraction.from_ref(ref).list_paths()}


def find_corrupt_shards(url: str, commits: Sequence[Commit]) -> set[str]:
    """Return the IDs of the shards with a corrupt table, or a file that is missing or resized."""
    commits = [commit for commit in commits if commit.image_count]
    has_packets = any(PACKETS_DATASET in commit.value for commit in commits)
    datasets = [INDEX_DATASET, PACKETS_DATASET] if has_packets else [INDEX_DATASET]
    corrupt_ids = set(results.find_corrupt_shards(url, datasets, commits))
    file_sizes = files.list_directory(url, recursive=True)
    for commit in commits:
        if commit.id not in corrupt_ids:
            rows = results.read_part(url, INDEX_DATASET, commit.id, columns=["file", "bytes"])
            if any(
                row["bytes"] not in (None, file_sizes.get(row["file"])) for row in rows.to_pylist()
            ):
                corrupt_ids.add(commit.id)
    return corrupt_ids


def read_video_sizes(url: str) -> dict[str, int]:
    """Return the size of each video by path, as the summary of a finished job records it."""
    summary = JobJournal(url).read_summary() or {"facts": {}}
    return dict(summary["facts"].get("video_bytes", {}))


def verify_videos(url: str) -> None:
    """Raise CorruptDataError unless each video has the size that the job's summary records."""
    for path, size in read_video_sizes(url).items():
        metadata = files.read_file_metadata(f"{url}/{path}")
        if metadata is None or metadata["size"] != size:
            raise CorruptDataError(f"{redact_url(url)} has lost {path}; run its job again")


def verify_extraction(url: str, commits: Sequence[Commit]) -> None:
    """Raise CorruptDataError if a file of a finished output is missing or corrupt."""
    verify_videos(url)
    if shard_ids := find_corrupt_shards(url, commits):
        raise CorruptDataError(
            f"{redact_url(url)} is damaged (files of {len(shard_ids):,} shards are missing or "
            "changed); run its job again"
        )


class StemAllocator:
    """Turns untrusted names into relative paths that stay in their directory and never collide."""

    def __init__(self) -> None:
        self._names_by_stem: dict[str, str] = {}

    def allocate_stem(self, name: str, suffix: str) -> str:
        """Return a path for `name` without `suffix`. The same name always gets the same path."""
        *directories, base_name = re.split("/+", name.removesuffix(suffix).strip("/"))
        stem = "/".join([*map(_escape_directory, directories), _escape_component(base_name)])
        if len(stem.encode()) > MAX_STEM_BYTES:
            stem = files.compute_digest(name)
        # Some file systems ignore case and Unicode normalization.
        folded_stem = unicodedata.normalize("NFC", stem).casefold()
        if self._names_by_stem.setdefault(folded_stem, name) != name:
            stem += f"~{files.compute_digest(name)[:8]}"
        return stem


def get_image_suffix(name: str) -> str:
    """Return the extension of `name` if it is an image format's; otherwise an empty string."""
    suffix = posixpath.splitext(name)[1]
    return suffix if suffix.lower() in images.SUFFIXES else ""


def _escape_component(component: str) -> str:
    escaped = _UNSAFE_CHARACTERS.sub("_", component) or "_"
    if len(escaped.encode()) <= MAX_COMPONENT_BYTES:
        return escaped
    start = escaped.encode()[:MAX_COMPONENT_BYTES].decode(errors="ignore")
    return f"{start}~{files.compute_digest(component)[:8]}"


def _escape_directory(component: str) -> str:
    """Also keep a directory, such as `a.jpg/` in an archive, from having a file's name."""
    escaped = _escape_component(component)
    return f"{escaped}_" if get_image_suffix(escaped) else escaped
