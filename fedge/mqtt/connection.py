"""The I/O loop of one MQTT connection."""

import fcntl
import logging
import select
import socket
import sys
import termios
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from paho.mqtt import client as mqtt
from paho.mqtt.reasoncodes import ReasonCode

from fedge.address import Address
from fedge.mqtt.events import Connected, Disconnected, MessageReceived, MqttEvent, describe_disconnect
from fedge.mqtt.monitor import ConnectionMonitor
from fedge.mqtt.paho_client import PahoClient
from fedge.mqtt.reconnection import FailureKind

MAX_PAYLOAD_BYTES = 64 * 1024
MAX_BACKLOG_BYTES = 64 * 1024 * 1024  # Messages are dropped while more than this waits for the socket.
MAX_MESSAGES_PER_READ = 32
WRITE_BATCH_BYTES = 32 * 1024  # A write takes no further message once it has this size.
MAX_FILTERS_PER_PACKET = 8  # AWS IoT Core closes the connection on a SUBSCRIBE with more.
FLUSH_TIMEOUT_SECONDS = 2.0
BACKPRESSURE_POLL_INTERVAL_SECONDS = 0.01
MAX_POLL_SECONDS = 1.0  # Another thread's message or a change of the link's state may advance a deadline.

log = logging.getLogger(__name__)


class Connection:
    """One connection's I/O loop. It uses poll, because paho's loop fails above file descriptor 1023."""

    def __init__(
        self,
        client: PahoClient,
        address: Address,
        topics: list[str],
        has_capacity: Callable[[], bool],
        get_read_interval: Callable[[], float],
        start_monitor: Callable[[float], ConnectionMonitor],
    ) -> None:
        """`start_monitor` is called with the round-trip time once the subscriptions are granted."""
        self._start_monitor = start_monitor
        self._has_capacity = has_capacity
        self._get_read_interval = get_read_interval
        self._next_read_at = 0.0
        self._client = client
        self._address = address
        self._topics = topics
        self._granted_count = 0  # The number of `topics` whose subscription is granted.
        self._lock = threading.Lock()  # It guards every use of the paho client.
        self._events: list[MqttEvent] = []  # They are emitted outside the lock.
        self._backlog: deque[tuple[str, bytes]] = deque()
        self.backlog_bytes = 0
        self.payload_bytes = 0  # The total of both directions.
        self._monitor: ConnectionMonitor | None = None  # It is None during the handshake.
        self._step_started_at = time.monotonic()  # That of the handshake's current step.
        self._unacknowledged_bytes = 0
        self._has_timed_out = False
        self._has_dropped_message = False
        self._failure: Disconnected | None = None
        self._wakeup_sender, self._wakeup_receiver = socket.socketpair()
        self._wakeup_sender.setblocking(False)
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_payload = self._on_payload
        client.on_unsubscribe = self._on_unsubscribe

    def wake_loop(self) -> None:
        """Interrupt the poll call of `run_loop`, from any thread."""
        with suppress(OSError):  # A wake-up is already pending, or the socket is closed.
            self._wakeup_sender.send(b"\0")

    def publish(self, messages: Sequence[tuple[str, bytes]]) -> None:
        """Queue `messages`. The calling thread writes them if the socket can, which saves a thread switch."""
        with self._lock:
            for message in messages:
                if self._monitor and self.backlog_bytes <= MAX_BACKLOG_BYTES:
                    self._backlog.append(message)
                    self.backlog_bytes += len(message[0]) + len(message[1])
            self._send_backlog()
            if self._client.want_write() or self._client.socket() is None:
                self.wake_loop()

    def run_loop(
        self, emit: Callable[[MqttEvent], None], closing: threading.Event
    ) -> tuple[Disconnected, FailureKind]:
        """Transfer packets until the connection fails or `closing` is set, and return the reason.

        Raise TimeoutError if a step of the handshake times out.
        """
        stream: Any = self._client.socket()
        try:
            if stream is not None:
                while self._is_open and not closing.is_set():
                    self._poll_socket(stream, min(self._get_deadline() - time.monotonic(), MAX_POLL_SECONDS))
                    self._check_deadlines(stream)
                    events = self._events
                    self._events = []
                    for event in events:
                        emit(event)
                self._flush_and_disconnect(stream)
        finally:
            with self._lock:
                for open_socket in (stream, self._wakeup_sender, self._wakeup_receiver):
                    if open_socket is not None:
                        open_socket.close()
        failure = self._failure or Disconnected(describe_disconnect(self._address, bool(self._monitor)))
        if self._monitor:
            return failure, "timeout" if self._has_timed_out else "closed"
        return failure, "rejected" if self._failure or self._address.uses_tls else "unreachable"

    @property
    def _is_open(self) -> bool:
        return self._failure is None and self._client.socket() is not None

    def _get_deadline(self) -> float:
        with self._lock:
            if monitor := self._monitor:
                return min(monitor.ping_deadline, monitor.failure_deadline)
        return self._step_started_at + self._client.connect_timeout

    def _check_deadlines(self, stream: Any) -> None:
        """Send a ping, or end the connection, if the time for that has come."""
        now = time.monotonic()
        monitor = self._monitor
        if not monitor:
            if self._is_open and now >= self._get_deadline():
                raise TimeoutError
            return
        with self._lock:
            if not self._is_open:
                return
            if now >= monitor.ping_deadline:
                self._send_ping(monitor, now)
            elif monitor.is_awaiting_ping_response:
                self._record_acknowledgements(stream, monitor, now)
                if now >= monitor.failure_deadline:
                    self._has_timed_out = True
                    self._failure = Disconnected(
                        f"The connection to {self._address} was lost: it has timed out. Check the network."
                    )

    def _record_acknowledgements(self, stream: Any, monitor: ConnectionMonitor, now: float) -> None:
        """Count it as activity if the kernel's send queue has shrunk, on Linux."""
        with suppress(OSError):
            queued_bytes = int.from_bytes(fcntl.ioctl(stream, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
            if 0 < queued_bytes < self._unacknowledged_bytes:
                monitor.record_activity(now)
            self._unacknowledged_bytes = queued_bytes

    def _send_ping(self, monitor: ConnectionMonitor, now: float) -> None:
        self._client.send_ping()
        monitor.record_ping(now)

    def _poll_socket(self, stream: Any, timeout: float) -> None:
        """Wait up to `timeout` seconds for the socket, then read and write."""
        client = self._client
        has_capacity = self._has_capacity()
        pause_seconds = self._next_read_at - time.monotonic()
        can_read = has_capacity and pause_seconds <= 0
        poller = select.poll()
        poller.register(self._wakeup_receiver, select.POLLIN)
        with self._lock:
            if not self._is_open:
                return
            descriptor = stream.fileno()
            event_mask = select.POLLIN if can_read else 0
            if client.want_write():
                event_mask |= select.POLLOUT
            poller.register(descriptor, event_mask)
            # poll does not report bytes that the client has read, or that TLS has already decrypted.
            has_buffered_input = can_read and (
                client.has_buffered_input or (self._address.uses_tls and stream.pending())
            )
        if has_buffered_input:
            timeout = 0
        elif not can_read:
            timeout = pause_seconds if has_capacity else BACKPRESSURE_POLL_INTERVAL_SECONDS
        ready = dict(poller.poll(1000 * max(timeout, 0)))
        if self._wakeup_receiver.fileno() in ready:
            self._wakeup_receiver.recv(4096)
        with self._lock:
            is_readable = has_buffered_input or ready.get(descriptor, 0) & ~select.POLLOUT
            if is_readable:
                self._read_messages()
            if self._monitor and (is_readable or not has_capacity):  # Backpressure delays ping responses.
                self._monitor.record_activity(time.monotonic())
            if client.want_write():
                client.loop_write()
            self._send_backlog()

    def _read_messages(self) -> None:
        """Read the waiting messages in one batch, which saves a poll and a thread switch for each."""
        max_payload_bytes = self.payload_bytes + MAX_PAYLOAD_BYTES
        for count in range(1, MAX_MESSAGES_PER_READ + 1):
            self._client.loop_read()
            if len(self._events) < count:
                # During a bulk transfer, a pause would fill the socket's buffer.
                if count > 1 and self.payload_bytes < max_payload_bytes:
                    self._next_read_at = time.monotonic() + self._get_read_interval()
                return

    def _send_backlog(self) -> None:
        monitor = self._monitor
        while monitor and self._backlog and not self._client.want_write():
            now = time.monotonic()
            batch = []
            batch_bytes = 0
            needs_ping = False
            while self._backlog and batch_bytes < WRITE_BATCH_BYTES and not needs_ping:
                topic, payload = self._backlog.popleft()
                batch.append((topic, payload))
                batch_bytes += len(topic) + len(payload)
                self.payload_bytes += len(payload)
                needs_ping = monitor.record_sent(len(topic) + len(payload), now)
            self.backlog_bytes -= batch_bytes
            self._client.publish_batch(batch)
            if needs_ping:
                self._send_ping(monitor, now)

    def _flush_and_disconnect(self, stream: Any) -> None:
        """Disconnect once an UNSUBACK shows that the broker has read all that was sent.

        Closing a socket that has unread input would discard its unsent output.
        """
        deadline = time.monotonic() + FLUSH_TIMEOUT_SECONDS
        has_unsubscribed = False
        while self._monitor and self._is_open and (remaining := deadline - time.monotonic()) > 0:
            with self._lock:
                if not self._backlog and not has_unsubscribed:
                    self._client.unsubscribe(self._topics[:MAX_FILTERS_PER_PACKET] or ["fedge"])
                    has_unsubscribed = True
            self._poll_socket(stream, remaining)

    def _on_connect(self, client: mqtt.Client, _: Any, __: Any, code: ReasonCode, ___: Any) -> None:
        if code.is_failure:
            denied = code != "Server unavailable"
            advice = " Check the user and password, or whether the device was revoked." if denied else ""
            self._failure = Disconnected(f"{self._address} refused the login ({code}).{advice}", denied)
        else:
            self._subscribe_next_batch()

    def _get_subscription_batch(self) -> list[str]:
        return self._topics[self._granted_count : self._granted_count + MAX_FILTERS_PER_PACKET]

    def _subscribe_next_batch(self) -> None:
        """Send the next SUBSCRIBE packet, or report the connection if all subscriptions are granted."""
        now = time.monotonic()
        if batch := self._get_subscription_batch():
            self._step_started_at = now
            self._client.subscribe([(topic, 0) for topic in batch])
        else:
            monitor = self._monitor = self._start_monitor(now - self._step_started_at)
            self._client.on_ping_response = lambda: monitor.record_ping_response(time.monotonic())
            self._events.append(Connected())

    def _on_subscribe(self, _: mqtt.Client, __: Any, ___: int, codes: list[ReasonCode], ____: Any) -> None:
        batch = self._get_subscription_batch()
        refused_topics = [topic for topic, code in zip(batch, codes, strict=True) if code.is_failure]
        if refused_topics:
            self._failure = Disconnected(
                f"{self._address} refused a subscription to {', '.join(refused_topics)}. "
                "Check the broker's ACL and --topic-prefix.",
                denied=True,
            )
        else:
            self._granted_count += len(batch)
            self._subscribe_next_batch()

    def _on_unsubscribe(self, client: mqtt.Client, *_: Any) -> None:
        client.disconnect()

    def _on_payload(self, topic: str, payload: bytes, is_retained: bool) -> None:
        self.payload_bytes += len(payload)
        if len(payload) <= MAX_PAYLOAD_BYTES:
            self._events.append(MessageReceived(topic, payload, is_retained))
        elif not self._has_dropped_message:
            self._has_dropped_message = True
            log.warning("Dropping messages over %d bytes, as on %.100r.", MAX_PAYLOAD_BYTES, topic)
