"""The label of an exported model: ONNX metadata that names its job, run and round.

Protobuf fields may come in any order, so the label is appended to a finished file. Its last property repeats
the others as JSON with a checksum of the file, and can be read without parsing the graph.
"""

import zlib

import msgspec
from msgspec import field

from fedge import checksums
from fedge.model.graph import encode_metadata
from fedge.storage import Bytes

LABEL_VERSION = 1
_MAX_LABEL_BYTES = 4096


class ModelLabel(msgspec.Struct, frozen=True):
    """The origin of a model."""

    job: str = field(name="job")
    run: str = field(name="run")
    round: int = field(name="round")
    id: str = field(name="id")  # It is the same on all devices, even if each has fine-tuned the model.


class _Trailer(msgspec.Struct, frozen=True):
    version: int = field(name="fedge_label")
    label: ModelLabel = field(name="label")
    size: int = field(name="size")  # The number of bytes before the label.
    model_checksum: int = field(name="model_checksum")  # Their CRC-32.


def add_label(onnx: bytes, label: ModelLabel) -> bytes:
    """Return the serialized model `onnx` with `label` in its metadata."""
    return onnx + encode_label(onnx, label)


def encode_label(onnx: bytes, label: ModelLabel) -> bytes:
    """Return the bytes that `add_label` appends to `onnx`."""
    trailer = msgspec.json.encode(_Trailer(LABEL_VERSION, label, len(onnx), zlib.crc32(onnx)))
    properties = {"job": label.job, "run": label.run, "round": str(label.round)}
    return encode_metadata(properties | {"fedge": checksums.add_json_checksum(trailer).decode()})


def parse_label(content: Bytes) -> ModelLabel | None:
    """Return the label of the ONNX file `content`, or None if it has none. Raise ValueError if damaged."""
    tail = bytes(content[-_MAX_LABEL_BYTES:])
    start = tail.rfind(checksums.JSON_PREFIX)
    if start < 0:
        if b'"fedge_label"' in tail:
            raise ValueError("its label is corrupt")
        return None
    trailer = msgspec.json.decode(checksums.verify_json_checksum(tail[start:]), type=_Trailer)
    if zlib.crc32(memoryview(content)[: trailer.size]) != trailer.model_checksum:
        raise ValueError("checksum mismatch")
    return trailer.label
