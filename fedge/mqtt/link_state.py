"""What is known about the link to the broker, and how closely it must be monitored."""

import math
from dataclasses import dataclass, field

_INITIAL_BYTES_PER_SECOND = 2048
# This is added to the measured time, so that a small burst does not count as proof of a fast link.
_TIME_MARGIN_SECONDS = 0.25
_SAMPLE_DECAY = 0.75
_SAMPLE_HALF_LIFE_SECONDS = 4.0


class RateEstimator:
    """A moving average of the rate of one direction of a link. It starts low."""

    def __init__(self) -> None:
        self._byte_count = _INITIAL_BYTES_PER_SECOND * _TIME_MARGIN_SECONDS
        self._seconds = 0.0
        self.has_samples = False
        self.bytes_per_second = float(_INITIAL_BYTES_PER_SECOND)

    def add_sample(self, byte_count: int, seconds: float) -> None:
        """Record that `byte_count` bytes occupied the link for `seconds`, which excludes its latency."""
        self.has_samples = True
        weight = _SAMPLE_DECAY * 0.5 ** (seconds / _SAMPLE_HALF_LIFE_SECONDS)
        self._byte_count = weight * self._byte_count + byte_count
        self._seconds = weight * self._seconds + seconds
        self.bytes_per_second = self._byte_count / (self._seconds + _TIME_MARGIN_SECONDS)


@dataclass
class LinkState:
    """The state that a client's connections share with the protocol above them.

    The measurements concern the link to the broker, so a busy server does not affect them.
    """

    round_trip_seconds: float | None = None  # None means unmeasured. The rates then limit nothing.
    uplink: RateEstimator = field(default_factory=RateEstimator)
    downlink: RateEstimator = field(default_factory=RateEstimator)
    is_idle: bool = False  # No work is expected, so only keep-alives are sent.
    urgent_until: float = math.inf  # Until this time, a message may be due at any moment.
    reconnect_window_seconds: float = 0.0  # A large fleet spreads its reconnections over this time.
