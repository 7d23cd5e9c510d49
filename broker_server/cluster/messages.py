"""The messages between the server and a collector on a worker: commands to it, and reports from it."""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeAlias

from broker_server.collector.interface import DeviceStatus, PollSettings
from broker_server.collector.model_deliveries import DeploymentState
from broker_server.collector.received_offer import ReceivedOffer
from broker_server.collector.sessions import Rejection
from broker_server.fleet.registry import DeviceRecord
from broker_server.stage.journal import JournalEntry, PayloadLocation
from broker_server.stage.model_history import HistoryEntry
from broker_server.stage.stage import Stage
from fedge.protocol.manifest import Manifest
from fedge.protocol.messages import FinishRequest, Receipt

_UNSET = object()


class OpenStageCommand(NamedTuple):
    """A command to open a stage. It omits the plan, blobs and deltas that the collector already has."""

    changed_fields: dict[str, Any]  # The fields of `Stage` that differ from the previous stage's.
    cached_delta_stages: list[int]  # The stage numbers of the deltas to prepend to the model history.
    selected_devices: list[str]


class StageCodec:
    """Encodes each stage relative to the previous one. The server and the collector each keep one."""

    def __init__(self) -> None:
        self._fields: dict[str, Any] = {}
        self._deltas_by_stage: dict[int, HistoryEntry] = {}

    def encode_stage(self, stage: Stage, selected_devices: list[str]) -> OpenStageCommand:
        """Return the command that opens `stage`. Its fields are compared with the last ones by identity."""
        values = {stage_field.name: getattr(stage, stage_field.name) for stage_field in fields(stage)}
        changed_fields = {
            name: value for name, value in values.items() if value is not self._fields.get(name, _UNSET)
        }
        self._fields = values
        cached_stages = []
        if history := changed_fields.get("model_history"):
            cached_stages = [delta.stage for delta in history.deltas if delta.stage in self._deltas_by_stage]
            changed_fields["model_history"] = history.with_deltas(history.deltas[len(cached_stages) :])
            self._deltas_by_stage = {delta.stage: delta for delta in history.deltas}
        return OpenStageCommand(changed_fields, cached_stages, selected_devices)

    def decode_stage(self, command: OpenStageCommand) -> Stage:
        """Return the stage that `command` encodes. All earlier commands must have been decoded, in order."""
        self._fields |= command.changed_fields
        if history := command.changed_fields.get("model_history"):
            deltas = [self._deltas_by_stage[number] for number in command.cached_delta_stages]
            deltas += history.deltas
            self._fields["model_history"] = history.with_deltas(deltas)
            self._deltas_by_stage = {delta.stage: delta for delta in deltas}
        return Stage(**self._fields)


class SetDevicesCommand(NamedTuple):
    """A command to run on `devices`, or on the whole fleet if that is None."""

    devices: frozenset[str] | None


class DeliveryResult(NamedTuple):
    """The stage that delivers the model `model_id`, which a collector has requested or will soon need."""

    model_id: bytes
    stage: Stage | str  # The latter is the reason why it cannot be read.


class AssignTaskCommand(NamedTuple):
    """A command to select `device` for the current stage."""

    device: str


class AdviseSleepCommand(NamedTuple):
    """A command to tell `device` that no task is expected for `seconds`."""

    device: str
    seconds: int


class SendFinishRequestCommand(NamedTuple):
    """A command to push `request` to `device`."""

    device: str
    request: FinishRequest


class RemoveDeviceCommand(NamedTuple):
    """A command to end the session of the revoked `device`."""

    device: str


class DeviceLookupResult(NamedTuple):
    """The server's response for one of the `unknown_devices` in a report."""

    device: str
    record: DeviceRecord | None


class AdmissionResult(NamedTuple):
    """The server's decision on a `PendingUpdate`."""

    device: str
    receipt: Receipt | None  # `None` means that the validation is stale, and must be repeated.
    is_selected: bool  # Whether the server still expects an update from the device.


CollectorCommand: TypeAlias = (
    OpenStageCommand
    | SetDevicesCommand
    | AssignTaskCommand
    | AdviseSleepCommand
    | SendFinishRequestCommand
    | RemoveDeviceCommand
    | PollSettings
    | DeploymentState
    | DeliveryResult
    | DeviceLookupResult
    | AdmissionResult
)


class PendingUpdate(NamedTuple):
    """An offer that awaits the server's decision, with the result of any validation by the collector."""

    device: str
    offer: ReceivedOffer  # Its inline data is removed.
    stage_number: int  # The stage that was open at the collector.
    stored: tuple[JournalEntry, PayloadLocation] | None = None  # This is set if it is valid and on disk.
    refusal_reason: str | None = None  # This is set if it is invalid.


class WorkerWarning(NamedTuple):
    """A warning from a worker, for the server's log."""

    message: str
    rejection: Rejection | None = None


@dataclass
class CollectorReport:
    """The events at one collector since its previous report."""

    statuses: dict[str, DeviceStatus] = field(default_factory=dict)
    pending_updates: list[PendingUpdate] = field(default_factory=list)
    unknown_devices: list[str] = field(default_factory=list)  # The collector needs the keys of these senders.
    enrollment_requests: dict[bytes, str] = field(default_factory=dict)
    requested_models: list[bytes] = field(default_factory=list)  # The collector needs their deliveries.
    holdings: dict[str, Manifest] = field(default_factory=dict)
    bytes_up: int = 0
    bytes_down: int = 0
    last_fetch_stage: int = 0  # The number of the last stage in which a device requested a chunk.
    is_connected: bool | None = None  # The state of the broker connection, or `None` if it is unchanged.
    warnings: list[WorkerWarning] = field(default_factory=list)
