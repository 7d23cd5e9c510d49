"""A collector's MQTT connections, with round-robin scheduling of senders and backpressure.

Backpressure has three levels: fewer tasks are dispatched while senders are queued; no request is processed
while the send buffer is full; and the socket is not read while the inbox is full.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Self

from broker_server.brokers.pacing import Pacer
from broker_server.brokers.quotas import ConnectionOptions
from broker_server.collector.interface import ServerLoad
from fedge.address import Address
from fedge.mqtt_client import Connected, Disconnected, MessageReceived, MqttClient, MqttEvent
from fedge.protocol.envelope import SHARD_COUNT, Publish, Topics, get_shard_index

MAX_INBOX_BYTES = 64 * 2**20
MESSAGE_OVERHEAD_BYTES = 1000  # The memory that a queued message uses beyond its topic and payload.
MAX_QUEUED_PER_SENDER = 64  # A device that follows the protocol has at most nine messages in flight.
MAX_UNSENT_BYTES = 4 * 2**20
# Without this timeout, a broker that stops reading until the server reads would cause a deadlock.
SEND_DRAIN_TIMEOUT_SECONDS = 1.0
MAX_BATCH_SECONDS = 0.02  # This limits the processing time between two disk syncs.
# A busy server starts batches no more often than this, because each batch has a fixed cost.
BUSY_BATCH_INTERVAL_SECONDS = 0.005
# It waits longer while every stage lacks many updates. Receiving an update takes ten times this.
BATCH_INTERVAL_PER_UPDATE_SECONDS = 50e-6
MAX_BATCH_INTERVAL_SECONDS = 0.04
READS_PER_BATCH = 3  # Waking a network thread for each message would cost more than the message.
BUSY_SENDER_COUNT = 32  # The server is busy if it has more distinct senders than this in one window.
BUSY_WINDOW_SECONDS = 0.1
MAX_TASKS_PER_STEP = 64
MIN_TASKS_PER_STEP = 4
MIN_PACED_WAIT_SECONDS = 0.005
PACED_FLUSH_TIMEOUT_SECONDS = 10.0  # At exit, the time for the messages that a quota has delayed.


class Inbox:
    """A thread-safe queue of MQTT events that serves senders round-robin.

    A sender has one queue, whichever shard topics it publishes to. Connection events take priority.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._wakeup = threading.Event()
        self._connection_events: deque[MqttEvent] = deque()
        self._queues: dict[str, deque[MessageReceived]] = {}
        self._waiting_senders: deque[tuple[str, float]] = deque()  # Each has the time when it was queued.
        self._queued_bytes = 0

    def has_capacity(self) -> bool:
        """Return whether the MQTT client should continue to read from its socket."""
        return self._queued_bytes < MAX_INBOX_BYTES

    @property
    def load(self) -> ServerLoad:
        """The queueing delay of the next sender, and the task limit that follows from the backlog."""
        senders = self._waiting_senders
        lag_seconds = time.monotonic() - senders[0][1] if senders else 0.0
        return ServerLoad(lag_seconds, max(MAX_TASKS_PER_STEP - len(senders), MIN_TASKS_PER_STEP))

    def put(self, event: MqttEvent) -> None:
        """Queue `event`, or drop it if its sender already has `MAX_QUEUED_PER_SENDER` messages queued."""
        with self._lock:
            if isinstance(event, MessageReceived):
                sender = _get_device_name(event)
                queue = self._queues.get(sender)
                if queue is None:
                    queue = self._queues[sender] = deque()
                    self._waiting_senders.append((sender, time.monotonic()))
                if len(queue) < MAX_QUEUED_PER_SENDER:
                    queue.append(event)
                    self._queued_bytes += len(event.topic) + len(event.payload) + MESSAGE_OVERHEAD_BYTES
            else:
                self._connection_events.append(event)
        self.wake_receiver()

    def wake_receiver(self) -> None:
        """Make the current or next call of `wait` return immediately."""
        if not self._wakeup.is_set():
            self._wakeup.set()

    def wait(self, timeout: float) -> None:
        """Block until an event is queued, `wake` is called, or `timeout` seconds have passed."""
        if not (self._waiting_senders or self._connection_events):
            self._wakeup.wait(timeout)
        self._wakeup.clear()

    def get(self) -> MqttEvent | None:
        """Remove and return the next event, or return `None` if the inbox is empty."""
        with self._lock:
            if self._connection_events:
                return self._connection_events.popleft()
            if not self._waiting_senders:
                return None
            sender, _ = self._waiting_senders.popleft()
            queue = self._queues[sender]
            message = queue.popleft()
            self._queued_bytes -= len(message.topic) + len(message.payload) + MESSAGE_OVERHEAD_BYTES
            if queue:
                self._waiting_senders.append((sender, time.monotonic()))
            else:
                del self._queues[sender]
            return message


def _get_device_name(message: MessageReceived | Publish) -> str:
    return message.topic.rpartition("/")[2]


class ServerTransport:
    """A context manager that receives the uplink topics of `shards` at `address`, in batches.

    The shards are divided among the connections. A device's messages use one connection in each direction,
    so they stay in order. Raise FedgeError if `topics` exceed the broker's limits.
    """

    def __init__(
        self,
        address: Address,
        topics: Topics,
        options: ConnectionOptions,
        shards: range = range(SHARD_COUNT),
    ) -> None:
        self.inbox = Inbox()
        self._topics = topics
        quota = options.get_quota(address)
        quota.check_topics(topics)
        connection_count = max(min(options.get_connection_count(address), len(shards)), 1)
        self._indices_by_shard = {shard: index % connection_count for index, shard in enumerate(shards)}
        self._connected_indices: set[int] = set()
        base_id = options.client_id or f"fedge-server-{os.urandom(4).hex()}"
        self._client_ids = [base_id, *(f"{base_id}-{number}" for number in range(2, connection_count + 1))]
        self._batch_interval_seconds = 0.0
        self._clients = [
            MqttClient(
                address,
                client_id,
                topics.get_uplink_filters(shards[index::connection_count]),
                partial(self._handle_event, index),
                options.tls,
                has_capacity=self.inbox.has_capacity,
                get_read_interval=lambda: self._batch_interval_seconds / READS_PER_BATCH,
            )
            for index, client_id in enumerate(self._client_ids)
        ]
        self._pacer = (
            Pacer(quota, connection_count, self._get_connection_index) if quota.limits_rate else None
        )
        self._is_busy = False
        self._has_backlog = False  # Whether the last batch ended before the inbox was empty.
        self._window_senders: set[str] = set()
        self._window_started_at = 0.0
        self._batch_started_at = 0.0

    def __enter__(self) -> Self:
        for client in self._clients:
            client.__enter__()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        deadline = time.monotonic() + (0 if error_type else PACED_FLUSH_TIMEOUT_SECONDS)
        while self._pacer and self._pacer.next_deadline < deadline:
            time.sleep(max(self._pacer.next_deadline - time.monotonic(), 0))
            self.send_messages([])
        with ThreadPoolExecutor(len(self._clients)) as pool:  # Each waits for a round trip to the broker.
            pool.map(MqttClient.__exit__, self._clients)

    @property
    def load(self) -> ServerLoad:
        """The load of the inbox, combined with the queueing delay and the task limit of the quota."""
        load = self.inbox.load
        if not self._pacer:
            return load
        now = time.monotonic()
        return load._replace(
            lag_seconds=load.lag_seconds + self._pacer.get_lag_seconds(now),
            task_capacity=min(load.task_capacity, self._pacer.get_task_capacity(now)),
        )

    def receive_batch(self, timeout: float, missing_update_count: int = 0) -> Iterator[MqttEvent]:
        """Wait up to `timeout` seconds for an event, and return an iterator over the next batch.

        The batch ends when the inbox is empty or after `MAX_BATCH_SECONDS`, including the caller's time.
        No stage can close until `missing_update_count` more updates have arrived.
        """
        drain_deadline = time.monotonic() + SEND_DRAIN_TIMEOUT_SECONDS
        for client in self._clients:
            while client.unsent_bytes > MAX_UNSENT_BYTES and time.monotonic() < drain_deadline:
                time.sleep(0.002)
        self._batch_interval_seconds = self._choose_batch_interval(timeout, missing_update_count)
        delay_seconds = self._batch_started_at + self._batch_interval_seconds - time.monotonic()
        if delay_seconds > 0:
            time.sleep(delay_seconds)
            timeout -= delay_seconds
        if self._pacer:  # The caller's deadline is in the past for as long as it has tasks to push.
            timeout = max(min(timeout, self._pacer.next_deadline - time.monotonic()), MIN_PACED_WAIT_SECONDS)
        self.inbox.wait(max(timeout, 0))
        self._batch_started_at = time.monotonic()
        if self._batch_started_at > self._window_started_at + BUSY_WINDOW_SECONDS:
            self._is_busy = len(self._window_senders) > BUSY_SENDER_COUNT
            self._window_senders = set()
            self._window_started_at = self._batch_started_at
        return self._iterate_batch()

    def send_messages(self, messages: Sequence[Publish]) -> None:
        """Queue `messages` for publication. Under a quota, call this after every batch."""
        batches: Sequence[Sequence[Publish]] = [messages]
        if self._pacer:
            now = time.monotonic()
            self._pacer.put_messages(messages, now)
            batches = self._pacer.take_due_messages(now)
        elif len(self._clients) > 1:
            batches = lists = [list[Publish]() for _ in self._clients]
            for message in messages:
                lists[self._get_connection_index(_get_device_name(message))].append(message)
        for client, batch in zip(self._clients, batches, strict=True):
            client.publish_batch(batch)

    def _choose_batch_interval(self, timeout: float, missing_update_count: int) -> float:
        """Return the minimum seconds from the start of the last batch to that of the next."""
        if not self._is_busy:
            return 0.0
        if self._has_backlog or timeout <= 0:  # The caller has work, such as tasks to push.
            return BUSY_BATCH_INTERVAL_SECONDS
        interval_seconds = missing_update_count * BATCH_INTERVAL_PER_UPDATE_SECONDS
        return min(max(interval_seconds, BUSY_BATCH_INTERVAL_SECONDS), MAX_BATCH_INTERVAL_SECONDS)

    def _get_connection_index(self, device_name: str) -> int:
        return self._indices_by_shard.get(get_shard_index(device_name), 0)

    def _handle_event(self, index: int, event: MqttEvent) -> None:
        """Queue the `event` of the connection `index`. `Connected` is queued only once all are connected."""
        if isinstance(event, MessageReceived):
            topic = self._topics.restore_uplink_topic(event.topic)
            if topic is not event.topic:
                event = MessageReceived(topic, event.payload)
        elif isinstance(event, Connected):
            self._connected_indices.add(index)
            if len(self._connected_indices) < len(self._clients):
                return
        else:
            self._connected_indices.discard(index)
            if index and (event.denied or 0 in self._connected_indices):
                reason = (
                    f"{event.reason} The broker must allow {len(self._clients)} connections, with the client "
                    f"IDs {self._client_ids[0]} to {self._client_ids[-1]}. Otherwise lower --connections."
                )
                event = Disconnected(reason, event.denied)
        self.inbox.put(event)

    def _iterate_batch(self) -> Iterator[MqttEvent]:
        self._has_backlog = False
        while event := self.inbox.get():
            if isinstance(event, MessageReceived):
                self._window_senders.add(_get_device_name(event))
                if self._pacer:
                    self._pacer.record_request(event.topic, event.payload, self._batch_started_at)
            yield event
            if time.monotonic() > self._batch_started_at + MAX_BATCH_SECONDS:
                self._has_backlog = True
                return
