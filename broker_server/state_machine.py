"""The server's state machine: it takes messages and the time, and returns the messages to publish.

It does no network I/O and reads no clock. It reaches storage through the runs and the fleet registry.
"""

import logging
import math
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from broker_server.aggregation.aggregator import LocalAggregator
from broker_server.brokers.quotas import get_pacing_seconds
from broker_server.collector.collector import Collector
from broker_server.collector.enrollment import EnrollmentHandler
from broker_server.collector.interface import (
    CollectorInterface,
    PollSettings,
    RunCollectorInterface,
    ServerLoad,
)
from broker_server.collector.model_deliveries import DeploymentState
from broker_server.collector.sessions import SessionTable
from broker_server.collector.upload_admission import UploadAdmission
from broker_server.coordinator.coordinator import Coordinator
from broker_server.coordinator.finalization_runner import FinalizationRunner, run_synchronously
from broker_server.coordinator.stage_finalizer import StageFinalizer
from broker_server.deployment.store import DeploymentStore
from broker_server.fleet.registry import FleetRegistry
from broker_server.fleet.selected_fleet import SelectedFleet
from broker_server.run.deployer import RunDeployer
from broker_server.run.run import Run
from fedge.errors import FedgeError
from fedge.log_prefix import current_job_name
from fedge.protocol.envelope import Publish, Topics
from fedge.protocol.limits import MAX_CONCURRENT_RUNS, POLL_INTERVAL_SECONDS
from fedge.settings import Fleet

# The highest rate at which devices check in after an announcement. Idle devices poll at a tenth of it.
MAX_CHECK_INS_PER_SECOND = 1000
ACTIVITY_CHECK_INTERVAL_SECONDS = 1.0
NO_LOAD = ServerLoad()
DISK_ERRORS = (OSError, sqlite3.OperationalError)

CollectorFactory = Callable[[SessionTable], CollectorInterface]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerBackend:
    """Where a server collects and aggregates updates. The defaults do both in its own process."""

    create_collector: CollectorFactory = Collector
    aggregator: LocalAggregator = field(default_factory=LocalAggregator)


LOCAL_BACKEND = ServerBackend()


class FailedRun(NamedTuple):
    """A run that `error` has ended. Its stored state can be resumed."""

    coordinator: Coordinator
    error: Exception


class _OpenRun(NamedTuple):
    """The parts of the server that belong to one run."""

    coordinator: Coordinator
    collector: RunCollectorInterface
    fleet: SelectedFleet
    deployer: RunDeployer | None


class ServerStateMachine:
    """Joins a collector, which exchanges messages with devices, and a coordinator for each open run.

    Times are seconds since the epoch, on a monotonic clock. After one of `DISK_ERRORS` the instance must be
    discarded; a new one resumes from the stored state.
    """

    def __init__(
        self,
        fleet: FleetRegistry,
        topics: Topics,
        now: float,
        backend: ServerBackend = LOCAL_BACKEND,
        run_finalization: FinalizationRunner = run_synchronously,
        max_check_in_rate: float = math.inf,
        deployments: DeploymentStore | None = None,
        is_single_job: bool = True,
    ) -> None:
        """Serve the devices in `fleet`, with no run.

        If `run_finalization` uses another thread, the caller must call `step` when its future completes.
        `max_check_in_rate` is the limit, per second, that follows from the broker's quota. `deployments` is
        in memory by default. With `is_single_job`, each deployed model becomes STATE/model.onnx.
        """
        self._fleet = fleet
        self.deployments = deployments or DeploymentStore()
        self._is_single_job = is_single_job
        self._deployment_revision: object = None
        self._aggregator = backend.aggregator
        self._run_finalization = run_finalization
        self._max_check_in_rate = max_check_in_rate
        self._check_in_rate = min(max_check_in_rate, MAX_CHECK_INS_PER_SECOND)
        self._revoked_devices: set[str] = set()
        self._poll_settings = PollSettings(push_rate=self._check_in_rate)
        self._next_activity_check_at = now
        self._has_reconnected = False
        self._runs: dict[bytes, _OpenRun] = {}
        self._failed_runs: list[FailedRun] = []
        self._now = now  # That of the last step.
        self.sessions = SessionTable(fleet.get_device_record, topics, fleet.increment_boot_count())
        self._enrollment = EnrollmentHandler(fleet, self.sessions)
        self._collector = backend.create_collector(self.sessions)
        self._collector.set_poll_settings(self._poll_settings)
        self.handle_message = self._collector.handle_message
        self.refresh_fleet(now)

    @property
    def coordinators(self) -> dict[bytes, Coordinator]:
        """The coordinator of each open run, by run id, in the order in which they were added."""
        return {run_id: run.coordinator for run_id, run in self._runs.items()}

    @property
    def can_add_run(self) -> bool:
        """Whether the server has capacity for another run."""
        return self._collector.can_add_run

    @property
    def next_deadline(self) -> float:
        """The time at which `step` has work, if no message arrives first."""
        deadline = min(self._collector.next_deadline, self._enrollment.next_deadline)
        for run in self._runs.values():
            deadline = min(deadline, run.coordinator.next_deadline)
        return deadline

    @property
    def missing_update_count(self) -> int:
        """The fewest pending updates that any open stage lacks."""
        return min((run.coordinator.missing_update_count for run in self._runs.values()), default=0)

    @property
    def poll_interval_seconds(self) -> float:
        """The longest time between two check-ins of an idle device."""
        return self._poll_settings.interval_seconds

    def add_run(self, run: Run, now: float, selector: Fleet | None = None) -> Coordinator:
        """Open the current stage of `run`, on the devices of `selector` or else of its job's `[fleet]`.

        A run that was open before a restart must be added before the first message, because an update for
        an unknown run is called late. Raise FedgeError unless `can_add_run`, or if the journal is corrupt.
        """
        if run.id in self._runs:
            raise FedgeError(f"The job {run.job.name} has the run id of an open run. Was its run copied?")
        if not self.can_add_run:
            raise FedgeError(f"A server runs {MAX_CONCURRENT_RUNS} jobs at once, or one on a cluster.")
        fleet = SelectedFleet(self._fleet, selector or run.job.fleet)
        summary = self._fleet.get_summary(now)
        fleet.refresh_devices(summary)
        if fleet.devices is not None and not (fleet.size or fleet.has_open_shared_invite):
            log.warning("fleet.names and fleet.tags of the job %s select no device yet.", run.job.name)
        deployer = None
        if run.is_training:
            arguments = selector or run.job.fleet, self._fleet.read_device_tags, self._is_single_job
            deployer = RunDeployer(run, self.deployments, *arguments)
            deployer.store_results()
            self._refresh_deployments()
        finalizer = StageFinalizer(run, self._aggregator)
        admission = UploadAdmission(run.disk, run.state_store.get_committed_update)
        collector = self._collector.add_run(run.id, admission)
        window_seconds = summary.size / self._check_in_rate
        try:
            coordinator = Coordinator(
                run, collector, finalizer, self._run_finalization, fleet, now, window_seconds
            )
        except Exception:
            self._collector.remove_run(run.id, now)
            raise
        collector.set_devices(fleet.devices, now)
        self._runs[run.id] = _OpenRun(coordinator, collector, fleet, deployer)
        return coordinator

    def remove_run(self, run_id: bytes) -> None:
        """Stop serving the run `run_id`, and store its traffic. Its devices cancel their tasks."""
        coordinator = self._runs.pop(run_id).coordinator
        self._collector.remove_run(run_id, self._now)
        coordinator.record_traffic()

    def take_failed_runs(self) -> list[FailedRun]:
        """Return the runs that `step` has removed because of an error since the last call."""
        failed_runs = self._failed_runs
        self._failed_runs = []
        return failed_runs

    def handle_connected(self) -> None:
        """Announce to all devices that the server has connected, so that they check in."""
        self._has_reconnected = self._count_known_devices() > 0
        self._enrollment.announce_server(self._fleet_size / self._check_in_rate)

    def refresh_fleet(self, now: float) -> None:
        """Enroll the devices that have requested it, and apply new invites, tags and revocations."""
        stale_devices = self._enrollment.enroll_pending_devices(now)  # Their sessions have outdated keys.
        summary = self._fleet.get_summary(now)
        self._fleet_size = summary.size
        idle_window_seconds = 10 * summary.size / self._check_in_rate
        interval_seconds = max(POLL_INTERVAL_SECONDS, idle_window_seconds)
        pacing_seconds = get_pacing_seconds(summary.size, self._max_check_in_rate)
        self._set_poll_settings(
            self._poll_settings._replace(interval_seconds=interval_seconds, pacing_seconds=pacing_seconds)
        )
        if summary.revoked_names is not self._revoked_devices:
            stale_devices += sorted(summary.revoked_names - self._revoked_devices)
            self._revoked_devices = summary.revoked_names
        for device in stale_devices:
            self._collector.remove_device(device)
        self._refresh_deployments()
        for coordinator, collector, fleet, _ in self._runs.values():
            previous_devices = fleet.devices or frozenset()
            if fleet.refresh_devices(summary):
                collector.set_devices(fleet.devices, now)
            coordinator.refresh_fleet_size()
            for device in (*stale_devices, *previous_devices.difference(fleet.devices or ())):
                coordinator.sleepers.remove_device(device)

    def step(self, now: float, load: ServerLoad = NO_LOAD) -> list[Publish]:
        """Acknowledge updates, advance the runs, and return the messages to publish.

        Call it after each batch of messages, so that one disk sync covers all of their receipts.
        """
        self._now = now
        self._collector.sync_and_acknowledge(now, load)
        if holdings := self._collector.take_holdings():
            self.deployments.write_holdings(holdings)
        has_new_stage = False
        for coordinator, collector, _, deployer in list(self._runs.values()):
            stage = coordinator.stage
            name_token = current_job_name.set(coordinator.run.log_name)
            try:
                coordinator.handle_events(*collector.take_events(), now)
                coordinator.advance(now)
                if coordinator.stage is not stage and deployer and deployer.store_results():
                    self._refresh_deployments()
            except DISK_ERRORS:
                raise
            except Exception as error:
                self._failed_runs.append(FailedRun(coordinator, error))
                with suppress(FedgeError):  # The run's database may be corrupt.
                    self.remove_run(coordinator.run.id)
                continue
            finally:
                current_job_name.reset(name_token)
            has_new_stage |= coordinator.stage is not stage
        # A commit takes time, so a new stage's tasks wait for the next step, which has a fresh `now`.
        if not has_new_stage:
            self._update_activity(now)
            self._collector.dispatch_tasks(now, load)
        # After a reconnection the sessions do not show which devices have received the announcement.
        may_be_missed = self._has_reconnected or self._count_known_devices() < self._fleet_size
        self._enrollment.repeat_announcement(now, may_be_missed)
        return self.sessions.take_outgoing()

    def _refresh_deployments(self) -> None:
        """Give the collector the store's catalog if this or another process has changed it."""
        catalog = self.deployments.get_catalog()
        revision = catalog, self._fleet.get_revision() if catalog.uses_tags else None
        if revision != self._deployment_revision:
            self._deployment_revision = revision
            state = DeploymentState(catalog, self._fleet.read_device_tags() if catalog.uses_tags else {})
            self._collector.set_deployments(state, self.deployments.read_delivery)

    def _count_known_devices(self) -> int:
        """Return how many devices have connected. On a cluster, only the coordinator has their statuses."""
        return len(self.sessions.by_name) or sum(
            len(run.coordinator.participants.statuses) for run in self._runs.values()
        )

    def _update_activity(self, now: float) -> None:
        """Tell the collector which runs do not progress. Devices that wait only for those become idle."""
        if now >= self._next_activity_check_at:
            self._next_activity_check_at = now + ACTIVITY_CHECK_INTERVAL_SECONDS
            stalled_run_ids = frozenset(
                run_id
                for run_id, (coordinator, *_) in self._runs.items()
                if not coordinator.is_finalizing and coordinator.participants.is_idle
            )
            self._set_poll_settings(self._poll_settings._replace(stalled_run_ids=stalled_run_ids))

    def _set_poll_settings(self, settings: PollSettings) -> None:
        if settings != self._poll_settings:
            self._poll_settings = settings
            self._collector.set_poll_settings(settings)
