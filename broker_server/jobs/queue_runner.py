"""The run source of `fedge serve --queue`: it runs the queue's jobs, and records how each one ends.

An entry changes state only after its run's files have. Opening a run is idempotent, so a crash between the
two repeats no work.
"""

import errno
import logging
import sqlite3
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from broker_server.collector.model_deliveries import DeploymentState
from broker_server.common.home_layout import RUNS_DIRECTORY
from broker_server.coordinator.coordinator import Coordinator
from broker_server.fleet.home_directory import HomeDirectory
from broker_server.fleet.job_queue import SUBMISSIONS_DIRECTORY, JobQueue, QueueEntry
from broker_server.jobs import recurrence
from broker_server.jobs.open_runs import OpenRun, RunRequest, open_run
from broker_server.jobs.submission_files import Submission, remove_unused_submissions
from broker_server.monitoring.terminal import TerminalDisplay
from broker_server.run.initialization import InitialModel
from broker_server.run.run import Run
from broker_server.state_machine import ServerStateMachine
from fedge import plugins
from fedge.errors import FedgeError
from fedge.log_prefix import current_job_name
from fedge.protocol.fields import sanitize_text
from fedge.protocol.limits import MAX_CONCURRENT_RUNS

QUEUE_POLL_INTERVAL_SECONDS = 0.05  # This bounds the latency of `fedge submit` and `fedge cancel`.
# These errors concern the machine and not one job, so the server retries instead of failing the job.
_TRANSIENT_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.EMFILE, errno.ENFILE)
_TRANSIENT_SQLITE_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY)

log = logging.getLogger(__name__)


class _PrefixedDisplay(TerminalDisplay):
    """Prints the lines of one run among several, each after its job's name."""

    def __init__(self, run: Run) -> None:
        self._job_name = run.job.name
        super().__init__(run)

    def print_line(self, line: str) -> None:
        super().print_line(f"[{self._job_name}] {line}")


class _OpeningJob(NamedTuple):
    entry: QueueEntry
    future: Future[OpenRun]


class _RunningJob(NamedTuple):
    entry: QueueEntry
    opened: OpenRun
    coordinator: Coordinator
    display: TerminalDisplay


class QueueRunner:
    """A `RunSource` that starts the queued jobs of `home` in the order of their submission."""

    is_single_job = False
    is_done = False

    def __init__(self, home: HomeDirectory, wake_server: Callable[[], None]) -> None:
        """`wake_server` is called, on another thread, when `update_runs` has a run to add."""
        self._home = home
        self._runs_directory = home.path / RUNS_DIRECTORY
        self._wake_server = wake_server
        self._queue = JobQueue(home.path)
        self._opening_jobs: dict[str, _OpeningJob] = {}
        self._running_jobs: dict[str, _RunningJob] = {}
        self._queue_revision: int | None = None  # None forces the next poll to read the queue.
        self._next_scheduled_at = 0.0
        self.next_deadline = 0.0

    def close(self) -> None:
        """Close the queue and the runs. Their entries stay "running", so the next server resumes them."""
        self.reopen_runs()
        self._queue.close()

    def reopen_runs(self) -> None:
        while self._running_jobs:
            self._running_jobs.popitem()[1].opened.close()

    def add_runs(self, server: ServerStateMachine, now: float) -> None:
        # Devices may hold updates for these runs, which the server would refuse if it didn't have them yet.
        for entry in self._queue.list_entries(active_only=True):
            if entry.state == "running":
                if entry.name not in self._opening_jobs:
                    self._start_opening(entry)
                self._add_run(server, entry.name, now)
        self._request_poll()

    def update_runs(self, server: ServerStateMachine, now: float) -> None:
        errors = {failed_run.coordinator: failed_run.error for failed_run in server.take_failed_runs()}
        for job in list(self._running_jobs.values()):
            job.display.show_progress(job.coordinator, job.coordinator.take_finished_rounds())
            if job.coordinator in errors:
                self._remove_run(server, job)
                self._fail_run(job.entry, errors[job.coordinator], now)
            elif job.coordinator.is_done:
                self._finish_run(server, job, now)
            else:
                job.opened.run.write_due_models()
        for name in [name for name, job in self._opening_jobs.items() if job.future.done()]:
            self._add_run(server, name, now)
        if now >= self.next_deadline:
            self.next_deadline = now + QUEUE_POLL_INTERVAL_SECONDS
            revision = self._queue.get_revision()
            if revision != self._queue_revision or now >= self._next_scheduled_at:
                self._queue_revision = revision
                self._apply_queue(server, now)

    def _request_poll(self) -> None:
        self._queue_revision = None
        self.next_deadline = 0.0

    def _apply_queue(self, server: ServerStateMachine, now: float) -> None:
        """Remove the runs that were cancelled, queue the scheduled ones that are due, and start runs."""
        entries = {entry.name: entry for entry in self._queue.list_entries(active_only=True)}
        for name, job in list(self._running_jobs.items()):
            if entries.get(name) != job.entry:
                self._remove_run(server, job)
                log.info("[%s] The run is cancelled.", name)
        remove_unused_submissions(self._home.path, self._queue)
        self._next_scheduled_at = float("inf")
        for name, entry in entries.items():
            run_count = len(self._running_jobs) + len(self._opening_jobs)
            if entry.next_run_at and now < entry.next_run_at:
                self._next_scheduled_at = min(self._next_scheduled_at, entry.next_run_at)
            elif entry.next_run_at:
                self._queue.replace_entry(entry, recurrence.assign_next_run(entry))
                self._request_poll()
            elif (
                entry.state == "queued" and name not in self._opening_jobs and run_count < MAX_CONCURRENT_RUNS
            ):
                self._start_opening(entry)

    def _start_opening(self, entry: QueueEntry) -> None:
        """Open the run of `entry` on a new thread, since reading its model and data can take long."""
        deployments = None
        if entry.recurrence:  # The databases' connections belong to this thread.
            deployments = DeploymentState(
                self._home.deployments.get_catalog(), self._home.fleet.read_device_tags()
            )
        future: Future[OpenRun] = Future()

        def complete_future() -> None:
            current_job_name.set(entry.name)
            try:
                future.set_result(self._open_run(entry, deployments))
            except Exception as error:
                future.set_exception(error)
            self._wake_server()

        self._opening_jobs[entry.name] = _OpeningJob(entry, future)
        threading.Thread(target=complete_future, name="fedge-open-run", daemon=True).start()

    def _open_run(self, entry: QueueEntry, deployments: DeploymentState | None) -> OpenRun:
        submission = Submission(self._get_submission_directory(entry))
        job = submission.load_job()

        def load_initial_model() -> InitialModel:
            model = submission.load_model()
            if not deployments:
                return model
            catalog, device_tags = deployments
            deployed = catalog.find_deployed_model(entry.model_name, job.name, job.fleet, device_tags)
            return recurrence.load_starting_model(entry, job, model, deployed, self._home)

        directory = self._home.get_run_directory(entry.run_name)
        return open_run(RunRequest(job, directory, load_initial_model, entry.kind))

    def _add_run(self, server: ServerStateMachine, name: str, now: float) -> None:
        """Wait until the run of the job `name` is open, and add it to `server` unless it was cancelled."""
        entry, future = self._opening_jobs.pop(name)
        self._request_poll()
        try:
            opened = future.result()
        except Exception as error:
            self._fail_run(entry, error, now)
            return
        started_at = entry.started_at if entry.state == "running" else now
        running_entry = replace(
            entry, state="running", started_at=started_at, ended_at=None, reason="", has_failed=False
        )
        try:
            if self._queue.replace_entry(entry, running_entry):
                entry = running_entry
                display = _PrefixedDisplay(opened.run)
                self._running_jobs[name] = _RunningJob(
                    entry, opened, server.add_run(opened.run, now), display
                )
        except Exception as error:
            self._fail_run(entry, error, now)
        finally:
            if name not in self._running_jobs:
                opened.close()

    def _remove_run(self, server: ServerStateMachine, job: _RunningJob) -> None:
        if job.opened.run.id in server.coordinators:
            server.remove_run(job.opened.run.id)
        del self._running_jobs[job.entry.name]
        job.opened.close()
        plugins.unload_directory(self._get_submission_directory(job.entry))

    def _finish_run(self, server: ServerStateMachine, job: _RunningJob, now: float) -> None:
        run = job.opened.run
        job.coordinator.record_traffic()
        job.display.print_summary(run, self._home.get_run_directory(job.entry.run_name))
        self._remove_run(server, job)
        stop_reason = run.progress.stop_reason and f"It stopped early: {run.progress.stop_reason}."
        self._end_run(job.entry, f"{stop_reason} {run.deployment_message}".strip(), False, now)

    def _fail_run(self, entry: QueueEntry, error: BaseException, now: float) -> None:
        """Record that the run of `entry` has failed, or raise `error` if the job is not its cause."""
        sqlite_code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # The low byte is the primary code.
        is_transient = (
            getattr(error, "errno", None) in _TRANSIENT_ERRNOS or sqlite_code in _TRANSIENT_SQLITE_CODES
        )
        if is_transient or isinstance(error, BrokenPipeError):
            raise error
        is_expected = isinstance(error, FedgeError | OSError)
        reason = str(error) if is_expected else f"{type(error).__name__}: {error}"
        if self._end_run(entry, reason, True, now):
            log.error("[%s] The run failed: %s", entry.name, reason, exc_info=None if is_expected else error)

    def _end_run(self, entry: QueueEntry, reason: str, has_failed: bool, now: float) -> bool:
        """Store the end of the run of `entry`, and schedule the next. Return False if it was cancelled."""
        state = "failed" if has_failed else "finished"
        ended_entry = replace(
            entry, state=state, reason=sanitize_text(reason), has_failed=has_failed, ended_at=now
        )
        if entry.recurrence:
            self._remove_old_runs(entry)
            next_run_at = recurrence.compute_next_run_time(entry, now)
            ended_entry = replace(ended_entry, state="scheduled", next_run_at=next_run_at)
        self._request_poll()
        return self._queue.replace_entry(entry, ended_entry)

    def _remove_old_runs(self, entry: QueueEntry) -> None:
        run_names = recurrence.list_expired_runs(entry, self._runs_directory)
        forgotten_names = self._home.deployments.forget_runs(run_names, self._home.fleet.read_device_tags())
        recurrence.remove_runs(forgotten_names, self._runs_directory)

    def _get_submission_directory(self, entry: QueueEntry) -> Path:
        return self._home.path / SUBMISSIONS_DIRECTORY / entry.submission_id
