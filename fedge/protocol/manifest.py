"""The manifest, which lists the models that one device should hold.

A slot is the location of one model on a device: "" for STATE/model.onnx, NAME for the model of the job
NAME, and NAME/best for its best model so far.
"""

from typing import Annotated, TypeAlias

import msgspec
from msgspec import Meta

from fedge import _core
from fedge.protocol.envelope import is_valid_name
from fedge.protocol.fields import ShortDigest, ShortText, Unsigned, shorten_digest
from fedge.protocol.limits import MAX_SLOT_COUNT
from fedge.protocol.messages import Message

DEFAULT_SLOT = ""
BEST_SLOT_SUFFIX = "/best"
DELIVERY_STAGE = 0  # The stage number in a delivery's tasks. Those of a run start at 1.
UNVERSIONED_MODEL_ID = b""  # A model that fedge 0.1.0 delivered, whose file has no label.

Manifest: TypeAlias = dict[str, bytes]  # The model id of each slot. Reports refer to slots by their index.
# An integer is the index of an earlier slot that has the same model.
_EncodedManifest: TypeAlias = Annotated[dict[str, ShortDigest | Unsigned], Meta(max_length=MAX_SLOT_COUNT)]


class DeliveryPayload(Message, frozen=True):
    """The `phase_payload` of a delivery task."""

    manifest: msgspec.Raw
    slot_index: Unsigned  # That of a slot which holds the task's model.
    run_name: ShortText  # Empty if it is the job's name.
    round: Unsigned  # The last one that has trained the model.
    is_final: bool  # As in `ManifestMessage`.


def encode_manifest(manifest: Manifest) -> bytes:
    """Return the wire form of `manifest`, which contains each model id once."""
    model_ids = list(manifest.values())
    entries: dict[str, bytes | int] = {}
    for index, (slot, model_id) in enumerate(manifest.items()):
        first_index = model_ids.index(model_id)
        entries[slot] = model_id if first_index == index else first_index
    return msgspec.msgpack.encode(entries)


def decode_manifest(data: bytes | msgspec.Raw) -> Manifest:
    """Return the argument of `encode_manifest`. Raise ValueError if `data` or a slot's name is invalid."""
    try:
        entries = msgspec.msgpack.decode(data, type=_EncodedManifest)
    except msgspec.DecodeError as error:
        raise ValueError(f"the manifest is malformed: {error}") from None
    manifest: Manifest = {}
    for slot, value in entries.items():
        if slot != DEFAULT_SLOT and not is_valid_name(slot.removesuffix(BEST_SLOT_SUFFIX)):
            raise ValueError(f"the manifest has the invalid slot {slot[:80]!r}")
        if isinstance(value, int) and value >= len(manifest):
            raise ValueError(f"the manifest's slot {slot!r} refers to the later index {value}")
        manifest[slot] = list(manifest.values())[value] if isinstance(value, int) else value
    return manifest


def compute_manifest_id(manifest: Manifest) -> bytes:
    """Return the short digest by which a device reports `manifest`, which is no bytes for an empty one."""
    return shorten_digest(_core.compute_digest(encode_manifest(manifest))) if manifest else b""
