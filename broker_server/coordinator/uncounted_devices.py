"""The devices whose updates no round of a run has counted, each with the reason."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from broker_server.coordinator.participant_tracker import ParticipantTracker
from broker_server.run.run import Run

# The reason for each description under "missing" in rounds.jsonl that calls for a change to the job.
_SLOW_DEVICE_REASONS = {
    "training": "its training or upload did not end before its round closed",
    "asked": "its download or training did not end before its round closed",
}
_FINAL_STATE_REASONS = {
    "preparing": "it was still downloading the job or reading its data when the run ended",
    "busy": "it was still training or uploading when the run ended",
    "silent": "it was offline",
}


class UncountedDevices:
    """Follows the records of a run's rounds, including those from before a restart."""

    def __init__(self, run: Run, participants: ParticipantTracker) -> None:
        # Until the run ends, this omits the devices that no round has missed, refused or left out.
        self.reasons: dict[str, str] = {}
        self._counted: set[str] = set()
        self._participants = participants
        settings = run.job.round
        self._slow_device_hint = ""
        if settings.spare:
            self._slow_device_hint = ". Remove round.spare"
        elif settings.deadline:
            self._slow_device_hint = ". Raise or remove round.deadline"
        for _, record in run.state_store.read_rounds():
            self.add_round(msgspec.json.decode(record))

    def add_round(self, record: Mapping[str, Any]) -> None:
        """Process the `record` of a round, as in rounds.jsonl. A later stage may repeat and extend it."""
        left_out = record.get("left_out", {})
        counted = record.get("devices", {}).keys() - left_out.keys()
        self._counted |= counted
        reasons = {device: self._describe_miss(text) for device, text in record.get("missing", {}).items()}
        reasons |= {
            device: f"its update was refused: {text}" for device, text in record.get("refused", {}).items()
        }
        reasons |= {device: f"its update was left out: {text}" for device, text in left_out.items()}
        self.reasons |= {device: text for device, text in reasons.items() if device not in self._counted}
        for device in counted & self.reasons.keys():
            del self.reasons[device]

    def finish_run(self, device_names: Iterable[str]) -> None:
        """Add a reason for each of the fleet's `device_names` that has not counted, from its last state."""
        participants = self._participants
        for device in sorted(set(device_names) - self._counted):
            status = participants.statuses.get(device)
            if status and status.reason:
                self.reasons[device] = status.reason
            elif device not in self.reasons:
                self.reasons[device] = self._describe_final_state(device)

    def _describe_miss(self, description: str) -> str:
        if description in _SLOW_DEVICE_REASONS:
            return _SLOW_DEVICE_REASONS[description] + self._slow_device_hint
        return _FINAL_STATE_REASONS["silent"] if description == "offline" else description

    def _describe_final_state(self, device: str) -> str:
        participants = self._participants
        if device not in participants.statuses:
            return "it has not connected since the server started"
        if reason := _FINAL_STATE_REASONS.get(participants.get_state(device)):
            return reason
        if device in participants.selected | participants.responded:
            return "the run ended before a round could count its update"
        return "no round selected it. Raise rounds or the size of a round"
