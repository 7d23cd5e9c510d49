"""When a client connects again, and how long it waits for a handshake. It does no I/O."""

import random
from collections.abc import Callable
from typing import Literal, TypeAlias

from fedge.mqtt.link_state import LinkState
from fedge.mqtt.monitor import MAX_PING_TIMEOUT_SECONDS, MIN_PING_TIMEOUT_SECONDS

MIN_RECONNECT_DELAY_SECONDS = 0.05
MAX_RECONNECT_DELAY_SECONDS = 30.0
# An unreachable broker is tried this often for 15 minutes. The interval then grows with the outage.
OUTAGE_RETRY_INTERVAL_SECONDS = 2.5
OUTAGE_RETRY_FRACTION = 1 / 360
# A connection resets the backoff if it lasts this long or carries this much. Clients that evict each other
# do neither, and slow down.
STABLE_CONNECTION_SECONDS = 1.0
STABLE_CONNECTION_BYTES = 1000
# The limits of the timeout for each step of a handshake. The maximum applies to an unmeasured link.
MIN_HANDSHAKE_TIMEOUT_SECONDS = 3.5
MAX_HANDSHAKE_TIMEOUT_SECONDS = 20.0
HANDSHAKE_TIMEOUT_FRACTION = 1 / 60  # The timeout also grows with the outage, in case the link has slowed.
# A ping that times out this soon after a handshake suggests a link that pauses, so the timeout grows.
FALSE_ALARM_SECONDS = 10.0
FALSE_ALARM_FACTOR = 1.5

# "unreachable" and "rejected" end an attempt. "closed" and "timeout" end an established connection.
FailureKind: TypeAlias = Literal["unreachable", "rejected", "closed", "timeout"]


class Backoff:
    """Exponential backoff with jitter between connection attempts."""

    def __init__(self, sample_uniform: Callable[[float, float], float] = random.uniform) -> None:
        self._sample_uniform = sample_uniform
        self._delay_seconds = MIN_RECONNECT_DELAY_SECONDS

    def get_next_delay(
        self,
        connected_seconds: float,
        window_seconds: float,
        max_delay_seconds: float = MAX_RECONNECT_DELAY_SECONDS,
    ) -> float:
        """Return the seconds to wait after a connection that lasted `connected_seconds`.

        A fleet's attempts are spread over `window_seconds`, if that exceeds the backoff.
        """
        if connected_seconds >= STABLE_CONNECTION_SECONDS:
            self._delay_seconds = MIN_RECONNECT_DELAY_SECONDS
        delay_seconds = min(self._delay_seconds, max_delay_seconds)
        self._delay_seconds = 1.5 * delay_seconds
        min_delay_seconds = 0 if window_seconds > delay_seconds else delay_seconds / 2
        return self._sample_uniform(min_delay_seconds, max(delay_seconds, window_seconds))


class ReconnectionPolicy:
    """The timing of one client's connection attempts. Call the `record_` methods as each one proceeds."""

    def __init__(self, link: LinkState, rng: random.Random, now: float) -> None:
        self.min_ping_timeout_seconds = MIN_PING_TIMEOUT_SECONDS  # For the next `ConnectionMonitor`.
        self._link = link
        self._backoff = Backoff(rng.uniform)
        self._outage_started_at = now
        self._attempt_started_at = now
        self._transport_opened_at = now
        self._connected_at = now
        self._handshake_seconds = 0.0
        self._last_failure: FailureKind | None = None

    def get_retry_interval(self, now: float) -> float:
        """Return the seconds after which an unanswered TCP connection attempt is joined by another."""
        interval_seconds = max(
            OUTAGE_RETRY_INTERVAL_SECONDS, OUTAGE_RETRY_FRACTION * (now - self._outage_started_at)
        )
        return min(interval_seconds, MAX_RECONNECT_DELAY_SECONDS)

    def record_transport_opened(self, now: float, connect_seconds: float) -> float:
        """Record a TCP connection that took `connect_seconds`. Return the timeout of each handshake step."""
        self._transport_opened_at = now
        link = self._link
        if link.round_trip_seconds is None:
            return MAX_HANDSHAKE_TIMEOUT_SECONDS
        timeout_seconds = max(
            MIN_HANDSHAKE_TIMEOUT_SECONDS,
            4 * max(link.round_trip_seconds, connect_seconds),
            2 * self._handshake_seconds,
            HANDSHAKE_TIMEOUT_FRACTION * (now - self._outage_started_at),
        )
        return min(timeout_seconds + link.reconnect_window_seconds, MAX_HANDSHAKE_TIMEOUT_SECONDS)

    def record_connected(self, now: float, round_trip_seconds: float) -> None:
        """Record a complete handshake, whose last step took `round_trip_seconds`."""
        # An attempt during an outage may have waited for its end, and so measures nothing.
        if self._link.round_trip_seconds is None or self._last_failure == "closed":
            self._handshake_seconds = now - self._transport_opened_at
        self._link.round_trip_seconds = round_trip_seconds
        self._connected_at = now

    def record_failure(self, now: float, kind: FailureKind, payload_bytes: int = 0) -> float:
        """Record the end of an attempt or connection that carried `payload_bytes`. Return the next delay."""
        self._last_failure = kind
        window_seconds = self._link.reconnect_window_seconds
        if kind == "unreachable":
            delay_seconds = self._backoff.get_next_delay(0, window_seconds, self.get_retry_interval(now))
            delay_seconds = max(delay_seconds - (now - self._attempt_started_at), 0)
        elif kind == "rejected":
            delay_seconds = self._backoff.get_next_delay(0, window_seconds)
        else:
            self._outage_started_at = now
            connected_seconds = now - self._connected_at
            if connected_seconds > self.min_ping_timeout_seconds + FALSE_ALARM_SECONDS:
                self.min_ping_timeout_seconds = MIN_PING_TIMEOUT_SECONDS
            elif kind == "timeout":
                timeout_seconds = FALSE_ALARM_FACTOR * self.min_ping_timeout_seconds
                self.min_ping_timeout_seconds = min(timeout_seconds, MAX_PING_TIMEOUT_SECONDS)
            if payload_bytes >= STABLE_CONNECTION_BYTES:
                connected_seconds = STABLE_CONNECTION_SECONDS
            delay_seconds = self._backoff.get_next_delay(connected_seconds, window_seconds)
        self._attempt_started_at = now + delay_seconds
        return delay_seconds
