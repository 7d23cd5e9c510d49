"""Builds the `HomeStatus` of a home directory from its files, whether or not a server is running."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from broker_server.common.database import Database
from broker_server.common.home_layout import FLEET_DATABASE, RUNS_DIRECTORY
from broker_server.deployment.store import DATABASE_FILE, DeploymentStore
from broker_server.fleet.home_directory import check_fleet_exists
from broker_server.fleet.job_queue import QUEUE_FILE, JobQueue
from broker_server.fleet.registry import FleetRegistry
from broker_server.monitoring.device_status import (
    ALL_STATES,
    DeviceSummary,
    FleetMembers,
    list_awaited_devices,
    summarize_devices,
)
from broker_server.monitoring.model_holdings import ModelHoldings, assign_models
from broker_server.monitoring.past_runs import PastRunReader
from broker_server.monitoring.run_history import RunHistory
from broker_server.monitoring.snapshot import (
    SNAPSHOT_FILE,
    RunSnapshot,
    get_running_instance_id,
    read_snapshot,
)
from broker_server.monitoring.status import HomeStatus, JobSummary, RunStatus, ServerLiveness
from broker_server.run.output_files import SETTINGS_FILE
from fedge.protocol.limits import MAX_CONCURRENT_RUNS

MAX_CACHED_HISTORIES = MAX_CONCURRENT_RUNS + 4  # The open runs, and a few past ones that users are viewing.


class StatusReader(ExitStack):
    """A context manager that polls a home directory, rereading only what has changed."""

    def __init__(self, home: Path) -> None:
        """Open the fleet database in `home`. Raise `FedgeError` if there is none."""
        super().__init__()
        check_fleet_exists(home)
        self._home = home
        self._fleet = FleetRegistry(self.enter_context(closing(Database(home / FLEET_DATABASE))))
        self._queue: JobQueue | None = None
        self._deployments: DeploymentStore | None = None
        self._past_run_reader = PastRunReader(home)
        self._histories: dict[str, RunHistory] = {}  # Least recently used first.
        self._fleet_revision: object = None
        self._cache_key: object = None
        self.callback(self._close_histories, 0)

    def read_status(self) -> HomeStatus:
        """Return the current status. Raise `FedgeError` if a database or a file of an open run is corrupt."""
        instance_id = get_running_instance_id(self._home)
        snapshot_time = None
        with suppress(FileNotFoundError):
            snapshot_time = (self._home / SNAPSHOT_FILE).stat().st_mtime
        fleet_revision = self._fleet.get_revision()
        if fleet_revision != self._fleet_revision:
            self._members = FleetMembers.from_registry(self._fleet)
            self._fleet_revision = fleet_revision
        if not self._queue and (self._home / QUEUE_FILE).exists():
            self._queue = self.enter_context(closing(JobQueue(self._home)))
        if not self._deployments and (self._home / DATABASE_FILE).exists():
            self._deployments = self.enter_context(closing(DeploymentStore.open(self._home)))
        cache_key = (instance_id, snapshot_time, fleet_revision, self._queue and self._queue.get_revision())
        if cache_key != self._cache_key:
            self._cached_status = self._build_home_status(instance_id, snapshot_time)
            self._cache_key = cache_key
        return self._cached_status

    def read_history(self, run_name: str) -> RunHistory | None:
        """Return the finished rounds of the run `run_name`, or None if it has no settings file."""
        history = self._histories.pop(run_name, None)
        directory = self._home / RUNS_DIRECTORY / run_name
        has_settings = (directory / SETTINGS_FILE).is_file()
        if history and (history.is_replaced or not has_settings):
            history.close()
            history = None
        if not has_settings:
            return None
        history = self._histories[run_name] = history or RunHistory(directory, run_name)
        self._close_histories(MAX_CACHED_HISTORIES)
        history.read_new_rounds()
        return history

    def _build_home_status(self, instance_id: str | None, snapshot_time: float | None) -> HomeStatus:
        snapshot = read_snapshot(self._home)
        devices = summarize_devices(self._members, snapshot, time.time())
        liveness: ServerLiveness
        if instance_id is None:
            liveness = "down"
        elif snapshot and snapshot.instance_id == instance_id:
            liveness = "up"
        else:
            liveness = "starting"
        entries = self._queue.list_entries() if self._queue else []
        # The queue may be ahead of the snapshot, as when a job is cancelled while the server is down.
        ended_at = {entry.run_name: entry.ended_at or 0.0 for entry in entries}
        open_run_names = {
            run.name
            for run in (snapshot.open_runs if snapshot else ())
            if ended_at.get(run.name, 0.0) < run.stage.opened_at
        }
        past_runs = self._past_run_reader.list_runs(open_run_names, entries, self._deployments)
        past_states = {run.name: run.state for run in past_runs}
        shown_runs = []
        for run in snapshot.shown_runs if snapshot else ():
            is_open = run.name in open_run_names
            state = "running" if is_open and liveness != "down" else past_states.get(run.name, "interrupted")
            run_status = state != "damaged" and self._build_run_status(run, state, devices if is_open else ())
            if run_status:
                if liveness != "up" or not is_open:
                    run_status.seconds_left = None
                shown_runs.append(run_status)
        open_runs = [run for run in shown_runs if run.name in open_run_names]
        state_counts = Counter(device.state for device in devices)
        return HomeStatus(
            server=liveness,
            snapshot_time=snapshot_time if snapshot else None,
            run=(open_runs or shown_runs)[-1] if shown_runs else None,
            runs=open_runs,
            past_runs=past_runs,
            jobs=[JobSummary.from_entry(entry) for entry in entries],
            models=self._list_models(devices),
            state_counts={state: state_counts[state] for state in (*ALL_STATES, *state_counts)},
            devices=devices,
            log_entries=snapshot.log_entries if snapshot else [],
        )

    def _list_models(self, devices: Sequence[DeviceSummary]) -> list[ModelHoldings]:
        if not self._deployments:
            return []
        devices_by_name = {device.name: device for device in devices}
        sorted_devices = (devices_by_name[name] for name in self._members.names)
        return assign_models(sorted_devices, self._deployments, self._fleet)

    def _build_run_status(
        self, run: RunSnapshot, state: str, devices: Sequence[DeviceSummary]
    ) -> RunStatus | None:
        """Combine `run` with its files, and mark the `devices` that it awaits. Return None if it has none."""
        history = self.read_history(run.name)
        if not history:
            return None
        stage = run.stage
        rounds_done = len(history.round_metrics)
        is_complete = stage.kind == "deliver" or rounds_done >= history.planned_rounds
        stop_reason = run.stop_reason
        if not stop_reason and is_complete and rounds_done < history.planned_rounds:
            stop_reason = "it reached its time limit"
        if is_complete and state in ("running", "interrupted"):
            state = "finished"
        is_finished = state not in ("running", "interrupted")
        metrics = dict(history.latest_metrics)
        if run.epsilon > metrics.get("epsilon", 0):
            metrics["epsilon"] = run.epsilon
        outcome = self._deployments and self._deployments.read_outcome(run.name)
        awaited_devices = list_awaited_devices(devices, run)
        for device in awaited_devices:
            device.awaited = True
        return RunStatus(
            name=run.name,
            state=state,
            finished=is_finished,
            stop_reason=stop_reason,
            # The round comes from the run's files, which may be slightly ahead of the snapshot.
            round=rounds_done if is_finished else rounds_done + 1,
            rounds_done=rounds_done,
            planned_rounds=history.planned_rounds,
            stage_kind=stage.kind,
            stage_opened_at=stage.opened_at,
            accepted_updates=stage.accepted_count,
            target_updates=stage.target_updates,
            min_updates=stage.min_updates,
            seconds_left=None
            if is_finished
            else history.estimate_seconds_left(time.time() - stage.opened_at),
            metrics=metrics,
            best=run.best_metrics,
            bytes_up=history.traffic.bytes_up,
            bytes_down=history.traffic.bytes_down,
            bytes_float32=history.float32_bytes,
            deployment=outcome.message if outcome and outcome.round == rounds_done else "",
            awaited=[device.name for device in awaited_devices],
            never_counted={
                name: reason
                for name, reason in run.uncounted_devices.items()
                if name not in self._members.revoked
            },
        )

    def _close_histories(self, kept_count: int) -> None:
        """Close all but the `kept_count` most recently used histories."""
        while len(self._histories) > kept_count:
            self._histories.pop(next(iter(self._histories))).close()
