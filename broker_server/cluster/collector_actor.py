"""The Dask actor that runs a `ShardCollector` on a worker, with its own thread and MQTT connection."""

import asyncio
import logging
import threading
import time
import weakref
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from broker_server.brokers.quotas import ConnectionOptions
from broker_server.cluster.messages import CollectorCommand, CollectorReport, WorkerWarning
from broker_server.cluster.shard_collector import ShardCollector
from broker_server.collector import sessions
from broker_server.transport import ServerTransport
from fedge.address import Address
from fedge.mqtt_client import Connected, Disconnected, MessageReceived, MqttEvent
from fedge.protocol.envelope import Topics
from fedge.storage import DirectoryDisk

LEASE_TIMEOUT_SECONDS = 8.0  # The actor stops if no heartbeat arrives within this time.
HEARTBEAT_INTERVAL_SECONDS = 0.5  # This is also the timeout of each long poll for a report.


@dataclass(frozen=True)
class ActorConfig:
    """The settings of one `CollectorActor`."""

    broker: Address
    connection: ConnectionOptions
    topics: Topics
    shards: range
    boot: int
    run_directory: Path
    subdirectory: str  # The collector's files are here, relative to `run_directory`.


@dataclass
class CommandBatch:
    """A wrapper for a list of commands, because Dask would serialize a bare list item by item."""

    commands: list[CollectorCommand] | None  # An empty list is a heartbeat, and `None` stops the actor.


class CollectorActor:
    """Runs a shard collector for as long as the server renews its lease.

    All actors of a worker share one thread for synchronous methods, so the public methods are coroutines,
    which run on the worker's event loop.
    """

    _instances: ClassVar["weakref.WeakSet[CollectorActor]"] = weakref.WeakSet()

    def __init__(self, config: ActorConfig) -> None:
        self._config = config
        self._transport = ServerTransport(config.broker, config.topics, config.connection, config.shards)
        self._commands: deque[CollectorCommand] = deque()
        self._report_future: Future[CollectorReport] | None = None
        self._lease_deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS
        self._error: BaseException | None = None
        self._last_disconnect_reason = ""
        for other in list(self._instances):  # Stop the actors that a killed server left on this worker.
            if other._config.topics.root == config.topics.root and other._config.boot < config.boot:
                other._lease_deadline = 0
        self._instances.add(self)
        self._thread = threading.Thread(target=self._run_collector, name="fedge-collector", daemon=True)

    async def submit_commands(self, batch: CommandBatch) -> None:
        """Queue the commands in `batch` and renew an unexpired lease. The first command starts the thread."""
        if batch.commands is None:
            self._lease_deadline = 0
        elif time.monotonic() < self._lease_deadline:
            self._lease_deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS
            self._commands += batch.commands
            if self._commands and not self._thread.ident:
                self._thread.start()
        self._transport.inbox.wake_receiver()

    async def poll_report(self) -> CollectorReport | None:
        """Return the next report, or `None` if there is none within `HEARTBEAT_INTERVAL_SECONDS`.

        Raise the collector's exception if it has failed, or `TimeoutError` if the lease has expired.
        """
        if self._error:
            raise self._error
        if time.monotonic() >= self._lease_deadline:
            raise TimeoutError("its lease expired without a heartbeat from the server")
        if not self._report_future:
            future: Future[CollectorReport] = Future()
            self._report_awaitable = asyncio.wrap_future(future)
            self._report_future = future
            self._transport.inbox.wake_receiver()
        await asyncio.wait([self._report_awaitable], timeout=HEARTBEAT_INTERVAL_SECONDS)
        if not self._report_awaitable.done():
            return None
        self._report_future = None
        return self._report_awaitable.result()

    def _run_collector(self) -> None:
        """Run the message loop on this thread, and store any exception for `poll_report`."""
        config = self._config
        try:
            disk = DirectoryDisk(config.run_directory / config.subdirectory)
            collector = ShardCollector(disk, config.subdirectory, config.topics, config.boot)
            log_handler = _WarningForwarder(collector)
            sessions.log.addHandler(log_handler)
            try:
                with self._transport:
                    self._run_message_loop(collector)
            finally:
                sessions.log.removeHandler(log_handler)
        except Exception as error:
            self._error = error

    def _run_message_loop(self, collector: ShardCollector) -> None:
        """Pass commands and messages to `collector`, and deliver its output, until the lease expires."""
        transport = self._transport
        clock_offset = time.time() - time.monotonic()  # Adding it converts monotonic time to Unix time.
        while True:
            if collector.is_full:
                time.sleep(0.005)
            seconds_to_deadline = collector.next_deadline - clock_offset - time.monotonic()
            timeout = 0 if self._commands else min(seconds_to_deadline, HEARTBEAT_INTERVAL_SECONDS)
            events = () if collector.is_full else transport.receive_batch(timeout)
            monotonic_now = time.monotonic()
            if monotonic_now >= self._lease_deadline:
                return
            now = clock_offset + monotonic_now
            while self._commands:
                collector.handle_command(self._commands.popleft(), now)
            for event in events:
                self._handle_event(event, collector, now)
            transport.send_messages(collector.step(now, transport.load))
            future = self._report_future  # The event loop's thread may reset the attribute.
            if future and not future.done() and (report := collector.take_report()):
                future.set_result(report)

    def _handle_event(self, event: MqttEvent, collector: ShardCollector, now: float) -> None:
        match event:
            case MessageReceived(topic, payload):
                collector.handle_message(topic, payload, now)
            case Connected():
                collector.report.is_connected = True
                self._last_disconnect_reason = ""
            case Disconnected(reason) if reason != self._last_disconnect_reason:
                collector.report.is_connected = False
                self._last_disconnect_reason = reason
                collector.report.warnings.append(WorkerWarning(f"On a worker: {reason} Retrying."))


class _WarningForwarder(logging.Handler):
    """Adds the creating thread's warnings to the report of `collector`, for the server's log."""

    def __init__(self, collector: ShardCollector) -> None:
        super().__init__(logging.WARNING)
        self._collector = collector
        self._thread_id = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread_id:
            warning = WorkerWarning(record.getMessage(), sessions.get_rejection(record))
            self._collector.report.warnings.append(warning)
