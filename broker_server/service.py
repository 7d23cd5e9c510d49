"""The server's runtime, which drives its state machine with a real broker, disk and clock."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from broker_server.brokers.factory import open_broker
from broker_server.brokers.quotas import ConnectionOptions
from broker_server.common.home_layout import RUNS_DIRECTORY
from broker_server.fleet.home_directory import HomeDirectory
from broker_server.fleet.job_queue import list_jobs
from broker_server.jobs.child_process import load_model_in_child_process
from broker_server.jobs.open_runs import RunRequest, RunSource
from broker_server.jobs.single_job import SingleJob
from broker_server.monitoring.dashboard_launcher import DashboardOptions
from broker_server.monitoring.snapshot import QUEUE_LIVENESS_FILE, hold_liveness_lock
from broker_server.monitoring.snapshot_writer import SnapshotWriter
from broker_server.monitoring.terminal import TerminalDisplay
from broker_server.run.deployment_commands import adopt_unversioned_model
from broker_server.state_machine import DISK_ERRORS, LOCAL_BACKEND, ServerBackend, ServerStateMachine
from broker_server.trackers.launcher import TrackerOptions, run_trackers
from broker_server.transport import ServerTransport
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.log_prefix import prefix_log_messages
from fedge.mqtt_client import Connected, Disconnected, MessageReceived, MqttEvent
from fedge.optional_dependencies import require_extra
from fedge.protocol.envelope import SHARD_COUNT, Topics
from fedge.protocol.limits import MAX_CLOSED_RUNS, MAX_CONCURRENT_RUNS
from fedge.storage import lock_directory

FLEET_POLL_INTERVAL_SECONDS = 0.25  # This bounds the latency of `fedge invite` and `fedge revoke`.
# The largest fraction of the server's time for enrollment, including the broker's reloading of its logins.
MAX_ENROLLMENT_TIME_FRACTION = 0.5
DISK_RETRY_INTERVAL_SECONDS = 2.0

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass
class ServeOptions:
    """The command-line options of `fedge serve`."""

    listen: str | None = None
    broker: str | None = None
    topic_prefix: str | None = None
    connection: ConnectionOptions = field(default_factory=ConnectionOptions)
    start_from: Path | None = None
    stay: bool = False
    print_output_directory: bool = True
    dashboard: DashboardOptions = field(default_factory=DashboardOptions)
    scheduler: str | None = None
    trackers: TrackerOptions = field(default_factory=TrackerOptions)


def serve(
    job: Job,
    home_path: Path,
    options: ServeOptions,
    on_start: Callable[[HomeDirectory], None] = lambda _: None,
) -> None:
    """Run or resume `job` in the home directory `home_path`, and return when it is done.

    `on_start` is called once the broker is listening. Raise FedgeError if another server uses the
    directory, or if the job cannot run.
    """
    load_initial_model = partial(load_model_in_child_process, job, options.start_from)
    serve_run(
        RunRequest(job, home_path / RUNS_DIRECTORY / job.name, load_initial_model),
        home_path,
        options,
        on_start,
    )


def serve_run(
    request: RunRequest, home_path: Path, options: ServeOptions, on_start: Callable[[HomeDirectory], None]
) -> None:
    """Like `serve`, for any kind of run."""
    job, run_directory = request.job, request.directory
    with ExitStack() as stack:
        home, snapshot_writer = _open_home(home_path, options, stack)
        _check_queue_can_resume(home_path)
        source = stack.enter_context(closing(SingleJob(request, options.stay)))
        if source.run.is_finished and source.run.progress.delivered and not options.stay:
            log.info(
                "The job %s has already finished: see %s. --stay serves its model.", job.name, run_directory
            )
            return
        if source.run.resumed and options.start_from:
            log.warning("This run has begun already, so --from has no effect.")
        service = _Service(home, options, snapshot_writer, stack)
        on_start(home)
        with TerminalDisplay(source.run) as source.display:
            service.serve_runs(source, partial(service.start_backend, run_directory))
        source.display.print_summary(source.run, run_directory if options.print_output_directory else None)


def serve_queue(
    home_path: Path, options: ServeOptions, on_start: Callable[[HomeDirectory], None] = lambda _: None
) -> None:
    """Run the jobs that are submitted to `home_path`, until the process is interrupted. See `serve`."""
    from broker_server.jobs.queue_runner import QueueRunner  # A server with one job starts without it.

    with ExitStack() as stack:
        home, snapshot_writer = _open_home(home_path, options, stack)
        stack.enter_context(hold_liveness_lock(home_path, QUEUE_LIVENESS_FILE))
        service = _Service(home, options, snapshot_writer, stack)
        stack.enter_context(prefix_log_messages())
        source = stack.enter_context(closing(QueueRunner(home, service.wake_message_loop)))
        on_start(home)
        log.info("Waiting for jobs. Add one with `fedge submit job.toml --home %s`.", home_path)
        service.serve_runs(source, lambda: nullcontext(LOCAL_BACKEND))


def _check_queue_can_resume(home_path: Path) -> None:
    """Raise FedgeError if a server with one run would make devices evict the state of a queued job's run."""
    names = [entry.name for entry in list_jobs(home_path) if entry.state == "running"]
    if len(names) > MAX_CLOSED_RUNS:
        raise FedgeError(
            f"The queue of {home_path} has {len(names)} interrupted jobs ({', '.join(names)}), and devices "
            f"keep the state of only {MAX_CLOSED_RUNS} runs that are not being served. "
            "Start `fedge serve --queue`, or end them with `fedge cancel`."
        )


def _open_home(
    home_path: Path, options: ServeOptions, stack: ExitStack
) -> tuple[HomeDirectory, SnapshotWriter]:
    """Lock `home_path` against other servers, and open it. `stack` closes it."""
    lock_error = f"Another server is using {home_path}. Stop it, or choose another --home."
    stack.enter_context(lock_directory(home_path, lock_error))
    stack.enter_context(run_trackers(home_path, options.trackers))
    snapshot_writer = stack.enter_context(SnapshotWriter(home_path, options.dashboard))
    home = HomeDirectory(home_path)
    stack.callback(home.deployments.close)
    adopt_unversioned_model(home.deployments, home_path)
    return home, snapshot_writer


class _Service:
    """Owns the broker and the connection to it, which outlive a state machine that a disk error has ended."""

    def __init__(
        self, home: HomeDirectory, options: ServeOptions, snapshot_writer: SnapshotWriter, stack: ExitStack
    ) -> None:
        """Start or connect to the broker and the cluster. `stack` closes them."""
        snapshot_writer.announce_dashboard()
        self._snapshot_writer = snapshot_writer
        self._home = home
        self._options = options
        self._last_connection_error = ""
        self._has_connected = False
        self._epoch_offset = time.time() - time.monotonic()
        topic_prefix = options.topic_prefix
        if topic_prefix is None:
            topic_prefix = home.fleet.endpoint.topic_prefix if home.fleet.endpoint else ""
        self._topics = Topics(home.fleet.id, topic_prefix)
        self._dask_client = None
        if options.scheduler:
            with require_extra("cluster", "--scheduler"):
                from broker_server.cluster.dask_client import connect_to_cluster
            self._dask_client = stack.enter_context(connect_to_cluster(options.scheduler, default=True))
        self._broker = stack.enter_context(
            open_broker(home, options.listen, options.broker, self._topics.root)
        )
        endpoint = self._broker.endpoint
        if self._dask_client and endpoint.broker == "managed":
            raise FedgeError("Workers can't log in to the managed Mosquitto. Name your own with --broker.")
        if endpoint.broker == "managed" and options.connection.get_connection_count(self._broker.address) > 1:
            raise FedgeError("The managed Mosquitto gives the server one connection. Set --connections to 1.")
        shards = range(0 if self._dask_client else SHARD_COUNT)
        self._transport = stack.enter_context(
            ServerTransport(self._broker.address, self._topics, options.connection, shards)
        )
        # Threads start on demand. A cancelled run's finalization keeps its thread until it returns.
        self._finalization_executor = stack.enter_context(
            ThreadPoolExecutor(2 * MAX_CONCURRENT_RUNS, "fedge-finalizer")
        )
        home.fleet.endpoint = replace(endpoint, topic_prefix=topic_prefix)
        log.info("Devices connect to %s (%s broker).", endpoint.address, endpoint.broker)

    def start_backend(self, run_directory: Path) -> AbstractContextManager[ServerBackend]:
        """Return the local backend, or one on the cluster whose workers share `run_directory`."""
        if not self._dask_client:
            return nullcontext(LOCAL_BACKEND)
        from broker_server.cluster.backend import ClusterConfig, start_cluster_backend

        config = ClusterConfig(
            run_directory.resolve(),
            self._broker.address,
            self._options.connection,
            self._topics,
            self._home.fleet.increment_boot_count,
            self._transport.inbox,
        )
        return start_cluster_backend(self._dask_client, config)

    def serve_runs(
        self, source: RunSource, start_backend: Callable[[], AbstractContextManager[ServerBackend]]
    ) -> None:
        """Exchange messages until `source` is done. After a disk error, resume from the stored state."""
        while True:
            try:
                with start_backend() as backend:
                    self._run_state_machine(source, backend)
                return
            except DISK_ERRORS as error:
                self._recover_from_disk_error(error, source)

    def wake_message_loop(self) -> None:
        """Make the message loop take a step. Any thread may call this."""
        self._transport.inbox.wake_receiver()

    def _run_state_machine(self, source: RunSource, backend: ServerBackend) -> None:
        server = ServerStateMachine(
            self._home.fleet,
            self._topics,
            self._get_time(),
            backend,
            self._run_in_background,
            self._options.connection.get_check_in_rate(self._broker.address),
            self._home.deployments,
            source.is_single_job,
        )
        try:
            source.add_runs(server, self._get_time())
            self._exchange_messages(server, source)
        finally:
            for coordinator in server.coordinators.values():
                with suppress(*DISK_ERRORS):
                    coordinator.record_traffic()

    def _exchange_messages(self, server: ServerStateMachine, source: RunSource) -> None:
        transport = self._transport
        fleet = self._home.fleet
        server.handle_connected()
        fleet_revision = None
        next_poll_at = 0.0
        earliest_refresh_at = 0.0

        def get_refresh_time() -> float:
            if server.sessions.has_enrollment_requests:
                return earliest_refresh_at
            return max(next_poll_at, earliest_refresh_at)

        while not source.is_done:
            deadline = min(server.next_deadline, source.next_deadline, get_refresh_time())
            events = transport.receive_batch(deadline - self._get_time(), server.missing_update_count)
            now = self._get_time()
            for event in events:
                self._handle_event(event, server, now)
            if now >= get_refresh_time():
                started_at = self._get_time()
                server.refresh_fleet(now)
                # The broker must know the new logins before the devices learn that they are enrolled.
                latest_revision = fleet.get_revision()
                if latest_revision != fleet_revision:
                    fleet_revision = latest_revision
                    self._broker.on_fleet_changed()
                next_poll_at = now + FLEET_POLL_INTERVAL_SECONDS
                earliest_refresh_at = (
                    started_at + (self._get_time() - started_at) / MAX_ENROLLMENT_TIME_FRACTION
                )
            transport.send_messages(server.step(now, transport.load))
            source.update_runs(server, now)
            self._snapshot_writer.update_snapshot(server)

    def _recover_from_disk_error(self, error: Exception, source: RunSource) -> None:
        """Reopen the runs of `source` once the disk works. As after a crash, no state in memory is kept."""
        if isinstance(error, BrokenPipeError):  # The reader of standard output has exited.
            raise error
        log.error("Writing to %s failed: %s. No update is accepted until that works.", self._home.path, error)
        while True:
            time.sleep(DISK_RETRY_INTERVAL_SECONDS)
            while self._transport.inbox.get():  # Discard the backlog, since devices repeat their requests.
                pass
            with suppress(*DISK_ERRORS):
                source.reopen_runs()
                return

    def _run_in_background(self, function: Callable[[], T]) -> Future[T]:
        """Call `function` on the finalization thread, and wake the message loop when it has returned."""
        future = self._finalization_executor.submit(copy_context().run, function)
        future.add_done_callback(lambda _: self.wake_message_loop())
        return future

    def _handle_event(self, event: MqttEvent, server: ServerStateMachine, now: float) -> None:
        match event:
            case MessageReceived(topic, payload):
                server.handle_message(topic, payload, now)
            case Connected():
                if self._last_connection_error:
                    log.info("Connected to the broker.")
                self._last_connection_error = ""
                self._has_connected = True
                server.handle_connected()
            case Disconnected(reason, denied=True) if not self._has_connected:
                raise FedgeError(reason)
            case Disconnected(reason):
                if reason != self._last_connection_error:
                    log.warning("%s Still trying.", reason)
                self._last_connection_error = reason
                self._broker.on_connection_lost()

    def _get_time(self) -> float:
        """Return the seconds since the epoch, on a clock that never steps."""
        return self._epoch_offset + time.monotonic()
