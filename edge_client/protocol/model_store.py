"""Makes a device's model files match the server's manifest.

Each file's label says which model it is, so no index can disagree with the files after a crash. Applying a
manifest again changes nothing, and completes whatever a crash has interrupted.
"""

import logging
from typing import NamedTuple

import msgspec
from msgspec import field

from edge_client.protocol.model_files import ModelFiles, get_model_name, get_previous_name
from fedge import checksums
from fedge.model.label import ModelLabel, encode_label, parse_label
from fedge.protocol.manifest import (
    BEST_SLOT_SUFFIX,
    DEFAULT_SLOT,
    UNVERSIONED_MODEL_ID,
    Manifest,
    compute_manifest_id,
)
from fedge.protocol.messages import ModelReport
from fedge.storage import Disk

MANIFEST_FILE = "manifest"

log = logging.getLogger(__name__)


class SlotChange(NamedTuple):
    """An action for the driver: `slot` holds another model. `label` is None for one from fedge 0.1.0."""

    slot: str
    label: ModelLabel | None


class _StoredManifest(msgspec.Struct, frozen=True):
    """The last manifest that the device has received."""

    manifest: Manifest = field(default_factory=dict, name="manifest")
    # The slots of the manifest before it, whose files may not have been deleted yet.
    removed_slots: list[str] = field(default_factory=list, name="removed")
    skipped_ids: list[bytes] = field(default_factory=list, name="skipped")  # The models that gave no file.
    policy_checksum: int = field(default=0, name="policy")  # That of the policy under which they gave none.
    version: int = field(default=1, name="version")


class ModelStore:
    """The models that a device holds for its application."""

    def __init__(self, disk: Disk, files: ModelFiles, policy_checksum: int = 0) -> None:
        """Load the manifest from `disk`. A model that was declined is requested again under a new policy."""
        self._disk = disk
        self._files = files
        self._changes: list[SlotChange] = []
        try:
            encoded = checksums.verify_checksum(disk.read(MANIFEST_FILE))
            self._stored = msgspec.msgpack.decode(encoded, type=_StoredManifest)
        except (ValueError, msgspec.DecodeError):  # The server sends it again.
            self._stored = _StoredManifest()
        if self._stored.policy_checksum != policy_checksum:
            self._stored = msgspec.structs.replace(
                self._stored, skipped_ids=[], policy_checksum=policy_checksum
            )
        self._held_ids: dict[str, bytes | None] = {}
        self.report: bytes | ModelReport = b""  # The value of `CheckIn.models`.
        if self._stored.manifest:
            self.apply_manifest(self._stored.manifest)

    @property
    def is_complete(self) -> bool:
        """Whether the device needs no model of its manifest."""
        return not any(map(self.is_missing, self._stored.manifest.values()))

    def apply_manifest(self, manifest: Manifest) -> None:
        """Give each slot its model from the device's own files if possible, and delete all other slots."""
        stored = self._stored
        if list(manifest.items()) != list(stored.manifest.items()):
            self._remove_slots()
            self._write_manifest(
                manifest=manifest,
                removed_slots=[slot for slot in stored.manifest if slot not in (DEFAULT_SLOT, *manifest)],
                skipped_ids=[model_id for model_id in stored.skipped_ids if model_id in manifest.values()],
            )
        known_ids = self._held_ids
        self._held_ids = {
            slot: known_ids[slot] if slot in known_ids else self._identify_file(get_model_name(slot))
            for slot in manifest
        }
        staged_id = self._identify_file(self._files.staging_name)
        if staged_id is not None:  # It may be the only copy.
            self._install_staged_model(staged_id)
        for model_id in dict.fromkeys(manifest.values()):
            if self.is_missing(model_id) and (source_name := self._find_copy(model_id)):
                self._files.copy(source_name, self._files.staging_name)
                self._install_staged_model(model_id)
        self._remove_slots()
        self.report = self._build_report()

    def is_missing(self, model_id: bytes) -> bool:
        """Return whether a slot lacks the model `model_id`, which the device has not skipped."""
        return model_id not in self._stored.skipped_ids and bool(self._list_outdated_slots(model_id))

    def add_model(self, onnx: bytes, label: ModelLabel) -> None:
        """Put `onnx` in the slots that the manifest gives it. If it is empty, stop requesting the model."""
        model_id = bytes.fromhex(label.id)
        if not self.is_missing(model_id):  # The manifest has changed during the export.
            return
        if onnx:
            self._files.write_staged(onnx, encode_label(onnx, label))
            self._install_staged_model(model_id, label)
        else:
            self._write_manifest(skipped_ids=[*self._stored.skipped_ids, model_id])
        self.report = self._build_report()

    def take_changes(self) -> list[SlotChange]:
        """Remove and return the changes since the previous call."""
        changes = self._changes
        self._changes = []
        return changes

    def _write_manifest(self, **changed_fields: object) -> None:
        stored = msgspec.structs.replace(self._stored, **changed_fields)
        self._disk.write(MANIFEST_FILE, checksums.add_checksum(msgspec.msgpack.encode(stored)))
        self._stored = stored

    def _list_outdated_slots(self, model_id: bytes) -> list[str]:
        manifest = self._stored.manifest
        return [slot for slot in manifest if manifest[slot] == model_id != self._held_ids[slot]]

    def _identify_file(self, name: str) -> bytes | None:
        """Return the id of the model in the file `name`, or None if the file is missing or damaged."""
        content = self._files.read(name)
        try:
            label = parse_label(content)
        except ValueError as error:
            log.warning("%s is damaged (%s), so it is not used.", name, error)
            return None
        if label:
            return bytes.fromhex(label.id)
        return UNVERSIONED_MODEL_ID if content else None

    def _find_copy(self, model_id: bytes) -> str | None:
        """Return the name of an intact file that holds the model `model_id`, if there is one."""
        slots = [DEFAULT_SLOT]
        names = []
        if model_id != UNVERSIONED_MODEL_ID:
            slots = [*self._list_outdated_slots(model_id), *self._held_ids, *self._stored.removed_slots]
            names = [get_model_name(slot) for slot, held_id in self._held_ids.items() if held_id == model_id]
        names += map(get_previous_name, dict.fromkeys(slots))
        return next((name for name in names if self._may_hold_model(name, model_id)), None)

    def _may_hold_model(self, name: str, model_id: bytes) -> bool:
        """Return whether the file `name` is the model. Only a file whose end has the id is read whole."""
        has_id = model_id.hex().encode() in bytes(self._files.read(name)[-256:])
        return has_id and self._identify_file(name) == model_id

    def _install_staged_model(self, model_id: bytes, label: ModelLabel | None = None) -> None:
        """Move the staged model `model_id` to the slots that lack it, which keep theirs as the previous."""
        files = self._files
        label = label or parse_label(files.read(files.staging_name))  # Reading maps the whole file.
        for slot in self._list_outdated_slots(model_id):
            is_intact = self._held_ids[slot] is not None and files.read(get_model_name(slot))
            if is_intact and not slot.endswith(BEST_SLOT_SUFFIX):
                files.copy(get_model_name(slot), get_previous_name(slot))
            files.copy(files.staging_name, get_model_name(slot))
            self._held_ids[slot] = model_id
            self._changes.append(SlotChange(slot, label))
        files.remove(files.staging_name)

    def _remove_slots(self) -> None:
        for slot in self._stored.removed_slots:
            self._files.remove(get_previous_name(slot))
            self._files.remove(get_model_name(slot))

    def _build_report(self) -> bytes | ModelReport:
        """Return the manifest's id, together with the slots that differ from it if there are any."""
        manifest = self._stored.manifest
        other_ids = {}
        skipped_indices = []
        for index, (slot, model_id) in enumerate(manifest.items()):
            if self._held_ids[slot] != model_id:
                other_ids[index] = self._held_ids[slot]
                if model_id in self._stored.skipped_ids:
                    skipped_indices.append(index)
        manifest_id = compute_manifest_id(manifest)
        return ModelReport(manifest_id, other_ids, tuple(skipped_indices)) if other_ids else manifest_id
