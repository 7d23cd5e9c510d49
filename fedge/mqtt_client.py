"""An MQTT 3.1.1 client that reconnects automatically.

Delivery is at most once (QoS 0). The fedge protocol repeats every request until it is answered.
"""

import logging
import random
import ssl
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

from fedge.address import Address, Tls
from fedge.errors import FedgeError
from fedge.mqtt.connection import FLUSH_TIMEOUT_SECONDS, MAX_PAYLOAD_BYTES, Connection
from fedge.mqtt.events import Connected, Disconnected, MessageReceived, MqttEvent, describe_error
from fedge.mqtt.link_state import LinkState
from fedge.mqtt.monitor import KEEPALIVE_SECONDS, ConnectionMonitor
from fedge.mqtt.paho_client import PahoClient
from fedge.mqtt.reconnection import FailureKind, ReconnectionPolicy

__all__ = [
    "MAX_PAYLOAD_BYTES",
    "Address",
    "Connected",
    "Disconnected",
    "MessageReceived",
    "MqttClient",
    "MqttEvent",
    "Tls",
]

log = logging.getLogger(__name__)


class MqttClient:
    """A context manager that owns a network thread, from which it calls `on_event`.

    It applies backpressure by not reading while `has_capacity` returns False. It updates the measurements in
    `link`. The broker publishes `will`, a topic and a payload, if a connection ends without a DISCONNECT.
    After it has read a few small messages, it lets more accumulate for `get_read_interval()` seconds.
    """

    def __init__(
        self,
        address: Address,
        client_id: str,
        topics: Sequence[str],
        on_event: Callable[[MqttEvent], None],
        tls: Tls = Tls(),  # noqa: B008 (frozen)
        keepalive: int = KEEPALIVE_SECONDS,
        has_capacity: Callable[[], bool] = lambda: True,
        link: LinkState | None = None,
        will: tuple[str, bytes] | None = None,
        get_read_interval: Callable[[], float] = lambda: 0.0,
    ) -> None:
        if not address.uses_tls and tls != Tls():
            raise FedgeError(f"Certificates were given, but {address} has no TLS. Use mqtts:// or wss://.")
        self._address = address
        self._client_id = client_id
        self._topics = list(topics)
        self._on_event = on_event
        self._ssl_context = tls.create_ssl_context(address.alpn) if address.uses_tls else None
        self._keepalive = keepalive
        self._has_capacity = has_capacity
        self._get_read_interval = get_read_interval
        self._link = link or LinkState()
        self._will = will
        self._policy = ReconnectionPolicy(self._link, random.Random(), time.monotonic())
        self._connection: Connection | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run_reconnect_loop, name="fedge-link", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        # Without a connection there is nothing to flush, and a name lookup can't be interrupted.
        if connection := self._connection:
            connection.wake_loop()
            self._thread.join(FLUSH_TIMEOUT_SECONDS + 1)

    @property
    def unsent_bytes(self) -> int:
        """The size of the messages that are queued for the socket."""
        connection = self._connection
        return connection.backlog_bytes if connection else 0

    def publish(self, topic: str, payload: bytes) -> None:
        """Send `payload` to `topic` from any thread, without blocking.

        It is dropped while disconnected or if the backlog is full. Raise ValueError if it is too large.
        """
        self.publish_batch([(topic, payload)])

    def publish_batch(self, messages: Sequence[tuple[str, bytes]]) -> None:
        """Like `publish` for each topic and payload of `messages`, but small ones share a write."""
        for topic, payload in messages:
            if len(payload) > MAX_PAYLOAD_BYTES:
                raise ValueError(f"A message holds at most {MAX_PAYLOAD_BYTES} bytes, not {len(payload)}.")
            if not topic or "+" in topic or "#" in topic:
                raise ValueError(f"A message needs a topic without wildcards, not {topic!r}.")
        if messages and (connection := self._connection):
            connection.publish(messages)

    def _run_reconnect_loop(self) -> None:
        while not self._closing.is_set():
            payload_bytes = 0
            try:
                connection = Connection(
                    self._connect_client(),
                    self._address,
                    self._topics,
                    self._has_capacity,
                    self._get_read_interval,
                    self._start_monitor,
                )
                self._connection = connection
                failure, kind = connection.run_loop(self._emit_event, self._closing)
                payload_bytes = connection.payload_bytes
            except Exception as error:
                failure = Disconnected(describe_error(error, self._address))
                kind = _classify_error(error)
            self._connection = None
            self._emit_event(failure)
            self._closing.wait(self._policy.record_failure(time.monotonic(), kind, payload_bytes))

    def _connect_client(self) -> PahoClient:
        """Connect a new paho client, so that no partly sent packet outlives its connection."""
        client = PahoClient(self._address, self._client_id, self._policy)
        if self._ssl_context:
            client.tls_set_context(self._ssl_context)
        if self._will:
            client.will_set(*self._will)
        client.open_connection(self._keepalive)
        return client

    def _start_monitor(self, round_trip_seconds: float) -> ConnectionMonitor:
        """Record a handshake whose last step took `round_trip_seconds`. Return the connection's monitor."""
        now = time.monotonic()
        self._policy.record_connected(now, round_trip_seconds)
        return ConnectionMonitor(self._link, now, self._policy.min_ping_timeout_seconds, self._keepalive)

    def _emit_event(self, event: MqttEvent) -> None:
        if not self._closing.is_set():
            try:
                self._on_event(event)
            except Exception:
                log.exception("The MQTT client's on_event callback failed")


def _classify_error(error: Exception) -> FailureKind:
    """Return "unreachable" for a network error, and "rejected" for one that a quick retry would repeat."""
    is_tls_refusal = isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError)
    return "unreachable" if isinstance(error, OSError) and not is_tls_refusal else "rejected"
