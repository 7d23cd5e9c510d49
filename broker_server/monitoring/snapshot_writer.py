"""The server's part of monitoring: it writes a periodic snapshot, which other processes render."""

import logging
import os
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import msgspec

from broker_server.collector.sessions import get_rejection
from broker_server.monitoring.dashboard_launcher import DashboardLauncher, DashboardOptions
from broker_server.monitoring.snapshot import (
    SNAPSHOT_FILE,
    LogEntry,
    RejectedMessage,
    Snapshot,
    hold_liveness_lock,
    read_snapshot,
)
from broker_server.monitoring.snapshot_builder import SnapshotBuilder
from broker_server.state_machine import ServerStateMachine
from fedge.protocol.envelope import is_valid_name
from fedge.protocol.fields import sanitize_text
from fedge.storage import write_atomically

SNAPSHOT_INTERVAL_SECONDS = 1.0  # The minimum time between snapshots.
# A larger fleet gets a longer interval, which bounds the fraction of the server's time spent on snapshots.
SNAPSHOT_DEVICES_PER_SECOND = 4000
MAX_LOG_ENTRIES = 100
MAX_REJECTED_MESSAGES = 1000

log = logging.getLogger(__name__)


class SnapshotWriter(ExitStack):
    """A context manager that marks the server as running, offers the dashboard and writes snapshots.

    It writes a final snapshot on exit.
    """

    def __init__(self, home: Path, dashboard_options: DashboardOptions) -> None:
        super().__init__()
        self._home = home
        self._dashboard_options = dashboard_options
        self._server: ServerStateMachine | None = None
        self._next_snapshot_at = 0.0  # On the monotonic clock.
        self._last_written_data = b""
        self._pending_write: Future[None] | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            launcher = stack.enter_context(DashboardLauncher(self._home, self._dashboard_options))
            self.dashboard_url = launcher.url
            instance_id = stack.enter_context(hold_liveness_lock(self._home))
            previous_snapshot = read_snapshot(self._home)
            self._builder = SnapshotBuilder(instance_id, previous_snapshot)
            self._log_recorder = LogRecorder(previous_snapshot)
            server_logger = logging.getLogger("broker_server")
            server_logger.addHandler(self._log_recorder)
            stack.callback(server_logger.removeHandler, self._log_recorder)
            self._write_executor = stack.enter_context(ThreadPoolExecutor(1, "snapshot"))
            stack.callback(self._submit_snapshot)
            self.push(stack.pop_all())
        return self

    def announce_dashboard(self) -> None:
        """Log the dashboard's URL, unless the dashboard is off."""
        if self.dashboard_url:
            log.info("Watch the run at %s", self.dashboard_url)

    def update_snapshot(self, server: ServerStateMachine) -> None:
        """Write a snapshot of `server` in the background if one is due.

        Call this in every iteration of the server's loop. Most calls only read the clock.
        """
        self._server = server
        self._builder.track_runs(server)
        now = time.monotonic()
        if now >= self._next_snapshot_at and (not self._pending_write or self._pending_write.done()):
            self._submit_snapshot()
            scaled_interval = self._builder.status_count / SNAPSHOT_DEVICES_PER_SECOND
            self._next_snapshot_at = now + max(SNAPSHOT_INTERVAL_SECONDS, scaled_interval)

    def _submit_snapshot(self) -> None:
        """Encode a snapshot on the calling thread, and pass it to the writer thread."""
        if self._server:
            recorder = self._log_recorder
            snapshot = self._builder.build_snapshot(
                self._server, recorder.rejected_messages.copy(), list(recorder.log_entries)
            )
            self._pending_write = self._write_executor.submit(self._write_file, msgspec.json.encode(snapshot))

    def _write_file(self, data: bytes) -> None:
        """Write `data`, or only update the file's modification time if `data` has not changed.

        Readers use that time as the snapshot's age, so a disk error shows up as a stale snapshot.
        """
        path = self._home / SNAPSHOT_FILE
        with suppress(OSError):
            if data == self._last_written_data and path.exists():
                os.utime(path)
            else:
                write_atomically(path, data, private=True)
                self._last_written_data = data


class LogRecorder(logging.Handler):
    """A log handler that keeps the latest log entries, and the last rejected message per device name."""

    def __init__(self, previous_snapshot: Snapshot | None) -> None:
        super().__init__(logging.INFO)
        self.log_entries = deque(previous_snapshot.log_entries if previous_snapshot else (), MAX_LOG_ENTRIES)
        self.rejected_messages = previous_snapshot.rejected_messages if previous_snapshot else {}

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == log.name:
            return
        is_warning = record.levelno >= logging.WARNING
        self.log_entries.append(LogEntry(record.created, is_warning, sanitize_text(record.getMessage())))
        rejection = get_rejection(record)
        if rejection:
            message = RejectedMessage(record.created, sanitize_text(rejection.reason), rejection.is_clone)
            self._record_rejection(rejection.username.removeprefix("~"), message)

    def _record_rejection(self, name: str, message: RejectedMessage) -> None:
        """Store `message` under `name`, and evict the least recent name if there are too many."""
        if is_valid_name(name):
            self.rejected_messages.pop(name, None)
            self.rejected_messages[name] = message
            if len(self.rejected_messages) > MAX_REJECTED_MESSAGES:
                del self.rejected_messages[next(iter(self.rejected_messages))]
