"""The times of the open stage, which stand still while a device that it needs works for another run."""

import math

from broker_server.coordinator.participant_tracker import ParticipantTracker

# A stage that has no device to work with logs what it is waiting for after this time.
STALL_WARNING_SECONDS = 5.0


class StageClock:
    """Holds the open stage's deadline, which is `duration_seconds` after its start."""

    def __init__(self, duration_seconds: float, participants: ParticipantTracker) -> None:
        self.deadline = math.inf
        self.stall_warning_at = math.inf
        self.is_overdue = False  # The stage is still open after its deadline.
        self.queued_at = -math.inf  # The last time at which the stage waited for another run's task.
        self._duration_seconds = duration_seconds
        self._participants = participants
        self._was_queued = False

    def start(self, now: float) -> None:
        """Start the stage, or start it again, at `now`."""
        self.deadline = now + self._duration_seconds
        self.stall_warning_at = now + STALL_WARNING_SECONDS
        self.is_overdue = False

    def extend_deadline(self, now: float) -> None:
        """Give the overdue stage another deadline."""
        self.deadline = now + self._duration_seconds
        self.stall_warning_at = math.inf
        self.is_overdue = True

    def wait_for_queued_devices(self, needs_all_devices: bool, now: float) -> None:
        """Start again at `now` if a device that the stage needs is queued, or was until this call."""
        participants = self._participants
        is_queued = bool(participants.queued) and (needs_all_devices or participants.has_queued_participant)
        if is_queued or self._was_queued:
            self.start(now)
            self.queued_at = now
        self._was_queued = is_queued
