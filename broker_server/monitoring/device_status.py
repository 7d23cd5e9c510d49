"""The displayed state of each device, derived from the fleet registry and the server's snapshot."""

import re
import time
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from broker_server.fleet.registry import FleetRegistry
from broker_server.monitoring.snapshot import RunSnapshot, Snapshot, StoredDeviceStatus
from fedge.protocol.fields import sanitize_text
from fedge.protocol.reasons import ReasonCode

# The states that need the operator's attention, in the order in which devices are listed.
ATTENTION_STATES = ("refused", "unable", "offline", "paused", "invited")
AVAILABLE_STATES = ("preparing", "working", "ready", "asleep", "done")
ALL_STATES = (*ATTENTION_STATES, *AVAILABLE_STATES, "revoked")
CLONE_WARNING_SECONDS = 86_400  # A clone is reported for this long, even while the other copy keeps working.
# The available states share one rank, between the attention states and "revoked".
_SORT_RANKS = {state: rank for rank, state in enumerate(ATTENTION_STATES)} | {"revoked": len(ALL_STATES)}
_DISPLAYED_STATES = {"silent": "offline", "busy": "working"}
_NEVER_SEEN = StoredDeviceStatus()
# A device with different states in several runs is shown in the first of these.
_STATE_PRECEDENCE = ("unable", "paused", "busy", "preparing", "ready", "asleep", "done", "silent")
# The refusal of a failed task's result is the description of its code.
_CODES_BY_DESCRIPTION = {code.description: code.value for code in ReasonCode}


class DeviceSummary(msgspec.Struct, gc=False):
    """One device as the operator sees it. The field names are keys of `fedge status --json`."""

    name: str
    state: str
    reason: str = ""
    last_contact: float | None = None  # Seconds since the epoch.
    examples: int | None = None
    awaited: bool = False
    never_counted: str = ""  # Why no round has counted its update.
    reason_code: str = ""  # The `ReasonCode` that the device has sent, if `reason` describes one.
    error: str = ""  # The device's own text, if its policy shares that.
    version: str = ""  # Its release of fedge.
    models: dict[str, str] = {}  # The run and round of the model in each of its slots.

    def list_models(self) -> list[str]:
        """Return the distinct values of `models`, that of STATE/model.onnx first."""
        return list(dict.fromkeys(model for _, model in sorted(self.models.items())))


class FleetMembers(NamedTuple):
    """The names of all registered devices, and which of them are not enrolled."""

    names: list[str]  # In natural sort order.
    invited: set[str]  # The devices that have an invite but have not enrolled.
    revoked: set[str]

    @classmethod
    def from_registry(cls, fleet: FleetRegistry) -> "FleetMembers":
        """Read the members of `fleet`."""
        names = set(fleet.list_device_names())
        invited = set()
        for name in names:
            record = fleet.get_device_record(name)
            if not record or record.revoked:
                invited.add(name)
        revoked = fleet.get_summary(time.time()).revoked_names - names
        return cls(sorted(names | revoked, key=get_natural_sort_key), invited, revoked)


def get_natural_sort_key(name: str) -> str:
    """Return `name` with its numbers zero-padded, so that pi-2 sorts before pi-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def summarize_devices(members: FleetMembers, snapshot: Snapshot | None, now: float) -> list[DeviceSummary]:
    """Return a summary of each of `members` at the time `now`, those that need attention first."""
    statuses = _merge_statuses(snapshot) if snapshot else {}
    # With privacy enabled, every device reports 1 instead of its example count.
    has_example_counts = any(status.example_count > 1 for status in statuses.values())
    shown_runs = snapshot.shown_runs if snapshot else []
    refused_names = set(snapshot.rejected_messages if snapshot else ())
    refused_names.update(*(run.refused_updates for run in shown_runs))
    uncounted_devices = {name: why for run in shown_runs for name, why in run.uncounted_devices.items()}
    devices = []
    for name in members.names:
        status = statuses.get(name, _NEVER_SEEN)
        device = DeviceSummary(
            name=name,
            state=_DISPLAYED_STATES.get(status.state, status.state),
            reason=status.reason,
            reason_code=status.code,
            last_contact=status.last_seen_at or None,
            examples=status.example_count if has_example_counts and status.example_count else None,
        )
        if name in members.revoked:
            device.state = "revoked"
            device.reason = device.reason_code = ""
        elif name in members.invited:
            device.state = "invited"
            device.reason = "it has not enrolled yet"
            device.reason_code = ""
        elif device.state == "offline" and status.reason:
            device.reason = f"last reported: {status.reason}"
        if snapshot and device.state != "revoked":
            if name in refused_names:
                _apply_refusals(device, snapshot, now)
            if report := snapshot.reports.get(name):
                device.version = sanitize_text(report.version)
                device.error = sanitize_text(report.error) if device.reason_code else ""
            device.never_counted = uncounted_devices.get(name, "")
        devices.append(device)
    default_rank = len(ATTENTION_STATES)
    return sorted(
        devices, key=lambda device: (_SORT_RANKS.get(device.state, default_rank), not device.never_counted)
    )


def list_awaited_devices(devices: Iterable[DeviceSummary], run: RunSnapshot) -> list[DeviceSummary]:
    """Return the `devices` that `run` has selected, or can't select while its stage has too few."""
    stage = run.stage
    lacks_devices = (
        stage.kind in ("statistics", "count", "train")
        and stage.accepted_count + stage.pending_count < stage.target_updates
    )

    def is_needed(name: str) -> bool:
        is_ready = run.statuses.get(name, _NEVER_SEEN).state == "ready" and name not in run.refused_updates
        return (run.fleet is None or name in run.fleet) and not is_ready and name not in stage.responded

    return [
        device
        for device in devices
        if device.state != "revoked"
        and (device.name in stage.selected or (lacks_devices and is_needed(device.name)))
    ]


def _merge_statuses(snapshot: Snapshot) -> dict[str, StoredDeviceStatus]:
    """Return one status for each device. A reason that concerns one of several runs names that run."""
    statuses = dict(snapshot.statuses)
    has_several_runs = len(snapshot.open_runs) > 1
    for run in snapshot.open_runs:
        for name, status in run.statuses.items():
            other = statuses.get(name)
            if not other or _STATE_PRECEDENCE.index(status.state) < _STATE_PRECEDENCE.index(other.state):
                if has_several_runs and status.state == "unable":
                    status = msgspec.structs.replace(status, reason=f"{run.name}: {status.reason}")
                statuses[name] = status
    return statuses


def _apply_refusals(device: DeviceSummary, snapshot: Snapshot, now: float) -> None:
    """Update the state and the reason of `device` for its refused updates and its rejected messages."""
    reasons = []
    for run in snapshot.shown_runs:
        refusal = run.refused_updates.get(device.name)
        if refusal and device.state != "invited":
            prefix = f"{run.name}: " if len(snapshot.open_runs) != 1 else ""
            reasons.append(f"{prefix}its last update was refused: {refusal}")
            device.reason_code = device.reason_code or _CODES_BY_DESCRIPTION.get(refusal, "")
            if snapshot.open_runs and device.state in AVAILABLE_STATES:
                device.state = "refused"
    rejection = snapshot.rejected_messages.get(device.name)
    if rejection and rejection.is_clone:
        if now - rejection.time < CLONE_WARNING_SECONDS:
            reasons.append(rejection.reason)
    elif rejection and rejection.time > (device.last_contact or 0):
        if device.state == "invited":
            device.state = "refused"
            device.reason = ""
        reasons.append(f"a message in its name was refused: {rejection.reason}")
    if reasons:
        device.reason = "; ".join(filter(None, (device.reason, *reasons)))
