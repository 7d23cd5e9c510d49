"""A collector for a subset of the shards, which leaves every admission decision to the server.

Its only I/O is to its disk. It only forwards the server's receipts, so it can safely be replaced at any time,
even while it is still running.
"""

from msgspec.structs import replace

from broker_server.cluster.messages import (
    AdmissionResult,
    AdviseSleepCommand,
    AssignTaskCommand,
    CollectorCommand,
    CollectorReport,
    DeliveryResult,
    DeviceLookupResult,
    OpenStageCommand,
    PendingUpdate,
    RemoveDeviceCommand,
    SendFinishRequestCommand,
    SetDevicesCommand,
    StageCodec,
)
from broker_server.collector.collector import Collector
from broker_server.collector.interface import PollSettings, ServerLoad
from broker_server.collector.model_deliveries import DeploymentState
from broker_server.collector.received_offer import ReceivedOffer
from broker_server.collector.run_collector import RunCollector
from broker_server.collector.sessions import SessionTable
from broker_server.collector.upload_admission import CommittedUpdate, UploadAdmission
from broker_server.fleet.registry import DeviceRecord
from broker_server.stage.stage import Stage
from fedge.errors import FedgeError
from fedge.protocol.envelope import Publish, Topics
from fedge.protocol.fields import sanitize_text
from fedge.protocol.messages import ChunkRequest
from fedge.storage import Disk

MAX_PENDING_LOOKUPS = 1024


class _LookupRequiredError(Exception):
    """The sender's record must be requested from the server."""


class DeferredAdmission(UploadAdmission):
    """Validates and stores updates, and queues them for the server's decision.

    Its journal only stores payloads. An update is accepted once the server's journal refers to it.
    """

    def __init__(self, disk: Disk, subdirectory: str) -> None:
        super().__init__(disk, lambda _: CommittedUpdate())
        self._subdirectory = subdirectory
        self.unreported_updates: list[PendingUpdate] = []
        # These offers keep their data, because the server may ask for another validation.
        self.pending_offers: dict[str, ReceivedOffer] = {}

    def handle_offer(self, device: str, offer: ReceivedOffer) -> ChunkRequest | None:
        """Return a request for the missing chunks of `offer`, or else queue `offer` for the server."""
        if device in self.pending_offers:
            return None
        stored = None
        refusal_reason = None
        if self.expects_update(device, offer):
            try:
                result = self.assembler.handle_offer(self.stage, device, offer)
            except ValueError as error:
                refusal_reason = sanitize_text(error)
            else:
                if isinstance(result, ChunkRequest):
                    return result
                self.journal.append(result.entry, result.payload)
                location = self.journal.locations[device]
                stored = result.entry, replace(location, file=f"{self._subdirectory}/{location.file}")
                offer = replace(offer, data=result.blob)
            self.assembler.discard_upload(device)
        self.pending_offers[device] = offer
        self.unreported_updates.append(
            PendingUpdate(device, replace(offer, data=b""), self.stage.number, stored, refusal_reason)
        )
        return None


class ShardCollector:
    """Adapts a `Collector` to the server's commands, and accumulates a report for the server.

    `disk` accesses `subdirectory` of the run directory. The first command must be `OpenStageCommand`.
    """

    _run: RunCollector

    def __init__(self, disk: Disk, subdirectory: str, topics: Topics, boot: int) -> None:
        self.report = CollectorReport()
        # A lookup result is kept only while the message that required it is handled.
        self._lookup_results: dict[str, DeviceRecord | None] = {}
        self._messages_awaiting_lookup: dict[str, tuple[str, bytes]] = {}  # Each sender's last is kept.
        self._sessions = SessionTable(self._get_device_record, topics, boot)
        self._admission = DeferredAdmission(disk, subdirectory)
        self._collector = Collector(self._sessions)
        self._has_run = False
        self._stage_codec = StageCodec()
        self._last_reported_fetch_at = 0.0
        self._deliveries: dict[bytes, Stage | str | None] = {}  # None while the server's result is awaited.

    @property
    def next_deadline(self) -> float:
        """The time at which `step` must be called, even if no message arrives."""
        return self._collector.next_deadline

    @property
    def is_full(self) -> bool:
        """Whether the caller must stop passing messages until the server has answered some lookups."""
        return len(self._messages_awaiting_lookup) >= MAX_PENDING_LOOKUPS

    def handle_message(self, topic: str, data: bytes, now: float) -> None:
        """Process `data` from `topic`, or buffer it until the server has looked up its sender."""
        try:
            self._collector.handle_message(topic, data, now)
        except _LookupRequiredError:
            device = topic.rpartition("/")[2]
            if device not in self._messages_awaiting_lookup:
                self.report.unknown_devices.append(device)
            self._messages_awaiting_lookup[device] = topic, data

    def handle_command(self, command: CollectorCommand, now: float) -> None:
        """Apply the server's `command`."""
        collector = self._collector
        match command:
            case AdmissionResult():
                self._handle_admission_result(command)
            case AdviseSleepCommand(device, seconds):
                self._run.advise_sleep(device, seconds)
            case AssignTaskCommand(device):
                self._run.assign_task([device])
            case DeviceLookupResult(device, record):
                topic, data = self._messages_awaiting_lookup.pop(device)
                self._lookup_results = {device: record}
                collector.handle_message(topic, data, now)
                self._lookup_results = {}
            case OpenStageCommand():
                stage = self._stage_codec.decode_stage(command)
                if not self._has_run:
                    self._has_run = True
                    self._run = collector.add_run(stage.run_id, self._admission)
                self._run.open_stage(stage, command.selected_devices)
            case SetDevicesCommand(devices):
                self._run.set_devices(devices, now)
            case RemoveDeviceCommand(device):
                collector.remove_device(device)
            case SendFinishRequestCommand(device, request):
                self._run.send_finish_request(device, request)
            case PollSettings():
                collector.set_poll_settings(command)
            case DeploymentState():
                self._deliveries = {}
                collector.set_deployments(command, self._take_delivery)
            case DeliveryResult(model_id, result):
                self._deliveries[model_id] = result

    def step(self, now: float, load: ServerLoad) -> list[Publish]:
        """Sync the journal, then add the new updates to the report, and return the messages to publish."""
        collector = self._collector
        report = self.report
        run = self._run
        collector.sync_and_acknowledge(now, load)
        statuses, _ = run.take_events()
        report.statuses |= statuses
        collector.dispatch_tasks(now, load)
        report.holdings |= collector.take_holdings()
        report.pending_updates += self._admission.unreported_updates
        self._admission.unreported_updates = []
        if not report.enrollment_requests:
            report.enrollment_requests = self._sessions.take_enrollment_requests()
        bytes_up, bytes_down = run.take_traffic()
        report.bytes_up += bytes_up
        report.bytes_down += bytes_down
        if run.last_fetch_at > self._last_reported_fetch_at:
            self._last_reported_fetch_at = run.last_fetch_at
            report.last_fetch_stage = self._admission.stage.number
        return self._sessions.take_outgoing()

    def take_report(self) -> CollectorReport | None:
        """Return the accumulated report and start a new one, or return `None` if it is empty."""
        empty_report = CollectorReport()
        if self.report == empty_report:
            return None
        report = self.report
        self.report = empty_report
        return report

    def _get_device_record(self, device: str) -> DeviceRecord | None:
        """Return the server's lookup result for `device`, or raise `_LookupRequiredError`.

        Results are not cached, so a collector that was replaced cannot start a session with any device.
        """
        if device not in self._lookup_results:
            raise _LookupRequiredError
        return self._lookup_results[device]

    def _take_delivery(self, model_id: bytes) -> Stage | None:
        """Return the server's result for `model_id`, or request it. Raise FedgeError if it is an error."""
        if model_id not in self._deliveries:
            self._deliveries[model_id] = None
            self.report.requested_models.append(model_id)
        result = self._deliveries[model_id] and self._deliveries.pop(model_id)
        if isinstance(result, str):
            raise FedgeError(result)
        return result

    def _handle_admission_result(self, result: AdmissionResult) -> None:
        """Forward the receipt in `result` to its device, or validate the offer again if there is none."""
        offer = self._admission.pending_offers.pop(result.device)
        if result.is_selected:
            self._admission.selected_devices.add(result.device)
        else:
            self._admission.selected_devices.discard(result.device)
        if session := self._sessions.by_name.get(result.device):
            if result.receipt:
                self._sessions.send_response(session, result.receipt, session.last_received_sequence)
            else:
                self._run.handle_offer(session, offer)
