"""Builds payloads byte by byte, independently of the encoder."""

import struct
import zlib


def encode_varint(value):
    """Encode `value` as LEB128."""
    if value < 128:
        return bytes([value])
    return bytes([value & 127 | 128]) + encode_varint(value >> 7)


def append_checksum(data):
    return data + struct.pack("<I", zlib.crc32(data))


def build_payload(codec, shape, coding, body, dtype=0):
    """Build a payload with a list of one tensor, following the format in docs/compression.md."""
    header = bytes([codec, 1, 1, dtype, len(shape)]) + b"".join(map(encode_varint, shape)) + coding
    return append_checksum(b"fU\x01" + encode_varint(len(header)) + header) + append_checksum(body)
