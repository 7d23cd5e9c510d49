"""Gives a stage's task to devices, and sets how long the stage counts on each."""

from collections.abc import Collection

from broker_server.collector.interface import RunCollectorInterface
from broker_server.coordinator.deadlines import DeadlinePolicy
from broker_server.coordinator.participant_tracker import ParticipantTracker
from broker_server.coordinator.privacy_planner import PrivacyPlanner
from broker_server.coordinator.sleep_tracker import SleepTracker
from broker_server.run.run import Run
from broker_server.stage.stage import Stage

# The time in which a device that was selected before a restart must reconnect.
RECONNECT_TIMEOUT_SECONDS = 10.0


class TaskAssigner:
    """Records each assignment of one run with its collector, its participants and its deadlines."""

    def __init__(
        self,
        run: Run,
        collector: RunCollectorInterface,
        participants: ParticipantTracker,
        sleepers: SleepTracker,
        deadlines: DeadlinePolicy,
        privacy_planner: PrivacyPlanner,
        check_in_window_seconds: float,
    ) -> None:
        """After a start, devices check in over `check_in_window_seconds`."""
        self._run = run
        self._collector = collector
        self._participants = participants
        self._sleepers = sleepers
        self._deadlines = deadlines
        self._privacy_planner = privacy_planner
        self.reconnect_timeout_seconds = min(
            run.job.round.base_deadline / 2, RECONNECT_TIMEOUT_SECONDS + check_in_window_seconds
        )

    def select_devices(self, stage: Stage, target_count: int, fleet_size: int, now: float) -> None:
        """Assign the task to as many ready devices as `stage` needs to reach `target_count` updates."""
        settings = self._run.job.round
        ready = self._participants.ready
        for device in self._sleepers.get_deferred_devices():
            ready.discard(device)
        if self._deadlines.is_buffered:
            max_pending_count = settings.concurrency or fleet_size
        else:
            max_pending_count = target_count + settings.spare - len(self._collector.journal.entries)
        capacity = max_pending_count - len(self._participants.pending_deadlines)
        if capacity > 0 and ready and not self._privacy_planner.is_provisional:
            devices = ready.select_devices(capacity, stage.number, stage.kind == "train")
            self._run.record_selections((device, ready.selection_counts[device]) for device in devices)
            self._await_responses(devices, now)
            self._deadlines.add_tasks(devices, now)
            self._collector.assign_task(devices)

    def continue_late_tasks(self, devices: Collection[str], now: float) -> None:
        """Count on `devices`, whose tasks are from an earlier stage."""
        self._await_responses(devices, now)
        # An evaluation in between may have told an idle one of these to wait.
        idle_devices = [device for device in devices if self._participants.get_state(device) == "ready"]
        self._collector.assign_task(idle_devices)

    def restart_tasks(self, devices: list[str], now: float) -> None:
        """Measure the tasks of `devices` from `now`, since they were working for another run until then."""
        self._deadlines.restart_tasks(devices, now)
        pending_deadlines = self._participants.pending_deadlines
        self._await_responses([device for device in devices if device in pending_deadlines], now)

    def assign_secure_phase(self, devices: list[str], now: float) -> None:
        """Send the open phase's task to the cohort members `devices`."""
        participants = self._participants
        for device in devices:
            participants.ready.discard(device)
        self._collector.assign_task(devices)
        available_devices = [device for device in devices if not participants.is_unavailable(device)]
        self.await_reconnection(available_devices, now)

    def await_reconnection(self, devices: list[str], now: float) -> None:
        """Count on `devices` for as long as they would need to reconnect."""
        self._participants.mark_selected(devices, now + self.reconnect_timeout_seconds)

    def _await_responses(self, devices: Collection[str], now: float) -> None:
        self._participants.mark_selected(devices, now + self._deadlines.replacement_timeout_seconds)
