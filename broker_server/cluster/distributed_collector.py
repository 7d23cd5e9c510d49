"""The server's interface to a cluster's shard collectors, which presents them as one collector.

The shard collectors decrypt, validate and store updates. The server records each update's location in its own
journal and issues the receipt, so an accepted update is counted exactly once even if a collector fails.
"""

import dataclasses
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, Self, TypeVar

from broker_server.cluster.messages import (
    AdmissionResult,
    AdviseSleepCommand,
    AssignTaskCommand,
    CollectorCommand,
    CollectorReport,
    DeliveryResult,
    DeviceLookupResult,
    PendingUpdate,
    RemoveDeviceCommand,
    SendFinishRequestCommand,
    SetDevicesCommand,
    StageCodec,
)
from broker_server.collector.interface import DeviceStatus, PollSettings, RunEvents, ServerLoad
from broker_server.collector.model_deliveries import DeliveryReader, DeploymentState
from broker_server.collector.sessions import SessionTable
from broker_server.collector.upload_admission import UploadAdmission
from broker_server.stage.journal import Journal
from broker_server.stage.stage import Stage
from fedge.errors import FedgeError
from fedge.protocol.envelope import get_shard_index
from fedge.protocol.manifest import Manifest
from fedge.protocol.messages import FinishRequest

# After the collectors are replaced, a device has the announcement's window plus this time to check in.
CHECK_IN_TIMEOUT_SECONDS = 10.0
T = TypeVar("T")

log = logging.getLogger(__name__)


class CollectorProxy(Protocol):
    """A channel to one shard collector. Commands arrive in order, or the collector is considered failed."""

    def send_commands(self, commands: list[CollectorCommand]) -> None:
        """Queue `commands` for the collector, without blocking."""

    def take_report(self) -> CollectorReport | None:
        """Return the collector's next report, or `None` if none has arrived."""


class CollectorPool(Protocol):
    """Starts shard collectors, and replaces them when one fails."""

    def get_proxies(self) -> Sequence[CollectorProxy]:
        """Return the current proxies. Proxy i of n handles the shards i, i + n, i + 2n and so on.

        A different sequence object means that all collectors have been replaced.
        """

    def handle_stage_opened(self, journal: Journal) -> None:
        """Remove the files of former collectors to which the new stage's `journal` does not refer."""

    def handle_all_connected(self) -> None:
        """Make the server ask devices to check in, because every collector is now subscribed."""


class DistributedCollector:
    """Implements `CollectorInterface` and `RunCollectorInterface`, which document its methods.

    It serves one run in its lifetime, because the workers store their files in that run's directory.
    """

    _uploads: UploadAdmission
    _read_delivery: DeliveryReader

    def __init__(self, pool: CollectorPool, sessions: SessionTable) -> None:
        self.sessions = sessions  # It is used for enrollments and announcements, and holds no sessions.
        self.last_fetch_at = -math.inf
        self.next_deadline = math.inf
        self._pool = pool
        self.can_add_run = True
        self._has_run = False
        self._devices: frozenset[str] | None = None
        self._changed_statuses: dict[str, DeviceStatus] = {}
        self._poll_settings = PollSettings()
        self._deployments: DeploymentState | None = None
        self._holdings: dict[str, Manifest] = {}
        # These three sequences have one item per collector.
        self._proxies: Sequence[CollectorProxy] = ()
        self._command_queues: list[list[CollectorCommand]] = []
        self._stage_codecs: list[StageCodec] = []
        self._disconnected_indices: set[int] = set()
        self._statuses: dict[str, DeviceStatus] = {}
        # These devices have not checked in since the collectors were replaced.
        self._unconfirmed_statuses: dict[str, DeviceStatus] = {}
        self._is_stage_closed = False
        self._deferred_updates: list[tuple[int, PendingUpdate]] = []  # Each has the index of its collector.

    def add_run(self, run_id: bytes, uploads: UploadAdmission) -> Self:
        self.can_add_run = False
        self._has_run = True
        self._uploads = uploads
        return self

    def remove_run(self, run_id: bytes, now: float) -> None:
        self._has_run = False
        self.next_deadline = math.inf

    def set_deployments(self, state: DeploymentState, read_delivery: DeliveryReader) -> None:
        previous_models = (self._deployments or state).catalog.models
        self._deployments = state
        self._read_delivery = read_delivery
        new_ids = state.catalog.models.keys() - previous_models.keys() if self._command_queues else ()
        results = [self._look_up_delivery(model_id) for model_id in new_ids]
        for commands in self._command_queues:
            commands.extend([state, *results])

    def take_holdings(self) -> dict[str, Manifest]:
        holdings = self._holdings
        self._holdings = {}
        return holdings

    def set_devices(self, devices: frozenset[str] | None, now: float) -> None:
        self._devices = devices
        for commands in self._command_queues:
            commands.append(SetDevicesCommand(devices))

    def take_events(self) -> RunEvents:
        statuses = self._changed_statuses
        self._changed_statuses = {}
        return statuses, self._uploads.take_admission_results()

    @property
    def journal(self) -> Journal:
        return self._uploads.journal

    def take_traffic(self) -> tuple[int, int]:
        return self.sessions.traffic.take_bytes()

    def open_stage(self, stage: Stage, selected_devices: Iterable[str]) -> set[str]:
        self.last_fetch_at = -math.inf
        self._uploads.open_stage(stage, selected_devices)
        self._pool.handle_stage_opened(self.journal)
        self._queue_stage_commands()
        self._is_stage_closed = False
        for index, update in self._deferred_updates:
            self._command_queues[index].append(self._decide_admission(update))
        self._deferred_updates = []
        return self._uploads.selected_devices

    def close_stage(self) -> None:
        self._is_stage_closed = True

    def assign_task(self, devices: Iterable[str]) -> None:
        queues = self._command_queues
        for device in devices:
            self._uploads.select_device(device)
            if queues:
                queues[get_shard_index(device) % len(queues)].append(AssignTaskCommand(device))

    def advise_sleep(self, device: str, seconds: int) -> None:
        if queues := self._command_queues:
            queues[get_shard_index(device) % len(queues)].append(AdviseSleepCommand(device, seconds))

    def send_finish_request(self, device: str, request: FinishRequest) -> None:
        if queues := self._command_queues:
            queues[get_shard_index(device) % len(queues)].append(SendFinishRequestCommand(device, request))

    def set_poll_settings(self, settings: PollSettings) -> None:
        self._poll_settings = settings
        for commands in self._command_queues:
            commands.append(settings)

    def remove_device(self, device: str) -> None:
        for commands in self._command_queues:
            commands.append(RemoveDeviceCommand(device))

    def handle_message(self, topic: str, data: bytes, now: float) -> None:
        """Do nothing, because the shard collectors receive the devices' messages."""

    def sync_and_acknowledge(self, now: float, load: ServerLoad) -> None:
        if not self._has_run:
            return
        proxies = self._pool.get_proxies()
        if proxies is not self._proxies:
            self._replace_proxies(proxies, now)
        statuses: dict[str, DeviceStatus] = {}
        if now >= self.next_deadline:
            for device, status in self._unconfirmed_statuses.items():
                statuses[device] = dataclasses.replace(status, state="silent")
            self._unconfirmed_statuses = {}
            self.next_deadline = math.inf
        for index, proxy in enumerate(proxies):
            if report := proxy.take_report():
                statuses |= report.statuses
                self._handle_report(index, report, now)
        for device, status in statuses.items():
            self._unconfirmed_statuses.pop(device, None)
            self._statuses[device] = status
        self.journal.sync()
        self._flush_commands()
        self._changed_statuses |= statuses

    def dispatch_tasks(self, now: float, load: ServerLoad) -> None:
        self._flush_commands()

    def _replace_proxies(self, proxies: Sequence[CollectorProxy], now: float) -> None:
        """Reset the per-collector state for `proxies`, and start the devices' check-in timeout."""
        self._proxies = proxies
        self._command_queues = [[] for _ in proxies]
        self._stage_codecs = [StageCodec() for _ in proxies]
        self._deferred_updates = []  # Devices offer their updates to the new collectors again.
        self._disconnected_indices = set(range(len(proxies)))
        self._unconfirmed_statuses = {
            device: status for device, status in self._statuses.items() if status.state != "silent"
        }
        announcement_window_seconds = self._poll_settings.interval_seconds / 10
        self.next_deadline = now + CHECK_IN_TIMEOUT_SECONDS + announcement_window_seconds
        self._queue_stage_commands()
        self.set_devices(self._devices, now)
        self.set_poll_settings(self._poll_settings)
        if self._deployments:
            self.set_deployments(self._deployments, self._read_delivery)

    def _queue_stage_commands(self) -> None:
        """Queue an `OpenStageCommand` for each collector, with the per-device data of its own shards only."""
        collector_count = len(self._command_queues)
        if not collector_count:
            return
        stage = self._uploads.stage
        selected = _partition_by_shard(dict.fromkeys(sorted(self._uploads.selected_devices)), collector_count)
        phase_payloads = _partition_by_shard(stage.phase_payloads, collector_count)
        response_sizes = _partition_by_shard(stage.response_sizes, collector_count)
        for index, commands in enumerate(self._command_queues):
            shard_stage = dataclasses.replace(
                stage, phase_payloads=phase_payloads[index], response_sizes=response_sizes[index]
            )
            commands.append(self._stage_codecs[index].encode_stage(shard_stage, list(selected[index])))

    def _handle_report(self, index: int, report: CollectorReport, now: float) -> None:
        """Apply `report` from the collector at `index`, except its statuses, and queue the responses."""
        sessions = self.sessions
        commands = self._command_queues[index]
        for device in report.unknown_devices:
            commands.append(DeviceLookupResult(device, sessions.get_device_record(device)))
        commands += map(self._look_up_delivery, report.requested_models)
        self._holdings |= report.holdings
        for update in report.pending_updates:
            if self._is_stage_closed and not self._uploads.get_early_receipt(update.device, update.offer):
                self._deferred_updates.append((index, update))
            else:
                commands.append(self._decide_admission(update))
        for data, topic in report.enrollment_requests.items():
            sessions.open_request(topic, data, now)
        sessions.traffic.add_bytes(report.bytes_up, report.bytes_down)
        if report.last_fetch_stage == self._uploads.stage.number:
            self.last_fetch_at = now
        for warning in report.warnings:
            log.warning("%s", warning.message, extra={"rejection": warning.rejection})
        if report.is_connected:
            self._disconnected_indices.discard(index)
            if not self._disconnected_indices:
                self._pool.handle_all_connected()
        elif report.is_connected is not None:
            self._disconnected_indices.add(index)

    def _look_up_delivery(self, model_id: bytes) -> DeliveryResult:
        try:
            return DeliveryResult(model_id, self._read_delivery(model_id) or "it is not loaded")
        except FedgeError as error:
            return DeliveryResult(model_id, str(error))

    def _decide_admission(self, update: PendingUpdate) -> AdmissionResult:
        uploads = self._uploads
        device = update.device
        receipt = uploads.get_early_receipt(device, update.offer)
        # A payload in another stage's file cannot be accepted, because it would be deleted with that file.
        if not receipt and update.stage_number == uploads.stage.number:
            if update.stored:
                receipt = uploads.accept_update(*update.stored)
            elif update.refusal_reason is not None:
                receipt = uploads.refuse_update(device, update.offer.blob.digest, update.refusal_reason)
        return AdmissionResult(device, receipt, device in uploads.selected_devices)

    def _flush_commands(self) -> None:
        for proxy, commands in zip(self._proxies, self._command_queues, strict=True):
            if commands:
                proxy.send_commands(commands.copy())
                commands.clear()


def _partition_by_shard(values_by_device: Mapping[str, T], collector_count: int) -> list[dict[str, T]]:
    """Split `values_by_device` into one dictionary per collector."""
    partitions: list[dict[str, T]] = [{} for _ in range(collector_count)]
    for device, value in values_by_device.items():
        partitions[get_shard_index(device) % collector_count][device] = value
    return partitions
