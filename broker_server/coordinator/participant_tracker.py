"""The state of each device in the open stage."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from broker_server.collector.interface import DeviceStatus
from broker_server.coordinator.selection import UniformSelection
from fedge.protocol.fields import sanitize_text

UNAVAILABLE_STATES = ("unable", "paused", "silent")
_UNKNOWN_STATUS = DeviceStatus("silent")
_MAX_LISTED_DEVICES = 10
_QUEUED_TASK_CHECK_INTERVAL_SECONDS = 10.0

log = logging.getLogger(__name__)


def format_device_list(descriptions: Mapping[str, str]) -> str:
    """Return the first devices in `descriptions` on one line, each with its description in parentheses."""
    items = [f"{device} ({text})" for device, text in islice(descriptions.items(), _MAX_LISTED_DEVICES)]
    if len(descriptions) > _MAX_LISTED_DEVICES:
        items.append(f"{len(descriptions) - _MAX_LISTED_DEVICES} more")
    return ", ".join(items)


class ParticipantTracker:
    """Tracks which devices are ready, selected or finished. No event iterates over the fleet."""

    def __init__(self, ready: UniformSelection, list_device_names: Callable[[], list[str]]) -> None:
        self.ready = ready  # The devices that can be selected.
        self.statuses: dict[str, DeviceStatus] = {}
        self.selected: set[str] = set()  # These have the task, and no accepted or refused update.
        # The time until which the stage counts on each selected device, in ascending order.
        self.pending_deadlines: dict[str, float] = {}
        self.responded: set[str] = set()
        self.refused: dict[str, str] = {}  # The reason for each update that this stage has refused.
        self.last_refused: dict[str, str] = {}  # The same for any stage, until an update is accepted.
        self.declining: set[str] = set()  # These are connected, and report that they cannot do the job.
        self.excluded: set[str] = set()  # The open stage neither selects nor awaits these.
        self.queued: set[str] = set()  # These are working for another run.
        self._queued_unprepared: set[str] = set()
        self._available: set[str] = set()
        # These were unavailable when a stage closed with too few updates, and have been so ever since.
        self._absent: set[str] = set()
        self._newly_unavailable: set[str] = set()  # These are unavailable, and not yet in `_absent`.
        self._list_device_names = list_device_names

    @property
    def is_idle(self) -> bool:
        """Whether no available device has a task or could be given one."""
        if self.ready or self.pending_deadlines:
            return False
        return all(self.get_state(device) in UNAVAILABLE_STATES for device in self.selected)

    @property
    def has_queued_participant(self) -> bool:
        """Whether a queued device is selected, or is unprepared while no other can be selected."""
        return not self.queued.isdisjoint(self.selected) or bool(self._queued_unprepared and not self.ready)

    def open_stage(self, selected: Iterable[str], accepted: Iterable[str]) -> bool:
        """Start a stage in which `selected` have the task and `accepted` have responded.

        Return whether any device took part in the previous stage.
        """
        previous_participants = sorted(self.responded | self.selected)
        self.selected = set(selected)
        self.responded = set(accepted)
        self.refused = {}
        self.pending_deadlines = {
            device: deadline for device, deadline in self.pending_deadlines.items() if device in self.selected
        }
        for device in previous_participants:
            self._update_readiness(device)
        return bool(previous_participants)

    def handle_events(
        self, statuses: Mapping[str, DeviceStatus], admission_results: Sequence[tuple[str, str]]
    ) -> None:
        """Record changed `statuses` and `admission_results`: devices, each with a refusal reason or ""."""
        for device, refusal_reason in admission_results:
            self._record_response(device, refusal_reason)
        for device, status in statuses.items():
            self._record_status(device, status)

    def mark_selected(self, devices: Iterable[str], deadline: float) -> None:
        """Record that `devices` have the task, and count on their responses until `deadline`."""
        for device in devices:
            self.selected.add(device)
            self.pending_deadlines.pop(device, None)
            self.pending_deadlines[device] = deadline

    def expire_pending_tasks(self, now: float) -> float:
        """Remove the devices whose response deadline is at or before `now`.

        Return the earliest remaining deadline, or `math.inf` if no task is pending.
        """
        while self.pending_deadlines:
            device, deadline = next(iter(self.pending_deadlines.items()))
            if deadline > now:
                return deadline
            del self.pending_deadlines[device]
            if device in self.queued:  # Its time starts when it gets the task.
                self.pending_deadlines[device] = now + _QUEUED_TASK_CHECK_INTERVAL_SECONDS
        return math.inf

    def restore_refusals(self, refusals: Mapping[str, str]) -> None:
        """Add `refusals`, the reasons by device that were recorded before a restart, to `last_refused`."""
        self.last_refused |= refusals

    def reset_refusals(self) -> None:
        """Allow the devices whose updates were refused to be selected again in this stage."""
        self.responded -= self.refused.keys()
        for device in self.refused:
            self._update_readiness(device)

    def set_excluded(self, devices: set[str]) -> None:
        """Make `devices` the ones that cannot be selected."""
        changed_devices = sorted(self.excluded ^ devices)
        self.excluded = devices
        for device in changed_devices:
            self._update_readiness(device)

    def record_absent_devices(self, fleet_size: int) -> None:
        """Mark every unavailable device in a fleet of `fleet_size` as absent."""
        self._absent |= self._newly_unavailable
        self._newly_unavailable = set()
        if len(self._absent) + len(self._available) != fleet_size:  # Some never connected, or were revoked.
            self._absent = set(self._list_device_names()) - self._available

    def is_fleet_accounted_for(self, fleet_size: int, ignores_absent: bool) -> bool:
        """Return whether all `fleet_size` devices have responded or declined, or are absent and ignored."""
        groups = [self.responded, self.declining, self.excluded]
        if ignores_absent:
            groups.append(self._absent)
        # Compare the sum of the set sizes first, to avoid computing the union.
        return sum(map(len, groups)) >= fleet_size and len(set().union(*groups)) >= fleet_size

    def get_awaited_devices(self) -> dict[str, str]:
        """Return a description of each device without an accepted update. Selected devices come first."""
        return {
            device: self.describe_device(device)
            for device in (*sorted(self.selected), *self._list_device_names())
            if device not in self.responded or device in self.refused
        }

    def is_unavailable(self, device: str) -> bool:
        """Return whether `device` is known to be unavailable. Just after a restart, no device is."""
        return device in self.statuses and self.get_state(device) in UNAVAILABLE_STATES

    def is_sleeping_device(self, device: str) -> bool:
        """Return whether `device` exits between wakes."""
        return self.statuses.get(device, _UNKNOWN_STATUS).wake_period_seconds is not None

    def describe_device(self, device: str) -> str:
        """Return the state of `device` in a few words, for the log and for rounds.jsonl."""
        state = self.get_state(device)
        if state == "ready" and device in self.refused:
            return f"refused: {self.refused[device]}"
        if state == "silent":
            return "offline"
        if device in self.queued:
            return "working for another job"
        descriptions = {"busy": "training", "ready": "asked" if device in self.selected else "ready"}
        return self.statuses[device].reason or descriptions.get(state, state)

    def get_state(self, device: str) -> str:
        """Return the last reported state of `device`, which is "silent" if it has never connected."""
        return self.statuses.get(device, _UNKNOWN_STATUS).state

    def _record_response(self, device: str, refusal_reason: str) -> None:
        self.selected.discard(device)
        self.pending_deadlines.pop(device, None)
        self.responded.add(device)
        if refusal_reason:
            self.refused[device] = self.last_refused[device] = sanitize_text(refusal_reason)
            log.warning("Refused the update of %s: %s", device, self.refused[device])
        else:
            self.refused.pop(device, None)
            self.last_refused.pop(device, None)

    def _record_status(self, device: str, status: DeviceStatus) -> None:
        if status.reason and status.reason != self.statuses.get(device, _UNKNOWN_STATUS).reason:
            log.warning("%s sits out: %s", device, status.reason)
        if status.state == "silent":  # Keep the last reported reason, which may explain the disconnection.
            previous = self.statuses.get(device, status)
            last_seen_at = max(status.last_seen_at, previous.last_seen_at)
            status = replace(previous, state="silent", last_seen_at=last_seen_at, is_queued=False)
        self.statuses[device] = status
        if status.is_queued:
            self.queued.add(device)
        elif self.queued:
            self.queued.discard(device)
        if status.is_queued and status.state == "preparing":
            self._queued_unprepared.add(device)
        elif self._queued_unprepared:
            self._queued_unprepared.discard(device)
        if status.state in UNAVAILABLE_STATES:
            self.pending_deadlines.pop(device, None)
            self._available.discard(device)
            self._newly_unavailable.add(device)
        else:
            self._available.add(device)
            self._newly_unavailable.discard(device)
            self._absent.discard(device)
        if status.state == "unable":
            self.declining.add(device)
        else:
            self.declining.discard(device)
        self._update_readiness(device)

    def _update_readiness(self, device: str) -> None:
        """Add `device` to `ready` if it can be selected, and otherwise remove it."""
        has_task = device in self.selected or device in self.responded
        if self.get_state(device) == "ready" and not has_task and device not in self.excluded:
            self.ready.add(device, self.statuses[device].example_count)
        else:
            self.ready.discard(device)
