"""The time of a device's next request: a retry if a response is overdue, or else a check-in."""

import math
import random

from fedge.mqtt.link_state import LinkState
from fedge.protocol.limits import IDLE_POLL_INTERVAL_SECONDS, POLL_INTERVAL_SECONDS, TASK_ACK_DELAY_SECONDS

MIN_RETRY_DELAY_SECONDS = 0.5
# The delay doubles up to this limit at first. After that time the server asks for a missing device itself.
PROMPT_RETRY_DELAY_SECONDS = 2.5
PROMPT_RETRY_DURATION_SECONDS = 30.0
# Beyond this delay the server is presumed to have stopped. It announces its next start.
IDLE_RETRY_DELAY_SECONDS = POLL_INTERVAL_SECONDS
URGENT_DURATION_SECONDS = 120.0  # The link is monitored closely for this long after each step of a round.


class RequestTimer:
    """Holds the `deadline` of the next request, and tells `link` whether the device is idle."""

    def __init__(self, link: LinkState, rng: random.Random) -> None:
        self.deadline = math.inf
        self.pacing_seconds = 0.0  # The server's last `PacingAdvice`.
        self._link = link
        self._rng = rng
        self._retry_delay_seconds = self._min_retry_seconds
        self._waiting_since = 0.0
        self._response_due_at: float | None = None  # When an unloaded server's response would arrive.
        self._server_delay_seconds = 0.0

    @property
    def _min_retry_seconds(self) -> float:
        return min(max(MIN_RETRY_DELAY_SECONDS, self.pacing_seconds / 4), IDLE_RETRY_DELAY_SECONDS / 3)

    def start_response_timer(self, now: float, transfer_seconds: float = 0.0) -> None:
        """Await a response behind data that occupies the link for `transfer_seconds`."""
        self._retry_delay_seconds = self._min_retry_seconds
        self._waiting_since = self._response_due_at = now + transfer_seconds
        self._link.urgent_until = now + URGENT_DURATION_SECONDS
        self._set_response_deadline(now + transfer_seconds)

    def start_retry_timer(self, now: float, is_enrolled: bool = True) -> None:
        """Await the response to the request that the last deadline has caused, with a longer delay.

        Unless `is_enrolled`, the delay keeps doubling, because a whole fleet may be queued for enrollment.
        """
        delay_seconds = 2 * self._retry_delay_seconds
        if delay_seconds > IDLE_RETRY_DELAY_SECONDS:
            self._link.is_idle = True
            delay_seconds = min(2 * delay_seconds, IDLE_POLL_INTERVAL_SECONDS)
        elif (
            is_enrolled
            and not self._link.is_idle
            and now < self._waiting_since + PROMPT_RETRY_DURATION_SECONDS
        ):
            # Retries must not add much to the load of a server that is slow to respond.
            load_seconds = max(2 * self._server_delay_seconds, 3 * self._link.reconnect_window_seconds)
            delay_seconds = min(
                delay_seconds, max(PROMPT_RETRY_DELAY_SECONDS, load_seconds, self.pacing_seconds)
            )
        self._retry_delay_seconds = delay_seconds
        self._set_response_deadline(now)

    def record_first_response(self, now: float) -> None:
        """Measure the server's delay by the response to a request that was not a retry."""
        if self._response_due_at is not None:
            self._server_delay_seconds = now - self._response_due_at - (self._link.round_trip_seconds or 0.0)
            self._response_due_at = None

    def schedule_busy_check_in(self, now: float) -> None:
        """Set the deadline for reporting that a task is running. A shorter task reports only its result."""
        self._link.urgent_until = now  # Nothing is due until the task ends.
        self._schedule_request(
            now + max(TASK_ACK_DELAY_SECONDS, self.pacing_seconds) * self._rng.uniform(0.9, 1)
        )

    def schedule_check_in(self, now: float, interval_seconds: float) -> None:
        """Set the deadline for the next check-in to at most `interval_seconds` after `now`, with jitter."""
        if not self._link.is_idle:
            self._schedule_request(now + interval_seconds * self._rng.uniform(0.75, 1))
            return
        interval_seconds = max(interval_seconds, IDLE_POLL_INTERVAL_SECONDS)
        self._schedule_request(now + interval_seconds * self._rng.uniform(0.9, 1))
        # This check-in is not retried. If it is lost, the server asks for the device's status.
        self._retry_delay_seconds = IDLE_POLL_INTERVAL_SECONDS

    def advance_deadline(self, deadline: float) -> None:
        """Make the next request due no later than `deadline`, and its retries prompt."""
        self._schedule_request(min(self.deadline, deadline))

    def _schedule_request(self, deadline: float) -> None:
        self._retry_delay_seconds = self._min_retry_seconds / 2  # The request doubles it.
        self.deadline = self._waiting_since = deadline

    def _set_response_deadline(self, sent_at: float) -> None:
        latency_seconds = 1.25 * (self._link.round_trip_seconds or 0.0)
        self.deadline = sent_at + latency_seconds + self._retry_delay_seconds * self._rng.uniform(1, 1.5)
