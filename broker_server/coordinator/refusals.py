"""Ends a run whose open stage cannot get enough updates, because they are refused."""

from collections.abc import Mapping

from broker_server.coordinator.participant_tracker import ParticipantTracker
from broker_server.stage.stage import Stage
from fedge.errors import FedgeError
from fedge.protocol.reasons import ReasonCode

# A device that is selected again starts from the same model and seed, so it repeats these failures.
_DETERMINISTIC_REASONS = {
    code.description
    for code in (
        ReasonCode.DIVERGED,
        ReasonCode.FINE_TUNING_DIVERGED,
        ReasonCode.SUMS_NOT_FINITE,
        ReasonCode.SUM_OVERFLOW,
    )
}
# After any other failure of all updates, devices retry at each deadline, until both limits have passed.
MIN_RETRY_COUNT = 3
MIN_RETRY_SECONDS = 180.0


class TooManyRefusalsError(FedgeError):
    """Raised if the devices whose updates were not refused are too few for a round."""

    def __init__(
        self, round_number: int, min_count: int, refusals: Mapping[str, str], device_count: int
    ) -> None:
        device, reason = next(iter(refusals.items()))
        super().__init__(
            f"Round {round_number} can't get the {min_count} updates that it needs: "
            f"{len(refusals)} of {device_count} were refused. The update of {device}: {reason}"
        )


class RefusalPolicy:
    """Lets the devices that one stage has refused try again, for as long as that can help."""

    def __init__(self, participants: ParticipantTracker, retry_interval_seconds: float) -> None:
        self._participants = participants
        self._remaining_retry_count = max(MIN_RETRY_COUNT, MIN_RETRY_SECONDS / retry_interval_seconds)

    def retry_refused_devices(self) -> None:
        """Allow the refused devices to be selected again."""
        self._remaining_retry_count -= bool(self._participants.refused)
        self._participants.reset_refusals()

    def check_stage(self, stage: Stage, accepted_count: int, min_count: int, max_fleet_size: float) -> None:
        """Raise TooManyRefusalsError if retries cannot bring `stage` to `min_count` updates."""
        refused = self._participants.refused
        if not refused or accepted_count >= min_count or self._participants.pending_deadlines:
            return
        deterministic_count = sum(reason in _DETERMINISTIC_REASONS for reason in refused.values())
        is_certain = min_count <= max_fleet_size < min_count + deterministic_count
        has_only_refusals = not accepted_count and len(refused) >= min_count
        if is_certain or (has_only_refusals and self._remaining_retry_count <= 0):
            raise TooManyRefusalsError(stage.round, min_count, refused, len(self._participants.statuses))
