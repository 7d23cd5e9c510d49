"""The durable queue of a home's jobs. Commands and the server share it, so each change is one transaction."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import field
from msgspec.structs import replace

from broker_server.common.database import Database
from fedge.errors import FedgeError

QUEUE_FILE = "queue.sqlite"
SUBMISSIONS_DIRECTORY = "submissions"
SCHEMA_VERSION = 2  # `Database` reserves version 1 for files without checksums.
MAX_ACTIVE_JOBS = 1000
RUN_SEPARATOR = "@"  # No job name contains it, so a derived run name is never another job's.
_SCHEMA = ["CREATE TABLE jobs (name TEXT PRIMARY KEY, is_active, entry)"]

JobState = Literal["queued", "running", "scheduled", "finished", "failed", "cancelled"]


class Recurrence(msgspec.Struct, frozen=True):
    """When a job recurs: at the times of a cron `schedule` if there is one, or else at a fixed interval."""

    interval_seconds: float | None = field(name="every")
    schedule: str | None = field(name="schedule")
    retained_run_count: int = field(name="keep")


class QueueEntry(msgspec.Struct, frozen=True, kw_only=True):
    """A submitted job, and the state of its latest run. Times are seconds since the epoch."""

    name: str = field(name="name")
    kind: str = field(default="train", name="kind")
    state: JobState = field(default="queued", name="state")
    # Why the latest run failed, stopped early or was not deployed.
    reason: str = field(default="", name="reason")
    has_failed: bool = field(default=False, name="has_failed")  # A recurring job is "scheduled" even then.
    run_name: str = field(name="run")  # The directory of the latest run in HOME/runs, which may not exist.
    run_number: int = field(default=0, name="run_number")  # This counts a recurring job's runs from 1.
    # The number of the first run of this submission, which may follow those of an earlier one.
    first_run_number: int = field(default=0, name="first_run_number")
    model_name: str = field(default="", name="model")  # The name under which its model is deployed.
    round_count: int = field(name="rounds")
    submitted_at: float = field(name="submitted_at")
    started_at: float | None = field(default=None, name="started_at")
    ended_at: float | None = field(default=None, name="ended_at")
    recurrence: Recurrence | None = field(default=None, name="recurrence")
    next_run_at: float | None = field(default=None, name="next_run_at")
    submission_id: str = field(name="submission")  # The directory of its files in HOME/submissions.
    digest: str = field(default="", name="digest")  # This is equal for submissions of the same content.

    @property
    def is_active(self) -> bool:
        """Whether a server has work to do for the job, now or at `next_run_at`."""
        return self.state in ("queued", "running", "scheduled")


class JobQueue:
    """A connection to the queue of the home directory `home`. The constructor creates a missing queue."""

    def __init__(self, home: Path) -> None:
        recovery_hint = "Restore it from a backup, or delete it and submit the unfinished jobs again."
        self._db = Database(home / QUEUE_FILE, recovery_hint=recovery_hint)
        self._db.create_schema(SCHEMA_VERSION, _SCHEMA)
        self.close = self._db.close

    def get_revision(self) -> int:
        """Return a value that changes when another connection commits."""
        revision: int = self._db.query_value("PRAGMA data_version")
        return revision

    def get_entry(self, name: str) -> QueueEntry | None:
        """Return the entry called `name`, or None."""
        encoded = self._db.query_value("SELECT entry FROM jobs WHERE name = ?", name)
        return msgspec.json.decode(encoded, type=QueueEntry) if encoded else None

    def list_entries(self, active_only: bool = False) -> list[QueueEntry]:
        """Return the entries in the order of their submission."""
        rows = self._db.execute("SELECT entry FROM jobs WHERE is_active >= ?", (active_only,))
        entries = [msgspec.json.decode(encoded, type=QueueEntry) for (encoded,) in rows]
        return sorted(entries, key=lambda entry: entry.submitted_at)

    def update_entry(self, name: str, update: Callable[[QueueEntry | None], QueueEntry]) -> QueueEntry:
        """Atomically replace the entry called `name` with `update(entry)`, and return the result.

        Raise FedgeError if that would make more than `MAX_ACTIVE_JOBS` entries active.
        """
        with self._db.transaction():
            entry = update(self.get_entry(name))
            self._db.execute(
                "REPLACE INTO jobs VALUES (?, ?, ?)", (name, entry.is_active, msgspec.json.encode(entry))
            )
            if self._db.query_value("SELECT total(is_active) FROM jobs") > MAX_ACTIVE_JOBS:
                raise FedgeError(
                    f"The queue holds its limit of {MAX_ACTIVE_JOBS:,} unfinished jobs. "
                    "Wait for one to end, or run `fedge cancel`."
                )
        self._db.checkpoint()  # Otherwise a corrupt write-ahead log could silently lose a submission.
        return entry

    def replace_entry(self, expected: QueueEntry, entry: QueueEntry) -> bool:
        """Store `entry` unless the stored one differs from `expected`. Return whether it was stored."""
        result = self.update_entry(
            expected.name, lambda stored: entry if stored == expected else stored or expected
        )
        return result is entry


def list_jobs(home: str | Path) -> list[QueueEntry]:
    """Return the jobs that were submitted to `home`, oldest first. No server has to be running."""
    if not (Path(home) / QUEUE_FILE).exists():
        return []
    with closing(JobQueue(Path(home))) as queue:
        return queue.list_entries()


def cancel_job(name: str, home: str | Path) -> QueueEntry:
    """Cancel the job `name` and its future runs, and return its entry. Its run directory is kept.

    Raise FedgeError if `home` has no such job, or if the job has already finished or failed.
    """
    unknown_job_error = FedgeError(f"{home} has no job named {name!r}. `fedge jobs` lists the names.")

    def cancel_entry(entry: QueueEntry | None) -> QueueEntry:
        if not entry:
            raise unknown_job_error
        if entry.state == "cancelled":
            return entry
        if not entry.is_active:
            raise FedgeError(f"The job {name} has already {entry.state}, so there is nothing to cancel.")
        return replace(
            entry, state="cancelled", reason="", has_failed=False, ended_at=time.time(), next_run_at=None
        )

    if not (Path(home) / QUEUE_FILE).exists():
        raise unknown_job_error
    with closing(JobQueue(Path(home))) as queue:
        return queue.update_entry(name, cancel_entry)
