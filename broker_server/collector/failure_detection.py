"""The timers that repeat task pushes, mark devices offline, and ask offline devices for their status."""

import heapq
import math
from collections.abc import Callable

from broker_server.collector.sessions import Session, SessionTable
from broker_server.collector.task_scheduler import TaskScheduler
from fedge.protocol.limits import IDLE_POLL_INTERVAL_SECONDS, POLL_INTERVAL_SECONDS, TASK_ACK_DELAY_SECONDS

BUSY_POLL_INTERVAL_SECONDS = 10.0
OFFLINE_POLL_INTERVALS = 2.5  # A device is offline after this many poll intervals without a message.
# The time to wait after each push of a task. The device is offline once the last has passed.
PUSH_TIMEOUTS_SECONDS = (TASK_ACK_DELAY_SECONDS + 1, 2.0, 2.0)
MAX_TASK_PUSHES = len(PUSH_TIMEOUTS_SECONDS)
DISCONNECT_TIMEOUT_SECONDS = 10.0  # The time to reconnect after the broker has published a device's will.
# An offline device whose work is awaited is asked for its status this often, or at this fraction of its
# time offline. Any other is asked at doubling intervals, until its own check-in would have come.
PROBE_INTERVAL_SECONDS = 3.0
PROBE_INTERVAL_FRACTION = 0.01


class FailureDetector:
    """Keeps one timer for each session. `expire_timers` queues repeated pushes, and calls `on_offline`."""

    def __init__(
        self,
        sessions: SessionTable,
        scheduler: TaskScheduler,
        is_selected: Callable[[Session], bool],
        on_offline: Callable[[Session], None],
    ) -> None:
        self.poll_interval_seconds = POLL_INTERVAL_SECONDS
        self._sessions = sessions
        self._scheduler = scheduler
        self._is_selected = is_selected
        self._on_offline = on_offline
        self._timer_heap: list[tuple[float, str]] = []

    @property
    def next_deadline(self) -> float:
        """The time at which `expire_timers` must next be called."""
        return self._timer_heap[0][0] if self._timer_heap else math.inf

    def record_message(self, session: Session) -> None:
        """Mark the device as online, because a request has arrived."""
        if session.is_offline:
            session.active_since = session.last_seen_at  # An outage does not mean that its task hangs.
        session.is_offline = session.is_waiting = session.is_idle = False
        session.disconnected_at = math.inf
        self.schedule_offline_timer(session)

    def record_push(self, session: Session, now: float) -> None:
        """Await the response to a task that was pushed at `now`."""
        if session.push_count < MAX_TASK_PUSHES:
            session.push_count += 1
            session.last_pushed_at = now
        self._schedule_timer(session, _get_push_deadline(session))

    def record_disconnect(self, session: Session, now: float) -> None:
        """Handle the device's will. It may be forged or outdated, so the device is asked for its status."""
        if session.disconnected_at == math.inf:
            session.disconnected_at = now
            self._sessions.request_status(session)
            self.schedule_offline_timer(session)

    def schedule_offline_timer(self, session: Session) -> None:
        """Make sure that the device is marked offline if its next message is overdue."""
        self._schedule_timer(session, self._get_offline_deadline(session))

    def expire_timers(self, now: float) -> None:
        """Handle the timers that are due at `now`."""
        while self._timer_heap and self._timer_heap[0][0] <= now:
            deadline, name = heapq.heappop(self._timer_heap)
            session = self._sessions.by_name.get(name)
            if session and session.next_deadline == deadline:  # Otherwise the heap entry is stale.
                self._handle_timer(session, now)

    def _get_offline_deadline(self, session: Session) -> float:
        """Return the time at which the device is marked offline unless another message arrives."""
        is_downloading = session.retained_blobs and not session.is_waiting
        if is_downloading or self._is_selected(session):
            timeout_seconds = OFFLINE_POLL_INTERVALS * get_busy_poll_interval(session)
        else:
            timeout_seconds = OFFLINE_POLL_INTERVALS * self.poll_interval_seconds
        if session.is_idle:
            timeout_seconds += IDLE_POLL_INTERVAL_SECONDS
        deadline = min(
            session.last_seen_at + timeout_seconds, session.disconnected_at + DISCONNECT_TIMEOUT_SECONDS
        )
        return deadline + 4 * session.link.round_trip_seconds  # A reconnection takes four round trips.

    def _schedule_timer(self, session: Session, deadline: float) -> None:
        """Make the session's timer fire no later than `deadline`.

        A timer that fires too early is rescheduled then, so most messages cause no heap operation.
        """
        if deadline < session.next_deadline:
            session.next_deadline = deadline
            heapq.heappush(self._timer_heap, (deadline, session.name))

    def _handle_timer(self, session: Session, now: float) -> None:
        """Reschedule the session's timer, repeat its task push, mark the device offline, or probe it."""
        session.next_deadline = math.inf
        if session.is_push_queued:  # The timer is scheduled again when the push is sent.
            return
        if session.is_offline and not session.push_count:
            self._sessions.request_status(session)
            self._schedule_probe(session, now)
            return
        # `push_count` carries over to the device's next stage. Otherwise stages shorter than the push
        # timeout would never detect an offline device.
        push_count = session.push_count
        is_response_due = push_count >= MAX_TASK_PUSHES or (
            push_count > 0 and bool(self._scheduler.find_next_source(session))
        )
        deadline = _get_push_deadline(session) if is_response_due else self._get_offline_deadline(session)
        if now < deadline:
            self._schedule_timer(session, deadline)
        elif is_response_due and push_count < MAX_TASK_PUSHES:
            self._scheduler.queue_push(session)
        else:
            session.is_offline = True
            session.offline_since = now
            session.push_count = 0
            session.retained_blobs = {}
            self._on_offline(session)
            self._schedule_probe(session, now)

    def _schedule_probe(self, session: Session, now: float) -> None:
        """Schedule a status request, in case the device is connected and only its messages were lost."""
        if session.check_in.pause_code and session.disconnected_at < math.inf:
            return  # It has exited.
        offline_seconds = now - session.offline_since
        if session.disconnected_at == math.inf and self._scheduler.has_task(session):
            offline_seconds *= PROBE_INTERVAL_FRACTION
        if offline_seconds < IDLE_POLL_INTERVAL_SECONDS:
            interval_seconds = max(PROBE_INTERVAL_SECONDS, offline_seconds, session.link.round_trip_seconds)
            self._schedule_timer(session, now + interval_seconds)


def get_busy_poll_interval(session: Session) -> float:
    """Return the seconds between two check-ins of the device while it works."""
    return max(BUSY_POLL_INTERVAL_SECONDS, session.pacing_seconds)


def _get_push_deadline(session: Session) -> float:
    # A slow link needs its round trip, and up to half as long again for an inline blob.
    link_seconds = 1.5 * session.link.round_trip_seconds
    if session.push_count == 1:
        link_seconds += session.pacing_seconds  # The device reports that much later that it is busy.
    return session.last_pushed_at + PUSH_TIMEOUTS_SECONDS[session.push_count - 1] + link_seconds
