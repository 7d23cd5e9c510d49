"""The sizes of chunks and windows, which follow the link's rate and the capacity of its connections."""

import math
from typing import NamedTuple

from fedge.mqtt.link_state import LinkState, RateEstimator
from fedge.protocol.chunking import clamp_chunk_bytes
from fedge.protocol.limits import MAX_ROUND_TRIP_SECONDS, WINDOW_CHUNKS
from fedge.protocol.messages import LinkReport

# A chunk occupies the link this long, which is what a lost connection wastes. A long round trip raises it.
MIN_CHUNK_SECONDS = 1.0
MAX_CHUNK_SECONDS = 2.0
MIN_WINDOW_CHUNKS = 2  # The interval between two chunks measures the rate.


class Window(NamedTuple):
    """The limits for the chunks that are in flight at once."""

    chunk_bytes: int
    chunk_count: int


class TransferSizer:
    """Sizes the transfers of one device. A blob of at most one chunk is sent inline."""

    def __init__(self, link: LinkState) -> None:
        self._link = link
        self._has_connected = False
        self._carried_bytes = 0  # The bytes of blobs that the current connection has delivered.
        self._capacity_bytes = math.inf  # The same for recent connections that ended during a transfer.
        self._last_chunk_at: float | None = None  # None at the start of a window.
        self._unconfirmed_upload_bytes = 0

    @property
    def upload_window(self) -> Window:
        """The limits for the next upload."""
        return self._get_window(self._link.uplink)

    @property
    def download_window(self) -> Window:
        """The limits for the next download."""
        return self._get_window(self._link.downlink)

    def build_report(self) -> LinkReport | None:
        """Return the limits that the server must observe, or None if the link is fast."""
        chunk_bytes = self.download_window.chunk_bytes
        round_trip_seconds = min(round(self._link.round_trip_seconds or 0), MAX_ROUND_TRIP_SECONDS)
        is_fast = chunk_bytes == clamp_chunk_bytes(math.inf) and not round_trip_seconds
        return None if is_fast else LinkReport(chunk_bytes, round_trip_seconds)

    def record_connected(self, is_transferring: bool) -> None:
        """Record a new connection. `is_transferring` tells whether the last one ended during a transfer."""
        if self._has_connected and is_transferring:
            previous_bytes = self._capacity_bytes if self._capacity_bytes < math.inf else 0
            self._capacity_bytes = max(self._carried_bytes, previous_bytes / 2)
        else:
            self._capacity_bytes = max(self._carried_bytes, self._capacity_bytes)
        self._has_connected = True
        self._carried_bytes = self._unconfirmed_upload_bytes = 0
        self._last_chunk_at = None

    def start_download(self) -> float:
        """Record a request for a window. Return the seconds for which one chunk occupies the link."""
        self._last_chunk_at = None
        return self._estimate_seconds(self._link.downlink, self.download_window.chunk_bytes)

    def record_chunk(self, byte_count: int, now: float) -> float:
        """Record a downloaded chunk. Return the seconds for which the next one occupies the link."""
        # The server sends a window at once, so the interval depends on neither its load nor the latency.
        if self._last_chunk_at is not None:
            self._link.downlink.add_sample(byte_count, now - self._last_chunk_at)
        self._last_chunk_at = now
        self._carried_bytes += byte_count
        return self._estimate_seconds(self._link.downlink, byte_count)

    def start_upload(self, byte_count: int) -> float:
        """Record that `byte_count` bytes are sent. Return the seconds for which they occupy the link."""
        self._unconfirmed_upload_bytes = byte_count
        return self._estimate_seconds(self._link.uplink, byte_count)

    def confirm_upload(self) -> None:
        """Record the server's response to the bytes of `start_upload`."""
        self._carried_bytes += self._unconfirmed_upload_bytes
        self._unconfirmed_upload_bytes = 0

    def _estimate_seconds(self, rate: RateEstimator, byte_count: int) -> float:
        return 0.0 if self._link.round_trip_seconds is None else byte_count / rate.bytes_per_second

    def _get_window(self, rate: RateEstimator) -> Window:
        # The limit grows with the current connection, so one early loss slows a good link only briefly.
        window_bytes = max(self._capacity_bytes / 3, self._carried_bytes / 2)
        max_bytes = window_bytes / 4
        if (round_trip_seconds := self._link.round_trip_seconds) is not None:
            chunk_seconds = min(MIN_CHUNK_SECONDS + round_trip_seconds / 4, MAX_CHUNK_SECONDS)
            max_bytes = min(max_bytes, chunk_seconds * rate.bytes_per_second)
        chunk_bytes = clamp_chunk_bytes(max_bytes)
        return Window(
            chunk_bytes, int(min(max(window_bytes / chunk_bytes, MIN_WINDOW_CHUNKS), WINDOW_CHUNKS))
        )
