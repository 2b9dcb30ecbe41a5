"""Reading a MATLAB file, and selecting the importer for the detector in it."""

import io
import struct
import zlib
from collections.abc import Callable
from typing import Any

from scipy.io import loadmat, whosmat

from fastpyr.core.detectors.base import Detector
from fastpyr.errors import InputError
lazy from fastpyr.storage.models.importers.toolbox import import_toolbox_model
lazy from fastpyr.storage.models.importers.voc_release import import_voc_release_model

MAX_UNCOMPRESSED_BYTES = 256 << 20
_HEADER_BYTES = 128
_TAG_BYTES = 8
_COMPRESSED_ELEMENT = 15  # miCOMPRESSED


def read_matlab_model(content: bytes, name: str) -> Detector:
    def read_with(reader: Callable[..., Any], **options: Any) -> Any:
        try:
            return reader(io.BytesIO(content), **options)
        except Exception as error:  # SciPy raises many exception types for a damaged file
            raise InputError(
                f"{name} is truncated, or is not a MATLAB v5 or v7 file: {error}"
            ) from None

    if read_with(_measure_uncompressed_size) > MAX_UNCOMPRESSED_BYTES:
        raise InputError(f"{name} unpacks to over {MAX_UNCOMPRESSED_BYTES >> 20} MiB, the limit")
    variable_names = [variable_name for variable_name, *_ in read_with(whosmat)]
    if "detector" in variable_names:
        return import_toolbox_model(read_with(loadmat, simplify_cells=True)["detector"], name)
    if "model" in variable_names:
        # SciPy simplifies only the outer cells, so read nested structs as objects throughout.
        variables = read_with(loadmat, squeeze_me=True, struct_as_record=False)
        return import_voc_release_model(variables["model"], name)
    raise InputError(f"{name} is not a detector: it holds {', '.join(variable_names) or 'nothing'}")


def _measure_uncompressed_size(file: io.BytesIO) -> int:
    """Return the size of the variables, or stop once it exceeds the limit. SciPy has no limit."""
    byte_order = "<" if file.read(_HEADER_BYTES).endswith(b"IM") else ">"
    total_bytes = 0
    while total_bytes <= MAX_UNCOMPRESSED_BYTES and len(tag := file.read(_TAG_BYTES)) == _TAG_BYTES:
        element_type, length = struct.unpack(f"{byte_order}II", tag)
        element = file.read(length)
        if element_type == _COMPRESSED_ELEMENT:
            element = zlib.decompressobj().decompress(element, MAX_UNCOMPRESSED_BYTES + 1)
        total_bytes += len(element)
    return total_bytes
