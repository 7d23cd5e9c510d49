"""The container of a serialized plan: its magic number, version, compression and size limit."""

import zlib
from typing import TypeVar

import msgspec

from fedge.errors import FedgeError

MAX_PLAN_BYTES = 2**30  # The limit on a plan or a .plan file after decompression.
_COMPRESSION_BLOCK_BYTES = 2**24
_FORMAT_VERSION = 1
DOWNLOAD_MAGIC = b"FPLN"
FILE_MAGIC = b"FPLW"

T = TypeVar("T")


def serialize_plan(magic: bytes, content: object) -> list[bytes]:
    """Return `magic`, the format version, and `content` as zlib-compressed MessagePack, in blocks."""
    # A struct's map header is sized by its declared fields, so unset fields would still change the digest.
    data = memoryview(msgspec.msgpack.encode(msgspec.to_builtins(content, builtin_types=(bytes,))))
    check_plan_size(len(data))
    compressor = zlib.compressobj()
    blocks = [magic + bytes([_FORMAT_VERSION])]
    for start in range(0, len(data), _COMPRESSION_BLOCK_BYTES):  # A single call would hold its output twice.
        blocks.append(compressor.compress(data[start : start + _COMPRESSION_BLOCK_BYTES]))
    return [*blocks, compressor.flush()]


def check_plan_size(size: int) -> None:
    if size > MAX_PLAN_BYTES:
        raise FedgeError(f"The plan is {size >> 20} MiB, and the limit is {MAX_PLAN_BYTES >> 20} MiB.")


def deserialize_plan(magic: bytes, data: bytes, content_type: type[T], source_name: str) -> T:
    """Invert `serialize_plan`. Raise FedgeError, naming `source_name`, if `data` is invalid."""
    if len(data) <= len(magic) or not data.startswith(magic):
        raise FedgeError(f"{source_name} is not a fedge plan. Create one with `fedge compile`.")
    version = data[len(magic)]
    if version != _FORMAT_VERSION:
        raise FedgeError(
            f"{source_name} is a plan of version {version}, and this fedge reads version {_FORMAT_VERSION}. "
            "Use the same release of fedge to compile it and to run it."
        )
    decompressor = zlib.decompressobj()
    try:
        content = decompressor.decompress(data[len(magic) + 1 :], MAX_PLAN_BYTES)
        if not decompressor.eof:
            raise ValueError(f"it is truncated, or larger than {MAX_PLAN_BYTES >> 20} MiB")
        return msgspec.msgpack.decode(content, type=content_type)
    except (zlib.error, msgspec.DecodeError, ValueError) as error:
        raise FedgeError(f"{source_name} is not a valid plan: {error}.") from error
