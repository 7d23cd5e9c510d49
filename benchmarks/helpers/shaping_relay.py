"""A loopback TCP relay that behaves like one network link. It counts bytes without parsing them."""

import asyncio
import math
import socket
import struct
import threading
import time
from contextlib import suppress

SEGMENT_SECONDS = 0.02  # A link with a rate limit forwards the bytes of this interval at a time.
MAX_SEGMENT_BYTES = 1 << 18
MAX_SEGMENTS_IN_FLIGHT = 1024


class _Direction:
    """One direction of the link, whose rate all connections share."""

    def __init__(self, bits_per_second):
        self.bytes_per_second = bits_per_second / 8
        self.segment_bytes = int(min(max(self.bytes_per_second * SEGMENT_SECONDS, 64), MAX_SEGMENT_BYTES))
        self.byte_count = 0
        self._free_at = 0.0

    async def transmit(self, byte_count):
        """Wait until `byte_count` bytes have passed the bottleneck."""
        now = time.monotonic()
        # A late wake-up of up to one segment's time does not lower the rate.
        self._free_at = max(self._free_at, now - SEGMENT_SECONDS) + byte_count / self.bytes_per_second
        await asyncio.sleep(self._free_at - now)
        self.byte_count += byte_count


class ShapingRelay:
    """A context manager that relays connections from `port` (or `url`) to the loopback port `broker_port`.

    All connections share `bits_per_second` in each direction, so give each device its own relay.
    `latency_seconds` is one way, and opening a connection takes a round trip. About `buffer_bytes` wait for
    the bottleneck, beyond which the sender blocks. All connections are reset every `reset_interval_seconds`.
    """

    def __init__(
        self,
        broker_port,
        bits_per_second=math.inf,
        latency_seconds=0.0,
        buffer_bytes=64 * 1024,
        reset_interval_seconds=math.inf,
    ):
        self.connection_count = 0
        self._broker_address = "127.0.0.1", broker_port
        self._latency_seconds = latency_seconds
        self._buffer_bytes = buffer_bytes if bits_per_second < math.inf else None
        self._reset_interval_seconds = reset_interval_seconds
        self._uplink = _Direction(bits_per_second)
        self._downlink = _Direction(bits_per_second)
        self._stalled_until = 0.0
        self._dropping_until = 0.0
        self._connection_tasks = set()
        self._half_open_tasks = set()
        self._listener = self._create_listener(0)
        self.port = self._listener.getsockname()[1]
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    @property
    def bytes_up(self):
        """The bytes toward the broker that have passed the bottleneck, including any that a reset lost."""
        return self._uplink.byte_count

    @property
    def bytes_down(self):
        """The same count toward the devices."""
        return self._downlink.byte_count

    def __enter__(self):
        self._thread.start()
        self._run_in_loop(self._start_tasks())
        return self

    def __exit__(self, *_):
        self._run_in_loop(self._cancel_tasks())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def reset_connections(self):
        """Send a TCP reset to both ends of every connection. The bytes in flight are lost."""
        self._run_in_loop(self._reset_connections())

    def refuse_connections(self, seconds):
        """Start an outage that resets every connection, and refuses new ones for `seconds`."""
        self._run_in_loop(self._refuse_connections(seconds))

    def stall_traffic(self, seconds):
        """Start a black hole of `seconds` that connections survive, as TCP's retransmissions make them."""
        self._stalled_until = time.monotonic() + seconds

    def drop_connections(self, seconds=0.0):
        """Make the current connections, and those of the next `seconds`, half-open for good.

        Their bytes are discarded and neither end is notified, as when a NAT loses its mappings.
        """
        self._dropping_until = time.monotonic() + seconds
        self._loop.call_soon_threadsafe(lambda: self._half_open_tasks.update(self._connection_tasks))

    def _run_in_loop(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _create_listener(self, port):
        return self._configure_socket(socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN))

    def _configure_socket(self, stream):
        stream.setblocking(False)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._buffer_bytes:  # Linux doubles the value.
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, self._buffer_bytes // 2)
        return stream

    async def _start_tasks(self):
        self._accept_task = asyncio.create_task(self._accept_connections(0))
        self._reset_task = asyncio.create_task(self._reset_periodically())

    async def _cancel_tasks(self):
        await _cancel_and_wait(asyncio.all_tasks() - {asyncio.current_task()})

    async def _reset_connections(self):
        await _cancel_and_wait(self._connection_tasks)

    async def _reset_periodically(self):
        while True:
            await asyncio.sleep(self._reset_interval_seconds)
            await self._reset_connections()

    async def _refuse_connections(self, seconds):
        await _cancel_and_wait({self._accept_task, *self._connection_tasks})
        self._accept_task = asyncio.create_task(self._accept_connections(seconds))

    async def _accept_connections(self, delay_seconds):
        if self._listener.fileno() < 0:
            await asyncio.sleep(delay_seconds)
            self._listener = self._create_listener(self.port)
        with self._listener:
            while True:
                device, _ = await self._loop.sock_accept(self._listener)
                self.connection_count += 1
                task = asyncio.create_task(self._relay_connection(self._configure_socket(device)))
                self._connection_tasks.add(task)
                task.add_done_callback(self._connection_tasks.discard)
                if time.monotonic() < self._dropping_until:
                    self._half_open_tasks.add(task)

    async def _relay_connection(self, device):
        task = asyncio.current_task()
        with device, self._configure_socket(socket.socket()) as broker:
            try:
                await asyncio.sleep(2 * self._latency_seconds)
                await self._loop.sock_connect(broker, self._broker_address)
                async with asyncio.TaskGroup() as group:
                    for source, sink, direction in (
                        (device, broker, self._uplink),
                        (broker, device, self._downlink),
                    ):
                        segments = asyncio.Queue(MAX_SEGMENTS_IN_FLIGHT)
                        group.create_task(self._read_segments(source, direction, segments, task))
                        group.create_task(self._write_segments(sink, segments, task))
            except* (OSError, asyncio.CancelledError):
                for stream in (device, broker):  # Closing a socket without lingering sends a reset.
                    stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    async def _read_segments(self, source, direction, segments, connection_task):
        """Queue the segments of `source` with their arrival times. An empty one ends the stream."""
        while True:
            data = b""
            with suppress(OSError):
                data = await self._loop.sock_recv(source, direction.segment_bytes)
            await self._wait_until_unstalled()
            if connection_task not in self._half_open_tasks:
                await direction.transmit(len(data))
            await segments.put((time.monotonic() + self._latency_seconds, data))
            if not data:
                return

    async def _write_segments(self, sink, segments, connection_task):
        while True:
            arrives_at, data = await segments.get()
            await asyncio.sleep(arrives_at - time.monotonic())
            await self._wait_until_unstalled()
            if connection_task in self._half_open_tasks:
                continue
            if not data:
                sink.shutdown(socket.SHUT_WR)
                return
            await self._loop.sock_sendall(sink, data)

    async def _wait_until_unstalled(self):
        while (seconds := self._stalled_until - time.monotonic()) > 0:
            await asyncio.sleep(seconds)


async def _cancel_and_wait(tasks):
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
