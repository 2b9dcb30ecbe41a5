"""Corruption that leaves a file's size unchanged."""


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x20
    path.write_bytes(content)


def flip_middle_byte(path):
    flip_byte(path, path.stat().st_size // 2)
