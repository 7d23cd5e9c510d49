"""Detection of a dead connection, and measurement of a live one, from MQTT pings. It does no I/O."""

import math
from collections import deque
from typing import NamedTuple

from fedge.mqtt.link_state import LinkState

KEEPALIVE_SECONDS = 300  # AWS IoT Core allows 30 to 1,200, and Azure Event Grid up to 1,160.
KEEPALIVE_FRACTION = 14 / 15  # An idle client pings after 280 seconds, before a five-minute NAT timeout.
# The silence after which a client that is not idle pings. The lower one applies to an urgent link.
MIN_PING_INTERVAL_SECONDS = 2.0
MAX_PING_INTERVAL_SECONDS = 12.0
# The further silence after which the connection is dead. Both maxima together stay below 30 seconds.
MIN_PING_TIMEOUT_SECONDS = 2.5
MAX_PING_TIMEOUT_SECONDS = 16.0
RESPONSE_DELAY_SECONDS = 1.0  # A client pings if it has received nothing this long after a round trip.
# A ping follows each part of an upload that occupies the link this long. The responses show its progress.
BURST_PING_SECONDS = 0.5
MIN_BURST_BYTES = 1000
UNMEASURED_BYTES_PER_SECOND = 500  # The timeout assumes this rate until either direction is measured.
_PACKET_BYTES = 1500
_BURST_GAP_SECONDS = 0.1
_ROUND_TRIP_GAIN = 0.25


class _Ping(NamedTuple):
    """A PINGREQ without a response, and the burst of messages that it follows."""

    sent_at: float
    burst_bytes: int
    burst_started_at: float
    is_immediate: bool  # It was sent directly after the burst.


class ConnectionMonitor:
    """Decides when one established connection needs a ping, and when it is dead."""

    def __init__(
        self,
        link: LinkState,
        now: float,
        min_timeout_seconds: float = MIN_PING_TIMEOUT_SECONDS,
        keepalive_seconds: float = KEEPALIVE_SECONDS,
    ) -> None:
        self._link = link
        self._min_timeout_seconds = min_timeout_seconds
        self._keepalive_interval_seconds = KEEPALIVE_FRACTION * keepalive_seconds
        self._pings: deque[_Ping] = deque()
        self._last_sent_at = now
        self._last_activity_at = now
        self._last_ping_response_at = now
        self._unanswered_since = math.inf
        self._burst_bytes = 0
        self._burst_started_at = now

    @property
    def is_awaiting_ping_response(self) -> bool:
        """Whether a ping is unanswered."""
        return bool(self._pings)

    @property
    def ping_deadline(self) -> float:
        """The time at which the caller must send a ping, unless something arrives first."""
        if self._pings:
            return math.inf
        link = self._link
        round_trip_seconds = link.round_trip_seconds or 0.0
        deadline = min(
            min(self._last_sent_at, self._last_activity_at) + self._keepalive_interval_seconds,
            self._unanswered_since + round_trip_seconds + RESPONSE_DELAY_SECONDS,
        )
        if link.is_idle:
            return deadline + link.reconnect_window_seconds
        interval_seconds = MAX_PING_INTERVAL_SECONDS
        if self._last_activity_at < link.urgent_until:
            interval_seconds = min(max(MIN_PING_INTERVAL_SECONDS, 2 * round_trip_seconds), interval_seconds)
        return min(deadline, self._last_activity_at + interval_seconds) + link.reconnect_window_seconds

    @property
    def failure_deadline(self) -> float:
        """The time at which the connection is dead, unless something arrives first."""
        if not self._pings:
            return math.inf
        link = self._link
        ping = self._pings[0]
        timeout_seconds = MAX_PING_TIMEOUT_SECONDS  # An idle radio may take seconds to wake.
        if not link.is_idle:
            latency_seconds = max(self._min_timeout_seconds, 3 * (link.round_trip_seconds or 0.0))
            expected_seconds = latency_seconds + self._estimate_queue_seconds(ping)
            timeout_seconds = min(expected_seconds + link.reconnect_window_seconds, timeout_seconds)
        return max(ping.sent_at, self._last_activity_at) + timeout_seconds

    def record_sent(self, byte_count: int, now: float) -> bool:
        """Record an outgoing message, and return whether the caller must send a ping directly after it."""
        is_answered = self._unanswered_since == math.inf
        if not self._burst_bytes or (is_answered and now > self._last_sent_at + _BURST_GAP_SECONDS):
            self._burst_bytes = 0
            self._burst_started_at = now
        if is_answered:
            self._unanswered_since = now
        self._burst_bytes += byte_count
        self._last_sent_at = now
        return self._is_burst_long()

    def record_activity(self, now: float) -> None:
        """Record evidence that the connection works, such as the arrival of any bytes."""
        self._last_activity_at = now
        self._unanswered_since = math.inf

    def record_ping(self, now: float) -> None:
        """Record that a ping was sent."""
        self._pings.append(_Ping(now, self._burst_bytes, self._burst_started_at, self._is_burst_long()))
        self._burst_bytes = 0
        self._last_sent_at = now

    def record_ping_response(self, now: float) -> None:
        """Measure the uplink's rate or the round trip with the oldest ping, which is now answered."""
        self.record_activity(now)
        if not self._pings:
            return
        link = self._link
        ping = self._pings.popleft()
        round_trip_seconds = link.round_trip_seconds or 0.0
        excess_seconds = now - ping.sent_at - round_trip_seconds
        if ping.burst_bytes >= MIN_BURST_BYTES and (ping.is_immediate or excess_seconds > BURST_PING_SECONDS):
            started_at = max(self._last_ping_response_at, ping.burst_started_at + round_trip_seconds)
            link.uplink.add_sample(ping.burst_bytes, max(now - started_at, 0))
        elif not ping.is_immediate:
            link.round_trip_seconds = round_trip_seconds + _ROUND_TRIP_GAIN * excess_seconds
        self._last_ping_response_at = now

    def _estimate_queue_seconds(self, ping: _Ping) -> float:
        """Return a generous time for the burst before `ping` to leave, and for one segment to arrive."""
        uplink, downlink = self._link.uplink, self._link.downlink
        uplink_rate = uplink.bytes_per_second
        if not uplink.has_samples:  # An uplink is rarely faster than its downlink.
            max_rate = downlink.bytes_per_second if downlink.has_samples else UNMEASURED_BYTES_PER_SECOND
            uplink_rate = min(uplink_rate, max_rate)
        segment_seconds = _PACKET_BYTES / downlink.bytes_per_second
        if not downlink.has_samples:  # A long round trip of small packets suggests a slow link.
            segment_seconds = max(segment_seconds, 2 * (self._link.round_trip_seconds or 0.0))
        return 1.5 * ping.burst_bytes / uplink_rate + segment_seconds

    def _is_burst_long(self) -> bool:
        burst_bytes = self._burst_bytes
        return burst_bytes >= MIN_BURST_BYTES and (
            burst_bytes >= BURST_PING_SECONDS * self._link.uplink.bytes_per_second
        )
