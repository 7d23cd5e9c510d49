"""What happens to a task that is still running when its stage closes."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from broker_server.coordinator.deadlines import DeadlinePolicy, TaskProgress
from broker_server.coordinator.participant_tracker import ParticipantTracker
from broker_server.stage.stage import Stage
from fedge.job import Job

# After n consecutive discarded tasks, with n at least this, a device is not selected for 2^n rounds.
MIN_MISSES_FOR_BACKOFF = 3
# A device that misses an evaluation's deadline skips this many rounds' evaluations, so that it can train.
EVALUATION_BACKOFF_ROUNDS = 16

log = logging.getLogger(__name__)


class MissedTasks:
    """Carries tasks over to the next round, and stops selecting devices whose work is always discarded."""

    def __init__(self, job: Job, participants: ParticipantTracker, deadlines: DeadlinePolicy) -> None:
        self.late_tasks: dict[str, TaskProgress] = {}  # These count in the next round, if they end in it.
        self._max_staleness = job.round.max_staleness if job.accepts_late_updates else 0
        self._participants = participants
        self._deadlines = deadlines
        self._miss_counts = Counter[str]()
        # The last round for whose stages, or for whose evaluation, each device is not selected.
        self._backoff_end_rounds: dict[str, int] = {}
        self._evaluation_backoff_end_rounds: dict[str, int] = {}

    def close_stage(self, stage: Stage, accepted_devices: Iterable[str], is_overdue: bool) -> None:
        """Decide on each running task of `stage`, which closes with `accepted_devices`."""
        participants = self._participants
        tasks = {
            device: task
            for device, task in ({} if self._deadlines.is_buffered else self._deadlines.tasks).items()
            if not (participants.is_unavailable(device) or participants.is_sleeping_device(device))
            and device not in participants.queued
        }
        if stage.kind == "train":
            self._close_round(stage, tasks, accepted_devices, is_overdue)
        elif stage.kind == "evaluate" and is_overdue:
            self._evaluation_backoff_end_rounds |= dict.fromkeys(
                tasks, stage.round + EVALUATION_BACKOFF_ROUNDS
            )

    def _close_round(
        self, stage: Stage, tasks: dict[str, TaskProgress], accepted_devices: Iterable[str], is_overdue: bool
    ) -> None:
        for device in accepted_devices if self._miss_counts else ():
            self._miss_counts.pop(device, None)
        self.late_tasks = {}
        for device, task in tasks.items():
            if is_overdue:
                self._deadlines.record_miss(device)
            if is_overdue and stage.round - task.round < self._max_staleness:
                self.late_tasks[device] = task
                continue
            if task.was_queued and not is_overdue:
                continue
            self._miss_counts[device] += 1
            miss_count = self._miss_counts[device]
            if miss_count >= MIN_MISSES_FOR_BACKOFF:
                self._backoff_end_rounds[device] = stage.round + 2**miss_count
                log.warning(
                    "The last %d tasks of %s ended too late, so it is not selected for %d rounds.",
                    miss_count,
                    device,
                    2**miss_count,
                )

    def open_stage(self, stage: Stage) -> Stage:
        """Return `stage`, extended to expect the late updates. Exclude devices from its selection."""
        end_rounds = list(self._backoff_end_rounds.items())
        if stage.kind == "evaluate":
            end_rounds += self._evaluation_backoff_end_rounds.items()
        if stage.kind == "deliver":
            self.late_tasks = {}
        late_devices = frozenset(() if stage.kind == "train" else self.late_tasks)
        self._participants.set_excluded(
            {device for device, end in end_rounds if end >= stage.round} | late_devices
        )
        if not self.late_tasks:
            return stage
        oldest_stage = min(task.stage for task in self.late_tasks.values())
        return replace(
            stage,
            oldest_stage=oldest_stage,
            late_devices=late_devices,
            carried_devices=frozenset(self.late_tasks),
        )

    def end_backoffs(self) -> None:
        """Allow every device to be selected again, because the open stage cannot close without more."""
        self._participants.set_excluded(self._participants.excluded & self.late_tasks.keys())
        self._backoff_end_rounds = {}
        self._evaluation_backoff_end_rounds = {}
