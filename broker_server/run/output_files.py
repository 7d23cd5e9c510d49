"""The names of a run's files, and the format of its safetensors files.

A model file's metadata holds its checksum, its lineage, and the checksums of the files that the weights
depend on, so one atomic write keeps all of these consistent.
"""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from broker_server.run.lineage import Ancestor
from fedge.checksums import compute_checksum
from fedge.errors import FedgeError
from fedge.storage import Bytes

MODEL_FILE = "model.safetensors"
BEST_MODEL_FILE = "best.safetensors"
REJECTED_MODEL_FILE = "rejected.safetensors"
PLAN_FILE = "plan"
PREPROCESSING_FILE = "preprocessing.json"
METRICS_FILE = "metrics.jsonl"
ROUNDS_FILE = "rounds.jsonl"
RELEASE_FILE = "release"
SETTINGS_FILE = "settings.json"
RECOVERY_HINT = "Restore it from a backup, or run `fedge serve` with the run's job to write it again."
_METADATA_KEY = "fedge"


class ModelMetadata(msgspec.Struct, frozen=True):
    """What a model file records about the run that wrote it."""

    # The CRC-32 of each file, by name.
    file_checksums: dict[str, int] = msgspec.field(name="file_checksums")
    # The last element is the run that wrote the file, and has an empty name.
    lineage: list[Ancestor] = msgspec.field(name="lineage")
    version: int = msgspec.field(default=1, name="version")
    anomaly_threshold: float | msgspec.UnsetType = msgspec.field(
        default=msgspec.UNSET, name="anomaly_threshold"
    )
    round: int | None = msgspec.field(default=None, name="round")  # The last that has trained the weights.
    # The privacy statement of `lineage`, for other tools.
    privacy: dict[str, Any] = msgspec.field(default_factory=dict, name="privacy")


def encode_model(tensors: dict[str, NDArray[Any]], metadata: ModelMetadata) -> list[Bytes]:
    """Return the parts of a safetensors file with `tensors`, `metadata` and their checksum."""
    text = msgspec.json.encode(metadata).decode()
    # The library would copy the values twice, so it only orders and describes empty tensors.
    empty_tensors = {name: np.empty(0, tensor.dtype) for name, tensor in tensors.items()}
    entry = {_METADATA_KEY: f"{_compute_model_checksum(tensors, text)} {text}"}
    header = msgspec.json.decode(safetensors.numpy.save(empty_tensors, entry)[8:])
    parts = []
    offset = 0
    for name in filter(tensors.__contains__, header):
        tensor = tensors[name]
        header[name] |= {"shape": tensor.shape, "data_offsets": (offset, offset + tensor.nbytes)}
        parts.append(np.ravel(tensor).view(np.uint8).data)
        offset += tensor.nbytes
    encoded = msgspec.json.encode(header)
    encoded += b" " * (-len(encoded) % 8)
    return [len(encoded).to_bytes(8, "little"), encoded, *parts]


def read_model(path: Path) -> tuple[dict[str, NDArray[Any]], ModelMetadata | None]:
    """Return the verified tensors and metadata. A file from fedge 0.1.0 or another tool has no metadata."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            entries = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in names}
        if _METADATA_KEY not in entries:
            if any('"file_checksums"' in value for value in entries.values()):
                raise ValueError("its metadata key is corrupt")
            return tensors, None
        checksum, _, text = entries[_METADATA_KEY].partition(" ")
        if checksum != str(_compute_model_checksum(tensors, text)):
            raise ValueError("checksum mismatch")
        return tensors, msgspec.json.decode(text, type=ModelMetadata)
    except (safetensors.SafetensorError, msgspec.DecodeError, ValueError, TypeError, AttributeError) as error:
        raise FedgeError(f"{path} is damaged ({error}). {RECOVERY_HINT}") from None


def _compute_model_checksum(tensors: Mapping[str, NDArray[Any]], metadata_text: str) -> int:
    summaries = [
        (name, array.dtype.name, array.shape, zlib.crc32(array.reshape(-1).data))
        for name, array in sorted(tensors.items())
    ]
    return compute_checksum(summaries, metadata_text)
