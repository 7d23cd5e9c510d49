"""The log messages about the open stage, which omit repetitions."""

import logging

from broker_server.aggregation.secure_aggregation import SecureAggregationSession
from broker_server.coordinator.participant_tracker import ParticipantTracker, format_device_list
from broker_server.run import privacy_summary

_MAX_LOGGED_COHORT_SIZES = 4

log = logging.getLogger(__name__)


class StageLog:
    """Logs what a stage waits for, and how many dropouts a cohort tolerates."""

    def __init__(self, participants: ParticipantTracker) -> None:
        self._participants = participants
        self._last_warning = ""
        self._logged_cohort_sizes: set[int] = set()

    def log_stall(self, round_number: int, description: str, needs_more_devices: bool = False) -> None:
        """Log `description` of the round with the devices that it awaits, unless that is a repeat."""
        awaited_devices = format_device_list(self._participants.get_awaited_devices())
        awaited = [awaited_devices] if awaited_devices else []
        if needs_more_devices or not awaited:
            awaited.append("more devices, which `fedge invite` adds")
        warning = f"Round {round_number} {description}. Waiting for {', '.join(awaited)}."
        if warning != self._last_warning:
            log.warning("%s", warning)
        self._last_warning = warning

    def log_cohort_size(self, session: SecureAggregationSession) -> None:
        """Log the dropout tolerance of the smallest cohort in `session`, if its size is new."""
        cohort_size = min(len(transcript.device_names) for transcript in session.transcripts)
        logged_sizes = self._logged_cohort_sizes
        if cohort_size not in logged_sizes and len(logged_sizes) < _MAX_LOGGED_COHORT_SIZES:
            logged_sizes.add(cohort_size)
            log.info("%s", privacy_summary.describe_dropout_tolerance(cohort_size))
