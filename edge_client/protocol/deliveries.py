"""The device's side of a delivery: the manifest that its task carries, and the model that it exports."""

import logging

import msgspec

from edge_client.protocol.actions import Action, DeviceEvent
from edge_client.protocol.model_store import ModelStore
from edge_client.protocol.work_items import ExportResult, WorkItem
from fedge.model.label import ModelLabel
from fedge.protocol.envelope import parse_message
from fedge.protocol.fields import ShortText, sanitize_text
from fedge.protocol.manifest import DeliveryPayload, decode_manifest
from fedge.protocol.messages import ManifestMessage

log = logging.getLogger(__name__)


class _NamedJob(msgspec.Struct):
    name: ShortText


class Deliveries:
    """Applies the server's messages to a `ModelStore`, and collects the resulting actions."""

    def __init__(self, models: ModelStore) -> None:
        self.models = models
        self._is_final = False  # As in the last `ManifestMessage` or `DeliveryPayload`.

    @property
    def are_jobs_done(self) -> bool:
        """Whether the device's jobs are over, and it holds their models. `take_actions` resets this."""
        return self._is_final and self.models.is_complete

    def handle_manifest(self, message: ManifestMessage) -> None:
        """Apply the manifest in `message`. An invalid one is ignored."""
        try:
            manifest = decode_manifest(message.manifest)
        except ValueError as error:
            log.warning("The server's list of models is ignored: %s", error)
            return
        if manifest:
            self.models.apply_manifest(manifest)
        self._is_final = message.is_final

    def accept_task(self, phase_payload: bytes) -> bool:
        """Apply the manifest in a delivery's `phase_payload`. Return whether its model is still needed."""
        try:
            payload, model_id = _parse_payload(phase_payload)
        except ValueError as error:
            log.warning("A delivery is ignored: %s", error)
            return False
        self.handle_manifest(ManifestMessage(bytes(payload.manifest), payload.is_final))
        return self.models.is_missing(model_id)

    def store_export(self, work: WorkItem, export: ExportResult) -> None:
        """Store the `export` of `work`, whose task `accept_task` has accepted."""
        payload, model_id = _parse_payload(work.task.phase_payload)
        job_name = sanitize_text(msgspec.msgpack.decode(work.blobs["job"], type=_NamedJob).name)
        label = ModelLabel(
            job_name, sanitize_text(payload.run_name) or job_name, payload.round, model_id.hex()
        )
        if not export.onnx:
            log.info("The run %s leaves no model: %s.", label.run, export.missing_reason)
        self.models.add_model(export.onnx, label)

    def take_actions(self) -> list[Action]:
        """Remove and return the changed slots, and the end of the device's jobs if that has come."""
        actions: list[Action] = [*self.models.take_changes()]
        if self.are_jobs_done:
            self._is_final = False
            actions.append(DeviceEvent("delivered"))
        return actions


def _parse_payload(data: bytes) -> tuple[DeliveryPayload, bytes]:
    """Return the payload in `data`, and the id of its model. Raise ValueError if it is invalid."""
    payload = parse_message(data, DeliveryPayload)
    model_ids = list(decode_manifest(payload.manifest).values())
    if payload.slot_index >= len(model_ids):
        raise ValueError(f"its manifest has no model at the index {payload.slot_index}")
    return payload, model_ids[payload.slot_index]
