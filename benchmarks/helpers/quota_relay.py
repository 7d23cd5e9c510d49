"""A loopback MQTT relay that enforces and counts AWS IoT Core's published per-connection quotas.

Where the documentation leaves a choice, it takes the strictest: both directions share each rate, and the
message rate holds in every sliding window of one second.
"""

import asyncio
import socket
import threading
import time
from collections import deque
from contextlib import suppress

MESSAGES_PER_SECOND = 100  # Further messages are discarded.
BYTES_PER_SECOND = 512 * 1024  # Further bytes are delayed.
MAX_FILTERS_PER_PACKET = 8
MAX_SUBSCRIPTIONS = 50
MAX_TOPIC_LEVELS = 8
MAX_PACKET_BYTES = 128 * 1024
CONNECT, PUBLISH, SUBSCRIBE, UNSUBSCRIBE = 1, 3, 8, 10


class QuotaRelay:
    """A context manager that relays connections from `url` to the broker on the loopback port `broker_port`.

    A packet that exceeds a limit of size, or a client ID that `is_allowed` rejects, closes its connection.
    """

    def __init__(
        self,
        broker_port,
        messages_per_second=MESSAGES_PER_SECOND,
        bytes_per_second=BYTES_PER_SECOND,
        is_allowed=lambda client_id: True,
    ):
        self.messages_per_second = messages_per_second
        self.bytes_per_second = bytes_per_second
        self.is_allowed = is_allowed
        self.dropped_count = 0
        self.violations = []
        self.client_ids = set()
        self._broker_port = broker_port
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self.url = f"mqtt://127.0.0.1:{self._listener.getsockname()[1]}"
        self._loop = asyncio.new_event_loop()
        self._stop_requested = asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop_requested.set)
        self._thread.join()

    def _run_loop(self):
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve_connections())

    async def _serve_connections(self):
        server = await asyncio.start_server(
            self._relay_connection, sock=self._listener, backlog=socket.SOMAXCONN
        )
        await self._stop_requested.wait()
        server.close()

    async def _relay_connection(self, client_reader, client_writer):
        connection = _Connection(self)
        writers = [client_writer]
        with suppress(OSError, EOFError, asyncio.CancelledError):
            broker_reader, broker_writer = await asyncio.open_connection("127.0.0.1", self._broker_port)
            writers.append(broker_writer)
            for writer in writers:
                writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.gather(
                connection.forward_packets(client_reader, broker_writer),
                connection.forward_packets(broker_reader, client_writer),
            )
        for writer in writers:
            writer.close()


class _Connection:
    def __init__(self, relay):
        self._relay = relay
        self._publish_times = deque()
        self._bytes_paid_at = 0.0
        self._subscription_count = 0

    async def forward_packets(self, reader, writer):
        while True:
            header, body = await _read_packet(reader)
            packet_type = header[0] >> 4
            if violation := self._find_violation(packet_type, body):
                self._relay.violations.append(violation)
                raise EOFError
            if packet_type == PUBLISH and not await self._admit_message(len(header) + len(body)):
                self._relay.dropped_count += 1
                continue
            writer.write(header + body)
            await writer.drain()

    async def _admit_message(self, size):
        """Wait until the earlier bytes are paid for, and return whether the message rate allows a message."""
        now = time.monotonic()
        starts_at = max(self._bytes_paid_at, now - 0.05)  # A late wake-up does not lower the rate.
        self._bytes_paid_at = starts_at + size / self._relay.bytes_per_second
        if starts_at > now:
            await asyncio.sleep(starts_at - now)
            now = time.monotonic()
        while self._publish_times and self._publish_times[0] <= now - 1:
            self._publish_times.popleft()
        if len(self._publish_times) >= self._relay.messages_per_second:
            return False
        self._publish_times.append(now)
        return True

    def _find_violation(self, packet_type, body):
        topics = []
        if packet_type == CONNECT:
            client_id = _read_string(body, 10)
            self._relay.client_ids.add(client_id)
            if not self._relay.is_allowed(client_id):
                return f"the client ID {client_id}"
        elif packet_type == PUBLISH:
            topics = [_read_string(body, 0)]
        elif packet_type in (SUBSCRIBE, UNSUBSCRIBE):
            offset = 2
            while offset < len(body):
                topics.append(_read_string(body, offset))
                offset += 2 + len(topics[-1].encode()) + (packet_type == SUBSCRIBE)
            self._subscription_count += len(topics) if packet_type == SUBSCRIBE else 0
        for name, value, limit in (
            ("filters in a packet", len(topics), MAX_FILTERS_PER_PACKET),
            ("subscriptions", self._subscription_count, MAX_SUBSCRIPTIONS),
            ("topic levels", max((topic.count("/") + 1 for topic in topics), default=0), MAX_TOPIC_LEVELS),
            ("bytes in a packet", len(body), MAX_PACKET_BYTES),
        ):
            if value > limit:
                return f"{value} {name}"
        return ""


async def _read_packet(reader):
    """Return the fixed header and the body of the next MQTT packet."""
    header = await reader.readexactly(2)
    while header[-1] & 0x80:
        header += await reader.readexactly(1)
    size = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(header[1:]))
    return header, await reader.readexactly(size)


def _read_string(body, offset):
    size = int.from_bytes(body[offset : offset + 2])
    return body[offset + 2 : offset + 2 + size].decode()
