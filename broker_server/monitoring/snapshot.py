"""The files through which a server publishes its in-memory state, and whether it is running."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec

from fedge.protocol.messages import DeviceReport

SNAPSHOT_FILE = "snapshot.json"
LIVENESS_FILE = ".serving"
QUEUE_LIVENESS_FILE = ".serving-queue"


class StoredDeviceStatus(msgspec.Struct, frozen=True, gc=False):
    """The stored form of a collector's `DeviceStatus`."""

    state: str = msgspec.field(default="silent", name="state")
    example_count: int = msgspec.field(default=0, name="examples")
    reason: str = msgspec.field(default="", name="reason")
    last_seen_at: float = msgspec.field(default=0.0, name="heard")
    code: str = msgspec.field(default="", name="code")


class LogEntry(msgspec.Struct, frozen=True):
    """One line of the server's log."""

    time: float = msgspec.field(name="time")
    is_warning: bool = msgspec.field(name="warning")
    text: str = msgspec.field(name="text")


class RejectedMessage(msgspec.Struct, frozen=True):
    """When and why the server rejected an enrollment request or a message from a cloned device."""

    time: float = msgspec.field(name="time")
    reason: str = msgspec.field(name="reason")
    is_clone: bool = msgspec.field(default=False, name="clone")


class StageSnapshot(msgspec.Struct, frozen=True):
    """The progress of the open stage."""

    kind: str = msgspec.field(name="kind")
    round: int = msgspec.field(name="round")
    opened_at: float = msgspec.field(name="opened")
    accepted_count: int = msgspec.field(name="accepted")
    # The number of updates that ends a round immediately.
    target_updates: int = msgspec.field(name="count")
    # The number of updates that ends a round at its deadline.
    min_updates: int = msgspec.field(name="fewest")
    # The number of selected devices that are still expected to respond.
    pending_count: int = msgspec.field(name="expected")
    selected: set[str] = msgspec.field(name="asked")
    responded: set[str] = msgspec.field(name="answered")


class RunSnapshot(msgspec.Struct, frozen=True, kw_only=True):
    """The state of one run that its own files don't hold."""

    name: str = msgspec.field(name="run")  # That of its directory.
    stage: StageSnapshot = msgspec.field(name="stage")
    best_metrics: dict[str, float | int] = msgspec.field(name="best")
    stop_reason: str = msgspec.field(name="stopped")
    # This includes the privacy loss of rounds that never finished.
    epsilon: float = msgspec.field(name="epsilon")
    statuses: dict[str, StoredDeviceStatus] = msgspec.field(name="statuses")
    # The reason for each device whose last update was refused.
    refused_updates: dict[str, str] = msgspec.field(name="refused")
    # The reason for each device that no round has counted.
    uncounted_devices: dict[str, str] = msgspec.field(default_factory=dict, name="never_counted")
    # The devices that its job selects. None means every device.
    fleet: frozenset[str] | None = msgspec.field(default=None, name="fleet")


class Snapshot(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of `SNAPSHOT_FILE`: the server state that no other file holds."""

    version: Literal[1, 2] = msgspec.field(default=2, name="version")
    # The ID of the server process that wrote the snapshot.
    instance_id: str = msgspec.field(name="start")
    open_runs: list[RunSnapshot] = msgspec.field(default_factory=list, name="runs")  # Oldest first.
    last_closed_run: RunSnapshot | None = msgspec.field(default=None, name="closed")
    # The devices that have no status in an open run.
    statuses: dict[str, StoredDeviceStatus] = msgspec.field(name="statuses")
    reports: dict[str, DeviceReport] = msgspec.field(default_factory=dict, name="reports")
    # The last rejected message under each device name.
    rejected_messages: dict[str, RejectedMessage] = msgspec.field(name="turned_away")
    log_entries: list[LogEntry] = msgspec.field(name="events")

    @property
    def shown_runs(self) -> list[RunSnapshot]:
        """The open runs, or if there are none, the run that was closed last."""
        return self.open_runs or ([self.last_closed_run] if self.last_closed_run else [])


def read_snapshot(home: Path) -> Snapshot | None:
    """Return the snapshot in `home`, or None if it is missing or corrupt. The next server rewrites it."""
    with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        data = (home / SNAPSHOT_FILE).read_bytes()
        snapshot = msgspec.json.decode(data, type=Snapshot)
        if snapshot.version == 1:  # It has the keys of its only run at the top level.
            run = msgspec.json.decode(data, type=RunSnapshot)
            return msgspec.structs.replace(snapshot, open_runs=[run], statuses={})
        return snapshot
    return None


@contextmanager
def hold_liveness_lock(home: Path, file_name: str = LIVENESS_FILE) -> Iterator[str]:
    """Mark the server of `home` as running until the context or the process ends. Yield a new instance ID.

    This lock is separate from the home directory's, because probing that one could make a starting
    server fail to acquire it.
    """
    instance_id = os.urandom(8).hex()
    # The file is overwritten in place, which works even on a full disk.
    descriptor = os.open(home / file_name, os.O_RDWR | os.O_CREAT, 0o666)
    with os.fdopen(descriptor, "r+b", buffering=0) as file:
        file.write(instance_id.encode())
        fcntl.flock(file, fcntl.LOCK_EX)
        yield instance_id


def get_running_instance_id(home: Path, file_name: str = LIVENESS_FILE) -> str | None:
    """Return the instance ID of the server that is running in `home`, or None if there is none."""
    with suppress(FileNotFoundError), (home / file_name).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read()
    return None
