"""Training checkpoints, from which a killed training resumes."""

import hashlib
import json
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple

from fastpyr.core.common.arrays import Array
from fastpyr.core.common.settings import describe_differences
from fastpyr.errors import InputError
from fastpyr.storage.io import files
from fastpyr.storage.io.formats import translate_format_errors
from fastpyr.storage.io.npz import pack_arrays, unpack_arrays
from fastpyr.storage.io.urls import redact_url

logger = logging.getLogger(__name__)

FORMAT = "fastpyr-checkpoint"
VERSION = 1
# The header is the archive's first member and is not compressed, so FORMAT is in this prefix.
_SIGNATURE_BYTES = 1024
_OPTIONAL_KEYS = ("cascade_recall", "complete_labels")  # the first release did not record them


class Snapshot(NamedTuple):
    state: dict[str, Any]  # JSON values
    arrays: dict[str, Array]


@dataclass(frozen=True)
class Checkpoint:
    """The file `MODEL.checkpoint`, which is replaced atomically after each round."""

    model_url: str
    identity: Mapping[str, Any]  # JSON values of everything that determines the trained model
    ignored_keys: Collection[str] = ()  # keys of `identity` that do not affect this training
    overwrite: bool = False  # whether to restart if the checkpoint cannot be resumed
    replaced_digest: str | None = None  # of an existing model that this training may replace

    @property
    def url(self) -> str:
        return _get_checkpoint_url(self.model_url)

    def save(self, snapshot: Snapshot) -> None:
        header = {
            "format": FORMAT,
            "version": VERSION,
            "settings": self.identity,
            "state": snapshot.state,
            "replaces": self.replaced_digest,
        }
        files.write_bytes(self.url, pack_arrays(header, snapshot.arrays, compress=False))

    def load[T](self, decode: Callable[[Snapshot], T]) -> T | None:
        """Return `decode` of the last snapshot, or None if training must start from round 1."""
        content = _read_checkpoint(self.url)
        if content is None:
            return None

        def decode_content() -> T:
            header, arrays = unpack_arrays(content, redact_url(self.url), FORMAT, VERSION, inf)
            self._check_identity(header["settings"])
            return decode(Snapshot(header["state"], arrays))

        return self.decode_or_restart(decode_content)

    def is_resumable(self) -> bool:
        """Return whether the file exists, and has this identity."""
        try:
            return replace(self, overwrite=False).load(lambda _: True) is not None
        except InputError:
            return False

    def decode_or_restart[T](self, decode: Callable[[], T]) -> T | None:
        """Return `decode()`. If the content is unusable, raise InputError unless `overwrite`."""
        try:
            with translate_format_errors(redact_url(self.url), "a checkpoint"):
                return decode()
        except InputError as error:
            if not self.overwrite:
                raise InputError(f"{error}; use --overwrite to start again") from None
            logger.info("Starting from the first round: %s", error)
            return None

    def delete(self) -> None:
        files.remove_file(self.url)

    def _check_identity(self, stored_identity: Mapping[str, Any]) -> None:
        expected = json.loads(json.dumps(self.identity))
        stored = {key: expected[key] for key in _OPTIONAL_KEYS if key in expected}
        stored |= stored_identity
        for key in self.ignored_keys:
            stored[key] = expected.get(key)
        if mismatches := describe_differences(stored, expected):
            raise InputError(
                f"{redact_url(self.url)} is from another training: its {'; '.join(mismatches)}"
            )


def compute_file_digest(url: str) -> str:
    with files.open_file(url) as file:
        return hashlib.sha256(file.read()).hexdigest()


def is_being_replaced(model_url: str) -> bool:
    """Return whether an interrupted `train --overwrite` was going to replace exactly this file."""
    url = _get_checkpoint_url(model_url)
    content = _read_checkpoint(url)
    if content is None:
        return False
    with translate_format_errors(redact_url(url), "a checkpoint"):
        header, _ = unpack_arrays(content, redact_url(url), FORMAT, VERSION, inf)
    replaced_digest = header.get("replaces")
    return replaced_digest is not None and replaced_digest == compute_file_digest(model_url)


def _get_checkpoint_url(model_url: str) -> str:
    return f"{model_url}.checkpoint"


def _read_checkpoint(url: str) -> bytes | None:
    """Return the file's content, if it exists. Reject a file that no training wrote."""
    metadata = files.read_file_metadata(url)
    if metadata is None:
        return None
    content = b"" if metadata["type"] == "directory" else files.read_bytes(url)
    if not content.startswith(b"PK") or FORMAT.encode() not in content[:_SIGNATURE_BYTES]:
        raise InputError(
            f"{redact_url(url)} is not a checkpoint, or is damaged; "
            "move or delete it, or choose another output"
        )
    return content
