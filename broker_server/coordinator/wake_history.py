"""What the server knows of when one sleeping device wakes."""

import math
import statistics
from dataclasses import dataclass, field

from fedge.protocol.limits import DEFAULT_WAKE_PERIOD_SECONDS

# A device is overdue once it is late by this fraction of its period, plus the time to boot and connect.
GRACE_FRACTION = 0.25
GRACE_SECONDS = 30.0
MAX_INTERVAL_COUNT = 4  # The period is learned from this many intervals between wakes.
# After two wakes have ended during training, it must stop within this fraction of the longer one.
TRAINING_TIME_FRACTION = 0.75
MAX_TRAINING_SECONDS = 86_400
ADVICE_TOLERANCE_SECONDS = 30.0  # A wake this close to the advised time is attributed to the advice.


def compute_grace_seconds(period_seconds: float) -> float:
    """Return how late a device with `period_seconds` may wake."""
    return GRACE_FRACTION * period_seconds + GRACE_SECONDS


@dataclass(slots=True)
class WakeHistory:
    """The recent wakes of a device that exits between them. Times are on the server's clock."""

    active_at: float  # The time at which it last woke, responded or fell asleep.
    intervals: list[float] = field(default_factory=list)  # The seconds between the starts of its wakes.
    declared_period_seconds: float = 0.0
    boot: int = 0  # That of its last wake, or 0 if this server process has seen none.
    woke_at: float = -math.inf
    advised_wake_at: float = -math.inf
    follows_advice: bool = False
    is_awake: bool = False
    can_work: bool = True  # False if it was paused or unable in its last wake.
    unfinished_wake_count: int = 0  # The consecutive wakes in which it was awaited, and did not respond.
    is_wake_counted: bool = False  # Whether that count includes its last wake.
    training_seconds: float = 0.0  # How long after waking it last reported training, until it responds.
    interrupted_seconds: tuple[float, ...] = ()  # That value for the last two wakes that ended in training.

    @property
    def max_period_seconds(self) -> float:
        """The longest time between wakes that is normal for this device, or 0 if that is unknown."""
        return max([self.declared_period_seconds, *self.intervals])

    @property
    def period_seconds(self) -> float:
        """The most likely time between two wakes."""
        if self.intervals:
            return statistics.median_low(self.intervals)
        return self.declared_period_seconds or DEFAULT_WAKE_PERIOD_SECONDS

    @property
    def default_sleep_seconds(self) -> float:
        """The advice when no stage needs the device. A few quick wakes must not shorten it."""
        return max(self.declared_period_seconds or DEFAULT_WAKE_PERIOD_SECONDS, self.period_seconds)

    @property
    def due_at(self) -> float:
        """The most likely time of the next wake."""
        if self.follows_advice and self.advised_wake_at > self.woke_at:
            return self.advised_wake_at
        return (self.woke_at if self.boot else self.active_at) + self.period_seconds

    def get_overdue_time(self, assumed_period_seconds: float) -> float:
        """Return when the device is presumed dead. `assumed_period_seconds` applies if its own is unknown."""
        period_seconds = self.max_period_seconds or assumed_period_seconds
        wake_at = max(self.active_at + period_seconds, self.advised_wake_at)
        return wake_at + compute_grace_seconds(period_seconds)

    def record_training(self, now: float) -> float:
        """Record that the device is training at `now`. Return the seconds that it may continue, or inf."""
        self.training_seconds = min(now - self.woke_at, MAX_TRAINING_SECONDS)
        if len(self.interrupted_seconds) < 2:
            return math.inf
        return max(TRAINING_TIME_FRACTION * max(self.interrupted_seconds) - self.training_seconds, 0)

    def record_wake(self, boot: int, declared_period_seconds: float, now: float) -> None:
        """Record that the device's process `boot` has connected at `now`."""
        tolerance_seconds = min(ADVICE_TOLERANCE_SECONDS, GRACE_FRACTION * self.period_seconds)
        self.follows_advice = abs(now - self.advised_wake_at) <= tolerance_seconds
        # Learning from the server's own advice would make the advice grow without limit.
        if self.boot and not (self.follows_advice and self.max_period_seconds):
            self.intervals = [*self.intervals, now - self.woke_at][-MAX_INTERVAL_COUNT:]
        if self.training_seconds:
            self.interrupted_seconds = (*self.interrupted_seconds[-1:], self.training_seconds)
            self.training_seconds = 0.0
        self.boot = boot
        self.declared_period_seconds = declared_period_seconds
        self.woke_at = self.active_at = now
        self.advised_wake_at = -math.inf
        self.can_work = True
