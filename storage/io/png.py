"""The chunk structure of PNG files."""

SIGNATURE = b"\x89PNG\r\n\x1a\n"
BIT_DEPTH_OFFSET = 24
COMPRESSED_METADATA = (b"iTXt", b"zTXt", b"iCCP")


def strip_metadata(data: bytes) -> bytes:
    """Remove the compressed metadata, which is unused, and which Pillow rejects if over 1 MB."""
    parts = []
    start = 0
    offset = len(SIGNATURE)
    while offset < len(data) and (chunk_type := data[offset + 4 : offset + 8]).isalpha():
        end = offset + 12 + int.from_bytes(data[offset : offset + 4])
        if chunk_type in COMPRESSED_METADATA:
            parts.append(data[start:offset])
            start = end
        offset = end
    return b"".join([*parts, data[start:]])
