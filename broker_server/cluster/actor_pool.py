"""Keeps one `CollectorActor` on each healthy worker of a Dask cluster, as workers join and leave."""

import logging
import queue
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from broker_server.brokers.quotas import ConnectionOptions
from broker_server.cluster.collector_actor import (
    HEARTBEAT_INTERVAL_SECONDS,
    LEASE_TIMEOUT_SECONDS,
    ActorConfig,
    CollectorActor,
    CommandBatch,
)
from broker_server.cluster.dask_client import CONNECT_TIMEOUT_SECONDS
from broker_server.cluster.messages import CollectorCommand, CollectorReport
from broker_server.cluster.worker_probe import WorkerProbe
from broker_server.stage.journal import Journal
from broker_server.transport import Inbox
from fedge.address import Address
from fedge.mqtt_client import Connected
from fedge.protocol.envelope import SHARD_COUNT, Topics
from fedge.storage import DirectoryDisk

COLLECTORS_DIRECTORY = "collectors"  # It is in the run directory, and has a subdirectory per collector.
WORKER_POLL_INTERVAL_SECONDS = 2.0  # The scheduler is asked for new workers at most this often.

log = logging.getLogger(__name__)


class ClusterConfig(NamedTuple):
    """The server's settings and callbacks that an `ActorPool` needs."""

    run_directory: Path  # This must be an absolute path.
    broker: Address
    connection: ConnectionOptions
    topics: Topics
    increment_boot_count: Callable[[], int]
    inbox: Inbox


class ActorProxy:
    """A `CollectorProxy` for a Dask actor. One thread sends commands, and another polls for reports.

    `wake_server` is called from those threads when a report arrives or the actor fails.
    """

    def __init__(
        self, worker: str, actor_future: Any, subdirectory: str, wake_server: Callable[[], None]
    ) -> None:
        self.worker = worker
        self.subdirectory = subdirectory
        self.failure_reason: str | None = None
        self._actor_future = actor_future  # Dask keeps an actor only while its future is referenced.
        self._actor = actor_future.result(CONNECT_TIMEOUT_SECONDS)
        self._wake_server = wake_server
        self._command_queue: queue.SimpleQueue[list[CollectorCommand]] = queue.SimpleQueue()
        self._report: CollectorReport | None = None
        self._report_consumed = threading.Semaphore(0)
        self._is_closed = False
        self.sender_thread = self._start_loop_thread(self._send_batch)
        self._start_loop_thread(self._receive_report)

    def send_commands(self, commands: list[CollectorCommand]) -> None:
        """Queue `commands` for the actor, without blocking."""
        self._command_queue.put(commands)

    def take_report(self) -> CollectorReport | None:
        """Return the actor's next report, or `None` if none has arrived."""
        report = self._report
        if report:
            self._report = None
            self._report_consumed.release()
        return report

    def close(self) -> None:
        """Stop the actor and both threads, without waiting for them."""
        self._is_closed = True
        self._command_queue.put([])
        self._report_consumed.release()

    def _start_loop_thread(self, run_iteration: Callable[[], bool]) -> threading.Thread:
        """Start a thread that calls `run_iteration` until it returns false, and records any exception."""

        def run_loop() -> None:
            try:
                while run_iteration():
                    pass
            except Exception as error:
                self.failure_reason = str(error) or "it does not respond"
                self._wake_server()

        thread = threading.Thread(target=run_loop, daemon=True)
        thread.start()
        return thread

    def _send_batch(self) -> bool:
        """Send the queued commands, or a heartbeat if there are none. Return whether to continue."""
        commands: list[CollectorCommand] = []
        with suppress(queue.Empty):
            commands += self._command_queue.get(timeout=HEARTBEAT_INTERVAL_SECONDS)
            while True:
                commands += self._command_queue.get_nowait()
        is_closed = self._is_closed
        batch = CommandBatch(None if is_closed else commands)
        self._actor.submit_commands(batch).result(LEASE_TIMEOUT_SECONDS)
        return not is_closed

    def _receive_report(self) -> bool:
        """Poll for a report, and block until the server has taken it. Return whether to continue."""
        report = self._actor.poll_report().result(LEASE_TIMEOUT_SECONDS)
        if report:
            self._report = report
            self._wake_server()
            self._report_consumed.acquire()
        return not self._is_closed


class ActorPool:
    """The `CollectorPool` of a Dask cluster.

    When any worker joins or leaves, all actors are replaced, and devices check in as after a server restart.
    """

    def __init__(self, client: Any, config: ClusterConfig) -> None:
        """Start an actor on each worker of `client`. Raise `FedgeError` if any worker is unhealthy."""
        self._client = client
        self._config = config
        self._proxies: list[ActorProxy] = []
        self._have_workers_changed = False
        self._next_poll_at = 0.0
        self._collectors_directory = DirectoryDisk(config.run_directory / COLLECTORS_DIRECTORY).path
        self._probe = WorkerProbe(client, self._collectors_directory, config.broker)
        self._probe.require_healthy_workers()
        self._replace_actors()

    @property
    def workers(self) -> list[str]:
        """The addresses of the workers whose actors have not failed."""
        return [proxy.worker for proxy in self._proxies if not proxy.failure_reason]

    def get_proxies(self) -> Sequence[ActorProxy]:
        """Return the proxies, after replacing all actors if one has failed or the workers have changed."""
        failed_proxies = [proxy for proxy in self._proxies if proxy.failure_reason]
        for proxy in failed_proxies:
            log.warning(
                "Lost the collector on %s: %s. No accepted update is lost.",
                proxy.worker,
                proxy.failure_reason,
            )
            self._probe.invalidate_result(proxy.worker)
        is_retry_due = not self._proxies and time.monotonic() >= self._next_poll_at
        if failed_proxies or self._have_workers_changed or is_retry_due:
            self._replace_actors()
        return self._proxies

    def handle_stage_opened(self, journal: Journal) -> None:
        """Poll for new workers if that is due, and remove the directories that `journal` does not need."""
        self._journal = journal
        if time.monotonic() >= self._next_poll_at:
            self._have_workers_changed = self._poll_workers() != self.workers
        self.remove_unused_directories()

    def handle_all_connected(self) -> None:
        """Queue a `Connected` event, which makes the server ask devices to check in."""
        self._config.inbox.put(Connected())

    def remove_unused_directories(self) -> None:
        """Remove the directories of former collectors, except those with an update of the current stage."""
        used = {proxy.subdirectory for proxy in self._proxies}
        used |= {location.file.rpartition("/")[0] for location in self._journal.locations.values()}
        for directory in self._collectors_directory.glob("*"):
            if f"{COLLECTORS_DIRECTORY}/{directory.name}" not in used:
                shutil.rmtree(directory, ignore_errors=True)  # Its collector may still be writing.

    def close(self) -> None:
        """Stop all actors, waiting up to a second for each that has not failed."""
        proxies = self._proxies
        self._proxies = []
        for proxy in proxies:
            proxy.close()
        for proxy in proxies:
            if not proxy.failure_reason:
                proxy.sender_thread.join(1)

    def _poll_workers(self) -> list[str]:
        """Return the healthy workers, at most one per shard."""
        self._next_poll_at = time.monotonic() + WORKER_POLL_INTERVAL_SECONDS
        return self._probe.poll_healthy_workers()[:SHARD_COUNT]

    def _replace_actors(self) -> None:
        """Stop all actors, and start one on each healthy worker. If any fails to start, keep none."""
        had_actors = bool(self._proxies)
        workers = self._poll_workers()
        self.close()
        self._have_workers_changed = False
        if not workers:
            if had_actors:
                log.warning("The cluster has no worker left. Waiting for one.")
            return
        boot = self._config.increment_boot_count()
        for index, worker in enumerate(workers):
            try:
                self._proxies.append(self._start_actor(worker, index, len(workers), boot))
            except Exception as error:
                self.close()
                reason = str(error) or "it does not respond."
                log.warning("The worker at %s can't run a collector: %s", worker, reason)
                self._probe.invalidate_result(worker)
                return
        log.info("Collecting on %d of the cluster's workers.", len(workers))

    def _start_actor(self, worker: str, index: int, actor_count: int, boot: int) -> ActorProxy:
        config = self._config
        subdirectory = f"{COLLECTORS_DIRECTORY}/{boot}-{index}"
        DirectoryDisk(config.run_directory / subdirectory)  # This creates the directory and syncs its entry.
        shards = range(index, SHARD_COUNT, actor_count)
        # A replaced actor may still be connected, so its client IDs must not be reused.
        connection = config.connection.add_client_id_suffix(f"{boot}-{index}")
        actor_config = ActorConfig(
            config.broker, connection, config.topics, shards, boot, config.run_directory, subdirectory
        )
        future = self._client.submit(CollectorActor, actor_config, actor=True, workers=[worker], pure=False)
        return ActorProxy(worker, future, subdirectory, config.inbox.wake_receiver)
