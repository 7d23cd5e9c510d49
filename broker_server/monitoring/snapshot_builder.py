"""Converts a server's state machine into a `Snapshot`."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from broker_server.collector.sessions import Session
from broker_server.coordinator.coordinator import Coordinator
from broker_server.monitoring.formatting import format_timestamp
from broker_server.monitoring.snapshot import (
    LogEntry,
    RejectedMessage,
    RunSnapshot,
    Snapshot,
    StageSnapshot,
    StoredDeviceStatus,
)
from broker_server.state_machine import ServerStateMachine
from fedge.protocol.limits import DEFAULT_WAKE_PERIOD_SECONDS
from fedge.protocol.reasons import ReasonCode
from fedge.storage import DirectoryDisk


@dataclass
class _TrackedRun:
    """An open run, and when its stage opened."""

    name: str
    coordinator: Coordinator
    stage_number: int = 0
    stage_opened_at: float = 0.0


class SnapshotBuilder:
    """Remembers what outlasts a run, a state machine and, through the `previous` snapshot, a process."""

    def __init__(self, instance_id: str, previous: Snapshot | None) -> None:
        self._instance_id = instance_id
        self._runs: dict[Coordinator, _TrackedRun] = {}
        self._reports = dict(previous.reports) if previous else {}
        self._last_statuses = dict(previous.statuses) if previous else {}
        self._last_closed_run = previous.last_closed_run if previous else None
        self._resumable_runs: dict[str, RunSnapshot] = {}
        self._close_runs(previous.open_runs if previous else ())

    @property
    def status_count(self) -> int:
        """The number of device statuses in a snapshot, to which its cost is proportional."""
        run_status_count = sum(len(coordinator.participants.statuses) for coordinator in self._runs)
        return max(run_status_count, len(self._last_statuses))

    def track_runs(self, server: ServerStateMachine) -> None:
        """Record which runs `server` has opened and closed, and when their stages have opened."""
        coordinators = server.coordinators.values()
        if closed := [coordinator for coordinator in self._runs if coordinator not in coordinators]:
            self._close_runs([self._build_run(self._runs.pop(coordinator)) for coordinator in closed])
        for coordinator in coordinators:
            run = self._runs.get(coordinator) or self._open_run(coordinator)
            if coordinator.stage.number != run.stage_number:
                run.stage_number = coordinator.stage.number
                run.stage_opened_at = time.time()

    def build_snapshot(
        self,
        server: ServerStateMachine,
        rejected_messages: dict[str, RejectedMessage],
        log_entries: list[LogEntry],
    ) -> Snapshot:
        """Return the snapshot of `server`, on which `track_runs` was called last."""
        runs = [self._build_run(run) for run in self._runs.values()]
        self._reports |= server.sessions.reports
        sessions = server.sessions.by_name
        other_names = self._last_statuses.keys() | sessions.keys()
        for run in runs:
            other_names -= run.statuses.keys()
            self._last_statuses |= run.statuses
        statuses = {
            name: _build_session_status(sessions[name])
            if name in sessions
            else replace(self._last_statuses[name], state="silent")
            for name in other_names
        }
        self._last_statuses |= statuses
        return Snapshot(
            instance_id=self._instance_id,
            open_runs=runs,
            last_closed_run=None if runs else self._last_closed_run,
            statuses=statuses,
            reports=self._reports,
            rejected_messages=rejected_messages,
            log_entries=log_entries,
        )

    def _open_run(self, coordinator: Coordinator) -> _TrackedRun:
        """Track `coordinator`, and give it its run's refusals from before a restart or a disk error."""
        disk = coordinator.run.disk
        name = disk.path.name if isinstance(disk, DirectoryDisk) else coordinator.run.job.name
        if previous := self._resumable_runs.pop(name, None):
            coordinator.participants.restore_refusals(previous.refused_updates)
        run = self._runs[coordinator] = _TrackedRun(name, coordinator)
        return run

    def _close_runs(self, runs: Iterable[RunSnapshot]) -> None:
        self._resumable_runs = {}
        for run in runs:
            self._last_statuses |= run.statuses
            self._last_closed_run = self._resumable_runs[run.name] = replace(run, statuses={})

    def _build_run(self, tracked: _TrackedRun) -> RunSnapshot:
        coordinator = tracked.coordinator
        participants = coordinator.participants
        run = coordinator.run
        fleet = coordinator.fleet.devices
        statuses = {}
        for name, status in participants.statuses.items():
            if fleet is None or name in fleet:
                statuses[name] = StoredDeviceStatus(
                    status.state, status.example_count, status.reason, status.last_seen_at, status.code
                )
                if status.report:  # A cluster's collectors pass their reports on only in statuses.
                    self._reports[name] = status.report
        for name, due_at in coordinator.sleepers.get_sleeping_devices().items():
            last_status = statuses.get(name) or self._last_statuses.get(name, StoredDeviceStatus())
            statuses[name] = _mark_asleep(last_status, due_at)
        target_updates, min_updates = run.job.get_round_size(coordinator.fleet_size)
        stage = StageSnapshot(
            kind=coordinator.stage.kind,
            round=coordinator.stage.round,
            opened_at=tracked.stage_opened_at,
            accepted_count=coordinator.accepted_count,
            target_updates=target_updates,
            min_updates=min_updates,
            pending_count=len(participants.pending_deadlines),
            selected=participants.selected,
            responded=participants.responded,
        )
        return RunSnapshot(
            name=tracked.name,
            stage=stage,
            best_metrics=run.progress.best_metrics,
            stop_reason=run.progress.stop_reason,
            epsilon=run.total_epsilon or 0.0,
            statuses=statuses,
            refused_updates=participants.last_refused,
            uncounted_devices=coordinator.uncounted.reasons,
            fleet=fleet,
        )


def _build_session_status(session: Session) -> StoredDeviceStatus:
    """Return the status of a device that is in no open run."""
    code = session.check_in.pause_code
    state = "silent" if session.is_offline else "paused" if code else "busy" if session.is_busy else "ready"
    status = StoredDeviceStatus(state, 0, code.description, session.last_seen_at, code)
    period_seconds = session.check_in.wake_period_seconds
    if period_seconds is not None and (code == ReasonCode.STOPPED or (session.is_offline and not code)):
        period_seconds = period_seconds or DEFAULT_WAKE_PERIOD_SECONDS
        due_at = session.last_seen_at + period_seconds
        if time.time() < due_at + period_seconds:
            return _mark_asleep(status, due_at)
        return StoredDeviceStatus(last_seen_at=session.last_seen_at)
    return status


def _mark_asleep(status: StoredDeviceStatus, due_at: float) -> StoredDeviceStatus:
    reason = f"its next wake is due at {format_timestamp(due_at)}"
    return replace(status, state="asleep", reason=reason, code="")
