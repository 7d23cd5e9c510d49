"""The coordinator, which opens each stage of a run and decides when the stage closes."""

import logging
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from msgspec.structs import replace

from broker_server.aggregation.secure_aggregation import SecureAggregationSession
from broker_server.collector.interface import DeviceStatus, RunCollectorInterface
from broker_server.coordinator.deadlines import DeadlinePolicy
from broker_server.coordinator.final_delivery import FinalModelDelivery
from broker_server.coordinator.finalization_runner import FinalizationRunner
from broker_server.coordinator.missed_tasks import MissedTasks
from broker_server.coordinator.participant_tracker import (
    ParticipantTracker,
    format_device_list,
)
from broker_server.coordinator.privacy_planner import PrivacyPlanner
from broker_server.coordinator.refusals import RefusalPolicy
from broker_server.coordinator.secure_phase import SecurePhasePolicy
from broker_server.coordinator.sleep_tracker import SleepTracker
from broker_server.coordinator.stage_clock import StageClock
from broker_server.coordinator.stage_closer import StageCloser
from broker_server.coordinator.stage_finalizer import StageFinalizer
from broker_server.coordinator.stage_log import StageLog
from broker_server.coordinator.task_assigner import TaskAssigner
from broker_server.coordinator.traffic_log import record_extra_traffic
from broker_server.coordinator.uncounted_devices import UncountedDevices
from broker_server.coordinator.update_target import UpdateTarget
from broker_server.fleet.selected_fleet import SelectedFleet
from broker_server.run.run import PhaseResult, Run, StageResult
from broker_server.run.state_store import RunProgress
from fedge.errors import FedgeError

TRAFFIC_RECORD_INTERVAL_SECONDS = 5.0  # How often a finished run stores its byte counts.

log = logging.getLogger(__name__)


class _PendingFinalization(NamedTuple):
    """A stage that is closed, and whose result is being computed."""

    future: Future[StageResult | PhaseResult]
    closed_at: float


class Coordinator:
    """Drives a run from stage to stage. It sees no messages, only the collector's events and journal."""

    def __init__(
        self,
        run: Run,
        collector: RunCollectorInterface,
        finalizer: StageFinalizer,
        run_finalization: FinalizationRunner,
        fleet: SelectedFleet,
        now: float,
        check_in_window_seconds: float,
    ) -> None:
        """Open the run's current stage. After a start, devices check in over `check_in_window_seconds`."""
        self.run = run
        self.fleet = fleet
        self.fleet_size = fleet.size  # This counts only the devices that the job selects.
        self.next_deadline = now  # The time at which `advance` has work, if no event comes first.
        self._privacy_planner = PrivacyPlanner(run, fleet)
        self.participants = ParticipantTracker(self._privacy_planner.selection, fleet.list_device_names)
        self.sleepers = SleepTracker(self.participants, fleet, run.job.round.sleep_timeout, now)
        self.uncounted = UncountedDevices(run, self.participants)
        self._deadlines = DeadlinePolicy(run.job, self.participants)
        self._missed_tasks = MissedTasks(run.job, self.participants, self._deadlines)
        self._target = UpdateTarget(run.job, self.participants)
        self._clock = StageClock(run.job.round.base_deadline, self.participants)
        self._secure_phase = SecurePhasePolicy(
            run.job.privacy, self.participants, self.sleepers, self._deadlines
        )
        self._collector = collector
        self._closer = StageCloser(collector, self.participants, self.sleepers, finalizer, run_finalization)
        self._settings = run.job.round
        self._assigner = TaskAssigner(
            run,
            collector,
            self.participants,
            self.sleepers,
            self._deadlines,
            self._privacy_planner,
            check_in_window_seconds,
        )
        self._finalization: _PendingFinalization | None = None
        self._delivery: FinalModelDelivery | None = None
        self._finished_rounds: list[dict[str, Any]] = []
        self._stage_started_at: float | None = None  # None until the first device is available.
        self._is_clock_pending = False  # A stage was opened with a `now` that a long commit has outdated.
        self._stage_log = StageLog(self.participants)
        self._next_traffic_record_at = now
        record_extra_traffic(run, 0, 0)
        # After a restart, a delivery also waits for these to reconnect.
        self._offline_devices = run.state_store.list_latest_devices() if run.is_finished else []
        self._open_stage(now)
        self.refresh_fleet_size()
        self._assigner.await_reconnection(sorted(self.participants.selected), now)

    @property
    def accepted_count(self) -> int:
        """The number of updates that the open stage has accepted."""
        return len(self._collector.journal.entries)

    @property
    def missing_update_count(self) -> int:
        """The number of pending updates that the open stage needs to reach its target."""
        pending_count = 0 if self._finalization else len(self.participants.pending_deadlines)
        if self.stage.phase_payloads or not pending_count:
            return pending_count
        target_count, _ = self._target.get_counts(self.stage, self.accepted_count)
        return min(pending_count, max(target_count - self.accepted_count, 0))

    @property
    def is_done(self) -> bool:
        """Whether the run is finished, and the delivery of its final model has ended."""
        return self.stage.kind == "deliver" and self.run.progress.delivered

    @property
    def is_finalizing(self) -> bool:
        """Whether the stage is closed, and its result is being computed."""
        return self._finalization is not None

    def take_finished_rounds(self) -> list[dict[str, Any]]:
        """Remove and return the metrics of the rounds that have finished since the last call."""
        finished_rounds = self._finished_rounds
        self._finished_rounds = []
        return finished_rounds

    def refresh_fleet_size(self) -> None:
        """Apply the current size of the run's fleet, and whether a shared invite can still add to it."""
        self._target.fleet_size = self.fleet_size = self.fleet.size
        self._target.has_open_shared_invite = self.fleet.has_open_shared_invite

    def handle_events(
        self, statuses: Mapping[str, DeviceStatus], admission_results: Sequence[tuple[str, str]], now: float
    ) -> None:
        """Record the changed device `statuses`, and the `admission_results` of offered updates."""
        participants = self.participants
        queued = participants.queued
        released = [device for device in statuses if device in queued and not statuses[device].is_queued]
        participants.handle_events(statuses, admission_results)
        if released:
            self._assigner.restart_tasks(released, now)
        self.sleepers.handle_events(statuses, admission_results)
        self._deadlines.handle_events(statuses, admission_results, self._collector.journal.entries, now)
        self._target.handle_statuses(statuses)
        if self._delivery:
            self._delivery.handle_statuses(statuses)

    def record_traffic(self) -> None:
        """Store the bytes that no stage has counted yet. Call this before the server stops."""
        record_extra_traffic(self.run, *self._collector.take_traffic())

    def advance(self, now: float) -> None:
        """Select devices, close the stage or commit its result, as the time `now` and the events require.

        Raise FedgeError if the run cannot continue, and any error that finalization raised.
        """
        stage = self.stage
        if self._is_clock_pending:
            self._is_clock_pending = False
            self._start_stage_clock(now)
            if stage.kind == "deliver":
                self._delivery = FinalModelDelivery(self.participants.statuses, self._offline_devices, now)
        # A late device is blocked until this stage closes, so waiting for other runs' devices could deadlock.
        if not stage.late_devices:
            self._clock.wait_for_queued_devices(stage.kind == "deliver", now)
        self.sleepers.update(self.fleet_size, self.fleet.has_open_shared_invite, now)
        planner = self._privacy_planner
        reconnect_deadline = now + self._assigner.reconnect_timeout_seconds
        if planner.review_plan(self.participants, self.sleepers, now, reconnect_deadline):
            self._open_stage(now)
        elif self._finalization:
            self._commit_if_finalized(self._finalization, now)
        elif self._delivery:
            self._advance_delivery(self._delivery, now)
        elif self.run.secure_session:
            self._advance_secure_phase(self.run.secure_session, now)
        else:
            self._advance_collection(now)
        if self.stage is stage and not self._finalization:
            self._advise_sleepers()
        self.next_deadline = min(self.next_deadline, self.sleepers.next_deadline, planner.review_deadline)

    def _advise_sleepers(self) -> None:
        """Tell the sleeping devices that are awake when to stop training, or when to wake next."""
        if self.sleepers.has_devices:
            for device, request in self.sleepers.finish_requests.items():
                if self.run.job.allows_partial_updates:
                    self._collector.send_finish_request(device, request)
            missing_count = math.inf
            if not self.stage.phase_payloads:
                expected_count = self.accepted_count + len(self.participants.pending_deadlines)
                missing_count = self._target.get_counts(self.stage, self.accepted_count)[0] - expected_count
            self.sleepers.advise_idle_devices(
                missing_count, self._clock.deadline, self._collector.advise_sleep
            )

    def _advance_collection(self, now: float) -> None:
        """Close the stage if it has enough updates, end the run if it cannot get them, or select devices."""
        participants = self.participants
        progress = self.run.progress
        has_devices = participants.selected or participants.responded or participants.ready
        if self._stage_started_at is None and has_devices:
            self._stage_started_at = now
            self._start_stage_clock(now)
        target_count, min_count = self._target.get_counts(self.stage, self.accepted_count)
        time_limit = self.run.job.time_limit or math.inf
        run_deadline = math.inf
        if self._stage_started_at is not None:
            run_deadline = self._stage_started_at + (time_limit - progress.elapsed_seconds)
        is_overdue = self._clock.is_overdue or now >= min(self._clock.deadline, run_deadline)
        if self.sleepers.is_holding:
            is_overdue = now >= run_deadline

        can_close = self.accepted_count >= min_count and (
            is_overdue
            or self._target.has_all_expected_updates(
                self.stage, self.accepted_count, target_count, self.sleepers.is_holding
            )
        )
        hold_deadline = -math.inf
        if can_close and now < run_deadline:
            has_target_count = self.accepted_count >= target_count
            hold_deadline = self._deadlines.get_hold_deadline(now, has_target_count, is_overdue)

        if can_close and now >= hold_deadline:
            is_short = self.accepted_count < target_count
            self._target.record_closing(self.stage, is_short, self._describe_missing_devices())
            self._missed_tasks.close_stage(self.stage, self._collector.journal.entries, is_overdue)
            self._close_stage(now)
        elif now >= run_deadline:
            self._end_run_early(now, "the time limit came", replace(progress, elapsed_seconds=time_limit))
        elif not can_close and self._target.are_privacy_budgets_exhausted(min_count):
            exhausted_count = len(self._target.budget_exhausted_devices)
            reason = f"{exhausted_count} of {self.fleet_size} devices have spent their privacy budgets"
            self._end_run_early(
                now, reason, replace(progress, stop_reason=reason, privacy_budget_exhausted=True)
            )
        else:
            max_fleet_size = math.inf if self.fleet.has_open_shared_invite else self.fleet_size
            self._refusals.check_stage(self.stage, self.accepted_count, min_count, max_fleet_size)
            self._continue_collection(now, target_count, min_count)
            self.next_deadline = min(
                self.next_deadline, run_deadline, hold_deadline if can_close else math.inf
            )

    def _continue_collection(self, now: float, target_count: int, min_count: int) -> None:
        """Select more devices for a stage that stays open, and log what it waits for if it is stalled."""
        participants = self.participants
        if self.sleepers.is_holding:  # The stage is neither overdue nor stalled.
            participants.expire_pending_tasks(now)
            self._assigner.select_devices(self.stage, target_count, self.fleet_size, now)
            self.next_deadline = min(self.sleepers.hold_deadline, participants.expire_pending_tasks(now))
            return
        if now >= self._clock.deadline:
            if self.stage.late_devices and self.accepted_count < min_count:  # The stage needs those too.
                self._missed_tasks.late_tasks = {}
                self._open_stage(now)
                return
            self._extend_deadline(now, min_count)
        participants.expire_pending_tasks(now)
        self._assigner.select_devices(self.stage, target_count, self.fleet_size, now)
        if now >= self._deadlines.next_request_at:
            has_min_count = self.accepted_count >= min_count
            requests = self._deadlines.build_finish_requests(now, self._clock.deadline, has_min_count)
            for device, request in requests:
                self._collector.send_finish_request(device, request)
        if now >= self._clock.stall_warning_at and participants.is_idle:
            self._clock.stall_warning_at = math.inf
            description = f"has {self.accepted_count} of {target_count} updates"
            self._stage_log.log_stall(self.stage.round, description, self.fleet_size < min_count)
        warning_at = self._clock.stall_warning_at if self._clock.stall_warning_at > now else math.inf
        self.next_deadline = min(
            self._clock.deadline,
            warning_at,
            self._deadlines.next_request_at,
            participants.expire_pending_tasks(now),
        )

    def _extend_deadline(self, now: float, min_count: int) -> None:
        """Keep an overdue stage open. If it lacks `min_count` updates, let every device try again."""
        self._clock.extend_deadline(now)
        if self.accepted_count >= min_count:
            self._stage_log.log_stall(self.stage.round, "stays open for the devices that are still working")
            return
        description = f"has {self.accepted_count} of the {min_count} updates that it needs"
        self._stage_log.log_stall(self.stage.round, description, self.fleet_size < min_count)
        self._missed_tasks.end_backoffs()
        self._refusals.retry_refused_devices()

    def _advance_secure_phase(self, session: SecureAggregationSession, now: float) -> None:
        responded = self._collector.journal.entries
        check_at = self._secure_phase.get_next_check_time(session, responded, self._clock.deadline, now)
        if check_at is None:
            self._close_stage(now)
        else:
            self.next_deadline = check_at

    def _advance_delivery(self, delivery: FinalModelDelivery, now: float) -> None:
        if now >= self._next_traffic_record_at:
            self._next_traffic_record_at = now + TRAFFIC_RECORD_INTERVAL_SECONDS
            self.record_traffic()
        last_progress_at = max(self._collector.last_fetch_at, self._clock.queued_at)
        self.next_deadline = math.inf if self.is_done else delivery.get_deadline(last_progress_at)
        self.next_deadline = max(self.next_deadline, self.sleepers.extended_deadline)
        if now >= self.next_deadline:
            delivery.log_undelivered_devices()
            self.sleepers.log_undelivered_devices()
            self.record_traffic()
            self.run.commit_progress(replace(self.run.progress, delivered=True))
            self.next_deadline = math.inf

    def _open_stage(self, now: float) -> None:
        """Open the run's current stage. Its clock starts at the next call of `advance`."""
        self._privacy_planner.prepare_stage(self.participants)
        stage = self.stage = self._missed_tasks.open_stage(self.run.build_stage())
        late_tasks = self._missed_tasks.late_tasks if stage.kind == "train" else {}
        if late_tasks:  # Each round of a task counts as a selection, since the device counts in each.
            self.run.record_selections(self.participants.ready.count_selections(late_tasks))
        assigned_devices = stage.phase_payloads or self.run.state_store.list_selected_devices()
        if stage.kind == "deliver":  # A resumed run may end in mid-stage, if `rounds` has been lowered.
            assigned_devices = []
            self.uncounted.finish_run(self.fleet.list_device_names())
        selected = self._collector.open_stage(stage, assigned_devices)
        had_participants = self.participants.open_stage(selected, self._collector.journal.entries)
        self._deadlines.open_stage(stage, late_tasks, now)
        self._assigner.continue_late_tasks(late_tasks, now)
        self.sleepers.open_stage(stage, self.run.job, now)
        if stage.phase_payloads:
            self._assigner.assign_secure_phase(sorted(selected), now)
            if stage.kind == "share" and self.run.secure_session:
                self._stage_log.log_cohort_size(self.run.secure_session)
        # The run's time starts with its first available device.
        self._stage_started_at = now if had_participants or stage.phase_payloads else None
        self._is_clock_pending = True
        self._refusals = RefusalPolicy(self.participants, self._settings.base_deadline)
        self.next_deadline = now

    def _start_stage_clock(self, now: float) -> None:
        self._deadlines.start_clock(now)
        self._clock.start(now)

    def _describe_missing_devices(self) -> dict[str, str]:
        """Return the state of each selected device whose update the closing stage will not count."""
        if self.run.secure_session and self.run.secure_session.is_last_phase:
            return {}  # Their masked inputs are in the sum.
        devices = () if self._deadlines.is_buffered else sorted(self.participants.selected)
        return {device: self.participants.describe_device(device) for device in devices}

    def _close_stage(self, now: float) -> None:
        """Stop accepting updates, and start the stage's finalization."""
        seconds = 0.0 if self._stage_started_at is None else now - self._stage_started_at
        missing_devices = self._describe_missing_devices()
        late_devices = self._missed_tasks.late_tasks
        future = self._closer.close_stage(self.stage, self.fleet_size, seconds, missing_devices, late_devices)
        self._finalization = _PendingFinalization(future, now)
        self._commit_if_finalized(self._finalization, now)

    def _commit_if_finalized(self, finalization: _PendingFinalization, now: float) -> None:
        """Commit the result of `finalization` and open the next stage, if the result is ready."""
        if not finalization.future.done():
            self.next_deadline = math.inf  # The driver steps the server when the future completes.
            return
        self._finalization = None
        result = finalization.future.result()
        if isinstance(result, PhaseResult):
            self.run.commit_phase(result)
        else:
            metrics = self.run.commit_stage(result)
            if metrics:
                self._finished_rounds.append(metrics)
            self.uncounted.add_round(result.progress.round_record)
        self._open_stage(now)
        if self._stage_started_at is not None:
            # Finalization counts toward the run's time, but not toward the next stage's deadline.
            self._stage_started_at = finalization.closed_at

    def _end_run_early(self, now: float, reason: str, progress: RunProgress) -> None:
        """Commit the final `progress` and start the delivery. Raise FedgeError if no round has finished."""
        if self.stage.round == 1 and self.stage.kind != "evaluate":
            awaited = format_device_list(self.participants.get_awaited_devices()) or "more devices"
            raise FedgeError(f"{reason.capitalize()} before the first round's end, which awaited {awaited}.")
        if self.accepted_count:
            log.warning(
                "%d updates are too few for a round. They count if the job goes on.", self.accepted_count
            )
        self.run.commit_progress(replace(progress, delivered=False))
        self._open_stage(now)
