"""Shares each device among the task sources: one task at a time, in round-robin order.

A source holds a device for one task only, never from one stage to the next, so no two sources can deadlock.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import cast

from msgspec.structs import replace

from broker_server.collector.sessions import Session, TrafficCounter
from broker_server.collector.task_source import TaskSource
from fedge.protocol.messages import TASK_KINDS, Response, TaskMessage

# A task that has held a device for longer is presumed to hang, and other runs' deadlines stop waiting for it.
MAX_QUEUE_SECONDS = 3600.0


class TaskScheduler:
    """Keeps each session's `active_source`, and the queue of the sessions that are due a task push.

    It calls `on_source_changed` when a device's change of source concerns other sources.
    """

    def __init__(self, on_source_changed: Callable[[Session], None]) -> None:
        self.sources: list[TaskSource] = []
        self._on_source_changed = on_source_changed
        self._traffic_by_source: dict[TaskSource, TrafficCounter] = {}
        self._push_queue: deque[Session] = deque()
        self._paced_pushes: deque[tuple[float, Session, TaskSource]] = deque()  # Each has its due time.

    @property
    def next_deadline(self) -> float:
        """The time at which `take_due_pushes` yields a session."""
        if self._push_queue:
            return 0.0
        return self._paced_pushes[0][0] if self._paced_pushes else math.inf

    @property
    def has_several_runs(self) -> bool:
        """Whether several runs share the devices. The first source delivers models, and is no run."""
        return len(self.sources) > 2

    def add_source(self, source: TaskSource) -> TrafficCounter:
        """Give `source` a turn on each device, and return the counter of its tasks' bytes."""
        self.sources.append(source)
        return self._traffic_by_source.setdefault(source, TrafficCounter())

    def remove_source(self, source: TaskSource) -> None:
        """Forget `source`. The caller must release the sessions whose active source it is."""
        self.sources.remove(source)
        del self._traffic_by_source[source]
        self._paced_pushes = deque(push for push in self._paced_pushes if push[2] is not source)

    def set_active_source(self, session: Session, source: TaskSource | None, now: float) -> None:
        """Record that the device works for `source` from `now`, or is free if that is None."""
        if source is session.active_source:
            return
        involves_delivery = self.sources[0] in (source, session.active_source)
        session.active_source = source
        session.active_since = now
        if source:
            session.traffic = self._traffic_by_source[source]
            session.turn = self.sources.index(source) + 1
        if self.has_several_runs or involves_delivery:
            self._on_source_changed(session)

    def record_busy_run(self, session: Session, run_id: bytes, now: float) -> None:
        """Make the source of the run `run_id`, for which the device reports work, its active source."""
        owners = [source for source in self.sources if run_id in source.get_run_ids(session)]
        if session.active_source not in owners:
            self.set_active_source(session, owners[0] if owners else None, now)

    def find_next_source(self, session: Session) -> TaskSource | None:
        """Return the active source if it still has a task, or else the next one that has, if any."""
        sources = self.sources
        active_source = cast("TaskSource | None", session.active_source)
        if active_source and active_source.has_task(session):
            return active_source
        if session.is_busy or session.has_deferred_offer:
            return None
        # A wake ends with an error if the device cannot work on its jobs, so its models come first.
        if session.check_in.wake_period_seconds is not None and sources[0].has_task(session):
            return sources[0]
        for index in range(session.turn, session.turn + len(sources)):
            source = sources[index % len(sources)]
            if source.has_task(session):
                return source
        return None

    def has_task(self, session: Session) -> bool:
        """Return whether any source has a task for the device."""
        return any(source.has_task(session) for source in self.sources)

    def build_next_task(self, session: Session, is_push: bool, now: float) -> Response | None:
        """Return the task that the device must do next, if any, and make its source the active one."""
        source = self.find_next_source(session)
        if source or not is_push:
            self.set_active_source(session, source, now)
        if not source:
            return None
        task = source.build_task(session, is_push)
        if not (isinstance(task, TaskMessage) and TASK_KINDS[task.kind_index] == "prepare"):
            return task
        open_run_ids = self.list_run_ids(session)
        session.sent_inputs_ids = {
            run_id: inputs_id
            for run_id, inputs_id in session.sent_inputs_ids.items()
            if run_id in open_run_ids
        }
        return replace(task, open_run_ids=open_run_ids)

    def list_run_ids(self, session: Session) -> tuple[bytes, ...]:
        """Return the runs whose state the device must keep."""
        return tuple({run_id: None for source in self.sources for run_id in source.get_run_ids(session)})

    def request_push(self, session: Session, source: TaskSource) -> None:
        """Queue a push of the task that `source` has. While another's is active, its end causes the push."""
        active_source = session.active_source
        if active_source in (None, source) or self.find_next_source(session) is not active_source:
            self.queue_push(session)

    def request_paced_pushes(
        self, sessions: Iterable[Session], source: TaskSource, rate: float, now: float
    ) -> None:
        """Call `request_push` for `rate` of `sessions` in each second from `now`."""
        pushes = [(now + index // rate, session, source) for index, session in enumerate(sessions)]
        self._paced_pushes = deque(sorted([*self._paced_pushes, *pushes], key=lambda push: push[0]))

    def queue_push(self, session: Session) -> None:
        """Queue a push of whichever task is next for the device."""
        if not session.is_push_queued:
            session.is_push_queued = True
            self._push_queue.append(session)

    def take_due_pushes(self, now: float) -> Iterator[Session]:
        """Yield the sessions that are due a push at `now`. Those that are not consumed stay queued."""
        while self._paced_pushes and self._paced_pushes[0][0] <= now:
            _, session, source = self._paced_pushes.popleft()
            if source.has_task(session) and not (session.is_offline or session.check_in.pause_code):
                self.request_push(session, source)
        while self._push_queue:
            session = self._push_queue.popleft()
            session.is_push_queued = False
            yield session


def is_queued(session: Session, source: TaskSource) -> bool:
    """Return whether a task of `source` would have to wait until the device has finished another's."""
    if session.active_source is source or not (session.active_source or session.is_busy):
        return False
    return session.last_seen_at < session.active_since + MAX_QUEUE_SECONDS
