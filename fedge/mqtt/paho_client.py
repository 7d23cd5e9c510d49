"""The extensions to paho's client. All uses of its private methods are in this module."""

import io
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode

from fedge.address import Address
from fedge.mqtt.reconnection import MAX_HANDSHAKE_TIMEOUT_SECONDS, ReconnectionPolicy

READ_BUFFER_BYTES = 2**16
# The flags in the first byte of a PUBLISH packet.
_QOS_MASK = 0b110
_RETAIN_MASK = 0b1


class PahoClient(mqtt.Client):
    """A client for one connection, whose caller sends the pings and whose timeouts come from `policy`."""

    def __init__(self, address: Address, client_id: str, policy: ReconnectionPolicy) -> None:
        self._is_websocket = address.scheme.startswith("ws")
        super().__init__(
            CallbackAPIVersion.VERSION2,
            client_id,
            transport="websockets" if self._is_websocket else "tcp",
            reconnect_on_failure=False,
        )
        self.on_ping_response: Callable[[], None] = lambda: None
        # It takes a message's topic, its payload, and whether it is retained.
        self.on_payload: Callable[[str, bytes, bool], None] = lambda *_: None
        self.on_message = lambda _, __, message: self.on_payload(
            message.topic, bytes(message.payload), message.retain
        )
        self.connect_timeout = MAX_HANDSHAKE_TIMEOUT_SECONDS
        self.username_pw_set(address.username, address.password)
        if self._is_websocket:
            self.ws_set_options(address.path or "/mqtt")
        self._address = address
        self._policy = policy
        self._input = io.BytesIO()
        self._input_size = 0
        self._output_batch: bytearray | None = None

    @property
    def has_buffered_input(self) -> bool:
        """Whether `loop_read` has bytes to process that are no longer in the socket."""
        return self._input.tell() < self._input_size

    def open_connection(self, keepalive_seconds: int) -> None:
        """Complete the TCP, TLS and WebSocket handshakes, and send CONNECT."""
        self.connect(self._address.host, self._address.port, keepalive_seconds)
        if self._is_websocket and (stream := self.socket()):
            vars(stream)["send"] = partial(_send_or_block, stream.send)

    def send_ping(self) -> None:
        """Queue a PINGREQ behind the messages that are already published."""
        self._send_pingreq()

    def publish_batch(self, messages: Iterable[tuple[str, bytes]]) -> None:
        """Publish each topic and payload of `messages` with QoS 0, in one write to the socket."""
        batch = self._output_batch = bytearray()
        try:
            for topic, payload in messages:
                self._send_publish(0, topic.encode(), payload)
        finally:
            self._output_batch = None
        if batch:
            self._packet_queue(mqtt.PUBLISH, batch, 0, 0, mqtt.MQTTMessageInfo(0))

    def _packet_queue(
        self, command: int, packet: bytes | bytearray, *args: Any, **options: Any
    ) -> MQTTErrorCode:
        if self._output_batch is None:
            return super()._packet_queue(command, packet, *args, **options)
        self._output_batch += packet
        return MQTTErrorCode.MQTT_ERR_SUCCESS

    def _sock_recv(self, bufsize: int) -> bytes:
        """Read through a buffer. paho makes four calls for a packet, and a system call releases the GIL."""
        if data := self._input.read(bufsize):
            return data
        if self._is_websocket:  # Its wrapper has a buffer.
            return super()._sock_recv(bufsize)
        data = super()._sock_recv(READ_BUFFER_BYTES)
        self._input = io.BytesIO(data)
        self._input_size = len(data)
        return self._input.read(bufsize)

    def _handle_publish(self) -> MQTTErrorCode:
        """Pass on a message with QoS 0 directly. paho's message object and its dispatch take 20 µs."""
        flags, packet = self._in_packet["command"], self._in_packet["packet"]
        topic_end = 2 + int.from_bytes(packet[:2])
        if flags & _QOS_MASK or not 2 < topic_end <= len(packet):
            return super()._handle_publish()
        topic = packet[2:topic_end].decode(errors="replace")
        self.on_payload(topic, bytes(memoryview(packet)[topic_end:]), bool(flags & _RETAIN_MASK))
        return MQTTErrorCode.MQTT_ERR_SUCCESS

    def _handle_pingresp(self) -> MQTTErrorCode:
        self.on_ping_response()
        return super()._handle_pingresp()

    def _create_socket_connection(self) -> socket.socket:
        """Open the TCP connection, and set the timeout of the handshakes that follow."""
        stream, connect_seconds = _connect_staggered(super()._create_socket_connection, self._policy)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connect_timeout = self._policy.record_transport_opened(time.monotonic(), connect_seconds)
        return stream


def _connect_staggered(
    connect: Callable[[], socket.socket], policy: ReconnectionPolicy
) -> tuple[socket.socket, float]:
    """Call `connect` repeatedly, in parallel, and return the first socket with the duration of its call.

    The kernel repeats a SYN at doubling intervals, so a single attempt would notice the end of an outage
    late, and a short timeout would exclude a slow link.
    """
    results: queue.SimpleQueue[tuple[socket.socket, float] | Exception] = queue.SimpleQueue()
    is_decided = threading.Lock()

    def run_attempt() -> None:
        started_at = time.monotonic()
        try:
            stream = connect()
        except Exception as error:
            if is_decided.acquire(blocking=False):
                results.put(error)
            return
        if is_decided.acquire(blocking=False):
            results.put((stream, time.monotonic() - started_at))
        else:
            stream.close()

    while True:
        threading.Thread(target=run_attempt, name="fedge-connect", daemon=True).start()
        try:
            result = results.get(timeout=policy.get_retry_interval(time.monotonic()))
        except queue.Empty:
            continue
        if isinstance(result, Exception):
            raise result
        return result


def _send_or_block(send: Callable[[bytes], int], data: bytes) -> int:
    """Raise BlockingIOError if `send` returns 0 for a partly sent WebSocket frame, or paho would drop it."""
    sent_bytes = send(data)
    if not sent_bytes:
        raise BlockingIOError
    return sent_bytes
