"""The status of a home directory: its server, jobs, runs, models and devices."""

import time
from typing import Literal, TypeAlias

import msgspec

from broker_server.fleet.job_queue import QueueEntry
from broker_server.monitoring import formatting
from broker_server.monitoring.device_status import DeviceSummary
from broker_server.monitoring.model_holdings import ModelHoldings
from broker_server.monitoring.past_runs import PastRun
from broker_server.monitoring.snapshot import LogEntry

ServerLiveness: TypeAlias = Literal["up", "starting", "down"]

ACTIVE_JOB_STATES = ("queued", "running", "scheduled")
STALE_SNAPSHOT_SECONDS = 30.0  # A running server with an older snapshot is reported as unresponsive.


class RunStatus(msgspec.Struct, kw_only=True):
    """The progress of a run. The encoded field names are keys of `fedge status --json`."""

    name: str
    state: str  # It is "running", or a `PastRun.state`.
    finished: bool
    stop_reason: str = msgspec.field(name="stopped")  # Why the run ended before its last round.
    round: int  # The open round, or the last one if the run has finished.
    rounds_done: int
    planned_rounds: int = msgspec.field(name="rounds")
    stage_kind: str = msgspec.field(name="stage")
    stage_opened_at: float = msgspec.field(name="stage_opened")
    accepted_updates: int = msgspec.field(name="updates")  # In the open stage.
    target_updates: int = msgspec.field(name="updates_wanted")
    min_updates: int = msgspec.field(name="updates_needed")  # At the deadline.
    seconds_left: float | None
    metrics: dict[str, float]  # The latest value of each metric.
    best: dict[str, float]  # The metrics of the best round.
    bytes_up: int
    bytes_down: int
    bytes_float32: int
    deployment: str  # Whether its model was deployed, and why, once it has finished.
    awaited: list[str]  # The devices that the open stage is waiting for.
    never_counted: dict[str, str]  # The reason for each device that no round has counted.

    @property
    def summary(self) -> str:
        """The progress of the run, as a sentence."""
        if self.finished:
            rounds = formatting.format_count(self.rounds_done, "round")
            if self.state in ("failed", "cancelled"):
                return f"{self.state.capitalize()} after {rounds}."
            return (
                f"Stopped after {rounds}: {self.stop_reason}." if self.stop_reason else f"Finished {rounds}."
            )
        position = f"{self.round:,} of {self.planned_rounds:,}"
        if self.state == "interrupted":
            return f"Interrupted in round {position}. `fedge serve` resumes it."
        return f"Round {position} is {formatting.describe_task_kind(self.stage_kind)}."

    @property
    def stage_summary(self) -> str:
        """The progress of the open stage as a sentence, or an empty string if the run has ended."""
        if self.finished:
            return ""
        if self.stage_kind != "train":
            return f"{formatting.format_count(self.accepted_updates, 'response')} received."
        text = (
            f"{self.accepted_updates:,} of {formatting.format_count(self.target_updates, 'update')} received."
        )
        if self.min_updates < self.target_updates:
            verb = "is" if self.min_updates == 1 else "are"
            text += f" At least {self.min_updates:,} {verb} needed at the deadline."
        return text

    @property
    def uncounted_summary(self) -> list[str]:
        """The sentences that name the devices that no round has counted, with the reasons."""
        return formatting.format_uncounted_devices(self.never_counted)


class JobSummary(msgspec.Struct, kw_only=True):
    """A submitted job. The field names are keys of `fedge status --json`."""

    name: str
    state: str
    run: str  # The name of its latest run.
    reason: str
    next_run_at: float | None

    @classmethod
    def from_entry(cls, entry: QueueEntry) -> "JobSummary":
        """Return the displayed part of `entry`."""
        return cls(
            name=entry.name,
            state=entry.state,
            run=entry.run_name,
            reason=entry.reason,
            next_run_at=entry.next_run_at,
        )

    @property
    def summary(self) -> str:
        """What the job waits for, as a sentence."""
        if self.next_run_at:
            return f"Next run at {formatting.format_timestamp(self.next_run_at)}."
        return "It waits for the server, or for another job to end."


class HomeStatus(msgspec.Struct, kw_only=True):
    """The document that `fedge status --json` prints, and the sentences that summarize it."""

    version: int = 1
    server: ServerLiveness
    snapshot_time: float | None = msgspec.field(name="as_of")
    run: RunStatus | None  # The last of `runs`, or else the run that was closed last.
    runs: list[RunStatus]  # The open runs, oldest first.
    past_runs: list[PastRun]
    jobs: list[JobSummary]
    models: list[ModelHoldings]
    state_counts: dict[str, int] = msgspec.field(name="states")
    devices: list[DeviceSummary]
    log_entries: list[LogEntry] = msgspec.field(name="events")

    @property
    def awaited_devices(self) -> list[DeviceSummary]:
        """The devices that any open stage is waiting for."""
        return [device for device in self.devices if device.awaited]

    @property
    def shown_runs(self) -> list[RunStatus]:
        """The open runs, or if there are none, the run that was closed last."""
        return self.runs or ([self.run] if self.run else [])

    @property
    def has_overview(self) -> bool:
        """Whether the home has more to list than the one run of `fedge serve JOB`."""
        return bool(self.jobs or self.past_runs) or len(self.runs) != 1

    def list_awaited_devices(self, run: RunStatus) -> list[DeviceSummary]:
        """Return the devices that `run` is waiting for."""
        names = set(run.awaited)
        return [device for device in self.devices if device.name in names]

    @property
    def staleness_warning(self) -> str:
        """Why this status may be out of date, or an empty string if it is current."""
        if self.server == "starting":
            return "The server is starting."
        age = formatting.format_age(self.snapshot_time)
        if self.server == "down":
            return (
                f"The server is down. Last snapshot: {age}." if self.snapshot_time else "The server is down."
            )
        if self.snapshot_time and time.time() - self.snapshot_time > STALE_SNAPSHOT_SECONDS:
            return f"The server last reported {age}. It is busy, suspended, or can't write to its disk."
        return ""

    @property
    def run_summary(self) -> str:
        """The progress of `run`, as a sentence."""
        if self.run:
            return self.run.summary
        return "No run is open." if self.past_runs else "No run has started."

    @property
    def waiting_jobs(self) -> list[JobSummary]:
        """The jobs that have work to do, and no open run."""
        open_run_names = {run.name for run in self.runs}
        return [job for job in self.jobs if job.state in ACTIVE_JOB_STATES and job.run not in open_run_names]
