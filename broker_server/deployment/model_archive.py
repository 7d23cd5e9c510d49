"""The files from which the server delivers a model, which outlive the model's run."""

from collections.abc import Iterable
from typing import cast

import msgspec
from msgspec import field

from broker_server.stage.model_history import HistoryEntry, ModelHistory
from broker_server.stage.stage import Stage
from fedge import checksums
from fedge.errors import FedgeError
from fedge.model.plan import Plan
from fedge.protocol.chunking import describe_blob
from fedge.protocol.messages import Blob, BlobName
from fedge.storage import Disk, format_path

ARCHIVE_VERSION = 1
_MAX_EMBEDDED_BYTES = 2**18  # A larger blob has its own file, which all models that use it share.


class _StoredDelivery(msgspec.Struct, frozen=True):
    """The parts of a delivery's `Stage`."""

    version: int = field(name="version")
    run_id: bytes = field(name="run_id")
    stage: int = field(name="stage")
    round: int = field(name="round")
    blobs: dict[BlobName, bytes | Blob] = field(name="blobs")
    tensor_sizes: tuple[int, ...] = field(name="tensor_sizes")
    snapshot: bytes = field(name="snapshot")
    deltas: list[HistoryEntry] = field(name="deltas")


def write_delivery(disk: Disk, model_id: bytes, stage: Stage) -> None:
    """Store the delivery `stage` of the model `model_id`."""
    history = stage.model_history
    assert history
    blobs: dict[BlobName, bytes | Blob] = {}
    for name, (descriptor, content) in stage.blobs.items():
        blobs[name] = content if len(content) <= _MAX_EMBEDDED_BYTES else descriptor
        file_name = _get_blob_file_name(descriptor)
        if blobs[name] is descriptor and disk.read(file_name) != content:
            disk.write(file_name, content, private=True)
    stored = _StoredDelivery(
        ARCHIVE_VERSION,
        stage.run_id,
        stage.number,
        stage.round,
        blobs,
        tuple(history.tensor_sizes),
        cast(bytes, checksums.Uncopied(history.snapshot)),
        [entry._replace(delta=cast(bytes, checksums.Uncopied(entry.delta))) for entry in history.deltas],
    )
    disk.write(_get_file_name(model_id), checksums.encode_with_checksum(stored), private=True)


def read_delivery(disk: Disk, model_id: bytes) -> Stage:
    """Return the argument of `write_delivery`. Raise FedgeError if a file is missing or damaged."""
    file_name = _get_file_name(model_id)
    try:
        stored = _read_stored_delivery(disk, model_id)
        if stored.version > ARCHIVE_VERSION:
            raise ValueError(f"a later release wrote it, with version {stored.version}")
        blobs = {}
        for name, value in stored.blobs.items():
            content = value if isinstance(value, bytes) else bytes(disk.read(_get_blob_file_name(value)))
            blobs[name] = describe_blob(content), content
            if isinstance(value, Blob) and blobs[name][0] != value:
                file_name = _get_blob_file_name(value)
                raise ValueError("digest mismatch")
        history = ModelHistory.from_snapshot(stored.snapshot, stored.tensor_sizes, stored.deltas)
    except (ValueError, msgspec.DecodeError) as error:
        raise FedgeError(
            f"{format_path(disk, file_name)} is damaged or missing ({error}). "
            "Run `fedge deploy` with the model's run to write it again."
        ) from None
    plan, frozen_weights = Plan.open_packed(blobs["plan"][1])
    if frozen_weights:
        frozen_weights.blob = blobs["frozen"][1]
    return Stage(stored.run_id, stored.stage, "deliver", stored.round, stored.stage, plan, blobs, history, ())


def remove_delivery(disk: Disk, model_id: bytes) -> None:
    """Delete the file of the model `model_id`."""
    disk.remove(_get_file_name(model_id))


def select_deleted_models(disk: Disk, model_ids: Iterable[bytes]) -> set[bytes]:
    """Return those of `model_ids` that have no file."""
    file_names = set(disk.list_files())
    return {model_id for model_id in model_ids if _get_file_name(model_id) not in file_names}


def remove_unshared_blobs(disk: Disk, model_ids: Iterable[bytes], kept_ids: Iterable[bytes]) -> None:
    """Delete the blob files that the models `model_ids` use, unless one of the models `kept_ids` does too."""
    file_names = {name for model_id in model_ids for name in _list_blob_files(disk, model_id)}
    for model_id in kept_ids:
        if not file_names:
            return
        file_names -= _list_blob_files(disk, model_id)
    for file_name in file_names:
        disk.remove(file_name)


def _list_blob_files(disk: Disk, model_id: bytes) -> set[str]:
    """Return the blob files of the model `model_id`, or none if its own file is missing or damaged."""
    try:
        stored = _read_stored_delivery(disk, model_id)
    except (ValueError, msgspec.DecodeError):
        return set()
    return {_get_blob_file_name(blob) for blob in stored.blobs.values() if isinstance(blob, Blob)}


def _read_stored_delivery(disk: Disk, model_id: bytes) -> _StoredDelivery:
    content = checksums.view_verified_content(disk.read(_get_file_name(model_id)))
    return msgspec.msgpack.decode(content, type=_StoredDelivery)


def _get_file_name(model_id: bytes) -> str:
    return f"model-{model_id.hex() or 'unversioned'}"


def _get_blob_file_name(blob: Blob) -> str:
    return f"blob-{blob.digest[:16].hex()}"
