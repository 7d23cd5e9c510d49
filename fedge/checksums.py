"""CRC-32 checksums for stored files. They detect corruption, not tampering."""

import os
import zlib
from itertools import chain

import msgspec

BINARY_PREFIX = b"\xc1fedge"  # 0xC1 is invalid in MessagePack and in UTF-8.
JSON_PREFIX = b'{"checksum":"'
_BIN_32_TAG = b"\xc6"  # MessagePack's type for bytes with a 32-bit length.
_HEADER_BYTES = len(BINARY_PREFIX) + 8


class Uncopied:
    """Wraps `data`, which `encode_with_checksum` encodes as bytes without copying it."""

    def __init__(self, data: bytes) -> None:
        self.data = data


def compute_checksum(*values: object) -> int:
    """Return the CRC-32 of the MessagePack encoding of `values`."""
    return zlib.crc32(msgspec.msgpack.encode(values))


def add_checksum(data: bytes) -> bytes:
    """Return `data` with a header that contains its CRC-32."""
    return _build_header(data) + data


def encode_with_checksum(value: object) -> list[bytes | memoryview]:
    """Return `add_checksum` of `value` as MessagePack, in parts. The data of each `Uncopied` is a part."""
    marker = os.urandom(32)
    contents: list[bytes] = []

    def encode_placeholder(item: Uncopied) -> msgspec.Raw:
        contents.append(item.data)
        return msgspec.Raw(_BIN_32_TAG + len(item.data).to_bytes(4) + marker)

    first, *others = msgspec.msgpack.encode(value, enc_hook=encode_placeholder).split(marker)
    parts = [first, *chain.from_iterable(zip(contents, others, strict=True))]
    return [_build_header(*parts), *parts]


def verify_checksum(stored: bytes | memoryview) -> bytes:
    """Return the argument of `add_checksum`. Raise ValueError if `stored` is corrupt."""
    return bytes(view_verified_content(stored))


def view_verified_content(stored: bytes | memoryview) -> memoryview:
    """Like `verify_checksum`, without a copy."""
    data = memoryview(stored)[_HEADER_BYTES:]
    if stored[:_HEADER_BYTES] != _build_header(data):
        raise ValueError("checksum mismatch")
    return data


def _build_header(*parts: bytes | memoryview) -> bytes:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"%b%08x" % (BINARY_PREFIX, checksum)


def add_json_checksum(json_object: bytes) -> bytes:
    """Insert a first field, `checksum`, into an encoded JSON object that has at least one field."""
    return b'%b%08x",%b' % (JSON_PREFIX, zlib.crc32(json_object), json_object[1:])


def verify_json_checksum(stored: bytes) -> bytes:
    """Return the argument of `add_json_checksum`. Raise ValueError if `stored` is corrupt."""
    json_object = b"{" + stored[len(JSON_PREFIX) + 10 :]
    if stored != add_json_checksum(json_object):
        raise ValueError("checksum mismatch")
    return json_object
